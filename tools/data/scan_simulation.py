"""Simulation of one revolution of KITTI's scanner in a dense cloud."""

import numpy as np

from pc3d import ops
from pc3d.core.cloud import PointCloud
from pc3d.datasets.street import scanner

# Raw SemanticKITTI ids: road, parking, sidewalk and other-ground; terrain.
PAVED_IDS, _TERRAIN_ID = (40, 44, 48, 49), 72
_MAX_ANGULAR_ERROR = np.radians(0.22)
_SURFACE_HEIGHT_TOLERANCE = 0.04  # metres


def simulate_rescan(cloud: PointCloud, position: np.ndarray, rng: np.random.Generator) -> PointCloud:
    """Return a labelled scan of the points ahead of `position`, relative to it. Occlusion is not modelled."""
    cloud = cloud[cloud.xyz[:, 0] > position[0] + 0.5]
    x, y, z = (cloud.xyz - position).T
    horizontal_range = np.hypot(x, y)
    azimuth, elevation = np.meshgrid(
        np.arange(-np.pi / 2, np.pi / 2, 2 * np.pi / scanner.AZIMUTH_STEPS),
        np.radians(scanner.ELEVATIONS + rng.normal(0, 0.04, len(scanner.ELEVATIONS))),
    )
    neighbours = ops.knn(
        _to_angular_points(np.arctan2(y, x), np.arctan2(z, horizontal_range)), _to_angular_points(azimuth, elevation), 6
    )
    indices = neighbours.indices.reshape(*azimuth.shape, -1)
    ids, horizontal_range, heights = (
        np.asarray(cloud.labels)[indices[..., 0]],
        horizontal_range[indices[..., 0]],
        z[indices],
    )

    # Merged scans differ by centimetres, which would make the simulated asphalt as rough as grass.
    surface_mask = np.abs(heights - heights[..., :1]) < _SURFACE_HEIGHT_TOLERANCE
    height = np.where(np.isin(ids, PAVED_IDS), heights.mean(axis=-1, where=surface_mask), heights[..., 0])
    # A beam that misses a point hits ground at the point's height, and other surfaces at its range.
    ground_range = height / np.tan(elevation)
    ground_mask = np.isin(ids, (*PAVED_IDS, _TERRAIN_ID)) & (np.abs(ground_range / horizontal_range - 1) < 0.08)
    distance = np.where(ground_mask, ground_range, horizontal_range) / np.cos(elevation)
    distance += 0.8 * scanner.sample_range_error(distance, rng)  # the cloud has some of its own

    beams = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], axis=-1)
    hit_mask = neighbours.distances[:, 0].reshape(azimuth.shape) < _MAX_ANGULAR_ERROR
    return PointCloud((beams * (distance * np.cos(elevation))[..., None])[hit_mask], labels=ids[hit_mask])


def _to_angular_points(azimuth: np.ndarray, elevation: np.ndarray) -> np.ndarray:
    return np.column_stack([azimuth.ravel(), elevation.ravel(), np.zeros(azimuth.size)])
