"""Evaluation of a split of a named data set, and writing of its predictions."""

import logging
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path, PurePosixPath

import numpy as np

from pc3d import datasets
from pc3d.core.classes import ClassSet
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_output_path, create_atomic_path, open_atomic_stream
from pc3d.core.memory import get_default_budget, parse_size
from pc3d.datasets import Dataset, Sample
from pc3d.datasets.base import clear_class_noise_flags
from pc3d.datasets.segmentation import custom_classes, label_metadata
from pc3d.datasets.segmentation.directory import apply_read_options
from pc3d.evaluation.class_matching import translate_class_codes
from pc3d.evaluation.prediction_files import FilePredictor, PredictionFormat, add_to_archive
from pc3d.evaluation.report import SegmentationReport
from pc3d.evaluation.sample_streaming import ModelPredictor, spill_large_sample
from pc3d.evaluation.scoring import MetricAccumulator, Predictor, accumulate_sample
from pc3d.inference import Segmenter
from pc3d.metrics import Confusion
from pc3d.models import ModelMetadata
from pc3d.models.registry import PRETRAINED_MODELS
from pc3d.pipeline.manifest import OutputManifest

log = logging.getLogger("pc3d")

CountCallback = Callable[[int, int], None]  # takes the completed and the total cloud count


def evaluate(
    name: str,
    data: AnyPath,
    *,
    model: AnyPath | Sequence[AnyPath] = (),
    predictions: AnyPath | None = None,
    split: str | None = None,
    votes: int = 1,
    ignore: Collection[int] = (),
    device: str = "auto",
    units: str | None = None,
    columns: str | None = None,
    memory: int | str | None = None,
    progress: CountCallback | None = None,
) -> SegmentationReport:
    """Score a model, or a directory of prediction files, on a split of the data set in `data`.

    Args:
        model: A bundled name or a path; for a split of several folds, one per fold in order.
        ignore: Class codes to ignore, in addition to those that the data set ignores.
        units, columns: As in `pc3d.read`, for the data set `folder`.
        memory: As in `Segmenter`. Files that are large relative to it are streamed.
    """
    budget = get_default_budget() if memory is None else parse_size(memory)
    dataset = apply_read_options(datasets.get_dataset(name), units, columns)
    if dataset.model_labelled:
        raise InputError(f"{name} has no ground truth, only model-made labels for training; use another data set")
    split = dataset.resolve_split(Path(data), split or dataset.default_splits[1])
    models = [model] if isinstance(model, str | PathLike) else list(model)
    if bool(models) == (predictions is not None):
        raise InputError("pass either a model or a directory of predictions")
    folds = [dataset.list_samples(Path(data), fold) for fold in dataset.folds.get(split, (split,))]
    samples = [sample for fold in folds for sample in fold]
    if not all(sample.labelled for sample in samples):
        raise InputError(f"split {split} of {name} has no public ground truth; write a submission instead")

    trained_on_count, file_metadata = 0, label_metadata.read_label_metadata(dataset, samples)
    if predictions is not None:
        classes = dataset.classes or custom_classes.collect_classes(file_metadata, ignore)
        predictors: list[Predictor] = [
            FilePredictor(Path(predictions), PredictionFormat(dataset, classes), fold) for fold in folds
        ]
    elif len(models) != len(folds):
        raise InputError(f"split {split} takes {len(folds)} model(s), one per fold; {len(models)} given")
    else:
        segmenters = [Segmenter.load(name_or_path, device, memory) for name_or_path in models]
        adapters = [_build_predictor(segmenter, dataset, file_metadata, votes) for segmenter in segmenters]
        classes, predictors = adapters[0][0], [predictor for _, predictor in adapters]
        if not dataset.classes:
            ignore = {*ignore, *segmenters[0].card.ignored}
        for fold, segmenter in zip(folds, segmenters, strict=True):
            trained_on_count += _count_training_samples(segmenter.card, name, fold)

    accumulator = MetricAccumulator(
        Confusion.empty(classes.names),
        trained_on_count=trained_on_count,
        ignored_codes=sorted(ignore),
        result_count=sum(metadata.schema.is_result for metadata in file_metadata),
    )
    for fold, predictor in zip(folds, predictors, strict=True):
        for sample in fold:
            accumulate_sample(accumulator, dataset, sample, classes, predictor, ignore, budget)
            if progress:
                progress(accumulator.cloud_count, len(samples))
    if not accumulator.overall.points.any():
        raise InputError(f"{data}: no labelled point is left to score; add labels, or ignore fewer codes")
    source = ", ".join(map(str, models)) or str(predictions)
    return SegmentationReport.from_accumulator(accumulator, name, dataset, split, source, votes if models else None)


