"""Samples that may not fit in memory: decoded once, spilled to disk, and labelled chunk by chunk."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pc3d.core.cloud import CloudSource, PointCloud
from pc3d.core.errors import InputError, OutOfDomainError
from pc3d.core.files import check_input_file
from pc3d.core.memory import split_range
from pc3d.datasets import Sample
from pc3d.evaluation.prediction_files import FilePredictor
from pc3d.inference import Segmenter
from pc3d.io import read_truth
from pc3d.io.formats.text.table import read_codes
from pc3d.io.streaming.spill_file import ChunkSpillFile
from pc3d.io.streaming.truth_chunks import read_truth_chunks
from pc3d.models.cloud_chunks import CloudChunks
from pc3d.models.domain import MAX_SENSOR_DISTANCE

log = logging.getLogger("pc3d")

# A file is streamed if it exceeds this fraction of the budget. Loaded and scored, LAZ takes 50 times its size.
_MAX_IN_MEMORY_FRACTION = 1 / 200
_CHUNK_ROWS = 250_000
_SENSOR_SAMPLE_ROWS = 1000


@dataclass(eq=False)
class ModelPredictor:
    """A predictor that skips domain validation, except for the position of the sensor.

    Attributes:
        label_map: the scored class index of each of the model's classes, followed by -1.
    """

    segmenter: Segmenter
    votes: int
    label_map: np.ndarray
    _has_warned: bool = False

    def __call__(self, sample: Sample, cloud: PointCloud) -> np.ndarray:
        self._check_sensor_position(sample.name, [cloud], len(cloud))
        return self.label_map[self.segmenter(cloud, self.votes, force=True).labels]

    def predict_chunks(self, chunks: CloudChunks) -> Iterator[np.ndarray]:
        """Label `chunks` now, and return a lazy iterator of each chunk's class indices."""
        self._check_sensor_position(chunks.name, chunks.read_chunks(), chunks.point_count)
        results = self.segmenter.segment_chunks(chunks, self.segmenter.create_budget(self.votes), force=True)
        return (self.label_map[result.labels] for result in results)

    def _check_sensor_position(self, name: object, clouds: Iterable[PointCloud], point_count: int) -> None:
        """Raise if the model needs the sensor at the origin and no point is near it; warn once of a smaller offset.

        A slope, a camera's field of view or another sensor height also gives a smaller offset, so it is scored.
        """
        if (domain := self.segmenter.card.domain) is None or domain.sensor_height is None:
            return
        stride = point_count // _SENSOR_SAMPLE_ROWS + 1
        xyz = np.concatenate([cloud.xyz[::stride].astype(np.float64) for cloud in clouds])
        xyz = xyz[(np.abs(xyz) < 1e30).all(axis=1)]  # excludes NaN, and values whose square overflows
        if not (cause := domain.find_sensor_violation(xyz)):
            return
        if np.linalg.norm(xyz, axis=1).min() > MAX_SENSOR_DISTANCE:
            raise OutOfDomainError(
                f"{name} was not labelled: {cause}; translate it to the sensor's frame, "
                "or use a model such as lidar-street"
            )
        if not self._has_warned:
            log.warning("%s may be labelled poorly: %s. Later clouds are not reported.", name, cause)
            self._has_warned = True


def iterate_file_predictions(predictor: FilePredictor, sample: Sample, chunks: CloudChunks) -> Iterator[np.ndarray]:
    """Yield the class indices of each chunk from the sample's prediction file."""
    path = predictor.directory / predictor.file_format.get_relative_path(sample)
    blocks = read_codes(path) if path.suffix == ".labels" else iter([predictor.file_format.read_codes(path)])
    buffer, consumed_count = np.empty(0, np.int32), 0
    for cloud in chunks.read_chunks():
        while len(buffer) < len(cloud) and (block := next(blocks, None)) is not None:
            buffer = np.concatenate([buffer, block])
        if len(buffer) < len(cloud):
            break
        yield predictor.map_codes_to_labels(buffer[: len(cloud)], path)
        buffer, consumed_count = buffer[len(cloud) :], consumed_count + len(cloud)
    if (label_count := consumed_count + len(buffer) + sum(map(len, blocks))) != chunks.point_count:
        raise InputError(f"{path}: {label_count:,} labels for {chunks.point_count:,} points; write one for each row")


def spill_large_sample(
    sample: Sample, memory: int, transform: Callable[[PointCloud], PointCloud]
) -> CloudChunks | None:
    """Return the sample's chunks after `transform`, or None if it is small or can only be read whole.

    Args:
        memory: the budget in bytes.
    """
    if (clouds := _open_chunks(sample)) is None:
        return None
    path = check_input_file(sample.files[0])
    if sum(file.stat().st_size for file in sample.files) <= _MAX_IN_MEMORY_FRACTION * memory:
        return None
    create_store = partial(ChunkSpillFile, _select_spill_directory(path) / f"{path.name} (temporary copy)")
    spill_file, point_count, has_intensity = create_store(), 0, False
    for cloud in clouds:
        for rows in split_range(len(cloud), _CHUNK_ROWS):
            spill_file.append(transform(cloud[rows]).get_arrays())
        point_count += len(cloud)
        has_intensity = has_intensity or (cloud.intensity is not None and bool(np.isfinite(cloud.intensity).any()))

    def read_chunks() -> Iterator[PointCloud]:
        for arrays in spill_file:
            cloud = PointCloud.from_arrays(arrays, CloudSource(path))
            yield cloud if has_intensity else replace(cloud, intensity=None)  # as `CloudChunks.from_cloud` does

    return CloudChunks(path, point_count, read_chunks, len(spill_file) == 1, create_store) if point_count else None


def _open_chunks(sample: Sample) -> Iterable[PointCloud] | None:
    """Return a lazy iterator of the sample's chunks, if its data set or its file format provides one."""
    if not sample.files:
        return None
    if sample.read_chunks:
        return sample.read_chunks()
    if isinstance(read_cloud := sample.read_cloud, partial) and read_cloud.func is read_truth:
        return partial(read_truth_chunks, chunk_rows=_CHUNK_ROWS)(*read_cloud.args, **read_cloud.keywords)
    return None


def _select_spill_directory(path: Path) -> Path:
    """Prefer the directory of `path` unless TMPDIR is set, because the default temporary one is often a tmpfs."""
    is_beside_input = not os.environ.get("TMPDIR") and os.access(path.parent, os.W_OK)
    return path.parent if is_beside_input else Path(tempfile.gettempdir())
