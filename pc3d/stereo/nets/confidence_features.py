"""Evidence about the correctness of a match from any matcher."""

import cv2
import numpy as np

from pc3d.stereo.disparity import Match, fill_holes, round_up
from pc3d.stereo.io.images import StereoPair
from pc3d.stereo.matching import sgm
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import volumes as volume_kernels

PEAK_COUNT = 7
_LIKELIHOOD = np.exp(-np.arange(256) / 12).astype(np.float32)  # by aggregated cost above the minimum


def compute_confidence_features(pair: StereoPair, match: Match) -> np.ndarray:
    """Return (H, W, 1 + PEAK_COUNT) float32: the disparity with holes filled, then census-SGM probabilities.

    The first probability is that of the disparity, or 0 in a hole. The rest are the highest of other disparities.
    """
    filled, hole_mask = np.nan_to_num(fill_holes(match.disparity, inner_rows=True)), np.isnan(match.disparity)
    start = int(filled.min()) - 4
    disparity_range = range(start, start + round_up(int(filled.max()) + 8 - start, 32))
    features = np.empty((*filled.shape, 1 + PEAK_COUNT), np.float32)
    features[..., 0] = filled
    for rows, aggregated_costs in sgm.iterate_aggregated_costs(*pair.grey, disparity_range):
        strip_features = features[2 * rows.start : 2 * rows.stop]
        run_in_parallel(
            volume_kernels.compute_match_probabilities,
            len(aggregated_costs),
            aggregated_costs,
            start,
            _LIKELIHOOD,
            strip_features,
        )
    features[hole_mask, 1] = 0
    return features


def compute_photo_consistency(pair: StereoPair, disparity: np.ndarray) -> np.ndarray:
    """Return an (H, W) confidence, 0-1: the correlation of the left image with the warped right image."""
    left, right = (image.astype(np.float32) - 128 for image in pair.grey)
    coordinates = np.indices(left.shape, np.float32)
    warped = cv2.remap(
        right, coordinates[1] - disparity, coordinates[0], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    # Only horizontal gradients constrain a disparity.
    left_gradient, warped_gradient = (cv2.Sobel(image, -1, 1, 0) for image in (left, warped))
    cross_energy, left_energy, warped_energy = (
        cv2.blur(product, (15, 15))
        for product in (left_gradient * warped_gradient, left_gradient**2, warped_gradient**2)
    )
    return ((2 * cross_energy / (left_energy + warped_energy + 10) - 0.2) / 0.8).clip(0, 1)
