"""Sparse correspondences between two views, and the vertical misalignment that they reveal."""

from typing import NamedTuple

import cv2
import numpy as np

from pc3d.stereo.disparity import HIGH_CONFIDENCE, Match

MIN_CORRESPONDENCES = 25
_MAX_POINTS = 500
_FEATURE_WIDTH = 800  # px, to which images are downscaled for feature detection
_WINDOW_SIZE = 15


class Correspondences(NamedTuple):
    """The (N, 2) float32 pixels x, y of the same points in both images, including some outliers."""

    left: np.ndarray
    right: np.ndarray

    @classmethod
    def from_features(cls, left: np.ndarray, right: np.ndarray) -> Correspondences:
        """Match ORB descriptors between any two (H, W) uint8 views."""
        scale = max(1.0, max(left.shape) / _FEATURE_WIDTH)
        if min(left.shape) < 40 * scale:
            return cls.create_empty()
        left_pixels, left_descriptors = _detect_features(left, scale)
        right_pixels, right_descriptors = _detect_features(right, scale)
        if min(len(left_pixels), len(right_pixels)) < 2:
            return cls.create_empty()
        match_pairs = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(left_descriptors, right_descriptors, k=2)
        matches = [best for best, second in match_pairs if best.distance < 0.75 * second.distance]
        coarse = cls(left_pixels[[m.queryIdx for m in matches]], right_pixels[[m.trainIdx for m in matches]])
        return coarse.refine_subpixel(left, right)

    @classmethod
    def from_match(cls, coarse_match: Match, scale: np.ndarray, left: np.ndarray, right: np.ndarray) -> Correspondences:
        """Sample the match of nearly rectified views that were downscaled by `scale` in x and y."""
        y, x = np.nonzero(coarse_match.confidence > HIGH_CONFIDENCE)
        indices = np.random.default_rng(0).permutation(len(x))[:_MAX_POINTS]
        left_pixels = np.column_stack([x[indices], y[indices]])
        right_pixels = left_pixels - coarse_match.disparity[y[indices], x[indices]][:, None] * [1, 0]
        return cls(_upscale_pixels(left_pixels, scale), _upscale_pixels(right_pixels, scale)).refine_subpixel(
            left, right
        )

    @classmethod
    def create_empty(cls) -> Correspondences:
        return cls(np.empty((0, 2), np.float32), np.empty((0, 2), np.float32))

    def refine_subpixel(self, left: np.ndarray, right: np.ndarray) -> Correspondences:
        """Refine the right pixels with Lucas-Kanade, and discard points that only an edge constrains."""
        if not len(self.left) or min(left.shape) <= 2 * _WINDOW_SIZE:
            return self.create_empty()
        # A high-pass filter removes the shading, which differs between cameras.
        filtered = (cv2.addWeighted(image, 1, cv2.blur(image, (11, 11)), -1, 128) for image in (left, right))
        flags = cv2.OPTFLOW_USE_INITIAL_FLOW | cv2.OPTFLOW_LK_GET_MIN_EIGENVALS
        refined, status, eigenvalues = cv2.calcOpticalFlowPyrLK(
            next(filtered), next(filtered), self.left, self.right.copy(),
            winSize=(_WINDOW_SIZE, _WINDOW_SIZE), maxLevel=1, flags=flags,
        )  # fmt: skip
        keep_mask = status.ravel().astype(bool) & (eigenvalues.ravel() >= np.percentile(eigenvalues, 40))
        return Correspondences(self.left[keep_mask], refined[keep_mask])

    @property
    def row_error(self) -> float:
        """The median absolute row difference, in pixels."""
        return float(np.median(np.abs(self.right[:, 1] - self.left[:, 1])))


class VerticalMisalignment(NamedTuple):
    """The row offset of the right image relative to the left, as a plane over its pixels.

    Attributes:
        plane: the (3,) coefficients of x, y and 1.
        median_offset: the median absolute value of the plane, in pixels.
        median_residual: the median absolute residual of the fit, in pixels.
    """

    plane: np.ndarray
    median_offset: float
    median_residual: float

    @classmethod
    def from_correspondences(cls, correspondences: Correspondences) -> VerticalMisalignment | None:
        """Fit the plane by iteratively reweighted least squares, or return None for too few points."""
        if len(correspondences.left) < MIN_CORRESPONDENCES:
            return None
        row_offsets = (correspondences.right[:, 1] - correspondences.left[:, 1]).astype(float)
        pixels = np.column_stack([correspondences.right[:, 0], correspondences.left[:, 1]]).astype(float)
        centroid = pixels.mean(axis=0)
        design_matrix, fitted = np.c_[pixels - centroid, np.ones(len(row_offsets))], np.median(row_offsets)
        for _ in range(6):
            errors = np.abs(row_offsets - fitted)
            weighted = design_matrix.T / (1 + (errors / (2 * np.median(errors) + 0.02)) ** 2) ** 2
            # Points in a narrow band must not tilt the plane across it.
            coefficients = np.linalg.solve(weighted @ design_matrix + np.diag([3e4, 3e4, 1e-9]), weighted @ row_offsets)
            fitted = design_matrix @ coefficients
        plane = np.append(coefficients[:2], coefficients[2] - coefficients[:2] @ centroid)
        return cls(plane, float(np.median(np.abs(fitted))), float(np.median(np.abs(row_offsets - fitted))))

    def correct_image(self, right: np.ndarray) -> np.ndarray:
        """Return the right image, warped onto the rows of the left."""
        affine = np.array([[1, 0, 0], [0, 1, 0] + self.plane])  # noqa: RUF005
        flags, size = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, right.shape[1::-1]
        return cv2.warpAffine(right, affine, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _detect_features(image: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) pixels and the descriptors of corners in `image` downscaled by `scale`."""
    downscaled = cv2.resize(image, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)
    # Shi-Tomasi corners cover the whole image, whereas ORB's keypoints cluster on one object.
    corners = cv2.goodFeaturesToTrack(downscaled, 2 * _MAX_POINTS, 0.002, 6)
    pixels = [] if corners is None else corners.reshape(-1, 2).tolist()
    orb = cv2.ORB.create(nlevels=2, edgeThreshold=16)
    keypoints, descriptors = orb.compute(downscaled, [cv2.KeyPoint(x, y, 31, 0) for x, y in pixels])
    return _upscale_pixels(np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)), scale), descriptors


def _upscale_pixels(pixels: np.ndarray, scale: float | np.ndarray) -> np.ndarray:
    return ((pixels + 0.5) * scale - 0.5).astype(np.float32)
