"""A rectified colour stereo camera like the one on KITTI's car."""

from dataclasses import dataclass

import cv2
import numpy as np

from pc3d.datasets.street.layout import Street
from pc3d.datasets.street.noise import sample_surface_texture
from pc3d.datasets.street.ray_casting import RayHits
from pc3d.datasets.street.shapes import Rays

POSITION = np.array([0.27, 0.0, 1.65])
BASELINE = 0.54  # metres
_SHADOW_TEXEL, _SHADOW_SIZE = 0.08, 1600
_SHADOW_ORIGIN = np.array([-4.0, -64.0])
_HAZE, _ZENITH, _GLASS, _FRAME, _SUNLIGHT, _SKYLIGHT = np.array(
    [(218, 228, 238), (120, 165, 228), (62, 76, 94), (238, 238, 234), (1.04, 1.0, 0.9), (0.95, 1.0, 1.1)], np.float32
)[..., None, None]


@dataclass(frozen=True)
class RenderedPair:
    """Two RGB images, and the left one's ground truth disparity and raw SemanticKITTI ids."""

    left: np.ndarray
    right: np.ndarray
    disparity: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class _Lighting:
    sun_direction: np.ndarray  # unit vector
    direct_fraction: float  # of the total illumination
    shadow_map: np.ndarray  # top view of the ground: 1 where lit


def compute_intrinsics(size: tuple[int, int]) -> tuple[float, float, float]:
    """Return the focal length, cx and cy in pixels, for KITTI's field of view at any width."""
    width, height = size
    return 0.581 * width, 0.491 * width, 0.461 * height


def render_pair(street: Street, size: tuple[int, int], camera_height: float, rng: np.random.Generator) -> RenderedPair:
    """Render both images. Only vehicles are specular; other colours are view-independent."""
    focal, cx, cy = compute_intrinsics(size)
    u, v = (np.arange(pixel_count, dtype=np.float32) for pixel_count in size)
    left_position = np.array([*POSITION[:2], camera_height])
    left, right = (
        street.cast_rays(Rays(position, np.ones_like(u), (cx - u) / focal, (cy - v) / focal))
        for position in (left_position, left_position - (0, BASELINE, 0))
    )
    lighting = _sample_lighting(street, rng)
    return RenderedPair(
        _apply_sensor_model(_compute_radiance(left, lighting, focal), rng),
        _apply_sensor_model(_compute_radiance(right, lighting, focal), rng),
        np.where(left.material_index < 0, np.nan, focal * BASELINE / left.distance).astype(np.float32),
        left.get_labels(),
    )


def _sample_lighting(street: Street, rng: np.random.Generator) -> _Lighting:
    azimuth, elevation = rng.uniform(0.4, 1.6) * np.pi, rng.uniform(0.7, 1.1)
    sun_direction = np.array([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]) * np.cos(elevation)
    shadow_map = np.full((_SHADOW_SIZE, _SHADOW_SIZE), 255, np.uint8)
    x, y, _ = np.array([[shape.corners[0] for shape in street.shapes]], np.float32).T
    for shape, ground_z in zip(street.shapes, street.ground.compute_height(x, y), strict=True):
        z = shape.corners[:, 2:] - ground_z
        if z.max() > 0.3:
            shadow_xy = shape.corners[:, :2] - z.clip(min=0) * sun_direction[:2] / sun_direction[2]
            texels = np.rint((shadow_xy - _SHADOW_ORIGIN) / _SHADOW_TEXEL).astype(np.int32)
            cv2.fillConvexPoly(shadow_map, cv2.convexHull(texels), 0)
    blurred_map = cv2.GaussianBlur(shadow_map, (0, 0), 1.2).astype(np.float32) / 255
    return _Lighting(sun_direction.astype(np.float32), rng.uniform(0.25, 0.55), blurred_map)


def _compute_radiance(hits: RayHits, lighting: _Lighting, focal: float) -> np.ndarray:
    """Return the (3, H, W) RGB radiance, 0-255."""
    x, y, z, normals = hits.points[0], hits.points[1], hits.points[2], hits.normals
    cos_incidence = np.abs((normals * hits.directions).sum(axis=0))
    footprint = hits.distance / focal / np.sqrt(cos_incidence.clip(min=0.02))
    is_horizontal, is_along_x = np.abs(normals[2]) > 0.7, np.abs(normals[1]) > np.abs(normals[0])
    texture = sample_surface_texture(
        np.where(is_horizontal | is_along_x, x, y), np.where(is_horizontal, y, z), footprint
    )

    colour = hits.get_material_values("colour")
    contrast = hits.get_material_values("contrast")
    window_depth = hits.compute_window_depth()
    colour = np.where(window_depth > 0, np.where(window_depth > 0.09, _GLASS, _FRAME), colour)
    contrast[window_depth > 0.09] = 0.25

    texels = (hits.points[:2] - _SHADOW_ORIGIN[:, None, None].astype(np.float32)) / _SHADOW_TEXEL
    visibility = cv2.remap(lighting.shadow_map, texels[0], texels[1], cv2.INTER_LINEAR, borderValue=1)
    visibility = np.where(hits.material_index < len(hits.shapes), 1, visibility)  # ground shadows only
    direct = lighting.direct_fraction * visibility * np.tensordot(lighting.sun_direction, normals, 1).clip(min=0)
    ambient = (1.08 - lighting.direct_fraction) * (0.85 + 0.15 * normals[2]) * (0.85 + 0.15 * visibility)
    colour *= np.exp(contrast * texture) * (1.3 * direct * _SUNLIGHT + ambient * _SKYLIGHT)
    colour += (
        (_compute_reflections(hits) - colour) * hits.get_material_values("gloss") * (1 - 0.6 * cos_incidence.clip(0, 1))
    )
    colour += (_HAZE - colour) * (hits.distance / (hits.distance + 600))
    return np.where(hits.material_index < 0, _compute_sky_colour(hits.directions), colour)


def _compute_reflections(hits: RayHits) -> np.ndarray:
    """Return a synthetic environment of trees and sky, reflected in slightly curved panels."""
    normals = hits.normals + 0.12 * np.sin(1.7 * hits.points)
    x, y, z = hits.directions - 2 * (hits.directions * normals).sum(axis=0) * normals
    pattern = sample_surface_texture(3 * np.arctan2(y, x), 3 * z, np.full_like(z, 0.03))
    return _GLASS / 2 + _HAZE * (0.1 + z + 1.1 * pattern).clip(0, 1)


def _compute_sky_colour(directions: np.ndarray) -> np.ndarray:
    _, y, z = directions
    projection_scale = 1 / (np.abs(z) + 0.15)
    cloud_noise = sample_surface_texture(y * projection_scale * 0.5, projection_scale * 0.5, np.full_like(y, 0.06))
    zenith_weight = np.clip(3 * z, 0, 1) * np.clip(0.7 - 0.6 * cloud_noise, 0, 1)
    return _HAZE + (_ZENITH - _HAZE) * zenith_weight


def _apply_sensor_model(radiance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply lens blur, a random sensor gain and noise, and quantize to uint8."""
    image = cv2.GaussianBlur(cv2.merge(list(radiance)), (3, 3), 0.6) * rng.uniform(0.97, 1.03)
    image += 1.5 * rng.standard_normal(image.shape, np.float32)
    return np.rint(image.clip(0, 255)).astype(np.uint8)