def write_predictions(
    name: str,
    data: AnyPath,
    model: AnyPath,
    output_path: AnyPath,
    *,
    split: str | None = None,
    votes: int = 1,
    device: str = "auto",
    units: str | None = None,
    columns: str | None = None,
    memory: int | str | None = None,
    overwrite: bool = False,
    progress: CountCallback | None = None,
) -> int:
    """Write a split's predictions to the directory `output_path`, or to an archive if it ends in .zip.

    Returns the number of clouds. Without `overwrite`, files in `output_path` that were edited or that pc3d
    did not write are kept: the others are written, and then `InputError` is raised.
    """
    dataset, output_path = apply_read_options(datasets.get_dataset(name), units, columns), Path(output_path)
    samples = dataset.list_samples(Path(data), split := split or dataset.default_splits[1], to_predict=True)
    segmenter = Segmenter.load(model, device, memory)
    budget = segmenter.memory or get_default_budget()
    classes, predictor = _build_predictor(
        segmenter, dataset, label_metadata.read_label_metadata(dataset, samples), votes
    )
    file_format = PredictionFormat(dataset, classes)
    manifest = OutputManifest(overwrite)
    with ExitStack() as stack:
        archive = None
        if output_path.suffix.lower() == ".zip":
            if len(samples) < (split_size := dataset.split_sizes.get(split, 0)):
                log.warning(
                    "%s has %d of the %d clouds of split %s, and a submission needs them all.",
                    *(data, len(samples), split_size, split),
                )
            temporary_path = stack.enter_context(create_atomic_path(output_path))
            archive = stack.enter_context(zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED))

        def write_file(relative_path: PurePosixPath, content: bytes | Iterator[bytes], inputs: Iterable[Path]) -> None:
            if archive is not None:
                add_to_archive(archive, relative_path, content)
            else:
                path = check_output_path(output_path / relative_path, inputs)
                manifest.write_unless_protected(path, partial(_write_bytes, content=content))

        for completed_count, sample in enumerate(samples, 1):
            content = _encode_predictions(sample, predictor, file_format, budget)
            write_file(file_format.get_relative_path(sample), content, sample.files)
            if progress:
                progress(completed_count, len(samples))
        for relative_path, content in file_format.build_metadata_files(samples).items():
            write_file(relative_path, content, ())
    manifest.raise_if_protected(output_path)
    return len(samples)


def _count_training_samples(card: ModelMetadata, dataset_name: str, samples: list[Sample]) -> int:
    """Count the samples that the model was trained on. A published model has no fingerprints, so use their names."""
    for entry in PRETRAINED_MODELS.values():
        if card.trained_on == entry.trained_on:
            return sum(entry.is_trained_on(dataset_name, sample.name) for sample in samples)
    training_fingerprints = set(card.seen)
    return sum(sample.compute_fingerprint() in training_fingerprints for sample in samples)


def _encode_predictions(
    sample: Sample, predictor: ModelPredictor, file_format: PredictionFormat, budget: int
) -> bytes | Iterator[bytes]:
    """Return the content of the sample's prediction file; in blocks if the sample is large relative to `budget`."""
    unflag = partial(clear_class_noise_flags, classes=file_format.classes, scheme=file_format.dataset.scheme)
    if chunks := spill_large_sample(sample, budget, unflag):
        return map(file_format.encode_labels, predictor.predict_chunks(chunks))
    return file_format.encode_labels(predictor(sample, unflag(sample.read_cloud())))


def _write_bytes(path: Path, content: bytes | Iterable[bytes]) -> None:
    with open_atomic_stream(path) as stream:
        stream.writelines([content] if isinstance(content, bytes) else content)


def _build_predictor(
    segmenter: Segmenter, dataset: Dataset, file_metadata: list[label_metadata.LabelMetadata], votes: int
) -> tuple[ClassSet, ModelPredictor]:
    """Return the classes to score, and a predictor of their indices."""
    model_classes = segmenter.card.class_set
    if (classes := dataset.classes) is None:
        classes, codes = custom_classes.match_model_classes(file_metadata, model_classes)
    else:  # a class that the benchmark lacks maps to unlabelled
        codes = translate_class_codes(model_classes, classes, dataset.scheme)
    if set(codes) <= {-1}:
        raise InputError(
            f"the model's classes ({', '.join(model_classes.names[:3])}...) have no codes in this data set; "
            "score it on the data set that it was trained for, or fine-tune it on this one"
        )
    label_map = np.append(classes.from_codes(np.array(codes), dataset.scheme), -1)
    return classes, ModelPredictor(segmenter, votes, label_map)
