"""Cost aggregation. Each function takes a (D, H, W) float32 volume and its `GreyViews`, and returns a volume."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from pc3d.stereo.classic.costs import check_window
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import volumes as volume_kernels


class GreyViews(NamedTuple):
    """Two (H, W) uint8 images, and the disparity range of their cost volume."""

    left: np.ndarray
    right: np.ndarray
    disparity_range: range


def box(volume: np.ndarray, views: GreyViews, window: int = 5) -> np.ndarray:
    """Return the mean cost over a square of `window` pixels."""
    return _filter_slices(volume, lambda costs: cv2.blur(costs, (check_window(window), window)))


def gaussian(volume: np.ndarray, views: GreyViews, sigma: float = 1.5) -> np.ndarray:
    """Return the costs blurred with a Gaussian of `sigma` pixels."""
    return _filter_slices(volume, lambda costs: cv2.GaussianBlur(costs, (0, 0), sigma))


def shiftable(volume: np.ndarray, views: GreyViews, window: int = 7) -> np.ndarray:
    """Return the minimum mean cost of all windows that contain the pixel, so that one can avoid an edge."""
    kernel = np.ones((check_window(window), window), np.uint8)
    return _filter_slices(volume, lambda costs: cv2.erode(cv2.blur(costs, kernel.shape), kernel))


def cross(volume: np.ndarray, views: GreyViews, length: int = 7, contrast: int = 15, iterations: int = 1) -> np.ndarray:
    """Return the mean cost over the cross-based support region common to both images (Zhang, 2009).

    An arm is shorter than `length` pixels, and ends where brightness differs by `contrast` or more.
    """
    left_arms, right_arms = (np.empty((4, *views.left.shape), np.int32) for _ in range(2))
    volume_kernels.compute_arm_lengths(np.ascontiguousarray(views.left), length, contrast, left_arms)
    volume_kernels.compute_arm_lengths(np.ascontiguousarray(views.right), length, contrast, right_arms)
    volume = np.array(volume, np.float32, order="C")
    for _ in range(iterations):
        run_in_parallel(
            volume_kernels.aggregate_cross_regions,
            len(volume),
            volume,
            left_arms,
            right_arms,
            views.disparity_range.start,
        )
    return volume


def across_disparities(volume: np.ndarray, views: GreyViews, neighbour_weight: float = 0.2) -> np.ndarray:
    """Blend each cost with those of both adjacent disparities by `neighbour_weight`, to favour slanted surfaces."""
    weights = np.array([[neighbour_weight], [1 - 2 * neighbour_weight], [neighbour_weight]], np.float32)
    flat = volume.reshape(len(volume), -1)
    return cv2.filter2D(flat, -1, weights, borderType=cv2.BORDER_REPLICATE).reshape(volume.shape)


def _filter_slices(volume: np.ndarray, apply_filter: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    filtered = np.empty_like(volume)

    def filter_range(start: int, stop: int) -> None:
        for index in range(start, stop):
            filtered[index] = apply_filter(volume[index])

    run_in_parallel(filter_range, len(volume))
    return filtered
