"""A spinning laser scanner like the Velodyne HDL-64E on KITTI's car."""

import cv2
import numpy as np

from pc3d.core.cloud import PointCloud
from pc3d.datasets.street.layout import Street
from pc3d.datasets.street.noise import sample_volume_noise
from pc3d.datasets.street.ray_casting import RayHits
from pc3d.datasets.street.shapes import Rays

POSITION = np.array([0.0, 0.0, 1.73])
# Two blocks of 32 lasers, the upper one packed more closely.
ELEVATIONS = np.concatenate([np.linspace(2.5, -7.8, 32), np.linspace(-8.4, -23.8, 32)])
AZIMUTH_STEPS = 2150
_MAP_SCAN_COUNT = 6
_MAX_RANGE = 80.0  # metres
# Sectors that the car and its rack occlude: azimuth, half width and height, in degrees.
_EGO_OCCLUDERS = np.array(
    [(0, 30, 2), (180, 22, 5.5), (132, 8, 4), (160, 5, 8), (200, 5, 8), (232, 6, 4), (290, 10, 6)]
)


def simulate_map(street: Street, rng: np.random.Generator) -> PointCloud:
    """Return several scans along the road, merged with noisy poses."""
    stride, error_scale = rng.uniform(0.1, 1.1), rng.uniform(0.3, 1.3)
    clouds, scanner_seed = [], rng.integers(2**63)  # keeps each beam's errors across scans
    for x_offset in (np.arange(_MAP_SCAN_COUNT) - (_MAP_SCAN_COUNT - 1) / 2) * stride:
        cloud = simulate_scan(street, np.random.default_rng(scanner_seed), x_offset)
        rotation = cv2.Rodrigues(rng.normal(0, 0.001 * error_scale, 3))[0]
        cloud.xyz = cloud.xyz @ rotation + (x_offset, 0, 0) + error_scale * rng.normal(0, (0.02, 0.02, 0.008))
        clouds.append(cloud)
    return PointCloud.concatenate(clouds)


def simulate_scan(street: Street, rng: np.random.Generator, x_offset: float = 0) -> PointCloud:
    """Return one revolution, ordered by laser, in the frame of a scanner at `x_offset` metres."""
    azimuth = (np.arange(AZIMUTH_STEPS, dtype=np.float32) + 0.5) * (2 * np.pi / AZIMUTH_STEPS)
    z_slopes = np.tan(np.radians(ELEVATIONS + rng.normal(0, 0.04, 64))).astype(np.float32)
    hits = street.cast_rays(Rays(np.add(POSITION, (x_offset, 0, 0)), np.cos(azimuth), np.sin(azimuth), z_slopes))
    grid_shape = hits.material_index.shape

    direction_norm = np.linalg.norm(hits.directions, axis=0)
    beams, distance = hits.directions / direction_norm, hits.distance * direction_norm
    cos_incidence = np.abs((beams * hits.normals).sum(axis=0))
    window_mask = hits.compute_window_depth() > 0
    # Returns are weak from distant surfaces at a grazing angle, mainly the road.
    attenuation = np.clip((distance - 18) / 25, 0, 1) * np.where(cos_incidence < 0.12, 1, 0.45)

    dropout = hits.get_material_values("dropout") + 0.35 * window_mask + 0.5 * attenuation**4
    keep_mask = (hits.material_index >= 0) & (distance < _MAX_RANGE) & (rng.random(grid_shape) > dropout)
    keep_mask &= _compute_unoccluded_mask(np.degrees(azimuth), rng)
    # Relief is normal to the surface, so it changes the range more at a grazing angle.
    min_cosine = np.where(hits.material_index < len(hits.shapes), 0.6, 0.06)
    coarse_relief = (sample_volume_noise(hits.points * rng.uniform(0.15, 0.6)) - 0.5) * rng.uniform(0, 5)
    relief = 0.8 * rng.standard_normal(grid_shape) + coarse_relief
    relief *= hits.get_material_values("roughness") / np.maximum(cos_incidence, min_cosine)
    window_recess = 0.1 + 0.25 * sample_volume_noise(hits.points * 0.02) + 0.03 * rng.standard_normal(grid_shape)
    distance = distance + relief + window_recess * window_mask + sample_range_error(distance, rng)

    # Each laser has an elevation calibration error.
    beams[2] += rng.normal(rng.normal(0, 0.0008), rng.uniform(0.0004, 0.0011), (64, 1))
    xyz = (beams * distance)[:, keep_mask].T.astype(np.float32)
    remission = _sample_remission(hits, np.maximum(attenuation, 0.6 * window_mask), rng)
    return PointCloud(xyz, intensity=remission[keep_mask], labels=hits.get_labels()[keep_mask])


def sample_range_error(distance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return range noise plus a range-dependent bias per laser, in metres."""
    near_bias, far_bias = rng.normal(0, rng.uniform(0.016, 0.046), (2, 64, 1))
    phase = np.minimum(distance / 30, 1)
    noise = rng.normal(0, rng.uniform(0.007, 0.022), distance.shape)
    return near_bias * np.cos(phase) + far_bias * np.sin(phase) + noise


def _compute_unoccluded_mask(azimuth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    beam_azimuths = azimuth + rng.normal(0, 2, (64, 1))
    occluded_angle = np.zeros((64, len(azimuth)))
    for centre_azimuth, width, height in _EGO_OCCLUDERS * rng.uniform(0.85, 1.15, _EGO_OCCLUDERS.shape) ** (0.1, 1, 1):
        squared_offset = np.square(((beam_azimuths - centre_azimuth + 180) % 360 - 180) / width)
        occluded_angle = np.maximum(occluded_angle, height * (1 - squared_offset * squared_offset / 2))
    return ELEVATIONS[:, None] > occluded_angle + ELEVATIONS[-1] - 0.1


def _sample_remission(hits: RayHits, attenuation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return remissions in KITTI's steps of 0.01, varying by patch, by laser and by return."""
    grid_shape = hits.material_index.shape
    mean, deviation = hits.get_material_values("remission")
    patch_noise = (sample_volume_noise(hits.points * 0.15 * rng.uniform(0.2, 1.2)) - 0.5) * np.sqrt(12)
    patch_noise *= rng.uniform(0.2, 0.7)
    variation = patch_noise + 0.75 * rng.uniform(0.6, 1.4, (64, 1)) * rng.standard_normal(grid_shape)
    # The lower lasers' gains vary more, especially on dark surfaces.
    near_gain, far_gain = 0.7 - rng.exponential(1, (2, 64, 1))
    gain = near_gain + (far_gain - near_gain) * (0.5 + 0.5 * np.sin(3 * np.log(hits.distance)))
    gain *= np.where(ELEVATIONS < -8, 0.05, 0.025)[:, None] * rng.uniform(0.7, 1.7)
    remission = mean + deviation * variation + gain * (1 + 7 * (0.33 - mean)).clip(0.6, 1.8)
    remission *= 1 - rng.uniform(0.3, 0.8) * attenuation
    dark_mask = rng.random(grid_shape) < hits.get_material_values("dark_fraction") + 0.85 * attenuation**2
    return np.where(dark_mask, 0, remission.clip(0, 0.99).round(2))
