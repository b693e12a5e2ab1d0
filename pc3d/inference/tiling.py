"""Splitting a cloud into tiles whose halos hold what their labels depend on.

The network reaches further where points are sparse, so a halo has no fixed width. It is counted in
hops between neighbours, among the seeds: the few points that reach the network's last stage.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pc3d.models import Architecture
from pc3d.ops.neighbours import iterate_knn_blocks
from pc3d.ops.random_sampling import compute_hash_priorities, select_by_priority

_HALO_HOPS = 3
_MAX_HALO_RATIO = 16  # a tile that is nearly all halo is not worth splitting again


class Tile(NamedTuple):
    voxel_indices: np.ndarray  # in the cloud, halo included
    core_mask: np.ndarray  # those that the tile labels


class Tiling:
    """Tiles of at most `voxel_limit` voxels if possible; `max_tile_voxels` tells whether it was."""

    def __init__(self, xyz: Tensor, hashes: Tensor, architecture: Architecture, voxel_limit: int) -> None:
        seed_ratio = math.prod(architecture.ratios[:-1])
        seeds = xyz[select_by_priority(compute_hash_priorities(hashes, 0), seed_ratio)]
        self._seed_xyz, self._nearest_seeds = seeds.numpy(), _find_neighbours(seeds, xyz, 1)[:, 0]
        self._voxel_counts = np.bincount(self._nearest_seeds, minlength=len(seeds))
        self._neighbours = _find_neighbours(seeds, seeds, min(architecture.neighbours, len(seeds)))
        self._cores = list(self._split_core(np.arange(len(seeds)), voxel_limit))
        self.max_tile_voxels = max(voxel_count for _, voxel_count in self._cores)

    def __len__(self) -> int:
        return len(self._cores)

    def __iter__(self) -> Iterator[Tile]:
        for core, _ in self._cores:
            indices = np.flatnonzero(self._add_halo(core)[self._nearest_seeds])
            is_core = np.zeros(len(self._seed_xyz), bool)
            is_core[core] = True
            yield Tile(indices, is_core[self._nearest_seeds[indices]])

    def _split_core(self, core: np.ndarray, voxel_limit: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yield each tile's core seeds, and its number of voxels with the halo."""
        tile_voxels = int(self._voxel_counts[self._add_halo(core)].sum())
        core_voxels = self._voxel_counts[core].sum()
        is_mostly_halo = core_voxels * _MAX_HALO_RATIO < tile_voxels
        if tile_voxels <= voxel_limit or is_mostly_halo or len(core) == 1:
            yield core, tile_voxels
            return
        # Split across the widest axis, into parts that hold whole numbers of tiles.
        xyz = self._seed_xyz[core]
        tile_count = max(2, math.ceil(1.15 * tile_voxels / max(voxel_limit, 1)))
        axis = np.ptp(np.percentile(xyz, [10, 90], axis=0), axis=0).argmax()
        core = core[xyz[:, axis].argsort()]
        first_part_voxels = core_voxels * (tile_count // 2) / tile_count
        split_index = np.searchsorted(self._voxel_counts[core].cumsum(), first_part_voxels)
        for part in np.split(core, [np.clip(split_index, 1, len(core) - 1)]):
            yield from self._split_core(part, voxel_limit)

    def _add_halo(self, core: np.ndarray) -> np.ndarray:
        """Return the mask of the seeds within `_HALO_HOPS` of `core`."""
        mask, frontier = np.zeros(len(self._seed_xyz), bool), core
        mask[core] = True
        for _ in range(_HALO_HOPS):
            neighbours = self._neighbours[frontier]
            frontier = np.unique(neighbours[~mask[neighbours]])
            mask[frontier] = True
        return mask


def _find_neighbours(xyz: Tensor, queries: Tensor, k: int) -> np.ndarray:
    neighbours = queries.new_empty(len(queries), k, dtype=torch.int32)
    for rows, indices in iterate_knn_blocks(xyz, queries, k):
        neighbours[rows] = indices.int()
    return neighbours.numpy()
