"""The three forms of a batch of clouds: `lengths`, PyTorch Geometric's `batch` vector, and dense (B, N, 3).

Operators work on concatenated clouds. `flatten_batch` converts each form to that.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError
from pc3d.ops.coordinates import Coordinates
from pc3d.ops.tensors import to_tensor

type BatchVector = np.ndarray | Tensor

_MAX_CLOUD_COUNT = 1 << 20


class BatchLayout(NamedTuple):
    """The point count of each concatenated cloud, and the (B, N) of the input if it was dense."""

    lengths: list[int]
    dense_shape: tuple[int, int] | None = None

    @property
    def slices(self) -> list[slice]:
        """The rows of each cloud."""
        return [slice(*bounds) for bounds in pairwise(accumulate(self.lengths, initial=0))]

    def flatten_values[T: (np.ndarray, Tensor)](self, values: T, name: str) -> T:
        """Return per-point `values`, which have the leading dimensions of the points, with one row a point."""
        expected = self.dense_shape or (sum(self.lengths),)
        if tuple(values.shape[: len(expected)]) != expected:
            raise InputError(f"{name} has shape {tuple(values.shape)}; give one for each point, in shape {expected}")
        return values.reshape(sum(self.lengths), *values.shape[2:]) if self.dense_shape else values

    def unflatten_values[T: (np.ndarray, Tensor)](self, values: T) -> T:
        """Return `values` of one row a point with the leading dimensions of the points."""
        return values.reshape(*self.dense_shape, *values.shape[1:]) if self.dense_shape else values

    def sample_clouds(self, sample_cloud: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Join the indices that `sample_cloud` returns for each cloud's rows: dense ones as (B, m)."""
        if self.dense_shape:
            return np.stack([sample_cloud(rows) for rows in self.slices])
        samples = [sample_cloud(rows) + rows.start for rows in self.slices]
        return samples[0] if len(samples) == 1 else np.concatenate(samples)


def flatten_batch(
    points: Coordinates, lengths: Sequence[int] | None, batch: BatchVector | None, name: str = "points"
) -> tuple[Any, BatchLayout]:
    """Return (N, 3) or (B, N, 3) `points` as concatenated rows, and their layout. `name` is for messages."""
    points = points if isinstance(points, Tensor) else np.asarray(points)
    shape = tuple(points.shape)
    if len(shape) not in (2, 3) or shape[-1] != 3:
        hint = " rows of x y z, or (B, N, 3) for a dense batch"
        if len(shape) in (2, 3) and shape[-2] == 3:
            hint += f"; if it is channels-first, pass {name}.swapaxes(-1, -2)"
        raise InputError(f"{name} has shape {shape}; expected (N, 3){hint}")
    if len(shape) == 2:
        return points, build_layout(shape[0], lengths, batch, name)
    if lengths is not None or batch is not None:
        raise InputError(f"{name} is a dense batch of shape {shape}; omit lengths and batch, or pass (N, 3) rows")
    if shape[0] == 0:
        raise InputError(f"{name} has shape {shape}; a dense batch needs at least one cloud")
    layout = BatchLayout([shape[1]] * shape[0], (shape[0], shape[1]))
    return points.reshape(shape[0] * shape[1], 3), layout


def build_layout(
    point_count: int, lengths: Sequence[int] | None, batch: BatchVector | None, name: str = "points"
) -> BatchLayout:
    """Return the layout of `point_count` concatenated points. With neither argument, they are one cloud."""
    if batch is not None:
        if lengths is not None:
            raise InputError(f"{name} has both lengths and a batch vector; pass one of them")
        return BatchLayout(_count_cloud_points(batch, point_count, name))
    if lengths is None:
        return BatchLayout([point_count])
    # The batch vector of three equal clouds also adds up to the point count.
    if is_batch_vector(lengths) and len(lengths) == point_count > 2 and lengths[0] == 0:
        raise InputError(f"lengths has one value for each of the {point_count} {name}; pass a batch vector as batch=")
    counts = [int(length) for length in lengths]
    if sum(counts) != point_count or min(counts, default=-1) < 0:
        shown = counts if len(counts) <= 16 else f"of {len(counts)} clouds"
        raise InputError(f"lengths {shown} do not add up to the {point_count} points")
    return BatchLayout(counts)


def is_batch_vector(value: object) -> bool:
    """Return whether `value` has the type of a batch vector: a 1-D array or tensor of integers."""
    if isinstance(value, Tensor):
        return value.ndim == 1 and not value.is_floating_point() and value.dtype != torch.bool
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


def make_misplaced_batch_error(name: str, call: str) -> InputError:
    """Return the error for a batch vector that was passed as the parameter `name`."""
    return InputError(f"{name} is a vector of integers; pass a batch vector by keyword: {call}")


def _count_cloud_points(batch: BatchVector, point_count: int, name: str) -> list[int]:
    indices = to_tensor(batch)
    if not is_batch_vector(indices) or len(indices) != point_count:
        raise InputError(
            f"the batch vector has shape {tuple(indices.shape)} and type {indices.dtype}; expected an integer "
            f"cloud index for each of the {point_count} rows of {name} (cloud sizes go in lengths=)"
        )
    if point_count == 0:
        return [0]
    indices = indices.long()
    if (indices[1:] < indices[:-1]).any():
        raise InputError(f"the batch vector of {name} is not sorted; reorder the rows by batch.argsort(stable=True)")
    first, last = int(indices[0]), int(indices[-1])
    if first < 0 or last >= _MAX_CLOUD_COUNT:
        raise InputError(f"the batch vector of {name} runs from {first} to {last}; number the clouds from 0")
    return indices.bincount().tolist()
