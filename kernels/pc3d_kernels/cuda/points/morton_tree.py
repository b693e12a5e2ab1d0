"""Exact nearest neighbours as Triton kernels.

Points are sorted along a Morton curve. Consecutive points form the leaves of a bounding box tree,
which each program traverses for a few queries, nearest box first.
"""

# Triton interprets parameter annotations, so only constexpr parameters are annotated.
# mypy: disable-error-code="no-untyped-def"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pc3d_kernels.cuda.runtime import launch_kernel

ROWS, QUERIES = 256, 4  # per program, of the Morton code and the search kernel
_LEAF_SIZE, _FANOUT, _SAMPLE_SIZE = tl.constexpr(32), tl.constexpr(8), tl.constexpr(16)
_INFINITE_KEY = tl.constexpr(0x7F800000 << 32)  # a key of infinite distance


class MortonTree(NamedTuple):
    xyz: Tensor  # (N, 3) float32 in leaf order
    order: Tensor  # (N,) int64 input index of each point
    boxes: Tensor  # (nodes, 6) minimum corner and negated maximum; n's children start at 8 n + 1
    depth: int

    def find_neighbours(self, queries: Tensor, k: int) -> Tensor:
        """Return (M, k) int32 leaf-order indices for (M, 3) `queries`, nearest first; k <= N.

        Spatially sorted queries are fastest.
        """
        out = queries.new_empty(len(queries), k, dtype=torch.int32)
        launch_kernel(
            search_kernel, -(-len(queries) // QUERIES), self.xyz, self.boxes, queries.contiguous(),
            out, len(self.xyz), len(queries), k, _count_nodes(self.depth),
            K=1 << (k - 1).bit_length(), Q=QUERIES, num_warps=1,
        )  # fmt: skip
        return out


@triton.jit
def _interleave_zero_bits(value):
    """Insert two zero bits after each of the 21 bits of `value`."""
    value = (value | value << 32) & 0x1F00000000FFFF
    value = (value | value << 16) & 0x1F0000FF0000FF
    value = (value | value << 8) & 0x100F00F00F00F00F
    value = (value | value << 4) & 0x10C30C30C30C30C3
    return (value | value << 2) & 0x1249249249249249


@triton.jit(do_not_specialize=["point_count"])
def morton_code_kernel(xyz, codes, point_count, ROWS: tl.constexpr):
    """Write Morton codes, scaled by a trimmed sample so that an outlier cannot coarsen them."""
    axis, slot = tl.arange(0, 4)[None, :], tl.arange(0, _SAMPLE_SIZE).to(tl.int64)[:, None]
    sample = tl.load(xyz + slot * point_count // _SAMPLE_SIZE * 3 + axis, axis < 3, 0.0)
    low = tl.min(tl.where(sample > tl.min(sample, 0)[None, :], sample, tl.max(sample, 0)[None]), 0)
    high = tl.max(tl.where(sample < tl.max(sample, 0)[None, :], sample, low[None, :]), 0)
    extent = tl.max(high - low)
    voxel_size = tl.where(extent > 1e-20, extent, 1.0) / 2**16

    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    points = tl.load(xyz + row[:, None] * 3 + axis, (row[:, None] < point_count) & (axis < 3), 0.0)
    # Beyond 16 times the sample's extent, the curve wraps around.
    voxels = tl.minimum(tl.maximum((points - low[None, :]) / voxel_size, -1e18), 1e18).to(tl.int64)
    bits = _interleave_zero_bits((voxels + 2**20) & (2**21 - 1)) << axis
    tl.store(codes + row, tl.sum(tl.where(axis < 3, bits, 0), 1), row < point_count)


@triton.jit(do_not_specialize=["point_count", "first_leaf"])
def boxes_kernel(xyz, order, sorted_xyz, boxes, point_count, first_leaf):
    """Copy the points of one node's leaves in sorted order, and expand its ancestors' boxes."""
    leaf, component = tl.program_id(0) * _FANOUT + tl.arange(0, _FANOUT), tl.arange(0, 8)
    index = (leaf[:, None, None] * _LEAF_SIZE + tl.arange(0, _LEAF_SIZE)[None, :, None]).to(tl.int64)
    column, mask = component[None, None, :], index < point_count
    values = tl.load(xyz + tl.load(order + index, mask, 0) * 3 + column % 3)
    tl.store(sorted_xyz + index * 3 + column, values, mask & (column < 3))
    box = tl.min(tl.where(mask, tl.where(column < 3, values, -values), float("inf")), 1)
    tl.store(boxes + (first_leaf + leaf[:, None]) * 6 + component[None, :], box, component[None, :] < 6)
    parent_box, node = tl.min(box, 0), first_leaf + tl.program_id(0) * _FANOUT
    while node > 0:
        node = (node - 1) // _FANOUT
        tl.atomic_min(boxes + node * 6 + component, parent_box, component < 6, sem="relaxed")


@triton.jit
def _pack_keys(squared_distances, indices):
    """Return int64 keys that sort by distance, then by index."""
    return squared_distances.to(tl.int32, bitcast=True).to(tl.int64) << 32 | indices


@triton.jit
def _compute_squared_distance(box, position):
    distance = tl.maximum(tl.maximum(tl.load(box) - position, position + tl.load(box + 3)), 0.0)
    return distance * distance


@triton.jit
def _merge_leaf(best_keys, max_key, xyz, leaf, point_count, x, y, z):
    """Replace each query's farthest neighbours with any nearer points of `leaf`."""
    index = leaf * _LEAF_SIZE + tl.arange(0, _LEAF_SIZE)[:, None]
    point = xyz + tl.minimum(index, point_count - 1).to(tl.int64) * 3
    dx, dy, dz = tl.load(point) - x, tl.load(point + 1) - y, tl.load(point + 2) - z
    squared_distances = tl.where(index < point_count, dx * dx + dy * dy + dz * dz, float("inf"))
    keys = _pack_keys(squared_distances, index)
    min_key = tl.min(keys, 0)
    while tl.max((min_key < max_key).to(tl.int32)) > 0:
        best_keys = tl.where(best_keys == max_key[None, :], tl.minimum(min_key, max_key)[None, :], best_keys)
        max_key = tl.max(best_keys, 0)
        min_key = tl.min(tl.where(keys > min_key[None, :], keys, _INFINITE_KEY), 0)
    return best_keys, max_key


@triton.jit(do_not_specialize=["point_count", "query_count", "k", "first_leaf"])
def search_kernel(
    xyz, boxes, queries, out, point_count, query_count, k, first_leaf,
    K: tl.constexpr, Q: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * Q + tl.arange(0, Q)
    query = queries + tl.minimum(row, query_count - 1)[None, :] * 3
    x, y, z = tl.load(query), tl.load(query + 1), tl.load(query + 2)
    slot, child = tl.arange(0, K)[:, None], tl.arange(0, _FANOUT)[:, None]
    # Unused slots never hold the maximum, and the other slots have distinct keys.
    best_keys = tl.where(slot < k, _INFINITE_KEY - 1 - slot.to(tl.int64), -1) + tl.zeros((K, Q), tl.int64)
    max_key = tl.max(best_keys, 0)
    node, visited = point_count * 0, tl.zeros((), tl.int64)  # a bit per child, a byte per level
    while node >= 0:
        box = boxes + (node * _FANOUT + 1 + child) * 6
        box_distances = (
            _compute_squared_distance(box, x)
            + _compute_squared_distance(box + 1, y)
            + _compute_squared_distance(box + 2, z)
        ).to(tl.int32, bitcast=True)
        # The comparison is strict, or coincident points would all be compared with each other.
        is_candidate = (box_distances < (max_key >> 32).to(tl.int32)[None, :]) & ((visited >> child) & 1 == 0)
        nearest_child = tl.min(tl.min(tl.where(is_candidate, box_distances & -_FANOUT | child, 2**31 - 1), 0))
        child_node = node * _FANOUT + 1 + nearest_child % _FANOUT
        new_visited = visited | (1 << nearest_child % _FANOUT)
        if nearest_child == 2**31 - 1:
            node, visited = (node + _FANOUT - 1) // _FANOUT - 1, visited >> _FANOUT
        elif child_node < first_leaf:
            node, visited = child_node, new_visited << _FANOUT
        else:
            best_keys, max_key = _merge_leaf(best_keys, max_key, xyz, child_node - first_leaf, point_count, x, y, z)
            visited = new_visited

    min_key, rank = tl.full((Q,), -1, tl.int64), k * 0
    while rank < k:
        min_key = tl.min(tl.where(best_keys > min_key[None, :], best_keys, _INFINITE_KEY), 0)
        tl.store(out + row * k + rank, min_key.to(tl.int32), row < query_count)
        rank += 1


def build_tree(xyz: Tensor) -> MortonTree:
    """Build the tree of finite (N, 3) float32 `xyz`. N <= 2**29, more than fits on a GPU."""
    point_count, xyz = len(xyz), xyz.contiguous()
    depth = max(1, -(-(max(point_count - 1, 0) // _LEAF_SIZE.value).bit_length() // 3))
    codes, sorted_xyz = xyz.new_empty(point_count, dtype=torch.int64), torch.empty_like(xyz)
    launch_kernel(morton_code_kernel, -(-point_count // ROWS), xyz, codes, point_count, ROWS=ROWS)
    order, boxes = codes.argsort(stable=True), xyz.new_full((_count_nodes(depth + 1), 6), torch.inf)
    program_count = -(-point_count // (_LEAF_SIZE.value * _FANOUT.value))
    launch_kernel(boxes_kernel, program_count, xyz, order, sorted_xyz, boxes, point_count, _count_nodes(depth))
    return MortonTree(sorted_xyz, order, boxes, depth)


def _count_nodes(level_count: int) -> int:
    return (_FANOUT.value**level_count - 1) // (_FANOUT.value - 1)
