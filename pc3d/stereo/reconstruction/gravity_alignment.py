"""Alignment of a cloud's z axis with gravity, for a tilted camera."""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from pc3d.core.errors import InputError

UpDirection = Sequence[float] | np.ndarray | Literal["ground"]

_SAMPLE_COUNT, _HYPOTHESIS_COUNT = 3000, 400
_MAX_TILT = np.radians(60)  # from the camera's up axis; a steeper plane is a wall
_INLIER_TOLERANCE = 0.006  # as a fraction of a point's distance
_MIN_SCORE = 0.08  # the fraction of inliers, minus that of points below the plane


def compute_gravity_rotation(up: UpDirection, xyz: np.ndarray) -> np.ndarray:
    """Return the minimal 3 x 3 rotation from `up` to z. "ground" estimates it from the (N, 3) points."""
    if isinstance(up, str) and up == "ground":
        return compute_gravity_rotation(_estimate_ground_normal(xyz), xyz)
    try:
        direction = np.asarray_chkfinite(up, np.float64).reshape(3)
    except ValueError, TypeError:
        direction = np.zeros(3)
    if not direction.any():
        raise InputError(f"up is {up!r}; give 'ground', or a direction as forward, left, up")
    axis = np.cross(direction, [0, 0, 1.0])
    angle = np.arctan2(np.linalg.norm(axis), direction[2])
    axis = axis / np.linalg.norm(axis) if axis.any() else np.array([1.0, 0, 0])
    return cv2.Rodrigues(axis * angle)[0]


def _estimate_ground_normal(xyz: np.ndarray) -> np.ndarray:
    """Return the normal of the RANSAC plane below the camera with many inliers and few points beneath it."""
    rng = np.random.default_rng(0)
    if len(xyz) >= 100:
        points = xyz[rng.integers(len(xyz), size=_SAMPLE_COUNT)]
        tolerances = _INLIER_TOLERANCE * np.linalg.norm(points, axis=1, keepdims=True)
        a, b, c = points[rng.integers(_SAMPLE_COUNT, size=(3, _HYPOTHESIS_COUNT * 10))]
        normals = np.cross(b - a, c - a)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
        normals *= -np.sign(np.einsum("nc,nc->n", normals, a))[:, None]  # towards the camera
        candidates = np.flatnonzero(normals[:, 2] > np.cos(_MAX_TILT))[:_HYPOTHESIS_COUNT]
        heights = points @ normals[candidates].T - np.einsum("nc,nc->n", normals[candidates], a[candidates])
        inlier_mask = np.abs(heights) < tolerances
        scores = inlier_mask.mean(axis=0) - (heights < -4 * tolerances).mean(axis=0)
        if len(candidates) and scores.max() > _MIN_SCORE:
            ground = points[inlier_mask[:, scores.argmax()]]
            normal = np.linalg.svd(ground - ground.mean(axis=0), full_matrices=False)[2][2]
            return normal * np.sign(normal[2])
    raise InputError("no ground plane was detected; give the up direction, as forward, left, up")
