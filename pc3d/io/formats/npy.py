"""NumPy's .npy: rows that start with x y z, an image of such rows, or named fields."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pc3d.core.errors import InputError, NoCloudError
from pc3d.io.formats.common.base import WriteRequest
from pc3d.io.formats.common.columns import TableReader, build_output_columns, find_columns, pack_fields, split_fields
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.formats.text.column_inference import can_omit_names, infer_column_names

_SAMPLE_ROWS = 2000
_MAX_HEADER_BYTES = 65_535
_MAX_COLUMN_COUNT = 64  # an array with more columns is assumed to be transposed


class NpyReader(TableReader):
    def __init__(self, path: Path, metres_per_unit: float | None, columns: str | None = None) -> None:
        super().__init__(path, metres_per_unit)
        with path.open("rb") as stream:
            if stream.read(6) != b"\x93NUMPY":
                raise InputError(f"{path}: not a NumPy file; save one array with numpy.save")
        array = self._map_array()
        self.shape, self.names = array.shape, list(array.dtype.names or ())
        self.is_unstructured, self.is_renamed = not self.names, columns is not None
        if self.is_unstructured and array.ndim in (2, 3) and array.dtype.kind in "fiu":
            self.shape, width = array.shape[:-1], array.shape[-1]
            if 3 <= width <= _MAX_COLUMN_COUNT:
                sample = array.reshape(-1, width)[:: math.prod(self.shape) // _SAMPLE_ROWS + 1]
                self.names = infer_column_names(path, np.array(sample, float), columns)
        self.point_count = math.prod(self.shape)
        numeric_names = [name for name in self.names if self.is_unstructured or array.dtype[name].kind in "fiu"]
        if not find_columns(numeric_names, "xyz"):
            raise NoCloudError(
                f"{path}: an array of {array.dtype} and shape {array.shape} is not a cloud; "
                "save one row of x y z per point, or fields with those names"
            )

    def read_records(self, row_count: int) -> Iterator[Columns]:
        for start in range(0, max(self.point_count, 1), row_count):
            # The file is mapped again for each chunk, which releases the pages read so far.
            table = self._copy_rows(range(start, min(start + row_count, self.point_count)))
            yield dict(zip(self.names, table.T, strict=True)) if self.is_unstructured else split_fields(table)

    def _copy_rows(self, indices: range) -> np.ndarray:
        array = self._map_array()
        if len(self.shape) > 1 and not array.flags.c_contiguous:
            # Reshaping a Fortran-ordered image would copy all of it for each chunk.
            flat_indices = np.arange(indices.start, indices.stop, indices.step)
            return np.asarray(array[np.unravel_index(flat_indices, self.shape)])
        table = array.reshape(self.point_count, *array.shape[len(self.shape) :])
        return np.array(table[indices.start : indices.stop : indices.step])

    def _map_array(self) -> np.ndarray:
        try:
            with np.errstate(over="raise"):
                return np.load(self.path, mmap_mode="r", max_header_size=_MAX_HEADER_BYTES)
        except OSError:
            raise
        # The header is a Python literal, and NumPy lets any error of evaluating it through.
        except Exception as error:
            raise self.make_corruption_error(" ".join(str(error).split())[:200]) from error


def write_npy(request: WriteRequest, stream: BinaryIO) -> None:
    """Write an unstructured array if it would be read back as the same cloud, and otherwise named fields."""
    source = request.source
    for index, chunk in enumerate(request.chunks):
        columns = build_output_columns(request, chunk, chunk.records)
        names, shape = list(columns), source.shape if source else (request.point_count,)
        if index == 0 and source:
            is_unstructured = source.is_unstructured and names == source.names and not source.is_renamed
        elif index == 0:
            is_unstructured = names[3:] in ([], ["intensity"]) and can_omit_names(chunk.cloud, names)
        if is_unstructured:
            table, shape = np.stack(list(columns.values()), axis=1), (*shape, len(names))
        else:
            table = pack_fields(columns)
        if index == 0:
            stream.write(_format_header(table.dtype, shape))
        stream.write(table.tobytes())


def _format_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Return a header with escaped field names. NumPy's public writers accept only Latin-1."""
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    text = ascii(fields).encode()
    version, length_field = (1, "<H") if len(text) < 65_000 else (2, "<I")
    magic = np.lib.format.magic(version, 0)
    size = len(magic) + struct.calcsize(length_field) + len(text) + 1
    text += b" " * (-size % np.lib.format.ARRAY_ALIGN) + b"\n"
    return magic + struct.pack(length_field, len(text)) + text
