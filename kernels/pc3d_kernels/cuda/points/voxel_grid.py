"""Assignment of points to voxels, with the same voxels and hashes as the CPU kernels."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from pc3d_kernels.cpu.points.voxel_grid import HASH_MULTIPLIERS, MAX_VOXEL_INDEX, ORIGIN_PHASE, SPLITMIX_MULTIPLIERS


def compute_voxel_hashes(xyz: Tensor, grid_parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N, 3) float64 offsets and (N,) int64 hashes, for a (2, 3) origin and voxel size."""
    origin, voxel_size = grid_parameters
    offsets = (xyz.double() - origin).clamp(-MAX_VOXEL_INDEX * voxel_size, MAX_VOXEL_INDEX * voxel_size)
    i, j, k = (offsets / voxel_size + ORIGIN_PHASE).floor().long().unbind(1)
    return offsets, _mix_bits(i * HASH_MULTIPLIERS[0] + j * HASH_MULTIPLIERS[1] + k + 1)


def group_by_voxel(voxel_hashes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return (V,) unique hashes, (N,) voxel indices, (N,) sort order and (V + 1,) offsets in it."""
    sorted_hashes, order = voxel_hashes.sort(stable=True)
    unique_hashes, sorted_indices, counts = sorted_hashes.unique_consecutive(return_inverse=True, return_counts=True)
    voxel_indices = torch.empty_like(order).index_copy_(0, order, sorted_indices)
    return unique_hashes, voxel_indices, order, torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def reduce_segments(values: Tensor, starts: Tensor, reduction: str) -> Tensor:
    """Return the "mean", "min" or "max" of each non-empty segment of (N,) `values`."""
    if (scatter_module := import_torch_scatter()) is not None:
        try:
            return scatter_module.segment_csr(values, starts, reduce=reduction)
        except RuntimeError:  # a CPU-only build
            pass
    # Pass a matrix, since torch assigns a whole thread block to each segment of a vector.
    reduced = torch.segment_reduce(values[:, None], reduction, offsets=starts, unsafe=True)
    return reduced[:, 0]


@cache
def import_torch_scatter() -> Any:
    """Return the `torch_scatter` module, or None if it is missing or incompatible with torch."""
    try:
        import torch_scatter
    except ImportError, OSError, RuntimeError:
        return None
    return torch_scatter


def compute_hash_priorities(voxel_hashes: Tensor, seed: int) -> Tensor:
    """Return (N,) float64 priorities in [0, 1) that depend only on each int64 hash and `seed`."""
    return _shift_right_unsigned(_mix_bits(voxel_hashes + seed), 11).double() * 2.0**-53


def _shift_right_unsigned(value: Tensor, bit_count: int) -> Tensor:
    """Shift int64 `value` right by `bit_count`, filling with zeros."""
    return (value >> bit_count) & ((1 << 64 - bit_count) - 1)


def _mix_bits(value: Tensor) -> Tensor:
    value = (value ^ _shift_right_unsigned(value, 30)) * (SPLITMIX_MULTIPLIERS[0] - 2**64)
    value = (value ^ _shift_right_unsigned(value, 27)) * (SPLITMIX_MULTIPLIERS[1] - 2**64)
    return value ^ _shift_right_unsigned(value, 31)
