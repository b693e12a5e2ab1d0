"""The neighbour pyramid: every index that RandLA-Net needs, for ever sparser samples of a cloud."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from pc3d.core.errors import InputError
from pc3d.ops.backend import is_on_accelerator
from pc3d.ops.batching import BatchVector, flatten_batch, is_batch_vector, make_misplaced_batch_error
from pc3d.ops.coordinates import Coordinates, to_search_coordinates, validate_coordinates
from pc3d.ops.geometric_sampling import SamplerName, select_farthest_indices, select_sparsest_indices
from pc3d.ops.neighbour_index import NeighbourIndex, select_index_type
from pc3d.ops.random_sampling import compute_rank_priorities, select_by_priority
from pc3d.ops.tensors import take_rows, to_tensor
from pc3d_kernels.cpu.points import kdtree

_MAX_LEVEL_COUNT = 16  # of a plausible pyramid; longer `ratios` with one value a point are a batch vector


class PyramidLevel(NamedTuple):
    """n points, of which m are kept for the next level. Indices are int32."""

    xyz: Tensor  # (n, 3) float32
    neighbours: Tensor  # (n, k) nearest first, the point itself included; repeated if n < k
    groups: Tensor  # (m, k) the neighbours of each kept point
    nearest: Tensor  # (n,) the nearest point of the next level

    def extract_block_with_halo(self, block: slice, hops: int) -> tuple[Tensor, PyramidLevel]:
        """Return the indices and the level of `block`, followed by the points within `hops` of it.

        The outermost points are their own neighbours, and there are no links to the next level.
        """

        def is_outside(indices: Tensor) -> Tensor:
            return (indices < block.start) | (indices >= block.stop)

        def to_local_indices(indices: Tensor) -> Tensor:
            halo_indices = len(core) + torch.searchsorted(halo, indices, out_int32=True)
            return torch.where(is_outside(indices), halo_indices, indices - block.start)

        core = self.neighbours[block]
        # Points are sorted in space, so only the few on the block's boundary reach outside it.
        is_boundary = (core.amin(dim=1) < block.start) | (core.amax(dim=1) >= block.stop)
        boundary = is_boundary.nonzero()[:, 0]
        reached = core[boundary]
        halo = inner_halo = core.new_empty(0)
        for _ in range(hops):
            inner_halo, halo = halo, torch.cat([halo, reached[is_outside(reached)]]).unique()
            reached = self.neighbours[halo]

        self_loops = to_local_indices(halo)[:, None].expand(-1, core.shape[1])
        neighbours = torch.cat([core - block.start, self_loops])
        neighbours[boundary] = to_local_indices(core[boundary])
        neighbours[to_local_indices(inner_halo)] = to_local_indices(self.neighbours[inner_halo])
        indices = torch.cat([torch.arange(block.start, block.stop, device=halo.device), halo])
        return indices, PyramidLevel(take_rows(self.xyz, indices), neighbours, core[:0], halo[:0])


class Pyramid(NamedTuple):
    """Levels from dense to sparse. Their points are sorted in space, to be close in memory too."""

    order: Tensor  # (N,) int64 input row of each point of the first level
    levels: tuple[PyramidLevel, ...]

    def to(self, device: torch.device | str) -> Pyramid:
        levels = (PyramidLevel(*(tensor.to(device) for tensor in level)) for level in self.levels)
        return Pyramid(self.order.to(device), tuple(levels))

    @staticmethod
    def concatenate(pyramids: Sequence[Pyramid]) -> Pyramid:
        """Return one pyramid for a batch of concatenated clouds. No index crosses between them."""
        if len(pyramids) == 1:
            return pyramids[0]
        levels = []
        for same_levels in zip(*(pyramid.levels for pyramid in pyramids), strict=True):
            xyz, neighbours, groups, nearest = zip(*same_levels, strict=True)
            pairs = (neighbours, xyz), (groups, xyz), (nearest, groups)
            indices = (_concatenate_indices(*pair) for pair in pairs)
            levels.append(PyramidLevel(torch.cat(xyz), *indices))
        orders = [pyramid.order for pyramid in pyramids]
        return Pyramid(_concatenate_indices(orders, orders), tuple(levels))


def build_pyramid(
    points: Coordinates,
    ratios: Sequence[int] = (4, 4, 4, 4),
    k: int = 16,
    *,
    lengths: Sequence[int] | None = None,
    batch: BatchVector | None = None,
    sampling_priorities: Tensor | None = None,
    seed: int = 0,
    backend: str = "auto",
    sampler: SamplerName = "random",
) -> Pyramid:
    """Subsample (N, 3) `points` by each of `ratios` in turn, with `k` exact neighbours a point.

    Dense (B, N, 3) points give the pyramid of their B * N concatenated rows.

    Args:
        lengths: The sizes of several concatenated clouds, for a ragged batch.
        batch: Instead of `lengths`, the sorted (N,) cloud index of each point.
        sampling_priorities: (N,) numbers in [0, 1]; points with low ones reach the sparsest levels.
            By default they are drawn from `seed`.
        backend: As for `knn`.
        sampler: "random", "farthest" or "inverse-density".
    """
    flat_points, layout = flatten_batch(points, lengths, batch)
    xyz = validate_coordinates(flat_points)
    if is_batch_vector(k) or (is_batch_vector(ratios) and len(ratios) == len(xyz) > _MAX_LEVEL_COUNT):
        name = "k" if is_batch_vector(k) else "ratios"
        raise make_misplaced_batch_error(name, "build_pyramid(points, ratios, k, batch=...)")
    if sampling_priorities is not None:
        if (shape := tuple(sampling_priorities.shape)) != (layout.dense_shape or (len(xyz),)):
            raise InputError(f"sampling_priorities has shape {shape}; give one for each point")
        sampling_priorities = sampling_priorities.flatten()
    if k < 1 or min(ratios, default=0) < 1:
        raise InputError(f"k is {k} and the ratios are {list(ratios)}; each must be 1 or more")
    if sampler not in get_args(SamplerName):
        raise InputError(f"there is no sampler {sampler!r}; use {', '.join(get_args(SamplerName))}")

    index_type, pyramids = select_index_type(xyz, k, backend), []
    for rows in layout.slices:
        if sampling_priorities is None:
            priorities = compute_rank_priorities(rows.stop - rows.start, seed)
        else:
            priorities = sampling_priorities[rows]
        index = index_type(to_search_coordinates(xyz[rows]))
        pyramids.append(_build_levels(index, to_tensor(priorities, xyz.device), ratios, k, sampler))
    return Pyramid.concatenate(pyramids)


def _build_levels(
    index: NeighbourIndex, priorities: Tensor, ratios: Sequence[int], k: int, sampler: SamplerName
) -> Pyramid:
    order = index.order.long()
    priorities, levels = take_rows(priorities, order), []
    for ratio, total_ratio in zip(ratios, accumulate(ratios, mul), strict=True):
        xyz = index.xyz.contiguous()
        neighbours = index.find_neighbours(index, min(k, len(xyz)) or k)
        if 0 < len(xyz) < k:
            neighbours = neighbours.repeat(1, k)[:, :k].contiguous()
        if sampler == "random" or not len(xyz):
            kept = select_by_priority(priorities, total_ratio)
        elif sampler == "farthest":
            kept = select_farthest_indices(xyz, ratio, first=int(priorities.argmin()))
        else:
            kept = select_sparsest_indices(xyz, neighbours, ratio)
        sparse_index = type(index)(take_rows(xyz, kept))
        kept = take_rows(kept, sparse_index.order)
        nearest = _find_nearest_kept(index, neighbours, kept, sparse_index)
        levels.append(PyramidLevel(xyz, neighbours, take_rows(neighbours, kept), nearest))
        index, priorities = sparse_index, take_rows(priorities, kept)
    return Pyramid(order, tuple(levels))


def _find_nearest_kept(index: NeighbourIndex, neighbours: Tensor, kept: Tensor, sparse_index: NeighbourIndex) -> Tensor:
    """99% of points have a kept point among their sorted neighbours; only the rest are searched."""
    sparse_indices = neighbours.new_full((len(neighbours),), -1)
    sparse_indices[kept] = torch.arange(len(kept), dtype=torch.int32, device=kept.device)
    if is_on_accelerator(neighbours):
        candidates = sparse_indices[neighbours]
        nearest = candidates.gather(1, (candidates >= 0).byte().argmax(dim=1, keepdim=True))[:, 0]
    else:
        nearest = to_tensor(kdtree.find_first_marked(neighbours.numpy(), sparse_indices.numpy()))
    missing = (nearest < 0).nonzero()[:, 0]
    nearest[missing] = sparse_index.find_neighbours(index, 1, missing)[:, 0]
    return nearest


def _concatenate_indices(indices: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Concatenate index tensors, each shifted by the lengths of the `targets` before its own."""
    starts = accumulate(map(len, targets[:-1]), initial=0)
    return torch.cat([tensor + start for tensor, start in zip(indices, starts, strict=True)])
