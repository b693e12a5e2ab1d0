"""A match of the downscaled pair, which gives its disparity range, image order and vertical offset."""

import math
import warnings
from typing import NamedTuple

import cv2
import numpy as np

from pc3d.stereo.disparity import HIGH_CONFIDENCE, SEARCH_MARGIN, Match, round_up
from pc3d.stereo.io.images import StereoPair
from pc3d.stereo.matching import sgm

_MAX_WIDTH, _SEARCH_RADIUS = 256, 128  # px; the search covers at least half the width in each direction


class CoarseMatch(NamedTuple):
    """The match, over disparities of both signs, of a pair downscaled by the (x, y) factors in `scale`."""

    match: Match
    scale: np.ndarray

    @classmethod
    def from_pair(cls, pair: StereoPair) -> CoarseMatch:
        (width, height), scale_x = pair.size, math.ceil(pair.size[0] / _MAX_WIDTH)
        size = width // scale_x, max(height // scale_x, min(height, 32))
        scale_y = height // size[1]  # OpenCV downscales much faster by integer factors
        left, right = (
            cv2.resize(image[: size[1] * scale_y, : size[0] * scale_x], size, interpolation=cv2.INTER_AREA)
            for image in pair.grey
        )
        radius = min(_SEARCH_RADIUS, size[0])
        return cls(sgm.match_blocks(left, right, range(-radius, radius)), np.array([scale_x, scale_y]))

    @property
    def disparities(self) -> np.ndarray:
        """The (N,) high-confidence disparities, in full-resolution pixels."""
        return self.scale[0] * select_confident_disparities(self.match.disparity, self.match.confidence)


def select_confident_disparities(disparity: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Return the (N,) high-confidence disparities, or none if they are few enough to be chance matches."""
    confident = disparity[confidence > HIGH_CONFIDENCE]
    return confident if confident.size > 0.005 * disparity.size else confident[:0]


def select_disparity_range(
    pair: StereoPair, coarse: CoarseMatch, min_disparity: float, max_disparity: float | None
) -> range:
    """Return the disparities to search, in pixels. Warn if the scene exceeds `max_disparity`."""
    disparities, scale, width = coarse.disparities, int(coarse.scale[0]), pair.size[0]
    start = math.floor(np.clip(min_disparity, -width, width)) - SEARCH_MARGIN
    if max_disparity is None:
        # The coarse match misses thin objects, which are often the nearest.
        estimated_max = max(1.15 * disparities.max(initial=0) + 2 * scale, min_disparity + width / 10)
        stop = start + round_up(math.ceil(estimated_max) - start, 32)
    else:
        out_of_range = disparities[disparities > max_disparity + scale]
        if out_of_range.size > 0.02 * disparities.size:
            warnings.warn(
                f"{pair.name} have disparities of about {np.median(out_of_range):.0f} px, above "
                f"max_disparity={max_disparity}; increase or omit it",
                stacklevel=4,
            )
        stop = math.ceil(min(max_disparity, width)) + 2
    return range(start, max(min(stop, width + 1), start + 1))
