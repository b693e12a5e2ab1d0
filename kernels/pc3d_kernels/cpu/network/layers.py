"""The network's per-point layers, forward and backward, each in one pass over memory.

Matrices are contiguous float32 with one row per point. An absent operand is an empty array. Each
kernel processes rows `start` to `stop`.
"""

import numpy as np

from pc3d_kernels.cpu.network.matrices import (
    MIN_LANES,
    accumulate_vector,
    apply_leaky_relu,
    multiply_accumulate,
    multiply_matrices,
)
from pc3d_kernels.cpu.runtime import jit_kernel
from pc3d_kernels.cpu.simd import broadcast_scalar, load_vector, maximum, select_lanes, store_vector

BLOCK_ROWS = 64  # rows per block, which stays in the cache between operations


@jit_kernel
def apply_dense(
    x: np.ndarray,
    weight: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    addend: np.ndarray,
    addend_indices: np.ndarray,
    slope: float,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write `leaky_relu((x @ weight) * scale + shift + addend[addend_indices])` to (N, C) `out`.

    An empty `weight` is the identity.
    """
    source = out if len(weight) else x
    for block_start in range(start, stop, BLOCK_ROWS):
        block_stop = min(block_start + BLOCK_ROWS, stop)
        if len(weight):
            multiply_matrices(x[block_start:block_stop], weight, out[block_start:block_stop])
        for row in range(block_start, block_stop):
            addend_index = addend_indices[row] if len(addend_indices) else row
            for column in range(0, out.shape[1], MIN_LANES):
                value = load_vector(source, (row, column), MIN_LANES) * load_vector(scale, column, MIN_LANES)
                value += load_vector(shift, column, MIN_LANES)
                if len(addend):
                    value += load_vector(addend, (addend_index, column), MIN_LANES)
                store_vector(out, (row, column), apply_leaky_relu(value, value, slope))


@jit_kernel
def accumulate_transposed_product(x: np.ndarray, y: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Add `x.T @ y` to (A, B) `out`, for (N, A) `x` and (N, B) `y`."""
    for block_start in range(start, stop, BLOCK_ROWS):
        block_stop = min(block_start + BLOCK_ROWS, stop)
        multiply_accumulate(x[block_start:block_stop].T, y[block_start:block_stop], out)


@jit_kernel
def accumulate_moments(x: np.ndarray, centre: np.ndarray, sums: np.ndarray, start: int, stop: int) -> None:
    """Add the column sums of (N, C) `x - centre`, and of its square, to (2, C) `sums`."""
    for block_start in range(start, stop, BLOCK_ROWS):
        for column in range(0, x.shape[1], MIN_LANES):
            value_sum = square_sum = broadcast_scalar(np.float32(0), MIN_LANES)
            for row in range(block_start, min(block_start + BLOCK_ROWS, stop)):
                value = load_vector(x, (row, column), MIN_LANES) - load_vector(centre, column, MIN_LANES)
                value_sum, square_sum = value_sum + value, square_sum + value * value
            accumulate_vector(sums, (0, column), value_sum)
            accumulate_vector(sums, (1, column), square_sum)


@jit_kernel
def backpropagate_activation(
    grad: np.ndarray,
    out: np.ndarray,
    slope: float,
    x: np.ndarray,
    centre: np.ndarray,
    d_linear: np.ndarray,
    sums: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Backpropagate (N, C) `grad` into `d_linear`, through the LeakyReLU whose output is `out`.

    The column sums of `d_linear` and of `d_linear * (x - centre)` are added to (2, C) `sums`.
    """
    for block_start in range(start, stop, BLOCK_ROWS):
        for column in range(0, x.shape[1], MIN_LANES):
            value_sum = weighted_sum = broadcast_scalar(np.float32(0), MIN_LANES)
            for row in range(block_start, min(block_start + BLOCK_ROWS, stop)):
                index = (row, column)
                value = apply_leaky_relu(load_vector(out, index, MIN_LANES), load_vector(grad, index, MIN_LANES), slope)
                store_vector(d_linear, index, value)
                value_sum += value
                weighted_sum += value * (load_vector(x, index, MIN_LANES) - load_vector(centre, column, MIN_LANES))
            accumulate_vector(sums, (0, column), value_sum)
            accumulate_vector(sums, (1, column), weighted_sum)


@jit_kernel
def combine_linear(x: np.ndarray, y: np.ndarray, factors: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Write `x * factors[0] + y * factors[1] + factors[2]` to (N, C) `out`."""
    for row in range(start, stop):
        for column in range(0, x.shape[1], MIN_LANES):
            value = load_vector(x, (row, column), MIN_LANES) * load_vector(factors, (0, column), MIN_LANES)
            value += load_vector(y, (row, column), MIN_LANES) * load_vector(factors, (1, column), MIN_LANES)
            store_vector(out, (row, column), value + load_vector(factors, (2, column), MIN_LANES))


@jit_kernel
def scatter_add(x: np.ndarray, row_indices: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Add (N, C) `x` to `out[row_indices]`, accumulating repeated indices."""
    for row in range(start, stop):
        for column in range(0, x.shape[1], MIN_LANES):
            accumulate_vector(out, (row_indices[row], column), load_vector(x, (row, column), MIN_LANES))


@jit_kernel
def apply_max_pool(x: np.ndarray, groups: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Write `x[groups].max(axis=1)` to (M, C) `out`, for (M, k) indices `groups`."""
    for row in range(start, stop):
        for column in range(0, x.shape[1], MIN_LANES):
            max_value = load_vector(x, (groups[row, 0], column), MIN_LANES)
            for slot in range(1, groups.shape[1]):
                max_value = maximum(max_value, load_vector(x, (groups[row, slot], column), MIN_LANES))
            store_vector(out, (row, column), max_value)


@jit_kernel
def backpropagate_max_pool(
    x: np.ndarray, groups: np.ndarray, out: np.ndarray, grad: np.ndarray, d_x: np.ndarray, start: int, stop: int
) -> None:
    """Add (M, C) `grad` to (N, C) `d_x` at the first maximal element of each group."""
    for row in range(start, stop):
        for column in range(0, x.shape[1], MIN_LANES):
            max_value = load_vector(out, (row, column), MIN_LANES)
            remaining_grad = load_vector(grad, (row, column), MIN_LANES)
            for slot in range(groups.shape[1]):
                index = (groups[row, slot], column)
                assigned_grad = select_lanes(load_vector(x, index, MIN_LANES) == max_value, remaining_grad, 0)
                accumulate_vector(d_x, index, assigned_grad)
                remaining_grad -= assigned_grad
