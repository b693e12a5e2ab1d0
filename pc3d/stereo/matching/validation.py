"""Checks that a pair is rectified and in left-right order, and correction of its vertical offset."""

import warnings
from dataclasses import replace

import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.cameras.alignment import Correspondences, VerticalMisalignment
from pc3d.stereo.disparity import HIGH_CONFIDENCE
from pc3d.stereo.io.images import StereoPair
from pc3d.stereo.matching.coarse_match import CoarseMatch

# Vertical offsets in px: the minimum to correct, the minimum to warn about, and the maximum after correction.
_CORRECTION_THRESHOLD, _WARNING_THRESHOLD, _MAX_RESIDUAL = 0.15, 1.0, 1.2
_MIN_CONFIDENT_FRACTION = 0.15  # of a coarse match; a lower fraction suggests a large vertical offset


def align_rows(pair: StereoPair, coarse: CoarseMatch, requires_exact_rows: bool) -> tuple[StereoPair, CoarseMatch]:
    """Return the pair with its vertical offset corrected, and its coarse match.

    Without `requires_exact_rows`, an offset below 1 px is ignored. Raises InputError if the pair is not rectified.
    """
    fit_offset = VerticalMisalignment.from_correspondences
    offset = fit_offset(Correspondences.from_match(coarse.match, coarse.scale, *pair.grey))
    is_well_matched = coarse.disparities.size > _MIN_CONFIDENT_FRACTION * coarse.match.disparity.size
    if not (is_well_matched and offset and offset.median_offset + offset.median_residual < _WARNING_THRESHOLD):
        offset = fit_offset(Correspondences.from_features(*pair.grey)) or offset
    if offset and offset.median_residual > _MAX_RESIDUAL * max(1, pair.size[0] / 1500) and not is_well_matched:
        raise InputError(
            f"{pair.name} are not rectified: they have a non-uniform vertical offset of about "
            f"{offset.median_offset + offset.median_residual:.0f} px; give the calibration of these cameras"
        )
    min_offset = _CORRECTION_THRESHOLD if requires_exact_rows else _WARNING_THRESHOLD
    if offset is None or offset.median_offset < max(min_offset, offset.median_residual / 2):
        return pair, coarse
    corrected = replace(pair, right=offset.correct_image(pair.right))
    if offset.median_offset < _WARNING_THRESHOLD:
        return corrected, coarse
    warnings.warn(
        f"{pair.name} have a vertical offset of about {offset.median_offset:.1f} px, which is corrected; "
        "depth may also be inaccurate, so recalibrate the cameras",
        stacklevel=4,
    )
    return corrected, CoarseMatch.from_pair(corrected)


def check_image_order(pair: StereoPair, disparities: np.ndarray, min_disparity: float) -> None:
    """Raise InputError if most of the (N,) `disparities` are below `min_disparity`."""
    if np.count_nonzero(disparities < min_disparity) > 0.5 * disparities.size:
        raise InputError(
            f"{pair.name} look swapped: most of the scene matches at a negative disparity; "
            "give the left camera's image first"
        )


def check_depth_order(pair: StereoPair, coarse: CoarseMatch) -> None:
    """Raise InputError if disparities are mostly negative and do not increase towards the bottom of the image.

    This is the only sign of swapped images when negative disparities are valid.
    """
    rows, disparities = np.nonzero(coarse.match.confidence > HIGH_CONFIDENCE)[0], coarse.disparities
    if not len(disparities) or np.mean(disparities < 0) < 0.8:
        return
    has_depth_variation = np.ptp(np.percentile(disparities, [5, 95])) > 2 * coarse.scale[0]
    if has_depth_variation and not np.cov(rows, disparities)[0, 1] > 0.2 * rows.std() * disparities.std():
        raise InputError(
            f"{pair.name} look swapped: disparities are negative and the depth order is inverted; "
            "give the left camera's image first, or --max-disparity if the order is correct"
        )
