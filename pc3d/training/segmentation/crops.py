"""Segmentation batches, each a pure function of the seed and the batch index.

There is no sampler state to share between loader workers, or to save for a resumed run.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator

from pc3d.models import ModelMetadata
from pc3d.models.point_batch import PointBatch
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import voxelize_points
from pc3d.ops.random_sampling import compute_rank_priorities
from pc3d.training.recipes.recipe import Recipe
from pc3d.training.segmentation import augmentation
from pc3d.training.segmentation.cache import CachedCloud
from pc3d.training.segmentation.losses import Targets

_CENTRES_PER_CROP = 4  # an epoch covers each point about this many times
_INSTANCE_CROP_POINTS = 3000  # points read to extract one instance
_MIN_INSTANCE_POINTS = 20  # of a class, in a cloud from which its instances are extracted


class CropCentreSampler:
    """Samples crop centres uniformly: each epoch visits every patch once, in a new order.

    A patch is a range of cached point indices, which are adjacent in space.
    """

    def __init__(self, clouds: Sequence[CachedCloud], crop_points: int, seed: Sequence[int]) -> None:
        self.clouds, self.seed = clouds, tuple(seed)
        max_weight = max(cloud.weight for cloud in clouds)
        voxel_counts = np.array([cloud.survey.cells * cloud.weight / max_weight for cloud in clouds])
        self.patch_counts = np.ceil(voxel_counts * _CENTRES_PER_CROP / crop_points).astype(int)
        self.patch_ends = np.cumsum(self.patch_counts)

    def sample_centre(self, crop_index: int, rng: Generator) -> tuple[CachedCloud, np.ndarray]:
        epoch, position = divmod(crop_index, int(self.patch_ends[-1]))
        patch_index = _compute_permutation(int(self.patch_ends[-1]), (*self.seed, epoch))[position]
        cloud_index = np.searchsorted(self.patch_ends, patch_index, side="right")
        cloud = self.clouds[cloud_index]
        fraction = (self.patch_ends[cloud_index] - 1 - patch_index + rng.random()) / self.patch_counts[cloud_index]
        return cloud, cloud.get_position(int(fraction * cloud.size))


@lru_cache(maxsize=16)
def _compute_permutation(count: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class CropDataset(torch.utils.data.Dataset[tuple[PointBatch, Targets]]):
    """Maps a batch index to the network's inputs and their targets."""

    def __init__(self, sources: dict[str, list[CachedCloud]], card: ModelMetadata, recipe: Recipe) -> None:
        self.card, self.training, self.settings = card, recipe.training, recipe.augmentation
        # Weighted round-robin: each source has as many evenly spaced slots per cycle as its weight.
        self.source_schedule = []
        for source_index, (name, clouds) in enumerate(sources.items()):
            sampler = CropCentreSampler(clouds, self.training.crop_points, (self.training.seed, source_index))
            weight = recipe.data.get_source(name).weight
            self.source_schedule += [(sampler, weight, slot) for slot in range(weight)]
        self.source_schedule.sort(key=lambda entry: (entry[2] + 0.5) / entry[1])

        self.paste_labels = [card.class_set.names.index(name) for name in self.settings.paste_classes]
        paste_clouds = []
        for source_index, (name, clouds) in enumerate(sources.items()):
            is_enabled = recipe.data.get_source(name).paste
            if is_enabled or (is_enabled is None and source_index == 0):
                paste_clouds += clouds
        clouds_by_label = {
            label: [cloud for cloud in paste_clouds if cloud.class_counts[label] >= _MIN_INSTANCE_POINTS]
            for label in self.paste_labels
        }
        self.instance_sources = [(label, clouds) for label, clouds in clouds_by_label.items() if clouds]

    def __getitem__(self, batch_index: int) -> tuple[PointBatch, Targets]:
        rng = np.random.default_rng([self.training.seed, batch_index])
        first_crop_index = batch_index * self.training.crops
        crops = [
            self._sample_crop(crop_index, rng)
            for crop_index in range(first_crop_index, first_crop_index + self.training.crops)
        ]
        batches, labels, weights = [], [], []
        for index, crop in enumerate(crops):
            if len(crops) > 1 and rng.random() < self.settings.mix:
                crop = augmentation.mix_crops(crop, crops[index - 1])
            for _ in range(self.settings.paste if self.instance_sources else 0):
                crop = augmentation.paste_instance(crop, self._sample_instance(rng), rng)
            crop = augmentation.apply_sensor_augmentation(crop, self.settings, rng)
            voxels, grid = voxelize_points(crop, self.card.preprocessing.grid_size)
            voxels.attributes["loss_weight"] = grid.counts.numpy() ** self.training.density_weight
            voxels = voxels.select_nearest(self.training.crop_points, crop.origin - voxels.origin)
            priorities = compute_rank_priorities(len(voxels), int(rng.integers(2**63)))
            batches.append(self.card.build_training_batch(voxels, priorities))
            labels.append(np.asarray(voxels.labels))
            weights.append(voxels.attributes["loss_weight"])
        return PointBatch.concatenate(batches), Targets.concatenate(labels, weights)

    def _sample_crop(self, crop_index: int, rng: Generator) -> PointSet:
        cycle, position = divmod(crop_index, len(self.source_schedule))
        sampler, weight, slot = self.source_schedule[position]
        cloud, centre = sampler.sample_centre(cycle * weight + slot, rng)
        # The cache is finer than the grid, by a ratio that grows with the cloud's density.
        point_count = int(1.4 * self.training.crop_points * cloud.size / cloud.survey.cells)
        return augmentation.apply_random_affine(cloud.read_crop(centre, point_count), self.settings, rng)

    def _sample_instance(self, rng: Generator) -> PointSet:
        label, clouds = self.instance_sources[rng.integers(len(self.instance_sources))]
        cloud = clouds[rng.integers(len(clouds))]
        centre = cloud.get_position(rng.choice(cloud.get_class_anchors(label)))
        instance = augmentation.extract_instance(cloud.read_crop(centre, _INSTANCE_CROP_POINTS), self.paste_labels)
        return augmentation.apply_random_affine(instance, self.settings, rng)
