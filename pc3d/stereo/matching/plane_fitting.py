"""Slanted-plane smoothing, after Yamaguchi et al. (ECCV 2014): a plane for each small segment."""

import cv2
import numpy as np

from pc3d.stereo.disparity import Match, fill_holes
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import planes as kernels

# Tuned on KITTI 2012 and Middlebury 2003-2006.
_SEGMENT_COUNT = 1500
_POSITION_WEIGHT, _DISPARITY_WEIGHT = 400.0, 600.0  # relative to squared grey levels
_BOUNDARY_WEIGHT = 0.2
_HOLE_WEIGHT = 0.02  # of a filled hole, which matters only in a segment with no match
_INLIER_TOLERANCES = (4.0, 2.0, 1.5, 1.0)  # px, one for each iteration
_KEEP_CONFIDENCE = 0.2  # a match above this confidence is not replaced by its plane


def slanted_plane(match: Match, left: np.ndarray) -> Match:
    """Return a dense match, segmented by the (H, W) uint8 image `left`.

    Pixels that were NaN, or whose disparity changed by more than 1 px, have confidence 0.
    """
    hole_mask = np.isnan(match.disparity)
    if hole_mask.all():
        return match
    filled = fill_holes(match.disparity, inner_rows=True)
    confidence = np.where(hole_mask, np.float32(0), match.confidence)
    fitted = _fit_segment_planes(cv2.GaussianBlur(left, (3, 3), 0), match.disparity, filled, confidence + _HOLE_WEIGHT)
    changed_mask = cv2.absdiff(fitted, filled) > 1
    keep_mask = changed_mask & (confidence > _KEEP_CONFIDENCE)
    confidence[changed_mask & ~keep_mask] = 0
    return Match(np.where(keep_mask, filled, fitted), confidence, match.occluded)


def _fit_segment_planes(
    image: np.ndarray, disparity: np.ndarray, filled: np.ndarray, pixel_weights: np.ndarray
) -> np.ndarray:
    height, width = image.shape
    grid_size = max(4, round((height * width / _SEGMENT_COUNT) ** 0.5))
    y, x = np.indices(image.shape, np.int32)
    segments = y // grid_size * -(-width // grid_size) + x // grid_size
    blocks = np.pad(filled, [(0, -height % grid_size), (0, -width % grid_size)], "edge")
    blocks = blocks.reshape(-1, grid_size, blocks.shape[1] // grid_size, grid_size)
    medians = np.median(blocks[:, ::2, :, ::2], axis=(1, 3)).ravel()
    planes = np.column_stack([np.zeros((len(medians), 2)), medians])
    pixel_features = np.stack([x, y, image])[:, ::2, ::2].reshape(3, -1)
    means, distance_weights = np.zeros((len(planes), 3)), np.array([_POSITION_WEIGHT, _DISPARITY_WEIGHT])

    def refit_planes(tolerance: float) -> np.ndarray:
        sums = np.zeros((len(planes), 3, 4))
        kernels.accumulate_normal_equations(
            filled, pixel_weights, segments, planes, grid_size, tolerance, _BOUNDARY_WEIGHT, sums
        )
        # Regularization towards the previous plane keeps the system of an empty or thin segment solvable.
        return np.linalg.solve(sums[..., :3] + 0.01 * np.eye(3), sums[..., 3:] + 0.01 * planes[..., None])[..., 0]

    for tolerance in _INLIER_TOLERANCES:
        planes = refit_planes(tolerance)
        sampled_segments = segments[::2, ::2].ravel()
        pixel_counts = np.bincount(sampled_segments, minlength=len(planes))
        for column, values in enumerate(pixel_features):
            feature_sums = np.bincount(sampled_segments, values, len(planes))
            np.divide(feature_sums, pixel_counts, out=means[:, column], where=pixel_counts > 0)
        run_in_parallel(
            kernels.assign_segments,
            height,
            image,
            disparity,
            means,
            planes,
            grid_size,
            distance_weights,
            segments,
            grain_size=8,
        )
        planes = refit_planes(tolerance)
    fitted = np.empty_like(filled)
    kernels.evaluate_planes(segments, planes, grid_size, fitted)
    return fitted
