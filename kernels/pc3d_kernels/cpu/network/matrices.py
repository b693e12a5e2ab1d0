"""Arithmetic on cache-sized float32 matrices, for use in other kernels.

Every output matrix has contiguous rows and a multiple of `MIN_LANES` columns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import intrinsic

from pc3d_kernels.cpu.runtime import jit_inline, jit_subroutine
from pc3d_kernels.cpu.simd import HAS_AVX512, broadcast_scalar, load_vector, select_lanes, store_vector

MIN_LANES = 8
# Four rows of this many columns fill about half of the vector registers.
_MAX_LANES = 64 if HAS_AVX512 else 16


@intrinsic
def _erase_layout(typing_context: Any, array: Any) -> Any:
    """Cast `array` to Numba's layout "A", so that one compiled function accepts every view."""
    strided_type = array.copy(layout="A")

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.nrt.incref(builder, array, args[0])
        return args[0]

    return strided_type(array), generate_code


def _make_panel_multiplier(lanes: int) -> Callable[..., Any]:
    """Return a function that multiplies all complete panels of `lanes` columns from `column`."""

    @jit_inline
    def multiply_panels(a: Any, b: Any, out: Any, accumulate: bool, column: int) -> int:
        last_row = len(out) - 1
        while column + lanes <= out.shape[1]:
            for tile_start in range(0, len(out), 4):
                # A partial tile repeats its last row, which is written twice with one value.
                r0, r1 = np.uintp(tile_start), np.uintp(min(tile_start + 1, last_row))
                r2 = np.uintp(min(tile_start + 2, last_row))
                r3 = np.uintp(min(tile_start + 3, last_row))
                s0 = s1 = s2 = s3 = broadcast_scalar(np.float32(0), lanes)
                if accumulate:
                    s0, s1 = (load_vector(out, (r0, column), lanes), load_vector(out, (r1, column), lanes))
                    s2, s3 = (load_vector(out, (r2, column), lanes), load_vector(out, (r3, column), lanes))
                for k in range(len(b)):
                    weights = load_vector(b, (k, column), lanes)
                    s0 += weights * a[r0, k]
                    s1 += weights * a[r1, k]
                    s2 += weights * a[r2, k]
                    s3 += weights * a[r3, k]
                store_vector(out, (r0, column), s0)
                store_vector(out, (r1, column), s1)
                store_vector(out, (r2, column), s2)
                store_vector(out, (r3, column), s3)
            column += lanes
        return column

    return multiply_panels


_multiply_max_lanes = _make_panel_multiplier(_MAX_LANES)
_multiply_32_lanes = _make_panel_multiplier(min(_MAX_LANES, 32))
_multiply_16_lanes, _multiply_min_lanes = (_make_panel_multiplier(16), _make_panel_multiplier(MIN_LANES))


@jit_subroutine
def _multiply_strided(a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    column = _multiply_max_lanes(a, b, out, accumulate, np.intp(0))
    column = _multiply_32_lanes(a, b, out, accumulate, column)
    column = _multiply_16_lanes(a, b, out, accumulate, column)
    _multiply_min_lanes(a, b, out, accumulate, column)


@jit_inline
def multiply_matrices(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Compute `out = a @ b`. `a` may be any view, including a transposed one."""
    _multiply_strided(_erase_layout(a), _erase_layout(b), _erase_layout(out), np.bool_(False))


@jit_inline
def multiply_accumulate(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Compute `out += a @ b`."""
    _multiply_strided(_erase_layout(a), _erase_layout(b), _erase_layout(out), np.bool_(True))


@jit_inline
def accumulate_vector(array: np.ndarray, index: Any, vector: Any) -> None:
    """Add a `vector` of `MIN_LANES` lanes to `array` at `index`."""
    store_vector(array, index, load_vector(array, index, MIN_LANES) + vector)


@jit_inline
def apply_leaky_relu(sign: Any, value: Any, slope: float) -> Any:
    """Return LeakyReLU(`value`) if `sign` is `value`, or its gradient if `sign` is its output."""
    return select_lanes(sign > 0, value, value * slope)
