"""From points to voxels: one point for each occupied voxel, with the mean attributes."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pc3d import ops
from pc3d.core.attributes import LUMA_WEIGHTS
from pc3d.core.memory import split_range
from pc3d.models.point_set import PointSet
from pc3d.ops.coordinates import compute_median_origin
from pc3d.ops.tensors import take_rows, to_numpy, to_tensor
from pc3d.ops.voxel_grid import build_sorted_grid, compute_majority

_BLOCK_ROWS = 1 << 17
_MAX_Z_METRES = 1e6  # from the origin, so that even an outlier's squared height is finite

type Attributes = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class VoxelSet:
    """M voxels, as tensors on one device.

    Attributes:
        xyz: The (M, 3) float32 centroids in metres, relative to `origin`.
        attributes: The means of the attributes of `PointSet`, and later the global features.
        origin: A (3,) float64 position in metres.
    """

    xyz: Tensor
    attributes: Attributes
    origin: np.ndarray

    @classmethod
    def from_points(cls, points: PointSet) -> VoxelSet:
        """Take each of `points`, which are voxelized already, as a voxel."""
        attributes = {name: to_tensor(values) for name, values in points.attributes.items()}
        return cls(to_tensor(points.xyz), attributes, points.origin)

    def __len__(self) -> int:
        return len(self.xyz)

    def to(self, device: torch.device) -> VoxelSet:
        attributes = {name: values.to(device) for name, values in self.attributes.items()}
        return VoxelSet(self.xyz.to(device), attributes, self.origin)

    def select_voxels(self, indices: Tensor) -> VoxelSet:
        attributes = {name: take_rows(values, indices) for name, values in self.attributes.items()}
        return VoxelSet(take_rows(self.xyz, indices), attributes, self.origin)

    def recentre_voxels(self, centre: np.ndarray) -> VoxelSet:
        """Return the same voxels relative to `centre`."""
        return VoxelSet(self.xyz - self.xyz.new_tensor(centre), self.attributes, self.origin + centre)


class VoxelAccumulator:
    """Voxelizes points chunk by chunk on the CPU, in memory that follows the voxels."""

    def __init__(self, voxel_size: float, origin: np.ndarray) -> None:
        self._voxel_size, self._origin = voxel_size, origin
        self._gridder: ops.Gridder | None = None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __len__(self) -> int:
        return len(self._gridder or ())

    def add_points(self, points: PointSet) -> np.ndarray:
        """Return the (N,) int32 voxel index of each point. All chunks need the same attributes."""
        self._shapes = {name: values.shape[1:] for name, values in points.attributes.items()}
        if self._gridder is None:
            channel_count = sum(map(math.prod, self._shapes.values()))
            self._gridder = ops.Gridder(self._voxel_size, self._origin, channel_count)
        voxel_indices = np.empty(len(points), np.int32)
        for rows in split_range(len(points), _BLOCK_ROWS):
            attributes = {name: to_tensor(array[rows]) for name, array in points.attributes.items()}
            moments = _to_moments(attributes, to_tensor(points.xyz[rows]), self._origin)
            voxel_indices[rows] = self._gridder.add_columns(points.xyz[rows], list(map(to_numpy, moments.values())))
        return voxel_indices

    def count_points(self) -> Tensor:
        """Return the (M,) number of points in each voxel so far."""
        return to_tensor(self._gridder.count_points() if self._gridder else [])

    def compute_voxel_means(self, centre: np.ndarray | None = None) -> tuple[VoxelSet, Tensor]:
        """Return the voxels relative to `centre`, by default the origin, and their (M,) hashes."""
        count, centre = len(self), self._origin if centre is None else centre
        xyz, hashes = np.empty((count, 3), np.float32), np.empty(count, np.int64)
        attributes = {name: to_tensor(np.empty((count, *shape), np.float32)) for name, shape in self._shapes.items()}
        widths = [3, *map(math.prod, self._shapes.values())]
        for voxels, means, block_hashes in self._gridder.drain() if self._gridder else ():
            xyz[voxels], hashes[voxels] = means[:, :3] + (self._origin - centre), block_hashes
            offsets, *columns = to_tensor(means).split(widths, dim=1)
            moments = {
                name: column.reshape(-1, *shape)
                for (name, shape), column in zip(self._shapes.items(), columns, strict=True)
            }
            for name, values in _from_moments(moments, offsets[:, 2]).items():
                attributes[name][voxels] = values
        return VoxelSet(to_tensor(xyz), attributes, centre), to_tensor(hashes)


class DeviceVoxelizer:
    """The interface of `VoxelAccumulator` on a GPU, for a cloud that comes as a single chunk."""

    def __init__(self, voxel_size: float, origin: np.ndarray, device: torch.device) -> None:
        self._voxel_size, self._origin, self._device = voxel_size, origin, device
        self._voxel_count = 0

    def __len__(self) -> int:
        return self._voxel_count

    def add_points(self, points: PointSet) -> np.ndarray:
        raw = VoxelSet.from_points(points).to(self._device)
        self._grid = grid = build_sorted_grid(raw.xyz, self._voxel_size, self._origin)
        self._voxel_count = len(grid)
        moments = _to_moments(raw.attributes, raw.xyz, self._origin)
        means = {name: grid.reduce_values(values.double(), "mean") for name, values in moments.items()}
        z = grid.reduce_values(_compute_relative_z(raw.xyz, self._origin), "mean")
        self._attributes = {name: values.float() for name, values in _from_moments(means, z).items()}
        return to_numpy(grid.cell_of_row.int())

    def count_points(self) -> Tensor:
        return self._grid.counts

    def compute_voxel_means(self, centre: np.ndarray | None = None) -> tuple[VoxelSet, Tensor]:
        voxels = VoxelSet(self._grid.offsets, self._attributes, self._origin)
        if centre is not None:
            voxels = voxels.recentre_voxels(centre - self._origin)
        return voxels, self._grid.voxel_hashes


def create_voxelizer(
    voxel_size: float, origin: np.ndarray, gpu: torch.device | None
) -> VoxelAccumulator | DeviceVoxelizer:
    return DeviceVoxelizer(voxel_size, origin, gpu) if gpu else VoxelAccumulator(voxel_size, origin)


def voxelize_points(points: PointSet, voxel_size: float) -> tuple[PointSet, ops.TensorGrid]:
    """Return one point for each occupied voxel, with the most frequent label, and the grid."""
    accumulator = VoxelAccumulator(voxel_size, compute_median_origin(to_tensor(points.xyz)))
    voxel_indices = accumulator.add_points(points)
    voxels, hashes = accumulator.compute_voxel_means()
    attributes = {name: values.numpy() for name, values in voxels.attributes.items()}
    result = PointSet(voxels.xyz.numpy(), attributes, origin=points.origin + voxels.origin)
    if points.labels is not None:
        result = replace(result, labels=compute_majority(points.labels, voxel_indices, len(voxels)))
    return result, ops.TensorGrid(voxels.origin, voxels.xyz, to_tensor(voxel_indices), hashes)


def compute_luma(rgb: Tensor) -> Tensor:
    """Return the (N,) luma of (N, 3) colours."""
    return rgb @ rgb.new_tensor(LUMA_WEIGHTS)


def _compute_relative_z(xyz: Tensor, origin: np.ndarray) -> Tensor:
    return (xyz[:, 2].double() - float(origin[2])).clamp(-_MAX_Z_METRES, _MAX_Z_METRES)


def _to_moments(attributes: Attributes, xyz: Tensor, origin: np.ndarray) -> Attributes:
    """Return values that can be averaged: float64 mean squares in place of variances."""
    moments = dict(attributes)
    if "rgb" in moments:
        moments["variance"] = moments["variance"] + compute_luma(moments["rgb"].double()) ** 2
    if "relief" in moments:
        moments["relief"] = moments["relief"] + _compute_relative_z(xyz, origin) ** 2
    return moments


def _from_moments(means: Attributes, z: Tensor) -> Attributes:
    attributes = dict(means)
    if "rgb" in means:
        attributes["variance"] = (means["variance"] - compute_luma(means["rgb"]) ** 2).clamp(0)
    if "relief" in means:
        attributes["relief"] = (means["relief"] - z**2).clamp(0)
    return attributes
