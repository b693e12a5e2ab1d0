"""Linear combinations of six long vectors: the transforms of Winograd convolution."""

import numpy as np

from pc3d_kernels.cpu.runtime import jit_kernel

BLOCK_ELEMENTS = 1024  # elements of each vector that stay in the cache for all output rows


@jit_kernel
def apply_transform(
    factors: np.ndarray, vectors: tuple[np.ndarray, ...], out: np.ndarray, start: int, stop: int
) -> None:
    """Write columns `start` to `stop` of (R, 6) `factors` @ (6, N) `vectors` to float32 `out`."""
    for block_start in range(start, stop, BLOCK_ELEMENTS):
        block = slice(block_start, min(block_start + BLOCK_ELEMENTS, stop))
        a, b, c = vectors[0][block], vectors[1][block], vectors[2][block]
        d, e, f = vectors[3][block], vectors[4][block], vectors[5][block]
        for row in range(len(out)):
            p, q, r, s, t, u = factors[row]
            sums = out[row, block]
            for x in range(len(sums)):
                sums[x] = p * a[x] + q * b[x] + r * c[x] + s * d[x] + t * e[x] + u * f[x]
