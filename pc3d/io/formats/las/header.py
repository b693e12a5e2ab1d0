"""The header, VLRs and EVLRs of a LAS file, kept as bytes so that a copy is lossless."""

import struct
from dataclasses import dataclass, field
from datetime import date
from typing import BinaryIO

import laspy
import numpy as np

# The public header block of LAS 1.4. Earlier versions have a prefix of it; 1.5 appends fields.
HEADER_DTYPE = np.dtype(
    [
        ("signature", "S4"),
        ("file_source_id", "<u2"),
        ("global_encoding", "<u2"),
        ("project_id", "V16"),
        ("major_version", "u1"),
        ("minor_version", "u1"),
        ("system_identifier", "S32"),
        ("generating_software", "S32"),
        ("creation_date", "<u2", 2),
        ("header_size", "<u2"),
        ("point_offset", "<u4"),
        ("vlr_count", "<u4"),
        ("point_format", "u1"),
        ("record_size", "<u2"),
        ("legacy_point_count", "<u4"),
        ("legacy_return_counts", "<u4", 5),
        ("scales", "<f8", 3),
        ("offsets", "<f8", 3),
        ("max_min", "<f8", (3, 2)),
        ("waveform_offset", "<u8"),
        ("evlr_offset", "<u8"),
        ("evlr_count", "<u4"),
        ("point_count", "<u8"),
        ("return_counts", "<u8", 15),
    ]
)
INTERNAL_WAVEFORM_BIT, EXTERNAL_WAVEFORM_BIT, WKT_BIT = 0x02, 0x04, 0x10
COMPRESSED_BIT = 0x80
MAX_VLR_SIZE = 65_535
_MAX_RECORD_COUNT = 65_535  # of VLRs, and of EVLRs
_MAX_LOADED_EVLR_SIZE = 1 << 20
_MAX_COORDINATE = 1e100
_POINT_FORMAT_MASK = 0x3F
_HEADER_SIZES = 227, 227, 227, 235, 375, 375  # by minor version
_VLR_HEADER, _EVLR_HEADER = struct.Struct("<H16sHH32s"), struct.Struct("<H16sHQ32s")
PROJECTION_USER_ID, PC3D_USER_ID = b"LASF_Projection", b"pc3d"
_INTERPRETED_USER_IDS = PROJECTION_USER_ID, b"liblas", PC3D_USER_ID
EXTRA_BYTES_KEY = b"LASF_Spec", 4


@dataclass(frozen=True)
class Vlr:
    """A VLR or an EVLR.

    Attributes:
        data: the payload; empty for an EVLR that pc3d only copies, which may be gigabytes.
        file_range: the bytes that an EVLR occupies in its file, header included.
    """

    user_id: bytes
    record_id: int
    data: bytes
    description: bytes = b""
    reserved: int = 0
    file_range: range = range(0)

    @property
    def key(self) -> tuple[bytes, int]:
        return self.user_id.partition(b"\0")[0].rstrip(), self.record_id

    def to_bytes(self) -> bytes:
        fields = self.reserved, self.user_id, self.record_id, len(self.data), self.description
        return _VLR_HEADER.pack(*fields) + self.data


@dataclass
class LasFileHeader:
    """The public header block and the records before and after the points.

    Attributes:
        fields: a 0-d array of `HEADER_DTYPE`; zero where the version lacks a field.
        user_bytes: between the public header block and the VLRs.
        padding: between the VLRs and the points.
        trailer_range: the bytes after the points, which hold EVLRs and waveform packets.
    """

    fields: np.ndarray
    user_bytes: bytes = b""
    vlrs: list[Vlr] = field(default_factory=list)
    padding: bytes = b""
    evlrs: list[Vlr] = field(default_factory=list)
    trailer_range: range = range(0)

    def get_integer(self, name: str) -> int:
        return int(self.fields[name])

    @property
    def point_format_id(self) -> int:
        return self.get_integer("point_format") & _POINT_FORMAT_MASK

    @property
    def is_compressed(self) -> bool:
        return self.get_integer("point_format") > _POINT_FORMAT_MASK

    @property
    def point_count(self) -> int:
        """Some writers of LAS 1.4 fill only one of its two counts."""
        return max(self.get_integer("point_count"), self.get_integer("legacy_point_count"))

    def find_payloads(self, user_id: bytes, record_id: int) -> list[bytes]:
        return [vlr.data for vlr in self.vlrs + self.evlrs if vlr.key == (user_id, record_id)]

    def find_user_payloads(self, user_id: bytes) -> list[bytes]:
        """Return the payloads of the VLRs and EVLRs of `user_id`, with any record id."""
        return [vlr.data for vlr in self.vlrs + self.evlrs if vlr.key[0] == user_id]

    def to_bytes(self) -> bytes:
        """Return the bytes before the points, and update the fields that describe their layout."""
        block_size = self.get_integer("header_size") - len(self.user_bytes)
        body = b"".join([self.user_bytes, *(vlr.to_bytes() for vlr in self.vlrs), self.padding])
        self.fields["vlr_count"] = len(self.vlrs)
        self.fields["point_offset"] = block_size + len(body)
        return self.fields.tobytes()[:block_size] + body


def create_header(point_format_id: int) -> LasFileHeader:
    """Return a LAS 1.4 header with no records, for a point format from 6 on."""
    fields, today = np.zeros((), HEADER_DTYPE), date.today().timetuple()
    for name, value in {
        "signature": b"LASF",
        "global_encoding": WKT_BIT,  # these point formats require it
        "major_version": 1,
        "minor_version": 4,
        "system_identifier": b"OTHER",
        "generating_software": b"pc3d",
        "creation_date": (today.tm_yday, today.tm_year),
        "header_size": HEADER_DTYPE.itemsize,
        "point_format": point_format_id,
        "record_size": laspy.PointFormat(point_format_id).size,
    }.items():
        fields[name] = value
    return LasFileHeader(fields)


