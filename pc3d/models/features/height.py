"""The feature "height": above the ground and below the top, in columns of three widths."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pc3d import ops
from pc3d.ops.coordinates import project_to_xy
from pc3d.ops.neighbours import iterate_knn_blocks
from pc3d.ops.tensors import select_by_rank, split_into_blocks, take_rows

_COLUMN_WIDTHS = (4, 12, 40)  # in voxels
_NEIGHBOUR_COLUMNS = 16


def compute_height_features(xyz: Tensor, grid_size: float, origin: np.ndarray) -> Tensor:
    """Return the (N, 6) float32 heights of a whole cloud, in columns anchored to `origin`."""
    z, features = xyz[:, 2].contiguous(), xyz.new_empty(len(xyz), 6)
    narrow, medium, wide = (_Columns.from_points(xyz, z, width * grid_size, origin) for width in _COLUMN_WIDTHS)
    floors = [(narrow, narrow.ground), (medium, medium.ground), (wide, wide.ground)]
    floors.append((narrow, narrow.minima))
    for rows in split_into_blocks(xyz):
        heights = [z[rows] - take_rows(floor, columns.indices[rows]) for columns, floor in floors]
        heights += [take_rows(columns.maxima, columns.indices[rows]) - z[rows] for columns in (narrow, medium)]
        # asinh resolves a kerb, yet keeps a tower in range.
        features[rows] = (_compute_asinh(torch.stack(heights) / grid_size) / 2).T
    return features


def _compute_asinh(values: Tensor) -> Tensor:
    """torch's own asinh is not vectorized on the CPU."""
    magnitudes = values.abs()
    return (magnitudes + magnitudes.hypot(values.new_ones(()))).log().copysign(values)


class _Columns(NamedTuple):
    """Each point's column index; and each column's local ground z, minimum z and maximum z.

    The ground is the lower quartile of the nearby columns' minima, which ignores both reflections
    below the road and columns that hold only a roof or a crown.
    """

    indices: Tensor
    ground: Tensor
    minima: Tensor
    maxima: Tensor

    @classmethod
    def from_points(cls, xyz: Tensor, z: Tensor, width: float, origin: np.ndarray) -> _Columns:
        grid = ops.grid_subsample(xyz, (width, width, np.inf), origin)
        minima, maxima = grid.compute_min_max(z)
        xy, ground = project_to_xy(grid.offsets), torch.empty_like(minima)
        k = min(_NEIGHBOUR_COLUMNS, len(xy))
        for rows, neighbours in iterate_knn_blocks(xy, xy, k):
            ground[rows] = select_by_rank(take_rows(minima, neighbours), k // 4)
        return cls(grid.cell_of_row, ground, minima, maxima)
