"""The Point Cloud Library's .pcd files: ASCII, binary or compressed."""

import codecs
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pc3d.core.attributes import COLOUR_COLUMNS
from pc3d.core.errors import InputError
from pc3d.io.formats.common.base import WriteRequest
from pc3d.io.formats.common.columns import (
    build_output_columns,
    build_output_comments,
    find_columns,
    map_normalized_names,
    pack_fields,
    split_fields,
)
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.formats.declared_crs import apply_comment_units
from pc3d.io.formats.typed_table import TypedTableReader

_MAX_HEADER_BYTES = 1 << 20
_DATA_LINE = re.compile(rb"(?i)([\r\n])[ \t]*DATA[ \t]+\w+[ \t]*(\r\n|\n|\r|\Z)")
_PACKED_COLOUR_FIELDS = ("rgb", "rgba")
_PADDING = "_"
_DTYPES = {
    (kind.upper().encode(), b"%d" % size): f"<{kind}{size}"
    for kind, sizes in {"f": (4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_MAX_LZF_EXPANSION = 88  # three bytes of LZF decode to at most 264
_MAX_ROUNDING_METRES = 0.0005


class PcdReader(TypedTableReader):
    def __init__(self, path: Path, metres_per_unit: float | None) -> None:
        super().__init__(path, metres_per_unit)
        entries = self._read_header()
        try:
            self._parse_fields(entries)
            self._parse_dimensions(entries)
        except KeyError as error:
            raise self.make_corruption_error(f"the header has no {error.args[0].decode()} line") from error
        except InputError:
            raise
        except ValueError as error:
            raise self.make_corruption_error(f"inconsistent header: {error}") from error
        if not find_columns([name for name in self._names if not self._dtype[name].shape], "xyz"):
            raise InputError(f"{path}: it has no fields x, y and z; export it as points")
        apply_comment_units(self, self.comments)

    def _read_header(self) -> dict[bytes, list[bytes]]:
        """Store the comments and the data offset, and return the tokens after each keyword."""
        with self.path.open("rb") as stream:
            prefix = stream.read(_MAX_HEADER_BYTES)
        end = _DATA_LINE.search(prefix)
        # If lines end in a lone carriage return, a following line feed is the first data byte.
        self._data_offset = end.end() - (end.groups() == (b"\r", b"\r\n")) if end else len(prefix)
        lines = prefix[: self._data_offset].removeprefix(codecs.BOM_UTF8).splitlines()
        entries, comments = {}, []
        for line in filter(None, map(bytes.strip, lines)):
            if not line.startswith(b"#"):
                keyword, *tokens = line.split()
                entries[keyword.upper().replace(b"COLUMNS", b"FIELDS")] = tokens
            elif not (comment := line[1:].strip()).startswith(b".PCD"):
                comments.append(comment)
        if not (prefix.startswith(b"# .PC") or b"FIELDS" in entries):
            raise InputError(f"{self.path}: not a PCD file (it has no FIELDS line); check its type")
        if not end:
            raise self.make_corruption_error(f"no DATA line in the first {_MAX_HEADER_BYTES:,} bytes")
        self.comments = comments
        return entries

    def _parse_fields(self, entries: dict[bytes, list[bytes]]) -> None:
        """As in PCL, a field is one float32 by default, and a field with COUNT 0 is absent."""
        names = [token.decode(errors="surrogateescape") for token in entries[b"FIELDS"]]
        kinds, sizes, count_tokens = (
            entries.get(keyword, [default] * len(names))
            for keyword, default in ((b"TYPE", b"F"), (b"SIZE", b"4"), (b"COUNT", b"1"))
        )
        if not len(names) == len(kinds) == len(sizes) == len(count_tokens):
            raise ValueError("FIELDS, SIZE, TYPE and COUNT differ in length")
        counts = [_parse_count(token) for token in count_tokens]
        self.check_value_count(sum(counts))
        fields: list[tuple[str, str, tuple[int, ...]]] = []
        self._names = []
        for name, kind, size, count in zip(names, kinds, sizes, counts, strict=True):
            if not count:
                continue
            if not (dtype := _DTYPES.get((kind.upper(), size))):
                raise ValueError(f"field {name!a} has TYPE {kind[:20]!r} and SIZE {size[:20]!r}")
            if name == _PADDING:
                name = f"{_PADDING} {len(fields)}"
            else:
                self._names.append(name)
            fields.append((name, dtype, () if count == 1 else (count,)))
        self._dtype = np.dtype(fields)

    def _parse_dimensions(self, entries: dict[bytes, list[bytes]]) -> None:
        width = _parse_count(b" ".join(entries.get(b"WIDTH") or entries[b"POINTS"]))
        height = _parse_count(b" ".join(entries.get(b"HEIGHT", [b"1"])))
        points = entries.get(b"POINTS")
        self.point_count = _parse_count(b" ".join(points)) if points else width * max(height, 1)
        self.height = height if width * height == self.point_count > 0 else 1
        self.viewpoint = entries.get(b"VIEWPOINT")
        self._encoding = entries[b"DATA"][0].lower()
        if self._encoding not in (b"ascii", b"binary", b"binary_compressed"):
            raise ValueError(f"unknown DATA encoding {self._encoding[:20]!r}")

    def read_records(self, row_count: int) -> Iterator[Columns]:
        chunks: Iterator[Columns]
        if self._encoding == b"ascii":
            chunks = self.read_ascii_rows(self._data_offset, self._dtype, row_count)
        elif self._encoding == b"binary" or not self.point_count:
            chunks = map(split_fields, self.read_binary_rows(self._data_offset, self._dtype, row_count))
        else:
            chunks = self._read_compressed_rows(row_count)
        for columns in chunks:
            yield {name: columns[name] for name in self._names}

    def get_colour_columns(self, records: Columns) -> Columns:
        if not (names := _find_packed_colours(records)):
            return super().get_colour_columns(records)
        bgra = records[names[0]][:, None].view(np.uint8)
        return dict(zip(COLOUR_COLUMNS, bgra.T[2::-1], strict=True))

    def _read_compressed_rows(self, row_count: int) -> Iterator[Columns]:
        """The points are one block, field by field, so all of it is decompressed at once."""
        from imagecodecs import LzfError, lzf_decode

        with self.path.open("rb") as stream:
            stream.seek(self._data_offset)
            compressed_size, size = struct.unpack("<II", stream.read(8).ljust(8, b"\xff"))
            if compressed_size > self.path.stat().st_size - stream.tell():
                raise self.make_truncation_error(self.point_count)
            compressed = stream.read(compressed_size)
        # PCL omits padding from this encoding; other writers may keep it.
        names = (self._dtype.names or ()) if size == self.point_count * self._dtype.itemsize else ()
        dtypes = {name: self._dtype[name] for name in names or self._names}
        expected_size = self.point_count * sum(dtype.itemsize for dtype in dtypes.values())
        if size < expected_size or size > _MAX_LZF_EXPANSION * compressed_size:
            raise self.make_truncation_error(self.point_count)
        if size > expected_size:
            # The offset of each field depends on the point count.
            raise self.make_corruption_error(f"{size:,} decompressed bytes, expected {expected_size:,}")
        try:
            block = lzf_decode(compressed, out=size)
        except (LzfError, ValueError) as error:
            raise self.make_corruption_error(error) from error
        if len(block) < size:
            raise self.make_truncation_error(self.point_count)
        columns, offset = {}, 0
        for name, dtype in dtypes.items():
            columns[name] = np.frombuffer(block, dtype, self.point_count, offset)
            offset += columns[name].nbytes
        for start in range(0, self.point_count, row_count):
            yield {name: values[start : start + row_count] for name, values in columns.items()}


def _parse_count(token: bytes) -> int:
    if not token.isdigit() or len(token) > 20:
        raise ValueError(f"expected a non-negative integer, got {token[:30]!r}")
    return int(token)


def _find_packed_colours(columns: Columns) -> list[str]:
    original_names = map_normalized_names(columns)
    names = [original_names[name] for name in _PACKED_COLOUR_FIELDS if name in original_names]
    return [name for name in names if columns[name].itemsize == 4 and columns[name].ndim == 1]


def write_pcd(request: WriteRequest, stream: BinaryIO) -> None:
    """Write a file that is organised like its source: binary, unless it needs 8-byte coordinates.

    Open3D reads 8-byte coordinates correctly from ASCII, but as zeros from a binary file.
    """
    for index, chunk in enumerate(request.chunks):
        columns = build_output_columns(request, chunk, chunk.records, add_class_colours=True)
        float64_axes = [name for name in find_columns(columns, "xyz") if columns[name].itemsize == 8]
        is_ascii = bool(float64_axes) and not _can_round_to_float32(request)
        if is_ascii:
            # A copied opaque colour may have the bits of a NaN, which text does not preserve.
            columns |= {name: columns[name].view("<u4") for name in _find_packed_colours(columns)}
        else:
            columns |= {name: columns[name].astype(np.float32) for name in float64_axes}
        has_class_colours = chunk.result is not None and chunk.cloud.rgb is None
        if has_class_colours or "rgb" in request.modified_attributes:
            _pack_colour(columns)
        if index == 0:
            stream.write(_format_header(request, columns, has_class_colours, is_ascii))
        stream.write(_format_ascii_rows(columns) if is_ascii else _format_binary_rows(columns))


def _can_round_to_float32(request: WriteRequest) -> bool:
    """Return whether float32, the type of PCL's points, suffices. Copied values must be exact."""
    if "xyz" in request.modified_attributes:
        return request.extent.float32_error <= _MAX_ROUNDING_METRES
    return request.extent.float32_error == 0 and bool((request.source.metres_per_unit == 1).all())


def _pack_colour(columns: Columns) -> None:
    """Replace the channels by one float32: PCL converts a uint32 `rgb` to a corrupt PLY file."""
    for name in {*_find_packed_colours(columns), *_PACKED_COLOUR_FIELDS}:
        columns.pop(name, None)
    if channels := [columns.pop(name) for name in find_columns(columns, "rgb")]:
        bgra = np.stack([*channels[::-1], np.zeros_like(channels[0])], axis=1)
        columns["rgb"] = bgra.view("<f4")[:, 0]


def _format_binary_rows(columns: Columns) -> memoryview:
    return pack_fields(columns).view(np.uint8).data


def _format_ascii_rows(columns: Columns) -> memoryview:
    """Return the shortest text that is parsed back to the same values."""
    import pyarrow as pa
    from pyarrow import csv

    # Built from buffers, because `pyarrow.array` imports pandas if that is installed.
    arrays = [
        pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values.copy())])
        for column in columns.values()
        for values in np.atleast_2d(column.T)
    ]
    table, sink = pa.Table.from_arrays(arrays, [""] * len(arrays)), pa.BufferOutputStream()
    csv.write_csv(table, sink, csv.WriteOptions(include_header=False, delimiter=" "))
    return memoryview(sink.getvalue())


def _format_header(request: WriteRequest, columns: Columns, has_class_colours: bool, is_ascii: bool) -> bytes:
    source, fields = request.source, columns.values()
    height = source.height if source else 1
    entries = {
        b"VERSION": [b"0.7"],
        b"FIELDS": [name.encode(errors="surrogateescape") for name in columns],
        b"SIZE": [b"%d" % field.itemsize for field in fields],
        b"TYPE": [field.dtype.kind.upper().encode() for field in fields],
        b"COUNT": [b"%d" % np.prod(field.shape[1:]) for field in fields],
        b"WIDTH": [b"%d" % (request.point_count // height)],
        b"HEIGHT": [b"%d" % height],
        b"VIEWPOINT": (source and source.viewpoint) or [b"0 0 0 1 0 0 0"],
        b"POINTS": [b"%d" % request.point_count],
        b"DATA": [b"ascii" if is_ascii else b"binary"],
    }
    comments = [b".PCD v0.7 - Point Cloud Data file format", *build_output_comments(request, has_class_colours)]
    lines = [b"# " + comment for comment in comments]
    lines += [b" ".join([keyword, *tokens]) for keyword, tokens in entries.items()]
    return b"\n".join([*lines, b""])
