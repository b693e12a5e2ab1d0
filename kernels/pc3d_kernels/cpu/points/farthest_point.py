"""Farthest-point sampling that skips the blocks which a newly selected point cannot affect."""

import numpy as np

from pc3d_kernels.cpu.runtime import jit_kernel


@jit_kernel
def select_farthest_points(xyz: np.ndarray, first_index: int, block_size: int, selected_indices: np.ndarray) -> None:
    """Fill `selected_indices` with indices into (N, 3) float32 `xyz`.

    Spatially sorted input is fastest.
    """
    block_count = -(-len(xyz) // block_size)
    squared_distances = np.full(len(xyz), np.inf, np.float32)  # to the nearest selected point
    block_maxima = np.full(block_count, np.inf, np.float32)
    block_argmax = np.zeros(block_count, np.int64)
    low, high = np.empty((3, block_count), np.float32), np.empty((3, block_count), np.float32)
    for block_index in range(block_count):
        for axis in range(3):
            values = xyz[block_index * block_size : (block_index + 1) * block_size, axis]
            low[axis, block_index], high[axis, block_index] = values.min(), values.max()
    box_distances, row = np.empty(block_count, np.float32), first_index
    for sample_index in range(len(selected_indices)):
        selected_indices[sample_index], squared_distances[row] = row, -1
        x, y, z = xyz[row]
        for block in range(block_count):
            dx = max(low[0, block] - x, x - high[0, block], np.float32(0))
            dy = max(low[1, block] - y, y - high[1, block], np.float32(0))
            dz = max(low[2, block] - z, z - high[2, block], np.float32(0))
            box_distances[block] = dx * dx + dy * dy + dz * dz
        box_distances[row // block_size] = -1  # the selected point's block always changes
        for block in range(block_count):
            if box_distances[block] < block_maxima[block]:
                block_maxima[block] = -1
                for point in range(block * block_size, min((block + 1) * block_size, len(xyz))):
                    dx, dy, dz = xyz[point, 0] - x, xyz[point, 1] - y, xyz[point, 2] - z
                    squared_distances[point] = min(squared_distances[point], dx * dx + dy * dy + dz * dz)
                    if squared_distances[point] > block_maxima[block]:
                        block_maxima[block], block_argmax[block] = squared_distances[point], point
        row = block_argmax[block_maxima.argmax()]
