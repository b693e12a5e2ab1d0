"""The network's per-point operators. Each public function ends in its plain torch definition."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import leaky_relu

from pc3d.ops.backend import can_use_cpu_kernels, can_use_triton, check_indices, is_on_accelerator, to_kernel_array
from pc3d_kernels.cpu.network import layers as kernels
from pc3d_kernels.cpu.network.matrices import MIN_LANES
from pc3d_kernels.cpu.runtime import run_in_parallel, sum_in_parallel

_EMPTY_MATRIX, _EMPTY_INDICES = np.empty((0, 0), np.float32), np.empty(0, np.int32)
_MIN_TASK_ELEMENTS = 1 << 17  # a multiply-add counts as 1/8 of an element
_MAX_GROUP_COUNT = 1 << 15  # bounds the (M, k, C) temporary of the plain max pooling


def dense(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    slope: float = 1.0,
    add: Tensor | None = None,
    add_rows: Tensor | None = None,
) -> Tensor:
    """Return `leaky_relu((x @ weight) * scale + shift + add[add_rows], slope)`; each term is optional.

    `x` is (N, a), `weight` (a, b), `scale` and `shift` (b,), and `add` (N, b) or, with (N,)
    `add_rows`, (M, b).
    """
    if can_use_cpu_kernels(x, MIN_LANES if add is None else weight.shape[1]):
        return _Dense.apply(x, weight, scale, shift, slope, add, add_rows)
    if _can_use_triton_dense(x):
        from pc3d_kernels.cuda.network import layers

        _check_dense_shapes(x, weight, scale, shift, add, add_rows)
        return layers.apply_dense(x, weight, scale, shift, slope, add, add_rows)
    weight = weight if scale is None else weight * scale
    y = x @ weight if shift is None else torch.addmm(shift, x, weight)
    if add is not None:
        y = y + (add if add_rows is None else add.index_select(0, add_rows))
    return y if slope == 1 else leaky_relu(y, slope)


def batch_norm(
    x: Tensor, gain: Tensor, offset: Tensor, eps: float, slope: float, add: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise the columns of (N, C) `x`, then `leaky_relu(x * gain + offset + add, slope)`.

    Also returns the columns' means and biased variances, detached.
    """
    if can_use_cpu_kernels(x, x.shape[1]):
        return _BatchNorm.apply(x, gain, offset, eps, slope, add)
    # Unlike `functional.batch_norm`, this returns the statistics and accepts a single row.
    y, mean, precision = torch.native_batch_norm(x, gain, offset, None, None, True, 0, eps)
    y, variance = y if add is None else y + add, precision.detach() ** -2 - eps
    return y if slope == 1 else leaky_relu(y, slope), mean.detach(), variance


def max_pool(x: Tensor, groups: Tensor) -> Tensor:
    """Return the (M, C) channel-wise maximum of (N, C) `x` over each row of (M, k) indices `groups`."""
    if can_use_cpu_kernels(x, x.shape[1]):
        return _MaxPool.apply(x, groups)
    if can_use_triton(x) and x.dtype != torch.float64:
        from pc3d_kernels.cuda.network import layers

        return layers.apply_max_pool(x, groups)
    if is_on_accelerator(x) and len(groups) > _MAX_GROUP_COUNT:
        return torch.cat([max_pool(x, chunk) for chunk in groups.split(_MAX_GROUP_COUNT)])
    return x[groups].max(dim=1).values


def _can_use_triton_dense(x: Tensor) -> bool:
    """Return whether to use Triton. Training and half precision use torch's matrix products."""
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type)
    return is_float32 and x.ndim == 2 and not torch.is_grad_enabled() and can_use_triton(x)


def _check_dense_shapes(x: Any, weight: Any, scale: Any, shift: Any, add: Any, add_rows: Any) -> None:
    """Validate the shapes of arrays or tensors, since the kernels do not check bounds."""
    depth, width = (x.shape[1],) * 2 if weight is None else weight.shape
    if add is not None:
        row_count = (add if add_rows is None else add_rows).shape[0]
        if (row_count, add.shape[1]) != (x.shape[0], width):
            raise ValueError(f"`add` has shape {(row_count, add.shape[1])}, expected {(len(x), width)}")
    if depth != x.shape[1] or any(vector.shape[0] < width for vector in (scale, shift) if vector is not None):
        raise ValueError(f"shape mismatch: `x` has {x.shape[1]} channels, and the layer maps {depth} to {width}")


def _compute_grain_size(width: int, depth: int = 0) -> int:
    row_count = _MIN_TASK_ELEMENTS // (width * (1 + depth // 8) + 1)
    return max(1, row_count // kernels.BLOCK_ROWS) * kernels.BLOCK_ROWS


def _pad_columns(values: np.ndarray) -> np.ndarray:
    """Append zero columns up to a multiple of `MIN_LANES`."""
    padding = -values.shape[-1] % MIN_LANES
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)]) if padding else values


def _run_dense_kernel(
    x: np.ndarray,
    weight: np.ndarray | None,
    scale: np.ndarray | None = None,
    shift: np.ndarray | None = None,
    slope: float = 1.0,
    add: np.ndarray | None = None,
    add_rows: np.ndarray | None = None,
) -> Tensor:
    _check_dense_shapes(x, weight, scale, shift, add, add_rows)
    depth, width = (0, x.shape[1]) if weight is None else weight.shape
    scale = _pad_columns(np.ones(width, np.float32) if scale is None else scale)
    shift = _pad_columns(np.zeros(width, np.float32) if shift is None else shift)
    if add is not None and add_rows is not None:
        check_indices(add_rows, len(add))
    output = np.empty((len(x), len(scale)), np.float32)
    run_in_parallel(
        kernels.apply_dense, len(x), x, _EMPTY_MATRIX if weight is None else _pad_columns(weight),
        scale, shift, _EMPTY_MATRIX if add is None else add, _EMPTY_INDICES if add_rows is None else add_rows,
        float(slope), output, grain_size=_compute_grain_size(width, depth),
    )  # fmt: skip
    return torch.from_numpy(output[:, :width])


