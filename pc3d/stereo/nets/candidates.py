"""Candidate disparities for each pixel, from three different matchers at the pixel and its neighbours."""

from dataclasses import dataclass

import cv2
import numpy as np

from pc3d.stereo.disparity import fill_holes
from pc3d.stereo.io.images import StereoPair
from pc3d.stereo.matching import sgm
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import candidates as kernels

_BLENDED, _CENSUS, _LEARNED = range(3)
_DIRECTIONS = ((0, -1), (0, 1), (-1, 0), (1, 0))
CANDIDATE_OFFSETS = np.array(
    [
        *((source, 0, 0) for source in (_BLENDED, _CENSUS, _LEARNED)),
        *((_CENSUS, 3 * y, 3 * x) for y, x in _DIRECTIONS),
        *((_LEARNED, 5 * y, 5 * x) for y, x in _DIRECTIONS),
        *((_BLENDED, n * y, n * x) for n in (8, 20) for y, x in _DIRECTIONS),
        *((_BLENDED, 0, x) for x in (-56, 56)),
    ]
)
FEATURE_CHANNELS = kernels.FEATURE_COUNT * len(CANDIDATE_OFFSETS) + 4


@dataclass(frozen=True, eq=False)
class DisparityCandidates:
    """The inputs of the kernel `compute_candidate_features`, for one pair."""

    sources: np.ndarray
    costs: np.ndarray
    min_disparity: int
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def from_costs(cls, pair: StereoPair, disparity_range: range, costs: np.ndarray) -> DisparityCandidates:
        """Run the three matchers, given the (H, W, D) uint8 `costs` of a patch network."""
        matches = (
            sgm.match_blocks(*pair.grey, disparity_range, learned_costs=costs),
            sgm.match_sgm(pair, disparity_range),
        )
        learned = np.empty((2, *costs.shape[:2]), np.float32)
        run_in_parallel(kernels.find_best_disparities, len(costs), costs, disparity_range.start, learned)
        dense = (
            (np.nan_to_num(fill_holes(match.disparity, inner_rows=True)), np.nan_to_num(match.confidence, nan=-0.5))
            for match in matches
        )
        sources = [
            cv2.merge([disparity, confidence, *_compute_slopes(disparity)])
            for disparity, confidence in (*dense, (learned[0], learned[1]))
        ]
        return cls(np.stack(sources), costs, disparity_range.start, *map(_compute_appearance_features, pair.grey))

    def __getitem__(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows, W, K) float32 candidate disparities and (rows, W, FEATURE_CHANNELS) features of `rows`."""
        shape = self.left[rows].shape[:2]
        disparities, features = (
            np.empty((*shape, channel_count), np.float32)
            for channel_count in (len(CANDIDATE_OFFSETS), FEATURE_CHANNELS)
        )
        run_in_parallel(
            kernels.compute_candidate_features,
            shape[0],
            self.sources,
            CANDIDATE_OFFSETS,
            self.costs,
            self.min_disparity,
            self.left,
            self.right,
            rows.start,
            disparities,
            features,
        )
        features[..., -4] = self.left[rows, :, 0]
        features[..., -3:] = np.tanh(self.left[rows, :, 1:] / 2)
        return disparities, features


def _compute_slopes(disparity: np.ndarray) -> list[np.ndarray]:
    """Return the local disparity slopes in y and x, excluding discontinuities."""
    slopes = []
    for x, y in ((0, 1), (1, 0)):
        gradients = cv2.Sobel(disparity, -1, x, y, scale=1 / 8)
        smooth_mask = (np.abs(gradients) < 0.7).astype(np.float32)
        slopes.append(cv2.blur(gradients * smooth_mask, (21, 21)) / (cv2.blur(smooth_mask, (21, 21)) + 0.05))
    return slopes


def _compute_appearance_features(image: np.ndarray) -> np.ndarray:
    """Return (H, W, 4): log brightness, then the high-pass image and two gradients relative to local contrast."""
    values = image.astype(np.float32)
    detail = values - cv2.blur(values, (9, 9))
    gain = 1 / (cv2.blur(np.abs(detail), (15, 15)) + 3)
    gradients = (cv2.Sobel(values, -1, x, 1 - x, scale=1 / 4) * gain for x in (0, 1))
    return cv2.merge([np.log(values / 100 + 0.15), detail * gain / 2, *gradients])
