"""Rectification of raw pairs. Pairs that are already rectified are detected and left unchanged."""

import logging
import warnings
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.cameras.alignment import MIN_CORRESPONDENCES, Correspondences
from pc3d.stereo.cameras.camera_model import CameraPair
from pc3d.stereo.cameras.rig import Rig
from pc3d.stereo.io.images import AnyImage, StereoPair

log = logging.getLogger("pc3d")

_PADDING_KERNEL = np.ones((7, 7), np.uint8)  # a matching window next to padding contains replicated pixels


class RectifiedPair(NamedTuple):
    """A rectified pair and its rig.

    Attributes:
        valid_masks: (H, W) masks of the left and right pixels that are not padding; None without resampling.
    """

    pair: StereoPair
    rig: Rig
    valid_masks: tuple[np.ndarray, np.ndarray] | None = None


def rectify(
    left: AnyImage, right: AnyImage | None, rig: Rig, rectified: bool | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return both rectified views as uint8 (H, W) or (H, W, 3). The arguments are those of `reconstruct`."""
    pair = rectify_pair(StereoPair.from_images(left, right), rig, rectified).pair
    return pair.left, pair.right


def rectify_pair(pair: StereoPair, rig: Rig, rectified: bool | None) -> RectifiedPair:
    """Rectify `pair` if it is raw. If `rectified` is None, that is detected from the images."""
    rig = rig.select_mode(*pair.size)
    if (raw_cameras := rig.camera_pair) is None:
        if rectified is False:
            raise InputError(f"{rig.name}: no lens model for raw images; give the complete calibration")
        return RectifiedPair(pair, rig)
    if rectified is None and rig.size and raw_cameras.left.size != rig.size:
        rectified = raw_cameras.left.size != pair.size
    # The cameras that may have taken the images, most likely first. None denotes the rectified pair.
    candidates: list[CameraPair | None] = [] if rectified else [raw_cameras]
    if rectified is not False:
        candidates += [raw_cameras.rectified_views, None] if raw_cameras.rectified_views else [None]
    cameras, swapped = candidates[0], False
    if len(candidates) > 1 or raw_cameras.is_swapped:
        correspondences = Correspondences.from_features(*pair.grey)
        cameras, swapped = _select_cameras(correspondences, rig, candidates, raw_cameras.is_swapped)
        if cameras is None and rectified is None:
            log.info("%s are rectified already, and are used as they are.", pair.name)
    if swapped and not raw_cameras.is_swapped:
        raise InputError(f"{pair.name} look swapped; give the left camera's image first")
    pair = replace(pair, left=pair.right, right=pair.left) if swapped else pair
    if cameras is None:
        warn_if_rectification_unknown(rig)
        return RectifiedPair(pair, rig)
    if cameras.left.size not in (None, pair.size):
        raise InputError(f"{pair.name} are not of the raw size in {rig.name}; give the raw images")
    size, (left_matrix, right_matrix) = rig.size or pair.size, rig.camera_matrices
    left, left_mask = cameras.left.rectify_image(pair.left, left_matrix, size)
    right, right_mask = cameras.right.rectify_image(pair.right, right_matrix, size)
    masks = [cv2.erode(mask.view(np.uint8), _PADDING_KERNEL).view(bool) for mask in (left_mask, right_mask)]
    return RectifiedPair(replace(pair, left=left, right=right), replace(rig, size=size), (masks[0], masks[1]))


def warn_if_rectification_unknown(rig: Rig) -> None:
    """Warn that another program may have rectified to other intrinsics than those of `rig`."""
    if rig.camera_pair and not rig.camera_pair.has_stored_rectification:
        warnings.warn(
            f"{rig.name} does not say how images were rectified; depth is right only if that "
            f"gave a focal length of {rig.focal:.1f} px; if not, give --focal and --baseline",
            stacklevel=4,
        )


def _select_cameras(
    correspondences: Correspondences, rig: Rig, candidates: list[CameraPair | None], is_swapped: bool
) -> tuple[CameraPair | None, bool]:
    """Return the candidate that aligns the rows best, and whether the right image comes first."""

    def compute_error(hypothesis: tuple[CameraPair | None, bool]) -> float:
        """Return the row error in pixels, plus penalties."""
        left, right = correspondences[::-1] if hypothesis[1] else correspondences
        if cameras := hypothesis[0]:
            left = cameras.left.rectify_points(left, rig.camera_matrices[0])
            right = cameras.right.rectify_points(right, rig.camera_matrices[1])
        has_negative_depth = np.median(left[:, 0] - right[:, 0]) + rig.offset < -1
        error = np.nan_to_num(Correspondences(left, right).row_error, nan=np.inf) + 2 * has_negative_depth
        # Weak evidence does not overrule the first candidate, or the calibration's order.
        return error if hypothesis == expected else 1.3 * error + 0.1

    expected = candidates[0], is_swapped
    if len(correspondences.left) < MIN_CORRESPONDENCES:
        return expected
    return min(product(candidates, (False, True)), key=compute_error)
