"""Incremental voxelization on the CPU, with a hash table."""

from collections.abc import Iterator, Sequence

import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.memory import split_range
from pc3d_kernels.cpu.points import voxel_grid as kernels

type VoxelSize = float | tuple[float, float, float]

_BATCH_ROWS = 8192  # their table slots stay in the cache between two passes
_RESERVED_ROWS = 1 << 15  # storage is reserved for this many rows at a time
_DRAIN_VOXELS = 1 << 17


def validate_voxel_size(size: VoxelSize) -> np.ndarray:
    """Return the (3,) float64 sides of a voxel."""
    sides = np.full(3, size, np.float64)
    if not (sides > 0).all():
        raise InputError(f"the grid size is {size}; give a positive length in metres")
    return sides


class Gridder:
    """Assigns points to voxels chunk by chunk. Its memory follows the voxels, not the points.

    Args:
        size: A voxel's side in metres, or its three sides; an infinite side gives columns.
        origin: The (3,) point that the grid is anchored to.
        channels: The number of values that come with each point, to be averaged too.
    """

    def __init__(self, size: VoxelSize, origin: np.ndarray, channels: int = 0) -> None:
        self.voxel_size = validate_voxel_size(size)
        self.origin = np.array(origin, np.float64).reshape(3)
        self._voxel_count, self._hash_table = 0, np.empty(0, np.int32)
        self._coordinates, self._sums = np.zeros((0, 3), np.int32), np.zeros((0, 4 + channels))

    def __len__(self) -> int:
        return self._voxel_count

    def add(self, xyz: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """Add finite (N, 3) points with (N, channels) values; return their (N,) int32 voxels.

        Voxels are numbered in order of first appearance.
        """
        return self.add_columns(xyz, [] if values is None else [values])

    def add_columns(self, xyz: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Like `add`, for values in several (N,) or (N, c) arrays, which are joined a batch at a time."""
        columns = [column[:, None] if column.ndim == 1 else column for column in columns]
        channel_count = self._sums.shape[1] - 4
        shapes = [column.shape for column in columns]
        if sum(shape[1] for shape in shapes) != channel_count or any(shape[0] != len(xyz) for shape in shapes):
            raise InputError(f"values has shape {shapes}; expected {(len(xyz), channel_count)}")
        voxel_indices = np.empty(len(xyz), np.int32)
        for rows in split_range(len(xyz), _BATCH_ROWS):
            self._reserve_storage(min(len(xyz) - rows.start, _RESERVED_ROWS))
            offsets, coordinates = self._compute_coordinates(xyz[rows])
            indices = voxel_indices[rows]
            self._voxel_count = kernels.assign_voxel_indices(
                coordinates, self._hash_table, self._coordinates, self._voxel_count, indices
            )
            values = np.empty((len(offsets), channel_count))
            if columns:
                np.concatenate([column[rows] for column in columns], axis=1, out=values)
            kernels.accumulate_voxel_sums(offsets, values, indices, self._sums)
        return voxel_indices

    def count_points(self) -> np.ndarray:
        """Return the (M,) int32 number of points in each voxel so far."""
        return self._sums[: self._voxel_count, 0].astype(np.int32)

    def compute_voxel_hashes(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N,) int64 hash of each point's voxel, without adding the points."""
        return _hash_coordinates(self._compute_coordinates(xyz)[1])

    def drain(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield blocks of voxels: their indices, float64 means of `[offset, values]`, and hashes.

        The last block comes first, so that the gridder shrinks as the caller's arrays fill.
        """
        self._hash_table = np.empty(0, np.int32)
        for voxels in reversed(split_range(self._voxel_count, _DRAIN_VOXELS)):
            means = self._sums[voxels, 1:] / self._sums[voxels, :1]
            yield voxels, means, _hash_coordinates(self._coordinates[voxels])
            self._voxel_count = voxels.start
            self._resize_storage(voxels.start)

    def _compute_coordinates(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's offset from the origin, and its voxel's integer coordinates."""
        offsets, coordinates = np.empty((len(xyz), 3)), np.empty((len(xyz), 3), np.int32)
        kernels.compute_voxel_coordinates(
            np.ascontiguousarray(xyz, float), self.origin, self.voxel_size, offsets, coordinates
        )
        return offsets, coordinates

    def _reserve_storage(self, row_count: int) -> None:
        """Reserve storage for one more batch; if that takes growing, then for `row_count` rows."""
        voxel_count = self._voxel_count
        min_capacity = voxel_count + min(row_count, _BATCH_ROWS)
        if min_capacity > len(self._sums):
            self._resize_storage(max(min_capacity, voxel_count * 9 // 8, voxel_count + row_count // 2))
        if 2 * min_capacity > len(self._hash_table):
            slot_count = 1 << (2 * (voxel_count + row_count)).bit_length()
            self._hash_table = np.full(slot_count, -1, np.int32)
            kernels.fill_hash_table(self._coordinates[:voxel_count], self._hash_table)

    def _resize_storage(self, capacity: int) -> None:
        # In place, which moves no memory; no view of these arrays outlives a call.
        self._coordinates.resize((capacity, 3), refcheck=False)
        self._sums.resize((capacity, self._sums.shape[1]), refcheck=False)


def _hash_coordinates(coordinates: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(coordinates), np.uint64)
    kernels.hash_voxel_coordinates(coordinates, hashes)
    return hashes.view(np.int64)
