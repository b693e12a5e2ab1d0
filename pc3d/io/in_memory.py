"""Reading a file into memory, and writing a cloud from it."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pc3d.core.cloud import CloudSource, PointCloud, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.core.label_schema import CurrentLabels, Teacher, check_keep_classes
from pc3d.core.memory import split_range
from pc3d.io.formats import registry
from pc3d.io.formats.common import sidecars
from pc3d.io.formats.common.base import ClassificationStatus, CloudReader, WriteChunk, WriteRequest
from pc3d.io.formats.common.columns import CLASSIFICATION, COLUMN_ALIASES, has_class_comments
from pc3d.io.formats.common.label_decoder import StoredLabels
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.label_transfer import LabelledSource, restore_result

_LAS_EXTENSIONS = ".las", ".laz"
_CHUNK_ROWS = 400_000
_THREAD_COUNT = 4  # conversion is bound by memory bandwidth, which a few threads saturate


@dataclass(frozen=True, eq=False)
class _FileContent:
    """The raw records of a whole file, so that an output in the same format loses no field."""

    reader: CloudReader
    chunks: list[Any]

    @property
    def row_slices(self) -> list[slice]:
        offsets = accumulate((len(self.reader.get_stored_axes(records)[0]) for records in self.chunks), initial=0)
        return [slice(*pair) for pair in pairwise(offsets)]

    def decode_cloud(self) -> PointCloud:
        reader, normalizer, row_slices = self.reader, self.reader.create_normalizer(), self.row_slices
        xyz = np.empty((row_slices[-1].stop, 3))

        def decode_chunk(records: Any, rows: slice) -> tuple[Columns, Any]:
            reader.get_xyz(records, xyz[rows])
            channels = reader.get_attributes(records)
            return channels, normalizer.measure_ranges(channels)

        def normalize_chunk(channels: Columns, rows: slice) -> None:
            normalizer.normalize_attributes(channels, {name: values[rows] for name, values in arrays.items()})

        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            map_chunks: Any = pool.map if len(row_slices) > 1 else map
            chunk_channels, chunk_ranges = zip(*map_chunks(decode_chunk, self.chunks, row_slices), strict=True)
            for ranges in chunk_ranges:
                normalizer.merge_ranges(ranges)
            arrays = normalizer.allocate_attributes(len(xyz))
            list(map_chunks(normalize_chunk, chunk_channels, row_slices))
        return PointCloud.from_arrays(arrays | {"xyz": xyz}, self._build_source())

    def decode_labels(self) -> tuple[StoredLabels, CurrentLabels]:
        """Return the label fields of all rows as stored, and with corrections applied."""
        decoder = self.reader.create_label_decoder()
        chunks = [
            decoder.extract_labels(records, self.reader.get_attributes(records), rows.stop - rows.start)
            for records, rows in zip(self.chunks, self.row_slices, strict=True)
        ]
        stored = StoredLabels(*map(np.concatenate, zip(*chunks, strict=True)))
        return stored, decoder.decode_labels(stored)

    def read_confidence(self) -> np.ndarray:
        """Return the (N,) confidence of a result, or ones if an editor removed that field."""
        chunks = [confidence for confidence in map(self.reader.get_confidence, self.chunks) if confidence is not None]
        return np.concatenate(chunks) if chunks else np.ones(self.row_slices[-1].stop, np.float32)

    def _build_source(self) -> CloudSource:
        path = self.reader.path.absolute()
        if path.suffix.lower() not in _LAS_EXTENSIONS and not has_class_comments(self.reader):
            return CloudSource(path, self)
        schema = self.reader.label_schema
        if schema.class_names and schema.label_field != CLASSIFICATION:
            return LabelledSource(path, self, result_content=self)
        return LabelledSource(path, self, has_asprs_labels=schema.label_field == CLASSIFICATION)


def read(path: AnyPath, units: str | None = None, columns: str | None = None) -> PointCloud:
    """Return a cloud with one row for each stored point, in the file's order, in metres.

    Args:
        units: overrides the unit of the stored coordinates: m, cm, mm, ft, us-ft or in.
        columns: names the columns of a text table or unnamed array: `_,x,y,z` or `x=East,y=North,z=Level`.
    """
    reader = registry.open_reader(path, units, columns)
    chunks = reader.read_all_chunks(_CHUNK_ROWS)
    reader.load_remaining_data()
    return _FileContent(reader, chunks).decode_cloud()


def read_truth(path: AnyPath, units: str | None = None, columns: str | None = None) -> PointCloud:
    """Like `read`, but `.labels` are the current class codes, with -1 for an unlabelled point.

    In a pc3d result they include the corrections to either `label` or `classification`.
    """
    cloud = read(path, units, columns)
    content: Any = cloud.source and cloud.source.content
    if cloud.labels is None:
        return cloud
    reader = content.reader
    if ambiguity := reader.label_schema.ambiguity:
        raise InputError(ambiguity)
    _, (_, cloud.labels, noise) = content.decode_labels()
    if cloud.labels is None and (class_count := len(reader.label_schema.class_codes)):
        raise InputError(
            f"{reader.path}: a label is not an index of the {class_count} classes in the header; correct it, "
            "or remove the comment 'pc3d codes' to have the labels read as codes"
        )
    cloud.noise = noise if noise.any() else None
    if isinstance(source := cloud.source, LabelledSource):
        is_asprs = source.has_asprs_labels or reader.label_schema.code_field == CLASSIFICATION
        cloud.source = LabelledSource(source.path, content, is_asprs, has_decoded_labels=True)
    return cloud


def write(
    path: AnyPath,
    cloud: PointCloud,
    result: Segmentation | None = None,
    reclassify: bool = False,
    keep_classes: Iterable[int] = (),
) -> ClassificationStatus | None:
    """Write `cloud`, atomically, with the labels of `result` if there is one.

    Args:
        reclassify: write ASPRS codes even to a LAS classification that is in use.
        keep_classes: the ASPRS codes that `reclassify` does not replace.

    Returns:
        For a result in LAS, whether `classification` was "written" or "kept"; otherwise None.
    """
    keep_classes = tuple(keep_classes)
    check_keep_classes(keep_classes, reclassify)
    # `replace` validates the cloud again, since attributes may have been replaced by arrays of another length.
    path, cloud = Path(path), replace(cloud)
    check_keep_classes_output(path, keep_classes)
    inputs = [] if cloud.source is None else [cloud.source.path]
    writes_cloud_labels = path.suffix.lower() in sidecars.EXTENSIONS and cloud.labels is not None
    registry.check_writable(path, inputs, labelled=result is not None or writes_cloud_labels)
    if result is not None and len(result) != len(cloud):
        raise InputError(
            f"{path}: the result has {len(result):,} labels but the cloud has {len(cloud):,} "
            "points; pass the cloud that was segmented"
        )
    content = _get_copyable_content(path, cloud)
    row_slices = content.row_slices if content else split_range(len(cloud), _CHUNK_ROWS) or [slice(0)]
    original = content.decode_cloud() if content else None
    teachers: tuple[Teacher, ...] = ()
    if content and original is not None:
        cloud = _restore_stored_labels(path, cloud, content, original)
    elif result is None and path.suffix.lower() not in (".bin", *sidecars.EXTENSIONS):
        if isinstance(source := cloud.source, LabelledSource) and source.result_content:
            teachers = source.result_content.reader.label_schema.teachers
        cloud, result = restore_result(path, cloud)
    request = WriteRequest(
        path=path,
        point_count=len(cloud),
        chunks=(
            WriteChunk(cloud[rows], None if result is None else result[rows], content and content.chunks[index])
            for index, rows in enumerate(row_slices)
        ),
        iterate_clouds=lambda: (cloud[rows] for rows in row_slices),
        source=content and content.reader,
        modified_attributes=frozenset(
            name
            for name in (*COLUMN_ALIASES, "noise")
            if not _is_equal(getattr(cloud, name), getattr(original, name, None))
        ),
        class_set=None if result is None else result.class_set,
        reclassify=reclassify,
        keep_classes=tuple(map(int, keep_classes)),
        teachers=teachers,
    )
    return registry.write_file(request)


def check_keep_classes_output(path: Path, keep_classes: tuple[int, ...]) -> None:
    """Raise if there are `keep_classes` but `path` has no classification field in which to keep them."""
    if keep_classes and path.suffix.lower() not in _LAS_EXTENSIONS:
        raise InputError(f"{path}: --keep-classes applies only to a LAS classification; write .las or .laz, or omit it")


def _restore_stored_labels(path: Path, cloud: PointCloud, content: _FileContent, original: PointCloud) -> PointCloud:
    """Undo the decoding of `read_truth`, since a copy of the source holds its labels as they were stored."""
    if not (isinstance(cloud.source, LabelledSource) and cloud.source.has_decoded_labels) or cloud.labels is None:
        return cloud
    _, (_, codes, noise) = content.decode_labels()
    if _is_equal(cloud.labels, codes):
        is_noise_unchanged = _is_equal(cloud.noise, noise if noise.any() else None)
        return replace(cloud, labels=original.labels, noise=original.noise if is_noise_unchanged else cloud.noise)
    schema = content.reader.label_schema
    if schema.class_codes and schema.label_field != CLASSIFICATION:
        raise InputError(
            f"{path}: the labels are edited codes from read_truth, but a copy of a result holds class indices; "
            "edit the labels of pc3d.read instead, or write cloud[:] as a new file"
        )
    return cloud


def _get_copyable_content(path: Path, cloud: PointCloud) -> _FileContent | None:
    """Return the content of the cloud's source file, if it has the format of `path` and the same row count."""
    content = cloud.source and cloud.source.content
    if isinstance(content, _FileContent) and registry.is_same_format(content.reader.path, path):
        return content if content.row_slices[-1].stop == len(cloud) else None
    return None


def _is_equal(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
