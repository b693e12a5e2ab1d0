"""Local spatial encoding and attentive pooling as Triton kernels, forward and backward.

One program takes the edges of a few points, and keeps them in registers. The channels are handled
as two halves of h: the neighbour's features, and the encoding of its position. Tensors may be
float32 or bfloat16; the arithmetic is float32.
"""

# Triton interprets parameter annotations, so only constexpr parameters are annotated.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pc3d_kernels.cuda.runtime import launch_kernel

MAX_HALF_WIDTH = 64  # h; wider weights would not fit in shared memory
EDGES_PER_PROGRAM = 32  # edges per program
_GEOMETRY_CHANNELS = tl.constexpr(16)  # an edge's 4 or 10 values, padded to tl.dot's minimum size
_MAX_BACKWARD_PROGRAMS = 2048  # each accumulates separate weight gradients


@triton.jit
def _load_matrix(pointer, row_count, column_count, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(pointer + row * stride + column, (row < row_count) & (column < column_count), 0.0)


@triton.jit
def _gather_rows(pointer, row_indices, stride, h, H: tl.constexpr):
    column = tl.arange(0, H)[None, :]
    return tl.load(pointer + row_indices[:, None] * stride + column, column < h, 0.0).to(tl.float32)


@triton.jit
def _load_edges(xyz, neighbours, block_start, point_count, K: tl.constexpr, E: tl.constexpr):
    """Return each edge's point, neighbour and geometry. Padding edges repeat the last point's."""
    edge = tl.arange(0, E)
    point = tl.minimum(block_start + edge // K, point_count - 1).to(tl.int64)
    neighbour = tl.load(neighbours + point * K + edge % K).to(tl.int64)
    column = tl.arange(0, _GEOMETRY_CHANNELS)[None, :]
    axis = (column + 2) % 3
    p, q = tl.load(xyz + point[:, None] * 3 + axis), tl.load(xyz + neighbour[:, None] * 3 + axis)
    length = tl.sqrt(tl.sum(tl.where(column < 3, (p - q) * (p - q), 0.0), 1))[:, None]
    # The weights have no rows for the columns that a relative encoding omits.
    geometry = tl.where(column == 0, length, tl.where(column < 4, p - q, tl.where(column < 7, p, q)))
    return point, neighbour, geometry


@triton.jit
def _apply_layer(x, weight, bias, input_width, h, slope, IN: tl.constexpr, H: tl.constexpr, DOT: tl.constexpr):
    y = tl.dot(x, _load_matrix(weight, input_width, h, h, IN, H), input_precision=DOT)
    y += _load_matrix(bias, 1, h, h, 1, H)
    return tl.where(y > 0, y, y * slope)


@triton.jit
def _compute_attention(
    encoding, point_scores, neighbour, weight, h,
    K: tl.constexpr, E: tl.constexpr, H: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Return the (points, K, H) softmax over each point's edges, for half of the channels."""
    scores = tl.dot(encoding, _load_matrix(weight, h, h, 2 * h, H, H), input_precision=DOT)
    scores = tl.reshape(scores + _gather_rows(point_scores, neighbour, 2 * h, h, H), (E // K, K, H))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None, :])
    return weights / tl.sum(weights, 1)[:, None, :]


@triton.jit(do_not_specialize=["point_count"])
def forward_kernel(
    xyz, neighbours, features, point_scores, score_weight, first_weight, first_bias, second_weight,
    second_bias, out, point_count, geometry_width, h, slope,
    K: tl.constexpr, E: tl.constexpr, H: tl.constexpr, TWO_LAYERS: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    block_start = tl.program_id(0) * (E // K)
    _, neighbour, geometry = _load_edges(xyz, neighbours, block_start, point_count, K, E)
    encoding = _apply_layer(geometry, first_weight, first_bias, geometry_width, h, slope, _GEOMETRY_CHANNELS, H, DOT)
    if TWO_LAYERS:
        encoding = _apply_layer(encoding, second_weight, second_bias, h, h, slope, H, H, DOT)
    row = (block_start + tl.arange(0, E // K)[:, None]).to(tl.int64)
    column = tl.arange(0, H)[None, :]
    for half in tl.static_range(2):
        values = _gather_rows(features, neighbour, h, h, H) if half == 0 else encoding
        offset = half * h
        weights = _compute_attention(encoding, point_scores + offset, neighbour, score_weight + offset, h, K, E, H, DOT)
        pooled = tl.sum(weights * tl.reshape(values, (E // K, K, H)), 1)
        tl.store(out + row * 2 * h + offset + column, pooled, (row < point_count) & (column < h))


@triton.jit
def _backpropagate_half(
    values, encoding, point_scores, score_weight, grad, d_point_scores, point, neighbour, mask, h,
    K: tl.constexpr, E: tl.constexpr, H: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Return one half's gradients of `values`, of `encoding` via the scores, and of the weight."""
    weights = _compute_attention(encoding, point_scores, neighbour, score_weight, h, K, E, H, DOT)
    values = tl.reshape(values, (E // K, K, H))
    centred = tl.reshape(values - tl.sum(weights * values, 1)[:, None, :], (E, H))
    d_values = tl.where(mask, _gather_rows(grad, point, 2 * h, h, H), 0.0) * tl.reshape(weights, (E, H))
    d_scores = d_values * centred
    offsets = neighbour[:, None] * 2 * h + tl.arange(0, H)[None, :]
    tl.atomic_add(d_point_scores + offsets, d_scores, mask, sem="relaxed")
    weight = _load_matrix(score_weight, h, h, 2 * h, H, H)
    d_encoding = tl.dot(d_scores, tl.trans(weight), input_precision=DOT)
    return d_values, d_encoding, tl.dot(tl.trans(encoding), d_scores, input_precision=DOT)


@triton.jit(do_not_specialize=["point_count"])
def backward_kernel(
    xyz, neighbours, features, point_scores, score_weight, first_weight, first_bias, second_weight,
    second_bias, grad, d_features, d_point_scores, d_square_weights, d_first_weights, d_biases,
    point_count, geometry_width, h, slope,
    K: tl.constexpr, E: tl.constexpr, H: tl.constexpr, TWO_LAYERS: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Recompute each block's edges and backpropagate. Weight gradients are padded, per program."""
    program, column = tl.program_id(0), tl.arange(0, H)[None, :]
    d_feature_weight, d_encoding_weight = tl.zeros((H, H), tl.float32), tl.zeros((H, H), tl.float32)
    d_first_weight, d_first_bias = tl.zeros((_GEOMETRY_CHANNELS, H), tl.float32), tl.zeros((H,), tl.float32)
    d_second_weight, d_second_bias = tl.zeros((H, H), tl.float32), tl.zeros((H,), tl.float32)
    block_start = program * (E // K)
    while block_start < point_count:
        point, neighbour, geometry = _load_edges(xyz, neighbours, block_start, point_count, K, E)
        mask = (block_start + tl.arange(0, E)[:, None] // K < point_count) & (column < h)
        hidden = _apply_layer(geometry, first_weight, first_bias, geometry_width, h, slope, _GEOMETRY_CHANNELS, H, DOT)
        encoding = hidden
        if TWO_LAYERS:
            encoding = _apply_layer(hidden, second_weight, second_bias, h, h, slope, H, H, DOT)

        d_neighbour_features, d_encoding, d_weight = _backpropagate_half(
            _gather_rows(features, neighbour, h, h, H), encoding, point_scores, score_weight, grad,
            d_point_scores, point, neighbour, mask, h, K, E, H, DOT,
        )  # fmt: skip
        tl.atomic_add(d_features + neighbour[:, None] * h + column, d_neighbour_features, mask, sem="relaxed")
        d_feature_weight += d_weight
        d_values, d_via_scores, d_weight = _backpropagate_half(
            encoding, encoding, point_scores + h, score_weight + h, grad + h, d_point_scores + h,
            point, neighbour, mask, h, K, E, H, DOT,
        )  # fmt: skip
        d_encoding_weight += d_weight

        d_linear = (d_encoding + d_values + d_via_scores) * tl.where(encoding > 0, 1.0, slope)
        if TWO_LAYERS:
            d_second_weight += tl.dot(tl.trans(hidden), d_linear, input_precision=DOT)
            d_second_bias += tl.sum(d_linear, 0)
            weight = _load_matrix(second_weight, h, h, h, H, H)
            d_linear = tl.dot(d_linear, tl.trans(weight), input_precision=DOT)
            d_linear *= tl.where(hidden > 0, 1.0, slope)
        d_first_weight += tl.dot(tl.trans(geometry), d_linear, input_precision=DOT)
        d_first_bias += tl.sum(d_linear, 0)
        block_start += tl.num_programs(0) * (E // K)

    pointers = d_square_weights + (3 * program * H + tl.arange(0, H)[:, None]) * H + column
    tl.store(pointers, d_feature_weight)
    tl.store(pointers + H * H, d_encoding_weight)
    tl.store(pointers + 2 * H * H, d_second_weight)
    rows = program * _GEOMETRY_CHANNELS + tl.arange(0, _GEOMETRY_CHANNELS)[:, None]
    tl.store(d_first_weights + rows * H + column, d_first_weight)
    tl.store(d_biases + 2 * program * H + tl.arange(0, H), d_first_bias)
    tl.store(d_biases + (2 * program + 1) * H + tl.arange(0, H), d_second_bias)


def get_kernel_constants(k: int, h: int, has_two_layers: bool, dtype: torch.dtype) -> dict[str, Any]:
    """Return the compile-time constants and launch options of the pooling kernels."""
    # Three tensor-core products match float32 precision, and one exceeds bfloat16's.
    precision = "tf32x3" if dtype == torch.float32 else "tf32"
    padded_h = max(16, triton.next_power_of_2(h))
    warp_count = padded_h // 16  # more warps mostly add synchronisation
    return {
        "K": k,
        "E": EDGES_PER_PROGRAM,
        "H": padded_h,
        "TWO_LAYERS": has_two_layers,
        "DOT": precision,
        "num_warps": warp_count,
    }


def pool_forward(slope: float, tensors: Sequence[Tensor]) -> Tensor:
    """Return the (N, 2h) pooled features, in the dtype of the (N, h) input features.

    `tensors` are the first seven arguments of `forward_kernel`, or nine with a second layer.
    """
    point_count, h = tensors[2].shape
    out = tensors[2].new_empty(point_count, 2 * h)
    program_count = triton.cdiv(tensors[1].numel(), EDGES_PER_PROGRAM)
    _launch_pooling(forward_kernel, program_count, slope, tensors, out)
    return out


def pool_backward(slope: float, tensors: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """Return the float32 gradients of `tensors[2:]`, for the (N, 2h) output gradient `grad`."""
    (point_count, h), geometry_width = tensors[2].shape, len(tensors[5])
    program_count = min(triton.cdiv(tensors[1].numel(), EDGES_PER_PROGRAM), _MAX_BACKWARD_PROGRAMS)
    padded_h = get_kernel_constants(1, h, False, grad.dtype)["H"]
    shapes = (3, padded_h, padded_h), (_GEOMETRY_CHANNELS.value, padded_h), (2, padded_h)
    point_grads = [grad.new_zeros(point_count, width, dtype=torch.float32) for width in (h, 2 * h)]
    partial_grads = [grad.new_empty(program_count, *shape, dtype=torch.float32) for shape in shapes]
    _launch_pooling(
        backward_kernel, program_count, slope, tensors, grad.contiguous(), *point_grads,
        *partial_grads,
    )  # fmt: skip
    d_square_weights, d_first_weight, d_biases = (partial_grad.sum(dim=0)[..., :h] for partial_grad in partial_grads)
    d_feature_weight, d_encoding_weight, d_second_weight = d_square_weights[:, :h]
    weight_grads = (
        torch.cat([d_feature_weight, d_encoding_weight], dim=1),
        d_first_weight[:geometry_width],
        d_biases[0],
        d_second_weight,
        d_biases[1],
    )
    return [*point_grads, *weight_grads][: len(tensors) - 2]


def _launch_pooling(
    kernel: Any, program_count: int, slope: float, tensors: Sequence[Tensor], *extra_tensors: Tensor
) -> None:
    xyz, neighbours, features, point_scores, *weights = tensors
    (point_count, h), has_two_layers = features.shape, len(weights) == 5
    weights += [] if has_two_layers else weights[-2:]  # never read
    inputs = (xyz.float(), neighbours, features, point_scores, *(tensor.float() for tensor in weights))
    launch_kernel(
        kernel, program_count, *(tensor.contiguous() for tensor in inputs), *extra_tensors,
        point_count, len(weights[1]), h, slope,
        **get_kernel_constants(neighbours.shape[1], h, has_two_layers, features.dtype),
    )  # fmt: skip
