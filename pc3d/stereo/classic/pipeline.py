"""A matcher composed of a cost, aggregation steps and refinements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.classic.aggregation import GreyViews, box
from pc3d.stereo.classic.confidence import CONFIDENCE_MEASURES, CostCurves
from pc3d.stereo.classic.costs import CostFunction, census
from pc3d.stereo.classic.optimisers import semi_global
from pc3d.stereo.classic.refinement import median
from pc3d.stereo.disparity import Match, fill_holes, find_occlusions
from pc3d.stereo.io.images import StereoPair, to_grey
from pc3d.stereo.matching.volume_memory import plan_volume_strips

_BYTES_PER_COST = 12  # up to three float32 volumes exist at once
_OUT_OF_IMAGE_COST = 0.45  # above the cost of a correct match, at most that of a mismatch


@dataclass(frozen=True)
class Pipeline:
    """A matcher to pass to `match` or `reconstruct`.

    Attributes:
        cost: computes the volume, from grey images unless its attribute `colour` is true.
        steps: aggregations and optimisers, applied in order before the minimum cost is selected.
        subpixel: the curve fitted through the minimum and its two neighbours, or None.
        left_right: the tolerance of the left-right consistency check in pixels, or None to disable it.
        refinements: applied to the match, in order.
        confidence: a name in `CONFIDENCE_MEASURES`.
    """

    cost: CostFunction = census
    steps: Sequence[Callable[[np.ndarray, GreyViews], np.ndarray]] = (box, semi_global)
    subpixel: Literal["parabola", "v"] | None = "parabola"
    left_right: float | None = 1
    refinements: Sequence[Callable[[Match, np.ndarray], Match]] = (median,)
    confidence: str = "pkr"

    def __post_init__(self) -> None:
        if self.confidence not in CONFIDENCE_MEASURES:
            raise InputError(f"unknown confidence measure {self.confidence!r}; use {', '.join(CONFIDENCE_MEASURES)}")
        if self.subpixel not in ("parabola", "v", None):
            raise InputError(f"unknown subpixel fit {self.subpixel!r}; use 'parabola', 'v' or None")

    def __call__(self, pair: StereoPair, disparity_range: range) -> Match:
        left = pair.grey[0]
        disparity, confidence = np.empty((2, *left.shape), np.float32)
        for strip in plan_volume_strips(len(left), left.shape[1], len(disparity_range), _BYTES_PER_COST):
            volume = self.compute_volume(
                pair.left[strip.rows_with_halo], pair.right[strip.rows_with_halo], disparity_range
            )
            curves = CostCurves.from_volume(volume, disparity_range.start)
            disparity[strip.rows] = self._select_disparity(curves, disparity_range)[strip.core_slice]
            confidence[strip.rows] = CONFIDENCE_MEASURES[self.confidence](curves)[strip.core_slice].clip(0, 1)
        hole_mask = np.isnan(disparity)
        confidence[hole_mask] = np.nan
        match = Match(disparity, confidence, hole_mask & find_occlusions(fill_holes(disparity)))
        for refine in self.refinements:
            match = refine(match, left)
        return match

    def compute_volume(self, left: np.ndarray, right: np.ndarray, disparity_range: range) -> np.ndarray:
        """Return the (D, H, W) float32 costs of two uint8 images, after all `steps`."""
        views = GreyViews(to_grey(left), to_grey(right), disparity_range)
        volume = self.cost(left, right, disparity_range) if getattr(self.cost, "colour", False) else self.cost(*views)
        for costs, disparity in zip(volume, disparity_range, strict=True):
            costs[:, : max(disparity, 0)] = costs[:, max(left.shape[1] + disparity, 0) :] = _OUT_OF_IMAGE_COST
        for step in self.steps:
            volume = step(volume, views)
        return volume

    def _select_disparity(self, curves: CostCurves, disparity_range: range) -> np.ndarray:
        disparity = curves.best_index + disparity_range.start
        right_x = np.arange(disparity.shape[1]) - disparity
        invalid_mask = (right_x < 0) | (right_x >= disparity.shape[1])
        if self.left_right is not None:
            invalid_mask |= np.abs(curves.best_index - curves.right_best_index) > self.left_right
        disparity += curves.fit_subpixel_offset(self.subpixel) if self.subpixel else 0
        return np.where(invalid_mask, np.float32(np.nan), disparity)
