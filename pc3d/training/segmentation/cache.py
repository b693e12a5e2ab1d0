"""Training clouds on disk, voxelized and spatially sorted so that a crop reads only nearby blocks.

An entry's name is a hash of the settings and of its files' paths, sizes and modification times, so any
change is a cache miss. The points are memory-mapped; only the metadata stays in memory.
"""

import hashlib
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from pc3d import datasets
from pc3d.core.classes import ClassSet
from pc3d.core.errors import InputError, require_extra
from pc3d.core.files import create_atomic_path, open_atomic_stream
from pc3d.core.memory import get_default_budget
from pc3d.core.progress import ProgressCallback
from pc3d.core.settings import Settings
from pc3d.datasets import Dataset, Sample
from pc3d.datasets.base import clear_class_noise_flags, remove_noise
from pc3d.models import Preprocessing
from pc3d.models.domain import CloudStatistics
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import VoxelSet, voxelize_points
from pc3d_kernels.cpu.points import kdtree

log = logging.getLogger("pc3d")

_ENTRY_SUFFIXES = ("points.npy", "blocks.npy", "anchors.npy", "json")
_BLOCK_SIZE = 128  # adjacent points that are read together
_ANCHOR_COUNT = 16  # point indices stored per class, at which instances are extracted for pasting
_WORKER_IDLE_TIMEOUT = 10  # seconds; also ends a worker whose parent was killed
_WORKER_BYTES, _DECOMPRESSION_FACTOR = 10**9, 50  # a worker's memory: fixed, and per byte of a LAZ file

_FORMAT_VERSION = "0.1.0"  # changes only with the entry format, since a resumed run needs its entries
_LABEL_RULES_VERSION = "2"  # the version of how a user's files are interpreted: noise and corrections


class _EntryMetadata(Settings):
    """The JSON file of an entry. `size` is its point count."""

    size: int
    class_counts: tuple[int, ...]
    origin: tuple[float, float, float]
    survey: CloudStatistics


