"""The `columns` option, which renames the columns of a text table or an unnamed array."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from pc3d.core.errors import InputError
from pc3d.io.formats.common.columns import COLUMN_ALIASES
from pc3d.io.formats.common.header_units import reject_angles
from pc3d.io.formats.text.header_names import find_axis_indices, get_default_name, normalize_names, split_unit

SKIP = "_"
COLUMNS_HINT = "pass --columns with the columns in order and _ to skip one, such as _,x,y,z"
_ATTRIBUTE_NAMES = {name for aliases in COLUMN_ALIASES.values() for alias in aliases for name in alias.split()}


def parse_columns(columns: str) -> list[str] | dict[str, str]:
    """Return the names in order, or a mapping of name to source column for NAME=COLUMN items."""
    items = [item.strip() for item in columns.split("," if "," in columns else None)]
    pairs = [[token.strip() for token in item.split("=", 1)] for item in items]
    if not items or not all(map(all, pairs)) or len(set(map(len, pairs))) > 1:
        raise InputError(
            f"invalid --columns {columns!r}; expected names in order, such as _,x,y,z,intensity, "
            "or NAME=COLUMN pairs, such as x=East,y=North,z=Level"
        )
    names = [pair[0].lower() for pair in pairs if pair[0] != SKIP]
    if len(set(names)) < len(names):
        raise InputError(f"invalid --columns {columns!r}: a name is repeated; use _ to skip")
    return items if len(pairs[0]) == 1 else {pair[0]: pair[1] for pair in pairs}


def apply_columns(path: Path, columns: str, header_names: Sequence[str] | None, column_count: int) -> list[str]:
    """Return a header that declares what `columns` does, given the file's `header_names` if any."""
    selection = parse_columns(columns)
    old_header = list(header_names or map(get_default_name, range(column_count)))
    old_axes = find_axis_indices(old_header)
    if isinstance(selection, dict):
        renames = {_find_column(path, old_header, value): name for name, value in selection.items()}
        if len(renames) < len(selection):
            raise InputError(f"{path}: --columns {columns!r} selects one column twice")
    else:
        renames = _resolve_name_list(path, selection, old_header, old_axes)

    new_header = old_header.copy()
    new_names = {split_unit(name)[0].lower() for name in renames.values()}
    replaces_axes = bool(find_axis_indices(list(renames.values())))
    for index, old_name in enumerate(normalize_names(old_header)):
        old_name, name = old_name.lower().removeprefix("scalar_"), renames.get(index)
        if name not in (None, SKIP):
            unit = "" if split_unit(name)[1] else split_unit(old_header[index])[1]
            new_header[index] = f"{name}[{unit}]" if unit else name
            _reject_misspelling(path, split_unit(name)[0].lower())
        elif (
            old_name in new_names
            or (name == SKIP and old_name.replace(" ", "_") in _ATTRIBUTE_NAMES)
            or (replaces_axes and index in old_axes)
        ):
            new_header[index] = f"input_{old_header[index]}"
    if not (axis_indices := find_axis_indices(new_header)):
        raise InputError(f"{path}: --columns {columns!r} does not name x, y and z; add them")
    reject_angles(path, [old_header[index] for index in axis_indices])
    return new_header


def _resolve_name_list(path: Path, names: list[str], header_names: list[str], header_axes: list[int]) -> dict[int, str]:
    """Return the new name of each column index, for a list of header names or of new names."""
    axis_indices = find_axis_indices(names)
    header_indices = [_search_header(header_names, name) for name in names]
    is_subset = len(names) >= 3 and None not in header_indices
    if is_subset and (not axis_indices or len(names) < len(header_names)):
        new_names = names if axis_indices else [*"xyz", *names[3:]]
        pairs = zip(names, new_names, strict=True)
        return {_find_column(path, header_names, old_name): new_name for old_name, new_name in pairs}
    if len(names) > len(header_names):
        raise InputError(f"{path}: --columns lists {len(names)} columns, but the table has {len(header_names)}")
    # One option covers a whole directory, whose tables may differ.
    if header_axes and axis_indices and set(header_axes) != set(axis_indices):
        raise InputError(
            f"{path}: --columns contradicts the header, which has the coordinates in columns "
            f"{[index + 1 for index in header_axes]}; omit it, or use x=COLUMN,y=COLUMN,z=COLUMN"
        )
    return dict(enumerate(names))


def _search_header(header_names: list[str], name: str) -> int | None:
    for spellings in header_names, [split_unit(title)[0] for title in header_names]:
        for candidates, key in (spellings, name), (list(map(str.lower, spellings)), name.lower()):
            if key in candidates:
                return candidates.index(key)
    return None


def _find_column(path: Path, header_names: list[str], column: str) -> int:
    """Return the index of `column`, which is a header name or a number from 1."""
    index = _search_header(header_names, column)
    if index is None:
        index = _search_header([str(number + 1) for number in range(len(header_names))], column)
    if index is None:
        raise InputError(
            f"{path}: --columns selects {column!r}, which is neither a number from 1 to "
            f"{len(header_names)} nor one of {header_names[:30]}"
        )
    return index


def _reject_misspelling(path: Path, name: str) -> None:
    """Any name is allowed, so a misspelt attribute would be dropped silently."""
    for match in get_close_matches(name, _ATTRIBUTE_NAMES, 1, 0.85):
        if match not in name:
            raise InputError(f"{path}: --columns names {name!r}; use {match!r}, or _ to skip it")
