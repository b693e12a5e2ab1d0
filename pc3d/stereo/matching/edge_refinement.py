"""Alignment of the depth discontinuities of a block match with image edges."""

import cv2
import numpy as np

from pc3d.stereo.disparity import Match, fill_holes, find_occlusions
from pc3d.stereo.io.images import to_rgb
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import edges as edge_kernels

# Tuned on KITTI 2012 and Middlebury 2003-2006.
_DISCONTINUITY_THRESHOLD = 2.0  # px within three pixels
_VOTE_WEIGHT = 8.0
_NEIGHBOURHOOD = np.ones((2 * edge_kernels.CANDIDATE_RADIUS - 1,) * 2, np.uint8)


def refine_edges(match: Match, left: np.ndarray, right: np.ndarray) -> Match:
    """Reselect the disparity of each pixel near a discontinuity, from (H, W) uint8 `left` and `right`.

    The boundary pixels of holes are filled too, with confidence 0.
    """
    hole_mask = np.isnan(match.disparity)
    if hole_mask.all():
        return match
    filled = fill_holes(match.disparity, inner_rows=True)
    discontinuity_mask = cv2.morphologyEx(filled, cv2.MORPH_GRADIENT, _NEIGHBOURHOOD[:3, :3]) > _DISCONTINUITY_THRESHOLD
    refinement_mask = cv2.dilate(discontinuity_mask.view(np.uint8), _NEIGHBOURHOOD)
    grey = _pad_border(left)
    views = _append_gradients(grey), _append_gradients(_pad_border(right)), grey, to_rgb(grey)
    run_in_parallel(
        edge_kernels.refine_edge_pixels, len(filled), *views, _pad_border(filled), refinement_mask,
        _VOTE_WEIGHT, filled, grain_size=8,
    )  # fmt: skip
    disparity = cv2.medianBlur(filled, 5)
    occluded = find_occlusions(disparity) & (
        hole_mask | (cv2.absdiff(disparity, match.disparity) > _DISCONTINUITY_THRESHOLD)
    )
    invalid_mask = (
        occluded | (hole_mask & (refinement_mask == 0)) | cv2.erode(hole_mask.view(np.uint8), _NEIGHBOURHOOD).view(bool)
    )
    confidence = np.where(hole_mask, np.float32(0), match.confidence)
    disparity[invalid_mask] = confidence[invalid_mask] = np.nan
    return Match(disparity, confidence, occluded)


def _append_gradients(image: np.ndarray) -> np.ndarray:
    gradients = (cv2.Sobel(image, cv2.CV_8U, x, 1 - x, scale=0.5, delta=128) for x in (0, 1))
    return cv2.merge([image, *gradients])


def _pad_border(image: np.ndarray) -> np.ndarray:
    border = edge_kernels.BORDER_WIDTH
    return cv2.copyMakeBorder(image, border, border, border, border, cv2.BORDER_REPLICATE)
