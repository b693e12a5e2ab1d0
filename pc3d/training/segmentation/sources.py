"""The entries of a recipe's `data.sources`, each with its data set and samples."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from pc3d import datasets
from pc3d.core.errors import InputError
from pc3d.core.label_schema import Teacher
from pc3d.datasets import Dataset, Sample
from pc3d.datasets.segmentation.directory import apply_read_options
from pc3d.datasets.segmentation.label_metadata import LabelMetadata, read_label_metadata
from pc3d.training.recipes.segmentation import SegmentationData
from pc3d.training.recipes.sources import SourceSettings


@dataclass(frozen=True, eq=False)
class Source:
    """One source of training clouds. `has_settings` is False if the recipe gives only its weight."""

    name: str
    settings: SourceSettings
    has_settings: bool
    dataset: Dataset
    directory: Path
    split: str
    samples: list[Sample]

    @property
    def dataset_name(self) -> str:
        return self.settings.dataset or self.name

    @property
    def recipe_key(self) -> str:
        return f"data.sources.{self.name}"

    @cached_property
    def ground_truth_samples(self) -> list[Sample]:
        """The samples that are not model-labelled, by the recipe, the data set or their header."""
        if self.settings.model_labelled or self.dataset.model_labelled:
            return []
        model_labelled_names = {file.sample.name for file in self.label_files if file.schema.teachers}
        return [sample for sample in self.samples if sample.name not in model_labelled_names]

    @property
    def is_model_labelled(self) -> bool:
        return not self.ground_truth_samples

    @property
    def teachers(self) -> list[Teacher]:
        """The models that labelled its files, according to their headers."""
        return list(dict.fromkeys(teacher for file in self.label_files for teacher in file.schema.teachers))

    @cached_property
    def label_files(self) -> list[LabelMetadata]:
        """The label schema of each sample, or an empty list unless the samples are a user's files."""
        return read_label_metadata(self.dataset, self.samples)

    @property
    def has_class_indices(self) -> bool:
        """Whether some labels index the classes of a pc3d result, and so are not comparable with other codes."""
        return any(file.has_unnamed_indices or (file.names and not file.is_las) for file in self.label_files)


def list_sources(data: SegmentationData, root: Path) -> list[Source]:
    """Return the sources with a positive weight. Their directories are relative to `root`."""
    for name in data.splits.keys() - data.sources.keys():
        datasets.get_dataset(name)
    settings_by_name = {name: data.get_source(name) for name in data.sources if data.get_source(name).weight}
    if not settings_by_name:
        raise InputError("every weight in data.sources is 0; give one data set a positive weight")
    has_user_files = any((settings.dataset or name) == "folder" for name, settings in settings_by_name.items())
    sources = [_load_source(name, data, root, has_user_files) for name in settings_by_name]
    _check_model_labelled_sources(sources)
    return sources


def match_held_out_names(samples: list[Sample], patterns: Iterable[str], key: str, directory: Path) -> set[str]:
    """Return the names of the `samples` that match `patterns`, which are the value of the recipe's `key`."""
    names = set[str]()
    for pattern in patterns:
        if not (
            matches := {sample.name for sample in samples if sample.name == pattern or fnmatch(sample.name, pattern)}
        ):
            raise InputError(
                f"{key} {pattern!r} matches nothing in {directory}; names are like "
                f"{samples[0].name!r}, and {key}=[] holds out none"
            )
        names |= matches
    return names


def _load_source(name: str, data: SegmentationData, root: Path, has_user_files: bool) -> Source:
    settings = data.get_source(name)
    dataset_name, has_settings = settings.dataset or name, isinstance(data.sources[name], SourceSettings)
    try:
        dataset = datasets.get_dataset(dataset_name)
    except InputError as error:
        if not has_settings:
            raise
        raise InputError(f"data.sources.{name}.dataset: {error}") from error
    directory = root / Path(settings.directory or "").expanduser()
    split = data.splits.get(name) or settings.split or data.split or dataset.default_splits[0]
    split = dataset.resolve_split(directory, split)
    # Benchmarks that are mixed with the user's files keep their own formats.
    units, columns = (data.units, data.columns) if dataset_name == "folder" or not has_user_files else (None, None)
    reader = apply_read_options(dataset, settings.units or units, settings.columns or columns)
    return Source(name, settings, has_settings, dataset, directory, split, reader.list_samples(directory, split))


def _check_model_labelled_sources(sources: list[Source]) -> None:
    """Raise if model-labelled clouds could be scored: through `hold_out`, or as part of another source."""
    for source in sources:
        if not source.is_model_labelled:
            continue
        if source.settings.hold_out:
            raise InputError(f"{source.recipe_key}.hold_out: model-labelled clouds are never scored; remove the key")
        label_paths = {sample.files[-1].resolve() for sample in source.samples if sample.files}
        for other_source in sources:
            if not (source.has_settings or other_source.has_settings):
                continue
            for sample in other_source.ground_truth_samples:
                if sample.files and sample.files[-1].resolve() in label_paths:
                    raise InputError(
                        f"{sample.label_source}: it is model-labelled in {source.recipe_key}, but ground truth in "
                        f"{other_source.recipe_key}; give the two sources separate directories"
                    )
