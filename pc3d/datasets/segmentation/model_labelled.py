"""Clouds of KITTI 2012 with raw SemanticKITTI ids, as tools/data/label_kitti2012.py writes them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pc3d.core.errors import InputError
from pc3d.datasets.base import Dataset, Sample
from pc3d.datasets.segmentation import kitti_stereo_semantics, semantickitti
from pc3d.datasets.segmentation.directory import DIRECTORY_DATASET

DIRECTORY_NAME = "model-labelled"


def _find_samples(sensor: str, directory: Path, split: str) -> list[Sample]:
    if not (sensor_directory := directory / DIRECTORY_NAME / sensor).is_dir():
        raise InputError(f"{sensor_directory}: no such directory; create it with tools/data/label_kitti2012.py")
    return DIRECTORY_DATASET.list_samples(sensor_directory, "all")


def _derive_dataset(dataset: Dataset, sensor: str) -> Dataset:
    """Return a data set with the protocol of `dataset`. It ignores the split, which a recipe sets for all sources."""
    find_samples = partial(_find_samples, sensor)
    return replace(
        dataset, find_samples=find_samples, resolve_split=lambda directory, split: "all", model_labelled=True
    )


LASER, STEREO = _derive_dataset(semantickitti.MAPS, "laser"), _derive_dataset(kitti_stereo_semantics.ODOMETRY, "stereo")
