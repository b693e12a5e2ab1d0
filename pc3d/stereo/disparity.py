"""The result type of a matcher, and the disparity post-processing that matchers share."""

from dataclasses import dataclass

import cv2
import numpy as np

from pc3d_kernels.cpu.stereo import edges as edge_kernels
from pc3d_kernels.cpu.stereo import smoothing as smoothing_kernels
from pc3d_kernels.cpu.stereo.edges import fill_rows

SEARCH_MARGIN = 4  # px searched below the minimum disparity, for the subpixel fit and checks of distant matches
HIGH_CONFIDENCE = 0.25  # matches between unrelated images rarely reach this confidence


@dataclass(frozen=True, eq=False)
class Match:
    """The disparity and confidence of each pixel of the left image.

    Attributes:
        disparity: (H, W) float32 pixels: x in the left image minus x in the right. NaN if unknown.
        confidence: (H, W) float32, 0-1; NaN if unknown. It ranks pixels and is not a probability.
        occluded: (H, W) mask of the pixels that are occluded in the right image, if available.
        probability: (H, W) float32 probability that the disparity is correct, if a confidence network was run.
    """

    disparity: np.ndarray
    confidence: np.ndarray
    occluded: np.ndarray | None = None
    probability: np.ndarray | None = None

    @property
    def ranking_score(self) -> np.ndarray:
        """The (H, W) `probability` if available, otherwise `confidence`."""
        return self.confidence if self.probability is None else self.probability


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def find_occlusions(dense_disparity: np.ndarray) -> np.ndarray:
    """Return the (H, W) mask of pixels occluded in the right image, from a float32 disparity without NaN."""
    occluded = np.empty(dense_disparity.shape, bool)
    edge_kernels.find_occluded(dense_disparity, occluded)
    return occluded


def remove_speckles(disparity: np.ndarray, max_size: int, max_difference: float) -> np.ndarray:
    """Set connected regions of at most `max_size` pixels of an (H, W) disparity to NaN.

    Adjacent pixels are connected if their disparities differ by at most `max_difference` pixels.
    """
    invalid_value, scale = -(2**15), 4  # OpenCV requires int16, which holds 8,191 px in quarter pixels
    fixed_point = np.where(np.isnan(disparity), invalid_value, np.rint(disparity * scale)).astype(np.int16)
    cv2.filterSpeckles(fixed_point, invalid_value, max_size, max_difference * scale)
    return np.where(fixed_point == invalid_value, np.nan, disparity)


def smooth_disparity(disparity: np.ndarray, radius: int, max_curvature: float, max_difference: float) -> np.ndarray:
    """Reduce noise and quantization steps in an (H, W) float32 disparity, without blending separate surfaces."""
    height, width = disparity.shape
    smoothed = np.empty((height, round_up(width, smoothing_kernels.FLOAT_LANES)), np.float32)
    padding = (radius, radius), (radius, radius + smoothed.shape[1] - width)
    smoothing_kernels.smooth_surfaces(
        np.pad(disparity, padding, constant_values=np.nan), radius, max_curvature, max_difference, smoothed
    )
    return smoothed[:, :width]


def upsample_disparity(disparity: np.ndarray) -> np.ndarray:
    """Return (2 H, 2 W) values, interpolated within surfaces but not across discontinuities or NaN."""
    nearest = cv2.resize(disparity, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    linear = cv2.resize(disparity, None, fx=2, fy=2, interpolation=cv2.INTER_LINEAR)
    np.copyto(nearest, linear, where=cv2.absdiff(linear, nearest) < 0.5)
    return nearest


def fill_holes(disparity: np.ndarray, inner_rows: bool = False) -> np.ndarray:
    """Fill the NaN of an (H, W) disparity as KITTI does before scoring, and return float32.

    A gap in a row takes the smaller of its two end values, which is the background. The first and last
    non-empty rows are then replicated to the borders. Empty rows between them stay NaN, unless
    `inner_rows` is set, in which case they copy the row above.
    """
    filled = np.empty(disparity.shape, np.float32)
    fill_rows(np.ascontiguousarray(disparity, np.float32), filled)
    valid_rows = np.flatnonzero(~np.isnan(filled[:, :1]))
    if len(valid_rows) in (0, len(filled)):
        return filled
    source_rows = np.arange(len(filled)).clip(valid_rows[0], valid_rows[-1])
    return filled[valid_rows[np.searchsorted(valid_rows, source_rows, side="right") - 1] if inner_rows else source_rows]
