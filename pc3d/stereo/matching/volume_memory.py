"""The memory budget and the allocation of cost volumes."""

import math
import threading

import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.disparity import round_up
from pc3d.stereo.matching.strips import Strip, split_into_strips
from pc3d_kernels.cpu.simd import BYTE_LANES

MEMORY_BUDGET = 2**30  # bytes, for all volumes
_REUSED_BYTES = 2**26  # reused between calls, since page faults take longer than the matching
_HALO_ROWS = 32  # the length of a vertical path before it enters a strip
_CACHE_LINE = 64

_thread_state = threading.local()


def plan_volume_strips(
    row_count: int, column_count: int, disparity_count: int, bytes_per_cost: int = 2, budget: int | None = None
) -> list[Strip]:
    """Split a volume's rows into strips that fit `budget` bytes, by default `MEMORY_BUDGET`."""
    # Sized for the widest SIMD vectors, so that every processor gives the same result.
    max_rows = (budget or MEMORY_BUDGET) // (bytes_per_cost * column_count * round_up(disparity_count, _CACHE_LINE))
    if max_rows < min(row_count, 3 * _HALO_ROWS):
        raise InputError(
            f"a cost volume of {column_count} columns and {disparity_count} disparities is too large to match in "
            "memory; downscale the images or lower max_disparity"
        )
    return split_into_strips(row_count, row_count if row_count <= max_rows else max_rows - 2 * _HALO_ROWS, _HALO_ROWS)


def allocate_volume_pair(row_count: int, column_count: int, disparity_count: int) -> np.ndarray:
    """Return uninitialised (2, rows, columns, padded disparities) uint8, valid until this thread's next call."""
    shape = 2, row_count, column_count, round_up(disparity_count, BYTE_LANES)
    size = math.prod(shape)
    if not hasattr(_thread_state, "buffer"):
        _thread_state.buffer = np.empty(_REUSED_BYTES + _CACHE_LINE, np.uint8)
    buffer = _thread_state.buffer if size <= _REUSED_BYTES else np.empty(size + _CACHE_LINE, np.uint8)
    # Aligned, so that no vector spans two cache lines.
    return buffer[-buffer.ctypes.data % _CACHE_LINE :][:size].reshape(shape)
