"""Neighbourhood shape features from the eigenvalues of each point's local covariance."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel, run_in_parallel

VARIANCE_EPSILON = 1e-12  # m², added to variances so that coincident points are isotropic


def make_eigenvalue_function(sqrt: Any, cos: Any, acos: Any, clip: Any) -> Callable[..., Any]:
    """Return a function from six covariance entries to five features, for scalars or tensors.

    The features are the deviations along the three principal axes and z, and the normal's |z|.
    """

    def compute_eigen_features(xx: Any, yy: Any, zz: Any, xy: Any, xz: Any, yz: Any) -> Any:
        # The eigenvalues, by the trigonometric solution of the cubic.
        mean = (xx + yy + zz) / 3
        a, b, c = xx - mean, yy - mean, zz - mean
        deviation = sqrt((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6 + VARIANCE_EPSILON**3)
        determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)
        cosine = cos(acos(clip(determinant / (2 * deviation**3), -1.0, 1.0)) / 3)
        sine = sqrt(3 * (1 - cosine * cosine))
        lambda1, lambda2 = mean + 2 * deviation * cosine, mean - deviation * (cosine - sine)
        lambda3 = mean - deviation * (cosine + sine)
        # The square of an eigenvector's z follows from the eigenvalues and the x-y minor.
        minor = (xx - lambda3) * (yy - lambda3) - xy * xy
        normal_z_squared = minor / ((lambda1 - lambda3) * (lambda2 - lambda3) + VARIANCE_EPSILON**2)
        return (
            sqrt(clip(lambda1, 0.0, math.inf) + VARIANCE_EPSILON),
            sqrt(clip(lambda2, 0.0, math.inf) + VARIANCE_EPSILON),
            sqrt(clip(lambda3, 0.0, math.inf) + VARIANCE_EPSILON),
            sqrt(clip(zz, 0.0, math.inf) + VARIANCE_EPSILON),
            sqrt(clip(normal_z_squared, 0.0, 1.0)),
        )

    return compute_eigen_features


@jit_inline
def _clip_value(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


_compute_eigen_features = jit_inline(make_eigenvalue_function(math.sqrt, math.cos, math.acos, _clip_value))


def compute_covariance_features(xyz: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return (6, N) float32 features of (N, 3) `xyz` with (N, k) indices `neighbours`.

    They are the five eigenvalue features, and the point's height above its neighbours' mean.
    """
    features = np.empty((6, len(neighbours)), np.float32)
    run_in_parallel(_fill_features, len(neighbours), xyz, neighbours, features, grain_size=2048)
    return features


@jit_kernel
def _fill_features(xyz: np.ndarray, neighbours: np.ndarray, features: np.ndarray, start: int, stop: int) -> None:
    inverse_count = 1 / neighbours.shape[1]
    for row in range(start, stop):
        sx = sy = sz = xx = yy = zz = xy = xz = yz = 0.0
        centre = np.uintp(neighbours[row, 0])
        for slot in range(neighbours.shape[1]):
            neighbour = np.uintp(neighbours[row, slot])
            x = np.float64(xyz[neighbour, 0] - xyz[centre, 0])
            y = np.float64(xyz[neighbour, 1] - xyz[centre, 1])
            z = np.float64(xyz[neighbour, 2] - xyz[centre, 2])
            sx, sy, sz = sx + x, sy + y, sz + z
            xx, yy, zz = xx + x * x, yy + y * y, zz + z * z
            xy, xz, yz = xy + x * y, xz + x * z, yz + y * z
        sx, sy, sz = sx * inverse_count, sy * inverse_count, sz * inverse_count
        xx = xx * inverse_count - sx * sx
        yy = yy * inverse_count - sy * sy
        zz = zz * inverse_count - sz * sz
        xy = xy * inverse_count - sx * sy
        xz = xz * inverse_count - sx * sz
        yz = yz * inverse_count - sy * sz
        for feature_index, value in enumerate(_compute_eigen_features(xx, yy, zz, xy, xz, yz)):
            features[feature_index, row] = value
        features[5, row] = -sz
