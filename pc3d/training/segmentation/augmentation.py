"""Label-preserving random transformations of a crop, whose centre is at the origin."""

import math
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from pc3d.core.attributes import LUMA_WEIGHTS
from pc3d.models.point_set import PointSet
from pc3d.training.recipes.segmentation import SegmentationAugmentation

_MIN_KEEP_FRACTION = 0.15  # of the points, in random subsampling
_SKIP_JITTER_PROBABILITY = 0.7  # if the model uses the z variance ("relief"), which jitter masks
_QUANTIZE_PROBABILITY, _QUANTIZATION_STEP = 0.3, 0.01  # of those crops; metres, a common LAS scale
_TEXTURE_SHIFT_SCALES = np.array([48, 12, 24, 12, 72, 24])  # cameras differ most in sharpness and noise
_DROP_TEXTURE_PROBABILITY = 0.15  # fused maps and other programs' clouds have no texture
_MAX_SLOPE = 0.45  # of `hillside`, in x and in y
_INSTANCE_RADIUS = 2.5  # metres around an anchor point


def apply_random_affine(points: PointSet, settings: SegmentationAugmentation, rng: Generator) -> PointSet:
    """Rotate about z, mirror, and scale both isotropically and per axis."""
    matrix = _build_rotation([0, 0, rng.uniform(0, 2 * np.pi) if settings.rotate else 0])
    if settings.flip and rng.random() < 0.5:
        matrix[0] *= -1
    scale = 1 + settings.scale * rng.uniform(-1, 1)
    matrix = matrix * scale * (1 + settings.stretch * rng.uniform(-1, 1, 3))
    if settings.keep_heights:
        matrix[2, 2] = 1
    return _transform_points(points, matrix)


def apply_sensor_augmentation(points: PointSet, settings: SegmentationAugmentation, rng: Generator) -> PointSet:
    """Simulate another sensor: density, slope, tilt, noise, intensity gain and exposure."""
    if rng.random() < settings.thin:
        keep_mask = rng.random(len(points)) < _MIN_KEEP_FRACTION ** rng.random()
        points = points.select_points(np.flatnonzero(keep_mask)) if keep_mask.any() else points
        if "relief" in points.attributes:  # each point now represents a single return
            points = replace(points, attributes=points.attributes | {"relief": 0 * points.xyz[:, 2]})
    if settings.hillside and rng.random() < settings.hillside:
        shear = np.eye(3)  # preserves vertical walls and heights above the ground
        shear[2, :2] = rng.uniform(-_MAX_SLOPE, _MAX_SLOPE, 2)
        points = _transform_points(points, shear)
    if settings.tilt:
        points = _transform_points(points, _build_rotation([*rng.normal(0, np.radians(settings.tilt), 2), 0]))
    if settings.jitter:
        points = _jitter_points(points, settings.jitter, rng)
    attributes = dict(points.attributes)
    if "intensity" in attributes:
        gain, offset = rng.normal(0, settings.intensity, 2).tolist()
        intensity = attributes["intensity"]
        augmented = intensity * math.exp(gain) + 0.7 * offset * np.nan_to_num(intensity).mean()
        attributes["intensity"] = augmented * np.nan if rng.random() < settings.drop_intensity else augmented
    if "returns" in attributes and rng.random() < settings.drop_returns:
        attributes["returns"] = attributes["returns"] * np.nan
    if "rgb" in attributes:
        attributes["rgb"], attributes["variance"] = _augment_colour(
            attributes["rgb"], attributes["variance"], settings, rng
        )
    if "texture" in attributes and settings.colour:
        shift = rng.normal(0, settings.colour * _TEXTURE_SHIFT_SCALES).astype(np.float32)
        attributes["texture"] = attributes["texture"] + (np.nan if rng.random() < _DROP_TEXTURE_PROBABILITY else shift)
    return replace(points, attributes=attributes)


def mix_crops(first: PointSet, second: PointSet) -> PointSet:
    """Join x <= 0 of `first` and x > 0 of `second`, with their ground heights aligned."""
    z_offset = _estimate_seam_ground_height(first) - _estimate_seam_ground_height(second)
    masks = first.xyz[:, 0] <= 0, second.xyz[:, 0] > 0
    if not (masks[0].any() and masks[1].any()):
        return first
    second = second.select_points(np.flatnonzero(masks[1])).recentre_points(np.array([0, 0, -z_offset]))
    return PointSet.concatenate([first.select_points(np.flatnonzero(masks[0])), second])


