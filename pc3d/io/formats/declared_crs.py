"""The CRS or length unit that an E57 file, or a comment in a PLY or PCD header, declares."""

import re
from collections.abc import Iterable

import numpy as np

from pc3d.core.errors import InputError
from pc3d.io.formats.common import header_units
from pc3d.io.formats.common.base import CloudReader

_CRS_KEYWORD = re.compile(
    r"(?i)(crs|srs|wkt|epsg|proj(4|ection)?|coordinate[ _]?(reference[ _]?)?system"
    r"|spatial[ _]?reference)(\b|_)"
)
_CRS_DEFINITION = re.compile(
    r"(\b(PROJ|GEOG|GEOC|GEOD|COMPD|COMPOUND|BOUND|LOCAL|ENG|VERT)_?CR?S\s*\[|\+proj=|urn:ogc:).*", re.DOTALL
)
_EPSG_CODE = re.compile(r"(?i)epsg[ _]?(?:code)?[\s:=]*([1-9]\d*(?:\+\d+)?)")
_UNIT_KEYWORD = re.compile(r"(?i)unit|coord|xyz")
_SAMPLE_ROW_COUNT = 1000


def find_crs_definition(text: str) -> str | None:
    """Return the WKT, PROJ string or EPSG code in `text`; None for free text such as "local"."""
    if definition := _CRS_DEFINITION.search(text):
        return definition[0]
    code = _EPSG_CODE.search(text)
    return f"EPSG:{code[1]}" if code else None


def apply_crs(reader: CloudReader, definition: str, source: str) -> float | None:
    """Set the unit of `reader` by a CRS, and return the CRS's metres per stored unit of x and y.

    Args:
        source: the part of the file that holds `definition`, as a noun phrase.
    """
    from pc3d.io.formats.las.crs import parse_crs, resolve_units

    crs, override = parse_crs(definition), reader.metres_per_unit[0] if reader.unit_source else None
    position = _find_first_position(reader)
    units = resolve_units(reader.path, crs, source, np.array([position, position]), override)
    reader.metres_per_unit, reader.unit_source = np.array(units.metres_per_unit), units.source
    return crs.horizontal_unit


def apply_comment_units(reader: CloudReader, comments: Iterable[bytes]) -> None:
    """Set the unit of `reader` by comments such as "crs: EPSG:2227" or "units mm"."""
    has_override, definition, declarations = reader.unit_source is not None, None, []
    for comment in comments:
        # Keywords and units are ASCII. Other bytes occur only in names, which stay distinct.
        text = comment.strip().decode(errors="backslashreplace")
        is_crs = _CRS_KEYWORD.match(text) or _CRS_DEFINITION.match(text)
        if is_crs and (candidate := find_crs_definition(text)):
            definition = definition or candidate
        elif _UNIT_KEYWORD.search(text) and not text.startswith("pc3d "):
            declarations += header_units.parse_unit_comment(text)
    crs_unit = definition and apply_crs(reader, definition, "the header's CRS comment")
    if has_override or not (units := header_units.resolve_units(reader.path, declarations)):
        return
    metres_per_unit = np.array([header_units.UNIT_METRES[unit] for unit in units])
    if not crs_unit:
        reader.metres_per_unit, reader.unit_source = metres_per_unit, "the header's unit comment"
    elif np.isclose(metres_per_unit[0], crs_unit, rtol=1e-4):
        reader.metres_per_unit[2] = metres_per_unit[2] if units[2] != units[0] else reader.metres_per_unit[2]
    else:
        raise InputError(
            f"{reader.path}: the header's unit comment ({units[0]}) contradicts its CRS ({crs_unit:g} m); pass --units"
        )


def _find_first_position(reader: CloudReader) -> np.ndarray:
    """Return the first stored position that is finite and not 0, 0, 0, if there is one."""
    for records in reader.read_chunks(_SAMPLE_ROW_COUNT):
        xyz = np.column_stack(reader.get_stored_axes(records)).astype(np.float64)
        if len(xyz := xyz[np.isfinite(xyz).all(axis=1) & xyz.any(axis=1)]):
            return xyz[0]
    return np.zeros(3)
