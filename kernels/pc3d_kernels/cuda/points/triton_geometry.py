"""Voxel hashing and covariance features as Triton kernels, each replacing dozens of torch calls."""

# Triton interprets parameter annotations, so only constexpr parameters are annotated.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from pc3d_kernels.cpu.points import covariance_features, voxel_grid
from pc3d_kernels.cuda.runtime import launch_kernel

ROWS = 128  # points per program
_MAX_VOXEL_INDEX, _ORIGIN_PHASE, _EPSILON = map(
    tl.constexpr, (voxel_grid.MAX_VOXEL_INDEX, voxel_grid.ORIGIN_PHASE, covariance_features.VARIANCE_EPSILON)
)
_HASH_X, _HASH_Y, _SPLITMIX_1, _SPLITMIX_2 = map(
    tl.constexpr, (*voxel_grid.HASH_MULTIPLIERS, *voxel_grid.SPLITMIX_MULTIPLIERS)
)


@triton.jit
def _compute_voxel_coordinate(xyz, grid_parameters, offsets, mask):
    """Store the offsets along one axis, and return the voxel coordinates on that axis."""
    voxel_size = tl.load(grid_parameters + 3)
    offset = tl.load(xyz, mask, 0.0).to(tl.float64) - tl.load(grid_parameters)
    max_offset = voxel_size * _MAX_VOXEL_INDEX  # reversed, the interpreter makes it a constexpr
    offset = tl.minimum(tl.maximum(offset, -max_offset), max_offset)
    tl.store(offsets, offset, mask)
    return tl.floor(offset / voxel_size + _ORIGIN_PHASE).to(tl.int64).to(tl.uint64)


@triton.jit(do_not_specialize=["point_count"])
def voxel_hash_kernel(xyz, grid_parameters, offsets, voxel_hashes, point_count, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    xyz, offsets, mask = xyz + 3 * row, offsets + 3 * row, row < point_count
    voxel_hash = _compute_voxel_coordinate(xyz, grid_parameters, offsets, mask) * _HASH_X
    voxel_hash += _compute_voxel_coordinate(xyz + 1, grid_parameters + 1, offsets + 1, mask) * _HASH_Y
    voxel_hash += _compute_voxel_coordinate(xyz + 2, grid_parameters + 2, offsets + 2, mask) + 1
    voxel_hash = (voxel_hash ^ voxel_hash >> 30) * _SPLITMIX_1
    voxel_hash = (voxel_hash ^ voxel_hash >> 27) * _SPLITMIX_2
    tl.store(voxel_hashes + row, (voxel_hash ^ voxel_hash >> 31).to(tl.int64), mask)


@triton.jit
def _load_offsets(coordinates, centres, indices, mask):
    return tl.where(mask, tl.load(coordinates + indices) - tl.load(coordinates + centres), 0.0).to(tl.float64)


@triton.jit
def _compute_deviation(variance):
    return tl.sqrt(tl.maximum(variance, 0.0) + _EPSILON)


@triton.jit(do_not_specialize=["point_count", "k"])
def covariance_kernel(xyz, neighbours, out, point_count, k, K: tl.constexpr, ROWS: tl.constexpr):
    row, slot = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, K)[:, None]
    mask = (row[None, :] < point_count) & (slot < k)
    centres = 3 * tl.load(neighbours + row * k, row < point_count, 0).to(tl.int64)[None, :]
    indices = 3 * tl.load(neighbours + row[None, :] * k + slot, mask, 0).to(tl.int64)
    x = _load_offsets(xyz, centres, indices, mask)
    y = _load_offsets(xyz + 1, centres, indices, mask)
    z = _load_offsets(xyz + 2, centres, indices, mask)
    mx, my, mz = tl.sum(x, 0) / k, tl.sum(y, 0) / k, tl.sum(z, 0) / k
    xx, xy = tl.sum(x * x, 0) / k - mx * mx, tl.sum(x * y, 0) / k - mx * my
    yy, xz = tl.sum(y * y, 0) / k - my * my, tl.sum(x * z, 0) / k - mx * mz
    zz, yz = tl.sum(z * z, 0) / k - mz * mz, tl.sum(y * z, 0) / k - my * mz

    mean = (xx + yy + zz) / 3
    a, b, c = xx - mean, yy - mean, zz - mean
    deviation = tl.sqrt((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6 + _EPSILON**3)
    determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)
    shifted_cosine = tl.minimum(tl.maximum(1 + determinant / (2 * deviation * deviation * deviation), 0.0), 2.0)
    # Compute cos(angle / 3) without an arc cosine. Each iteration gains three bits.
    cosine = shifted_cosine * 0 + 1
    for _ in tl.static_range(16):
        cosine = 0.5 + tl.sqrt(shifted_cosine / (4 * cosine + 4))
    sine = tl.sqrt(tl.maximum(3 * (1 - cosine * cosine), 0.0))
    lambda1, lambda2 = mean + 2 * deviation * cosine, mean - deviation * (cosine - sine)
    lambda3 = mean - deviation * (cosine + sine)
    minor = (xx - lambda3) * (yy - lambda3) - xy * xy
    normal_z = minor / ((lambda1 - lambda3) * (lambda2 - lambda3) + _EPSILON**2)
    normal_z = tl.sqrt(tl.minimum(tl.maximum(normal_z, 0.0), 1.0))
    features = (
        _compute_deviation(lambda1),
        _compute_deviation(lambda2),
        _compute_deviation(lambda3),
        _compute_deviation(zz),
        normal_z,
        -mz,
    )
    for feature_index in tl.static_range(6):
        tl.store(out + feature_index * point_count.to(tl.int64) + row, features[feature_index], row < point_count)


def compute_voxel_hashes(xyz: Tensor, grid_parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N, 3) float64 offsets and (N,) int64 hashes, for a (2, 3) origin and voxel size."""
    point_count = len(xyz)
    offsets = grid_parameters.new_empty(point_count, 3)
    voxel_hashes = grid_parameters.new_empty(point_count, dtype=torch.int64)
    launch_kernel(
        voxel_hash_kernel, -(-point_count // ROWS), xyz.contiguous(), grid_parameters, offsets,
        voxel_hashes, point_count, ROWS,
    )  # fmt: skip
    return offsets, voxel_hashes


def compute_covariance_features(xyz: Tensor, neighbours: Tensor) -> Tensor:
    """Return (6, N) float32 features of (N, 3) `xyz` with (N, k) indices `neighbours`."""
    point_count, k = neighbours.shape
    out = xyz.new_empty(6, point_count, dtype=torch.float32)
    launch_kernel(
        covariance_kernel, -(-point_count // ROWS), xyz.contiguous(), neighbours.contiguous(), out,
        point_count, k, K=1 << (k - 1).bit_length(), ROWS=ROWS,
    )  # fmt: skip
    return out
