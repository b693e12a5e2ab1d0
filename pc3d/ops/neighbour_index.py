"""The exact neighbour searches behind one interface: a kd-tree on the CPU, and two for a GPU."""

import logging
from functools import cache, cached_property
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError, Pc3dError
from pc3d.ops.backend import can_use_triton, capture_error_message, is_on_accelerator
from pc3d.ops.tensors import Indices, to_numpy, to_tensor
from pc3d_kernels.cpu.points import kdtree
from pc3d_kernels.cuda.points import block_search, keops

log = logging.getLogger("pc3d")

BACKENDS = ("auto", "kdtree", "keops")
_MAX_TRITON_NEIGHBOURS = 128  # they are held in registers


class NeighbourIndex(Protocol):
    """Finite float32 points, sorted in space. Its tensors are on the points' device."""

    name: str
    query_block_size: int  # the number of queries that are worth a search of their own

    def __init__(self, xyz: Tensor) -> None: ...

    @property
    def xyz(self) -> Tensor:
        """The (N, 3) sorted points."""

    @property
    def order(self) -> Tensor:
        """The (N,) input row of each sorted point."""

    def find_neighbours(self, queries: Self, k: int, rows: Indices = slice(None)) -> Tensor:
        """Return (M, k) int32 indices into `xyz` for some `rows` of `queries`, nearest first.

        `k` must not exceed N.
        """


def select_index_type(xyz: Tensor, k: int, backend: str = "auto") -> type[NeighbourIndex]:
    """Return the index class of `backend`. Raises if it cannot be used, which "auto" always can."""
    if backend not in BACKENDS:
        raise InputError(f"there is no neighbour back end {backend!r}; use {', '.join(BACKENDS)}")
    if backend == "keops" and (message := _find_keops_error(xyz.device)):
        raise Pc3dError(
            f"KeOps cannot be used ({message}); it needs pc3d's cuda extra "
            "(pip install '.[cuda]'), a C++ compiler and, for a GPU, the CUDA toolkit. "
            "Or use the back end 'auto'"
        )
    if backend == "auto" and is_on_accelerator(xyz):
        if can_use_triton(xyz) and k <= _MAX_TRITON_NEIGHBOURS:
            return MortonTreeIndex
        return KeopsIndex if _can_use_keops(xyz.device) else KdTreeIndex
    return KeopsIndex if backend == "keops" else KdTreeIndex


class KdTreeIndex:
    name, query_block_size = "kd-tree on the CPU", 1 << 16

    def __init__(self, xyz: Tensor) -> None:
        self._device, self._tree = xyz.device, kdtree.build_tree(to_numpy(xyz))

    @cached_property
    def xyz(self) -> Tensor:
        return to_tensor(self._tree.points[:, :3], self._device)

    @cached_property
    def order(self) -> Tensor:
        return to_tensor(self._tree.order, self._device)

    def find_neighbours(self, queries: Self, k: int, rows: Indices = slice(None)) -> Tensor:
        points = queries._tree.points[rows if isinstance(rows, slice) else to_numpy(rows)]
        return to_tensor(kdtree.query_tree(self._tree, points, k), self._device)


class MortonTreeIndex:
    name, query_block_size = "Triton on the GPU", 1 << 22

    def __init__(self, xyz: Tensor) -> None:
        from pc3d_kernels.cuda.points import morton_tree

        self._tree = morton_tree.build_tree(xyz.float())
        self.xyz, self.order = self._tree.xyz, self._tree.order

    def find_neighbours(self, queries: Self, k: int, rows: Indices = slice(None)) -> Tensor:
        return self._tree.find_neighbours(queries.xyz[rows], k)


class KeopsIndex:
    name, query_block_size = "KeOps on the GPU", 1 << 22

    def __init__(self, xyz: Tensor) -> None:
        self._blocks = block_search.build_blocks(xyz.float())
        self.xyz, self.order = self._blocks.xyz, self._blocks.order

    def find_neighbours(self, queries: Self, k: int, rows: Indices = slice(None)) -> Tensor:
        query_xyz = queries.xyz[rows]
        indices = query_xyz.new_empty(len(query_xyz), k, dtype=torch.int32)
        if isinstance(rows, slice) and 0 < len(query_xyz) == len(queries.xyz):
            indices = self._search_blocks(queries._blocks, k)
        elif len(query_xyz):
            query_blocks = block_search.build_blocks(query_xyz)
            indices[query_blocks.order] = self._search_blocks(query_blocks, k)
        return indices

    def _search_blocks(self, queries: block_search.PointBlocks, k: int) -> Tensor:
        return block_search.search_blocks(self._blocks, queries, k, keops.search_brute_force)[1]


@cache
def _can_use_keops(device: torch.device) -> bool:
    if message := _find_keops_error(device):
        log.warning("KeOps cannot be used (%s), so neighbours are searched on the CPU.", message)
    return not message


@cache
def _find_keops_error(device: torch.device) -> str | None:
    """Compile and check the dense and the block-sparse search; return the error, if any."""
    blocks = block_search.build_blocks(to_tensor(np.random.default_rng(0).random((700, 3), np.float32), device))
    squared_distances = (blocks.xyz[:, None] - blocks.xyz).square().sum(dim=2)
    expected = squared_distances.topk(16, largest=False).values
    block_count = blocks.nonempty_count
    block_indices = torch.arange(block_count, device=device)
    # In reverse order, so that no two ranges of points merge into one.
    all_pairs = block_search.BlockPairs(
        block_indices.repeat_interleave(block_count), block_indices.flip(0).repeat(block_count)
    )

    def check_searches() -> None:
        for pairs in (None, all_pairs):
            indices = keops.search_brute_force(blocks, blocks, pairs, 16)[1]
            if not squared_distances.gather(1, indices.long()).allclose(expected):
                raise ArithmeticError("it gives wrong neighbours")

    return capture_error_message(check_searches)
