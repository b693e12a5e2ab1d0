"""Detection of isolated points below or far above the surfaces of a cloud.

Isolation alone is not enough: a scan's far returns, wires and the ground under a canopy are
isolated too. An outlier also lies outside the height range of the dense points around it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pc3d.core.cloud import NoiseCode
from pc3d.ops.coordinates import project_to_xy
from pc3d.ops.neighbours import iterate_knn_blocks, knn
from pc3d.ops.tensors import select_by_rank, take_rows
from pc3d.ops.voxel_grid import grid_subsample

# Lengths are multiples of the voxel size, or of the point spacing if that is larger.
_MIN_VOXEL_COUNT = 64  # fewer define no surface
# A voxel is isolated if an ellipsoid with this radius, flattened by this ratio, holds few others.
_ISOLATION_RADIUS, _ISOLATION_ASPECT = 2.0, 2.0
# Weak voxels, with a small fraction of the usual point count, need more: ghost echoes cluster.
_SUPPORT_COUNT, _WEAK_SUPPORT_COUNT, _WEAK_FRACTION = 3, 6, 0.25
# The same test with a wider and flatter ellipsoid finds sparse layers, such as forest ground.
_LAYER_RADIUS, _LAYER_ASPECT = 8.0, 5.0
_LAYER_NEIGHBOURS, _LAYER_ROUNDS, _MAX_LAYER_SLOPE = 8, 3, 0.5
_MIN_NOISE_LAYER_DEPTH, _MAX_LAYER_DEPTH = 2, 80  # no canopy is higher
_COLUMN_COUNT = 16  # the nearest columns of dense voxels give the local height range
_MIN_HEIGHT = 4.0  # of an outlier above that range
_MIN_DEPTH_METRES, _MIN_DEPTH_BOUNDS = 0.75, (0.6, 4.0)  # and below it
_LOW_SLOPE, _HIGH_SLOPE = 0.15, 1.0  # growth of that range with horizontal distance
# Ground is solid if those columns lie within this radius, and half their minima within this range.
_SOLID_RADIUS, _SOLID_THICKNESS = 3.0, 0.5
_THICKNESS_PER_DEPTH = 0.04  # the range may be this fraction of a deep outlier's depth
_MAX_DISTANCE = 2000  # horizontally from the nearest dense voxel, whatever the height


def find_outliers(xyz: Tensor, point_counts: Tensor, voxel_size: float) -> Tensor:
    """Return the (N,) uint8 `NoiseCode` of each voxel: `LOW`, `HIGH` or `NONE`.

    Args:
        xyz: The (N, 3) finite float32 voxel centroids in metres, z up.
        point_counts: The (N,) number of points in each voxel.
        voxel_size: The side of those voxels in metres, which sets the scale of every threshold.
    """
    codes = xyz.new_zeros(len(xyz), dtype=torch.uint8)
    if len(xyz) < _MIN_VOXEL_COUNT:
        return codes
    distances, weak_distances = _compute_support_distances(xyz, xyz, _ISOLATION_ASPECT)
    spacing = max(_compute_quantile(distances, 0.25).item() / voxel_size, 1.0)
    # Steps of half an octave keep the scale constant when a few points are added.
    scale = 2 ** (math.ceil(2 * math.log2(spacing) - 0.3) / 2)
    unit = scale * voxel_size
    is_weak = point_counts <= _WEAK_FRACTION * _compute_quantile(point_counts, 0.75)
    is_isolated = torch.where(is_weak, weak_distances, distances) > _ISOLATION_RADIUS * unit
    if 0 < is_isolated.sum() < len(xyz):
        min_depth = float(np.clip(_MIN_DEPTH_METRES / unit, *_MIN_DEPTH_BOUNDS))
        codes[is_isolated] = _classify_isolated_voxels(xyz / unit, is_isolated, scale, min_depth)
    return codes


def _classify_isolated_voxels(xyz: Tensor, is_isolated: Tensor, scale: float, min_depth: float) -> Tensor:
    candidates, dense = (take_rows(xyz, mask.nonzero()[:, 0]) for mask in (is_isolated, ~is_isolated))
    columns = grid_subsample(dense, (1, 1, np.inf), np.zeros(3))
    minima, maxima = columns.compute_min_max(dense[:, 2])
    indices, distances = knn(
        project_to_xy(columns.offsets), project_to_xy(candidates), min(_COLUMN_COUNT, len(columns))
    )
    nearest_distances, radii = distances[:, 0], distances[:, -1]
    depths = take_rows(minima, indices) - candidates[:, 2:]
    heights = candidates[:, 2] - take_rows(maxima, indices).amax(dim=1)
    is_low = (depths - _LOW_SLOPE * distances).amin(dim=1) > min_depth + nearest_distances / 2
    is_outlier = is_low | (heights - _HIGH_SLOPE * radii > _MIN_HEIGHT)

    # No beam passes solid ground, so a point below it is an outlier whatever lies beside it. The
    # two lowest columns may hold clusters of other outliers.
    low_depths, median_depths = (_compute_quantile(depths, level) for level in (0.15, 0.5))
    is_thin = (median_depths - low_depths) * scale < (_THICKNESS_PER_DEPTH * low_depths).clamp(min=_SOLID_THICKNESS)
    is_below_solid = is_thin & (radii * scale < _SOLID_RADIUS) & (low_depths > min_depth)
    is_certain = is_below_solid | (low_depths > _MAX_LAYER_DEPTH) & is_low | (nearest_distances > _MAX_DISTANCE)
    if (is_undecided := is_outlier & ~is_certain).any():
        layer_distances, _ = _compute_support_distances(xyz, candidates[is_undecided], _LAYER_ASPECT)
        is_outlier[is_undecided] = layer_distances > _LAYER_RADIUS
    is_outlier |= is_certain
    # Shallow voxels are left out, as they are often ground below shrubs.
    is_deep = (is_low | is_below_solid) & (low_depths > _MIN_NOISE_LAYER_DEPTH)
    if (is_deep & ~is_outlier).any():
        is_outlier[is_deep] |= _find_noise_layers(candidates[is_deep], is_certain[is_deep])
    codes = torch.full_like(indices[:, 0], NoiseCode.LOW).masked_fill(heights > 0, NoiseCode.HIGH)
    return (codes * is_outlier).byte()


def _find_noise_layers(xyz: Tensor, is_outlier: Tensor) -> Tensor:
    """Return which of some low voxels are outliers, although other low voxels lie level with them.

    A real layer is a surface, and stops at solid ground. Noise fills a volume, or continues below solid ground.
    """
    xy = project_to_xy(xyz)
    indices, distances = knn(xy, xy, min(_LAYER_NEIGHBOURS + 1, len(xy)))
    indices, distances = indices[:, 1:], distances[:, 1:]
    is_near = distances < _LAYER_RADIUS
    is_level = (take_rows(xyz[:, 2], indices) - xyz[:, 2:]).abs() < 1 + _MAX_LAYER_SLOPE * distances
    min_votes = (is_near.sum(dim=1) // 2 + 1).clamp(min=2)
    for _ in range(_LAYER_ROUNDS):
        is_outlier = is_outlier | ((is_near & (~is_level | is_outlier[indices])).sum(dim=1) >= min_votes)
    return is_outlier


def _compute_support_distances(xyz: Tensor, queries: Tensor, aspect: float) -> Tensor:
    """Return the (2, M) distances to the neighbours at the two support counts, with z scaled.

    The M `queries` are among `xyz`.
    """
    axis_scales = xyz.new_tensor([1, 1, aspect])
    points = xyz * axis_scales
    queries = points if queries is xyz else queries * axis_scales
    distances = xyz.new_empty(len(queries), 2)
    for rows, neighbours in iterate_knn_blocks(points, queries, _WEAK_SUPPORT_COUNT + 1):
        supports = neighbours[:, _SUPPORT_COUNT :: _WEAK_SUPPORT_COUNT - _SUPPORT_COUNT]
        offsets = take_rows(points, supports) - take_rows(queries, rows)[:, None]
        distances[rows] = offsets.norm(dim=2)
    return distances.T


def _compute_quantile(values: Tensor, level: float) -> Tensor:
    """Return the lower quantile along the last axis."""
    return select_by_rank(values, int(level * (values.shape[-1] - 1)))
