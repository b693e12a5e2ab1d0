"""The interface of a format: a `CloudReader` of chunks, and a function that writes a `WriteRequest`.

A cloud in memory and a file far larger than memory go through the same readers and writers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from pc3d.core.classes import ClassSet
from pc3d.core.cloud import PointCloud, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.label_schema import LabelSchema, Teacher
from pc3d.io.formats.common.label_decoder import LabelDecoder
from pc3d.io.formats.common.normalization import AttributeNormalizer, Columns, compute_float32_error

CORRUPT_FILE_HINT = "copy or export it again"

# What a LAS writer did with the `classification` field. The other writers return None.
type ClassificationStatus = Literal["written", "kept"]


class Footprint(NamedTuple):
    """The horizontal extent of a georeferenced file, according to its header."""

    bounds: np.ndarray  # (2, 2) minimum and maximum x and y, in metres
    crs_name: str  # the name of its coordinate system; empty if it declares none
    point_count: int


class CloudReader(ABC):
    """A file whose header has been read. Records are a chunk of its rows, in the format's own type.

    Attributes:
        metres_per_unit: the (3,) length of one stored unit of x, y and z.
        unit_source: where that unit comes from, as a noun phrase; None if metres are assumed.
        point_count: the row count, or an estimate if the header declares none.
    """

    def __init__(self, path: Path, metres_per_unit: float | None) -> None:
        self.path, self.metres_per_unit, self.point_count = path, np.full(3, metres_per_unit or 1.0), 0
        self.unit_source: str | None = "the units option" if metres_per_unit else None

    @abstractmethod
    def read_records(self, row_count: int) -> Iterator[Any]:
        """Yield at least one chunk of records, each of about `row_count` rows and possibly empty."""

    @abstractmethod
    def get_stored_axes(self, records: Any) -> Sequence[np.ndarray]:
        """Return the (N,) x, y and z in the stored unit."""

    @abstractmethod
    def get_attributes(self, records: Any) -> Columns:
        """Return the channels that `AttributeNormalizer` converts."""

    def create_normalizer(self) -> AttributeNormalizer:
        return AttributeNormalizer()

    def get_footprint(self) -> Footprint | None:
        return None

    def load_remaining_data(self) -> None:  # noqa: B027
        """Load any other data that a writer copies from the file. Called after all records are read."""

    @cached_property
    def label_schema(self) -> LabelSchema:
        return LabelSchema()

    def create_label_decoder(self) -> LabelDecoder:
        return LabelDecoder(self.label_schema)

    def get_confidence(self, records: Any) -> np.ndarray | None:
        return None

    def read_chunks(self, row_count: int) -> Iterator[Any]:
        """Yield from `read_records`, converting OSError to `InputError`."""
        try:
            yield from self.read_records(row_count)
        except OSError as error:
            raise make_read_error(self.path, error) from error

    def peek_records(self) -> Any:
        """Return a small first chunk, which shows the fields of the file."""
        return next(self.read_chunks(100))

    def read_all_chunks(self, row_count: int) -> list[Any]:
        """Return all chunks of `read_chunks`."""
        return list(self.read_chunks(row_count))

    def get_xyz(self, records: Any, out: np.ndarray | None = None) -> np.ndarray:
        """Return the (N, 3) float64 positions in metres."""
        axes = self.get_stored_axes(records)
        out = np.empty((len(axes[0]), 3)) if out is None else out
        with np.errstate(invalid="ignore"):  # a missing point may be a signalling NaN
            for axis, values in enumerate(axes):
                np.multiply(values, self.metres_per_unit[axis], out=out[:, axis])
        return out

    def make_corruption_error(self, cause: object) -> InputError:
        return InputError(f"{self.path}: truncated or corrupt file ({cause}); {CORRUPT_FILE_HINT}")

    def make_truncation_error(self, declared_count: int) -> InputError:
        return InputError(
            f"{self.path}: truncated file: the header declares {declared_count:,} rows; {CORRUPT_FILE_HINT}"
        )

    def read_binary_rows(self, offset: int, dtype: np.dtype, row_count: int) -> Iterator[np.ndarray]:
        """Yield chunks of the `point_count` contiguous rows of `dtype` that start at byte `offset`."""
        if self.path.stat().st_size < offset + self.point_count * dtype.itemsize:
            raise self.make_truncation_error(self.point_count)
        with self.path.open("rb") as stream:
            stream.seek(offset)
            for first_index in range(0, max(self.point_count, 1), row_count):
                expected_count = min(row_count, self.point_count - first_index)
                if len(table := np.fromfile(stream, dtype, expected_count)) < expected_count:
                    raise self.make_truncation_error(self.point_count)
                yield table


def make_read_error(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be read ({error.strerror or error}); check its permissions")


class WriteChunk(NamedTuple):
    """A chunk to write. `records` are its raw rows in the source file, if it has the output's format."""

    cloud: PointCloud
    result: Segmentation | None
    records: Any = None


@dataclass
class CloudExtent:
    """The statistics of all rows that a writer needs for the header. `low` and `high` bound the finite rows."""

    low: np.ndarray
    high: np.ndarray
    first_finite_point: np.ndarray | None = None
    has_non_finite: bool = False  # whether some row has no position
    float32_error: float = 0
    label_range: tuple[int, int] = (0, 0)

    @classmethod
    def from_clouds(cls, clouds: Iterable[PointCloud]) -> CloudExtent:
        extent = cls(np.full(3, np.inf), np.full(3, -np.inf))
        for cloud in clouds:
            extent._add_cloud(cloud)
        return extent

    def _add_cloud(self, cloud: PointCloud) -> None:
        xyz = cloud.xyz
        self.float32_error = max(self.float32_error, compute_float32_error(xyz))
        if not np.isfinite(xyz).all():
            xyz, self.has_non_finite = xyz[np.isfinite(xyz).all(axis=1)], True
        if len(xyz):
            self.first_finite_point = xyz[0].copy() if self.first_finite_point is None else self.first_finite_point
            self.low = np.minimum(self.low, [axis.min() for axis in xyz.T])
            self.high = np.maximum(self.high, [axis.max() for axis in xyz.T])
        if cloud.labels is not None:
            low, high = self.label_range
            self.label_range = cloud.labels.min(initial=low), cloud.labels.max(initial=high)


@dataclass(frozen=True, eq=False)
class WriteRequest:
    """The arguments of a writer.

    Attributes:
        chunks: a single-pass iterator over the rows, with at least one chunk.
        iterate_clouds: returns a new iterator over the same rows.
        source: the reader of the chunks' records.
        modified_attributes: the attributes whose values in the clouds differ from those in the records.
        class_set: the classes of the results, or None without results.
        reclassify: write ASPRS codes even to a LAS classification that is in use.
        keep_classes: the ASPRS codes that `reclassify` does not replace.
        teachers: the models of a pseudo-labelled result, which PLY and PCD headers record.
    """

    path: Path
    point_count: int
    chunks: Iterator[WriteChunk]
    iterate_clouds: Callable[[], Iterable[PointCloud]]
    source: Any
    modified_attributes: frozenset[str]
    class_set: ClassSet | None
    reclassify: bool = False
    keep_classes: tuple[int, ...] = ()
    teachers: tuple[Teacher, ...] = ()

    @cached_property
    def extent(self) -> CloudExtent:
        return CloudExtent.from_clouds(self.iterate_clouds())
