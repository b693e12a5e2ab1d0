"""Refinements. Each function takes a match and the (H, W) uint8 left image, and returns a match."""

from dataclasses import replace

import numpy as np

from pc3d.stereo.classic.costs import check_window
from pc3d.stereo.disparity import Match, fill_holes
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import filters as filter_kernels


def fill(match: Match, left: np.ndarray) -> Match:
    """Fill occluded pixels with the adjacent background, and mismatches with the median along 16 rays.

    Filled pixels have confidence 0.
    """
    hole_mask, filled = np.isnan(match.disparity), fill_holes(match.disparity, inner_rows=True)
    mismatch_mask = hole_mask if match.occluded is None else hole_mask & ~match.occluded
    run_in_parallel(filter_kernels.compute_ray_medians, len(filled), match.disparity, mismatch_mask, filled)
    confidence = np.where(hole_mask, filled * 0, match.confidence)
    return Match(filled, confidence, match.occluded)


def median(match: Match, left: np.ndarray, window: int = 5) -> Match:
    """Replace each disparity with the median of its valid neighbours. NaN pixels stay NaN."""
    filtered = np.empty_like(match.disparity)
    run_in_parallel(
        filter_kernels.apply_median_filter, len(filtered), match.disparity, check_window(window) // 2, filtered
    )
    return replace(match, disparity=filtered)


def bilateral(
    match: Match, left: np.ndarray, sigma: float = 2.0, contrast: float = 25, max_difference: float = 2
) -> Match:
    """Average the neighbours within `max_difference` px of disparity, weighted by distance and brightness."""
    offsets = np.arange(-int(np.ceil(2 * sigma)), int(np.ceil(2 * sigma)) + 1)
    spatial_weights = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * sigma**2))
    range_weights, filtered = np.exp(-(np.arange(256) ** 2) / (2 * contrast**2)), np.empty_like(match.disparity)
    guide = np.ascontiguousarray(left, np.int16)
    run_in_parallel(
        filter_kernels.apply_bilateral_filter,
        len(filtered),
        match.disparity,
        guide,
        spatial_weights,
        range_weights,
        float(max_difference),
        filtered,
    )
    return replace(match, disparity=filtered)
