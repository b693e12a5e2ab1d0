"""Fused local spatial encoding and attentive pooling, forward and backward.

Edges are gathered, encoded, scored and summed in blocks, so the (N, k, d) tensors of the reference
implementation are never allocated. The backward pass recomputes each block.
"""

from typing import Any, NamedTuple

import numpy as np

from pc3d_kernels.cpu.network.matrices import (
    MIN_LANES,
    accumulate_vector,
    apply_leaky_relu,
    multiply_accumulate,
    multiply_matrices,
)
from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel, jit_subroutine
from pc3d_kernels.cpu.simd import broadcast_scalar, load_vector, maximum, reinterpret_lanes, store_vector

LANES = 2 * MIN_LANES
_BLOCK_ELEMENTS = 2048  # floats per buffer, so that several buffers fit in the L1 cache


class PoolingArguments(NamedTuple):
    """Float32 inputs of one pooling, with h feature and h encoding channels per edge: d = 2h."""

    xyz: np.ndarray  # (N, 3)
    neighbours: np.ndarray  # (N, k) int32
    features: np.ndarray  # (N, h)
    point_scores: np.ndarray  # (N, d), the features' term of the attention scores
    edge_score_weight: np.ndarray  # (h, d), maps the encodings to their term
    first_weight: np.ndarray  # (4 or 10, h)
    first_bias: np.ndarray
    second_weight: np.ndarray  # (h, h), or empty for an encoding of one layer
    second_bias: np.ndarray
    slope: float


class _EdgeBuffers(NamedTuple):
    """Work buffers with one row per edge."""

    geometry: np.ndarray  # (E, 4 or 10)
    hidden: np.ndarray  # (E, h) first layer's output, when there are two
    values: np.ndarray  # (E, d) neighbour's features, then the encoding
    weights: np.ndarray  # (E, d) scores, then their unnormalised softmax
    sums: np.ndarray  # (points, d) the softmax's denominators


