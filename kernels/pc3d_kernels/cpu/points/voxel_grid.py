"""Assignment of points to voxels through a hash table, and per-voxel reductions."""

from typing import Any

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel

# The origin is near a voxel's centre, not on it: coordinates rounded to millimetres would then
# lie exactly on voxel boundaries, where rounding errors would decide their voxel.
ORIGIN_PHASE = 0.5013717
# Voxel indices are clamped to this magnitude, so that squared distances fit in float32.
MAX_VOXEL_INDEX = 2.0**30
# A voxel's hash is a linear combination of its coordinates, mixed by the SplitMix64 finaliser.
HASH_MULTIPLIERS = 0x1F123BB5159A55E5, 0x2545F4914F6CDD1D
SPLITMIX_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


@jit_inline
def _mix_bits(value: Any) -> Any:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(SPLITMIX_MULTIPLIERS[0])
    value = (value ^ (value >> np.uint64(27))) * np.uint64(SPLITMIX_MULTIPLIERS[1])
    return value ^ (value >> np.uint64(31))


@jit_inline
def _hash_voxel(coordinates: np.ndarray, row: int) -> Any:
    combined = (
        coordinates[row, 0] * HASH_MULTIPLIERS[0] + coordinates[row, 1] * HASH_MULTIPLIERS[1] + coordinates[row, 2] + 1
    )
    return _mix_bits(np.uint64(combined))


@jit_kernel
def compute_voxel_coordinates(
    xyz: np.ndarray, origin: np.ndarray, voxel_size: np.ndarray, offsets: np.ndarray, coordinates: np.ndarray
) -> None:
    """Write the (N, 3) offsets of `xyz` from `origin`, and its (N, 3) int64 voxel coordinates."""
    for row in range(len(xyz)):
        for axis in range(3):
            side_length = voxel_size[axis]
            offset = min(
                max(xyz[row, axis] - origin[axis], -MAX_VOXEL_INDEX * side_length), MAX_VOXEL_INDEX * side_length
            )
            offsets[row, axis] = offset
            coordinates[row, axis] = np.floor(offset / side_length + ORIGIN_PHASE)


@jit_kernel
def hash_voxel_coordinates(coordinates: np.ndarray, voxel_hashes: np.ndarray) -> None:
    """Write the (N,) uint64 hashes of (N, 3) int64 `coordinates`."""
    for row in range(len(coordinates)):
        voxel_hashes[row] = _hash_voxel(coordinates, row)


@jit_kernel
def assign_voxel_indices(
    coordinates: np.ndarray, table: np.ndarray, voxels: np.ndarray, voxel_count: int, voxel_indices: np.ndarray
) -> int:
    """Write the (N,) `voxel_indices` of (N, 3) `coordinates`; return the new voxel count.

    A voxel that is not in the first `voxel_count` rows of `voxels` is appended. Each slot of
    `table`, whose length is a power of two, holds a voxel index or -1.
    """
    mask = len(table) - 1
    # A large table misses the cache. In a loop with no branch, those misses overlap.
    for row in range(len(coordinates)):
        voxel_indices[row] = table[np.int64(_hash_voxel(coordinates, row)) & mask]
    for row in range(len(coordinates)):
        i, j, k = coordinates[row, 0], coordinates[row, 1], coordinates[row, 2]
        slot, voxel = np.int64(_hash_voxel(coordinates, row)) & mask, voxel_indices[row]
        while voxel < 0 or voxels[voxel, 0] != i or voxels[voxel, 1] != j or voxels[voxel, 2] != k:
            if table[slot] < 0:
                table[slot] = voxel_count
                voxels[voxel_count, 0], voxels[voxel_count, 1], voxels[voxel_count, 2] = i, j, k
                voxel_count += 1
            voxel, slot = table[slot], (slot + 1) & mask
        voxel_indices[row] = voxel
    return voxel_count


@jit_kernel
def fill_hash_table(voxels: np.ndarray, table: np.ndarray) -> None:
    """Insert the (V, 3) int64 `voxels` into the empty hash `table`."""
    mask = len(table) - 1
    for voxel in range(len(voxels)):
        slot = np.int64(_hash_voxel(voxels, voxel)) & mask
        while table[slot] >= 0:
            slot = (slot + 1) & mask
        table[slot] = voxel


@jit_kernel
def accumulate_voxel_sums(offsets: np.ndarray, values: np.ndarray, voxel_indices: np.ndarray, sums: np.ndarray) -> None:
    """Add each point's `[1, offset, values]` to its voxel's row of (V, 4 + C) `sums`."""
    for row in range(len(offsets)):
        voxel = np.uintp(voxel_indices[row])
        sums[voxel, 0] += 1
        for axis in range(3):
            sums[voxel, 1 + axis] += offsets[row, axis]
        for column in range(values.shape[1]):
            sums[voxel, 4 + column] += values[row, column]


@jit_kernel
def fill_hash_priorities(voxel_hashes: np.ndarray, seed: int, priorities: np.ndarray) -> None:
    """Write (N,) `priorities`, uniform in [0, 1), that depend only on each hash and `seed`."""
    for row in range(len(voxel_hashes)):
        priorities[row] = (_mix_bits(voxel_hashes[row] + np.uint64(seed)) >> np.uint64(11)) * 2.0**-53


@jit_kernel
def update_min_max(values: np.ndarray, voxel_indices: np.ndarray, minima: np.ndarray, maxima: np.ndarray) -> None:
    """Update the (V,) per-voxel `minima` and `maxima` with (N,) `values`."""
    for row in range(len(values)):
        voxel = voxel_indices[row]
        minima[voxel] = min(minima[voxel], values[row])
        maxima[voxel] = max(maxima[voxel], values[row])
