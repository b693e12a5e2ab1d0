"""Local spatial encoding and attentive pooling: RandLA-Net's one operator on edges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import leaky_relu

from pc3d.ops.backend import can_use_cpu_kernels, can_use_triton, check_indices, to_kernel_array
from pc3d.ops.layers import dense
from pc3d_kernels.cpu.network import attention as kernels
from pc3d_kernels.cpu.runtime import run_in_parallel, sum_in_parallel

RELATIVE_EDGE_CHANNELS, ABSOLUTE_EDGE_CHANNELS = 4, 10  # channels of `compute_edge_geometry`


def compute_edge_geometry(centres: Tensor, neighbour_xyz: Tensor, channel_count: int) -> Tensor:
    """Return `[|p - q|, p - q, p, q]` for (N, 3) points p and their (N, k, 3) neighbours q.

    If `channel_count` is `RELATIVE_EDGE_CHANNELS`, the positions p and q themselves are omitted.
    """
    centres = centres[:, None].expand_as(neighbour_xyz)
    offsets = centres - neighbour_xyz
    relative = [offsets.norm(dim=-1, keepdim=True), offsets]
    return torch.cat(
        relative if channel_count == RELATIVE_EDGE_CHANNELS else [*relative, centres, neighbour_xyz], dim=-1
    )


def attentive_pool(
    xyz: Tensor,
    neighbours: Tensor,
    features: Tensor,
    encoder: Sequence[tuple[Tensor, Tensor]],
    score_weight: Tensor,
    slope: float,
) -> Tensor:
    """Concatenate each neighbour's features with its position encoding, and average them by attention.

    Args:
        xyz: (N, 3) positions.
        neighbours: (N, k) indices.
        features: (N, h).
        encoder: weight and bias of one or two LeakyReLU layers, from `compute_edge_geometry` to h channels.
        score_weight: (2h, 2h), from the concatenated channels to a score for each of them.
        slope: the negative slope of the encoder's LeakyReLU.

    Returns:
        (N, 2h) pooled values.
    """
    half_width = features.shape[1]
    fused_function = _select_fused_function(features, neighbours)
    if fused_function and not xyz.requires_grad:
        # The features' term of the scores is the same on every edge to a point, so it is computed per point.
        point_scores = dense(features, score_weight[:half_width])
        layers = [tensor for layer in encoder for tensor in layer]
        return fused_function.apply(slope, xyz, neighbours, features, point_scores, score_weight[half_width:], *layers)
    encoding = compute_edge_geometry(xyz, xyz[neighbours], len(encoder[0][0])).to(score_weight.dtype)
    for weight, bias in encoder:
        encoding = leaky_relu(encoding @ weight + bias, slope)
    values = torch.cat([features[neighbours], encoding], dim=-1)
    return (values * torch.softmax(values @ score_weight, dim=1)).sum(dim=1)


def _select_fused_function(features: Tensor, neighbours: Tensor) -> Any:
    if can_use_cpu_kernels(features, features.shape[1]):
        return _AttentivePool
    if not can_use_triton(features) or features.dtype == torch.float64 or not len(features):
        return None
    from pc3d_kernels.cuda.network.attention import EDGES_PER_PROGRAM, MAX_HALF_WIDTH

    is_supported = features.shape[1] <= MAX_HALF_WIDTH and EDGES_PER_PROGRAM % neighbours.shape[1] == 0
    return _TritonPool if is_supported else None


def _build_kernel_arguments(
    slope: float, xyz: Tensor, neighbours: Tensor, *tensors: Tensor
) -> kernels.PoolingArguments:
    arrays = [to_kernel_array(tensor) for tensor in tensors]
    point_count, half_width = arrays[0].shape
    if len(arrays) == 5:
        arrays += [np.empty((0, half_width), np.float32), np.zeros(half_width, np.float32)]
    neighbour_indices = check_indices(to_kernel_array(neighbours, np.int32), point_count)
    arguments = kernels.PoolingArguments(to_kernel_array(xyz), neighbour_indices, *arrays, float(slope))  # type: ignore[call-arg, arg-type]
    shapes_match = (
        arguments.xyz.shape == (len(neighbour_indices), 3) == (point_count, 3)
        and arguments.edge_score_weight.shape == (half_width, 2 * half_width)
        and arguments.first_weight.shape in ((RELATIVE_EDGE_CHANNELS, half_width), (ABSOLUTE_EDGE_CHANNELS, half_width))
        and arguments.second_weight.shape in ((0, half_width), (half_width, half_width))
        and arguments.first_bias.shape == arguments.second_bias.shape == (half_width,)
    )
    if not shapes_match:
        raise ValueError(
            f"shape mismatch between the points or weights and features of shape {(point_count, half_width)}"
        )
    return arguments


def _compute_grain_size(arguments: kernels.PoolingArguments) -> int:
    return max(16, 4096 // arguments.features.shape[1])


class _AttentivePool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slope: float, *tensors: Tensor) -> Tensor:
        ctx.slope = slope
        ctx.save_for_backward(*tensors)
        arguments = _build_kernel_arguments(slope, *tensors)
        output = np.empty_like(arguments.point_scores)
        run_in_parallel(kernels.pool_forward, len(output), arguments, output, grain_size=_compute_grain_size(arguments))
        return torch.from_numpy(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = _build_kernel_arguments(ctx.slope, *ctx.saved_tensors)
        transposed = arguments.edge_score_weight.T.copy(), arguments.second_weight.T.copy()
        gradients = sum_in_parallel(
            kernels.pool_backward, len(grad), arguments, *transposed, to_kernel_array(grad),
            shapes=[np.shape(array) for array in arguments[2:-1]], grain_size=_compute_grain_size(arguments),
        )  # fmt: skip
        return None, None, None, *map(torch.from_numpy, gradients[: len(ctx.saved_tensors) - 2])


class _TritonPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slope: float, *tensors: Tensor) -> Tensor:
        from pc3d_kernels.cuda.network import attention

        ctx.slope = slope
        ctx.save_for_backward(*tensors)
        return attention.pool_forward(slope, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from pc3d_kernels.cuda.network import attention

        return None, None, None, *attention.pool_backward(ctx.slope, ctx.saved_tensors, grad)
