"""Exact nearest neighbours from a kd-tree that is searched by packets of 16 adjacent queries.

Each query has one vector lane. Adjacent queries visit nearly the same leaves, so they share one
traversal, and their candidate lists are kept sorted without branching.
"""

from typing import Any, NamedTuple

import numpy as np

from pc3d_kernels.cpu.runtime import get_thread_count, jit_inline, jit_kernel, jit_subroutine, run_in_parallel
from pc3d_kernels.cpu.simd import (
    broadcast_scalar,
    is_any_lane_set,
    load_vector,
    maximum,
    minimum,
    select_lanes,
    store_vector,
)

LEAF_SIZE = 16  # points in a leaf, and queries in a packet
_MIN_PARALLEL_POINTS = 8192  # below this, starting threads costs more than it saves


class KdTree(NamedTuple):
    """A kd-tree in arrays. Node 1 is the root, and node n has children 2n and 2n + 1."""

    points: np.ndarray  # (N, 4) float32 in leaf order: x, y, z, and the bits of the input row
    spans: np.ndarray  # (nodes, 2) int32 first and past-the-last point
    boxes: np.ndarray  # (nodes, 2, 4) float32 minimum and maximum corner

    @property
    def order(self) -> np.ndarray:
        """The (N,) int32 input index of each point."""
        return self.points[:, 3].view(np.int32)


