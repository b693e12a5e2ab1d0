"""Pixel filters. Each `find_*` function returns an (H, W) mask of the pixels to drop."""

import math

import cv2
import numpy as np

from pc3d.stereo.cameras.rig import Rig
from pc3d.stereo.disparity import HIGH_CONFIDENCE
from pc3d.stereo.io.images import to_grey

DISPARITY_ERROR = 0.25  # px, typical of a good match
MIN_DISPARITY = 2.0  # px; below it, the relative depth error exceeds 1/8
EDGE_STEP = 1.5  # px over three pixels; a floor's disparity rises by 2 x baseline / camera height
MIN_CONFIDENT_PIXELS = 50  # per connected region

SKY_MIN_BRIGHTNESS = 115  # of the blue channel
SKY_COLOUR_TOLERANCE = 25  # per channel, relative to the open sky nearby
SKY_MAX_GRADIENT = 6  # grey levels within three blocks
SKY_MIN_DISTANCE = 3.0  # m; a nearer confident match is a white surface, not sky between branches
SKY_BLOCK_SIZE = 4  # px; open sky is detected per block
SKY_SEARCH_RADIUS = 0.06  # the distance from open sky to gaps in trees, as a fraction of the image width
_KERNEL_3X3 = np.ones((3, 3), np.uint8)


class PixelFilter:
    """The (H, W) mask of the remaining pixels, and the number dropped for each reason."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.keep_mask, self.dropped = np.ones(shape, bool), dict[str, int]()

    def drop_pixels(self, reason: str, drop_mask: np.ndarray | None) -> None:
        """Drop the pixels of `drop_mask`, counting those that remained under `reason`."""
        if drop_mask is not None and (count := int(np.count_nonzero(self.keep_mask & drop_mask))):
            self.keep_mask &= ~drop_mask
            self.dropped[reason] = self.dropped.get(reason, 0) + count


def estimate_disparity_error(confidence: np.ndarray) -> np.ndarray:
    """Return the median error in pixels of `sgm` matches with this `confidence`, fitted on KITTI 2012."""
    return np.float32(0.21) + np.float32(0.45) * np.square(np.square(np.square(1 - confidence)))


def find_padding_pixels(disparity: np.ndarray, left_valid_mask: np.ndarray, right_valid_mask: np.ndarray) -> np.ndarray:
    """Find the pixels that are rectification padding, or that match padding in the right image."""
    right_x = np.arange(disparity.shape[1]) - np.nan_to_num(disparity)
    columns = right_x.clip(0, disparity.shape[1] - 1).astype(np.intp)
    return ~(left_valid_mask & np.take_along_axis(right_valid_mask, columns, axis=1))


def find_far_pixels(disparity: np.ndarray, rig: Rig, max_depth_error: float) -> np.ndarray:
    """Find the pixels whose depth error exceeds `max_depth_error` metres, or whose depth is invalid."""
    min_disparity = math.sqrt(rig.focal * rig.baseline * DISPARITY_ERROR / max_depth_error)
    return ~(disparity >= max(min_disparity, MIN_DISPARITY) - rig.offset) | np.isinf(disparity)


def find_edge_pixels(disparity: np.ndarray, step: float = EDGE_STEP) -> np.ndarray:
    """Find the pixels at depth discontinuities, which mix two surfaces and become flying points."""
    invalid_mask = np.isnan(disparity)
    local_max = cv2.dilate(np.where(invalid_mask, -np.inf, disparity), _KERNEL_3X3)
    local_min = cv2.erode(np.where(invalid_mask, np.inf, disparity), _KERNEL_3X3)
    return local_max > local_min + step


def find_sky_pixels(rgb: np.ndarray, unmatched: np.ndarray, horizon: float) -> np.ndarray:
    """Find open sky, and the sky-coloured pixels to which a matcher gives the disparity of trees and roofs.

    Only the rows above `horizon` can be sky.
    """
    sky = np.zeros_like(unmatched)
    row_count = min(int(horizon), len(rgb))
    if min(row_count, rgb.shape[1]) >= SKY_BLOCK_SIZE:
        upper_rgb = rgb[:row_count]
        difference = cv2.absdiff(upper_rgb, _estimate_local_sky_colour(upper_rgb, unmatched[:row_count]))
        has_sky_colour = _compute_range_mask(difference, 0, SKY_COLOUR_TOLERANCE) & _compute_range_mask(
            upper_rgb, (0, 0, SKY_MIN_BRIGHTNESS - SKY_COLOUR_TOLERANCE), 255
        )
        overexposed = _compute_range_mask(upper_rgb, 250, 255)
        # Dilation by one pixel includes those that mix sky and foreground.
        sky[:row_count] = cv2.dilate(has_sky_colour | overexposed, _KERNEL_3X3)
    return sky


def _compute_range_mask(rgb: np.ndarray, low: int | tuple[int, int, int], high: int) -> np.ndarray:
    return cv2.inRange(rgb, np.full(3, low, float), np.full(3, high, float))


def _estimate_local_sky_colour(rgb: np.ndarray, unmatched: np.ndarray) -> np.ndarray:
    """Return the mean colour of the bright, uniform, unmatched blocks near each pixel; black if none."""
    height, width = unmatched.shape
    size = width // SKY_BLOCK_SIZE, height // SKY_BLOCK_SIZE
    crop = np.s_[: size[1] * SKY_BLOCK_SIZE, : size[0] * SKY_BLOCK_SIZE]
    blocks = cv2.resize(rgb[crop], size, interpolation=cv2.INTER_AREA)
    is_uniform = cv2.morphologyEx(to_grey(blocks), cv2.MORPH_GRADIENT, _KERNEL_3X3) <= SKY_MAX_GRADIENT
    red, green, blue = cv2.split(blocks)
    # Sky is white, grey or blue, never as warm as a sunlit wall.
    has_sky_hue = (blue >= SKY_MIN_BRIGHTNESS) & (cv2.subtract(cv2.max(red, green), blue) < 10)
    open_sky = (has_sky_hue & is_uniform & unmatched[crop][::SKY_BLOCK_SIZE, ::SKY_BLOCK_SIZE]).astype(np.float32)

    window_size = 2 * math.ceil(SKY_SEARCH_RADIUS * size[0]) + 1
    colour_sum = cv2.boxFilter(blocks * open_sky[..., None], -1, (window_size, window_size), normalize=False)
    block_count = cv2.boxFilter(open_sky, -1, (window_size, window_size), normalize=False)[..., None]
    colour = np.where(block_count >= 4, colour_sum / np.maximum(block_count, 1), 0).astype(np.uint8)
    return cv2.resize(colour, (width, height), interpolation=cv2.INTER_NEAREST)


def find_low_confidence_regions(keep_mask: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Find the connected regions of `keep_mask` with too few confident matches to exclude chance."""
    region_count, labels = cv2.connectedComponents(keep_mask.view(np.uint8), connectivity=4)
    region_ids = np.asarray(labels, np.intp)
    confident_counts = np.bincount(region_ids[confidence >= HIGH_CONFIDENCE], minlength=region_count)
    return (confident_counts < min(MIN_CONFIDENT_PIXELS, keep_mask.size / 16)).take(region_ids)
