"""Matching costs. Each function takes two (H, W) uint8 images and the disparity range.

It returns a (D, H, W) float32 volume from 0, a perfect match, to 1. The cost of a match outside the
right image is unspecified.
"""

from collections.abc import Callable

import cv2
import numpy as np

from pc3d.core.errors import InputError
from pc3d_kernels.cpu.runtime import run_in_parallel

CostFunction = Callable[[np.ndarray, np.ndarray, range], np.ndarray]

_MAX_DIFFERENCE = 40  # the difference in grey levels at which the cost saturates at 1


def sad(left: np.ndarray, right: np.ndarray, disparity_range: range, window: int = 5) -> np.ndarray:
    """Return the sum of absolute differences over `window` x `window` pixels."""
    return build_cost_volume(
        left, right, disparity_range, lambda a, b: _compute_window_mean(cv2.absdiff(a, b), window) / _MAX_DIFFERENCE
    )


def ssd(left: np.ndarray, right: np.ndarray, disparity_range: range, window: int = 5) -> np.ndarray:
    """Return the root of the sum of squared differences, which ranks identically and suits the same penalties."""
    return build_cost_volume(
        left.astype(np.float32),
        right.astype(np.float32),
        disparity_range,
        lambda a, b: np.sqrt(_compute_window_mean((a - b) ** 2, window).clip(0)) / _MAX_DIFFERENCE,
    )


def ncc(left: np.ndarray, right: np.ndarray, disparity_range: range, window: int = 7) -> np.ndarray:
    """Return the normalised cross-correlation cost, which is invariant to gain."""
    # Brightness patches are nearly parallel as vectors, so the angle between them is scaled up.
    return _build_correlation_costs(
        left, right, disparity_range, window, False, lambda correlation: 3 * np.sqrt(2 - 2 * correlation)
    )


def zncc(left: np.ndarray, right: np.ndarray, disparity_range: range, window: int = 7) -> np.ndarray:
    """Return the zero-mean normalised cross-correlation cost, which is invariant to gain and offset."""
    return _build_correlation_costs(
        left, right, disparity_range, window, True, lambda correlation: (1 - correlation) / 2
    )


def rank(left: np.ndarray, right: np.ndarray, disparity_range: range, window: int = 7) -> np.ndarray:
    """Return the difference in the number of darker neighbours."""
    left_ranks, right_ranks = (
        np.sum(_compare_neighbours(image, window), axis=0, dtype=np.float32) for image in (left, right)
    )
    return build_cost_volume(
        left_ranks,
        right_ranks,
        disparity_range,
        lambda a, b: _compute_window_mean(cv2.absdiff(a, b), 3) * (2 / window**2),
    )


def census(left: np.ndarray, right: np.ndarray, disparity_range: range, window: int = 7) -> np.ndarray:
    """Return the fraction of neighbours that are darker than the centre in exactly one image."""

    def encode_census(image: np.ndarray) -> np.ndarray:
        bits = _compare_neighbours(image, window)
        codes = np.zeros((-(-len(bits) // 64), *image.shape), np.uint64)
        for index, bit in enumerate(bits):
            codes[index // 64] |= bit.astype(np.uint64) << np.uint64(index % 64)
        return codes

    def compute_hamming_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.bitwise_count(a ^ b).sum(axis=0, dtype=np.float32) / (window**2 - 1)

    return build_cost_volume(encode_census(left), encode_census(right), disparity_range, compute_hamming_distance)


def gradient(left: np.ndarray, right: np.ndarray, disparity_range: range, window: int = 5) -> np.ndarray:
    """Return the absolute difference of the clipped horizontal gradients."""
    left_gradient, right_gradient = (cv2.Sobel(image, cv2.CV_32F, 1, 0).clip(-30, 30) for image in (left, right))
    return build_cost_volume(
        left_gradient,
        right_gradient,
        disparity_range,
        lambda a, b: _compute_window_mean(cv2.absdiff(a, b), window) / 30,
    )


def mixed(*weighted_costs: tuple[float, CostFunction]) -> CostFunction:
    """Return a cost function that is a weighted mean, such as `mixed((2, census), (1, gradient))`."""
    total_weight = sum(weight for weight, _ in weighted_costs)

    def compute_mixed_costs(left: np.ndarray, right: np.ndarray, disparity_range: range) -> np.ndarray:
        volume = np.zeros((len(disparity_range), *left.shape), np.float32)
        for weight, compute_costs in weighted_costs:
            volume += compute_costs(left, right, disparity_range) * np.float32(weight / total_weight)
        return volume

    return compute_mixed_costs


def build_cost_volume(
    left: np.ndarray,
    right: np.ndarray,
    disparity_range: range,
    compare_features: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return a (D, H, W) volume from (..., H, W) features, which `compare_features` maps to (H, W) costs."""
    width, left_padding, right_padding = left.shape[-1], max(disparity_range.stop, 0), max(-disparity_range.start, 0)
    padded = np.pad(right, [(0, 0)] * (right.ndim - 1) + [(left_padding, right_padding)], "edge")
    volume = np.empty((len(disparity_range), *left.shape[-2:]), np.float32)

    def fill_slices(start: int, stop: int) -> None:
        for index in range(start, stop):
            shifted = padded[..., left_padding - disparity_range[index] :][..., :width]
            np.minimum(compare_features(left, shifted), 1, out=volume[index])

    run_in_parallel(fill_slices, len(disparity_range))
    return volume


def check_window(window: int) -> int:
    """Return `window`, or raise InputError unless it is positive and odd."""
    if window < 1 or window % 2 == 0:
        raise InputError(f"`window` must be a positive odd number of pixels, got {window}")
    return window


def _compute_window_mean(image: np.ndarray, window: int) -> np.ndarray:
    return cv2.boxFilter(image, cv2.CV_32F, (check_window(window), window))


def _compare_neighbours(image: np.ndarray, window: int) -> list[np.ndarray]:
    """Return, for each offset in the window, the (H, W) mask of pixels whose neighbour there is darker."""
    (height, width), padded = image.shape, np.pad(image, check_window(window) // 2, "edge")
    return [padded[y : y + height, x : x + width] < image for y, x in np.ndindex(window, window)]


def _build_correlation_costs(
    left: np.ndarray,
    right: np.ndarray,
    disparity_range: range,
    window: int,
    subtract_mean: bool,
    to_cost: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    def compute_window_statistics(image: np.ndarray) -> np.ndarray:
        values = image.astype(np.float32) - 128 * subtract_mean  # reduces cancellation error
        mean = _compute_window_mean(values, window) * subtract_mean
        # The constant gives a uniform window zero correlation, and avoids a division by zero.
        return np.stack([values, mean, 1 / np.sqrt(_compute_window_mean(values**2, window) - mean**2 + 0.05)])

    def compare_features(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return to_cost(((_compute_window_mean(a[0] * b[0], window) - a[1] * b[1]) * a[2] * b[2]).clip(-1, 1))

    return build_cost_volume(
        compute_window_statistics(left), compute_window_statistics(right), disparity_range, compare_features
    )
