"""Writing LAS and LAZ. An output starts as a copy of a LAS input."""

import errno
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np
from lazrs import LazrsError

from pc3d.core.attributes import COLOUR_COLUMNS, RETURN_COLUMNS
from pc3d.core.errors import InputError
from pc3d.io.formats.common.base import ClassificationStatus, WriteChunk, WriteRequest
from pc3d.io.formats.common.columns import set_attribute_columns
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.formats.las import compression, extra_bytes
from pc3d.io.formats.las.extra_bytes import ExtraDimension, ExtraDimensions, build_record_dtype
from pc3d.io.formats.las.header import COMPRESSED_BIT, MAX_VLR_SIZE, PC3D_USER_ID, LasFileHeader, create_header
from pc3d.io.formats.las.labels import INTENSITY_MAX, LabelWriter
from pc3d.io.formats.las.metadata import NO_POSITION, LasMetadata

_COLOURED_FORMAT = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}
_SCALES = (0.0001, 0.001, 0.002)  # metres; rounding to the last still stays within 1 mm
_MAX_STORED_COORDINATE = 2**31 - 2
# These VLRs describe the compressed bytes of the input, or are regenerated.
_OBSOLETE_USER_IDS = b"copc", PC3D_USER_ID, compression.LASZIP_KEY[0]


def write_las(request: WriteRequest, stream: BinaryIO) -> ClassificationStatus | None:
    """Write LAS, or LAZ if the name ends in .laz, and return whether `classification` was written or kept."""
    label_writer, statistics = LabelWriter(request), _PointStatistics()
    builders = (_ChunkBuilder(request, chunk, label_writer) for chunk in request.chunks)
    first_builder = next(builders)
    header = first_builder.build_header()
    stream.write(_serialize_header(request.path, header, label_writer.metadata))
    try:
        compressor = header.is_compressed and compression.create_compressor(stream, header.vlrs[-1])
        write_bytes = compressor.compress_many if compressor else stream.write
        for builder in chain([first_builder], builders):
            statistics.add_records(builder.points)
            write_bytes(builder.build_records().view(np.uint8))
        if compressor:
            compressor.done()
    except LazrsError as error:  # lazrs discards the underlying OSError
        raise OSError(errno.EIO, "the disk is full or failing") from error
    stream.seek(0, 2)
    if request.source is not None:
        request.source.trailer.write_content(stream, header)
    statistics.update_header(header)
    stream.seek(0)
    stream.write(_serialize_header(request.path, header, label_writer.metadata))
    if request.source is not None:
        request.source.trailer.copy_external_waveforms(request.path)
    return label_writer.status


def _serialize_header(path: Path, header: LasFileHeader, metadata: LasMetadata) -> bytes:
    """Return the bytes before the points: `header`, with pc3d's VLR for `metadata`."""
    index = len(header.vlrs) - header.is_compressed  # some readers expect the LASzip VLR last
    vlrs = [*header.vlrs[:index], *metadata.to_vlrs(), *header.vlrs[index:]]
    if (size := max((len(vlr.data) for vlr in vlrs), default=0)) > MAX_VLR_SIZE:
        raise InputError(
            f"{path}: the extra dimensions or class names need a VLR of {size:,} bytes, "
            f"limit {MAX_VLR_SIZE:,}; write .ply"
        )
    return replace(header, vlrs=vlrs).to_bytes()


class _PointStatistics:
    """The header fields that summarize the points."""

    def __init__(self) -> None:
        self.return_counts = np.zeros(16, np.int64)  # by return number, from 0
        self.stored_extremes: list[np.ndarray] = []

    def add_records(self, records: laspy.PackedPointRecord) -> None:
        if len(records):
            self.return_counts += np.bincount(np.asarray(records["return_number"]), minlength=16)
            axes = (np.ascontiguousarray(records.array[axis]) for axis in "XYZ")
            self.stored_extremes.append(np.array([(axis.min(), axis.max()) for axis in axes]))

    def update_header(self, header: LasFileHeader) -> None:
        fields, point_count = header.fields, int(self.return_counts.sum())
        stored = np.hstack(self.stored_extremes or [np.zeros((3, 2))])
        extremes = stored * fields["scales"][:, None] + fields["offsets"][:, None]
        fields["max_min"] = np.column_stack([extremes.max(axis=1), extremes.min(axis=1)])
        fields["point_count"], fields["return_counts"] = point_count, self.return_counts[1:]
        is_legacy = fields["minor_version"] < 4 or (
            fields["legacy_point_count"] and header.point_format_id < 6 and point_count < 2**32
        )
        fields["legacy_point_count"] = point_count if is_legacy else 0
        fields["legacy_return_counts"] = self.return_counts[1:6] if is_legacy else 0


