"""Grid subsampling: one point for each occupied voxel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError
from pc3d.ops.backend import can_use_triton, is_on_accelerator
from pc3d.ops.batching import BatchLayout, BatchVector, flatten_batch, is_batch_vector, make_misplaced_batch_error
from pc3d.ops.coordinates import Coordinates, compute_median_origin, validate_coordinates
from pc3d.ops.tensors import to_numpy, to_tensor
from pc3d.ops.voxel_hashing import Gridder, VoxelSize, validate_voxel_size
from pc3d_kernels.cpu.points import voxel_grid as cpu_kernels
from pc3d_kernels.cuda.points import voxel_grid as cuda_kernels


@dataclass(frozen=True, eq=False)
class TensorGrid:
    """The M occupied voxels of a grid over N points, as tensors on the points' device.

    Attributes:
        origin: The (3,) float64 point that the grid is anchored to.
        offsets: The (M, 3) float32 centroid of each voxel, relative to `origin`.
        cell_of_row: The (N,) voxel index of each point.
        voxel_hashes: The (M,) int64 hash of each voxel's coordinates.
    """

    origin: np.ndarray
    offsets: Tensor
    cell_of_row: Tensor
    voxel_hashes: Tensor

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def xyz(self) -> Tensor:
        """The (M, 3) float64 centroid of each voxel."""
        return self.offsets + to_tensor(self.origin, self.offsets.device)

    @cached_property
    def counts(self) -> Tensor:
        """The (M,) number of points in each voxel."""
        return self.cell_of_row.bincount()

    def mean(self, values: Tensor) -> Tensor:
        """Return the float32 mean in each voxel of (N,) or (N, C) `values`."""
        if values.ndim == 2:
            return torch.stack([self.mean(column) for column in values.T], dim=1)
        return (self.cell_of_row.bincount(values.double()) / self.counts).float()

    def compute_min_max(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 minimum and maximum in each voxel of (N,) `values`."""
        if values.shape != self.cell_of_row.shape:
            raise InputError(f"values has shape {tuple(values.shape)}; give one for each point")
        minima, maxima = (self.offsets.new_full((len(self),), end) for end in (np.inf, -np.inf))
        tensors = values.float().contiguous(), self.cell_of_row, minima, maxima
        cpu_kernels.update_min_max(*map(to_numpy, tensors))
        return minima, maxima

    def majority(self, labels: Tensor) -> Tensor:
        """Return each voxel's most frequent of the (N,) `labels`, as `compute_majority` does."""
        majority = compute_majority(to_numpy(labels), to_numpy(self.cell_of_row), len(self))
        return to_tensor(majority, self.offsets.device)