def extract_instance(neighbourhood: PointSet, class_indices: list[int]) -> PointSet:
    """Return the points of `class_indices` near the origin, with z relative to the local ground."""
    radius_mask = _compute_radius_mask(neighbourhood, np.zeros(3), _INSTANCE_RADIUS)
    instance = neighbourhood.select_points(
        np.flatnonzero(radius_mask & np.isin(np.asarray(neighbourhood.labels), class_indices))
    )
    return instance.recentre_points(np.array([0, 0, _estimate_ground_height(neighbourhood.xyz[radius_mask, 2])]))


def paste_instance(points: PointSet, instance: PointSet, rng: Generator) -> PointSet:
    """Insert `instance` at ground height, at a random position in `points`."""
    candidates = points.xyz[rng.integers(len(points), size=4)]
    position = candidates[candidates[:, 2].argmin()]
    position[2] = _estimate_ground_height(points.xyz[_compute_radius_mask(points, position, 1.0), 2])
    return PointSet.concatenate([points, instance.recentre_points(-position)])


def _jitter_points(points: PointSet, max_sigma: float, rng: Generator) -> PointSet:
    if "relief" in points.attributes and rng.random() < _SKIP_JITTER_PROBABILITY:
        return _quantize_heights(points) if rng.random() < _QUANTIZE_PROBABILITY else points
    noise = rng.standard_normal(points.xyz.shape, np.float32)
    return replace(points, xyz=points.xyz + noise * max_sigma * rng.random())


def _quantize_heights(points: PointSet) -> PointSet:
    """Quantize z, modelling each point as two returns with its z variance."""
    z, z_deviation = points.xyz[:, 2], np.sqrt(points.attributes["relief"])
    low, high = np.round(np.stack([z - z_deviation, z + z_deviation]) / _QUANTIZATION_STEP) * _QUANTIZATION_STEP
    xyz = np.column_stack([points.xyz[:, :2], (low + high) / 2])
    return replace(points, xyz=xyz, attributes=points.attributes | {"relief": ((high - low) / 2) ** 2})


def _augment_colour(
    rgb: np.ndarray, variance: np.ndarray, settings: SegmentationAugmentation, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    exposure, saturation, sharpness, gamma = np.exp(rng.normal(0, settings.colour, 4)).tolist()
    balance = np.exp(rng.normal(0, settings.colour / 6, 3)).astype(np.float32)
    is_grey = rng.random() < settings.drop_colour
    brightness = np.einsum("nc,c->n", rgb, LUMA_WEIGHTS.astype(rgb.dtype))[:, None]
    gain = exposure * (brightness + 0.02) ** ((gamma - 1) / 2)
    tinted = brightness.repeat(3, 1) if is_grey else (brightness + (rgb - brightness) * saturation) * balance
    return (tinted * gain).clip(0, 1), variance * (gain[:, 0] * sharpness) ** 2


def _build_rotation(rotation_vector: list[float]) -> np.ndarray:
    return cv2.Rodrigues(np.array(rotation_vector, np.float64))[0]


def _transform_points(points: PointSet, matrix: np.ndarray) -> PointSet:
    return replace(points, xyz=points.xyz @ matrix.T.astype(np.float32))


def _compute_radius_mask(points: PointSet, centre: np.ndarray, radius: float) -> np.ndarray:
    return (points.xyz[:, 0] - centre[0]) ** 2 + (points.xyz[:, 1] - centre[1]) ** 2 < radius**2


def _estimate_ground_height(heights: np.ndarray) -> float:
    """Return the 5th percentile of `heights`, which ignores reflections below the road."""
    return float(np.partition(heights, len(heights) // 20)[len(heights) // 20]) if len(heights) else 0


def _estimate_seam_ground_height(points: PointSet) -> float:
    distance = np.abs(points.xyz[:, 0])
    return _estimate_ground_height(points.xyz[distance <= distance.mean() / 2, 2])
