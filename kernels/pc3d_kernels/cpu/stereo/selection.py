"""Selection of each block's best disparity from a volume of aggregated costs."""

from typing import Any

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel
from pc3d_kernels.cpu.simd import (
    BYTE_LANES,
    broadcast_scalar,
    find_first_lane,
    load_vector,
    minimum,
    reduce_min,
    select_lanes,
    store_vector,
    widen_lanes,
)

PEAK_RADIUS = 2  # disparities within this distance of the best belong to the same minimum
_LANE_INDICES = np.arange(BYTE_LANES, dtype=np.uint8)
_BLOCKS_PER_VECTOR = BYTE_LANES // 2


@jit_inline
def _find_right_view_minima(aggregated: Any, y: int, right_minima: Any) -> None:
    """Write each mirrored right pixel's minimum cost (high byte) and its disparity modulo 256."""
    _, column_count, padded_count = aggregated.shape
    right_minima[:] = 0xFFFF
    for offset in range(0, padded_count, BYTE_LANES):
        disparities = widen_lanes(load_vector(_LANE_INDICES, 0, BYTE_LANES) + offset, np.uint16)
        # Blocks are visited a vector apart: a load that overlaps a recent store would stall.
        for phase in range(_BLOCKS_PER_VECTOR):
            for x in range(phase, column_count, _BLOCKS_PER_VECTOR):
                packed_cost = (
                    widen_lanes(load_vector(aggregated, (y, x, offset), BYTE_LANES), np.uint16) << 8 | disparities
                )
                right_x = 2 * (column_count - x) - 1 + offset
                store_vector(
                    right_minima, right_x, minimum(load_vector(right_minima, right_x, BYTE_LANES), packed_cost)
                )


@jit_inline
def _find_best_disparity(aggregated: Any, y: int, x: int) -> int:
    """Return the first disparity index with the minimum aggregated cost."""
    lane_minima = broadcast_scalar(np.uint8(255), BYTE_LANES)
    for offset in range(0, aggregated.shape[2], BYTE_LANES):
        lane_minima = minimum(lane_minima, load_vector(aggregated, (y, x, offset), BYTE_LANES))
    min_cost = reduce_min(lane_minima)
    best_index = 0
    for offset in range(aggregated.shape[2] - BYTE_LANES, -1, -BYTE_LANES):
        lane = find_first_lane(load_vector(aggregated, (y, x, offset), BYTE_LANES) == min_cost)
        best_index = offset + lane if lane < BYTE_LANES else best_index
    return best_index


@jit_inline
def _find_second_minimum(aggregated: Any, y: int, x: int, best_index: int) -> Any:
    """Return the minimum aggregated cost further than `PEAK_RADIUS` from `best_index`."""
    lane_minima = broadcast_scalar(np.uint8(255), BYTE_LANES)
    for offset in range(0, aggregated.shape[2], BYTE_LANES):
        start = min(max(best_index - PEAK_RADIUS - offset, -BYTE_LANES), BYTE_LANES)
        peak_mask = load_vector(_LANE_INDICES, 0, BYTE_LANES) - start <= 2 * PEAK_RADIUS
        lane_minima = minimum(
            lane_minima, select_lanes(peak_mask, 255, load_vector(aggregated, (y, x, offset), BYTE_LANES))
        )
    return reduce_min(lane_minima)


@jit_inline
def _compute_side_excess(volume: Any, y: int, x: int, index: int, radius: int, disparity_count: int) -> Any:
    """Return the costs at `index - radius` and `index + radius`, minus the cost at `index`."""
    centre_cost = np.float32(volume[y, x, np.uint64(index)])
    lower = np.float32(volume[y, x, np.uint64(max(index - radius, 0))])
    upper = np.float32(volume[y, x, np.uint64(min(index + radius, disparity_count - 1))])
    return lower - centre_cost, upper - centre_cost


@jit_inline
def _fit_subpixel_offset(lower: Any, upper: Any, penalty_p1: Any) -> Any:
    """Return the offset, -0.5 to 0.5, of an equiangular fit to the minimum and its neighbours.

    Most paths add `penalty_p1` to both neighbours. It is subtracted to avoid a bias to integers.
    """
    slope = max(max(lower, upper) - np.float32(0.75) * np.float32(penalty_p1), np.float32(4))
    return np.float32(0.5) * (lower - upper) / max(slope, abs(lower - upper))


@jit_kernel
def select_disparities(
    costs: np.ndarray,
    aggregated: np.ndarray,
    disparity_count: int,
    penalty_p1: np.uint8,
    disparity: np.ndarray,
    uniqueness: np.ndarray,
    sharpness: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Select disparities for rows `start` to `stop`. Outputs are (rows, columns) float32.

    Args:
        costs, aggregated: (rows, columns, D) uint8, padded beyond `disparity_count`.
        disparity: the best subpixel index. NaN at either end of the range, and where the
            matched right pixel has its minimum at another disparity.
        uniqueness: 1 - minimum / second minimum.
        sharpness: the mean increase of the unaggregated `costs` on both sides of the minimum.
    """
    _, column_count, padded_count = aggregated.shape
    right_minima = np.empty(2 * column_count + padded_count, np.uint16)
    best_indices = np.empty(column_count, np.int64)
    second_minima = np.empty(column_count, np.float32)
    for y in range(start, stop):
        _find_right_view_minima(aggregated, y, right_minima)
        # Separate short loops let the processor overlap the searches of several blocks.
        for x in range(column_count):
            best_indices[x] = _find_best_disparity(aggregated, y, x)
        for x in range(column_count):
            second_minima[x] = _find_second_minimum(aggregated, y, x, best_indices[x])
        for x in range(column_count):
            best_index, second_minimum = best_indices[x], second_minima[x]
            is_consistent = np.uint8(right_minima[np.uint64(2 * (column_count - x) - 1 + best_index)]) == np.uint8(
                best_index
            )
            lower, upper = _compute_side_excess(aggregated, y, x, best_index, 1, disparity_count)
            subpixel = np.float32(best_index) + _fit_subpixel_offset(lower, upper, penalty_p1)
            disparity[y, x] = subpixel if is_consistent and 0 < best_index < disparity_count - 1 else np.float32(np.nan)
            min_cost = np.float32(aggregated[y, x, np.uint64(best_index)])
            uniqueness[y, x] = (second_minimum - min_cost) / max(second_minimum, np.float32(1))
            lower, upper = _compute_side_excess(costs, y, x, best_index, PEAK_RADIUS + 1, disparity_count)
            sharpness[y, x] = (lower + upper) / np.float32(2)
