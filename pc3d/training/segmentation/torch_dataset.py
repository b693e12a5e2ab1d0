"""A `torch.utils.data.Dataset` of any segmentation data set, for a training loop of the user's own."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from copy import copy, deepcopy
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pc3d import datasets, ops
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.models import Architecture, Model, RandLANet
from pc3d.models.features.definitions import FEATURES
from pc3d.models.point_batch import PointBatch
from pc3d.models.voxelization import voxelize_points
from pc3d.ops.random_sampling import compute_rank_priorities
from pc3d.training.recipes.recipe import Recipe
from pc3d.training.segmentation.augmentation import apply_random_affine, apply_sensor_augmentation
from pc3d.training.segmentation.crops import CropCentreSampler
from pc3d.training.segmentation.task import build_segmentation_task

_PYRAMID_SETTINGS = ("ratios", "neighbours", "sampler")
_CROP_MARGIN = 1.4  # more points are read than a crop needs, since augmentation changes their density


class CloudBatch(NamedTuple):
    """One or more concatenated clouds of N voxels in all.

    Attributes:
        xyz: The (N, 3) float32 positions in metres, each cloud relative to an origin of its own.
        features: The (N, channel_count) float32 features.
        labels: The (N,) int64 class indices, or -1 for a voxel to ignore.
        batch: The (N,) int64 cloud index of each voxel, as in PyTorch Geometric.
        pyramid: The neighbours from which the features were computed, which `RandLANet` can reuse.
    """

    xyz: Tensor
    features: Tensor
    labels: Tensor
    batch: Tensor
    pyramid: ops.Pyramid

    def to(self, device: torch.device | str) -> CloudBatch:
        return CloudBatch._make(field.to(device) for field in self)


def collate_clouds(items: Sequence[CloudBatch]) -> CloudBatch:
    """Concatenate items of a `PointCloudDataset`. Pass it to `DataLoader` as `collate_fn`."""
    inputs = PointBatch.concatenate([PointBatch(item.xyz, item.features, item.pyramid) for item in items])
    batch = torch.repeat_interleave(torch.tensor([len(item.xyz) for item in items]))
    return CloudBatch(inputs.xyz, inputs.features, torch.cat([item.labels for item in items]), batch, inputs.pyramid)


class PointCloudDataset(torch.utils.data.Dataset[CloudBatch]):
    """The voxelized clouds of a data set, or random crops of them, prepared as by `pc3d train`.

    Every cloud is read and cached on construction. Crops and augmentation draw from torch's random
    number generator, so they differ in each epoch and follow `torch.manual_seed`.

    Args:
        name: A data set's name, or "folder" for labelled files in `directory`.
        split: By default the training split.
        grid_size, features: By default those of `model`, or else inferred from the data.
        model: The name or path of a model whose preprocessing and architecture to use.
        architecture: Keyword arguments of `RandLANet`, for the pyramid and `build_network`.
        crop_points: The most voxels in an item. By default an item is a whole cloud.
        augmentation: True for that of the recipe "own-data", or the keys of a recipe's `augmentation`.
        ignore, names, units, columns: As in a recipe's `data`.
        cache: A directory that keeps the voxelized clouds. By default it is temporary, and is deleted
            with this object.
        workers: The number of processes that fill the cache. More than one needs the `train` extra.

    Attributes:
        class_names: In the order of the labels.
        channel_count: The number of columns of the features.
        class_counts: The number of cached points of each class.
        card: The metadata of a model that is trained on this data.
    """

    def __init__(
        self,
        name: str,
        directory: AnyPath = ".",
        split: str | None = None,
        *,
        grid_size: float | None = None,
        features: Sequence[str] | None = None,
        model: AnyPath | None = None,
        architecture: Mapping[str, Any] | None = None,
        crop_points: int | None = None,
        augmentation: bool | Mapping[str, Any] = False,
        ignore: Collection[int] = (),
        names: Mapping[int, str] | None = None,
        units: str | None = None,
        columns: str | None = None,
        cache: AnyPath | None = None,
        workers: int = 0,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        preprocessing: dict[str, Any] = {"features": features}
        if model is not None:
            if features is not None or architecture is not None:
                raise InputError(f"model={model} sets the features and the architecture; omit those, or omit model")
            preprocessing = Model.load(model).card.preprocessing.model_dump()
        if grid_size is not None:
            preprocessing["grid_size"] = grid_size
        if augmentation is True:
            augmentation = Recipe.load("own-data").augmentation.model_dump(exclude={"mix"})
        data = {"sources": {name: 1}, "split": split, "hold_out": (), "units": units, "columns": columns}
        values = {
            "data": data | {"ignore": tuple(ignore), "names": names or {}},
            "start_from": None if model is None else os.fspath(model),
            "architecture": architecture or {},
            "preprocessing": preprocessing,
            "augmentation": augmentation or {},
            "training": {"steps": 1} | ({} if crop_points is None else {"crop_points": crop_points}),
        }
        recipe = Recipe.from_values(values, type(self).__name__)
        if recipe.augmentation.mix or recipe.augmentation.paste:
            raise InputError("augmentation mix and paste join several crops, which only `pc3d train` does; omit them")
        self._directory, self._worker_count = Path(directory), workers
        self._cache = _TemporaryCache() if cache is None else Path(cache)
        self._load_clouds(recipe, crop_points, progress)

    def _load_clouds(self, recipe: Recipe, crop_points: int | None, progress: ProgressCallback) -> None:
        task = build_segmentation_task(recipe, self._directory, Path(self._cache), progress, self._worker_count)
        (self._clouds,) = task.sources.values()
        self._recipe, self.card, self.class_counts = task.recipe, task.card, task.class_counts
        self.class_names = self.card.class_set.names
        self.channel_count = sum(FEATURES[name].channels for name in self.card.preprocessing.features)
        self._crop_points = crop_points
        self._sampler = CropCentreSampler(self._clouds, crop_points, (0,)) if crop_points else None

    def load_split(self, split: str, progress: ProgressCallback = ignore_progress) -> Self:
        """Return the whole clouds of another split, without augmentation, with the same classes and features."""
        (name,) = self._recipe.data.sources
        if split != "all" and datasets.get_dataset(name).resolve_split(self._directory, split) == "all":
            raise InputError(f"{self._directory}: it has no splits; move its files into subdirectories train and valid")
        values = self._recipe.model_dump(exclude={"augmentation"})
        values["data"]["split"] = split
        dataset = copy(self)
        dataset._load_clouds(Recipe.from_values(values, type(self).__name__), None, progress)
        return dataset

    def __len__(self) -> int:
        return int(self._sampler.patch_ends[-1]) if self._sampler else len(self._clouds)

    def __getitem__(self, index: int) -> CloudBatch:
        index, settings = range(len(self))[index], self._recipe.augmentation
        is_augmented = settings != type(settings)()
        seed = int(torch.randint(2**62, ())) if is_augmented or self._sampler else 0
        rng = np.random.default_rng([seed, index])
        if self._sampler and self._crop_points:
            cloud, centre = self._sampler.sample_centre(index, rng)
            points = cloud.read_crop(centre, int(_CROP_MARGIN * self._crop_points * cloud.size / cloud.survey.cells))
        else:
            points = self._clouds[index].read_crop(np.zeros(3), self._clouds[index].size)
        if is_augmented:
            points = apply_sensor_augmentation(apply_random_affine(points, settings, rng), settings, rng)
        voxels, _ = voxelize_points(points, self.card.preprocessing.grid_size)
        if self._crop_points:
            voxels = voxels.select_nearest(self._crop_points, points.origin - voxels.origin)
        inputs = self.card.build_training_batch(voxels, compute_rank_priorities(len(voxels), int(rng.integers(2**63))))
        labels = torch.tensor(voxels.labels, dtype=torch.int64)
        return CloudBatch(inputs.xyz, inputs.features, labels, torch.zeros_like(labels), inputs.pyramid)

    def build_network(self) -> RandLANet:
        """Return an untrained network for these features and classes."""
        return self.card.build_network(len(self.class_names))

    def build_model(self, network: RandLANet) -> Model:
        """Return a copy of `network`, which was trained on this data, as a model to save or to give to `Segmenter`."""
        if not isinstance(network, RandLANet):
            raise InputError(f"network has type {type(network).__name__}; pass the RandLANet itself, without a wrapper")
        expected = (self.channel_count, len(self.class_names))
        if (actual := (network.in_channels, network.num_classes)) != expected:
            raise InputError(f"network has (channels, classes) {actual}, the data {expected}; use build_network()")
        architecture = Architecture.from_values(network.settings, "network")
        # The features depend on the pyramid, and positions are centred only for the absolute encoding.
        for key in (*_PYRAMID_SETTINGS, *["encoding"] * (architecture.encoding == "absolute")):
            if (value := getattr(architecture, key)) != (data_value := getattr(self.card.architecture, key)):
                raise InputError(
                    f"network has {key}={value!r}, but the data was prepared for {data_value!r}; "
                    f"pass architecture={{{key!r}: {value!r}}} to {type(self).__name__}"
                )
        preprocessing = self.card.preprocessing
        if self._crop_points and (architecture.encoding == "absolute" or "xyz" in preprocessing.features):
            # The network has seen positions within a crop only, so it must predict in crops too.
            preprocessing = preprocessing.model_copy(update={"crop_points": self._crop_points})
        card = self.card.model_copy(update={"architecture": architecture, "preprocessing": preprocessing})
        return Model(card, deepcopy(network).eval())


class _TemporaryCache(os.PathLike[str]):
    """A directory that is deleted with this object, but not with its pickled or forked copies."""

    def __init__(self) -> None:
        self._path = tempfile.mkdtemp(prefix="pc3d-cache-")
        weakref.finalize(self, _remove_directory, self._path, os.getpid())

    def __fspath__(self) -> str:
        return self._path


def _remove_directory(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(path, ignore_errors=True)
