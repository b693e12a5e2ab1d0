"""Conversions at the boundaries of the tensor code: users' arrays above it, CPU kernels below."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pc3d.core.memory import split_range
from pc3d.ops import backend

CPU = torch.device("cpu")

type Indices = Tensor | slice


def to_tensor(values: ArrayLike | Tensor, device: torch.device | None = None) -> Tensor:
    """Return `values` as a detached tensor, on `device` if given. Memory is shared if possible."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        # torch takes no negative strides, foreign byte order or read-only memory.
        array = np.require(array, array.dtype.newbyteorder("="), ("C", "W"))
        values = torch.from_numpy(array)
    return values.detach().to(device)


def to_numpy(values: ArrayLike | Tensor) -> np.ndarray:
    """Return `values` as an array. 16-bit floats become float32, as NumPy has no bfloat16."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    is_half = values.is_floating_point() and values.element_size() < 4
    return (values.float() if is_half else values).numpy(force=True)


def take_rows(values: Tensor, indices: Indices) -> Tensor:
    """Return `values[indices]`, for indices of any shape. It is several times faster on a CPU."""
    if isinstance(indices, slice):
        return values[indices]
    return values.index_select(0, indices.flatten()).view(*indices.shape, *values.shape[1:])


def select_by_rank(values: Tensor, rank: int) -> Tensor:
    """Return the value of a zero-based `rank` along the last axis."""
    if backend.is_on_accelerator(values):
        return values.kthvalue(rank + 1).values
    return torch.from_numpy(np.sort(values.numpy()))[..., rank]  # NumPy's sort is vectorized


def split_into_blocks(values: Tensor) -> list[slice]:
    """Split the rows of `values` into blocks that fit the CPU cache, or that keep a GPU busy."""
    return split_range(len(values), 1 << 20 if backend.is_on_accelerator(values) else 1 << 16)
