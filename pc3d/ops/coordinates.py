"""What the geometric operators share: validating coordinates, and computing their origin."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError
from pc3d.ops.backend import is_on_accelerator
from pc3d.ops.tensors import CPU, to_numpy, to_tensor

type Coordinates = np.ndarray | Tensor

_SAMPLING_RATIO = 256  # of the sample that brackets a median
_MAX_COORDINATE = 1e18  # larger ones have squares beyond float32


def validate_coordinates(points: Coordinates, name: str = "points") -> Tensor:
    """Return finite (N, 3) coordinates on their device: float32 if they were, else float64."""
    xyz = to_tensor(points)
    if xyz.ndim != 2 or xyz.shape[1] != 3:
        raise InputError(f"{name} has shape {tuple(xyz.shape)}; expected (N, 3) rows of x y z")
    if xyz.dtype != torch.float32:
        xyz = xyz.double()
    if not np.isfinite(compute_max_magnitude(xyz)):
        raise InputError(f"{name} holds NaN or infinity; remove those rows")
    return xyz


def compute_max_magnitude(values: Tensor) -> float:
    """Return the largest absolute value: NaN if there is a NaN, and 0 if there are no values."""
    return torch.stack(values.aminmax()).abs().max().item() if values.numel() else 0.0


def project_to_xy(points: Tensor) -> Tensor:
    """Return the (N, 3) x and y of `points` with z = 0, for a horizontal neighbour search."""
    return torch.nn.functional.pad(points[:, :2], (0, 1))


def to_search_coordinates(xyz: Tensor, origin: np.ndarray | None = None) -> Tensor:
    """Return coordinates fit for float32 distances: float64 ones relative to `origin`.

    `origin` defaults to the median.
    """
    if xyz.dtype != torch.float32:
        xyz = xyz - xyz.new_tensor(compute_median_origin(xyz) if origin is None else origin)
    if compute_max_magnitude(xyz) > _MAX_COORDINATE:
        raise InputError("points lie over 1e18 apart, too far for distances; remove those rows")
    return xyz


def compute_median_origin(xyz: Tensor) -> np.ndarray:
    """Return the (3,) float64 lower median of each axis.

    It moves with the cloud, and does not depend on the order or the repetition of rows.
    """
    if len(xyz) == 0:
        return np.zeros(3)
    rank = (len(xyz) - 1) // 2
    if is_on_accelerator(xyz):  # a GPU sorts with all its cores, and selects with few
        return to_numpy(torch.stack([axis.sort().values[rank] for axis in xyz.T]).double())
    return np.array([np.partition(axis, rank)[rank] for axis in xyz.numpy().T], np.float64)


def compute_median_origin_chunked(
    read_chunks: Callable[[], Iterable[np.ndarray]], device: torch.device = CPU
) -> np.ndarray:
    """Return `compute_median_origin` of (n, 3) chunks that are never all in memory.

    A sample brackets each median, and a second pass ranks only the values within the brackets.
    A single chunk is ranked at once, on `device`.
    """
    rng, samples, point_count = np.random.default_rng(0), [np.empty((0, 3))], 0
    for xyz in read_chunks():
        samples.append(xyz[rng.integers(len(xyz) or 1, size=-(-len(xyz) // _SAMPLING_RATIO))])
        point_count += len(xyz)
    if len(samples) == 2:
        return compute_median_origin(to_tensor(xyz, device))
    sample, rank = np.sort(np.concatenate(samples), axis=0), (point_count - 1) // 2
    padded = np.vstack([np.full(3, -np.inf), sample, np.full(3, np.inf)])
    origin, half_width = np.full(3, np.nan if point_count else 0.0), 3 * int(len(sample) ** 0.5)
    while np.isnan(origin).any():
        ends = np.clip(len(padded) // 2 + np.array([-half_width, half_width]), 0, len(padded) - 1)
        brackets = [_Bracket(*bounds) for bounds in padded[ends].T]
        for xyz in read_chunks():
            for bracket, values in zip(brackets, xyz.T, strict=True):
                bracket.add_values(np.ascontiguousarray(values))
        origin = np.array([bracket.find_value_of_rank(rank) for bracket in brackets])
        half_width *= 8
    return origin


class _Bracket:
    """Counts the values below a range, and how often each value within it occurs."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high, self.below_count = low, high, 0
        self.histograms: list[tuple[np.ndarray, np.ndarray]] = []

    def add_values(self, values: np.ndarray) -> None:
        is_below = values < self.low
        self.below_count += int(np.count_nonzero(is_below))
        within = values[~is_below & (values <= self.high)]
        self.histograms.append(np.unique(within, return_counts=True))

    def find_value_of_rank(self, rank: int) -> float:
        """Return the value of `rank` among all values, or NaN if it lies outside the range."""
        values, counts = map(np.concatenate, zip(*self.histograms, strict=True))
        order = values.argsort()
        index = np.searchsorted(self.below_count + counts[order].cumsum(), rank, side="right")
        return values[order[index]] if self.below_count <= rank and index < len(order) else np.nan
