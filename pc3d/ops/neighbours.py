"""Exact k-nearest-neighbour search."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError
from pc3d.core.memory import split_range
from pc3d.ops.backend import is_on_accelerator
from pc3d.ops.batching import BatchLayout, BatchVector, flatten_batch, is_batch_vector, make_misplaced_batch_error
from pc3d.ops.coordinates import compute_median_origin, to_search_coordinates, validate_coordinates
from pc3d.ops.neighbour_index import NeighbourIndex, select_index_type
from pc3d.ops.tensors import take_rows, to_numpy
from pc3d_kernels.cpu.points import kdtree


class Neighbours[T](NamedTuple):
    """The neighbours of M queries, nearest first: tensors or arrays, as the points were.

    Attributes:
        indices: The (M, k) int64 rows of the points; -1 where there are fewer than k points.
        distances: The (M, k) float32 distances, not squared; infinite where the index is -1.
    """

    indices: T
    distances: T


def knn[T: (np.ndarray, Tensor)](
    points: T,
    queries: T,
    k: int,
    backend: str = "auto",
    batch: BatchVector | None = None,
    query_batch: BatchVector | None = None,
    *,
    lengths: Sequence[int] | None = None,
    query_lengths: Sequence[int] | None = None,
) -> Neighbours[T]:
    """Find the `k` nearest of (N, 3) `points` to each of (M, 3) `queries`.

    Distances are computed in float32, after an origin is subtracted from float64 coordinates.
    Dense (B, N, 3) points and (B, M, 3) queries give (B, M, k) results, with indices within each cloud.

    Args:
        backend: "kdtree", "keops", or "auto" for the fastest that works on the points' device.
        batch: The sorted (N,) cloud index of each point. No neighbour lies in another cloud.
        lengths: Instead of `batch`, the sizes of the concatenated clouds.
        query_batch, query_lengths: The same for the queries. `query_lengths` defaults to `lengths`;
            `query_batch` defaults to `batch` only if the queries are the points.
    """
    _check_argument_order(queries, k, backend)
    is_same_input, has_batch_vector = queries is points, batch is not None or query_batch is not None
    flat_points, layout = flatten_batch(points, lengths, batch)
    if query_batch is None and query_lengths is None:
        if batch is not None and not (is_same_input or np.array_equal(to_numpy(queries), to_numpy(points), True)):
            raise InputError("queries differs from points, so batch does not apply to it; pass query_batch too")
        query_lengths = None if lengths is None and batch is None else layout.lengths
    flat_queries, query_layout = flatten_batch(queries, query_lengths, query_batch, "queries")
    if bool(layout.dense_shape) != bool(query_layout.dense_shape):
        raise InputError("only one of points and queries is a dense (B, N, 3) batch; pass both in the same form")
    if query_batch is not None and batch is None and lengths is None and len(query_layout.lengths) > 1:
        raise InputError("query_batch names several clouds, but points is one; pass batch too")
    if has_batch_vector:  # which does not show empty clouds at its end
        cloud_count = max(len(layout.lengths), len(query_layout.lengths))
        layout, query_layout = (
            BatchLayout(counts + [0] * (cloud_count - len(counts))) for counts in (layout.lengths, query_layout.lengths)
        )
    if len(layout.lengths) != len(query_layout.lengths):
        raise InputError(
            f"points and queries have unequal numbers of clouds: {len(layout.lengths)} and {len(query_layout.lengths)}"
        )
    xyz = validate_coordinates(flat_points)
    query_xyz = xyz if is_same_input else validate_coordinates(flat_queries, "queries")
    index_type = select_index_type(xyz, k, backend)

    indices = xyz.new_empty(len(query_xyz), k, dtype=torch.int64)
    distances = xyz.new_empty(len(query_xyz), k, dtype=torch.float32)
    for rows, query_rows in zip(layout.slices, query_layout.slices, strict=True):
        cloud = xyz[rows]
        is_self_query = is_same_input and rows == query_rows
        query_cloud = cloud if is_self_query else query_xyz[query_rows].to(xyz.device)
        output = Neighbours(indices[query_rows], distances[query_rows])
        _search_cloud(index_type, cloud, query_cloud, 0 if layout.dense_shape else rows.start, output)
    results = query_layout.unflatten_values(indices), query_layout.unflatten_values(distances)
    return cast(Neighbours[T], Neighbours(*results if isinstance(points, Tensor) else map(to_numpy, results)))


def _check_argument_order(queries: object, k: int, backend: str) -> None:
    """Raise for the positional arguments of PyTorch Geometric's `knn` and `knn_graph`."""
    call = "knn(points, queries, k, batch=..., query_batch=...)"
    if isinstance(queries, int | np.integer):
        raise InputError(f"queries is the number {queries}; for neighbours within a cloud, call knn(points, points, k)")
    if is_batch_vector(backend):
        raise make_misplaced_batch_error("backend", call)
    if getattr(k, "ndim", 0) or not hasattr(k, "__index__"):
        raise InputError(f"k has type {type(k).__name__}; expected an integer, as in {call}")
    if k < 1:
        raise InputError(f"k is {k}; ask for at least one neighbour")


def iterate_knn_blocks(xyz: Tensor, queries: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some (m,) rows of `queries` at a time, with their (m, k) neighbours in `xyz`.

    This needs little memory. Both clouds are finite float32, and `xyz` has `k` points or more.
    """
    index = select_index_type(xyz, k)(xyz)
    query_index = index if queries is xyz else type(index)(queries)
    order, query_order = index.order, query_index.order
    for block in split_range(len(queries), index.query_block_size):
        yield query_order[block], take_rows(order, index.find_neighbours(query_index, k, block))


def _search_cloud(
    index_type: type[NeighbourIndex], xyz: Tensor, queries: Tensor, first_row: int, output: Neighbours[Tensor]
) -> None:
    k = min(output.indices.shape[1], len(xyz))
    output.indices[:, k:], output.distances[:, k:] = -1, np.inf
    if k == 0:
        return
    dtype = torch.promote_types(xyz.dtype, queries.dtype)
    origin = compute_median_origin(xyz) if dtype == torch.float64 else None
    index = query_index = index_type(to_search_coordinates(xyz.to(dtype), origin))
    if queries is not xyz:
        query_index = index_type(to_search_coordinates(queries.to(dtype), origin))
    rows, query_order = (index.order + first_row).int(), query_index.order.int()
    for block in split_range(len(queries), index.query_block_size):
        neighbours = index.find_neighbours(query_index, k, block)
        block_xyz, block_rows = query_index.xyz[block], query_order[block]
        if is_on_accelerator(xyz):
            output.indices[block_rows, :k] = rows[neighbours].long()
            offsets = index.xyz[neighbours] - block_xyz[:, None]
            output.distances[block_rows, :k] = offsets.norm(dim=2)
        else:
            tensors = index.xyz, rows, block_xyz, block_rows, neighbours, *output
            kdtree.write_neighbours(*map(to_numpy, tensors))
