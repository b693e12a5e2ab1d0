"""Semi-global aggregation of a (rows, columns, D) uint8 volume on 4 paths (Hirschmüller, 2008).

A disparity change of 1 between adjacent blocks costs `penalty_p1`, and a larger change their entry
in `penalties_p2`. That entry is 0 at the volume's borders, where paths start.
"""

from typing import Any

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel
from pc3d_kernels.cpu.simd import (
    BYTE_LANES,
    add_saturating,
    average_lanes,
    broadcast_scalar,
    load_vector,
    minimum,
    reduce_min,
    slide_lanes,
    store_vector,
)

_LAST_LANE = BYTE_LANES - 1


@jit_inline
def _advance_path(
    costs: Any, block: Any, paths: Any, source: Any, target: Any, path_minimum: Any, penalty_p1: Any, penalty_p2: Any
) -> Any:
    """Extend the path at `paths[source]`, whose minimum is `path_minimum`, to `block`.

    Write it to `paths[target]` and return its minimum. A `penalty_p2` of 0 restarts the path.
    """
    last_offset = costs.shape[2] - BYTE_LANES
    max_cost = broadcast_scalar(np.uint8(255), BYTE_LANES)
    lower, current, new_minimum = max_cost, load_vector(paths, (*source, 0), BYTE_LANES), max_cost
    offset = 0
    while True:
        upper = load_vector(paths, (*source, offset + BYTE_LANES), BYTE_LANES) if offset != last_offset else max_cost
        adjacent = minimum(slide_lanes(lower, current, _LAST_LANE), slide_lanes(current, upper, 1))
        penalty = minimum(minimum(current, add_saturating(adjacent, penalty_p1)) - path_minimum, penalty_p2)
        value = add_saturating(load_vector(costs, (*block, offset), BYTE_LANES), penalty)
        store_vector(paths, (*target, offset), value)
        lower, current, new_minimum = current, upper, minimum(new_minimum, value)
        # LLVM cannot infer this loop's trip count, typically 2, so it does not unroll it.
        if offset == last_offset:
            return reduce_min(new_minimum)
        offset += BYTE_LANES


@jit_kernel
def aggregate_vertical_paths(
    costs: np.ndarray, penalty_p1: np.uint8, penalties_p2: np.ndarray, aggregated: np.ndarray, start: int, stop: int
) -> None:
    """Write the mean of the downward and upward paths for columns `start` to `stop`.

    `penalties_p2` is (rows + 1, columns) uint8, between each block and the one above it.
    """
    row_count, column_count, disparity_count = costs.shape
    minima = np.zeros(column_count, np.uint8)
    for y in range(row_count):
        previous_y = max(y - 1, 0)
        for x in range(start, stop):
            minima[x] = _advance_path(
                costs, (y, x), aggregated, (previous_y, x), (y, x), minima[x], penalty_p1,
                penalties_p2[y, x],
            )  # fmt: skip
    upward_costs = np.empty((column_count, disparity_count), np.uint8)
    for y in range(row_count - 1, -1, -1):
        for x in range(start, stop):
            minima[x] = _advance_path(
                costs, (y, x), upward_costs, (x,), (x,), minima[x], penalty_p1,
                penalties_p2[y + 1, x],
            )  # fmt: skip
        for offset in range(start * disparity_count, stop * disparity_count, BYTE_LANES):
            downward_cost = load_vector(aggregated, (y, 0, offset), BYTE_LANES)
            upward_cost = load_vector(upward_costs, (0, offset), BYTE_LANES)
            store_vector(aggregated, (y, 0, offset), average_lanes(downward_cost, upward_cost))


@jit_kernel
def aggregate_horizontal_paths(
    costs: np.ndarray, penalty_p1: np.uint8, penalties_p2: np.ndarray, aggregated: np.ndarray, start: int, stop: int
) -> None:
    """Average rows `start` to `stop` of `aggregated` with the mean of both row paths.

    `penalties_p2` is (rows, columns + 1) uint8, between each block and the one on its left.
    """
    _, column_count, disparity_count = costs.shape
    paths = np.empty((2, column_count, disparity_count), np.uint8)
    for y in range(start, stop):
        # Each step depends on the previous one, so the two paths are interleaved.
        rightward_min = leftward_min = np.uint8(0)
        for x in range(column_count):
            previous_x, penalty_p2 = max(x - 1, 0), penalties_p2[y, x]
            rightward_min = _advance_path(
                costs, (y, x), paths, (0, previous_x), (0, x), rightward_min, penalty_p1, penalty_p2
            )
            reverse_x = column_count - 1 - x
            next_x = column_count - 1 - previous_x
            penalty_p2 = penalties_p2[y, column_count - x]
            leftward_min = _advance_path(
                costs, (y, reverse_x), paths, (1, next_x), (1, reverse_x), leftward_min, penalty_p1,
                penalty_p2,
            )  # fmt: skip
        for offset in range(0, column_count * disparity_count, BYTE_LANES):
            mean_cost = average_lanes(
                load_vector(paths, (0, 0, offset), BYTE_LANES), load_vector(paths, (1, 0, offset), BYTE_LANES)
            )
            store_vector(
                aggregated,
                (y, 0, offset),
                average_lanes(load_vector(aggregated, (y, 0, offset), BYTE_LANES), mean_cost),
            )
