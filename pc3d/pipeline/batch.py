"""Labelling of files, pipelined: while one file is labelled, the next is read and the previous is written."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from pc3d import __version__
from pc3d.core.errors import Pc3dError
from pc3d.core.files import AnyPath
from pc3d.core.label_schema import check_keep_classes
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.inference import Segmenter
from pc3d.inference.memory_budget import MemoryBudget
from pc3d.io import check_writable
from pc3d.io.formats.common import sidecars
from pc3d.io.formats.common.normalization import get_metres_per_unit
from pc3d.io.formats.text.column_option import parse_columns
from pc3d.io.output_paths import OutputPlan, map_output_paths
from pc3d.pipeline.file_job import FileJob, FileOutcome, SegmentOptions
from pc3d.pipeline.manifest import OutputManifest, exclude_recorded_outputs
from pc3d.pipeline.tile_index import TileIndex


def segment_file(
    segmenter: Segmenter,
    source: AnyPath,
    output: AnyPath,
    *,
    votes: int = 1,
    force: bool = False,
    units: str | None = None,
    columns: str | None = None,
    reclassify: bool = False,
    keep_classes: Iterable[int] = (),
    progress: ProgressCallback = ignore_progress,
) -> FileOutcome:
    """Read, label and write one file, keeping only the voxelized cloud in memory.

    It raises the errors of `pc3d.read`, `Segmenter` and `pc3d.write`. An existing `output` is replaced,
    and no manifest is written.
    """
    source, output = Path(source), Path(output)
    check_writable(output, [source])
    options = SegmentOptions(votes, force, units, reclassify, tuple(keep_classes), columns)
    batch = FileBatch(segmenter, OutputPlan({source: output}, {}), options)
    job, budget = batch.create_job(source, progress), segmenter.create_budget(votes)
    job.read_input(budget, batch.tile_index)
    job.predict_labels(budget, batch.tile_index, progress)
    job.write_output()
    return job.outcome


def segment_files(
    segmenter: Segmenter,
    inputs: AnyPath | Iterable[AnyPath],
    output_directory: AnyPath,
    *,
    extension: str | None = None,
    overwrite: bool = False,
    votes: int = 1,
    force: bool = False,
    units: str | None = None,
    columns: str | None = None,
    reclassify: bool = False,
    keep_classes: Iterable[int] = (),
    progress: ProgressCallback = ignore_progress,
) -> list[FileOutcome]:
    """Label files, directories and glob patterns into `output_directory`. Failures are in `outcome.error`.

    Args:
        extension: The output format; by default the input's, if that format can store labels.
        overwrite: Whether to replace every output, even if it is up to date, edited or not written by pc3d.
    """
    plan = plan_directory_outputs(inputs, output_directory, extension, columns)
    options = SegmentOptions(votes, force, units, reclassify, tuple(keep_classes), columns)
    return list(FileBatch(segmenter, plan, options, OutputManifest(overwrite)).run_jobs(progress))


def plan_directory_outputs(
    inputs: AnyPath | Iterable[AnyPath], output_directory: AnyPath, extension: str | None, columns: str | None
) -> OutputPlan:
    """Return the output of each file that `inputs` name, except earlier outputs of pc3d."""
    input_paths = [inputs] if isinstance(inputs, str | PathLike) else list(inputs)
    plan = map_output_paths(input_paths, Path(output_directory), extension, columns)
    return exclude_recorded_outputs(plan, input_paths)


class FileBatch:
    """Inputs and their outputs, which have been checked not to replace any input.

    Args:
        manifest: The manifest of a directory run. If it is None, every output is replaced.
        other_segmenters: Further models that the jobs of a subclass run.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        plan: OutputPlan,
        options: SegmentOptions,
        manifest: OutputManifest | None = None,
        other_segmenters: Sequence[Segmenter] = (),
    ) -> None:
        self.segmenter, self.options, self._manifest = segmenter, options, manifest
        self.outputs, self._discovery_errors = plan
        if options.units is not None:
            get_metres_per_unit(options.units)
        if options.columns is not None:
            parse_columns(options.columns)
        check_keep_classes(options.keep_classes, options.reclassify)
        segmenter.create_budget(options.votes)
        for output in {path.suffix.lower(): path for path in self.outputs.values()}.values():
            if output.suffix.lower() in sidecars.EXTENSIONS:
                sidecars.select_code_scheme(output, segmenter.card.class_set)
        segmenters = [segmenter, *other_segmenters]
        self.tile_index = TileIndex(self.outputs, segmenters, options.units)
        self._config_hash = _compute_config_hash(segmenters, options) if manifest else ""
        self._job_digests: dict[Path, str] = {}

    def create_job(self, source: Path, progress: ProgressCallback) -> FileJob:
        return FileJob(FileOutcome(source, self.outputs[source]), self.segmenter, self.options, progress)

    def run_jobs(
        self, progress: ProgressCallback = ignore_progress, rank: int = 0, process_count: int = 1
    ) -> Iterator[FileOutcome]:
        """Yield each outcome of this process's shard as soon as it is known."""
        if rank == 0:
            for path, error in self._discovery_errors.items():
                yield FileOutcome(path, path, error=error)
        # Consecutive names are mostly neighbours, so few halos are read twice.
        paths, pending = sorted(self.outputs), []
        start, stop = (index * len(paths) // process_count for index in (rank, rank + 1))
        shard = set(paths[start:stop])
        for source in filter(shard.__contains__, self.outputs):
            outcome = FileOutcome(source, self.outputs[source])
            _run_step(outcome, partial(self._check_output, outcome))
            if outcome.skipped or outcome.error:
                yield outcome
            else:
                pending.append(source)
        self.tile_index.set_pending_tiles(pending)
        if pending:
            yield from self._run_pipeline(pending, progress)

    def _list_inputs(self, source: Path) -> list[Path]:
        """Return the files whose content determines the output of `source`."""
        sidecar_path = sidecars.find_label_sidecar(source)
        return [source, *self.tile_index.get_neighbours(source), *([sidecar_path] if sidecar_path else [])]

    def _check_output(self, outcome: FileOutcome) -> None:
        if manifest := self._manifest:
            input_paths = self._list_inputs(outcome.source)
            outcome.skipped = manifest.is_up_to_date(outcome.output, self._config_hash, input_paths)
            if not outcome.skipped:
                manifest.check_replaceable(outcome.output)

    def _read_input(self, job: FileJob, budget: MemoryBudget) -> None:
        if manifest := self._manifest:
            input_paths = self._list_inputs(source := job.outcome.source)
            self._job_digests[source] = manifest.compute_job_digest(self._config_hash, input_paths)
        job.read_input(budget, self.tile_index)

    def _write_output(self, job: FileJob) -> FileOutcome:
        def write_and_record() -> None:
            source = job.outcome.source
            with ExitStack() as stack:
                if manifest := self._manifest:
                    digest, input_paths = self._job_digests.pop(source), self._list_inputs(source)
                    stack.enter_context(manifest.record_write(digest, input_paths))
                job.write_output()

        _run_step(job.outcome, write_and_record)
        return job.outcome

    def _run_pipeline(self, sources: list[Path], progress: ProgressCallback) -> Iterator[FileOutcome]:
        stop_event, budget = threading.Event(), self.segmenter.create_budget(self.options.votes)

        def report_io_progress(title: str, done: float, total: float) -> None:
            if stop_event.is_set():
                raise CancelledError
            if len(sources) == 1:
                progress(title, done, total)

        def report_file_progress(index: int, title: str, done: float, total: float) -> None:
            """With several files, report the file index, with the current file name as the title."""
            if len(sources) == 1:
                progress(title, done, total)
            else:
                progress(sources[index].name, index, len(sources))

        def read_job(index: int) -> FileJob:
            job = self.create_job(sources[index], report_io_progress)
            _run_step(job.outcome, partial(self._read_input, job, budget))
            return job

        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            try:
                read_future = reader.submit(read_job, 0)
                write_future: Future[FileOutcome] | None = None
                for index in range(len(sources)):
                    job = read_future.result()
                    if index + 1 < len(sources):
                        read_future = reader.submit(read_job, index + 1)
                    file_progress = partial(report_file_progress, index)
                    _run_step(job.outcome, partial(job.predict_labels, budget, self.tile_index, file_progress))
                    if write_future:
                        yield write_future.result()
                    write_future = writer.submit(self._write_output, job)
                if write_future:
                    yield write_future.result()
            finally:
                stop_event.set()


def _compute_config_hash(segmenters: Sequence[Segmenter], options: SegmentOptions) -> str:
    """Return a digest of everything but the inputs that determines an output."""
    keep_classes = tuple(sorted({int(code) for code in options.keep_classes}))
    options = replace(options, force=False, keep_classes=keep_classes)
    digest = hashlib.sha256(ascii((__version__, options)).encode())
    for segmenter in segmenters:
        digest.update(segmenter.card.model_dump_json().encode())
        for tensor in segmenter.network.state_dict().values():
            digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()


def _run_step(outcome: FileOutcome, step: Callable[[], None]) -> None:
    """Run `step` unless an earlier one failed. A failure is stored, so other files continue."""
    try:
        if outcome.error is None:
            step()
    except (Pc3dError, OSError, MemoryError) as error:
        # Its traceback would keep the whole cloud alive.
        outcome.error = error.with_traceback(None)
        error.__cause__ = error.__context__ = None
