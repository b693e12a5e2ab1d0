"""Parsing of numeric rows with Arrow, for text tables and for ASCII PLY and PCD files."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pc3d.core.errors import InputError
from pc3d.io.formats.common.base import CloudReader
from pc3d.io.formats.common.normalization import SPREADSHEET_ERRORS

ROW_BYTES = 32  # of a typical line
WHITESPACE = " "  # as a delimiter: any run of spaces and tabs
MAX_ROW_VALUES = 4096
_MAX_LINE_BYTES = 1 << 20
_WHITESPACE_TO_SPACE = bytes.maketrans(b"\t\r", b"  ")
MISSING_VALUES = ["NA", "N/A", "n/a", "null", "NULL", "None", "-", "?", "-nan(ind)", *SPREADSHEET_ERRORS]


def read_line_blocks(stream: BinaryIO, block_bytes: int) -> Iterator[bytes]:
    """Yield blocks of about `block_bytes` bytes that consist of complete lines and end in a line feed."""
    while block := stream.read(block_bytes) + stream.readline(_MAX_LINE_BYTES):
        if b"\n" not in block and (end := block.rfind(b"\r") + 1):  # classic Mac OS line ends
            stream.seek(end - len(block), os.SEEK_CUR)
            block = block[:end].replace(b"\r", b"\n")
        yield block if block.endswith(b"\n") else block + b"\n"


def count_lines(block: bytes) -> int:
    """Return the number of line feeds in `block`. NumPy counts faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def format_bytes(line: bytes) -> str:
    """Return the start of `line` for an error message, quoted and with non-ASCII bytes escaped."""
    return repr(line.strip()[:80]).removeprefix("b")


@dataclass(frozen=True)
class RowParser:
    """Parses rows of `width` fields. `types` maps the index of each field to convert to its NumPy dtype."""

    width: int
    types: Mapping[int, Any]
    delimiter: str = WHITESPACE
    decimal: str = "."

    def parse_columns(self, block: bytes) -> list[np.ndarray] | None:
        """Return an (N,) array for each entry of `types`, or None if a non-empty line is not a valid row."""
        table = self.parse_table(block)
        return None if table is None else [_convert_to_numpy(column) for column in table.columns]

    def parse_table(self, block: bytes) -> pa.Table | None:
        """Return the result of `parse_columns` as an Arrow table."""
        if self.delimiter != WHITESPACE:
            return self._read_csv(block)
        is_single_spaced = not re.search(rb"^ |  | \r?\n|\t", block[:4096])
        table = self._read_csv(block) if is_single_spaced else None
        return self._read_csv(_collapse_whitespace(block)) if table is None else table

    def make_parse_error(self, path: Path, block: bytes, first_line: int) -> InputError:
        """Return an error that names the first line of `block` that cannot be parsed, found by bisection."""
        lines, start = block.splitlines(keepends=True), 0
        stop = len(lines)
        while stop - start > 1:
            middle = (start + stop) // 2
            if self.parse_table(b"".join(lines[start:middle])) is None:
                stop = middle
            else:
                start = middle
        decimal_name = "commas" if self.decimal == "," else "points"
        return InputError(
            f"{path}, line {first_line + start}: {format_bytes(lines[start])} "
            f"is truncated or malformed: expected {self.width} values of their columns' types, with "
            f"decimal {decimal_name} and no thousands separators; correct or remove that line"
        )

    def _read_csv(self, block: bytes) -> pa.Table | None:
        types = {str(index): pa.from_numpy_dtype(dtype) for index, dtype in self.types.items()}
        # A whitespace-delimited row cannot have an empty field.
        null_values = MISSING_VALUES if self.delimiter == WHITESPACE else ["", " ", *MISSING_VALUES]
        # Arrow's threads may outlive the call, and abort at exit if they hold a buffer that Python owns.
        buffer = pa.allocate_buffer(len(block) + 1, pa.system_memory_pool())
        memoryview(buffer).cast("B")[:-1], memoryview(buffer).cast("B")[-1] = block, ord("\n")
        try:
            return csv.read_csv(
                buffer,
                csv.ReadOptions(column_names=[str(index) for index in range(self.width)]),
                csv.ParseOptions(delimiter=self.delimiter),
                csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=null_values, decimal_point=self.decimal
                ),
                pa.system_memory_pool(),
            )
        except pa.ArrowInvalid:
            return None