@dataclass(frozen=True)
class CachedCloud:
    """A cloud voxelized at half the model's grid size, so that it can be augmented and voxelized again.

    Attributes:
        class_counts: the point count of each stored label: the classes, and then the source's label sets.
        label_table: the label that `read_crop` returns for each stored label; empty if they are equal.
    """

    stem: Path
    size: int
    class_counts: tuple[int, ...]
    origin: tuple[float, float, float]
    survey: CloudStatistics
    weight: float
    label_table: tuple[int, ...] = ()

    def get_position(self, point_index: int) -> np.ndarray:
        """Return the (3,) position of a point in metres. Nearby indices are nearby in space."""
        return np.array(self._map_array("points")["xyz"][point_index])

    def sample_positions(self, max_count: int) -> np.ndarray:
        """Return the positions of at most `max_count` strided points, in the coordinates of the source cloud."""
        return self._map_array("points")["xyz"][:: self.size // max_count + 1] + np.array(self.origin)

    def get_class_anchors(self, label: int) -> np.ndarray:
        """Return the int64 indices of some points of class `label`, which must occur in the cloud."""
        return self._map_array("anchors")[label]

    def read_crop(self, centre: np.ndarray, point_count: int) -> PointSet:
        """Return about `point_count` points nearest to `centre`, with `centre` as their origin."""
        blocks, records = self._map_array("blocks"), self._map_array("points")
        distances = np.linalg.norm(blocks[:, :3] - centre, axis=1) - blocks[:, 3]
        block_count = min(len(blocks), 3 * point_count // (2 * _BLOCK_SIZE) + 8)
        block_indices = np.sort(np.argpartition(distances, block_count - 1)[:block_count])
        point_indices = (block_indices[:, None] * _BLOCK_SIZE + np.arange(_BLOCK_SIZE)).ravel()
        crop_records = records.take(point_indices[point_indices < len(records)])
        attributes = {name: crop_records[name] for name in (crop_records.dtype.names or ())[2:]}
        labels = crop_records["label"]
        if self.label_table:
            labels = np.array([*self.label_table, -1], labels.dtype)[labels]
        points = PointSet(crop_records["xyz"], attributes, labels, np.array(self.origin))
        return points.recentre_points(centre).select_nearest(point_count)

    def _map_array(self, name: str) -> np.ndarray:
        return np.asarray(np.load(f"{self.stem}.{name}.npy", mmap_mode="r"))


@dataclass(frozen=True)
class CloudCache:
    """The cache entries in `directory` of the data set named `source`.

    Attributes:
        is_resumed: whether the run has started, and so keeps entries built with earlier label rules.
    """

    directory: Path
    source: str
    classes: ClassSet
    ignore: tuple[int, ...]
    preprocessing: Preprocessing
    is_resumed: bool = False

    def load_clouds(self, samples: list[Sample], worker_count: int, progress: ProgressCallback) -> list[CachedCloud]:
        """Return the entries of `samples`. Missing ones are built by as many workers as fit in memory."""
        stems, title = [self._get_entry_stem(sample) for sample in samples], f"Caching {self.source}"
        missing = [(sample, stem) for sample, stem in zip(samples, stems, strict=True) if not _is_complete(stem)]
        max_file_bytes = max(sum(file.stat().st_size for file in sample.files) for sample in samples)
        max_workers = get_default_budget() // (_WORKER_BYTES + _DECOMPRESSION_FACTOR * max_file_bytes)
        progress(title, 0, len(samples))
        # A worker cannot look up a data set that was registered in this process.
        build_entry = partial(self._build_entry, datasets.get_dataset(self.source))
        _run_jobs(
            build_entry, missing, min(worker_count, max_workers, len(missing)),
            lambda done_count: progress(title, len(samples) - len(missing) + done_count, len(samples)),
        )  # fmt: skip
        progress(title, len(samples), len(samples))
        entries_metadata = (_EntryMetadata.model_validate_json(Path(f"{stem}.json").read_text()) for stem in stems)
        return [
            CachedCloud(stem, weight=sample.weight, **dict(metadata))
            for sample, stem, metadata in zip(samples, stems, entries_metadata, strict=True)
        ]

    def is_cached(self, sample: Sample) -> bool:
        return _is_complete(self._get_entry_stem(sample))

    def _get_entry_stem(self, sample: Sample) -> Path:
        scheme, preprocessing = datasets.get_dataset(self.source).scheme, self.preprocessing
        file_stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sample.files]
        codes = [member.codes.get(scheme) for member in self.classes.members]
        settings = (preprocessing.grid_size, sorted(preprocessing.required_attributes), codes, self.ignore)
        key = repr((_FORMAT_VERSION, self.source, sample.name, file_stats, settings))
        stem, versioned_stem = (
            self.directory / hashlib.sha256(text.encode()).hexdigest()[:24]
            for text in (key, repr((key, _LABEL_RULES_VERSION, sample.units, sample.columns)))
        )
        is_in_use = self.is_resumed and _is_complete(stem) and not _is_complete(versioned_stem)
        return stem if scheme != "own" or is_in_use else versioned_stem

    def _build_entry(self, dataset: Dataset, entry: tuple[Sample, Path]) -> None:
        sample, stem = entry
        preprocessing, chunks = self.preprocessing, []
        for chunk in sample.read_finite_chunks():
            # Noise would distort the height features of the points around it.
            cloud = remove_noise(clear_class_noise_flags(chunk, self.classes, dataset.scheme))
            if not len(cloud):
                continue
            if "rgb" in preprocessing.required_attributes and cloud.rgb is None:
                raise InputError(
                    f"{sample.label_source}: it has no colour; set preprocessing.features=[height,shape,"
                    "wide-shape,intensity], and fine-tune no model that needs colour"
                )
            labels = dataset.map_codes_to_labels(cloud.labels, self.classes, sample.label_source, self.ignore)
            points = replace(PointSet.from_cloud(cloud, preprocessing.required_attributes), labels=labels)
            chunks.append(voxelize_points(points, preprocessing.grid_size / 2)[0])
        if not chunks:
            raise InputError(f"{sample.label_source}: all its points are noise; remove the file from the data set")
        points = PointSet.concatenate([chunk.recentre_points(chunks[0].origin - chunk.origin) for chunk in chunks])
        if len(chunks) > 1:  # chunks overlap in space
            points, _ = voxelize_points(points, preprocessing.grid_size / 2)
        metadata = _write_entry_arrays(stem, points, len(self.classes), preprocessing.grid_size)
        with create_atomic_path(f"{stem}.json") as temporary_path:  # last: it marks the entry as complete
            temporary_path.write_text(metadata.model_dump_json())


def _is_complete(stem: Path) -> bool:
    return all(Path(f"{stem}.{suffix}").exists() for suffix in _ENTRY_SUFFIXES)


def _run_jobs[T](job: Callable[[T], None], items: list[T], worker_count: int, on_done: Callable[[int], None]) -> None:
    """Run `job` on each item, and pass the completed count to `on_done`. Loky needs no `__main__` guard."""
    if worker_count < 2:
        for done_count, _ in enumerate(map(job, items), 1):
            on_done(done_count)
        return
    with require_extra("train"):
        from joblib.externals.loky import ProcessPoolExecutor

    environment = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
    pool = ProcessPoolExecutor(worker_count, timeout=_WORKER_IDLE_TIMEOUT, env=environment)
    with warnings.catch_warnings():
        # Loky replaces a worker whose memory has grown, as by importing torch. No job is lost.
        warnings.filterwarnings("ignore", "A worker stopped")
        try:
            for done_count, records in enumerate(pool.map(partial(_capture_worker_logs, job), items), 1):
                for record in records:
                    log.log(record.levelno, "%s", record.getMessage())
                on_done(done_count)
        finally:
            pool.shutdown(kill_workers=True)


def _capture_worker_logs(job: Callable[[Any], None], item: Any) -> list[logging.LogRecord]:
    """Run `job` and return its log records, since a worker has none of the caller's handlers."""
    records = SimpleQueue[logging.LogRecord]()
    log.handlers = [QueueHandler(records)]
    job(item)
    return [records.get() for _ in range(records.qsize())]


def _write_entry_arrays(stem: Path, points: PointSet, class_count: int, grid_size: float) -> _EntryMetadata:
    points = points.select_points(kdtree.build_tree(points.xyz).order)
    labels = np.asarray(points.labels)

    columns = {"xyz": points.xyz, "label": labels, **points.attributes}
    records = np.empty(len(points), [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    for name, column in columns.items():
        records[name] = column
    starts = np.arange(0, len(points), _BLOCK_SIZE)
    lower_bounds, upper_bounds = np.minimum.reduceat(points.xyz, starts), np.maximum.reduceat(points.xyz, starts)
    blocks = np.column_stack(
        [(lower_bounds + upper_bounds) / 2, np.linalg.norm(upper_bounds - lower_bounds, axis=1) / 2]
    )
    anchors = np.zeros((class_count, _ANCHOR_COUNT), np.int64)
    for label in np.unique(labels[labels >= 0]):
        point_indices = np.flatnonzero(labels == label)
        anchors[label] = point_indices[(2 * np.arange(_ANCHOR_COUNT) + 1) * len(point_indices) // (2 * _ANCHOR_COUNT)]
    for name, array in {"points": records, "blocks": blocks, "anchors": anchors}.items():
        with open_atomic_stream(Path(f"{stem}.{name}.npy")) as stream:
            np.save(stream, array)

    voxels, grid = voxelize_points(replace(points, labels=None), grid_size)
    return _EntryMetadata(
        size=len(points),
        class_counts=np.bincount(labels + 1, minlength=class_count + 1)[1:].tolist(),
        origin=points.origin.tolist(),
        survey=CloudStatistics.from_voxels(VoxelSet.from_points(voxels), grid.voxel_hashes),
    )
