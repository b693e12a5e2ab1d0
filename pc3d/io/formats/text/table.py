"""Text tables: .xyz, .csv, .pts, .txt and .asc, and Semantic3D's .labels files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from pc3d.core.attributes import COLOUR_COLUMNS
from pc3d.core.errors import InputError
from pc3d.core.files import check_input_file
from pc3d.io.formats.common import sidecars
from pc3d.io.formats.common.base import WriteChunk, WriteRequest
from pc3d.io.formats.common.columns import (
    COLUMN_ALIASES,
    CONFIDENCE,
    LABEL,
    NOISE_CODE,
    TableReader,
    build_output_columns,
    find_columns,
    find_las_columns,
    map_normalized_names,
    rename_input_column,
)
from pc3d.io.formats.common.header_units import UNIT_METRES
from pc3d.io.formats.common.normalization import SPREADSHEET_ERRORS, AttributeNormalizer, Columns
from pc3d.io.formats.common.sidecars import SidecarLabelReader
from pc3d.io.formats.declared_crs import apply_comment_units, find_crs_definition
from pc3d.io.formats.text.arrow_strings import format_numbers, import_compute, join_fields, quote_fields, split_lines
from pc3d.io.formats.text.column_inference import can_omit_names
from pc3d.io.formats.text.dialect import CODEC, TextDialect
from pc3d.io.formats.text.header_names import split_unit
from pc3d.io.formats.text.parser import WHITESPACE, RowParser, count_lines, read_line_blocks
from pc3d.io.formats.text.total_row import MAX_SPREADSHEET_ROWS, has_total_row

_NON_ROW_PATTERN = r"^[\s,;|\"\x1a]*$|^\s*(#|//|%)"  # an empty line, only delimiters, or a comment
_ERROR_VALUE_PATTERN = rf"^({'|'.join(map(re.escape, SPREADSHEET_ERRORS))})"  # not a comment, despite the #
_COUNT_PATTERN = r"^\s*\d{1,18}[\s,;]*$"  # precedes the rows of each scan in a .pts file
LEICA_INTENSITY_RANGE = -2048, 2047  # as in .pts files and Semantic3D
_SAMPLE_BYTES = 1 << 20
_MIN_ROW_BYTES = 5
_HEADERLESS_LAYOUTS = [["x", "y", "z", *optional_names] for optional_names in ([], ["intensity"])]
_HEADERLESS_LAYOUTS += [[*names, *COLOUR_COLUMNS] for names in _HEADERLESS_LAYOUTS]


class TextRecords(Columns):
    """The parsed columns of a block, with its text and its codes from a .labels file."""

    text: bytes = b""
    sidecar_labels: np.ndarray | None = None


class TextReader(TableReader):
    """Reads a text table. Its records are `TextRecords`.

    Attributes:
        label_path: the .labels file that holds a class code for each row, if there is one.
        crs_comments: the lines above the rows that contain a CRS definition.
        parsed_names: the columns that are converted to float64. The others are only copied to an output.
    """

    def __init__(self, path: Path, metres_per_unit: float | None, columns: str | None = None) -> None:
        super().__init__(path, metres_per_unit)
        self.dialect = dialect = TextDialect.from_file(path, columns, read_units=not metres_per_unit)
        self.label_path = sidecars.find_label_sidecar(path)
        self.is_renamed = columns is not None
        self.point_count = path.stat().st_size // dialect.row_bytes
        self._non_row_pattern = (
            f"{_NON_ROW_PATTERN}|{_COUNT_PATTERN}" if path.suffix.lower() == ".pts" else _NON_ROW_PATTERN
        )
        self.parsed_names = [name for attribute in COLUMN_ALIASES for name in find_columns(dialect.names, attribute)]
        confidence = map_normalized_names(dialect.names).get(CONFIDENCE)
        self.parsed_names += [name for name in dialect.names if name in (confidence, NOISE_CODE)]
        # These may hold strings, such as class names, and are then copied but not parsed.
        text_names = {
            *find_columns(dialect.names, "labels"),
            *find_columns(dialect.names, "returns"),
            confidence,
            NOISE_CODE,
        }
        las_columns = [name for name in find_las_columns(dialect.names) if name and name not in self.parsed_names]
        text_names.update(las_columns)
        self.parsed_names += las_columns
        self.parsed_names = [name for name in self.parsed_names if name not in text_names or self._has_numbers(name)]
        self.skipped_columns = [name for name in dialect.names if name not in self.parsed_names]
        self.parser = self._create_parser(self.parsed_names)
        comments = (line.lstrip(b"\xef\xbb\xbf \t#/%").rstrip() for line in dialect.preamble_lines)
        self.crs_comments = [comment for comment in comments if find_crs_definition(comment.decode("latin-1"))]
        self._apply_declared_units()

    def _apply_declared_units(self) -> None:
        units = self.dialect.units
        if self.crs_comments:  # as in PLY, which also checks the units against the CRS
            unit_comments = [f"horizontal units: {units[0]}, vertical units: {units[2]}".encode()] if units else []
            apply_comment_units(self, self.crs_comments + unit_comments)
        elif units:
            self.metres_per_unit = np.array([UNIT_METRES[unit] for unit in units])
            self.unit_source = "the table's header"

    def create_normalizer(self) -> AttributeNormalizer:
        return AttributeNormalizer(signed_intensity=LEICA_INTENSITY_RANGE)

    def get_attributes(self, records: Any) -> Columns:
        labels = {} if records.sidecar_labels is None else {"labels": records.sidecar_labels}
        return super().get_attributes(records) | labels

    def read_records(self, row_count: int) -> Iterator[TextRecords]:
        line_number, parsed_count = len(self.dialect.preamble_lines) + 1, 0
        declared_count = self._sum_declared_counts(b"".join(self.dialect.preamble_lines))
        if declared_count * _MIN_ROW_BYTES > self.path.stat().st_size:
            raise self.make_truncation_error(declared_count)
        label_reader = self.label_path and SidecarLabelReader(self.label_path, read_codes(self.label_path), self.path)
        xyz_chunks: list[list[np.ndarray]] = []  # only of a table that a spreadsheet may have exported
        for block in self._read_blocks(row_count * self.dialect.row_bytes):
            columns, line_count = self.parser.parse_columns(block), count_lines(block)
            if columns is None or len(columns[0]) != line_count:
                declared_count += self._sum_declared_counts(block)
                columns = self._parse_mixed_block(block, line_number)
            elif self._has_empty_rows(columns):
                columns = self.parser.parse_columns(self.clear_non_rows(block)) or columns
            records = TextRecords(zip(self.parsed_names, columns, strict=True))
            records.text = block
            records.sidecar_labels = label_reader.read_labels(len(columns[0])) if label_reader else None
            line_number, parsed_count = line_number + line_count, parsed_count + len(columns[0])
            is_spreadsheet = self.dialect.delimiter != WHITESPACE and parsed_count <= MAX_SPREADSHEET_ROWS
            xyz_chunks = [*xyz_chunks, self.get_stored_axes(records)] if is_spreadsheet else []
            yield records
        if has_total_row(xyz_chunks):
            raise InputError(f"{self.path}: the last row is the sum of the other rows, not a point; remove it")
        if declared_count > parsed_count:
            raise self.make_truncation_error(declared_count)
        if label_reader:
            label_reader.check_label_count()

    def compute_row_mask(self, lines: pa.Array) -> pa.Array:
        """Return which of `lines` are rows of points, as opposed to empty lines, comments and point counts."""
        compute = import_compute()
        is_row = compute.invert(compute.match_substring_regex(lines, self._non_row_pattern))
        return compute.or_(is_row, compute.match_substring_regex(lines, _ERROR_VALUE_PATTERN))

    def clear_non_rows(self, block: bytes) -> bytes:
        """Return `block` with each line that is not a row made empty, which preserves line numbers."""
        lines = split_lines(block)
        rows = import_compute().if_else(self.compute_row_mask(lines), lines, b"")
        return join_fields([rows], b"", b"\n").to_pybytes()

    def _parse_mixed_block(self, block: bytes, first_line: int) -> list[np.ndarray]:
        """Parse a block in which some lines are not rows, and raise if a row is malformed."""
        block = self.clear_non_rows(block)
        if (columns := self.parser.parse_columns(block)) is None:
            raise self.parser.make_parse_error(self.path, block, first_line)
        self._reject_unclosed_quote(block, first_line)
        return columns

    def _reject_unclosed_quote(self, block: bytes, first_line: int) -> None:
        """Raise for a quote that is not closed on its line, since its field would include the following rows."""
        field_start = rb"(?m)(?:^|%b)" % re.escape(self.dialect.delimiter.encode())
        unquoted = re.sub(field_start + rb'"(?:[^"\n]|"")*"', b"", block) if b'"' in block else b""
        if match := re.search(field_start + b'"', unquoted):
            raise InputError(
                f"{self.path}, line {first_line + count_lines(unquoted[: match.start()])}: a quote is not "
                "closed on its line; close or remove it, and keep each field on one line"
            )

    def _read_blocks(self, block_bytes: int) -> Iterator[bytes]:
        with self.path.open("rb") as stream:
            stream.seek(sum(map(len, self.dialect.preamble_lines)))
            blocks = read_line_blocks(stream, block_bytes)
            yield next(blocks, b"").removeprefix(b"\xef\xbb\xbf")
            yield from blocks

    def _create_parser(self, names: list[str]) -> RowParser:
        types = {self.dialect.names.index(name): np.float64 for name in names}
        return RowParser(len(self.dialect.names), types, self.dialect.delimiter, self.dialect.decimal)

    def _has_numbers(self, name: str) -> bool:
        block = next(self._read_blocks(_SAMPLE_BYTES))
        text_parser = replace(self._create_parser([name]), types={self.dialect.names.index(name): np.bytes_})
        if text_parser.parse_table(block) is None:  # some line is not a row
            block = self.clear_non_rows(block)
        return self._create_parser([name]).parse_table(block) is not None

    def _has_empty_rows(self, columns: list[np.ndarray]) -> bool:
        """Return whether a row may consist of delimiters only, which parses as NaN in every column."""
        return self.dialect.delimiter != WHITESPACE and bool(np.isnan(columns[0]).any())

    def _sum_declared_counts(self, text: bytes) -> int:
        if self.path.suffix.lower() != ".pts":
            return 0
        counts = re.findall(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(\d{1,18})[ \t,;\r]*$", text)
        return sum(map(int, counts))


def read_codes(path: Path) -> Iterator[np.ndarray]:
    """Yield the class codes in a file of one integer per line, as (N,) int32 chunks."""
    parser, line_number = RowParser(1, {0: np.float64}), 1
    with path.open("rb") as stream:
        for block in read_line_blocks(stream, 1 << 22):
            if (columns := parser.parse_columns(block)) is None:
                raise parser.make_parse_error(path, block, line_number)
            if not (np.abs(columns[0]) < 2**31).all() or (columns[0] % 1).any():
                raise InputError(f"{path}: a value is not a 32-bit integer; expected one class code per line")
            line_number += count_lines(block)
            yield columns[0].astype(np.int32)


def read_all_codes(path: Path) -> np.ndarray:
    """Return the class codes in a file of one integer per line, as an (N,) int32 array."""
    return np.concatenate([np.empty(0, np.int32), *read_codes(check_input_file(path))])


def write_text(request: WriteRequest, stream: BinaryIO) -> None:
    """Write a .labels file or a table. An unmodified source of the same type is copied with the result appended."""
    source, suffix = request.source, request.path.suffix.lower()
    if suffix == ".labels":
        for chunk in request.chunks:
            stream.write(join_fields([format_numbers(sidecars.get_output_codes(request.path, chunk))], b"", b"\n"))
    elif source and not request.modified_attributes and suffix == source.path.suffix.lower():
        _append_result_columns(request, source, stream)
    else:
        _write_table(request, stream)


def _append_result_columns(request: WriteRequest, source: TextReader, stream: BinaryIO) -> None:
    dialect = source.dialect
    names = dict.fromkeys(dialect.names)
    added_names = [] if request.class_set is None else [LABEL, CONFIDENCE]
    for name in added_names:
        rename_input_column(names, name)
    compute, delimiter = import_compute(), dialect.delimiter.encode()
    for chunk_index, (_, result, records) in enumerate(request.chunks):
        line_end = b"\r\n" if records.text.endswith(b"\r\n") else b"\n"
        if chunk_index == 0:
            preamble = list(dialect.preamble_lines)
            if added_names or source.is_renamed:
                header_names = [*_get_header_names(source, names), *added_names]
                index = len(preamble) if dialect.header_index is None else dialect.header_index
                preamble[index : index + 1] = [_format_header(request, header_names, dialect.delimiter) + line_end]
            stream.writelines(preamble)
        if result is None:
            stream.write(records.text)
            continue
        lines = split_lines(records.text)
        fields = [format_numbers(result.labels), format_numbers(result.confidence, dialect.decimal, dialect.delimiter)]
        if len(lines) != len(result):
            row_mask, nulls = source.compute_row_mask(lines), pa.nulls(len(lines), pa.binary())
            fields = [compute.replace_with_mask(nulls, row_mask, field) for field in fields]
        stream.write(join_fields([lines, *fields], delimiter, line_end))


def _write_table(request: WriteRequest, stream: BinaryIO) -> None:
    suffix, source = request.path.suffix.lower(), request.source
    delimiter, decimal = "," if suffix == ".csv" else WHITESPACE, "."
    if source and source.dialect.decimal == ",":
        delimiter, decimal = source.dialect.delimiter, ","
    for chunk_index, chunk in enumerate(request.chunks):
        columns = build_output_columns(request, chunk, _parse_text_columns(source, chunk) if source else None)
        if chunk_index == 0 and suffix == ".pts":
            stream.write(b"%d\n" % request.point_count)
        if chunk_index == 0 and source:  # the coordinates stay in the unit of the CRS
            stream.writelines(b"# %b\n" % comment for comment in source.crs_comments)
        header_names = _get_header_names(source, columns, with_units=True)
        is_default = suffix != ".csv" and header_names in _HEADERLESS_LAYOUTS and request.point_count > 0
        if chunk_index == 0 and not (is_default and can_omit_names(chunk.cloud, header_names)):
            stream.write(_format_header(request, header_names, delimiter) + b"\n")
        fields = [
            format_numbers(column, decimal, delimiter)
            if isinstance(column, np.ndarray)
            else quote_fields(column, delimiter)
            for column in columns.values()
        ]
        stream.write(join_fields(fields, delimiter.encode(), b"\n"))


def _parse_text_columns(source: TextReader, chunk: WriteChunk) -> dict[str, Any]:
    """Return every column of `chunk` by name, as an Arrow array of its original text."""
    text_parser = replace(source.parser, types=dict.fromkeys(range(source.parser.width), np.bytes_))
    table = text_parser.parse_table(source.clear_non_rows(chunk.records.text))
    assert table is not None
    columns = (column.combine_chunks() for column in table.columns)
    return dict(zip(source.dialect.names, columns, strict=True))


def _get_header_names(source: TextReader | None, names: Iterable[str], with_units: bool = False) -> list[str]:
    """Return the source's header name for each of `names`.

    Args:
        with_units: also put a unit that the source declares on another line in the names.
    """
    if source is None:
        return list(names)
    dialect = source.dialect
    header_names = dict(zip(dialect.names, dialect.header_names, strict=True))
    for axis, unit in zip("xyz", dialect.units or (), strict=False):
        if with_units and not split_unit(header_names[axis])[1]:
            header_names[axis] += f"[{unit}]"
    return [header_names.get(name) or name for name in names]


def _format_header(request: WriteRequest, header_names: list[str], delimiter: str) -> bytes:
    """Return the header row: a comment except in .csv, so that numeric parsers skip it."""
    quoted = [
        '"' + header_name.replace('"', '""') + '"' if delimiter in header_name or '"' in header_name else header_name
        for header_name in header_names
    ]
    comment_prefix = "" if request.path.suffix.lower() == ".csv" else "# "
    return (comment_prefix + delimiter.join(quoted)).encode(*CODEC)