@dataclass(frozen=True, eq=False)
class SortedGrid(TensorGrid):
    """The grid on an accelerator, where reducing sorted segments is deterministic and atomics not.

    Attributes:
        order: The (N,) points, sorted by voxel.
        starts: The (M + 1,) index in `order` of each voxel's first point.
    """

    order: Tensor
    starts: Tensor

    @cached_property
    def counts(self) -> Tensor:
        return self.starts.diff()

    def mean(self, values: Tensor) -> Tensor:
        return self.reduce_values(values.double(), "mean").float()

    def compute_min_max(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.reduce_values(values.float(), "min"), self.reduce_values(values.float(), "max")

    def reduce_values(self, values: Tensor, reduction: str) -> Tensor:
        """Return the "mean", "min" or "max" of `values` in each voxel."""
        return cuda_kernels.reduce_segments(values[self.order], self.starts, reduction)


class Grid:
    """A `TensorGrid` whose attributes, arguments and results are NumPy arrays."""

    def __init__(self, grid: TensorGrid) -> None:
        self._grid, self.origin = grid, grid.origin
        self.offsets, self.cell_of_row = to_numpy(grid.offsets), to_numpy(grid.cell_of_row)

    def __len__(self) -> int:
        return len(self._grid)

    @property
    def xyz(self) -> np.ndarray:
        return to_numpy(self._grid.xyz)

    @property
    def counts(self) -> np.ndarray:
        return to_numpy(self._grid.counts)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return to_numpy(self._grid.mean(to_tensor(values)))

    def majority(self, labels: np.ndarray) -> np.ndarray:
        return to_numpy(self._grid.majority(to_tensor(labels)))


class BatchGrid:
    """The M occupied voxels of a batch, cloud after cloud: tensors or arrays, as the points were.

    Attributes:
        grids: The grid of each cloud, with its own origin.
        lengths: The voxel count of each cloud.
        batch: The (M,) int64 cloud index of each voxel.
        xyz: The (M, 3) float64 centroid of each voxel.
        counts: The (M,) number of points in each voxel.
        cell_of_row: The index among all M voxels of each point: (N,), or (B, N) for dense points.
    """

    def __init__(self, grids: Sequence[Any], layout: BatchLayout) -> None:
        self.grids, self._layout, self.lengths = grids, layout, [len(grid) for grid in grids]
        self.xyz = _concatenate_arrays([grid.xyz for grid in grids])
        self.counts = _concatenate_arrays([grid.counts for grid in grids])
        batch = np.repeat(np.arange(len(grids), dtype=np.int64), self.lengths)
        self.batch = to_tensor(batch, self.xyz.device) if isinstance(self.xyz, Tensor) else batch
        voxel_slices = BatchLayout(self.lengths).slices
        indices = [grid.cell_of_row + voxels.start for grid, voxels in zip(grids, voxel_slices, strict=True)]
        self.cell_of_row = layout.unflatten_values(_concatenate_arrays(indices))

    def __len__(self) -> int:
        return len(self.xyz)

    def mean(self, values: Any) -> Any:
        """Return the float32 mean in each voxel of `values`, which have the points' leading dimensions."""
        return _concatenate_arrays([grid.mean(part) for grid, part in self._split_values(values, "values")])

    def majority(self, labels: Any) -> Any:
        """Return each voxel's most frequent of `labels`, which have the points' leading dimensions."""
        return _concatenate_arrays([grid.majority(part) for grid, part in self._split_values(labels, "labels")])

    def _split_values(self, values: Any, name: str) -> list[tuple[Any, Any]]:
        flat_values = self._layout.flatten_values(values, name)
        return [(grid, flat_values[rows]) for grid, rows in zip(self.grids, self._layout.slices, strict=True)]


def _concatenate_arrays(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)


@overload
def grid_subsample(points: Tensor, size: VoxelSize, origin: np.ndarray | None = None) -> TensorGrid: ...
@overload
def grid_subsample(points: np.ndarray, size: VoxelSize, origin: np.ndarray | None = None) -> Grid: ...
@overload
def grid_subsample(
    points: Coordinates, size: VoxelSize, origin: np.ndarray | None = None, *, lengths: Sequence[int]
) -> BatchGrid: ...
@overload
def grid_subsample(
    points: Coordinates, size: VoxelSize, origin: np.ndarray | None = None, *, batch: BatchVector
) -> BatchGrid: ...
def grid_subsample(
    points: Coordinates,
    size: VoxelSize,
    origin: np.ndarray | None = None,
    *,
    lengths: Sequence[int] | None = None,
    batch: BatchVector | None = None,
) -> Grid | TensorGrid | BatchGrid:
    """Assign (N, 3) `points` to voxels of `size` metres; an infinite side gives columns.

    `origin` defaults to the points' median, so that the grid moves with them. A tensor gives a grid
    of tensors on its device, and an array a grid of arrays. With `lengths`, a sorted `batch` vector or
    dense (B, N, 3) points, each cloud is voxelized as if alone, and the result is a `BatchGrid`.
    """
    argument: Any
    for name, argument in (("size", size), ("origin", origin)):
        if is_batch_vector(argument) and len(argument) not in (1, 3):
            raise make_misplaced_batch_error(name, "grid_subsample(points, size, batch=...)")
    flat_points, layout = flatten_batch(points, lengths, batch)
    if lengths is None and batch is None and not layout.dense_shape:
        return _build_grid(flat_points, size, origin)
    return BatchGrid([_build_grid(flat_points[rows], size, origin) for rows in layout.slices], layout)


def _build_grid(points: Coordinates, size: VoxelSize, origin: np.ndarray | None) -> Grid | TensorGrid:
    xyz = validate_coordinates(points)
    origin = compute_median_origin(xyz) if origin is None else origin
    grid = (build_sorted_grid if is_on_accelerator(xyz) else _build_hashed_grid)(xyz, size, origin)
    return grid if isinstance(points, Tensor) else Grid(grid)


def build_sorted_grid(xyz: Tensor, size: VoxelSize, origin: np.ndarray) -> SortedGrid:
    """Return the grid of finite (N, 3) points on an accelerator."""
    origin = np.array(origin, np.float64).reshape(3)
    compute_voxel_hashes = cuda_kernels.compute_voxel_hashes
    if can_use_triton(xyz):
        from pc3d_kernels.cuda.points.triton_geometry import compute_voxel_hashes
    frame = to_tensor(np.stack([origin, validate_voxel_size(size)]), xyz.device)
    offsets, point_hashes = compute_voxel_hashes(xyz, frame)
    voxel_hashes, voxel_indices, order, starts = cuda_kernels.group_by_voxel(point_hashes)
    means = cuda_kernels.reduce_segments(offsets[order], starts, "mean") if len(xyz) else offsets
    return SortedGrid(origin, means.float(), voxel_indices, voxel_hashes, order, starts)


def _build_hashed_grid(xyz: Tensor, size: VoxelSize, origin: np.ndarray) -> TensorGrid:
    gridder = Gridder(size, origin)
    voxel_indices = gridder.add(xyz.numpy())
    offsets, hashes = np.empty((len(gridder), 3), np.float32), np.empty(len(gridder), np.int64)
    for voxels, means, block_hashes in gridder.drain():
        offsets[voxels], hashes[voxels] = means, block_hashes
    return TensorGrid(gridder.origin, *map(to_tensor, (offsets, voxel_indices, hashes)))


def compute_majority(labels: np.ndarray, voxel_indices: np.ndarray, voxel_count: int) -> np.ndarray:
    """Return each voxel's most frequent label: the lowest in a tie, and -1 only if it is alone."""
    majority, max_votes = np.full(voxel_count, -1, np.int32), np.zeros(voxel_count, np.intp)
    for label in np.flatnonzero(np.bincount(labels + 1)[1:]):
        votes = np.bincount(voxel_indices[labels == label], minlength=voxel_count)
        majority[votes > max_votes] = label
        np.maximum(max_votes, votes, out=max_votes)
    return majority