@jit_subroutine
def _allocate_buffers(pooling: PoolingArguments) -> _EdgeBuffers:
    k, half_width = pooling.neighbours.shape[1], pooling.features.shape[1]
    point_count = max(4, _BLOCK_ELEMENTS // (k * 2 * half_width))
    return _EdgeBuffers(
        np.empty((point_count * k, len(pooling.first_weight)), np.float32),
        np.empty((point_count * k, half_width), np.float32),
        np.empty((point_count * k, 2 * half_width), np.float32),
        np.empty((point_count * k, 2 * half_width), np.float32),
        np.empty((point_count, 2 * half_width), np.float32),
    )


@jit_kernel
def pool_forward(pooling: PoolingArguments, out: np.ndarray, start: int, stop: int) -> None:
    """Write rows `start` to `stop` of the (N, d) float32 pooled features to `out`."""
    edges = _allocate_buffers(pooling)
    for block_start in range(start, stop, len(edges.sums)):
        _pool_block(pooling, edges, block_start, out[block_start : min(block_start + len(edges.sums), stop)])


@jit_subroutine
def _pool_block(pooling: PoolingArguments, edges: _EdgeBuffers, block_start: int, out: np.ndarray) -> None:
    """Pool `len(out)` points from `block_start`, leaving their edge values in `edges`."""
    k, half_width = pooling.neighbours.shape[1], pooling.features.shape[1]
    edge_count = len(out) * k
    _gather_edges(pooling, edges, block_start, len(out))
    encoding = edges.values[:edge_count, half_width:]
    if len(pooling.second_weight):
        hidden = edges.hidden[:edge_count]
        _apply_layer(edges.geometry, pooling.first_weight, pooling.first_bias, pooling.slope, hidden)
        _apply_layer(hidden, pooling.second_weight, pooling.second_bias, pooling.slope, encoding)
    else:
        _apply_layer(edges.geometry, pooling.first_weight, pooling.first_bias, pooling.slope, encoding)
    multiply_accumulate(encoding, pooling.edge_score_weight, edges.weights[:edge_count])
    _apply_attention(edges.weights, edges.values, k, edges.sums, out)


@jit_inline
def _gather_edges(pooling: PoolingArguments, edges: _EdgeBuffers, block_start: int, point_count: int) -> None:
    xyz, neighbours, geometry = pooling.xyz, pooling.neighbours, edges.geometry
    features = pooling.features
    scores = pooling.point_scores
    values = edges.values
    weights = edges.weights
    k = neighbours.shape[1]
    for local_index in range(point_count):
        point = np.uintp(block_start + local_index)
        px, py, pz = xyz[point, 0], xyz[point, 1], xyz[point, 2]
        for slot in range(k):
            edge, neighbour = np.uintp(local_index * k + slot), np.uintp(neighbours[point, slot])
            qx, qy, qz = xyz[neighbour, 0], xyz[neighbour, 1], xyz[neighbour, 2]
            dx, dy, dz = px - qx, py - qy, pz - qz
            geometry[edge, 0] = np.sqrt(dx * dx + dy * dy + dz * dz)
            geometry[edge, 1], geometry[edge, 2], geometry[edge, 3] = dx, dy, dz
            if geometry.shape[1] > 4:
                geometry[edge, 4], geometry[edge, 5], geometry[edge, 6] = px, py, pz
                geometry[edge, 7], geometry[edge, 8], geometry[edge, 9] = qx, qy, qz
            for column in range(0, features.shape[1], MIN_LANES):
                store_vector(values, (edge, column), load_vector(features, (neighbour, column), MIN_LANES))
                store_vector(weights, (edge, 2 * column), load_vector(scores, (neighbour, 2 * column), LANES))


@jit_inline
def _apply_layer(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, slope: float, out: np.ndarray) -> None:
    multiply_matrices(x, weight, out)
    for column in range(0, out.shape[1], MIN_LANES):
        bias_vector = load_vector(bias, column, MIN_LANES)
        for row in range(len(out)):
            value = load_vector(out, (row, column), MIN_LANES) + bias_vector
            store_vector(out, (row, column), apply_leaky_relu(value, value, slope))


@jit_inline
def _apply_attention(weights: np.ndarray, values: np.ndarray, k: int, sums: np.ndarray, out: np.ndarray) -> None:
    """Sum `values` over each point's k edges, weighted by the per-channel softmax of `weights`."""
    for point in range(len(out)):
        for column in range(0, out.shape[1], LANES):
            max_score = load_vector(weights, (point * k, column), LANES)
            for edge in range(point * k + 1, (point + 1) * k):
                max_score = maximum(max_score, load_vector(weights, (edge, column), LANES))
            weight_sum = pooled = broadcast_scalar(np.float32(0), LANES)
            for edge in range(point * k, (point + 1) * k):
                weight = _approximate_exp(load_vector(weights, (edge, column), LANES) - max_score)
                store_vector(weights, (edge, column), weight)
                weight_sum = weight_sum + weight
                pooled = pooled + weight * load_vector(values, (edge, column), LANES)
            store_vector(sums, (point, column), weight_sum)
            store_vector(out, (point, column), pooled / weight_sum)


@jit_inline
def _approximate_exp(x: Any) -> Any:
    """Return exp(x) for x <= 0, with a relative error of a few 1e-7, as 2^n * 2^residual."""
    power = maximum(x * 1.442695041, -40)  # smaller weights cause slow denormal numbers
    rounded = power + 12582912.0  # 1.5 * 2^23 leaves the nearest integer in the low bits
    residual = power - (rounded - 12582912.0)
    mantissa = 1 + residual * (
        0.69314697 + residual * (0.24022242 + residual * (0.05550733 + residual * (0.00967151 + residual * 0.00132647)))
    )
    exponent = reinterpret_lanes(rounded, np.int32) << 23
    return reinterpret_lanes(reinterpret_lanes(mantissa, np.int32) + exponent, np.float32)


@jit_kernel
def pool_backward(
    pooling: PoolingArguments,
    edge_score_transposed: np.ndarray,
    second_transposed: np.ndarray,
    grad: np.ndarray,
    d_features: np.ndarray,
    d_point_scores: np.ndarray,
    d_edge_score_weight: np.ndarray,
    d_first_weight: np.ndarray,
    d_first_bias: np.ndarray,
    d_second_weight: np.ndarray,
    d_second_bias: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Accumulate the gradients from rows `start` to `stop` of (N, d) `grad` in the `d_*` arrays."""
    edges = _allocate_buffers(pooling)
    k, half_width = pooling.neighbours.shape[1], pooling.features.shape[1]
    pooled = np.empty(edges.sums.shape, np.float32)
    d_encoding_buffer = np.empty(edges.hidden.shape, np.float32)
    d_hidden_buffer = np.empty(edges.hidden.shape, np.float32)
    for block_start in range(start, stop, len(pooled)):
        point_count = min(len(pooled), stop - block_start)
        edge_count = point_count * k
        _pool_block(pooling, edges, block_start, pooled[:point_count])
        encoding, d_scores = edges.values[:edge_count, half_width:], edges.weights[:edge_count]
        d_encoding, d_hidden = d_encoding_buffer[:edge_count], d_hidden_buffer[:edge_count]
        for local_index in range(point_count):
            _backpropagate_attention(
                edges, local_index, pooling.neighbours, block_start + local_index, pooled, grad,
                d_features, d_point_scores, d_encoding,
            )  # fmt: skip
        multiply_accumulate(encoding.T, d_scores, d_edge_score_weight)
        multiply_accumulate(d_scores, edge_score_transposed, d_encoding)
        if len(pooling.second_weight):
            _backpropagate_layer(edges.hidden, encoding, pooling.slope, d_encoding, d_second_weight, d_second_bias)
            multiply_matrices(d_encoding, second_transposed, d_hidden)
            encoding, d_encoding = edges.hidden[:edge_count], d_hidden
        _backpropagate_layer(edges.geometry, encoding, pooling.slope, d_encoding, d_first_weight, d_first_bias)


@jit_inline
def _backpropagate_attention(
    edges: _EdgeBuffers,
    local_index: int,
    neighbours: np.ndarray,
    point: int,
    pooled: np.ndarray,
    grad: np.ndarray,
    d_features: np.ndarray,
    d_point_scores: np.ndarray,
    d_encoding: np.ndarray,
) -> None:
    """Backpropagate one point through the softmax; the score gradient replaces `edges.weights`."""
    k, half_width = neighbours.shape[1], d_features.shape[1]
    weights, values = edges.weights, edges.values
    for column in range(0, 2 * half_width, MIN_LANES):
        scaled_grad = load_vector(grad, (point, column), MIN_LANES) / load_vector(
            edges.sums, (local_index, column), MIN_LANES
        )
        mean = load_vector(pooled, (local_index, column), MIN_LANES)
        for slot in range(k):
            edge, neighbour = local_index * k + slot, neighbours[np.uintp(point), slot]
            d_value = scaled_grad * load_vector(weights, (edge, column), MIN_LANES)
            d_score = d_value * (load_vector(values, (edge, column), MIN_LANES) - mean)
            store_vector(weights, (edge, column), d_score)
            accumulate_vector(d_point_scores, (neighbour, column), d_score)
            if column < half_width:
                accumulate_vector(d_features, (neighbour, column), d_value)
            else:
                store_vector(d_encoding, (edge, column - half_width), d_value)


@jit_inline
def _backpropagate_layer(
    x: np.ndarray, out: np.ndarray, slope: float, grad: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray
) -> None:
    """Accumulate `d_weight` and `d_bias`, and replace `grad` with the pre-activation gradient."""
    for column in range(0, grad.shape[1], MIN_LANES):
        bias_sum = broadcast_scalar(np.float32(0), MIN_LANES)
        for row in range(len(grad)):
            index = (row, column)
            d_linear = apply_leaky_relu(load_vector(out, index, MIN_LANES), load_vector(grad, index, MIN_LANES), slope)
            store_vector(grad, index, d_linear)
            bias_sum += d_linear
        accumulate_vector(d_bias, column, bias_sum)
    multiply_accumulate(x.T, grad, d_weight)