def _to_optional_array(tensor: Tensor | None, dtype: type = np.float32) -> np.ndarray | None:
    return None if tensor is None else to_kernel_array(tensor, dtype)


def _run_reduction(kernel: Any, x: np.ndarray, *args: Any, shape: tuple[int, ...]) -> np.ndarray:
    return sum_in_parallel(kernel, len(x), x, *args, shapes=[shape], grain_size=_compute_grain_size(x.shape[1]))[0]


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, scale, shift, ctx.slope, add, add_rows = inputs
        y = _run_dense_kernel(
            to_kernel_array(x), to_kernel_array(weight), _to_optional_array(scale), _to_optional_array(shift),
            ctx.slope, _to_optional_array(add), _to_optional_array(add_rows, np.int32),
        )  # fmt: skip
        ctx.save_for_backward(x, weight, scale, add_rows, None if ctx.slope == 1 else y)
        ctx.add_shape = None if add is None else tuple(add.shape)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale, add_rows, y = ctx.saved_tensors
        needs_x, _, needs_scale, needs_shift, _, needs_add, _ = ctx.needs_input_grad
        grad = grad if y is None else torch.where(y > 0, grad, grad * ctx.slope)
        padded_grad = _pad_columns(to_kernel_array(grad))
        product = _run_reduction(
            kernels.accumulate_transposed_product,
            to_kernel_array(x),
            padded_grad,
            shape=(len(weight), padded_grad.shape[1]),
        )
        d_weight = torch.from_numpy(product[:, : weight.shape[1]])
        d_scale = (d_weight * weight).sum(0) if needs_scale else None
        if scale is not None:
            weight, d_weight = weight * scale, d_weight * scale
        d_x = _run_dense_kernel(to_kernel_array(grad), to_kernel_array(weight.T)) if needs_x else None
        d_add = grad if needs_add else None
        if needs_add and add_rows is not None:
            indices = to_kernel_array(add_rows, np.int32)
            d_add = torch.from_numpy(_run_reduction(kernels.scatter_add, padded_grad, indices, shape=ctx.add_shape))
        d_shift = None
        if needs_shift:
            zero = np.zeros(padded_grad.shape[1], np.float32)
            sums = _run_reduction(kernels.accumulate_moments, padded_grad, zero, shape=(2, len(zero)))
            d_shift = torch.from_numpy(sums[0, : weight.shape[1]])
        return d_x, d_weight, d_scale, d_shift, None, d_add, None


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, gain, offset, eps, ctx.slope, add = inputs
        values = to_kernel_array(x)
        # Moments about an approximate mean avoid catastrophic cancellation in the variance.
        centre = values[:: len(values) // 16 + 1].mean(axis=0)
        first_moment, second_moment = _run_reduction(
            kernels.accumulate_moments, values, centre, shape=(2, len(centre))
        ) / len(x)
        ctx.mean, variance = centre + first_moment, np.maximum(second_moment - first_moment**2, 0)
        ctx.precision = 1 / np.sqrt(variance + eps)
        ctx.scale = to_kernel_array(gain) * ctx.precision
        shift = to_kernel_array(offset) - ctx.mean * ctx.scale
        y = _run_dense_kernel(values, None, ctx.scale, shift, ctx.slope, _to_optional_array(add))
        statistics = torch.from_numpy(ctx.mean), torch.from_numpy(variance)
        ctx.save_for_backward(x, y)
        ctx.mark_non_differentiable(*statistics)
        return y, *statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        x, y = map(to_kernel_array, ctx.saved_tensors)
        d_linear = np.empty_like(x)
        d_offset, moment = _run_reduction(
            kernels.backpropagate_activation, to_kernel_array(grad), y, float(ctx.slope), x, ctx.mean,
            d_linear, shape=(2, x.shape[1]),
        )  # fmt: skip
        # Differentiating the statistics subtracts the gradient's mean and its projection onto x.
        projection = -ctx.scale * ctx.precision**2 * moment / len(x)
        factors = np.stack([ctx.scale, projection, -ctx.scale * d_offset / len(x) - projection * ctx.mean])
        needs_add = ctx.needs_input_grad[5]
        d_x = np.empty_like(x) if needs_add else d_linear
        run_in_parallel(
            kernels.combine_linear, len(x), d_linear, x, factors, d_x, grain_size=_compute_grain_size(x.shape[1])
        )
        gradients = map(torch.from_numpy, (d_x, moment * ctx.precision, d_offset))
        return *gradients, None, None, torch.from_numpy(d_linear) if needs_add else None


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Tensor) -> Tensor:
        indices = check_indices(to_kernel_array(groups, np.int32), len(x))
        output = np.empty((len(indices), x.shape[1]), np.float32)
        run_in_parallel(
            kernels.apply_max_pool,
            len(indices),
            to_kernel_array(x),
            indices,
            output,
            grain_size=_compute_grain_size(x.shape[1], 32),
        )
        y = torch.from_numpy(output)
        ctx.save_for_backward(x, groups, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, groups, y = ctx.saved_tensors
        (d_x,) = sum_in_parallel(
            kernels.backpropagate_max_pool, len(y), to_kernel_array(x), to_kernel_array(groups, np.int32),
            to_kernel_array(y), to_kernel_array(grad), shapes=[x.shape], grain_size=_compute_grain_size(x.shape[1], 32),
        )  # fmt: skip
        return torch.from_numpy(d_x), None
