"""Random sampling. Each point gets a priority in [0, 1], and a sample keeps the low ones."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError
from pc3d.ops.backend import is_on_accelerator
from pc3d.ops.batching import BatchVector, build_layout, flatten_batch, is_batch_vector, make_misplaced_batch_error
from pc3d.ops.coordinates import Coordinates
from pc3d.ops.tensors import to_tensor
from pc3d_kernels.cpu.points.voxel_grid import fill_hash_priorities
from pc3d_kernels.cuda.points import voxel_grid as cuda_kernels


def random_sample(
    count: int | Coordinates,
    ratio: int,
    seed: int = 0,
    *,
    lengths: Sequence[int] | None = None,
    batch: BatchVector | None = None,
) -> np.ndarray:
    """Return the sorted indices of `count // ratio` points (at least one), chosen uniformly.

    `count` may also be the points. Each cloud of a batch is sampled as if alone: `lengths` or `batch`
    gives rows of the concatenated clouds, and dense (B, N, 3) points give (B, m) indices within each.
    """
    check_sampler_arguments("random_sample", ratio=ratio, seed=seed)
    if isinstance(count, np.ndarray | Tensor) and count.ndim:
        _, layout = flatten_batch(count, lengths, batch)
    else:
        layout = build_layout(int(count), lengths, batch)

    def sample_cloud(rows: slice) -> np.ndarray:
        point_count = rows.stop - rows.start
        sample_size = compute_sample_size(point_count, ratio)
        return np.sort(np.random.default_rng(seed).choice(point_count, sample_size, replace=False))

    return layout.sample_clouds(sample_cloud)


def check_sampler_arguments(function_name: str, **scalars: object) -> None:
    """Raise if one of `scalars` is a batch vector, as in PyTorch Geometric's `fps(x, batch, ratio)`."""
    for name, value in scalars.items():
        if is_batch_vector(value):
            raise make_misplaced_batch_error(name, f"{function_name}(points, ratio, batch=...)")


def compute_sample_size(point_count: int, ratio: int) -> int:
    if ratio < 1:
        raise InputError(f"the sampling ratio is {ratio}; give 1 or more, such as 4 to keep a quarter of the points")
    return max(point_count // ratio, min(point_count, 1))


def compute_rank_priorities(point_count: int, seed: int) -> Tensor:
    """Return evenly spaced priorities in a random order, so that each sample has an exact size."""
    ranks = np.random.default_rng(seed).permutation(point_count) + 1
    return to_tensor(ranks / max(point_count, 1))


def compute_hash_priorities(hashes: Tensor, seed: int) -> Tensor:
    """Return float64 priorities that depend only on the int64 `hashes`, not on other points."""
    if is_on_accelerator(hashes):
        return cuda_kernels.compute_hash_priorities(hashes, seed)
    priorities = hashes.new_empty(len(hashes), dtype=torch.float64)
    fill_hash_priorities(hashes.contiguous().numpy().view(np.uint64), seed, priorities.numpy())
    return priorities


def select_by_priority(priorities: Tensor, ratio: int) -> Tensor:
    """Return the indices that a sample of one in `ratio` keeps; the lowest priority always is."""
    min_priority = priorities.min() if len(priorities) else priorities.new_zeros(())
    return (priorities <= min_priority.clamp(min=1 / ratio)).nonzero()[:, 0]


def select_by_hash(hashes: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` lowest `hashes`, which are compared as unsigned."""
    return (hashes ^ -(2**63)).topk(min(count, len(hashes)), largest=False).indices
