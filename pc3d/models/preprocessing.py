"""The steps between a cloud and the network. Memory, files, tiles and ONNX inputs all take them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError, OutOfDomainError
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.models.cloud_chunks import ChunkStore, CloudChunks, VoxelGridOrigin
from pc3d.models.domain import CloudStatistics
from pc3d.models.model import ModelMetadata
from pc3d.models.noise import FilteredCloud
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import VoxelAccumulator, VoxelSet, create_voxelizer
from pc3d.ops.coordinates import compute_median_origin
from pc3d.ops.tensors import to_tensor

log = logging.getLogger("pc3d")

_SAMPLE_POINTS = 1000
_MIN_VOXELS_TO_WARN = 1000  # the mean intensity of fewer says little


@dataclass(frozen=True, eq=False)
class VoxelizedCloud:
    """A cloud's valid points on a model's grid.

    Attributes:
        name: The cloud's name in messages.
        voxel_hashes: The (M,) int64 hashes, which decide the random sample of each pyramid level.
        point_mapping: For each chunk, its points' int32 "voxel_indices", which are -1 for a point
            in no voxel, and their uint8 "noise" codes.
        sample_xyz: (n, 3) positions of valid points, spread evenly through the rows.
        ground_origin: As in `ModelConfig.compute_global_features`.
    """

    name: object
    voxels: VoxelSet
    voxel_hashes: Tensor
    point_mapping: ChunkStore
    sample_xyz: np.ndarray
    ground_origin: np.ndarray | None

    def to(self, device: torch.device) -> VoxelizedCloud:
        return replace(self, voxels=self.voxels.to(device), voxel_hashes=self.voxel_hashes.to(device))


def voxelize_cloud(
    chunks: CloudChunks,
    card: ModelMetadata,
    check_voxel_count: Callable[[int], None] = lambda voxel_count: None,
    gpu: torch.device | None = None,
    progress: ProgressCallback = ignore_progress,
) -> VoxelizedCloud:
    """Exclude the noise of a cloud, and average its valid points over the model's voxels.

    Args:
        check_voxel_count: Is given the count so far, and may raise to refuse the cloud.
        gpu: The device that voxelizes a cloud of a single chunk, if not the CPU.
    """
    attribute_names, grid_origin = card.preprocessing.required_attributes, chunks.grid_origin
    filtered = FilteredCloud(chunks, card, check_voxel_count, gpu)
    origin = grid_origin.origin if grid_origin else filtered.compute_voxel_origin()
    voxelizer = create_voxelizer(card.preprocessing.grid_size, origin, gpu)
    point_mapping, done_count = chunks.create_store(), 0
    samples: list[np.ndarray] = []
    for chunk in filtered:
        voxel_indices = np.full(len(chunk.cloud), -1, np.int32)
        if len(valid := chunk.select_valid()):
            if "rgb" in attribute_names and valid.rgb is None:
                raise InputError(
                    f"{chunks.name} has no colour, which this model needs; use a model for laser "
                    "scans: lidar-street, or lidar-aerial for an airborne tile"
                )
            points = PointSet.from_cloud(valid, attribute_names)
            voxel_indices[chunk.valid_mask] = voxelizer.add_points(points)
        if done_count < chunks.point_count or not samples:  # otherwise it is the halo
            done_count += len(voxel_indices)
            point_mapping.append({"voxel_indices": voxel_indices, "noise": chunk.noise})
            samples.append(valid.xyz[:: chunks.point_count // _SAMPLE_POINTS + 1].copy())
            check_voxel_count(len(voxelizer))
            progress("Gridding", done_count, chunks.point_count)
    if len(voxelizer):
        voxels, hashes = voxelizer.compute_voxel_means(grid_origin.centre if grid_origin else None)
    else:
        voxels, hashes = VoxelSet(to_tensor(np.empty((0, 3))), {}, origin), to_tensor([])
    ground_origin = grid_origin.ground_origin if grid_origin else None
    return VoxelizedCloud(chunks.name, voxels, hashes, point_mapping, np.concatenate(samples), ground_origin)


def compute_grid_origin(
    chunks: CloudChunks, card: ModelMetadata, check_voxel_count: Callable[[int], None]
) -> VoxelGridOrigin:
    """Return the origins that inference would choose for a cloud, to share them among its tiles."""
    filtered = FilteredCloud(chunks, card, check_voxel_count)
    origin = filtered.compute_voxel_origin()
    accumulator = VoxelAccumulator(card.preprocessing.grid_size, origin)
    for chunk in filtered:
        accumulator.add_points(PointSet(chunk.select_valid().xyz, {}))
        check_voxel_count(len(accumulator))
    voxels, _ = accumulator.compute_voxel_means()
    return VoxelGridOrigin(filtered.origin, origin, origin + compute_median_origin(voxels.xyz))


def prepare_voxels(cloud: VoxelizedCloud, card: ModelMetadata, force: bool) -> VoxelSet:
    """Validate a cloud's domain and compute its global features, unless the model does that for each crop."""
    voxels = validate_domain(cloud, card, force)
    return voxels if card.preprocessing.crop_points else card.compute_global_features(voxels, cloud.ground_origin)


def validate_domain(cloud: VoxelizedCloud, card: ModelMetadata, force: bool) -> VoxelSet:
    """Return the voxels, without intensity if it would mislead the model.

    Raises:
        OutOfDomainError: If the cloud is outside the model's domain, and `force` is false.
    """
    domain, voxels = card.domain, cloud.voxels
    if domain is None:
        return voxels
    statistics = CloudStatistics.from_voxels(voxels, cloud.voxel_hashes)
    if not force and (cause := domain.find_domain_violation(statistics, cloud.sample_xyz, card)):
        raise OutOfDomainError(f"{cloud.name} was not labelled: {cause}")
    if "intensity" not in card.preprocessing.features or domain.is_intensity_in_range(statistics):
        return voxels
    if statistics.intensity is not None and domain.intensity and len(voxels) > _MIN_VOXELS_TO_WARN:
        log.warning(
            "%s is labelled without its intensity, whose mean of %.2g is far from the model's %.2g to %.2g.",
            *(cloud.name, statistics.intensity, *domain.intensity),
        )
    unknown = torch.full_like(voxels.attributes["intensity"], np.nan)
    return replace(voxels, attributes=voxels.attributes | {"intensity": unknown})
