"""Adjacent georeferenced tiles. They share a voxel grid, and each is a halo of its neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError, OutputError, TooLargeError
from pc3d.inference import Segmenter
from pc3d.inference.memory_budget import MemoryBudget
from pc3d.io.formats.registry import open_reader
from pc3d.io.streaming.chunked_cloud import ChunkedCloud
from pc3d.io.streaming.spill_file import ChunkSpillFile
from pc3d.models import ModelMetadata
from pc3d.models.cloud_chunks import CloudChunks, VoxelGridOrigin
from pc3d.models.preprocessing import compute_grid_origin
from pc3d.pipeline.tile_neighbours import find_neighbours, read_tile_header

_MAX_ORIGIN_POINTS = 10_000_000  # of a group's first tiles, which fix the grid of all
_ORIGIN_POINT_BYTES = 200  # that such a point may take
_MAX_OPEN_TILES = 200  # whose halos or points may wait in open files


@dataclass
class Halo:
    """The points within `radius` metres of one tile's (2, 2) `bounds`, in chunks."""

    spill_file: ChunkSpillFile
    bounds: np.ndarray
    radius: float
    chunk_indices: dict[Path, list[int]] = field(default_factory=dict)  # by source tile

    def iterate_clouds(self, card: ModelMetadata) -> Iterator[PointCloud]:
        """Yield the points that the model of `card` can use."""
        needs_colour = "rgb" in card.preprocessing.required_attributes
        # In a fixed order, so that labels do not depend on which tiles were read first.
        for _, indices in sorted(self.chunk_indices.items()):
            for index in indices:
                cloud = PointCloud.from_arrays(self.spill_file[index])
                if card.receptive_field_radius < self.radius:
                    cloud = cloud[_compute_gap(self.bounds, *cloud.xyz.T[:2]) < card.receptive_field_radius]
                if len(cloud) and (cloud.rgb is not None or not needs_colour):
                    yield cloud


