"""One file's three steps, which may overlap those of the previous and the next file."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from pc3d import ops
from pc3d.core.cloud import NoiseCode, Segmentation
from pc3d.core.label_schema import Teacher
from pc3d.core.progress import ProgressCallback
from pc3d.inference import Segmenter
from pc3d.inference.memory_budget import MemoryBudget
from pc3d.io.formats.common.base import ClassificationStatus
from pc3d.io.formats.registry import open_reader
from pc3d.io.in_memory import check_keep_classes_output
from pc3d.io.streaming.chunked_cloud import ChunkedCloud
from pc3d.io.streaming.spill_file import ChunkSpillFile
from pc3d.models.cloud_chunks import CloudChunks
from pc3d.pipeline.tile_index import TileIndex

type RejectionCause = Literal["disagreement", "low confidence"]

_COUNTING_RATIO = 64  # one voxel in this many is counted while a file is read


@dataclass(frozen=True)
class SegmentOptions:
    votes: int = 1
    force: bool = False
    units: str | None = None
    reclassify: bool = False
    keep_classes: tuple[int, ...] = ()
    columns: str | None = None


@dataclass
class FileOutcome:
    """The result of labelling one input.

    Attributes:
        counts: The number of points by class name; empty if the file was skipped or failed.
        unusable: The number of rows with NaN or infinity.
        seconds: The time spent on each of "reading", "gridding", "labelling" and "writing".
        skipped: Whether its output existed already, from the same input and options.
        error: Why it has no output.
        noise_counts: The number of points that were excluded as noise, by `NoiseCode`.
        metres_per_unit: The length of the input's x, y and z units.
        unit_source: Where that unit comes from; None if metres were assumed.
        classification: Whether a LAS output's `classification` was "written" or "kept".
        rejected_counts: The number of points that pseudo-labelling left unlabelled, by cause and predicted class.
            `counts` does not include them.
    """

    source: Path
    output: Path
    counts: dict[str, int] = field(default_factory=dict)
    unusable: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: bool = False
    error: BaseException | None = None
    noise_counts: dict[NoiseCode, int] = field(default_factory=dict)
    metres_per_unit: tuple[float, float, float] = (1.0, 1.0, 1.0)
    unit_source: str | None = None
    classification: ClassificationStatus | None = None
    rejected_counts: dict[RejectionCause, dict[str, int]] = field(default_factory=dict)


class FileJob:
    """`read_input`, `predict_labels` and `write_output`. Only the second holds the whole cloud.

    Args:
        progress: Is told of reading and writing; `predict_labels` has its own callback.
        teachers: The models to record in the header of a pseudo-labelled output.
    """

    def __init__(
        self,
        outcome: FileOutcome,
        segmenter: Segmenter,
        options: SegmentOptions,
        progress: ProgressCallback,
        teachers: tuple[Teacher, ...] = (),
    ) -> None:
        self.outcome, self.segmenter = outcome, segmenter
        self.options, self.progress, self._teachers = options, progress, teachers

    def read_input(self, budget: MemoryBudget, tile_index: TileIndex) -> None:
        outcome = self.outcome
        with self._time_step("reading"):
            budget.check_fits(outcome.source, 0, qualifier="over")
            check_keep_classes_output(outcome.output, self.options.keep_classes)
            reader = open_reader(outcome.source, self.options.units, self.options.columns)
            outcome.metres_per_unit = tuple(reader.metres_per_unit.tolist())
            outcome.unit_source = reader.unit_source
            counter = _VoxelCounter(outcome.source, budget, reader.point_count)

            def on_chunk(xyz: np.ndarray) -> None:
                counter.add_points(xyz)
                read_count = counter.read_count
                self.progress("Reading", read_count, max(read_count, reader.point_count))

            self._cloud = ChunkedCloud(reader, budget.chunk_rows, outcome.output, on_chunk)
            self._halo = tile_index.read_halo(self._cloud, budget.chunk_rows)

    def predict_labels(self, budget: MemoryBudget, tile_index: TileIndex, progress: ProgressCallback) -> None:
        self._results = self._run_segmenter(self.segmenter, budget, tile_index, progress)

    def _run_segmenter(
        self, segmenter: Segmenter, budget: MemoryBudget, tile_index: TileIndex, progress: ProgressCallback
    ) -> Iterator[Segmentation]:
        cloud, halo, output = self._cloud, self._halo, self.outcome.output
        with self._time_step("gridding"):
            grid_origin = tile_index.get_voxel_origin(cloud.path, budget)
        chunks = CloudChunks(
            self.outcome.source,
            cloud.point_count,
            lambda: chain(cloud.iterate_clouds(), halo.iterate_clouds(segmenter.card) if halo else ()),
            is_single_chunk=cloud.chunk_count == 1 and halo is None,
            create_store=lambda: ChunkSpillFile(output),
            grid_origin=grid_origin,
        )
        return segmenter.segment_chunks(chunks, budget, self.options.force, progress, self._time_step)

    def write_output(self) -> None:
        outcome, options = self.outcome, self.options
        counts, noise_counts = Counter[str](), Counter[NoiseCode]()

        def iterate_counted_results() -> Iterator[Segmentation]:
            written_count = 0
            for result in self._results:
                self.progress("Writing", written_count, self._cloud.point_count)
                counts.update(result.counts())
                noise_counts.update(result.count_noise())
                outcome.unusable += result.unusable
                written_count += len(result)
                yield result

        with self._time_step("writing"):
            outcome.classification = self._cloud.write_labelled(
                outcome.output,
                iterate_counted_results(),
                self.segmenter.card.class_set,
                options.reclassify,
                options.keep_classes,
                self._teachers,
                # Training reads pseudo-labelled files without `units`, which a copied header would not declare.
                copy_records=not (self._teachers and options.units),
            )
        outcome.counts, outcome.noise_counts = dict(counts), dict(noise_counts)

    @contextmanager
    def _time_step(self, step: str) -> Iterator[None]:
        start, seconds = time.perf_counter(), self.outcome.seconds
        yield
        seconds[step] = seconds.get(step, 0) + time.perf_counter() - start


class _VoxelCounter:
    """Refuses a file as soon as it has too many voxels, which may be long before its end."""

    def __init__(self, path: Path, budget: MemoryBudget, point_count: int) -> None:
        self._path, self._budget, self._point_count = path, budget, point_count
        self._gridder: ops.Gridder | None = None
        self._hashes, self.read_count = np.empty(0, np.int64), 0

    def add_points(self, xyz: np.ndarray) -> None:
        budget, self.read_count = self._budget, self.read_count + len(xyz)
        if budget.estimate_min_bytes(self._point_count) <= budget.host_bytes:
            return
        if not len(xyz := xyz if np.isfinite(xyz).all() else xyz[np.isfinite(xyz).all(axis=1)]):
            return
        if self._gridder is None:
            self._gridder = ops.Gridder(budget.card.preprocessing.grid_size, xyz[len(xyz) // 2])
        hashes = self._gridder.compute_voxel_hashes(xyz)
        self._hashes = np.union1d(self._hashes, hashes[hashes % _COUNTING_RATIO == 0])
        voxel_count = len(self._hashes) * _COUNTING_RATIO
        if budget.estimate_min_bytes(int(0.9 * voxel_count)) > budget.host_bytes:
            point_count = max(self._point_count, self.read_count)
            budget.check_fits(self._path, voxel_count * point_count // self.read_count)