class AsciiRowReader:
    """Reads the rows of an ASCII PLY or PCD file, one per line.

    Attributes:
        start: the byte offset of the first row.
        end: the byte offset after the last row read.
    """

    def __init__(self, reader: CloudReader, start: int, dtype: np.dtype) -> None:
        self.reader, self.start, self.end, self.dtype = reader, start, start, dtype
        value_counts = [int(np.prod(dtype[name].shape)) for name in dtype.names or ()]
        if sum(value_counts) > MAX_ROW_VALUES:
            raise InputError(
                f"{reader.path}: {sum(value_counts):,} values per row exceed the limit of "
                f"{MAX_ROW_VALUES:,} for text; save it as binary"
            )
        types = [dtype[index].base for index, value_count in enumerate(value_counts) for _ in range(value_count)]
        self._value_counts, self._parser = value_counts, RowParser(len(types), dict(enumerate(types)))

    def read_records(self, row_count: int) -> Iterator[dict[str, np.ndarray]]:
        path, remaining_count, self.end = self.reader.path, self.reader.point_count, self.start
        if remaining_count * 2 * self._parser.width - 1 > path.stat().st_size - self.start:
            raise self.reader.make_truncation_error(remaining_count)
        with path.open("rb") as stream:
            line_number = stream.read(self.start).count(b"\n") + 1
            if not remaining_count:
                yield {name: np.empty(0, self.dtype[name]) for name in self.dtype.names or ()}
            while remaining_count:
                if not (block := next(read_line_blocks(stream, row_count * ROW_BYTES), b"")):
                    raise self.reader.make_truncation_error(self.reader.point_count)
                line_ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))[:remaining_count]
                block = block[: line_ends[-1] + 1]
                if (columns := self._parser.parse_columns(block)) is None:
                    raise self._parser.make_parse_error(path, block, line_number)
                remaining_count, line_number = remaining_count - len(columns[0]), line_number + len(line_ends)
                self.end = stream.seek(self.end + len(block))
                yield self._group_columns(columns)

    def _group_columns(self, columns: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the fields of `dtype` by name. A field with a shape spans several `columns`."""
        fields, remaining_columns = {}, iter(columns)
        for name, value_count in zip(self.dtype.names or (), self._value_counts, strict=True):
            field_columns = list(islice(remaining_columns, value_count))
            values = np.stack(field_columns, axis=1) if self.dtype[name].shape else field_columns[0]
            fields[name] = values.astype(self.dtype[name].base, copy=False)
        return fields


def _convert_to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """Convert `column` through its buffers, since Arrow's conversion imports pandas if that is installed."""
    kind = "f" if pa.types.is_floating(column.type) else str(column.type)[0]
    dtype = np.dtype(f"{kind}{column.type.byte_width}")
    arrays = [np.empty(0, dtype)]
    for chunk in filter(len, column.chunks):
        validity_bitmap, data = chunk.buffers()
        values = np.frombuffer(data, dtype, len(chunk))
        if chunk.null_count:
            is_valid = np.unpackbits(np.frombuffer(validity_bitmap, np.uint8), count=len(chunk), bitorder="little")
            values = np.where(is_valid, values, dtype.type(np.nan if kind == "f" else 0))
        arrays.append(values)
    return np.concatenate(arrays)


def _collapse_whitespace(block: bytes) -> bytes:
    """Return `block` with one space between fields, and none at the start or end of a line."""
    codes = np.frombuffer(block.translate(_WHITESPACE_TO_SPACE), np.uint8)
    keep_mask = codes != ord(" ")
    keep_mask[1:] |= keep_mask[:-1] & (codes[:-1] != ord("\n"))
    return (codes.tobytes() if keep_mask.all() else codes[keep_mask].tobytes()).replace(b" \n", b"\n")
