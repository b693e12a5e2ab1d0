"""Filters of (H, W) float32 disparity that ignore NaN. Each fills rows `start` to `stop`."""

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel


@jit_inline
def _insert_sorted(values: np.ndarray, value_count: int, value: float) -> int:
    """Insert `value` into the first `value_count` sorted `values`, and return the new count."""
    index = value_count
    while index and values[index - 1] > value:
        values[index], index = values[index - 1], index - 1
    values[index] = value
    return value_count + 1


@jit_kernel
def apply_median_filter(disparity: np.ndarray, radius: int, out: np.ndarray, start: int, stop: int) -> None:
    """Write the median of the square window of `radius` around each valid pixel."""
    height, width = disparity.shape
    values = np.empty((2 * radius + 1) ** 2, np.float32)
    for y in range(start, stop):
        for x in range(width):
            value_count = 0
            for row in range(max(y - radius, 0), min(y + radius + 1, height)):
                for column in range(max(x - radius, 0), min(x + radius + 1, width)):
                    if not np.isnan(disparity[row, column]):
                        value_count = _insert_sorted(values, value_count, disparity[row, column])
            out[y, x] = np.nan if np.isnan(disparity[y, x]) else values[value_count // 2]


@jit_kernel
def compute_ray_medians(disparity: np.ndarray, target_mask: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Write the median of the first valid values along 16 rays, for the pixels of `target_mask`."""
    height, width = disparity.shape
    values = np.empty(16, np.float32)
    for y in range(start, stop):
        for x in range(width):
            value_count = 0
            for ray in range(16 if target_mask[y, x] else 0):
                dy, dx = np.sin(ray * np.pi / 8), np.cos(ray * np.pi / 8)
                distance = 1.0
                while True:
                    row, column = int(np.rint(y + distance * dy)), int(np.rint(x + distance * dx))
                    if not (0 <= row < height and 0 <= column < width):
                        break
                    if not np.isnan(disparity[row, column]):
                        value_count = _insert_sorted(values, value_count, disparity[row, column])
                        break
                    distance = max(distance + 1, distance * 1.1)  # geometric steps cross wide holes
            if value_count:
                out[y, x] = values[value_count // 2]


@jit_kernel
def apply_bilateral_filter(
    disparity: np.ndarray,
    guide: np.ndarray,
    spatial_weights: np.ndarray,
    range_weights: np.ndarray,
    max_difference: float,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the `guide`-weighted mean of the neighbours within `max_difference` of each pixel."""
    height, width = disparity.shape
    radius = len(spatial_weights) // 2
    for y in range(start, stop):
        for x in range(width):
            weighted_sum = weight_sum = 0.0
            for row in range(max(y - radius, 0), min(y + radius + 1, height)):
                for column in range(max(x - radius, 0), min(x + radius + 1, width)):
                    if abs(disparity[row, column] - disparity[y, x]) <= max_difference:
                        weight = spatial_weights[row - y + radius, column - x + radius]
                        weight *= range_weights[abs(guide[row, column] - guide[y, x])]
                        weighted_sum = weighted_sum + weight * disparity[row, column]
                        weight_sum = weight_sum + weight
            out[y, x] = weighted_sum / weight_sum if weight_sum else np.nan
