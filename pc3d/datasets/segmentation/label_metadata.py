"""The label schemas of a user's files, and checks that they are compatible.

A pc3d result holds class indices. PLY and PCD headers name the classes; text and NumPy files,
and files whose header an editor rewrote, do not.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pc3d.core.classes import STANDARD_CLASS_SETS, ClassSet
from pc3d.core.errors import InputError
from pc3d.core.label_schema import LabelSchema
from pc3d.datasets.base import Dataset, Sample
from pc3d.io.formats.registry import open_reader

_MAX_COINCIDENTAL_MATCHES = 2  # custom classes that may equal a standard set's in name and index


@dataclass(frozen=True)
class LabelMetadata:
    """A labelled file and its label schema."""

    sample: Sample
    schema: LabelSchema

    @classmethod
    def from_sample(cls, sample: Sample) -> LabelMetadata:
        return cls(sample, open_reader(sample.files[0], sample.units, sample.columns).label_schema)

    @property
    def names(self) -> dict[int, str]:
        return self.schema.code_names

    @property
    def has_unnamed_indices(self) -> bool:
        return self.schema.scheme == "index"

    @property
    def path(self) -> Path:
        return self.sample.files[0]

    @property
    def is_las(self) -> bool:
        """Whether its codes are ASPRS classes."""
        return self.schema.scheme == "asprs"

    @property
    def standard_class_set(self) -> ClassSet | None:
        """The standard class set that the labels index, if any."""
        return None if self.is_las else match_standard_class_set(self.names)

    def make_class_index_error(self, code_source: object) -> InputError:
        return InputError(
            f"{self.path}: it has label and confidence, as a pc3d result does, so its labels are "
            f"class indices and not the codes of {code_source}; write results as .laz or .ply and keep "
            "their headers, or remove the confidence column if the labels are such codes"
        )


def read_label_metadata(dataset: Dataset, samples: list[Sample]) -> list[LabelMetadata]:
    """Return the metadata of each sample, or an empty list for a benchmark. Raise if their codes conflict."""
    files = [] if dataset.classes else [LabelMetadata.from_sample(sample) for sample in samples]
    if indexed_file := next((file for file in files if file.standard_class_set), None):
        for file in files:
            if (file.is_las or file.names) and file.standard_class_set is not indexed_file.standard_class_set:
                raise InputError(
                    f"{file.path}: its codes mean other classes than the labels of {indexed_file.path}; "
                    "label all files with one model, and write them in one format"
                )
    if unnamed_file := next((file for file in files if file.has_unnamed_indices), None):
        for file in files:
            # Clouds to predict may have no labels.
            if (
                not (file.has_unnamed_indices or file.standard_class_set)
                and file.sample.read_cloud().labels is not None
            ):
                raise unnamed_file.make_class_index_error(file.path)
    return files


def find_standard_class_set(files: list[LabelMetadata]) -> ClassSet | None:
    """Return the standard class set that the labels of `files` index, if any."""
    return next((file.standard_class_set for file in files if file.standard_class_set), None)


def is_all_las(files: list[LabelMetadata]) -> bool:
    return all(file.is_las for file in files)


def match_standard_class_set(names: Mapping[int, str]) -> ClassSet | None:
    """Return the standard class set that matches most of `names`; fine-tuning may have added or renamed some."""
    for class_set in STANDARD_CLASS_SETS:
        if len(names.items() & enumerate(class_set.names)) > max(len(names) / 2, _MAX_COINCIDENTAL_MATCHES):
            return class_set
    return None
