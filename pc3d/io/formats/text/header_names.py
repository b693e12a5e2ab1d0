"""Recognition of the coordinate columns in a header row, as exporters spell them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pc3d.core.attributes import COLOUR_COLUMNS
from pc3d.io.formats.common.header_units import parse_unit

MAX_NAME_LENGTH = 200  # a longer name is kept but not matched
# For each axis, its names in order of precedence.
_AXIS_NAMES = (
    "x easting eastings east e rechtswert ostwert",
    "y northing northings north n hochwert nordwert",
    "z elevation elev height up h altitude alt level rl höhe hoehe",
)
_AXES = {name: (axis, rank) for axis, names in enumerate(_AXIS_NAMES) for rank, name in enumerate(names.split())}
# Qualifiers with which an axis name still denotes a position, unlike those of normal_x, acc_x or x_error.
_QUALIFIER = (
    r"(?:position|pose?|points?|pt|p|coordinates?|coords?|cartesian|location|vertex|world|global"
    r"|local|map|utm|grid|ortho(?:metric)?|ellips(?:oid(?:al)?)?|field|scalar)"
)
_AXIS_PATTERN = re.compile(
    rf"(?P<prefix>(?:{_QUALIFIER}[\W_]*){{0,5}})(?P<axis>{'|'.join(_AXES)})"
    rf"(?P<suffix>1?(?:[\W_]*{_QUALIFIER})?)\.?"
)
# VTK writes one column for each component of an array: Points:0, Points_0, Points_m_XYZ:0.
_VTK_POINTS = re.compile(r"(?P<prefix>points?|coordinates|position|xyz)(?:_(?P<unit>[a-z]+)_xyz)?[:_ ](?P<axis>[012])")
_VTK_COLOUR = re.compile(r"(?:rgba?|colou?rs?)[:_ ]([012])")
_BRACKETED_UNIT = re.compile(r"([^()\[\]]*)[(\[](.*)[)\]]")


class _AxisColumn(NamedTuple):
    rank: tuple[bool, bool]  # lower is preferred
    name_rank: int
    column_index: int
    axis: int
    qualifier: str


def split_unit(header_name: str) -> tuple[str, str]:
    """Return a column's name and its unit text, which is empty if `header_name` has none."""
    if len(header_name) > MAX_NAME_LENGTH:
        return header_name, ""
    if match := _BRACKETED_UNIT.fullmatch(header_name):
        return match[1].strip(), match[2].strip()
    if match := _VTK_POINTS.fullmatch(header_name.lower()):
        return header_name, match["unit"] or ""
    for separator in re.finditer(r"[\W_]+", header_name):
        if separator.start() and parse_unit(unit := header_name[separator.end() :]):
            return header_name[: separator.start()], unit
    return header_name, ""


def find_axis_indices(header_names: Sequence[str]) -> list[int]:
    """Return the indices of x, y and z in `header_names`; empty if they are missing or ambiguous."""
    candidates = sorted(filter(None, map(_match_axis, header_names, range(len(header_names)), strict=True)))
    y_by_qualifier = {column.qualifier: column for column in reversed(candidates) if column.axis == 1}
    x_columns = [column for column in candidates if column.axis == 0 and column.qualifier in y_by_qualifier]
    if not x_columns:
        return []
    x_column = x_columns[0]
    if any(column.rank == x_column.rank and column.qualifier != x_column.qualifier for column in x_columns):
        return []  # such as world_x and local_x
    z_columns = [
        column
        for column in candidates
        if column.axis == 2 and (column.qualifier == x_column.qualifier or column.name_rank)
    ]
    if not z_columns:
        return []
    z_column = min(z_columns, key=lambda column: column.qualifier != x_column.qualifier)
    return [column.column_index for column in (x_column, y_by_qualifier[x_column.qualifier], z_column)]


def normalize_names(header_names: Sequence[str]) -> list[str]:
    """Return distinct names without units for `header_names`, with the coordinates named x, y and z."""
    axis_names = dict(zip(find_axis_indices(header_names), "xyz", strict=False))
    names, used_names = [], {"", *"xyz"}
    for index, header_name in enumerate(header_names):
        name = split_unit(header_name)[0].removeprefix("field.")  # as `rostopic echo -p` writes it
        if match := _VTK_COLOUR.fullmatch(name.lower()):
            name = COLOUR_COLUMNS[int(match[1])]
        if name in used_names or name.lower() in ("x", "y", "z"):
            name = get_default_name(index)
        while name in used_names:
            name += "_"
        used_names.add(name)
        names.append(axis_names.get(index, name))
    return names


def get_default_name(index: int) -> str:
    """Return the name of the unnamed column at `index`."""
    return f"column_{index + 1}"


def _match_axis(header_name: str, index: int) -> _AxisColumn | None:
    if len(header_name) > MAX_NAME_LENGTH:
        return None
    name = split_unit(header_name)[0]
    if match := _VTK_POINTS.fullmatch(name.lower()):
        return _AxisColumn((True, False), 0, index, int(match["axis"]), match["prefix"])
    if not (match := _AXIS_PATTERN.fullmatch(name.lower())):
        return None
    axis, name_rank = _AXES[match["axis"]]
    qualifier = re.sub(r"[\W_]", "", match["prefix"] + match["suffix"])
    return _AxisColumn((bool(qualifier), name_rank > 0), name_rank, index, axis, qualifier)
