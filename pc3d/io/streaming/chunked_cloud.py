"""A file of any size, processed in chunks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from pc3d.core.classes import ClassSet
from pc3d.core.cloud import CloudSource, PointCloud, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.files import get_file_signature
from pc3d.core.label_schema import Teacher
from pc3d.io.formats import registry
from pc3d.io.formats.common.base import ClassificationStatus, CloudReader, WriteChunk, WriteRequest
from pc3d.io.streaming.spill_file import ChunkSpillFile


class ChunkedCloud:
    """Decodes a file once, which validates it and measures its ranges, and spills the chunks.

    Args:
        row_count: the approximate size of a chunk.
        output_path: the spill file is created in its directory.
        on_chunk: is called with the (N, 3) positions of each chunk as it is read.
    """

    def __init__(
        self,
        reader: CloudReader,
        row_count: int,
        output_path: Path,
        on_chunk: Callable[[np.ndarray], None] = lambda xyz: None,
    ) -> None:
        self.path, self.point_count, self._signature = reader.path, 0, get_file_signature(reader.path)
        self._reader, self._row_count, self._normalizer = reader, row_count, reader.create_normalizer()
        self._spill_file, self._cached_records = ChunkSpillFile(output_path), None
        for records in reader.read_chunks(row_count):
            xyz, channels = reader.get_xyz(records), reader.get_attributes(records)
            on_chunk(xyz)
            self._normalizer.merge_ranges(self._normalizer.measure_ranges(channels))
            self._spill_file.append({"xyz": xyz, **channels})
            self._cached_records = [records] if self.chunk_count == 1 else None
            self.point_count += len(xyz)

    @property
    def chunk_count(self) -> int:
        return len(self._spill_file)

    def iterate_clouds(self) -> Iterator[PointCloud]:
        """Yield the rows of `pc3d.read`, in chunks."""
        for channels in self._spill_file:
            yield self._normalizer.build_cloud(channels, CloudSource(self.path))

    def write_labelled(
        self,
        path: Path,
        results: Iterable[Segmentation],
        class_set: ClassSet,
        reclassify: bool,
        keep_classes: tuple[int, ...] = (),
        teachers: tuple[Teacher, ...] = (),
        copy_records: bool = True,
    ) -> ClassificationStatus | None:
        """Like `pc3d.write`, with a result for each chunk.

        Args:
            copy_records: if false, write only the clouds' attributes, in metres, as for another format.
        """
        is_same_format = copy_records and registry.is_same_format(self.path, path)
        attribute_names = frozenset({"xyz", *self._normalizer.attribute_names})
        records = self._iterate_records() if is_same_format else repeat(None)
        request = WriteRequest(
            path=path,
            point_count=self.point_count,
            chunks=map(WriteChunk, self.iterate_clouds(), results, records, strict=False),
            iterate_clouds=self.iterate_clouds,
            source=self._reader if is_same_format else None,
            modified_attributes=frozenset() if is_same_format else attribute_names,
            class_set=class_set,
            reclassify=reclassify,
            keep_classes=keep_classes,
            teachers=teachers,
        )
        return registry.write_file(request)

    def _iterate_records(self) -> Iterator[Any]:
        for records in self._cached_records or self._reader.read_chunks(self._row_count):
            if get_file_signature(self.path) != self._signature:
                raise InputError(f"{self.path}: the file changed while it was labelled; try again")
            yield records
