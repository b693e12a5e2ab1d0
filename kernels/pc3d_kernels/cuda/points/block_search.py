"""Exact nearest neighbours in near-linear time, using any brute-force search of blocks.

Points are sorted into compact blocks. A first search of a few nearby blocks bounds each query's
neighbour distance, and a second searches only the blocks within that bound.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

MAX_BLOCK_POINTS = 192  # points; KeOps assigns this many to one thread block
MAX_DENSE_PAIRS = 1 << 27  # up to this count, comparing all pairs is faster than sorting
_LEVELS_PER_STEP = 3  # tree levels per traversal step, each of which synchronises the device


class PointBlocks(NamedTuple):
    """The leaves of a balanced kd-tree. All except the last ones have `size` points."""

    xyz: Tensor  # (N, 3) float32 in leaf order
    order: Tensor  # (N,) int64 input index of each point
    size: int
    boxes: Tensor  # (leaves, 2, 3) minimum and maximum corner; inverted for an empty leaf

    @property
    def nonempty_count(self) -> int:
        return -(-len(self.xyz) // self.size)


class BlockPairs(NamedTuple):
    """Indices of the query and point blocks to compare, sorted lexicographically."""

    queries: Tensor
    points: Tensor


# Returns (M, k) squared distances and indices, nearest first. Without pairs, it searches all.
BruteForceSearch = Callable[[PointBlocks, PointBlocks, BlockPairs | None, int], tuple[Tensor, Tensor]]


def build_blocks(xyz: Tensor) -> PointBlocks:
    """Sort finite (N, 3) float32 points `xyz` into blocks."""
    depth = (max(len(xyz) - 1, 0) // MAX_BLOCK_POINTS).bit_length()
    block_size = max(1, -(-len(xyz) // 2**depth))
    # NaN padding sorts last in every node, so it stays at the end of the array.
    points = torch.cat([xyz, xyz.new_full(((block_size << depth) - len(xyz), 3), torch.nan)])
    order = torch.arange(len(points), device=xyz.device)
    for level in range(depth):
        nodes = points.view(2**level, -1, 3)
        low, high = _compute_boxes(nodes, nodes).unbind(1)
        axis = (high - low).argmax(dim=1)[:, None, None].expand(-1, nodes.shape[1], 1)
        permutation = nodes.gather(2, axis)[..., 0].argsort(dim=1, stable=True)
        points = nodes.gather(1, permutation[..., None].expand_as(nodes))
        order = order.view(2**level, -1).gather(1, permutation)
    leaves = points.view(-1, block_size, 3)
    xyz, order = leaves.flatten(0, 1)[: len(xyz)], order.flatten()[: len(xyz)]
    return PointBlocks(xyz, order, block_size, _compute_boxes(leaves, leaves))


def search_blocks(
    points: PointBlocks, queries: PointBlocks, k: int, brute_force: BruteForceSearch
) -> tuple[Tensor, Tensor]:
    """Return (M, k) float32 squared distances and int32 indices in block order, for k <= N."""
    if len(points.xyz) * len(queries.xyz) <= MAX_DENSE_PAIRS:
        return brute_force(points, queries, None, k)
    tree = _build_box_levels(points.boxes)
    nearby_pairs = _find_nearby_blocks(points, queries, tree, k)
    max_distances = brute_force(points, queries, nearby_pairs, k)[0][:, -1]
    bounded_pairs = _find_blocks_within(queries, max_distances, tree)
    pair_keys = torch.cat(
        [
            pairs_subset.queries * len(points.boxes) + pairs_subset.points
            for pairs_subset in (nearby_pairs, bounded_pairs)
        ]
    )
    pair_keys = pair_keys.unique()
    pairs = BlockPairs(pair_keys // len(points.boxes), pair_keys % len(points.boxes))
    return brute_force(points, queries, pairs, k)


def _compute_boxes(low: Tensor, high: Tensor) -> Tensor:
    """Return the (nodes, 2, 3) bounding boxes of (nodes, n, 3) corners, ignoring NaN."""
    inf = torch.inf
    low, high = low.nan_to_num(inf, inf, -inf), high.nan_to_num(-inf, inf, -inf)
    return torch.stack([low.amin(dim=1), high.amax(dim=1)], dim=1)


def _build_box_levels(boxes: Tensor) -> list[Tensor]:
    """Return the boxes of every `_LEVELS_PER_STEP`-th tree level, from the root to the leaves."""
    levels = [boxes]
    while len(boxes) > 1:
        groups = boxes.view(-1, min(len(boxes), 2**_LEVELS_PER_STEP), 2, 3)
        levels.insert(0, boxes := _compute_boxes(groups[:, :, 0], groups[:, :, 1]))
    return levels


def _compute_squared_distance(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    separation = torch.maximum(boxes_a[..., 0, :] - boxes_b[..., 1, :], boxes_b[..., 0, :] - boxes_a[..., 1, :])
    return separation.clamp(min=0).square().sum(dim=-1)


def _get_children(nodes: Tensor, parent_boxes: Tensor, child_boxes: Tensor) -> Tensor:
    fanout = len(child_boxes) // len(parent_boxes)
    return nodes[:, None] * fanout + torch.arange(fanout, device=nodes.device)


def _find_nearby_blocks(points: PointBlocks, queries: PointBlocks, tree: list[Tensor], k: int) -> BlockPairs:
    """Pair each query block with consecutive nearby blocks that hold at least `k` points."""
    query_blocks = torch.arange(queries.nonempty_count, device=queries.xyz.device)
    nearest_nodes = query_blocks
    if queries is not points:
        middle_indices = (query_blocks * queries.size + queries.size // 2).clamp(max=len(queries.xyz) - 1)
        position = queries.xyz[middle_indices][:, None, None].expand(-1, 1, 2, 3)
        nearest_nodes = query_blocks * 0
        for parent_boxes, child_boxes in pairwise(tree):
            children = _get_children(nearest_nodes, parent_boxes, child_boxes)
            nearest_nodes = children.gather(
                1, _compute_squared_distance(position, child_boxes[children]).argmin(1, True)
            )[:, 0]
    run_length = min(points.nonempty_count, -(-k // points.size) + 1)  # the last may have one point
    run_starts = (nearest_nodes // 2 * 2).clamp(max=points.nonempty_count - run_length)  # sibling leaves
    point_blocks = run_starts[:, None] + torch.arange(run_length, device=query_blocks.device)
    return BlockPairs(query_blocks.repeat_interleave(run_length), point_blocks.flatten())


def _find_blocks_within(queries: PointBlocks, max_distances: Tensor, tree: list[Tensor]) -> BlockPairs:
    """Pair each query block with blocks that may hold a point within squared `max_distances`."""
    # The comparison is strict, or coincident points would all be compared with each other.
    padding = max_distances.new_full((queries.nonempty_count * queries.size - len(max_distances), 4), torch.nan)
    padded_queries = torch.cat([torch.cat([queries.xyz, max_distances[:, None]], dim=1), padding])
    xyz, max_distances = padded_queries.view(queries.nonempty_count, -1, 4).split(3, dim=2)
    radius = max_distances.sqrt() * 1.0001
    block_max_distances = max_distances.nan_to_num(0).amax(dim=(1, 2)) * 1.0001
    search_boxes = _compute_boxes(xyz - radius, xyz + radius)
    query_blocks = torch.arange(queries.nonempty_count, device=xyz.device)
    nodes = query_blocks * 0
    for parent_boxes, child_boxes in pairwise(tree):
        children = _get_children(nodes, parent_boxes, child_boxes)
        boxes = child_boxes[children]
        is_near = (
            _compute_squared_distance(queries.boxes[query_blocks, None], boxes)
            < block_max_distances[query_blocks, None]
        )
        pair, child = (
            (is_near & (_compute_squared_distance(search_boxes[query_blocks, None], boxes) == 0)).nonzero().unbind(1)
        )
        query_blocks, nodes = query_blocks[pair], children[pair, child]
    return BlockPairs(query_blocks, nodes)
