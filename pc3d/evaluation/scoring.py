"""Accumulation of confusion matrices over every raw point."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from pc3d.core.classes import ClassSet
from pc3d.core.cloud import PointCloud
from pc3d.datasets import Dataset, Sample
from pc3d.datasets.base import clear_class_noise_flags
from pc3d.evaluation.prediction_files import FilePredictor
from pc3d.evaluation.sample_streaming import ModelPredictor, iterate_file_predictions, spill_large_sample
from pc3d.metrics import Confusion

# Returns a class index, or -1, for each row of a sample's cloud.
Predictor = Callable[[Sample, PointCloud], np.ndarray]

_RANGE_EDGES = (0, 10, 20, 30, 40, 50, np.inf)  # metres from the sensor


@dataclass
class MetricAccumulator:
    """Counts pooled over samples. `by_range` is empty where clouds have no sensor position."""

    overall: Confusion
    by_range: dict[str, Confusion] = field(default_factory=dict)
    cloud_count: int = 0
    trained_on_count: int = 0  # clouds that the model was trained on
    result_count: int = 0  # clouds whose ground truth originated as a pc3d result
    ignored_codes: list[int] = field(default_factory=list)  # in addition to those that the data set ignores
    point_count: int = 0
    pixel_count: int = 0  # in the images that stereo clouds came from


def accumulate_sample(
    accumulator: MetricAccumulator,
    dataset: Dataset,
    sample: Sample,
    classes: ClassSet,
    predictor: Predictor,
    ignore: Collection[int] = (),
    memory: int | None = None,
) -> None:
    """Read one sample, and add the labels that `predictor` gives it to `accumulator`.

    For a `ModelPredictor` or a `FilePredictor`, a file that is large relative to `memory` bytes is streamed.
    """

    def map_ground_truth(cloud: PointCloud) -> np.ndarray:
        return dataset.map_codes_to_labels(cloud.labels, classes, sample.label_source, ignore, cloud.noise)

    def replace_codes(cloud: PointCloud) -> PointCloud:
        cloud = clear_class_noise_flags(cloud, classes, dataset.scheme)
        return replace(cloud, labels=map_ground_truth(cloud))

    if (
        memory
        and isinstance(predictor, ModelPredictor | FilePredictor)
        and (chunks := spill_large_sample(sample, memory, replace_codes))
    ):
        predictions: Iterable[np.ndarray] = (
            predictor.predict_chunks(chunks)
            if isinstance(predictor, ModelPredictor)
            else iterate_file_predictions(predictor, sample, chunks)
        )
        for predicted, cloud in zip(predictions, chunks.read_chunks(), strict=True):
            _add_points(accumulator, dataset, cloud.xyz, np.asarray(cloud.labels), predicted)
    else:
        cloud = clear_class_noise_flags(sample.read_cloud(), classes, dataset.scheme)
        _add_points(accumulator, dataset, cloud.xyz, map_ground_truth(cloud), predictor(sample, cloud))
    accumulator.cloud_count += 1
    accumulator.pixel_count += sample.count_pixels()


def _add_points(
    accumulator: MetricAccumulator, dataset: Dataset, xyz: np.ndarray, ground_truth: np.ndarray, predicted: np.ndarray
) -> None:
    accumulator.overall.add(ground_truth, predicted)
    accumulator.point_count += len(xyz)
    if dataset.has_sensor_origin:
        distance = np.sqrt(np.einsum("nc,nc->n", xyz, xyz))
        for min_range, max_range in pairwise(_RANGE_EDGES):
            name = f"{min_range}-{max_range} m" if np.isfinite(max_range) else f"over {min_range} m"
            in_range = (min_range <= distance) & (distance < max_range)
            confusion = accumulator.by_range.setdefault(name, Confusion.empty(accumulator.overall.classes))
            confusion.add(ground_truth[in_range], predicted[in_range])
