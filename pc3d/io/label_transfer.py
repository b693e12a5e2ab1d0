"""Preserving the meaning of a cloud's labels when it is written as a subset or in another format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pc3d.core.classes import STANDARD_CLASS_SETS, UNLABELLED, ClassSet, PointClass
from pc3d.core.cloud import CloudSource, PointCloud, Segmentation
from pc3d.core.label_schema import LabelSchema
from pc3d.io.formats.common.label_decoder import lookup_codes

_FORMATS_WITH_CLASS_NAMES = ".las", ".laz", ".ply", ".pcd"


@dataclass(frozen=True, eq=False)
class LabelledSource(CloudSource):
    """The source of a cloud whose file declares what its labels mean.

    Attributes:
        has_asprs_labels: whether `PointCloud.labels` are ASPRS codes.
        has_decoded_labels: whether they are the current codes, from `read_truth`.
        result_content: the content of a result file, if they are its class indices. Decoding its corrections
            needs all rows, and is deferred until the cloud is written.
        selections: the successive row selections that lead from the file to the cloud.
    """

    has_asprs_labels: bool = False
    has_decoded_labels: bool = False
    result_content: Any = None
    selections: tuple[np.ndarray | slice, ...] = ()

    def select_rows(self, rows: np.ndarray | slice) -> LabelledSource:
        if self.result_content is None:
            return replace(self, content=None)
        selection = rows if isinstance(rows, slice) else np.array(rows)
        return replace(self, content=None, selections=(*self.selections, selection))

    def select_values(self, values: np.ndarray) -> np.ndarray:
        """Return the cloud's rows of `values`, which has one element for each row of the file."""
        for selection in self.selections:
            values = values[selection]
        return values


def restore_result(path: Path, cloud: PointCloud) -> tuple[PointCloud, Segmentation | None]:
    """Return what to write to a new file `path`, so that class indices keep their names, codes and corrections."""
    source = cloud.source
    if not isinstance(source, LabelledSource) or source.result_content is None or cloud.labels is None:
        return cloud, None
    content = source.result_content
    schema, (stored, current) = content.reader.label_schema, content.decode_labels()
    stored_indices = source.select_values(stored.label)
    is_valid = (cloud.labels >= UNLABELLED) & (cloud.labels < len(schema.class_names))
    if len(stored_indices) != len(cloud) or not is_valid.all():
        return cloud, None  # the caller replaced the labels
    is_edited = cloud.labels != stored_indices
    codes = source.select_values(stored.label if current.codes is None else current.codes)
    noise = np.where(is_edited, np.uint8(0), source.select_values(current.noise))
    if current.indices is None:  # a kept classification was corrected
        indices = np.full(len(cloud), UNLABELLED, np.int32)
    else:
        indices = source.select_values(current.indices)
    indices = np.where(is_edited, cloud.labels, indices)
    # A correction may use a code that no class has, or that several share. It becomes a new class.
    has_new_class = (indices == UNLABELLED) & (codes != UNLABELLED) & (noise == 0) & ~is_edited
    has_new_class &= schema.is_result or current.indices is None
    new_codes, offsets = np.unique(codes[has_new_class], return_inverse=True)
    indices[has_new_class] = len(schema.class_names) + offsets
    class_codes = (*schema.class_codes, *new_codes.tolist())
    cloud = replace(cloud, labels=None, noise=noise if noise.any() else None, source=CloudSource(source.path))
    has_distinct_codes = 0 < len(set(schema.class_codes)) == len(schema.class_codes)
    if path.suffix.lower() not in _FORMATS_WITH_CLASS_NAMES and has_distinct_codes:
        return replace(cloud, labels=lookup_codes(class_codes, indices)), None
    confidence = source.select_values(content.read_confidence())
    return cloud, Segmentation(indices, confidence, _build_class_set(schema, new_codes.tolist()), cloud.noise)


def _build_class_set(schema: LabelSchema, new_codes: list[int]) -> ClassSet:
    """Return the classes that `schema` names, followed by one for each of `new_codes`."""
    standard_set = next((entry for entry in STANDARD_CLASS_SETS if entry.names == schema.class_names), None)
    members = list(standard_set.members) if standard_set else []
    names = [*schema.class_names, *(f"class {code}" for code in new_codes)]
    codes = [*schema.class_codes, *new_codes]
    schemes: list[str] = ["own", schema.scheme] if len(codes) == len(names) else []
    colours = np.random.default_rng(0).integers(40, 256, (len(names), 3)).tolist()  # files do not store them
    for index in range(len(members), len(names)):
        class_codes = dict.fromkeys(schemes, tuple(codes[index : index + 1]))
        members.append(PointClass(names[index], tuple(colours[index]), class_codes))
    return ClassSet(tuple(members))
