"""The classes in which a file's current labels are displayed, and their comparison with ground truth."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pc3d import io
from pc3d.core import classes
from pc3d.core.classes import UNLABELLED, ClassSet, PointClass
from pc3d.core.cloud import NoiseCode, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.label_schema import CurrentLabels, LabelSchema
from pc3d.datasets.segmentation import custom_classes
from pc3d.io.formats.common import sidecars
from pc3d.io.formats.text.table import read_all_codes
from pc3d.io.streaming.sampling import FileSample, read_sample

_BENCHMARK_CLASSES = {"semantickitti": classes.SEMANTICKITTI, "semantic3d": classes.SEMANTIC3D}
_NOISE_CLASSES = {
    NoiseCode.LOW: PointClass("low noise", (255, 0, 255)),
    NoiseCode.HIGH: PointClass("high noise", (160, 0, 90)),
    NoiseCode.WITHHELD: PointClass("withheld", (255, 255, 255)),
}


class DisplayClasses(NamedTuple):
    """The classes of a file: the result's classes, then a class for each other code, then noise.

    Attributes:
        code_indices: The class index of each code whose points have no class index in the file.
        noise_indices: The class index of each `NoiseCode` in the file.
    """

    class_set: ClassSet
    code_indices: dict[int, int]
    noise_indices: dict[int, int]

    def get_class_indices(self, labels: CurrentLabels) -> np.ndarray:
        """Return (N,) int32 indices into `class_set`, with -1 for unlabelled rows."""
        indices = np.full(len(labels.noise), UNLABELLED, np.int32)
        if labels.codes is not None and self.code_indices:
            codes, code_indices = np.array(sorted(self.code_indices.items())).T
            positions = codes.searchsorted(labels.codes).clip(max=len(codes) - 1)
            indices[:] = np.where(codes[positions] == labels.codes, code_indices[positions], -1)
        if labels.indices is not None:
            indices[:] = np.where(labels.indices >= 0, labels.indices, indices)
        for noise_code, index in self.noise_indices.items():
            indices[labels.noise == noise_code] = index
        return indices

    def count_rows(self, sample: FileSample) -> dict[str, int]:
        """Return the row count of each class name, over the whole file."""
        indices = self.get_class_indices(sample.distinct_labels)
        counts = np.bincount(indices + 1, sample.label_counts, len(self.class_set) + 1)[1:]
        return dict(zip(self.class_set.names, map(int, counts), strict=True))


def build_display_classes(sample: FileSample) -> DisplayClasses:
    """Return the classes that cover every label, code and noise flag in the sampled file."""
    schema, (indices, codes, noise) = sample.reader.label_schema, sample.distinct_labels
    has_index = np.zeros(len(noise), bool) if indices is None else indices >= 0
    members = _build_result_classes(schema) if has_index.any() else []
    other_codes = np.unique([] if codes is None else codes[~has_index & (noise == 0)]).astype(int)
    other_codes = other_codes[other_codes != UNLABELLED]
    code_indices = {}
    if benchmark := _BENCHMARK_CLASSES.get(schema.scheme):
        members = list(benchmark.members)
        labels = benchmark.from_codes(other_codes, schema.scheme)
        code_indices = dict(zip(other_codes.tolist(), labels.tolist(), strict=True))
    else:
        is_asprs = schema.scheme == "asprs"
        names = {member.name for member in members}
        for code, name in custom_classes.get_default_names(other_codes.tolist(), is_asprs).items():
            name = f"{name} (code {code})" if name in names else name
            code_indices[code] = len(members)
            members.append(custom_classes.build_point_class(name, len(members), (code,), is_asprs))
    noise_indices = {}
    for noise_code, noise_class in _NOISE_CLASSES.items():
        if noise_code in noise:
            index_by_name = {member.name: index for index, member in enumerate(members)}
            noise_indices[int(noise_code)] = index_by_name.get(noise_class.name, len(members))
            members += [noise_class] * (noise_class.name not in index_by_name)
    return DisplayClasses(ClassSet(tuple(members)), code_indices, noise_indices)


def compare_with_ground_truth(
    sample: FileSample, result: Segmentation, ground_truth_path: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Return two (N,) masks of the sample's rows: the label is correct, and the row has ground truth."""
    if sample.reader.label_schema.scheme == "index":
        raise InputError(
            f"{sample.reader.path}: this format stores no class names, so its labels cannot be "
            "compared; write the result as .laz, .ply or .pcd"
        )
    codes, schema = _read_ground_truth_codes(ground_truth_path, sample)
    members = result.class_set.members
    # Several classes may have the same code.
    class_codes = [member.codes.get(schema.scheme) or member.codes.get("own", ()) for member in members]
    if names := schema.class_names:
        class_codes = [(names.index(member.name),) if member.name in names else () for member in members]
    is_correct = np.zeros(len(codes), bool)
    for label, member_codes in enumerate(class_codes):
        is_correct |= (result.labels == label) & np.isin(codes, member_codes)
    if not (has_ground_truth := np.isin(codes, [code for member_codes in class_codes for code in member_codes])).any():
        raise InputError(f"{ground_truth_path}: no code matches a class of the result; check both files")
    return is_correct, has_ground_truth


def _read_ground_truth_codes(path: Path, sample: FileSample) -> tuple[np.ndarray, LabelSchema]:
    """Return the (N,) ground truth codes of the sample's rows; they are class indices if the schema has names."""
    if (suffix := path.suffix.lower()) in sidecars.EXTENSIONS:
        schema = LabelSchema(sidecars.get_code_scheme(path))
        all_codes = io.kitti.read_labels(path) if suffix == ".label" else read_all_codes(path)
        row_count, codes = len(all_codes), all_codes[sample.point_indices[sample.point_indices < len(all_codes)]]
    else:
        ground_truth = read_sample(path, sample.point_indices)
        schema, row_count, labels = ground_truth.reader.label_schema, ground_truth.point_count, ground_truth.labels
        if schema.ambiguity:
            raise InputError(schema.ambiguity)
        if schema.scheme == "asprs":
            schema = LabelSchema("asprs")
        values = labels.indices if schema.class_names else labels.codes
        if ground_truth.cloud.labels is None or values is None:
            raise InputError(f"{path}: no labels; pass a file with ground truth labels")
        codes = np.where(labels.noise, UNLABELLED, values)
    if row_count != sample.point_count:
        raise InputError(
            f"{path}: {row_count:,} labels for the {sample.point_count:,} points of "
            f"{sample.reader.path}; pass the ground truth of that cloud"
        )
    return codes, schema


def _build_result_classes(schema: LabelSchema) -> list[PointClass]:
    names = schema.class_names
    for class_set in classes.STANDARD_CLASS_SETS:
        if class_set.names == names:
            return list(class_set.members)
    if len(schema.class_codes) != len(names):
        return [_infer_class(name, index) for index, name in enumerate(names)]
    return [
        custom_classes.build_point_class(name, index, (code,), bool(_infer_class(name, index).codes.get("asprs")))
        for index, (name, code) in enumerate(zip(names, schema.class_codes, strict=True))
    ]


def _infer_class(name: str, index: int) -> PointClass:
    """Return the class for a stored name. The default names that pc3d generates determine their codes."""
    if match := re.fullmatch(r"class (\d+)", name):
        return custom_classes.build_point_class(name, index, (int(match[1]),), is_asprs=False)
    default_names = custom_classes.get_default_names(range(256), is_asprs=True)
    codes = tuple(code for code, default_name in default_names.items() if default_name == name)
    return custom_classes.build_point_class(name, index, codes[-1:], is_asprs=True)
