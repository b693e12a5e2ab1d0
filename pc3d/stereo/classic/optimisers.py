"""Optimisers: steps after which each pixel's minimum cost is that of a smooth solution.

Without one, the pipeline is winner-take-all. Volumes are (D, H, W) float32, and penalties are in units of cost.
"""

import numpy as np

from pc3d.stereo.classic.aggregation import GreyViews
from pc3d.stereo.disparity import round_up
from pc3d.stereo.matching.sgm import aggregate_paths
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.simd import BYTE_LANES
from pc3d_kernels.cpu.stereo import volumes as volume_kernels

_COST_SCALE = 127  # the uint8 value of a cost of 1, which leaves the same range for penalty_p2


def scanline(volume: np.ndarray, views: GreyViews, penalty_p1: float = 0.15, penalty_p2: float = 0.8) -> np.ndarray:
    """Return the cost of the best path along the row through each pixel and disparity, by dynamic programming.

    A disparity change of 1 costs `penalty_p1`, and a larger change costs `penalty_p2`.
    """
    volume, optimised = np.ascontiguousarray(volume, np.float32), np.empty(volume.shape, np.float32)
    run_in_parallel(
        volume_kernels.optimise_scanlines, volume.shape[1], volume, float(penalty_p1), float(penalty_p2), optimised
    )
    return optimised


def semi_global(volume: np.ndarray, views: GreyViews, penalty_p1: float = 0.15, penalty_p2: float = 1.0) -> np.ndarray:
    """Return the mean of four paths, computed in uint8. `penalty_p2` is capped at 1, and reduced at image edges."""
    disparity_count, height, width = volume.shape
    costs = np.empty((height, width, round_up(disparity_count, BYTE_LANES)), np.uint8)
    run_in_parallel(
        volume_kernels.quantize_volume, height, np.ascontiguousarray(volume, np.float32), _COST_SCALE, costs
    )
    penalties_p2 = _COST_SCALE * min(penalty_p2, 1) * (0.375 + 0.625 * np.exp(-np.arange(256) / 10))
    aggregated, optimised = np.empty_like(costs), np.empty(volume.shape, np.float32)
    quantized_p1 = np.uint8(np.clip(_COST_SCALE * penalty_p1, 0, _COST_SCALE))
    aggregate_paths(costs, views.left, quantized_p1, penalties_p2.clip(1).astype(np.uint8), aggregated)
    run_in_parallel(volume_kernels.dequantize_volume, height, aggregated, _COST_SCALE, optimised)
    return optimised
