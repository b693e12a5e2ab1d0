"""The extra bytes of LAS point records, and the descriptors that name them."""

import struct
from dataclasses import dataclass, replace
from itertools import batched, count

import laspy
import numpy as np
from laspy.point.dims import DIMENSIONS_TO_TYPE, OLD_LASPY_NAMES

from pc3d.io.formats.common.columns import COLUMN_ALIASES
from pc3d.io.formats.las.header import EXTRA_BYTES_KEY, LasFileHeader, Vlr

# The attributes that have no standard LAS field, and are stored as extra dimensions.
EXTRA_ATTRIBUTES = [name for name in COLUMN_ALIASES if name not in ("xyz", "intensity", "rgb", "labels", "returns")]

_DESCRIPTOR = struct.Struct("<2xBB32s76xd16xd48x")  # type, options, name, scale, offset
_NAME_RANGE = slice(4, 36)
_SCALE_BIT, _OFFSET_BIT = 0x08, 0x10
# Data types 1 to 10. Types 11 to 20 are pairs of these, and 21 to 30 triples.
_DATA_TYPES = [np.dtype(f"<{code}") for code in "BbHhIiQqfd"]
# The size of undocumented bytes is stored in the options, where laspy takes 8 for the scale bit.
_MAX_UNDOCUMENTED_SIZE = 7
_SUPERSEDED_RECORD_ID = 7
_RESERVED_NAMES = {
    *("", "x", "y", "z"),
    *DIMENSIONS_TO_TYPE,
    *OLD_LASPY_NAMES,
    *laspy.PointFormat(5).dimension_names,
    *laspy.PointFormat(10).dimension_names,
}


@dataclass(frozen=True)
class ExtraDimension:
    """An extra dimension with its 192-byte descriptor. Arrays and undocumented bytes have a void `dtype`."""

    descriptor: bytes
    dtype: np.dtype

    @classmethod
    def from_descriptor(cls, descriptor: bytes) -> ExtraDimension:
        data_type, options = descriptor[2:4]
        if data_type == 0:
            return cls(descriptor, np.dtype(f"V{options}"))
        extra_count, type_index = divmod(data_type - 1, len(_DATA_TYPES))
        dtype = _DATA_TYPES[type_index]
        array_dtype = np.dtype(f"V{dtype.itemsize * (extra_count + 1)}")
        return cls(descriptor, array_dtype if extra_count else dtype)

    @classmethod
    def from_dtype(cls, name: str, dtype: np.dtype) -> ExtraDimension:
        is_void = dtype.kind == "V"
        data_type, options = (0, dtype.itemsize) if is_void else (_DATA_TYPES.index(dtype) + 1, 0)
        return cls(_DESCRIPTOR.pack(data_type, options, name.encode("latin-1"), 0, 0), dtype)

    @property
    def name(self) -> str:
        """The name as Latin-1, which maps each byte to a character and so preserves any encoding."""
        return self.descriptor[_NAME_RANGE].partition(b"\0")[0].decode("latin-1")

    def with_name(self, name: str) -> ExtraDimension:
        descriptor = bytearray(self.descriptor)
        descriptor[_NAME_RANGE] = struct.pack("32s", name.encode("latin-1"))
        return replace(self, descriptor=bytes(descriptor))


# In record order. The key is the name, or "name#index" if the name is ambiguous or the dimension is not scalar.
type ExtraDimensions = dict[str, ExtraDimension]


