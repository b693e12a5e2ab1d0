"""Per-pixel statistics of a cost volume, and the classic confidence measures.

The measures are those compared by Hu and Mordohai (2012), each mapped monotonically onto 0-1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import volumes as volume_kernels

_EPSILON = 0.02  # limits the ratio of two costs near zero


@dataclass(frozen=True, eq=False)
class CostCurves:
    """The (H, W) float32 statistics of each pixel's costs over the disparities."""

    best_index: np.ndarray  # the disparity index of the minimum cost
    best: np.ndarray
    below: np.ndarray  # the costs at best_index - 1 and best_index + 1
    above: np.ndarray
    second: np.ndarray  # the second smallest cost
    second_minimum: np.ndarray  # the smallest cost at another local minimum
    mean: np.ndarray
    likelihood: np.ndarray  # the softmax probability of best_index
    entropy: np.ndarray  # of that softmax
    right_best_index: np.ndarray  # best_index of the matched right pixel
    right_best: np.ndarray
    disparity_count: int

    @classmethod
    def from_volume(cls, volume: np.ndarray, min_disparity: int) -> CostCurves:
        """Summarise a (D, H, W) volume whose first disparity is `min_disparity`."""
        summaries = np.empty((11, *volume.shape[1:]), np.float32)
        volume = np.ascontiguousarray(volume, np.float32)
        run_in_parallel(volume_kernels.summarise_cost_curves, volume.shape[1], volume, min_disparity, summaries)
        return cls(*summaries, len(volume))  # type: ignore[call-arg]

    def fit_subpixel_offset(self, fit: str) -> np.ndarray:
        """Return the (H, W) offset of the minimum from `best_index`. `fit` is "parabola" or "v"."""
        slope = np.maximum(self.below, self.above) - self.best
        denominator = self.below + self.above - 2 * self.best if fit == "parabola" else slope
        valid_mask = (self.best_index > 0) & (self.best_index < self.disparity_count - 1) & (denominator > 1e-5)
        return np.where(valid_mask, (self.below - self.above) / (2 * np.maximum(denominator, 1e-5)), 0)


def _apply_saturation(values: np.ndarray, half_saturation: float) -> np.ndarray:
    return values / (values + half_saturation)


CONFIDENCE_MEASURES: dict[str, Callable[[CostCurves], np.ndarray]] = {
    "msm": lambda curves: 1 - _apply_saturation(curves.best, 0.3),
    "mmn": lambda curves: _apply_saturation(curves.second - curves.best, 0.1),
    "pkrn": lambda curves: 1 - (curves.best + _EPSILON) / (curves.second + _EPSILON),
    "pkr": lambda curves: 1 - (curves.best + _EPSILON) / (curves.second_minimum + _EPSILON),
    "cur": lambda curves: _apply_saturation(curves.below + curves.above - 2 * curves.best, 0.3),
    "wmn": lambda curves: _apply_saturation((curves.second_minimum - curves.best) / (curves.mean + _EPSILON), 0.5),
    "mlm": lambda curves: curves.likelihood,
    "nem": lambda curves: 1 - curves.entropy / np.log(curves.disparity_count + 1),
    "lrc": lambda curves: 1 / (1 + np.abs(curves.best_index - curves.right_best_index)),
    "lrd": lambda curves: _apply_saturation(
        (curves.second - curves.best) / (np.abs(curves.best - curves.right_best) + _EPSILON), 5
    ),
}
