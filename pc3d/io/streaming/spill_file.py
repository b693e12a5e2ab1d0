"""Temporary storage for chunks of arrays: in memory up to a limit, then on disk."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile

import numpy as np

from pc3d.core.files import make_write_error
from pc3d.io.formats.common.normalization import Columns


class ChunkSpillFile:
    """An anonymous file in the directory of `output_path`, because the temporary directory is often a tmpfs."""

    def __init__(self, output_path: Path, max_memory_bytes: int = 1 << 23) -> None:
        self._output_path = output_path
        self._entries: list[list[tuple[str, int, tuple[int, ...], np.dtype]]] = []
        directory = next(parent for parent in output_path.absolute().parents if parent.exists())
        self._file = SpooledTemporaryFile(max_memory_bytes, dir=str(directory))  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, _close_file, self._file)

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, arrays: Columns) -> None:
        entry = []
        try:
            self._file.seek(self._size)
            for name, values in arrays.items():
                entry.append((name, self._size, values.shape, values.dtype))
                self._size += self._file.write(np.ascontiguousarray(values).ravel().view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise make_write_error(self._output_path, error) from error
        self._entries.append(entry)

    def __getitem__(self, index: int) -> Columns:
        arrays = {}
        for name, offset, shape, dtype in self._entries[index]:
            arrays[name] = np.empty(shape, dtype)
            self._file.seek(offset)
            self._file.readinto(arrays[name].ravel().view(np.uint8).data)
        return arrays

    def __iter__(self) -> Iterator[Columns]:
        return (self[index] for index in range(len(self)))


def _close_file(file: SpooledTemporaryFile[bytes]) -> None:
    # On a full disk, closing retries the write of the buffer, which is no longer needed.
    with suppress(OSError):
        file.close()
