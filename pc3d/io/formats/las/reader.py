"""Reading LAS, LAZ and COPC files."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import laspy
import numpy as np
from lazrs import LazrsError

from pc3d.core.attributes import COLOUR_COLUMNS, RETURN_COLUMNS
from pc3d.core.errors import InputError, TooLargeError
from pc3d.core.memory import split_range
from pc3d.io.formats.common import base
from pc3d.io.formats.common.columns import map_channel_columns
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.formats.las.compression import create_decompressor
from pc3d.io.formats.las.crs import resolve_units
from pc3d.io.formats.las.extra_bytes import (
    EXTRA_ATTRIBUTES,
    build_point_format,
    build_record_dtype,
    parse_extra_dimensions,
)
from pc3d.io.formats.las.header import PROJECTION_USER_ID, read_header
from pc3d.io.formats.las.labels import LabelReader
from pc3d.io.formats.las.metadata import NO_POSITION
from pc3d.io.formats.las.trailer import Trailer
from pc3d.io.formats.las.units import read_crs

_MAX_EMPTY_SIZE = 1024  # bytes of padding and tables in a file with no points
_MIN_MAP_COORDINATE = 5000
_SAMPLE_SIZE = 100
_SURVEY_FIELDS = (
    *("project_id", "file_source_id", "system_identifier", "generating_software"),
    *("creation_date", "minor_version", "global_encoding", "scales"),
)


class _PointRecords(laspy.PackedPointRecord):
    def __reduce__(self) -> tuple[Any, ...]:
        """The inherited `__getattr__` recurses forever on an instance with no state yet."""
        return type(self), (self.array, self.point_format)


class LasReader(LabelReader):
    """Reads a LAS, LAZ or COPC file. Its records are laspy's `PackedPointRecord`."""

    def __init__(self, path: Path, metres_per_unit: float | None) -> None:
        super().__init__(path, metres_per_unit)
        with path.open("rb") as stream:
            if stream.read(4) != b"LASF":
                raise InputError(f'{path}: not a LAS or LAZ file (no "LASF" signature); check its type')
            stream.seek(0)
            with self._translate_errors():
                self.file_header = header = read_header(stream, path.stat().st_size)
                self.point_count, self.dimensions = header.point_count, parse_extra_dimensions(header)
                self._point_format = build_point_format(header.point_format_id, self.dimensions)
                self.parse_label_metadata(header, self.dimensions)
                if header.is_compressed and self.point_count:
                    create_decompressor(stream, header)  # validates `point_count`, by which callers allocate
        self.trailer = Trailer(path, header)
        self._dtype = build_record_dtype(header.point_format_id, self.dimensions)
        point_data_size = header.trailer_range.start - header.get_integer("point_offset")
        if not self.point_count and point_data_size > _MAX_EMPTY_SIZE:
            raise InputError(
                f"{path}: its header counts no points, but it has {point_data_size:,} bytes of point data, as after "
                "an interrupted export; export it again, or repair the count (lasinfo -repair)"
            )
        self._bounds = header.fields["max_min"].T[::-1]
        self._units = resolve_units(path, *read_crs(header), self._estimate_bounds(), metres_per_unit)
        self.metres_per_unit, self.unit_source = np.array(self._units.metres_per_unit), self._units.source

    def read_records(self, row_count: int) -> Iterator[laspy.PackedPointRecord]:
        return self.inspect_labels(_PointRecords(table, self._point_format) for table in self._read_tables(row_count))

    def read_all_chunks(self, row_count: int) -> list[laspy.PackedPointRecord]:
        """Decompress all points in one call, since the decompressor's threads synchronize after each call."""
        if not (self.file_header.is_compressed and self.point_count):
            return super().read_all_chunks(row_count)
        (records,) = self.read_chunks(self.point_count)
        tables = (records.array[row_slice] for row_slice in split_range(self.point_count, row_count))
        return [_PointRecords(table, self._point_format) for table in tables]

    def load_remaining_data(self) -> None:
        self.trailer.load_content()

    def get_stored_axes(self, records: laspy.PackedPointRecord) -> list[np.ndarray]:
        return [records.array[axis] for axis in "XYZ"]

    def get_xyz(self, records: laspy.PackedPointRecord, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(records), 3)) if out is None else out
        for axis, stored in enumerate(self.get_stored_axes(records)):
            values = stored * self.file_header.fields["scales"][axis]
            values += self.file_header.fields["offsets"][axis]
            np.multiply(values, self.metres_per_unit[axis], out=out[:, axis])
        if NO_POSITION in records.array.dtype.names:
            out[records.array[NO_POSITION] > 0] = np.nan
        return out

    def get_attributes(self, records: laspy.PackedPointRecord) -> Columns:
        field_names = records.array.dtype.names
        fields = {name: name for name in ("intensity", *RETURN_COLUMNS)}
        fields |= {name: name for name in COLOUR_COLUMNS if name in field_names}
        fields |= map_channel_columns(field_names, EXTRA_ATTRIBUTES)
        channels = {channel: np.ascontiguousarray(records[name]) for channel, name in fields.items()}
        return channels | self.get_label_attributes(records)

    def get_footprint(self) -> base.Footprint | None:
        corners, crs_name = self._bounds[:, :2] * self.metres_per_unit[:2], self._units.format_system()
        # Without a CRS, only coordinates this large are certainly map coordinates, not scanner coordinates.
        is_georeferenced = crs_name or np.abs(corners).max(axis=1).min() > _MIN_MAP_COORDINATE
        is_usable = is_georeferenced and self.point_count and np.isfinite(corners).all()
        return base.Footprint(corners, crs_name, self.point_count) if is_usable else None

    def get_survey_fields(self) -> tuple[object, ...]:
        """Return hashable header values that tend to be constant within a survey."""
        header = self.file_header
        return (
            *(header.fields[name].tobytes() for name in _SURVEY_FIELDS),
            int(header.fields["creation_date"][1]),
            self._dtype,
            tuple(header.find_user_payloads(PROJECTION_USER_ID)),
        )

    def _estimate_bounds(self) -> np.ndarray:
        """Return the header's bounds, or those of the first points if the header has none."""
        if not self.point_count or (np.isfinite(self._bounds).all() and self._bounds.any()):
            return np.nan_to_num(self._bounds)
        table = next(self._read_tables(_SAMPLE_SIZE))
        xyz = np.column_stack([table[axis] for axis in "XYZ"]) * self.file_header.fields["scales"]
        return np.array([xyz.min(axis=0), xyz.max(axis=0)]) + self.file_header.fields["offsets"]

    def _read_tables(self, row_count: int) -> Iterator[np.ndarray]:
        if not (self.file_header.is_compressed and self.point_count):
            point_offset = self.file_header.get_integer("point_offset")
            yield from self.read_binary_rows(point_offset, self._dtype, row_count)
            return
        with self.path.open("rb") as stream, self._translate_errors():
            decompressor = create_decompressor(stream, self.file_header)
            for start in range(0, self.point_count, row_count):
                table = np.zeros(min(row_count, self.point_count - start) * self._dtype.itemsize, "u1")
                decompressor.decompress_many(table)
                yield table.view(self._dtype)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except MemoryError as error:
            raise TooLargeError(
                f"{self.path}: its {self.point_count:,} points do not fit in memory; "
                "use pc3d segment or segment_file, which read in chunks"
            ) from error
        except (LazrsError, struct.error, ValueError, TypeError, RecursionError) as error:
            raise self.make_corruption_error(error) from error
