"""Farthest-point and inverse-density sampling, which RandLA-Net's paper compares with random."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from torch import Tensor

from pc3d.core.errors import InputError
from pc3d.ops.batching import BatchVector, flatten_batch
from pc3d.ops.coordinates import Coordinates, to_search_coordinates, validate_coordinates
from pc3d.ops.neighbours import knn
from pc3d.ops.random_sampling import check_sampler_arguments, compute_sample_size
from pc3d.ops.tensors import take_rows, to_numpy, to_tensor
from pc3d_kernels.cpu.points import farthest_point, kdtree

SamplerName = Literal["random", "farthest", "inverse-density"]


def farthest_point_sample(
    points: Coordinates,
    ratio: int,
    first: int = 0,
    *,
    lengths: Sequence[int] | None = None,
    batch: BatchVector | None = None,
) -> np.ndarray:
    """Return the indices of one in `ratio` of (N, 3) `points`: `first`, then each farthest one.

    A batch is sampled as by `random_sample`, and `first` is an index within each cloud.
    """
    check_sampler_arguments("farthest_point_sample", ratio=ratio, first=first)
    flat_points, layout = flatten_batch(points, lengths, batch)
    return layout.sample_clouds(lambda rows: _sample_farthest(flat_points[rows], ratio, first))


def inverse_density_sample(
    points: Coordinates,
    ratio: int,
    k: int = 16,
    *,
    lengths: Sequence[int] | None = None,
    batch: BatchVector | None = None,
) -> np.ndarray:
    """Return the sorted indices of the one in `ratio` points with the farthest `k` neighbours.

    A batch is sampled as by `random_sample`.
    """
    check_sampler_arguments("inverse_density_sample", ratio=ratio, k=k)
    flat_points, layout = flatten_batch(points, lengths, batch)
    return layout.sample_clouds(lambda rows: _sample_sparsest(flat_points[rows], ratio, k))


def _sample_farthest(points: Coordinates, ratio: int, first: int) -> np.ndarray:
    xyz = to_numpy(to_search_coordinates(validate_coordinates(points)))
    if not len(xyz):
        return np.empty(0, np.intp)
    if not 0 <= first < len(xyz):
        raise InputError(f"first is {first}; give one of the {len(xyz):,} rows")
    order = kdtree.build_tree(xyz).order
    indices = select_farthest_indices(to_tensor(xyz[order]), ratio, int(np.argmax(order == first)))
    return order[indices.numpy()].astype(np.intp)


def _sample_sparsest(points: Coordinates, ratio: int, k: int) -> np.ndarray:
    xyz = to_search_coordinates(validate_coordinates(points)).cpu()
    neighbours = knn(xyz, xyz, min(k, len(xyz)) or k).indices
    return select_sparsest_indices(xyz, neighbours, ratio).numpy()


def select_farthest_indices(xyz: Tensor, ratio: int, first: int) -> Tensor:
    """Run farthest-point sampling on float32 points that are sorted in space."""
    indices = np.empty(compute_sample_size(len(xyz), ratio), np.intp)
    block_size = max(16, math.isqrt(len(xyz)) // 2)
    farthest_point.select_farthest_points(to_numpy(xyz.contiguous()), first, block_size, indices)
    return to_tensor(indices, xyz.device)


def select_sparsest_indices(xyz: Tensor, neighbours: Tensor, ratio: int) -> Tensor:
    """Return the sorted indices of the points with the largest sums of neighbour distances."""
    distance_sums = xyz.new_zeros(len(xyz)).float()
    for column in neighbours.T:
        distance_sums += (take_rows(xyz, column) - xyz).square().sum(dim=1).sqrt()
    order = distance_sums.argsort(descending=True, stable=True)
    return order[: compute_sample_size(len(xyz), ratio)].sort().values
