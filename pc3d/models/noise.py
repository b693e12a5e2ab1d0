"""Separating a cloud's valid points from its noise."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from pc3d.core.cloud import NoiseCode, PointCloud
from pc3d.models.cloud_chunks import CloudChunks
from pc3d.models.model import ModelMetadata
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import create_voxelizer
from pc3d.ops.coordinates import compute_median_origin_chunked
from pc3d.ops.outliers import find_outliers
from pc3d.ops.tensors import CPU, to_numpy

_VOXEL_SCALE = 4  # outliers are detected on voxels of this many times the model's side
_MIN_ZERO_ROW_COUNT = 3  # fewer rows at (0, 0, 0) may be a real point, or its duplicate
_ZERO_TOLERANCE = 1e-6  # metres; LAS coordinates are scaled integers plus an offset
_NOT_FINITE = 255  # beside the values of `NoiseCode`


class FilteredChunk(NamedTuple):
    """Some points of a cloud.

    Attributes:
        cloud: All N points.
        valid_mask: (N,) bool, true for the points that take part in inference.
        noise: The (N,) uint8 `NoiseCode` of each point; `NONE` for a row with NaN or infinity.
    """

    cloud: PointCloud
    valid_mask: np.ndarray
    noise: np.ndarray

    def select_valid(self) -> PointCloud:
        return self.cloud if self.valid_mask.all() else self.cloud[self.valid_mask]


class FilteredCloud:
    """A chunked cloud with its noise identified: flagged rows, rows at (0, 0, 0), and outliers.

    Noise is identified before the model's voxel grid is placed. That grid is anchored to the median
    of the valid points, so noise moves it only if it changes the decision on a borderline point.

    Args:
        check_voxel_count: May raise, to refuse a cloud that has too many voxels.
        gpu: The device that voxelizes, if not the CPU.

    Attributes:
        origin: The (3,) origin of the grid on which outliers were detected.
    """

    def __init__(
        self,
        chunks: CloudChunks,
        card: ModelMetadata,
        check_voxel_count: Callable[[int], None],
        gpu: torch.device | None = None,
    ) -> None:
        self._read_chunks, self._store = chunks.read_chunks, chunks.create_store()
        self._device = gpu or CPU
        # A model that has a class with the code 7 or 18, such as DALES's poles, labels its points.
        self._class_codes = [
            code
            for member in card.classes
            for code in member.codes.get("own", ())
            if code in (NoiseCode.LOW, NoiseCode.HIGH) and "noise" not in member.name
        ]
        if chunks.grid_origin:
            self.origin = chunks.grid_origin.noise_origin
        else:
            self.origin = compute_median_origin_chunked(self._read_unflagged_xyz, self._device)

        voxel_size = _VOXEL_SCALE * card.preprocessing.grid_size
        voxelizer, zero_row_count = create_voxelizer(voxel_size, self.origin, gpu), 0
        voxel_codes = np.empty(0, np.uint8)
        for cloud in self._read_chunks():
            flags = self._read_flags(cloud)
            # A row's entry is its voxel index, or its negated flag.
            entries, is_unflagged = -flags.astype(np.int32), flags == 0
            if len(xyz := _select_rows(cloud.xyz, is_unflagged)):
                entries[is_unflagged] = voxelizer.add_points(PointSet(xyz, {}))
                check_voxel_count(len(voxelizer))
            zero_row_count += len(_find_zero_rows(cloud.xyz))
            self._store.append({"entries": entries})
        if len(voxelizer):
            point_counts, (voxels, _) = voxelizer.count_points(), voxelizer.compute_voxel_means()
            voxel_codes = to_numpy(find_outliers(voxels.xyz, point_counts, voxel_size))
        self._codes_by_entry = np.append(voxel_codes, np.arange(_NOT_FINITE, 0, -1, dtype="u1"))
        self._has_zero_heap = zero_row_count >= _MIN_ZERO_ROW_COUNT

    def __iter__(self) -> Iterator[FilteredChunk]:
        for cloud, stored in zip(self._read_chunks(), self._store, strict=True):
            codes = self._codes_by_entry.take(stored["entries"])
            if self._has_zero_heap:
                zero_rows = _find_zero_rows(cloud.xyz)
                codes[zero_rows[stored["entries"][zero_rows] >= 0]] = NoiseCode.ZERO_POSITION
            yield FilteredChunk(cloud, codes == 0, codes * (codes != _NOT_FINITE))

    def compute_voxel_origin(self) -> np.ndarray:
        """Return the (3,) median of the valid points."""
        return compute_median_origin_chunked(
            lambda: (_select_rows(chunk.cloud.xyz, chunk.valid_mask) for chunk in self), self._device
        )

    def _read_flags(self, cloud: PointCloud) -> np.ndarray:
        """Return the (N,) uint8 noise codes that `cloud` came with, or `_NOT_FINITE`."""
        flags = np.zeros(len(cloud), np.uint8)
        if cloud.noise is not None:
            np.copyto(flags, cloud.noise, where=~np.isin(cloud.noise, self._class_codes))
        if not (is_finite := np.isfinite(cloud.xyz)).all():
            flags[~is_finite.all(axis=1)] = _NOT_FINITE
        if cloud.intensity is not None:
            flags[~np.isfinite(cloud.intensity)] = _NOT_FINITE
        return flags

    def _read_unflagged_xyz(self) -> Iterator[np.ndarray]:
        for cloud in self._read_chunks():
            is_unflagged = self._read_flags(cloud) == 0
            is_unflagged[_find_zero_rows(cloud.xyz)] = False
            yield _select_rows(cloud.xyz, is_unflagged)


def _find_zero_rows(xyz: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(np.abs(xyz[:, 0]) < _ZERO_TOLERANCE)
    return rows[(np.abs(xyz[rows]) < _ZERO_TOLERANCE).all(axis=1)]


def _select_rows(xyz: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return xyz if mask.all() else xyz.compress(mask, axis=0)
