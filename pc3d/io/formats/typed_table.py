"""The base reader of PLY and PCD: a header with typed fields and comments, then ASCII or binary rows."""

from collections.abc import Generator
from itertools import chain

import numpy as np

from pc3d.core.errors import InputError
from pc3d.io.formats.common.columns import TableReader, find_columns
from pc3d.io.formats.common.normalization import Columns

MAX_VALUES_PER_POINT = 4096
# Below this magnitude, rounding to float32 changes a value by less than 0.0005.
_FLOAT32_LIMIT = 1 << 14


class TypedTableReader(TableReader):
    def check_value_count(self, value_count: int) -> None:
        if value_count > MAX_VALUES_PER_POINT:
            raise InputError(
                f"{self.path}: the header declares {value_count:,} values per point, and the "
                f"limit is {MAX_VALUES_PER_POINT:,}; export it with fewer fields"
            )

    def read_ascii_rows(self, offset: int, dtype: np.dtype, row_count: int) -> Generator[Columns, None, int]:
        """Yield chunks of about `row_count` rows from `offset` on, and return their end offset.

        Exporters print map coordinates in full but declare them as float32, whose spacing is 0.5 m
        at a UTM northing. Such coordinates are parsed as float64.
        """
        from pc3d.io.formats.text.parser import AsciiRowReader

        row_reader = AsciiRowReader(self, offset, dtype)
        chunks = row_reader.read_records(row_count)
        first_chunk = next(chunks)
        names = list(first_chunk)
        axes = [name for name in find_columns(names, "xyz") if dtype[name] == np.float32]
        magnitudes = (np.abs(first_chunk[axis]) for axis in axes)
        if any(np.isfinite(values[values >= _FLOAT32_LIMIT]).any() for values in magnitudes):
            dtype = np.dtype([(name, "f8" if name in axes else dtype[name]) for name in names])
            row_reader = AsciiRowReader(self, offset, dtype)
            yield from row_reader.read_records(row_count)
        else:
            yield from chain([first_chunk], chunks)
        return row_reader.end
