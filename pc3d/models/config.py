"""A segmentation model's configuration: its network, and how voxels become its input."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from pc3d import ops
from pc3d.core.settings import GridSize, IntensityMean, Settings, Width
from pc3d.models.features.definitions import FEATURES, FeatureContext, FeatureName
from pc3d.models.point_batch import PointBatch
from pc3d.models.point_set import PointSet
from pc3d.models.randlanet import FeatureGetter, RandLANet, check_stages
from pc3d.models.voxelization import VoxelSet
from pc3d.ops.coordinates import compute_median_origin
from pc3d.ops.geometric_sampling import SamplerName
from pc3d.ops.tensors import to_numpy

Centring = Literal["none", "xy", "xyz", "xy-floor", "xyz-unit"]


class Architecture(Settings):
    """The keyword arguments of `RandLANet`."""

    widths: tuple[Width, ...] = Field(default=(16, 64, 128, 256), max_length=16)
    ratios: tuple[PositiveInt, ...] = (4, 4, 4, 4)
    neighbours: int = Field(default=16, ge=1, le=256)
    encoding: Literal["absolute", "relative"] = "absolute"
    stem_width: Width = 8
    dropout: float = Field(default=0.5, ge=0, lt=1)
    residual_slope: float = Field(default=0.2, gt=0, le=1)
    sampler: SamplerName = "random"
    decoder_pooling: bool = False

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        check_stages(self.widths, self.ratios)
        if math.prod(self.ratios) > 2**20:
            raise ValueError("the product of ratios must be at most 1,048,576")
        return self


class Preprocessing(Settings):
    """How a cloud becomes the network's input.

    Attributes:
        grid_size: The side of a voxel, in metres.
        intensity_mean: A typical intensity, by which the feature "intensity" is normalized.
        centre: The axes along which the mean position is subtracted. "xy-floor" also measures z from
            the cloud's lowest voxel, and "xyz-unit" also divides by the longest side of the bounding box.
        crop_points: If set, the network sees only this many nearest points at a time, and
            overlapping crops vote. Networks that were trained on positions within a crop need it.
    """

    grid_size: GridSize
    features: tuple[FeatureName, ...] = Field(min_length=1, max_length=64)
    intensity_mean: IntensityMean = 0.3
    centre: Centring = "xyz"
    crop_points: int | None = Field(default=None, ge=1, lt=2**31)

    @property
    def required_attributes(self) -> set[str]:
        """The attributes of `PointSet` that the features need."""
        return {attribute for name in self.features if (attribute := FEATURES[name].attribute)}


class ModelConfig(Settings):
    """Training and inference both go through this, so they cannot prepare points differently."""

    architecture: Architecture
    preprocessing: Preprocessing

    @property
    def absolute_axes(self) -> list[int]:
        """The axes along which translating a cloud changes the network's input."""
        uncentred_axes = {"none": [0, 1, 2], "xy": [2]}.get(self.preprocessing.centre, [])
        return uncentred_axes if self._uses_positions else []

    @property
    def _uses_positions(self) -> bool:
        return self.architecture.encoding == "absolute" or "xyz" in self.preprocessing.features

    @property
    def receptive_field_radius(self) -> float:
        """About how many metres away a point affects a label, where no voxel is empty."""
        return 10 * self.preprocessing.grid_size * math.prod(self.architecture.ratios) ** 0.5

    def build_network(self, num_classes: int) -> RandLANet:
        """Return an untrained network."""
        channel_count = sum(FEATURES[name].channels for name in self.preprocessing.features)
        return RandLANet(channel_count, num_classes, **self.architecture.model_dump())

    def compute_global_features(
        self, voxels: VoxelSet, ground_origin: np.ndarray | None = None, min_z: float | None = None
    ) -> VoxelSet:
        """Run the steps that need the whole cloud, after which it may be split into tiles.

        Args:
            ground_origin: The (3,) origin of the height features' columns; by default the median.
            min_z: If `voxels` is a crop, the lowest z of the whole cloud, relative to `voxels.origin`.
        """
        if self._uses_positions:
            centre = to_numpy(voxels.xyz.sum(dim=0, dtype=torch.float64) / len(voxels))
            centre[self.absolute_axes] = -voxels.origin[self.absolute_axes]
            if self.preprocessing.centre == "xy-floor":
                centre[2] = float(voxels.xyz[:, 2].min()) if min_z is None else min_z
            voxels = voxels.recentre_voxels(centre)
        voxels = self._add_global_attributes(voxels, ground_origin)
        if self._uses_positions and self.preprocessing.centre == "xyz-unit":
            extent = (voxels.xyz.amax(dim=0) - voxels.xyz.amin(dim=0)).max()
            return replace(voxels, xyz=voxels.xyz / extent.clamp(min=self.preprocessing.grid_size))
        return voxels

    def _add_global_attributes(self, voxels: VoxelSet, ground_origin: np.ndarray | None) -> VoxelSet:
        functions: dict[str, Callable[..., Tensor]] = {
            name: function for name in self.preprocessing.features if (function := FEATURES[name].compute_global)
        }
        if not functions:
            return voxels
        xyz, grid_size = voxels.xyz, self.preprocessing.grid_size
        origin = compute_median_origin(xyz) if ground_origin is None else ground_origin - voxels.origin
        features = {name: function(xyz, grid_size, origin) for name, function in functions.items()}
        return replace(voxels, attributes=voxels.attributes | features)

    def build_network_inputs(self, voxels: VoxelSet, sampling_priorities: Tensor) -> tuple[FeatureGetter, ops.Pyramid]:
        """Return the arguments of `RandLANet.forward_chunked`, after `compute_global_features`."""
        preprocessing, architecture = self.preprocessing, self.architecture
        pyramid = ops.build_pyramid(
            voxels.xyz,
            architecture.ratios,
            architecture.neighbours,
            sampling_priorities=sampling_priorities,
            sampler=architecture.sampler,
        )
        context = FeatureContext(voxels, preprocessing.grid_size, pyramid, preprocessing.intensity_mean)
        return partial(context.compute_features, preprocessing.features), pyramid

    def build_training_batch(self, points: PointSet, sampling_priorities: Tensor) -> PointBatch:
        """Return the network's whole input for voxelized `points`."""
        voxels = self.compute_global_features(VoxelSet.from_points(points))
        get_features, pyramid = self.build_network_inputs(voxels, sampling_priorities)
        sorted_features = get_features(slice(None))
        features = torch.empty_like(sorted_features).index_copy_(0, pyramid.order, sorted_features)
        return PointBatch(voxels.xyz, features, pyramid)
