"""Smoothing of disparity that keeps both edges and slopes."""

import numpy as np

from pc3d_kernels.cpu.runtime import jit_kernel
from pc3d_kernels.cpu.simd import BYTE_LANES, broadcast_scalar, load_vector, select_lanes, store_vector

FLOAT_LANES = BYTE_LANES // 4


@jit_kernel
def smooth_surfaces(
    padded: np.ndarray, radius: int, max_curvature: float, max_difference: float, out: np.ndarray
) -> None:
    """Average each value with the pairs of opposite neighbours that lie on its surface.

    Symmetric pairs preserve a plane exactly, even next to a hole.

    Args:
        padded: float32, with `radius` more values on every side than `out` has. NaN stays NaN.
        max_curvature, max_difference: a pair is used if its second difference, and the difference
            between its ends, are below these limits.
        out: float32, its width a multiple of `FLOAT_LANES`.
    """
    for y in range(radius, radius + out.shape[0]):
        for x in range(radius, radius + out.shape[1], FLOAT_LANES):
            centre = load_vector(padded, (y, x), FLOAT_LANES)
            delta_sum = broadcast_scalar(np.float32(0), FLOAT_LANES)
            sample_count = broadcast_scalar(np.float32(1), FLOAT_LANES)
            for dy in range(radius + 1):
                for dx in range(-radius if dy else 1, radius + 1):
                    forward_delta = load_vector(padded, (y + dy, x + dx), FLOAT_LANES) - centre
                    backward_delta = load_vector(padded, (y - dy, x - dx), FLOAT_LANES) - centre
                    curvature = forward_delta + backward_delta
                    difference = forward_delta - backward_delta
                    is_coplanar = (curvature * curvature < max_curvature * max_curvature) & (
                        difference * difference < max_difference * max_difference
                    )
                    delta_sum += select_lanes(is_coplanar, curvature, 0)
                    sample_count = select_lanes(is_coplanar, sample_count + 2, sample_count)
            store_vector(out, (y - radius, x - radius), centre + delta_sum / sample_count)