def _compute_gap(bounds: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the (N,) Chebyshev distances to the rectangle `bounds`, which are negative inside it."""
    (west, south), (east, north) = bounds
    return np.maximum(np.maximum(west - x, x - east), np.maximum(south - y, y - north))


class TileIndex:
    """All inputs of a batch. Those with no footprint, or no neighbour, are labelled on their own.

    A tile is read once for all its neighbours. `read_halo` belongs to the reading thread, and
    `get_voxel_origin` to the labelling one. A halo is wide enough for each of `segmenters`.
    """

    def __init__(self, outputs: dict[Path, Path], segmenters: Sequence[Segmenter], units: str | None) -> None:
        self._outputs, self._units = outputs, units
        self._halo_radius = max(segmenter.card.receptive_field_radius for segmenter in segmenters)
        max_points = (segmenters[0].memory or 2**62) // _ORIGIN_POINT_BYTES
        self._max_origin_points = min(_MAX_ORIGIN_POINTS, max_points)
        paths = sorted(outputs) if len(outputs) > 1 else []
        headers = {path: header for path in paths if (header := read_tile_header(path, units))}
        self._footprints = {path: header.footprint for path, header in headers.items()}
        self._neighbours = find_neighbours(headers, self._halo_radius)
        self._pending_tiles: dict[Path, None] = {}
        self._halos: dict[Path, Halo] = {}
        self._origins: dict[int, dict[Path, VoxelGridOrigin | None]] = {}  # by the id of a model's card

    def get_neighbours(self, path: Path) -> list[Path]:
        return self._neighbours.get(path, [])

    def set_pending_tiles(self, paths: Sequence[Path]) -> None:
        """Announce the tiles whose halos will be read, in that order."""
        self._pending_tiles = dict.fromkeys(paths)

    def read_halo(self, tile: ChunkedCloud, chunk_rows: int) -> Halo | None:
        """Return the neighbours' points around `tile`, or None if it has no neighbour."""
        path = tile.path
        if not self.get_neighbours(path):
            return None
        while (first_path := next(iter(self._pending_tiles))) != path:  # it is done, or has failed
            self._halos.pop(first_path, None)
            del self._pending_tiles[first_path]
        self._copy_halo_points(path, tile)
        for neighbour in self.get_neighbours(path):
            if neighbour not in self._get_halo(path).chunk_indices:
                self._copy_halo_points(neighbour, self._open_tile(neighbour, chunk_rows, path))
        return self._halos.pop(path)

    def get_voxel_origin(self, path: Path, budget: MemoryBudget) -> VoxelGridOrigin | None:
        """Return the grid of all connected tiles for `budget.card`: that of their merged file, if they are few."""
        if not self.get_neighbours(path):
            return None
        if path not in (origins := self._origins.setdefault(id(budget.card), {})):
            group = self._find_connected_tiles(path)
            origins |= dict.fromkeys(group, self._compute_group_origin(group, budget, path))
        if (grid_origin := origins[path]) is None:
            return None
        centre = np.append(self._footprints[path].bounds.mean(axis=0), grid_origin.origin[2])
        return replace(grid_origin, centre=centre)

    def _get_halo(self, path: Path) -> Halo:
        if path not in self._halos:
            spill_file = ChunkSpillFile(self._outputs[path], max_memory_bytes=1 << 16)
            self._halos[path] = Halo(spill_file, self._footprints[path].bounds, self._halo_radius)
        return self._halos[path]

    def _copy_halo_points(self, source_path: Path, source_tile: ChunkedCloud | None) -> None:
        """Add the tile's points to the halos of its neighbours that will be labelled soon."""
        upcoming_paths = set(islice(self._pending_tiles, _MAX_OPEN_TILES))
        target_tiles = {
            path: halo.chunk_indices.setdefault(source_path, [])
            for path in self.get_neighbours(source_path)
            if path in upcoming_paths and source_path not in (halo := self._get_halo(path)).chunk_indices
        }
        for cloud in source_tile.iterate_clouds() if source_tile and target_tiles else ():
            x, y = cloud.xyz.T[:2].copy()
            for path, chunk_indices in target_tiles.items():
                gap = _compute_gap(self._footprints[path].bounds, x, y)
                if (is_near := (gap > 0) & (gap < self._halo_radius)).any():
                    spill_file = self._halos[path].spill_file
                    chunk_indices.append(len(spill_file))
                    spill_file.append(cloud[is_near].get_arrays())

    def _open_tile(self, path: Path, chunk_rows: int, target_path: Path) -> ChunkedCloud | None:
        try:
            reader = open_reader(path, self._units)
            return ChunkedCloud(reader, chunk_rows, self._outputs[target_path])
        except OutputError:
            raise
        except InputError:  # it is reported when that tile is labelled
            return None

    def _find_connected_tiles(self, path: Path) -> list[Path]:
        group, frontier = {path}, {path}
        while frontier := set().union(*map(self.get_neighbours, frontier)) - group:
            group |= frontier
        return sorted(group)

    def _compute_group_origin(
        self, group: list[Path], budget: MemoryBudget, target_path: Path
    ) -> VoxelGridOrigin | None:
        tiles: list[ChunkedCloud] = []
        point_count = 0
        for path in group:
            is_too_large = point_count + self._footprints[path].point_count > self._max_origin_points
            if tiles and (is_too_large or len(tiles) == _MAX_OPEN_TILES):
                break
            if tile := self._open_tile(path, budget.chunk_rows, target_path):
                tiles.append(tile)
                point_count += tile.point_count
        chunks = CloudChunks(
            target_path,
            point_count,
            lambda: (cloud for tile in tiles for cloud in tile.iterate_clouds()),
            create_store=lambda: ChunkSpillFile(self._outputs[target_path]),
        )
        try:
            check_voxel_count = partial(budget.check_fits, target_path)
            return compute_grid_origin(chunks, budget.card, check_voxel_count) if tiles else None
        except TooLargeError:  # that tile is refused when it is labelled
            return None
