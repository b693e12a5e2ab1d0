"""Points with the attributes that a model uses, as arrays on the host."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pc3d.core.attributes import ATTRIBUTES
from pc3d.core.cloud import PointCloud

# The number of float32 values that each attribute takes in a voxel. "relief" is derived from z.
ATTRIBUTE_CHANNELS = {"relief": 1} | {
    name: math.prod(attribute.shape) + bool(attribute.voxel_mean.variance_name)
    for name, attribute in ATTRIBUTES.items()
    if attribute.voxel_mean
}


@dataclass(frozen=True, eq=False)
class PointSet:
    """N finite points, on their way to voxelization or through training augmentation.

    Attributes:
        xyz: The (N, 3) positions in metres, relative to `origin`.
        attributes: float32 arrays of N rows. "intensity", "texture" and "returns" (whether the
            pulse had an earlier echo, and a later one) are NaN where unknown. "rgb" (0-1) comes
            with "variance", that of the luma of the raw points that a point stands for. "relief" is
            the variance of their z. The training cache stores these names.
        labels: The (N,) class indices or -1, for training.
    """

    xyz: np.ndarray
    attributes: dict[str, np.ndarray]
    labels: np.ndarray | None = None
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def from_cloud(cls, cloud: PointCloud, attribute_names: Collection[str]) -> PointSet:
        """Return the named attributes of a cloud of finite points, without its labels."""
        attributes, point_count = {}, len(cloud)
        for name, attribute in ATTRIBUTES.items():
            if name not in attribute_names or not (voxel_mean := attribute.voxel_mean):
                continue
            if (values := getattr(cloud, name)) is not None:
                attributes[name] = voxel_mean.encode(values)
                if voxel_mean.variance_name:
                    attributes[voxel_mean.variance_name] = np.zeros(point_count, np.float32)
            elif not voxel_mean.is_required:
                attributes[name] = np.full((point_count, *attribute.shape), np.nan, np.float32)
        if "relief" in attribute_names:
            attributes["relief"] = np.zeros(point_count, np.float32)
        return cls(cloud.xyz, attributes)

    @classmethod
    def concatenate(cls, parts: Sequence[PointSet]) -> PointSet:
        """Return labelled `parts` as one point set, with the origin of the first."""
        attributes = {name: np.concatenate([part.attributes[name] for part in parts]) for name in parts[0].attributes}
        labels = np.concatenate([np.asarray(part.labels) for part in parts])
        xyz = np.concatenate([part.xyz for part in parts])
        return cls(xyz, attributes, labels, parts[0].origin)

    def __len__(self) -> int:
        return len(self.xyz)

    def select_points(self, indices: np.ndarray) -> PointSet:
        attributes = {name: array.take(indices, axis=0) for name, array in self.attributes.items()}
        labels = None if self.labels is None else self.labels.take(indices)
        return PointSet(self.xyz.take(indices, axis=0), attributes, labels, self.origin)

    def select_nearest(self, count: int, centre: np.ndarray | float = 0.0) -> PointSet:
        """Return the `count` points nearest to `centre`, or all if there are no more."""
        if len(self) <= count:
            return self
        return self.select_points(find_nearest_indices(self.xyz, centre, count)[0])

    def recentre_points(self, centre: np.ndarray) -> PointSet:
        """Return the same points relative to `centre`."""
        xyz = self.xyz - np.asarray(centre, self.xyz.dtype)
        return replace(self, xyz=xyz, origin=self.origin + centre)


def find_nearest_indices(xyz: np.ndarray, centre: np.ndarray | float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the `count` points nearest `centre`, and squared distances."""
    offsets = xyz - np.asarray(centre, xyz.dtype)
    squared_distances = np.einsum("nc,nc->n", offsets, offsets)
    indices = np.sort(np.argpartition(squared_distances, count - 1)[:count])
    return indices, squared_distances[indices]