class _ChunkBuilder:
    """Applies the edits and the result to one chunk. Every chunk yields the same header."""

    def __init__(self, request: WriteRequest, chunk: WriteChunk, label_writer: LabelWriter) -> None:
        self.request, source, cloud, modified_attributes = (
            request,
            request.source,
            chunk.cloud,
            request.modified_attributes,
        )
        header = source.file_header if source else create_header(6 if cloud.rgb is None else 7)
        self.header = replace(header, fields=header.fields.copy())
        self.source_dimensions: ExtraDimensions = source.dimensions if source else {}
        self.points = self._copy_records(chunk)
        self.extra_columns: Columns = {key: np.asarray(self.points[key]) for key in self.source_dimensions}
        self._source_columns = dict(self.extra_columns)
        if "xyz" in modified_attributes:
            self._write_xyz(cloud.xyz)
        if "rgb" in modified_attributes:
            self._write_colour(cloud.rgb)
        if "intensity" in modified_attributes:
            intensity = np.zeros(len(cloud)) if cloud.intensity is None else cloud.intensity
            self.points["intensity"] = np.rint(np.nan_to_num(intensity).clip(0, 1) * INTENSITY_MAX)
        if "returns" in modified_attributes or source is None:
            self._write_returns(cloud.returns)
        for attribute in extra_bytes.EXTRA_ATTRIBUTES:
            if attribute in modified_attributes:
                set_attribute_columns(self.extra_columns, attribute, getattr(cloud, attribute))
        label_writer.write_labels(self.points, self.extra_columns, chunk)
        self._match_dimensions()

    def build_header(self) -> LasFileHeader:
        header, path = self.header, self.request.path
        if list(self.dimensions.items()) != list(self.source_dimensions.items()):
            extra_bytes.store_extra_dimensions(header, self.dimensions)
        header.vlrs = [vlr for vlr in header.vlrs if vlr.key[0] not in _OBSOLETE_USER_IDS]
        header.evlrs = [vlr for vlr in header.evlrs if vlr.key[0] not in _OBSOLETE_USER_IDS]
        format_id, is_compressed = self.points.point_format.id, path.suffix.lower() == ".laz"
        record_size = build_record_dtype(format_id, self.dimensions).itemsize
        max_size = compression.MAX_RECORD_SIZE if is_compressed else 65_535
        if record_size > max_size:
            raise InputError(f"{path}: record length {record_size:,}, limit {max_size:,}; write .ply")
        if format_id != header.point_format_id:  # colour needs LAS 1.2
            header.fields["minor_version"] = max(header.get_integer("minor_version"), 2)
        header.fields["record_size"] = record_size
        header.fields["point_format"] = format_id | COMPRESSED_BIT * is_compressed
        if is_compressed:
            header.vlrs.append(compression.create_laszip_vlr(header))
        return header

    def build_records(self) -> np.ndarray:
        table, point_format = self.points.array, self.points.point_format
        records = np.empty(len(table), build_record_dtype(point_format.id, self.dimensions))
        standard_dtype = f"V{point_format.num_standard_bytes}"
        records.getfield(standard_dtype)[:] = table.getfield(standard_dtype)
        for key, values in self.extra_columns.items():
            records[key] = table[self._source_keys[key]] if key in self._source_keys else values
        return records

    def _copy_records(self, chunk: WriteChunk) -> laspy.PackedPointRecord:
        """Return writable records, in a point format with colour if colour is to be written."""
        format_id = self.header.point_format_id
        if "rgb" in self.request.modified_attributes and chunk.cloud.rgb is not None:
            format_id = _COLOURED_FORMAT.get(format_id, format_id)
        dtype = build_record_dtype(format_id, self.source_dimensions)
        if self.request.source and format_id == self.header.point_format_id:
            table = chunk.records.array.view(np.uint8).copy().view(dtype)  # faster than by field
        else:
            table = np.zeros(len(chunk.cloud), dtype)
            for name in chunk.records.array.dtype.names if self.request.source else ():
                table[name] = chunk.records.array[name]
        return laspy.PackedPointRecord(table, extra_bytes.build_point_format(format_id, self.source_dimensions))

    def _match_dimensions(self) -> None:
        """Build the output's `dimensions`. An unchanged column keeps its bytes and descriptor, even if renamed."""
        keys_by_id = {id(values): key for key, values in self._source_columns.items()}
        self._source_keys: dict[str, str] = {}
        self.dimensions: ExtraDimensions = {}
        for key, values in self.extra_columns.items():
            if (source_key := keys_by_id.get(id(values))) is None:
                self.dimensions[key] = ExtraDimension.from_dtype(key, values.dtype)
            else:
                dimension, self._source_keys[key] = self.source_dimensions[source_key], source_key
                self.dimensions[key] = dimension if key == source_key else dimension.with_name(key)
        new_names = self.extra_columns.keys() - self._source_keys.keys()
        extra_bytes.resolve_name_conflicts(self.dimensions, new_names)

    def _write_xyz(self, xyz: np.ndarray) -> None:
        """Quantize (N, 3) `xyz` in metres. Non-finite rows are withheld, and stored at the first finite position."""
        points, extent, source = self.points, self.request.extent, self.request.source
        if extent.has_non_finite or NO_POSITION in self.extra_columns:
            is_missing = ~np.isfinite(xyz).all(axis=1)
            withheld = np.array(points.withheld, bool) & (self.extra_columns.get(NO_POSITION, 0) == 0)
            points["withheld"] = withheld | is_missing
            self.extra_columns[NO_POSITION] = is_missing.astype(np.uint8)
            xyz = np.where(
                is_missing[:, None], 0 if extent.first_finite_point is None else extent.first_finite_point, xyz
            )
        metres_per_unit = np.ones(3) if source is None else source.metres_per_unit
        bounds = np.zeros((2, 3)) if extent.first_finite_point is None else np.array([extent.low, extent.high])
        scales, offsets = self.header.fields["scales"], self.header.fields["offsets"]
        for axis, values in enumerate((bounds / metres_per_unit).T):
            if np.abs(values - offsets[axis]).max() >= abs(scales[axis]) * _MAX_STORED_COORDINATE:
                scales[axis], offsets[axis] = _choose_quantization(self.request.path, values)
            points["XYZ"[axis]] = np.rint((xyz[:, axis] / metres_per_unit[axis] - offsets[axis]) / scales[axis])

    def _write_colour(self, rgb: np.ndarray | None) -> None:
        if self.points.point_format.id in _COLOURED_FORMAT:
            return
        for channel, name in enumerate(COLOUR_COLUMNS):
            self.points[name][:] = 0 if rgb is None else rgb[:, channel].astype(np.uint16) * 257

    def _write_returns(self, returns: np.ndarray | None) -> None:
        for column, name in enumerate(RETURN_COLUMNS):
            max_value = self.points.point_format.dimension_by_name(name).max
            self.points[name][:] = 1 if returns is None else returns[:, column].clip(max=max_value)


def _choose_quantization(path: Path, values: np.ndarray) -> tuple[float, float]:
    """Return the finest scale, and an offset, with which 32-bit integers cover all `values`."""
    offset = float(np.rint(values.min() / 2 + values.max() / 2))
    max_distance = np.abs(values - offset).max()
    for scale in _SCALES:
        if max_distance <= scale * _MAX_STORED_COORDINATE:
            return scale, offset
    raise InputError(
        f"{path}: the points span {max_distance / 500:.4g} km, more than LAS can store at "
        "millimetre precision; remove the outliers, or write .ply"
    )
