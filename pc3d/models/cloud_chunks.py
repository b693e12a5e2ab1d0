"""The input of inference: a cloud that can be read chunk by chunk, several times."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from pc3d.core.cloud import PointCloud
from pc3d.core.memory import split_range


class ChunkStore(Protocol):
    """Per-point arrays of consecutive chunks: a list in memory, or a file on disk."""

    def append(self, arrays: dict[str, np.ndarray], /) -> None: ...

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]: ...


@dataclass(frozen=True, eq=False)
class VoxelGridOrigin:
    """(3,) positions in metres. Clouds that share them have the same voxels where they overlap.

    Attributes:
        noise_origin: The origin of the grid on which outliers are detected.
        origin: The origin of the model's grid.
        ground_origin: The origin of the columns of the height features.
        centre: What the float32 voxel positions are relative to, if not `origin`.
    """

    noise_origin: np.ndarray
    origin: np.ndarray
    ground_origin: np.ndarray
    centre: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class CloudChunks:
    """A cloud in memory, a file, or a tile with the points of its neighbours.

    Attributes:
        name: The cloud's name in error messages.
        read_chunks: Returns the same chunks on every call: at least one, and `point_count` points
            in all. Any chunks after those are a halo, which gives context and is not labelled.
        is_single_chunk: Whether there is exactly one chunk, which a GPU can then voxelize.
        create_store: Returns an empty store for per-point intermediate results.
        grid_origin: The grid of adjacent tiles; by default the grid follows this cloud.
    """

    name: object
    point_count: int
    read_chunks: Callable[[], Iterable[PointCloud]]
    is_single_chunk: bool = False
    create_store: Callable[[], ChunkStore] = list
    grid_origin: VoxelGridOrigin | None = None

    @classmethod
    def from_cloud(cls, cloud: PointCloud, chunk_rows: int) -> CloudChunks:
        """Split `cloud` into views of `chunk_rows` points. Intensity that is all NaN is dropped."""
        if cloud.intensity is not None and not np.isfinite(cloud.intensity).any():
            cloud = replace(cloud, intensity=None)
        chunks = [cloud[rows] for rows in split_range(len(cloud), chunk_rows)] or [cloud]
        name = "the cloud" if cloud.source is None else cloud.source.path
        return cls(name, len(cloud), lambda: chunks, is_single_chunk=len(chunks) == 1)
