"""The feature "terrain": the height above a surface through a cloud's lowest points.

It is precise to a few centimetres, as classes defined by height need it to be. A flat roof over
about 20 voxels wide counts as terrain; the feature "height" tells it from the ground.

Seeds are rows of x, y, z and the terrain's slope in x and in y.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pc3d import ops
from pc3d.ops.coordinates import project_to_xy
from pc3d.ops.neighbours import iterate_knn_blocks
from pc3d.ops.tensors import take_rows

_SEED_COLUMN_WIDTH, _SLOPE_COLUMN_WIDTH = 2, 12  # in voxels; each column gives its lowest point
# The neighbours that validate a seed, that give a point's height, and that give a slope.
_FILTER_NEIGHBOURS, _HEIGHT_NEIGHBOURS, _SLOPE_NEIGHBOURS = 16, 6, 72
_FILTER_ROUNDS, _FIT_ITERATIONS = 3, 12
_MAX_RELATIVE_SLOPE = 0.15  # of the ground, against the terrain's slope
_NEGLIGIBLE_SLOPE = 0.05
_QUANTILE = 0.06  # the fraction of the lowest points that lie below the terrain's plane


def compute_terrain_height(xyz: Tensor, grid_size: float, origin: np.ndarray) -> Tensor:
    """Return the (N,) float32 heights in voxels, from columns that are anchored to `origin`."""

    def is_high_outlier(distances: Tensor, heights: Tensor) -> Tensor:
        return (heights > _MAX_RELATIVE_SLOPE * distances + 0.2 * grid_size).sum(1) > 2

    def is_low_outlier(distances: Tensor, heights: Tensor) -> Tensor:
        is_below = -heights > _MAX_RELATIVE_SLOPE * distances + 2 * grid_size
        return is_below.sum(1) >= _FILTER_NEIGHBOURS - 4

    minima = _find_column_minima(xyz, _SEED_COLUMN_WIDTH * grid_size, origin)
    sparse_minima = _find_column_minima(minima, _SLOPE_COLUMN_WIDTH * grid_size, origin)
    seeds = _append_slopes(minima, sparse_minima, grid_size)
    # Each round reaches further under a shrub.
    for predicate in [is_high_outlier] * _FILTER_ROUNDS + [is_low_outlier]:
        seeds = _remove_seeds(seeds, predicate)
    result, k = xyz.new_empty(len(xyz)), min(_HEIGHT_NEIGHBOURS, len(seeds))
    for rows, neighbours in iterate_knn_blocks(project_to_xy(seeds), project_to_xy(xyz), k):
        distances, heights = _compute_seed_offsets(take_rows(xyz, rows), seeds, neighbours)
        weights = 1 / (distances + grid_size) ** 2
        result[rows] = (weights * heights).sum(1) / weights.sum(1) / grid_size
    return result


def _find_column_minima(xyz: Tensor, width: float, origin: np.ndarray) -> Tensor:
    """Return each column's lowest point, or the mean of those that tie."""
    size, z = (width, width, np.inf), xyz[:, 2].contiguous()
    columns = ops.grid_subsample(xyz, size, origin)
    is_lowest = z == take_rows(columns.compute_min_max(z)[0], columns.cell_of_row)
    lowest = take_rows(xyz, is_lowest.nonzero()[:, 0])
    return ops.grid_subsample(lowest, size, origin).offsets + xyz.new_tensor(origin)


def _append_slopes(minima: Tensor, sparse_minima: Tensor, grid_size: float) -> Tensor:
    """Return seeds: `minima`, with the slopes of low planes through the nearby `sparse_minima`."""
    xy, slopes = project_to_xy(sparse_minima), minima.new_empty(len(sparse_minima), 2)
    axes = sparse_minima.T.contiguous()
    for rows, neighbours in iterate_knn_blocks(xy, xy, min(_SLOPE_NEIGHBOURS, len(xy))):
        offsets = [take_rows(axis, neighbours) - take_rows(axis, rows)[:, None] for axis in axes]
        slopes[rows] = _fit_quantile_plane(offsets, grid_size)
    seeds = torch.nn.functional.pad(minima, (0, 2))
    for rows, nearest in iterate_knn_blocks(xy, project_to_xy(minima), 1):
        seeds[rows, 3:] = take_rows(slopes, nearest[:, 0])
    return seeds


def _fit_quantile_plane(offsets: list[Tensor], grid_size: float) -> Tensor:
    """Return (n, 2) slopes of a quantile of z over x and y, each (n, k), by reweighting."""
    weights = torch.ones_like(offsets[0])
    for _ in range(_FIT_ITERATIONS):
        weights = weights / weights.sum(1, keepdim=True)
        x, y, z = (axis - (weights * axis).sum(1, keepdim=True) for axis in offsets)
        xx, xy, xz, yy, yz = (
            (weights * first * second).sum(1) for first, second in ((x, x), (x, y), (x, z), (y, y), (y, z))
        )
        # Collinear points must not tilt the plane across their line.
        damping = 1e-3 * (xx + yy) + grid_size**2
        xx, yy = xx + damping, yy + damping
        slope_x = (xz - yz * (xy / yy)) / (xx - xy * (xy / yy))
        slope_y = (yz - slope_x * xy) / yy
        residuals = z - slope_x[:, None] * x - slope_y[:, None] * y
        side_weights = torch.full_like(z, 1 - _QUANTILE).masked_fill(residuals > 0, _QUANTILE)
        weights = side_weights / (residuals.abs() + grid_size / 5)
    # Roofs and crowns tilt the plane a little, and a gentle slope needs no allowance.
    steepness = (slope_x**2 + slope_y**2).sqrt().clamp(min=_NEGLIGIBLE_SLOPE)
    return torch.stack([slope_x, slope_y], dim=1) * (1 - _NEGLIGIBLE_SLOPE / steepness)[:, None]


def _remove_seeds(seeds: Tensor, predicate: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    xy, is_removed = project_to_xy(seeds), seeds.new_empty(len(seeds), dtype=torch.bool)
    for rows, neighbours in iterate_knn_blocks(xy, xy, min(_FILTER_NEIGHBOURS, len(xy))):
        is_removed[rows] = predicate(*_compute_seed_offsets(take_rows(seeds, rows), seeds, neighbours))
    return seeds if is_removed.all() else take_rows(seeds, (~is_removed).nonzero()[:, 0])


def _compute_seed_offsets(points: Tensor, seeds: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """Return n points' horizontal distances to their (n, k) seeds, and heights above the planes."""
    *positions, slope_x, slope_y = (take_rows(column, neighbours) for column in seeds.T.contiguous())
    x, y, z = (points[:, axis, None] - position for axis, position in enumerate(positions))
    return (x * x + y * y).sqrt(), z - x * slope_x - y * slope_y
