"""Infers the settings that a recipe leaves unset, from the model to fine-tune and then from the data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pc3d import ops
from pc3d.core.errors import InputError
from pc3d.core.progress import ProgressCallback
from pc3d.datasets import Sample
from pc3d.datasets.segmentation import custom_classes
from pc3d.datasets.segmentation.label_metadata import LabelMetadata
from pc3d.models import ModelMetadata
from pc3d.training.recipes.recipe import Recipe

_HOLD_OUT_INTERVAL = 5
_MAX_PROBE_COUNT = 8  # files read to infer the grid size and the features
_MAX_CLASS_COUNT = 256


def resolve_defaults(
    recipe: Recipe,
    samples: list[Sample],
    label_files: list[LabelMetadata],
    parent: ModelMetadata | None,
    progress: ProgressCallback,
) -> Recipe:
    """Return `recipe` with its classes and preprocessing set. `label_files` is empty for a benchmark."""
    values = recipe.model_dump()
    data, preprocessing = values["data"], values["preprocessing"]
    if parent is not None:
        values["architecture"] = parent.architecture.model_dump()
        parent_preprocessing = parent.preprocessing
        preprocessing |= parent_preprocessing.model_dump(include={"features", "centre", "crop_points"})
        preprocessing["grid_size"] = preprocessing["grid_size"] or parent_preprocessing.grid_size

    if label_files and not data["names"]:
        progress("Finding the classes", 0, 1)
        data["names"] = custom_classes.collect_code_names(label_files, data["ignore"])
        if not 2 <= len(data["names"]) <= _MAX_CLASS_COUNT:
            raise InputError(
                f"{label_files[0].path.parent}: its files have {len(data['names'])} class code(s) "
                f"to train on; give files that are labelled with 2 to {_MAX_CLASS_COUNT} classes"
            )
    if "intensity" not in (preprocessing["features"] or ["intensity"]):
        preprocessing["intensity_mean"] = preprocessing["intensity_mean"] or 1.0
    missing_keys = [key for key in ("grid_size", "features", "intensity_mean") if not preprocessing[key]]
    if missing_keys:
        progress("Measuring the clouds", 0, 1)
        inferred = _infer_preprocessing(
            [_DatasetProbe.from_sample(sample) for sample in samples[:: len(samples) // _MAX_PROBE_COUNT + 1]]
        )
        preprocessing |= {key: inferred[key] for key in missing_keys}
    return Recipe.model_validate(values)


def select_held_out_names(samples: list[Sample]) -> list[str]:
    """Select every fifth sample, except very small ones, whose scores would be noise."""
    file_sizes = np.array([sum(file.stat().st_size for file in sample.files) for sample in samples])
    eligible_indices = np.flatnonzero(file_sizes >= np.median(file_sizes) / 10)
    return [samples[index].name for index in eligible_indices[_HOLD_OUT_INTERVAL - 1 :: _HOLD_OUT_INTERVAL]]


@dataclass(frozen=True)
class _DatasetProbe:
    """The statistics of one file from which preprocessing settings are inferred."""

    grid_size: float
    intensity_mean: float | None
    has_returns: bool
    has_colour: bool
    has_texture: bool

    @classmethod
    def from_sample(cls, sample: Sample) -> _DatasetProbe:
        cloud = next(sample.read_finite_chunks())
        xyz, intensity = cloud.xyz, cloud.intensity
        query_points = xyz[:: len(xyz) // 1000 + 1]
        neighbour_distance = np.median(ops.knn(xyz, query_points, min(16, len(xyz))).distances[:, -1])
        extent = np.ptp(np.percentile(query_points, [2, 98], axis=0), axis=0).max()
        return cls(
            # A sparse cloud gets one or two points per voxel. A dense one is subsampled until a crop
            # spans whole objects: to 4 cm, unless the scene itself is small.
            grid_size=max(0.45 * float(neighbour_distance), min(0.04, extent / 150), 1e-4),
            intensity_mean=float(intensity.mean()) if intensity is not None and np.ptp(intensity) > 0 else None,
            has_returns=cloud.returns is not None,
            has_colour=cloud.rgb is not None and bool(np.ptp(cloud.rgb) > 0),
            has_texture=cloud.texture is not None,
        )


def _infer_preprocessing(probes: list[_DatasetProbe]) -> dict[str, Any]:
    def compute_rounded_median(values: list[float]) -> float:
        return float(f"{np.median(values):.2g}")

    intensities = [probe.intensity_mean for probe in probes if probe.intensity_mean]
    return {
        "grid_size": compute_rounded_median([probe.grid_size for probe in probes]),
        "intensity_mean": compute_rounded_median(intensities or [1.0]),
        "features": ["height", "terrain", "shape", "wide-shape"]
        + ["intensity"] * bool(intensities)
        + ["returns"] * any(probe.has_returns for probe in probes)
        + ["colour"] * all(probe.has_colour for probe in probes)
        + ["texture"] * any(probe.has_texture for probe in probes),
    }
