"""Operators on points. Each has one public function, a tuned kernel and a plain definition."""

from pc3d.ops.attention import attentive_pool
from pc3d.ops.backend import plain
from pc3d.ops.geometric_sampling import farthest_point_sample, inverse_density_sample
from pc3d.ops.layers import batch_norm, dense, max_pool
from pc3d.ops.neighbours import Neighbours, knn
from pc3d.ops.pyramid import Pyramid, PyramidLevel, build_pyramid
from pc3d.ops.random_sampling import random_sample
from pc3d.ops.voxel_grid import BatchGrid, Grid, TensorGrid, grid_subsample
from pc3d.ops.voxel_hashing import Gridder

__all__ = [
    "BatchGrid",
    "Grid",
    "Gridder",
    "Neighbours",
    "Pyramid",
    "PyramidLevel",
    "TensorGrid",
    "attentive_pool",
    "batch_norm",
    "build_pyramid",
    "dense",
    "farthest_point_sample",
    "grid_subsample",
    "inverse_density_sample",
    "knn",
    "max_pool",
    "plain",
    "random_sample",
]
