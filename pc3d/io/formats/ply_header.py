"""The PLY header, parsed and formatted as bytes, so that comments and names are copied verbatim."""

import codecs
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MAX_HEADER_BYTES = 1 << 20
MAGIC = re.compile(rb"(?i)(?:%b)?\s*ply\s" % codecs.BOM_UTF8)
_END_HEADER_PATTERN = re.compile(rb"(?i)([\r\n])[ \t]*end_header[ \t]*(\r\n|\n|\r|\Z)")
_BYTE_ORDERS = {b"ascii": "=", b"binary_little_endian": "<", b"binary_big_endian": ">"}
# The names of the original specification are written, because every reader accepts them.
_TYPE_NAMES = {
    "int8": b"char",
    "uint8": b"uchar",
    "int16": b"short",
    "uint16": b"ushort",
    "int32": b"int",
    "uint32": b"uint",
    "float32": b"float",
    "float64": b"double",
}
_TYPES = {name: dtype for dtype, alias in _TYPE_NAMES.items() for name in (dtype.encode(), alias)}


class Property(NamedTuple):
    """`dtype` and `length_dtype` are NumPy type names. Only a list has a `length_dtype`."""

    name: str
    dtype: str
    length_dtype: str | None = None


@dataclass
class Element:
    name: str
    row_count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def has_lists(self) -> bool:
        return any(ply_property.length_dtype for ply_property in self.properties)

    def compute_min_bytes(self, is_ascii: bool) -> int:
        """Return a lower bound of the size of its rows. A face has at least three vertices."""
        dtypes = []
        for ply_property in self.properties:
            is_polygon = self.name == "face" and "vertex_ind" in ply_property.name
            dtypes += [ply_property.length_dtype or ply_property.dtype]
            dtypes += [ply_property.dtype] * 3 if ply_property.length_dtype and is_polygon else []
        return self.row_count * sum(2 if is_ascii else np.dtype(name).itemsize for name in dtypes)


@dataclass
class PlyHeader:
    encoding: bytes = b"binary_little_endian"
    elements: list[Element] = field(default_factory=list)
    comments: list[bytes] = field(default_factory=list)
    object_info: list[bytes] = field(default_factory=list)

    @property
    def is_ascii(self) -> bool:
        return self.encoding == b"ascii"

    @property
    def byte_order(self) -> str:
        return _BYTE_ORDERS[self.encoding]

    def to_bytes(self) -> bytes:
        lines = [b"ply", b"format %b 1.0" % self.encoding]
        lines += [b"comment " + text for text in self.comments]
        lines += [b"obj_info " + text for text in self.object_info]
        for element in self.elements:
            lines.append(b"element %b %d" % (_encode_name(element.name), element.row_count))
            for name, dtype, length_dtype in element.properties:
                tokens = [b"list", _TYPE_NAMES[length_dtype]] if length_dtype else []
                tokens += [_TYPE_NAMES[dtype], _encode_name(name)]
                lines.append(b" ".join([b"property", *tokens]))
        return b"\n".join([*lines, b"end_header", b""])


def parse_header(prefix: bytes) -> tuple[PlyHeader, int]:
    """Return the header at the start of `prefix` and the data offset, or raise ValueError."""
    if not (end := _END_HEADER_PATTERN.search(prefix)):
        raise ValueError(f"no end_header line in the first {MAX_HEADER_BYTES:,} bytes")
    header = PlyHeader(encoding=b"")
    for line in prefix[: end.start()].lstrip().splitlines()[1:]:
        if line.strip() and not _parse_line(line, header):
            raise ValueError(f"invalid header line {line[:80]!r}")
    if not header.encoding:
        raise ValueError("the header has no format line")
    # If lines end in a lone carriage return, a following line feed is the first byte of the data.
    return header, end.end() - (end.groups() == (b"\r", b"\r\n"))


def _parse_line(line: bytes, header: PlyHeader) -> bool:
    """Add `line` to `header`, and return whether it is valid."""
    tokens = line.split()
    text = line.lstrip()[len(tokens[0]) + 1 :]
    match line.lower().split():
        case [b"comment", *_]:
            header.comments.append(text)
        case [b"obj_info", *_]:
            header.object_info.append(text)
        case [b"format", encoding, b"1.0" | b"1"] if encoding in _BYTE_ORDERS:
            header.encoding = encoding
        case [b"element", name, row_count] if row_count.isdigit() and len(row_count) <= 20:
            name = name if name in (b"vertex", b"face") else tokens[1]
            header.elements.append(Element(_decode_name([name]), int(row_count)))
        case [b"property", b"list", length_type, value_type, _, *_] if header.elements:
            if "int" not in _TYPES.get(length_type, "") or value_type not in _TYPES:
                return False
            ply_property = Property(_decode_name(tokens[4:]), _TYPES[value_type], _TYPES[length_type])
            header.elements[-1].properties.append(ply_property)
        case [b"property", value_type, _, *_] if header.elements and value_type in _TYPES:
            ply_property = Property(_decode_name(tokens[2:]), _TYPES[value_type])
            header.elements[-1].properties.append(ply_property)
        case _:
            return False
    return True


def _decode_name(tokens: list[bytes]) -> str:
    """Join `tokens` by underscores, because other readers reject a name that contains spaces."""
    return b"_".join(tokens).decode(errors="surrogateescape")


def _encode_name(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