def read_header(stream: BinaryIO, file_size: int) -> LasFileHeader:
    """Parse a file from its start. Raise ValueError if a field contradicts the file size or another field."""
    block = stream.read(HEADER_DTYPE.itemsize)
    if len(block) < _HEADER_SIZES[0]:
        raise ValueError(f"{file_size} bytes, and the header alone needs {_HEADER_SIZES[0]}")
    (major, minor), (header_size, point_offset) = block[24:26], struct.unpack_from("<HI", block, 94)
    if major != 1 or minor >= len(_HEADER_SIZES):
        raise ValueError(f"version {major}.{minor}; expected 1.0 to 1.5")
    # Some writers declare 1.3 and omit its only new field.
    block_size = 227 if minor == 3 and header_size < 235 else _HEADER_SIZES[minor]
    if not block_size <= header_size <= point_offset <= file_size:
        raise ValueError(
            f"header size {header_size:,} and point offset {point_offset:,} "
            f"in a LAS 1.{minor} file of {file_size:,} bytes"
        )
    padded_block = bytearray(block[:block_size].ljust(HEADER_DTYPE.itemsize, b"\0"))
    stream.seek(block_size)
    fields = np.frombuffer(padded_block, HEADER_DTYPE).reshape(())
    header = LasFileHeader(fields, stream.read(header_size - block_size))
    _validate_point_layout(header)
    header.vlrs = _read_records(stream, header.get_integer("vlr_count"), point_offset, _VLR_HEADER)
    header.padding = stream.read(point_offset - stream.tell())
    _read_trailer(stream, header, file_size)
    return header


def _validate_point_layout(header: LasFileHeader) -> None:
    if (format_id := header.point_format_id) not in laspy.supported_point_formats():
        raise ValueError(f"point format {format_id}; expected 0 to 10")
    record_size, min_size = header.get_integer("record_size"), laspy.PointFormat(format_id).size
    if record_size < min_size:
        raise ValueError(f"record length {record_size}; point format {format_id} needs {min_size}")
    scales, offsets = header.fields["scales"], header.fields["offsets"]
    # Writers that derive the scale from the extent give a flat axis a scale of zero.
    is_flat = np.equal(*header.fields["max_min"].T)
    is_finite = (np.abs([scales, offsets]) < _MAX_COORDINATE).all()
    if header.point_count and not (is_finite and ((scales != 0) | is_flat).all()):
        raise ValueError(f"scales {scales.tolist()}, offsets {offsets.tolist()}")


def _read_records(stream: BinaryIO, record_count: int, end_offset: int, layout: struct.Struct) -> list[Vlr]:
    """Read `record_count` VLRs or EVLRs, which must end by the offset `end_offset`."""
    is_extended, records = layout is _EVLR_HEADER, []
    record_type = "EVLR" if is_extended else "VLR"
    if record_count > _MAX_RECORD_COUNT:
        raise ValueError(f"the header declares {record_count:,} {record_type}s, limit {_MAX_RECORD_COUNT:,}")
    for index in range(record_count):
        if (start := stream.tell()) + layout.size > end_offset:
            if not is_extended and index == record_count - 1:
                break  # decompressors that remove the LASzip VLR may leave it in the count
            raise ValueError(f"the header declares {record_count:,} {record_type}s, found {index:,}")
        reserved, user_id, record_id, size, description = layout.unpack(stream.read(layout.size))
        if (stop := start + layout.size + size) > end_offset:
            raise ValueError(f"{record_type} {index} declares {size:,} bytes, which end after {end_offset:,}")
        key = Vlr(user_id, record_id, b"").key
        is_loaded = not is_extended or key[0] in _INTERPRETED_USER_IDS or key == EXTRA_BYTES_KEY
        if is_loaded and size > _MAX_LOADED_EVLR_SIZE:
            raise ValueError(f"{record_type} {index} has {size:,} bytes, limit {_MAX_LOADED_EVLR_SIZE:,}")
        data, file_range = stream.read(size * is_loaded), range(start, stop if is_extended else 0)
        records.append(Vlr(user_id, record_id, data, description, reserved, file_range))
        stream.seek(stop)
    return records


def _read_trailer(stream: BinaryIO, header: LasFileHeader, file_size: int) -> None:
    min_offset = header.get_integer("point_offset")
    if not header.is_compressed:
        min_offset += header.point_count * header.get_integer("record_size")
    if min_offset > file_size:
        raise ValueError(
            f"the header declares {header.point_count:,} points, which end at byte {min_offset:,} of {file_size:,}"
        )
    start = file_size
    if evlr_count := header.get_integer("evlr_count"):
        if not min_offset <= (start := header.get_integer("evlr_offset")) <= file_size:
            raise ValueError(f"EVLR offset {start:,}; expected {min_offset:,} to {file_size:,}")
        stream.seek(start)
        header.evlrs = _read_records(stream, evlr_count, file_size, _EVLR_HEADER)
    # LAS 1.3 does not count the waveform record, and programs that drop it leave its offset stale.
    if min_offset <= (waveform_offset := header.get_integer("waveform_offset")) < file_size:
        stream.seek(waveform_offset + 2)
        has_internal_flag = header.get_integer("global_encoding") & INTERNAL_WAVEFORM_BIT
        if has_internal_flag or stream.read(9) == b"LASF_Spec":
            start = min(start, waveform_offset)
    header.trailer_range = range(start, file_size)
