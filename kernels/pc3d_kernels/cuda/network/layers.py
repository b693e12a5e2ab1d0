"""The network's per-point operators as Triton kernels. Sums are float32."""

# Triton interprets parameter annotations, so only constexpr parameters are annotated.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from pc3d_kernels.cuda.runtime import launch_kernel

ROWS = 64  # per program
_TILE_CHANNELS = tl.constexpr(32)  # channels; one size for all layers, since each takes 1 s to compile


@triton.jit
def _get_tile_indices(row_count, width, ROWS: tl.constexpr):
    """Return this program's row indices, column indices and bounds mask."""
    tiles_per_row = tl.cdiv(width, _TILE_CHANNELS)
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % tiles_per_row * _TILE_CHANNELS + tl.arange(0, _TILE_CHANNELS)[None, :]
    return row, column, (row < row_count) & (column < width)


@triton.jit(do_not_specialize=["row_count", "addend_count"])
def dense_kernel(
    x, weight, scale, shift, addend, addend_indices, out, row_count, input_width, width,
    addend_count, slope,
    ROWS: tl.constexpr,
):  # fmt: skip
    row, column, mask = _get_tile_indices(row_count, width, ROWS)
    y, inner, inner_start = tl.zeros((ROWS, _TILE_CHANNELS), tl.float32), tl.arange(0, _TILE_CHANNELS), 0
    while inner_start < input_width:
        inner_column, inner_row = inner_start + inner[None, :], inner_start + inner[:, None]
        x_tile = tl.load(x + row * input_width + inner_column, (row < row_count) & (inner_column < input_width), 0.0)
        weight_tile = tl.load(weight + inner_row * width + column, (inner_row < input_width) & (column < width), 0.0)
        y += tl.dot(x_tile, weight_tile, input_precision="tf32x3")
        inner_start += _TILE_CHANNELS
    if scale is not None:
        y *= tl.load(scale + column, column < width)
    if shift is not None:
        y += tl.load(shift + column, column < width)
    if addend is not None:
        source_row = row if addend_indices is None else tl.load(addend_indices + row, row < row_count, 0).to(tl.int64)
        y += tl.load(addend + source_row * width + column, mask & (source_row >= 0) & (source_row < addend_count), 0.0)
    tl.store(out + row * width + column, tl.where(y > 0, y, y * slope), mask)


@triton.jit(do_not_specialize=["row_count", "k", "source_count"])
def max_pool_kernel(
    x, groups, out, row_count, width, k, source_count,
    RETURN_INDICES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, column, mask = _get_tile_indices(row_count, width, ROWS)
    max_value = tl.full((ROWS, _TILE_CHANNELS), -float("inf"), tl.float32)
    max_index = tl.zeros_like(row + column)
    slot = 0
    while slot < k:
        source_row = tl.load(groups + row * k + slot, row < row_count, 0).to(tl.int64)
        is_valid = mask & (source_row >= 0) & (source_row < source_count)
        value = tl.load(x + source_row * width + column, is_valid, -float("inf")).to(tl.float32)
        is_new_max = (value > max_value) | (value != value) | (slot == 0)  # NaN propagates, as in torch
        max_value = tl.where(is_new_max, value, max_value)
        max_index = tl.where(is_new_max, source_row, max_index)
        slot += 1
    tl.store(out + row * width + column, max_index if RETURN_INDICES else max_value, mask)


def apply_dense(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    slope: float,
    addend: Tensor | None,
    addend_indices: Tensor | None,
) -> Tensor:
    """Return (N, C) `leaky_relu((x @ weight) * scale + shift + addend[addend_indices])`.

    Tensors are float32 with compatible shapes. No gradient is recorded.
    """
    row_count, (input_width, width) = x.shape[0], weight.shape
    operands = (tensor if tensor is None else tensor.contiguous() for tensor in (scale, shift, addend, addend_indices))
    out, addend_count = x.new_empty(row_count, width), 0 if addend is None else addend.shape[0]
    launch_kernel(
        dense_kernel, _count_programs(row_count, width), x.contiguous(), weight.contiguous(),
        *operands, out, row_count, input_width, width, addend_count, float(slope), ROWS=ROWS,
    )  # fmt: skip
    return out


def apply_max_pool(x: Tensor, groups: Tensor) -> Tensor:
    """Return (M, C) `x[groups].max(1)`. If `x` needs a gradient, torch gathers the maxima."""
    (row_count, k), width = groups.shape, x.shape[1]
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    out = x.new_empty(row_count, width, dtype=torch.int64 if needs_grad else None)
    launch_kernel(
        max_pool_kernel, _count_programs(row_count, width), x.contiguous(), groups.contiguous(),
        out, row_count, width, k, len(x), RETURN_INDICES=needs_grad, ROWS=ROWS,
    )  # fmt: skip
    return x.gather(0, out) if needs_grad else out


def _count_programs(row_count: int, width: int) -> int:
    return -(-row_count // ROWS) * -(-width // _TILE_CHANNELS.value)
