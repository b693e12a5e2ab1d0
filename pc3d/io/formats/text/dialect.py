"""Detection of a text table's dialect, header and units from a sample of its lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pc3d.core.errors import InputError, NoCloudError
from pc3d.io.formats.common import header_units
from pc3d.io.formats.common.normalization import SPREADSHEET_ERRORS
from pc3d.io.formats.text.column_inference import infer_column_names
from pc3d.io.formats.text.column_option import COLUMNS_HINT, apply_columns
from pc3d.io.formats.text.header_names import find_axis_indices, normalize_names, split_unit
from pc3d.io.formats.text.parser import MAX_ROW_VALUES, MISSING_VALUES, WHITESPACE

# Lossless, so that a column name in another encoding is written back byte for byte.
CODEC = ("utf-8", "surrogateescape")
_HEAD_BYTES = 1 << 16
_WINDOW_COUNT, _WINDOW_ROWS, _HEAD_ROWS = 32, 20, 400
_DIALECTS = [(delimiter, decimal) for delimiter in (";", "\t", "|", WHITESPACE, ",") for decimal in ".,"]
_NUMBER = r"[-+]?(?:(?:\d++{0}?\d*+|{0}\d++)(?:e[-+]?\d++)?|nan|inf|infinity)"
_NUMBERS = {decimal: re.compile(_NUMBER.format(re.escape(decimal)), re.I | re.ASCII) for decimal in ".,"}
_COMMENT_PREFIXES = ("#", "//", "%")
# ESRI and GRASS grids have two such lines.
_RASTER_HEADER = re.compile(r"\s*+(?:(?:ncols|nrows)\s++\d|(?:north|rows): *+[-\d])", re.I)
_COLUMN_KEYWORD = re.compile(
    r"(.*[\W_])?([xyz]|id|index|time|timestamp|range|azimuth|ring|intensity|easting|northing)"
    r"([\W_].*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TextDialect:
    """The dialect and the columns of a text table.

    Attributes:
        names: of the columns; distinct, without units, and x, y and z for the coordinates.
        header_names: the column names to write: the header's, as renamed by the `columns` option.
        preamble_lines: the lines before the first row, with their line ends.
        header_index: of the header row in `preamble_lines`.
        units: of x, y and z, as keys of `UNIT_METRES`; None if the file declares none.
        row_bytes: the mean length of a row.
    """

    delimiter: str
    decimal: str
    names: list[str]
    header_names: list[str]
    preamble_lines: list[bytes]
    header_index: int | None
    units: list[str] | None
    row_bytes: int

    @classmethod
    def from_file(cls, path: Path, columns: str | None = None, read_units: bool = True) -> TextDialect:
        """Detect the dialect of `path`, or raise InputError if it is ambiguous.

        Args:
            columns: the value of the `columns` option.
            read_units: whether to parse the declared units. If False, `units` is None.
        """
        raw_lines = _read_head(path)
        lines = [_decode_line(line) for line in raw_lines]
        _reject_raster(path, lines)
        delimiter, decimal = _detect_dialect(lines)
        rows = [_split_fields(line, delimiter) for line in lines]
        first_row_index, column_count = _find_first_row(rows, decimal)
        if column_count > MAX_ROW_VALUES:
            raise InputError(
                f"{path}: {column_count:,} columns exceed the limit of {MAX_ROW_VALUES:,}; save one point per row"
            )
        # A delimiter at the end of each row adds a column that the header may omit.
        has_trailing_delimiter = column_count > 0 and not rows[first_row_index][-1]
        header_index, header_names = _find_header(
            path, lines[:first_row_index], delimiter, column_count, has_trailing_delimiter, columns
        )
        if header_names is None and not column_count:
            raise NoCloudError(
                f"{path}: not a table of points: no line in the first {_HEAD_BYTES >> 10} KiB has "
                "x, y and z; check its type"
            )
        if header_names is None and _is_numbered_header(rows[first_row_index : first_row_index + 20], delimiter):
            header_index, first_row_index = first_row_index, first_row_index + 1
        elif header_index is not None:
            indices = range(header_index + 1, first_row_index)
            incomplete_indices = (index for index in indices if _is_incomplete_row(rows[index], column_count, decimal))
            first_row_index = next(incomplete_indices, first_row_index)
        preamble = raw_lines[:first_row_index]
        row_bytes = sum(map(len, raw_lines[first_row_index:])) // max(len(lines) - first_row_index, 1) or 1

        if columns is not None:
            header_names = apply_columns(path, columns, header_names, column_count or len(header_names or ()))
        elif header_names is None:
            _reject_split_numbers(path, rows[first_row_index:], delimiter)
            sample_rows = _sample_rows(path, rows[first_row_index:], sum(map(len, preamble)), row_bytes, delimiter)
            sample = _parse_numbers([row for row in sample_rows if len(row) == column_count], decimal)
            # pandas leaves the header of its index empty.
            index_count = int(header_index is not None and not rows[header_index][0])
            sample = sample.reshape(-1, column_count)[:, index_count:]
            header_names = [""] * index_count + infer_column_names(path, sample)
        declarations = _find_units(lines[:first_row_index], delimiter, header_index, header_names)
        header_units.reject_angles(path, [text for texts in declarations for text in texts])
        units = header_units.resolve_units(path, declarations) if read_units else None
        names = normalize_names(header_names)
        return cls(delimiter, decimal, names, header_names, preamble, header_index, units, row_bytes)


def _read_head(path: Path) -> list[bytes]:
    """Return the complete lines in the first `_HEAD_BYTES` of the file."""
    with path.open("rb") as stream:
        prefix = stream.read(_HEAD_BYTES + 1)
    if b"\0" in prefix[:1024]:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8, or check its type")
    prefix = prefix if b"\n" in prefix else prefix.replace(b"\r", b"\n")
    return prefix.splitlines(keepends=True)[: None if len(prefix) <= _HEAD_BYTES else -1]


def _reject_raster(path: Path, lines: list[str]) -> None:
    if sum(bool(_RASTER_HEADER.match(line)) for line in lines[:8]) > 1 or "DSAA" in lines[:1]:
        raise NoCloudError(
            f"{path}: an ASCII raster grid, not a table of points; convert it with gdal_translate -of XYZ"
        )


def _decode_line(line: bytes) -> str:
    return line.decode(*CODEC).removeprefix("\ufeff").rstrip("\r\n")


def _sample_rows(
    path: Path, head_rows: list[list[str]], start_offset: int, row_bytes: int, delimiter: str
) -> list[list[str]]:
    """Return runs of rows from all parts of the file, whose head may cover one scan line only."""
    file_size, window_bytes = path.stat().st_size, (_WINDOW_ROWS + 1) * row_bytes
    if file_size <= _HEAD_BYTES and len(head_rows) <= 2 * _HEAD_ROWS:
        return head_rows
    rows = head_rows[:_HEAD_ROWS]
    start_offset += (len(rows) + _WINDOW_ROWS) * row_bytes
    with path.open("rb") as stream:
        for offset in range(start_offset, file_size, max((file_size - start_offset) // _WINDOW_COUNT, window_bytes)):
            stream.seek(offset)
            lines = stream.read(min(window_bytes, _HEAD_BYTES)).splitlines()[1:-1]
            rows += [_split_fields(_decode_line(line), delimiter) for line in lines]
    return rows


def _split_fields(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        text = line.replace("\t", " ").strip() if delimiter == WHITESPACE else line
        fields = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    else:
        fields = line.split(None if delimiter == WHITESPACE else delimiter)
    return [field.strip() for field in fields]


def _parse_numbers(rows: list[list[str]], decimal: str) -> np.ndarray:
    """Return the rows other than comments as a flat float array, with NaN for non-numeric fields."""
    is_number = _NUMBERS[decimal].fullmatch
    fields = (field for row in rows if not _is_comment(row) for field in row)
    return np.array([float(text.replace(",", ".")) if is_number(text) else np.nan for text in fields])


def _is_comment(row: list[str]) -> bool:
    return bool(row) and row[0].startswith(_COMMENT_PREFIXES) and row[0] not in SPREADSHEET_ERRORS


def _select_numbers(row: list[str], decimal: str) -> list[str]:
    """Return the numeric fields of `row`; empty if it cannot be a row of points."""
    numbers = list(filter(_NUMBERS[decimal].fullmatch, row))
    return numbers if len(numbers) >= 3 and not _is_comment(row) else []


def _detect_dialect(lines: list[str]) -> tuple[str, str]:
    """Return the delimiter and decimal mark that leave the fewest digits outside numbers."""
    lines = [line for line in lines if line.strip()]
    lines = lines[:40] + lines[40 :: len(lines) // 40 + 1]

    def count_digits(delimiter: str, decimal: str) -> int:
        numbers = (_select_numbers(_split_fields(line, delimiter), decimal) for line in lines)
        return len(re.sub(r"\D+", "", "".join(map("".join, numbers))))

    def has_header(dialect: tuple[str, str]) -> bool:
        return any(find_axis_indices(_split_fields(line, dialect[0])) for line in lines[:5])

    counts = {dialect: count_digits(*dialect) for dialect in _DIALECTS}
    best_dialects = [dialect for dialect in _DIALECTS if counts[dialect] == max(counts.values())]
    return max(best_dialects, key=has_header) if len(best_dialects) > 1 else best_dialects[0]


def _find_first_row(rows: list[list[str]], decimal: str) -> tuple[int, int]:
    """Return the index and the field count of the first row of points; count 0 if there is none."""
    column_counts: Counter[int] = Counter()
    for row in rows:
        if _select_numbers(row, decimal):
            column_counts[len(row)] += 1
            if column_counts[len(row)] == 100:
                break
    for column_count, _ in column_counts.most_common(1):
        for index, row in enumerate(rows):
            # A title may have three numbers too, and a malformed row must not be parsed as a title.
            fields = list(filter(None, row))
            is_numeric = len(fields) > 1 and all(map(_NUMBERS[decimal].fullmatch, fields))
            if is_numeric or (len(row) == column_count and _select_numbers(row, decimal)):
                return index, column_count
    return len(rows), 0


def _is_incomplete_row(row: list[str], column_count: int, decimal: str) -> bool:
    """Return whether a line below the header is a point with missing values, not a unit row or count."""
    is_value = [
        bool(_NUMBERS[decimal].fullmatch(field)) or field in MISSING_VALUES for field in row[1:] if field != "-"
    ]
    has_unit = any(map(header_units.parse_unit, row[1:]))
    return len(row) == column_count and any(is_value) and not (has_unit or _is_comment(row))


def _split_header_line(line: str, delimiter: str, column_count: int) -> list[str]:
    """Return the column names in `line`, given that the rows have `column_count` fields."""
    line = re.sub(r"^(columns|fields|format) ?[:=] *", "", line.lstrip(" #/%"), flags=re.I)
    header_names = _split_fields(line, delimiter)
    if len(header_names) < 3 or (delimiter == WHITESPACE and "," in line):
        # A header in a comment may have its own delimiter.
        delimiter = next((candidate for candidate in ",;" if line.count(candidate) > 1), WHITESPACE)
        header_names = _split_fields(line, delimiter)
    if delimiter == WHITESPACE:
        words, header_names = header_names, []
        for word in words:
            if header_names and word.startswith(("(", "[")):
                header_names[-1] += word
            elif header_names and (
                re.search(r"[(\[][^()\[\]]*$", header_names[-1][-100:])
                or (len(words) > column_count > 0 and header_units.parse_unit(word))
            ):
                header_names[-1] += f"_{word}"
            else:
                header_names.append(word)
    return header_names[:column_count] if column_count and not any(header_names[column_count:]) else header_names


def _find_header(
    path: Path,
    preamble: list[str],
    delimiter: str,
    column_count: int,
    has_trailing_delimiter: bool,
    columns: str | None,
) -> tuple[int | None, list[str] | None]:
    """Return the index and the names of the header row in `preamble`, or (None, None)."""
    mismatched_header, unrecognised_header = None, None
    for index in reversed(range(len(preamble))):
        line = preamble[index]
        header_names = _split_header_line(line, delimiter, column_count)
        if not 3 <= len(header_names) <= MAX_ROW_VALUES or any(map(_NUMBERS["."].fullmatch, header_names)):
            continue
        header_names += [""] * (has_trailing_delimiter and len(header_names) == column_count - 1)
        is_comment = line.lstrip().startswith(_COMMENT_PREFIXES)
        if axis_indices := find_axis_indices(header_names):
            if column_count in (0, len(header_names)):
                return index, header_names
            # A comment such as "x y z of the north face" only confirms the default.
            if not is_comment or axis_indices != [0, 1, 2]:
                mismatched_header = index, header_names
        elif len(header_names) >= column_count > 0 and not _is_unit_row(header_names):
            is_named = (
                len(header_names) == column_count and all(header_names[1:-1]) and ": " not in "".join(header_names)
            )
            if is_named or not is_comment:
                header_units.reject_angles(path, header_names if columns is None else [])
            # Words between spaces, or in a comment, are more often a title.
            is_prose = (is_comment or delimiter == WHITESPACE) and columns is None
            if is_named and (
                not is_prose or any(_COLUMN_KEYWORD.fullmatch(header_name[:99]) for header_name in header_names)
            ):
                unrecognised_header = unrecognised_header or (index, header_names)
    if mismatched_header and columns is None:
        raise InputError(
            f"{path}, line {len(preamble) + 1}: {column_count} values, under a header of "
            f"{len(mismatched_header[1])} names; use another separator if numbers have decimal commas, or "
            f"{COLUMNS_HINT}"
        )
    if unrecognised_header and columns is None:
        raise InputError(
            f"{path}: its header {[name[:40] for name in unrecognised_header[1][:30]]} does not identify x, "
            "y and z; pass --columns x=NAME,y=NAME,z=NAME, or rename those columns"
        )
    return unrecognised_header or (None, None)


def _is_unit_row(fields: list[str]) -> bool:
    return sum(header_units.parse_unit(field) is not None for field in fields) >= 3


def _is_numbered_header(rows: list[list[str]], delimiter: str) -> bool:
    """Return whether the first of `rows` is 0,1,2,..., as pandas names the columns of an array."""
    names = rows[0] if rows[0][0] else rows[0][1:]
    is_numbered = names == [str(index) for index in range(max(len(names), 3))]
    has_floats = len(rows) > 1 and all("." in "".join(row) for row in rows[1:] if any(row))
    return is_numbered and delimiter != WHITESPACE and (has_floats or not rows[0][0])


def _find_units(
    preamble: list[str], delimiter: str, header_index: int | None, header_names: list[str]
) -> list[list[str]]:
    """Return the unit text of x, y and z for each declaration in the header and `preamble`."""
    axis_indices = find_axis_indices(header_names)
    declarations = [[split_unit(header_names[index])[1] for index in axis_indices]]
    for index, line in enumerate(preamble):
        if index == header_index:
            continue
        fields = _split_fields(line.lstrip(" #/%"), delimiter)
        is_below_header = header_index is not None and index > header_index
        if _is_unit_row(fields) or (is_below_header and not _is_comment([line.strip()])):
            declarations.append(header_units.parse_unit_row(fields, axis_indices))
        if not _is_unit_row(fields):
            declarations += header_units.parse_unit_comment(line)
    return declarations


def _reject_split_numbers(path: Path, rows: list[list[str]], delimiter: str) -> None:
    """With commas as both delimiter and decimal mark, x y z would be parsed as six integers."""
    rows = [row for row in rows if len(row) >= 6]
    if delimiter != "," or not rows or any("." in field for row in rows for field in row):
        return
    if all(field.isdigit() for row in rows for field in row[1:6:2]):
        raise InputError(
            f"{path}: its commas may be separators or decimal commas; separate the values with "
            f"semicolons, or {COLUMNS_HINT}"
        )
