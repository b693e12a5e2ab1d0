"""Hole filling and edge refinement of a float32 disparity image, where NaN is invalid."""

from typing import Any

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel
from pc3d_kernels.cpu.simd import broadcast_scalar, load_vector, maximum, minimum, reduce_sum, select_lanes, widen_lanes

PATCH_RADIUS = 2  # radius of the patch that is compared
BORDER_WIDTH, VOTE_ROW_STRIDE = 9, 3  # radius and row stride of the voting window
CANDIDATE_RADIUS = 4  # px to the neighbours whose disparities are candidates
LANES = 16
_BRIGHTNESS_LIMITS = np.array([28] * 15 + [0], np.uint16)
_COST_CAPS = np.array([15, 12, 12] * 5 + [0], np.uint16)
_CHANNEL_WEIGHTS = np.array([3, 10, 10] * 5 + [0], np.uint32)


@jit_kernel
def fill_rows(disparity: np.ndarray, filled: np.ndarray) -> None:
    """Fill each hole in a row of (H, W) `disparity` with its smaller end value: the background."""
    for y in range(disparity.shape[0]):
        last_valid = np.float32(np.nan)
        for x in range(disparity.shape[1]):
            last_valid = last_valid if np.isnan(disparity[y, x]) else disparity[y, x]
            filled[y, x] = last_valid
        last_valid = np.float32(np.nan)
        for x in range(disparity.shape[1] - 1, -1, -1):
            last_valid = last_valid if np.isnan(disparity[y, x]) else disparity[y, x]
            filled[y, x] = np.fmin(filled[y, x], last_valid)


@jit_kernel
def find_occluded(disparity: np.ndarray, occluded: np.ndarray) -> None:
    """Set (H, W) bool `occluded` where a pixel is occluded in, or left of, the right image."""
    for y in range(disparity.shape[0]):
        min_right_x = np.inf  # over all pixels to the right of x in the left image
        for x in range(disparity.shape[1] - 1, -1, -1):
            right_x = x - disparity[y, x]
            occluded[y, x] = right_x < -0.5 or right_x > min_right_x + 0.5
            min_right_x = right_x if right_x < min_right_x else min_right_x


@jit_inline
def _load_uint16(image: Any, index: Any) -> Any:
    return widen_lanes(load_vector(image, index, LANES), np.uint16)


@jit_inline
def _compute_abs_diff(a: Any, b: Any) -> Any:
    return maximum(a, b) - minimum(a, b)


@jit_inline
def _compute_weights(brightness: Any, centre: Any) -> Any:
    """Return 64 at the `centre` brightness, falling to 0 at a difference of 28; lane 15 is 0."""
    limits = load_vector(_BRIGHTNESS_LIMITS, 0, LANES)
    similarity = limits - minimum(_compute_abs_diff(brightness, centre), limits)
    return similarity * similarity * 5 >> 6


@jit_inline
def _compute_patch_cost(left: Any, right: Any, grey_triplets: Any, y: int, x: int, disparity: int) -> float:
    """Return the weighted patch cost. One vector holds a row of five three-channel pixels."""
    right_x = min(max(x - disparity, PATCH_RADIUS), left.shape[1] - 4 - PATCH_RADIUS)
    costs = weight_sums = broadcast_scalar(np.uint16(0), LANES)
    centre = broadcast_scalar(np.uint16(left[y, x, 0]), LANES)
    for row in range(y - PATCH_RADIUS, y + PATCH_RADIUS + 1):
        left_values = _load_uint16(left, (row, x - PATCH_RADIUS, 0))
        right_values = _load_uint16(right, (row, right_x - PATCH_RADIUS, 0))
        weight = _compute_weights(_load_uint16(grey_triplets, (row, x - PATCH_RADIUS, 0)), centre)
        costs += weight * minimum(_compute_abs_diff(left_values, right_values), load_vector(_COST_CAPS, 0, LANES))
        weight_sums += weight
    weighted_costs = widen_lanes(costs, np.uint32) * load_vector(_CHANNEL_WEIGHTS, 0, LANES)
    return float(0.3 * reduce_sum(weighted_costs) / reduce_sum(weight_sums))


@jit_inline
def _compute_support(grey: Any, disparity: Any, y: int, x: int, candidate: float) -> float:
    """Return the similarity-weighted fraction of nearby pixels with disparity `candidate`."""
    votes = weight_sums = broadcast_scalar(np.uint16(0), LANES)
    centre = broadcast_scalar(np.uint16(grey[y, x]), LANES)
    for row in range(y - BORDER_WIDTH, y + BORDER_WIDTH + 1, VOTE_ROW_STRIDE):
        weight = _compute_weights(_load_uint16(grey, (row, x - 7)), centre)
        difference = load_vector(disparity, (row, x - 7), LANES) - candidate
        votes = votes + select_lanes(difference * difference < 2.25, weight, 0)
        weight_sums = weight_sums + weight
    return float(reduce_sum(votes) / reduce_sum(weight_sums))


@jit_kernel
def refine_edge_pixels(
    left: np.ndarray,
    right: np.ndarray,
    grey: np.ndarray,
    grey_triplets: np.ndarray,
    disparity: np.ndarray,
    uncertain_mask: np.ndarray,
    vote_weight: float,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Assign each pixel of `uncertain_mask` the neighbouring disparity with the lowest cost.

    The cost is low if similar pixels match at that disparity, and if they already have it.

    Args:
        left, right: (H, W, 3) uint8 brightness and half its two gradients. All inputs but
            `uncertain_mask` are padded by `BORDER_WIDTH` on every side, relative to `out`.
        grey, grey_triplets: the left brightness, with one and three channels.
        disparity: float32, without NaN.
    """
    candidates = np.empty(9, np.float32)
    for y in range(start + BORDER_WIDTH, stop + BORDER_WIDTH):
        for x in range(BORDER_WIDTH, BORDER_WIDTH + out.shape[1]):
            if not uncertain_mask[np.uint64(y - BORDER_WIDTH), np.uint64(x - BORDER_WIDTH)]:
                continue
            candidates[0], candidate_count = disparity[y, x], 1
            for dy in range(-CANDIDATE_RADIUS, CANDIDATE_RADIUS + 1, CANDIDATE_RADIUS):
                for dx in range(-CANDIDATE_RADIUS, CANDIDATE_RADIUS + 1, CANDIDATE_RADIUS):
                    neighbour, index = disparity[np.uint64(y + dy), np.uint64(x + dx)], 0
                    while index < candidate_count and abs(candidates[np.uint64(index)] - neighbour) > 2:
                        index += 1
                    if index == candidate_count:
                        candidates[candidate_count] = neighbour
                        candidate_count = candidate_count + 1
            min_cost = np.inf
            for candidate in candidates[: candidate_count if candidate_count > 1 else 0]:
                cost = _compute_patch_cost(left, right, grey_triplets, y, x, int(np.rint(candidate)))
                cost -= vote_weight * _compute_support(grey, disparity, y, x, candidate)
                if cost < min_cost:
                    min_cost, out[y - BORDER_WIDTH, x - BORDER_WIDTH] = cost, candidate
