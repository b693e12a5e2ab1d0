"""PLY files. The vertices are the cloud; all other elements are copied to a PLY output.

plyfile decodes and encodes elements with list properties. Scalar vertices are read in chunks.
"""

import shutil
import warnings
from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pc3d.core.errors import InputError
from pc3d.io.formats.common.base import WriteRequest
from pc3d.io.formats.common.columns import (
    build_output_columns,
    build_output_comments,
    find_columns,
    pack_fields,
    split_fields,
)
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.formats.declared_crs import apply_comment_units
from pc3d.io.formats.ply_header import MAGIC, MAX_HEADER_BYTES, Element, PlyHeader, Property, parse_header
from pc3d.io.formats.typed_table import TypedTableReader


class PlyReader(TypedTableReader):
    def __init__(self, path: Path, metres_per_unit: float | None) -> None:
        super().__init__(path, metres_per_unit)
        with path.open("rb") as stream:
            prefix = stream.read(MAX_HEADER_BYTES)
        if not MAGIC.match(prefix):
            raise InputError(f'{path}: not a PLY file (it does not start with "ply"); check its type')
        try:
            self.header, self._data_offset = parse_header(prefix)
        except ValueError as error:
            raise self.make_corruption_error(error) from error
        elements = self.header.elements
        self.vertex = next((element for element in elements if element.name == "vertex"), Element("", 0))
        self.other_elements = [element for element in elements if element is not self.vertex]
        self.comments, self.point_count = self.header.comments, self.vertex.row_count
        self._validate_header()
        self._is_chunked = elements[0] is self.vertex and not self.vertex.has_lists
        self._tail_offset = self._data_offset
        self._detached_tail: bytes | None = None
        apply_comment_units(self, [*self.comments, *self.header.object_info])

    def _validate_header(self) -> None:
        elements, properties = self.header.elements, self.vertex.properties
        self.check_value_count(sum(1 + len(element.properties) for element in elements) - 1)
        if not find_columns([ply_property.name for ply_property in properties if not ply_property.length_dtype], "xyz"):
            raise InputError(f"{self.path}: it has no vertex element with x, y and z; export it as points")
        for entries in (elements, properties):
            if len({entry.name for entry in entries}) < len(entries):
                raise self.make_corruption_error("duplicate element or vertex property name")
        is_ascii = self.header.is_ascii
        min_bytes = sum(element.compute_min_bytes(is_ascii) for element in elements) - is_ascii
        if self._data_offset + min_bytes > self.path.stat().st_size:
            raise self.make_truncation_error(sum(element.row_count for element in elements))

    def read_records(self, row_count: int) -> Iterator[Columns]:
        byte_order, properties = self.header.byte_order, self.vertex.properties
        dtype = np.dtype(
            [(ply_property.name, byte_order + np.dtype(ply_property.dtype).char) for ply_property in properties]
        )
        if not self._is_chunked:
            table = self._decode_tail()["vertex"]
            yield dict(zip(dtype.names or (), split_fields(table).values(), strict=True))
        elif self.header.is_ascii:
            self._tail_offset = yield from self.read_ascii_rows(self._data_offset, dtype, row_count)
            self._check_tail_line_count()
        else:
            self._tail_offset = self._data_offset + self.point_count * dtype.itemsize
            yield from map(split_fields, self.read_binary_rows(self._data_offset, dtype, row_count))

    def load_remaining_data(self) -> None:
        with self._open_tail() as stream:
            self._detached_tail = stream.read()

    def open_other_elements(self) -> BinaryIO:
        """Return the rows of `other_elements`, binary and little-endian."""
        if self._is_chunked and self.header.byte_order == "<":
            return self._open_tail()
        tables = self._decode_tail()
        elements = [element for element in self.other_elements if element.name in tables]
        return BytesIO(b"".join(_encode_rows(element, tables[element.name]) for element in elements))

    def _check_tail_line_count(self) -> None:
        from pc3d.io.formats.text.parser import read_line_blocks

        with self._open_tail() as stream:
            line_count = sum(block.count(b"\n") for block in read_line_blocks(stream, MAX_HEADER_BYTES))
        row_count = sum(element.row_count for element in self.other_elements if element.properties)
        if line_count < row_count:
            raise self.make_truncation_error(self.point_count + row_count)

    def _open_tail(self) -> BinaryIO:
        """Return the data after the rows that are read in chunks."""
        if self._detached_tail is not None:
            return BytesIO(self._detached_tail)
        stream = self.path.open("rb")
        stream.seek(self._tail_offset)
        return stream

    def _decode_tail(self) -> dict[str, np.ndarray]:
        """Return a structured array for each element in the tail that has properties."""
        from plyfile import PlyData, PlyParseError

        elements = self.other_elements if self._is_chunked else self.header.elements
        elements = [element for element in elements if element.properties]
        header = PlyHeader(self.header.encoding, [_escape_names(element) for element in elements])
        with self._open_tail() as stream:
            content = stream.read()
        if header.is_ascii:
            content = b"\n".join(line for line in content.splitlines() if line.strip())
        try:
            with warnings.catch_warnings(action="ignore"):
                ply = PlyData.read(BytesIO(header.to_bytes() + content))
        except (PlyParseError, ValueError, OverflowError) as error:
            raise self.make_corruption_error(error) from error
        return {element.name: decoded.data for element, decoded in zip(elements, ply, strict=True)}


def write_ply(request: WriteRequest, stream: BinaryIO) -> None:
    """Write a binary little-endian file."""
    source = request.source
    for index, chunk in enumerate(request.chunks):
        table = pack_fields(build_output_columns(request, chunk, chunk.records, add_class_colours=True))
        vertex = Element("vertex", request.point_count, _list_properties(table.dtype, source))
        if index == 0:
            has_class_colours = chunk.result is not None and chunk.cloud.rgb is None
            header = PlyHeader(elements=[vertex], comments=build_output_comments(request, has_class_colours))
            if source:
                header.elements += source.other_elements
                header.object_info = source.header.object_info
            stream.write(header.to_bytes())
        stream.write(_encode_rows(vertex, table) if vertex.has_lists else table.view(np.uint8).data)
    if source and source.other_elements:
        with source.open_other_elements() as other_rows:
            shutil.copyfileobj(other_rows, stream)


def _list_properties(dtype: np.dtype, source: PlyReader | None) -> list[Property]:
    # A list property may have been renamed, but the order of the lists is that of the source.
    lists = (ply_property for ply_property in (source.vertex.properties if source else []) if ply_property.length_dtype)
    return [
        next(lists)._replace(name=name) if dtype[name].hasobject else Property(name, dtype[name].name)
        for name in dtype.names or ()
    ]


def _escape_names(element: Element) -> Element:
    """Return `element` with ASCII names, as plyfile requires."""
    properties = [ply_property._replace(name=ascii(ply_property.name)[1:-1]) for ply_property in element.properties]
    return replace(element, name=ascii(element.name)[1:-1], properties=properties)


def _encode_rows(element: Element, table: np.ndarray) -> bytes:
    """Return the binary little-endian rows of `table`, whose fields are those of `element`."""
    from plyfile import PlyData

    header = PlyHeader(elements=[replace(_escape_names(element), row_count=0)])
    ply, stream = PlyData.read(BytesIO(header.to_bytes())), BytesIO()
    (encoded,) = ply.elements
    encoded.data = table.astype(encoded.dtype())
    ply.write(stream)
    return stream.getvalue()[len(ply.header) + 1 :]