def parse_extra_dimensions(header: LasFileHeader) -> ExtraDimensions:
    """Return dimensions that cover all extra bytes, including those with no descriptor."""
    byte_count = header.get_integer("record_size") - laspy.PointFormat(header.point_format_id).size
    payloads, entries = header.find_payloads(*EXTRA_BYTES_KEY), []
    # Several records either continue each other or repeat each other.
    for payload in (b"".join(payloads), *reversed(payloads)):
        descriptors = [bytes(chunk) for chunk in batched(payload, _DESCRIPTOR.size, strict=False)]
        descriptors = [chunk for chunk in descriptors if len(chunk) == _DESCRIPTOR.size]
        candidates = [ExtraDimension.from_descriptor(descriptor) for descriptor in descriptors]
        described_size = sum(dimension.dtype.itemsize for dimension in candidates)
        if described_size <= byte_count and all(chunk[2] <= 30 for chunk in descriptors):
            entries, byte_count = candidates, byte_count - described_size
            break
    for start in range(0, byte_count, _MAX_UNDOCUMENTED_SIZE):
        dtype = np.dtype(f"V{min(_MAX_UNDOCUMENTED_SIZE, byte_count - start)}")
        entries.append(ExtraDimension.from_dtype(f"undocumented_{len(entries)}", dtype))
    dimensions: ExtraDimensions = {}
    for index, dimension in enumerate(entries):
        key = dimension.name
        if key in _RESERVED_NAMES or key in dimensions or "#" in key or dimension.dtype.kind == "V":
            key = f"{key}#{index}"
        dimensions[key] = dimension
    return dimensions


def store_extra_dimensions(header: LasFileHeader, dimensions: ExtraDimensions) -> None:
    """Replace the header's descriptors with one VLR, as the specification requires."""
    valid_descriptors = {entry.descriptor for entry in parse_extra_dimensions(header).values()}
    records = [vlr for vlr in header.vlrs + header.evlrs if vlr.key == EXTRA_BYTES_KEY]
    header.evlrs = [vlr for vlr in header.evlrs if vlr.key != EXTRA_BYTES_KEY]
    header.vlrs = [vlr for vlr in header.vlrs if vlr.key != EXTRA_BYTES_KEY]
    header.vlrs += [
        replace(vlr, record_id=_SUPERSEDED_RECORD_ID)
        for vlr in records
        if vlr.data and vlr.data[: _DESCRIPTOR.size] not in valid_descriptors
    ]
    if dimensions:
        template = records[0] if records else Vlr(*EXTRA_BYTES_KEY, b"", b"Extra Bytes Record")
        payload = b"".join(dimension.descriptor for dimension in dimensions.values())
        header.vlrs.append(replace(template, data=payload))


def resolve_name_conflicts(dimensions: ExtraDimensions, new_names: set[str]) -> None:
    """Rename each copied dimension that readers would confuse with one of `new_names`."""
    for key, dimension in dimensions.items():
        if key not in new_names and dimension.name in new_names:
            used_names = {entry.name for entry in dimensions.values()}
            names = (f"input_{dimension.name}_{number}" for number in count(2))
            dimensions[key] = dimension.with_name(next(name for name in names if name not in used_names))


def build_record_dtype(point_format_id: int, dimensions: ExtraDimensions) -> np.dtype:
    """Return the structured dtype of a point record: the standard fields, then `dimensions`."""
    extra_fields = [(key, dimension.dtype) for key, dimension in dimensions.items()]
    return np.dtype(laspy.PointFormat(point_format_id).dtype().descr + extra_fields)


def build_point_format(point_format_id: int, dimensions: ExtraDimensions) -> laspy.PointFormat:
    """Return laspy's point format with the scalar `dimensions`, which gives access to bit fields and scaled values."""
    point_format = laspy.PointFormat(point_format_id)
    for key, dimension in dimensions.items():
        if dimension.dtype.kind == "V":
            continue
        _, options, _, scale, offset = _DESCRIPTOR.unpack(dimension.descriptor)
        parameters = laspy.ExtraBytesParams(key, dimension.dtype)
        if options & (_SCALE_BIT | _OFFSET_BIT):
            parameters.scales = np.array([scale if options & _SCALE_BIT else 1.0])
            parameters.offsets = np.array([offset if options & _OFFSET_BIT else 0.0])
        point_format.add_extra_dimension(parameters)
    return point_format