def build_tree(xyz: np.ndarray) -> KdTree:
    """Build the kd-tree of finite (N, 3) points `xyz`."""
    depth = (max(len(xyz) - 1, 0) // LEAF_SIZE).bit_length() + 1
    points = np.empty((len(xyz), 4), np.float32)
    tree = KdTree(points, np.zeros((2**depth, 2), np.int32), np.empty((2**depth, 2, 4), np.float32))
    for axis in range(3):
        points[:, axis] = xyz[:, axis]
    tree.order[:] = np.arange(len(xyz), dtype=np.int32)
    tree.spans[1] = 0, len(xyz)

    # Split one tree level at a time until there is a subtree for every thread.
    top_depth = min((get_thread_count() - 1).bit_length(), depth - 1) if len(xyz) > _MIN_PARALLEL_POINTS else 0
    for depth_index in range(top_depth + 1):
        depth_count = 1 if depth_index < top_depth else depth - top_depth
        run_in_parallel(_build_subtrees, 2**depth_index, *tree, 2**depth_index, depth_count)
    return tree


def query_tree(tree: KdTree, queries: np.ndarray, k: int) -> np.ndarray:
    """Return (M, k) int32 indices into `tree.points`, nearest first, padded with -1 if N < k.

    `queries` is (M, 4) float32 like `tree.points`. Spatially sorted queries are fastest.
    """
    indices = np.empty((len(queries), k), np.int32)
    run_in_parallel(_query_packets, len(queries), *tree, queries, indices, grain_size=64 * LEAF_SIZE)
    return indices


@jit_kernel
def write_neighbours(
    points: np.ndarray,
    point_indices: np.ndarray,
    queries: np.ndarray,
    query_indices: np.ndarray,
    leaf_indices: np.ndarray,
    indices: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Convert (M, k) `leaf_indices` to `indices` and float32 `distances` in the input order."""
    for query in range(len(leaf_indices)):
        x, y, z, row = queries[query, 0], queries[query, 1], queries[query, 2], query_indices[query]
        for slot in range(leaf_indices.shape[1]):
            neighbour = np.uintp(leaf_indices[query, slot])
            dx = x - points[neighbour, 0]
            dy = y - points[neighbour, 1]
            dz = z - points[neighbour, 2]
            indices[row, slot] = point_indices[neighbour]
            distances[row, slot] = np.sqrt(dx * dx + dy * dy + dz * dz)


@jit_kernel
def find_first_marked(neighbours: np.ndarray, markers: np.ndarray) -> np.ndarray:
    """Return the first non-negative marker of each row of (N, k) `neighbours`, or -1, as int32."""
    first_markers = np.empty(len(neighbours), np.int32)
    for row in range(len(neighbours)):
        first_marker = -1
        for slot in range(neighbours.shape[1] - 1, -1, -1):
            marker = markers[neighbours[row, slot]]
            first_marker = marker if marker >= 0 else first_marker
        first_markers[row] = first_marker
    return first_markers


@jit_kernel
def _build_subtrees(
    points: np.ndarray, spans: np.ndarray, boxes: np.ndarray, first_root: int, depth_count: int, start: int, stop: int
) -> None:
    for root in range(first_root + start, first_root + stop):
        for depth_index in range(depth_count):
            for node in range(root << depth_index, (root + 1) << depth_index):
                _split_node(points, spans, boxes, node)


@jit_inline
def _split_node(points: np.ndarray, spans: np.ndarray, boxes: np.ndarray, node: int) -> None:
    """Compute the box of `node`, and split its longest axis so that the leaves are full."""
    start, stop = np.intp(spans[node, 0]), np.intp(spans[node, 1])
    low, high = broadcast_scalar(np.float32(np.inf), 4), broadcast_scalar(np.float32(-np.inf), 4)
    for row in range(start, stop):
        point = load_vector(points, (row, 0), 4)
        low, high = minimum(low, point), maximum(high, point)
    store_vector(boxes, (node, 0, 0), low)
    store_vector(boxes, (node, 1, 0), high)
    if stop - start <= LEAF_SIZE:
        return
    axis, max_extent = 0, np.float32(-1)
    for candidate in range(3):
        extent = boxes[node, 1, candidate] - boxes[node, 0, candidate]
        if extent > max_extent:
            axis, max_extent = candidate, extent
    split_index = start + (stop - start + 2 * LEAF_SIZE - 1) // (2 * LEAF_SIZE) * LEAF_SIZE
    _quickselect(points, axis, start, split_index, stop)
    spans[2 * node, 0], spans[2 * node, 1] = start, split_index
    spans[2 * node + 1, 0], spans[2 * node + 1, 1] = split_index, stop


@jit_inline
def _quickselect(points: np.ndarray, axis: int, start: Any, split_index: Any, stop: Any) -> None:
    """Move the points with the smallest `axis` coordinates in front of `split_index`."""
    rng_state = 1
    while start < split_index < stop:
        # Scans contain sorted and periodic runs, so pivots come from pseudo-random rows.
        rng_state = (rng_state * 1103515245 + 12345) & 0xFFFF
        stride = (stop - start) // 3
        row = start + (stride * rng_state >> 16)
        a, b, c = points[row, axis], points[row + stride, axis], points[row + 2 * stride, axis]
        pivot = max(min(a, b), min(max(a, b), c))
        boundary = _partition_points(points, axis, start, stop, pivot, 0)
        if boundary == start:  # the pivot is the minimum: include ties, or the loop never ends
            start = _partition_points(points, axis, start, stop, pivot, 1)
        elif boundary < split_index:
            start = boundary
        else:
            stop = boundary


@jit_inline
def _partition_points(points: np.ndarray, axis: int, start: Any, stop: Any, pivot: float, include_equal: int) -> Any:
    """Move points below `pivot` to the front. Swapping every row avoids mispredicted branches."""
    boundary = start
    for row in range(start, stop):
        value = points[np.uintp(row), np.uintp(axis)]
        point = load_vector(points, (row, 0), 4)
        store_vector(points, (row, 0), load_vector(points, (boundary, 0), 4))
        store_vector(points, (boundary, 0), point)
        boundary += value <= pivot if include_equal else value < pivot
    return boundary


@jit_kernel
def _query_packets(
    points: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    indices: np.ndarray,
    start: int,
    stop: int,
) -> None:
    k = indices.shape[1]
    packet = np.empty((3, LEAF_SIZE), np.float32)
    best_distances, best_indices = (np.empty((k, LEAF_SIZE), np.float32), np.empty((k, LEAF_SIZE), np.int32))
    stack = np.empty(64, np.intp)
    for packet_start in range(start, stop, LEAF_SIZE):
        for lane in range(LEAF_SIZE):
            for axis in range(3):
                packet[axis, lane] = queries[min(packet_start + lane, stop - 1), axis]
        for slot in range(k):
            store_vector(best_distances, (slot, 0), broadcast_scalar(np.float32(np.inf), LEAF_SIZE))
            store_vector(best_indices, (slot, 0), broadcast_scalar(np.int32(-1), LEAF_SIZE))
        _traverse_tree(points, spans, boxes, packet, best_distances, best_indices, stack)
        for lane in range(min(LEAF_SIZE, stop - packet_start)):
            for slot in range(k):
                indices[packet_start + lane, slot] = best_indices[slot, lane]


@jit_subroutine
def _traverse_tree(
    points: np.ndarray,
    spans: np.ndarray,
    boxes: np.ndarray,
    packet: np.ndarray,
    best_distances: np.ndarray,
    best_indices: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Visit every leaf that could improve any lane's list, nearer leaves first."""
    x, y, z = (
        load_vector(packet, (0, 0), LEAF_SIZE),
        load_vector(packet, (1, 0), LEAF_SIZE),
        load_vector(packet, (2, 0), LEAF_SIZE),
    )
    max_distance = broadcast_scalar(np.float32(np.inf), LEAF_SIZE)
    stack[0], stack_size = 1, 1
    while stack_size:
        stack_size -= 1
        node = stack[stack_size]
        dx = _compute_axis_distance(boxes, node, 0, x)
        dy = _compute_axis_distance(boxes, node, 1, y)
        dz = _compute_axis_distance(boxes, node, 2, z)
        if not is_any_lane_set(dx * dx + dy * dy + dz * dz < max_distance):
            continue
        if spans[node, 1] - spans[node, 0] > LEAF_SIZE:
            is_right_first = _compute_box_distance(boxes, 2 * node + 1, packet) < _compute_box_distance(
                boxes, 2 * node, packet
            )
            stack[stack_size], stack[stack_size + 1] = (2 * node + 1 - is_right_first, 2 * node + is_right_first)
            stack_size += 2
            continue
        for row in range(np.uint32(spans[node, 0]), np.uint32(spans[node, 1])):
            dx, dy, dz = x - points[row, 0], y - points[row, 1], z - points[row, 2]
            squared_distance = dx * dx + dy * dy + dz * dz
            if is_any_lane_set(squared_distance < max_distance):
                max_distance = _insert_candidate(
                    best_distances, best_indices, squared_distance, broadcast_scalar(np.int32(row), LEAF_SIZE)
                )


@jit_inline
def _compute_axis_distance(boxes: np.ndarray, node: int, axis: int, position: Any) -> Any:
    """Return each lane's distance from `position` to the box of `node` along `axis`."""
    return maximum(maximum(boxes[node, 0, axis] - position, position - boxes[node, 1, axis]), 0)


@jit_inline
def _compute_box_distance(boxes: np.ndarray, node: int, packet: np.ndarray) -> Any:
    """Return the squared distance from the middle query of `packet` to the box of `node`."""
    squared_distance = np.float32(0)
    for axis in range(3):
        position = packet[axis, LEAF_SIZE // 2]
        distance = max(boxes[node, 0, axis] - position, position - boxes[node, 1, axis], np.float32(0))
        squared_distance += distance * distance
    return squared_distance


@jit_inline
def _insert_candidate(
    best_distances: np.ndarray, best_indices: np.ndarray, squared_distance: Any, point_indices: Any
) -> Any:
    """Insert a candidate into each lane's sorted list, and return the lists' largest distances."""
    slot_distance = squared_distance
    for slot in range(len(best_distances)):
        stored_distance = load_vector(best_distances, (slot, 0), LEAF_SIZE)
        stored_indices = load_vector(best_indices, (slot, 0), LEAF_SIZE)
        is_closer = squared_distance < stored_distance
        slot_distance = minimum(squared_distance, stored_distance)
        squared_distance = maximum(stored_distance, squared_distance)
        store_vector(best_distances, (slot, 0), slot_distance)
        store_vector(best_indices, (slot, 0), select_lanes(is_closer, point_indices, stored_indices))
        point_indices = select_lanes(is_closer, stored_indices, point_indices)
    return slot_distance
