"""Brute-force neighbour search with KeOps, over all points or selected pairs of blocks."""

import io
import os
import threading
from contextlib import redirect_stdout
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from pc3d_kernels.caching import redirect_unwritable_cache
from pc3d_kernels.cuda.points.block_search import BlockPairs, PointBlocks

MAX_EXACT_INDEX = 1 << 24  # KeOps returns indices as float32, which is exact up to this value
_QUERY_ROWS = 1 << 22  # per call
_CALL_LOCK = threading.Lock()  # KeOps stores a call's arguments on an object that threads share


def search_brute_force(
    points: PointBlocks, queries: PointBlocks, pairs: BlockPairs | None, k: int
) -> tuple[Tensor, Tensor]:
    """Return (M, k) float32 squared distances and int32 indices, nearest first."""
    point_chunk, query_chunk = MAX_EXACT_INDEX // points.size, max(1, _QUERY_ROWS // queries.size)
    results = []
    for first_query in range(0, queries.nonempty_count, query_chunk):
        x = queries.xyz[first_query * queries.size :][: query_chunk * queries.size]
        partial_results = []
        for first_point in range(0, points.nonempty_count, point_chunk):
            y, ranges = points.xyz[first_point * points.size :][: point_chunk * points.size], None
            if pairs is not None:
                query_blocks, point_blocks = pairs.queries - first_query, pairs.points - first_point
                if queries.nonempty_count > query_chunk or points.nonempty_count > point_chunk:
                    in_chunk = (
                        (query_blocks >= 0)
                        & (query_blocks < query_chunk)
                        & (point_blocks >= 0)
                        & (point_blocks < point_chunk)
                    )
                    query_blocks, point_blocks = query_blocks[in_chunk], point_blocks[in_chunk]
                if not len(query_blocks):
                    continue
                ranges = _build_ranges(query_blocks, point_blocks, len(x), queries.size, len(y), points.size)
            squared_distances, indices = _find_nearest(x, y, k, ranges)
            partial_results.append((squared_distances, indices + first_point * points.size))
        results.append(partial_results[0] if len(partial_results) == 1 else _merge_results(partial_results, k))
    squared_distances, indices = (
        torch.cat(tensors) if len(tensors) > 1 else tensors[0] for tensors in zip(*results, strict=True)
    )
    return squared_distances, indices


def _build_ranges(
    query_blocks: Tensor, point_blocks: Tensor, query_count: int, query_size: int, point_count: int, point_size: int
) -> tuple[Tensor, ...]:
    def get_ranges(blocks: Tensor, block_size: int, total_count: int) -> Tensor:
        return torch.stack([blocks * block_size, (blocks + 1) * block_size], dim=1).clamp(max=total_count)

    blocks = torch.arange(-(-query_count // query_size), device=query_blocks.device)
    range_ends = torch.searchsorted(query_blocks.contiguous(), blocks, right=True)
    # If the last block has no pairs, the GPU kernel reads one range past the end.
    point_ranges = get_ranges(torch.cat([point_blocks, point_blocks[-1:]]), point_size, point_count)
    # The second triple is for gradients, which are never computed.
    return (get_ranges(blocks, query_size, query_count), range_ends, point_ranges) * 2


def _merge_results(partial_results: list[tuple[Tensor, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    squared_distances, indices = (torch.cat(tensors, dim=1) for tensors in zip(*partial_results, strict=True))
    squared_distances, nearest_slots = squared_distances.topk(k, largest=False)
    return squared_distances, indices.gather(1, nearest_slots)


def _find_nearest(x: Tensor, y: Tensor, k: int, ranges: Any) -> tuple[Tensor, Tensor]:
    # KeOps reports its compilations on standard output, which belongs to the caller.
    with _CALL_LOCK, redirect_stdout(io.StringIO()):
        backend = "GPU_1D" if x.is_cuda else "CPU"
        squared_distances, indices = _build_reduction(k)(x.contiguous(), y.contiguous(), backend=backend, ranges=ranges)
    return squared_distances.reshape(-1, k), indices.reshape(-1, k).int()


@cache
def _build_reduction(k: int) -> Any:
    os.environ.setdefault("PYKEOPS_VERBOSE", "0")
    redirect_unwritable_cache("KEOPS_CACHE_FOLDER", f"~/.cache/keops{version('keopscore')}")
    from pykeops.torch import Genred

    return Genred("SqDist(x, y)", ["x = Vi(3)", "y = Vj(3)"], "KMin_ArgKMin", axis=1, opt_arg=k)
