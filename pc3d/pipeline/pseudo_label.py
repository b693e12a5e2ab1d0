"""Model-labelled training clouds: the first model's labels, where all models agree and are confident."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from os import PathLike
from pathlib import Path

import numpy as np

from pc3d.core.classes import UNLABELLED
from pc3d.core.cloud import Segmentation
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_output_path
from pc3d.core.label_schema import Teacher
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.inference import Segmenter
from pc3d.inference.memory_budget import MemoryBudget
from pc3d.pipeline.batch import FileBatch, plan_directory_outputs
from pc3d.pipeline.file_job import FileJob, FileOutcome, RejectionCause, SegmentOptions
from pc3d.pipeline.manifest import OutputManifest
from pc3d.pipeline.pseudo_label_classes import match_classes
from pc3d.pipeline.tile_index import TileIndex

log = logging.getLogger("pc3d")

_MIN_MATCHED_CLASSES = 2  # training needs as many


def pseudo_label_files(
    models: AnyPath | Sequence[AnyPath],
    inputs: AnyPath | Iterable[AnyPath],
    output_directory: AnyPath,
    *,
    min_confidence: float = 0.8,
    overwrite: bool = False,
    votes: int = 1,
    force: bool = False,
    units: str | None = None,
    columns: str | None = None,
    device: str = "auto",
    memory: int | str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[FileOutcome]:
    """Write a model-labelled PLY file for each input. Failures are in `outcome.error`.

    Args:
        models: Names or paths. The first supplies the classes; the others must predict a matching class.
        min_confidence: The probability that every model must reach for a point to keep its label.

    The other arguments are those of `segment_files` and `Segmenter`.
    """
    batch = PseudoLabelBatch(
        [models] if isinstance(models, str | PathLike) else models, inputs, output_directory,
        PseudoLabelOptions(votes, force, units, columns=columns, min_confidence=min_confidence),
        overwrite, device, memory,
    )  # fmt: skip
    return list(batch.run_jobs(progress))


@dataclass(frozen=True)
class PseudoLabelOptions(SegmentOptions):
    min_confidence: float = 0.8


class TeacherEnsemble:
    """The models that label a cloud, and the rule that combines their results."""

    def __init__(self, models: Sequence[AnyPath], min_confidence: float, device: str, memory: int | str | None) -> None:
        if not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence is {min_confidence}; expected a probability from 0 to 1")
        if not models:
            raise InputError("models is empty; pass at least one model name or path")
        self._min_confidence = min_confidence
        self.segmenters = [Segmenter.load(model, device, memory) for model in models]
        self.teachers = tuple(
            Teacher(_format_model_name(model), segmenter.card.licence)
            for model, segmenter in zip(models, self.segmenters, strict=True)
        )
        classes, *other_class_sets = (segmenter.card.class_set for segmenter in self.segmenters)
        self._agreement_masks, is_matched = [], np.ones(len(classes), bool)
        for model, other_classes in zip(models[1:], other_class_sets, strict=True):
            mask = match_classes(classes, other_classes)
            is_matched &= mask.any(axis=1)
            if is_matched.sum() < min(_MIN_MATCHED_CLASSES, len(classes)):
                raise InputError(
                    f"{model}: its classes ({', '.join(other_classes.names[:3])}...) leave {is_matched.sum()} of the "
                    f"classes of {models[0]} ({', '.join(classes.names[:3])}...) matched by name or code, and "
                    f"{_MIN_MATCHED_CLASSES} are required; use models that were trained on similar classes"
                )
            if unmatched_names := list(compress(classes.names, ~mask.any(axis=1))):
                log.warning(
                    "%s has no class that matches %s, so those stay unlabelled.", model, ", ".join(unmatched_names)
                )
            asprs_mask = mask & ~match_classes(classes, other_classes, use_asprs=False)
            if matches := [
                f"{name} = {' or '.join(compress(other_classes.names, row))}"
                for name, row in zip(classes.names, asprs_mask, strict=True)
                if row.any()
            ]:
                log.warning("These classes match those of %s only by ASPRS code: %s.", model, "; ".join(matches))
            self._agreement_masks.append(np.pad(mask, (0, 1)))  # the label -1 agrees with nothing

    def combine_results(self, results: Sequence[Segmentation]) -> tuple[Segmentation, dict[RejectionCause, np.ndarray]]:
        """Return the first result without its rejected labels, and the (N,) mask of those for each cause."""
        first, *others = results
        is_agreed = is_labelled = first.labels != UNLABELLED
        for mask, other in zip(self._agreement_masks, others, strict=True):
            is_agreed = is_agreed & mask[first.labels, other.labels]
        confidence = np.minimum.reduce([result.confidence for result in results])
        is_kept = is_agreed & (confidence >= self._min_confidence)
        combined = replace(first, labels=np.where(is_kept, first.labels, UNLABELLED), confidence=confidence * is_kept)
        return combined, {"disagreement": is_labelled & ~is_agreed, "low confidence": is_agreed & ~is_kept}


class PseudoLabelBatch(FileBatch):
    """A `FileBatch` whose outputs are PLY files, since their headers record class names and teachers."""

    def __init__(
        self,
        models: Sequence[AnyPath],
        inputs: AnyPath | Iterable[AnyPath],
        output_directory: AnyPath,
        options: PseudoLabelOptions,
        overwrite: bool,
        device: str,
        memory: int | str | None,
    ) -> None:
        plan = plan_directory_outputs(inputs, output_directory, ".ply", options.columns)
        for output in plan.outputs.values():
            check_output_path(output, models)
        self._ensemble = TeacherEnsemble(models, options.min_confidence, device, memory)
        segmenter, *other_segmenters = self._ensemble.segmenters
        super().__init__(segmenter, plan, options, OutputManifest(overwrite), other_segmenters)

    def create_job(self, source: Path, progress: ProgressCallback) -> FileJob:
        return _PseudoLabelJob(FileOutcome(source, self.outputs[source]), self._ensemble, self.options, progress)


class _PseudoLabelJob(FileJob):
    """Reads a file once. The models run in turn, and only their per-voxel predictions stay in memory."""

    def __init__(
        self, outcome: FileOutcome, ensemble: TeacherEnsemble, options: SegmentOptions, progress: ProgressCallback
    ) -> None:
        super().__init__(outcome, ensemble.segmenters[0], options, progress, ensemble.teachers)
        self._ensemble = ensemble

    def predict_labels(self, budget: MemoryBudget, tile_index: TileIndex, progress: ProgressCallback) -> None:
        iterators = [
            self._run_segmenter(segmenter, replace(budget, card=segmenter.card), tile_index, progress)
            for segmenter in self._ensemble.segmenters
        ]
        self._results = _combine_chunks(self._ensemble, iterators, self.outcome)


def _combine_chunks(
    ensemble: TeacherEnsemble, iterators: list[Iterator[Segmentation]], outcome: FileOutcome
) -> Iterator[Segmentation]:
    """Yield the combined result of each chunk, and count its rejected points in `outcome`."""
    for results in zip(*iterators, strict=True):
        combined, masks = ensemble.combine_results(results)
        for cause, mask in masks.items():
            totals = outcome.rejected_counts.setdefault(cause, {})
            for name, count in results[0][mask].counts().items():
                totals[name] = totals.get(name, 0) + count
            outcome.unusable -= int(mask.sum())  # `FileJob` counts every label -1 that is not noise
        yield combined


def _format_model_name(model: AnyPath) -> str:
    """Return a model's name, or the last two components of its path, which identify a run's model."""
    path = Path(model)
    return Path(*path.parts[-2:]).as_posix() if path.is_absolute() else str(model)
