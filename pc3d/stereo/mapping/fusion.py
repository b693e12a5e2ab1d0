"""Fusion of the clouds of many stereo pairs into one voxelized map."""

import numpy as np

from pc3d.core.classes import ClassSet
from pc3d.core.cloud import PointCloud, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.memory import split_range
from pc3d.ops import Gridder
from pc3d.stereo.cameras.camera_model import make_transform
from pc3d.stereo.mapping.odometry import estimate_relative_pose
from pc3d.stereo.reconstruction.reconstruction import StereoCloud

_VOXELS_PER_BASELINE = 10
_MAX_ERROR_IN_VOXELS = 6  # of the chosen or the default size, whichever is larger; a larger error blurs the map
_CHUNK_POINTS = 1 << 16
_WEIGHT_CHANNEL, _FIRST_VOTE_CHANNEL = 3, 4  # The channels are red, green, blue, weight, and a vote per class.


class StereoMap:
    """Accumulates frames incrementally, so memory depends on the map's size and not on the frame count.

    Each voxel stores the mean position and colour of its points. Their labels vote, weighted by
    confidence and inverse depth error. Points with label -1 (noise) cast no vote.

    Args:
        voxel_size: in metres; by default a tenth of the baseline.
        class_set: of the segmentations that will be added, if any.

    Attributes:
        poses: the 4 x 4 transform from each frame's camera to the map.
        point_count, rejected_count: the number of points added, and of those rejected for their depth error.
    """

    def __init__(self, voxel_size: float | None = None, class_set: ClassSet | None = None) -> None:
        self.voxel_size, self.class_set = voxel_size, class_set
        self.poses: list[np.ndarray] = []
        self.point_count = self.rejected_count = 0
        self._gridder: Gridder | None = None
        self._previous_cloud: StereoCloud | None = None

    def add(
        self,
        cloud: StereoCloud,
        result: Segmentation | None = None,
        pose: np.ndarray | None = None,
        name: object = "a frame",
    ) -> None:
        """Add a frame at a 4 x 4 `pose` from `read_poses`, or else at one estimated from the previous frame."""
        pose = self._estimate_pose(cloud, name) if pose is None else pose
        channel_count = _FIRST_VOTE_CHANNEL + len(self.class_set or ())
        default_size = cloud.rig.baseline / _VOXELS_PER_BASELINE
        if self._gridder is None:
            self.voxel_size = default_size if self.voxel_size is None else self.voxel_size
            self._gridder = Gridder(self.voxel_size, pose[:3, 3], channels=channel_count)
        self.poses.append(pose)
        self._previous_cloud, voxel_size = cloud, self._gridder.voxel_size[0]
        errors = np.zeros(len(cloud)) if cloud.depth_error is None else cloud.depth_error
        accepted_indices = np.flatnonzero(errors <= _MAX_ERROR_IN_VOXELS * max(voxel_size, default_size))
        self.point_count += len(cloud)
        self.rejected_count += len(cloud) - len(accepted_indices)
        rotation = cloud.rotation @ pose[:3, :3].T
        for chunk in split_range(len(accepted_indices), _CHUNK_POINTS):
            indices = accepted_indices[chunk]
            values = np.zeros((len(indices), channel_count))
            values[:, :3] = 0 if cloud.rgb is None else cloud.rgb[indices]
            if result is not None and self.class_set:
                rows = np.flatnonzero(result.labels[indices] >= 0)
                voters = indices[rows]
                values[rows, _WEIGHT_CHANNEL] = weights = 1 / (errors[voters] + voxel_size)
                values[rows, _FIRST_VOTE_CHANNEL + result.labels[voters]] = weights * result.confidence[voters]
            self._gridder.add(cloud.xyz[indices] @ rotation + pose[:3, 3], values)

    def finish(self) -> tuple[PointCloud, Segmentation | None]:
        """Return one point per voxel and its label, and empty the map. A voxel without votes has label -1."""
        if not (gridder := self._gridder):
            raise InputError("no point has a depth error small enough for the map; choose a larger voxel size (--cell)")
        xyz, rgb = np.empty((len(gridder), 3)), np.empty((len(gridder), 3), np.uint8)
        labels, confidence = np.full(len(xyz), -1, np.int32), np.zeros(len(xyz), np.float32)
        for voxels, means, _ in gridder.drain():
            offsets, values = means[:, :3], means[:, 3:]
            xyz[voxels], rgb[voxels] = offsets + gridder.origin, np.rint(values[:, :3])
            if self.class_set:
                weights, votes = values[:, _WEIGHT_CHANNEL], values[:, _FIRST_VOTE_CHANNEL:]
                labels[voxels] = np.where(weights > 0, votes.argmax(axis=1), -1)
                confidence[voxels] = votes.max(axis=1) / np.maximum(weights, 1e-30)
        if self.class_set is None or labels.max() < 0:
            return PointCloud(xyz, rgb), None
        return PointCloud(xyz, rgb), Segmentation(labels, confidence, self.class_set)

    def _estimate_pose(self, cloud: StereoCloud, name: object) -> np.ndarray:
        if self._previous_cloud is None:
            return make_transform(cloud.rotation)
        if (relative_pose := estimate_relative_pose(self._previous_cloud, cloud)) is None:
            raise InputError(
                f"{name}: too few correspondences with the previous frame to estimate its pose; give "
                "--poses, or an output directory for one cloud per pair"
            )
        return self.poses[-1] @ relative_pose
