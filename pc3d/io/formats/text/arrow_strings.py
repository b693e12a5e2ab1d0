"""Vectorized splitting, formatting and joining of text fields, on Arrow arrays of bytes."""

from typing import Any

import numpy as np
import pyarrow as pa

from pc3d.io.formats.text.parser import WHITESPACE


def import_compute() -> Any:
    """Return `pyarrow.compute`. It is imported lazily, since reading a regular table does not need it."""
    from pyarrow import compute

    return compute


def split_lines(block: bytes) -> pa.Array:
    """Return the lines of `block`, without their line ends."""
    if b"\r" in block:  # Python's csv module writes CR CR LF on Windows, and Arrow ends a row at each CR
        block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return import_compute().split_pattern(pa.array([block], pa.binary()), b"\n").flatten()[:-1]


def format_numbers(values: np.ndarray, decimal: str = ".", delimiter: str = WHITESPACE) -> pa.Array:
    """Return the shortest text that parses back to each of the (N,) `values`."""
    fields = pa.array(np.ascontiguousarray(values)).cast(pa.string()).cast(pa.binary())
    fields = fields if decimal == "." else import_compute().replace_substring(fields, ".", decimal)
    return quote_fields(fields, delimiter) if decimal == delimiter else fields


def quote_fields(fields: pa.Array, delimiter: str) -> pa.Array:
    """Return `fields` stripped of whitespace, and quoted where they contain `delimiter` or a quote."""
    compute = import_compute()
    fields = compute.replace_substring_regex(fields, r"^\s+|\s+$", "")
    if delimiter == WHITESPACE:  # which cannot delimit an empty field
        fields = compute.if_else(compute.equal(fields, b""), b"NaN", fields)
    needs_quotes = compute.match_substring_regex(fields, f'[{delimiter}"]')
    escaped = compute.replace_substring(fields, '"', '""')
    return compute.if_else(needs_quotes, compute.binary_join_element_wise(b'"', escaped, b'"', b""), fields)


def join_fields(columns: list[pa.Array], delimiter: bytes, line_end: bytes) -> pa.Buffer:
    """Return one line for each row of `columns`, without its null fields."""
    if not len(columns[0]):
        return pa.py_buffer(b"")
    compute = import_compute()
    rows = compute.binary_join_element_wise(*columns, delimiter, null_handling="skip")
    _, offsets, text = compute.binary_join_element_wise(rows, b"", line_end).buffers()
    return text[: np.frombuffer(offsets, np.int32)[len(rows)]]
