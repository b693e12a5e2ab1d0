"""Headless rendering of point clouds with a z-buffer, and PNG output."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from pc3d.core.cloud import PointCloud, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_output_path, create_atomic_path
from pc3d.view.captions import draw_legend, draw_title, get_display_colours

_TOP_COLOUR, _BOTTOM_COLOUR = (30, 35, 46), (13, 15, 20)
# Azimuth and elevation in degrees. A stereo cloud has only camera-facing surfaces, so its angles are smaller.
_DEFAULT_ANGLES, _STEREO_ANGLES = (25.0, 30.0), (8.0, 15.0)
_OVERSAMPLING = 2
_MAX_SIDE = 16_384
_FRAMING_SAMPLE_SIZE = 20_000
_PANEL_GAP = 4  # pixels


@dataclass(frozen=True)
class _Camera:
    position: np.ndarray
    axes: np.ndarray  # rows: right, down, forward

    @classmethod
    def from_orbit(cls, centre: np.ndarray, radius: float, azimuth: float, elevation: float) -> _Camera:
        """Return a camera that looks at a bounding sphere from the given angles, in radians."""
        forward = np.array([np.cos(azimuth), np.sin(azimuth), -np.tan(elevation)]) * np.cos(elevation)
        right = np.array([np.sin(azimuth), -np.cos(azimuth), 0])
        return cls(centre - 1.9 * radius * forward, np.stack([right, np.cross(forward, right), forward]))

    def project_points(self, xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (N, 2) normalized image coordinates and (N,) depths."""
        camera_xyz = (xyz - self.position) @ self.axes.T
        return camera_xyz[:, :2] / np.maximum(camera_xyz[:, 2:], 1e-9), camera_xyz[:, 2]


def render(
    cloud: PointCloud,
    result: Segmentation | None = None,
    size: tuple[int, int] = (1280, 640),
    *,
    title: str = "",
    azimuth: float | None = None,
    elevation: float | None = None,
    zoom: float = 1.0,
) -> np.ndarray:
    """Draw a cloud as (height, width, 3) uint8 RGB, framed to exclude outliers.

    Points take the colours of `result`'s classes, with a legend; without `result`, they take
    `cloud.rgb`, or else a colour map of their height.

    Args:
        size: The width and height in pixels.
        azimuth: The view direction in degrees anticlockwise from +x; by default 25, or 8 for a stereo cloud.
        elevation: The downward pitch in degrees; by default 30, or 15 for a stereo cloud.
        zoom: The magnification.
    """
    if not (min(size) >= 1 and max(size) <= _MAX_SIDE and 0 < zoom < np.inf):
        raise InputError(
            f"size is {size} and zoom is {zoom}; both must be above 0, with a finite zoom and "
            f"sides of at most {_MAX_SIDE:,} pixels"
        )
    if not np.isfinite([azimuth or 0, elevation or 0]).all():
        raise InputError(f"azimuth is {azimuth} and elevation is {elevation}; both must be finite")
    if result is not None and len(result) != len(cloud):
        raise InputError(
            f"the result has {len(result):,} labels but the cloud has {len(cloud):,} points; "
            "pass the cloud that was segmented"
        )
    width, height = (_OVERSAMPLING * side for side in size)
    canvas = np.linspace(_TOP_COLOUR, _BOTTOM_COLOUR, height).astype(np.uint8)[:, None].repeat(width, axis=1)
    is_finite = np.isfinite(cloud.xyz).all(axis=1)
    if is_finite.any():
        xyz = cloud.xyz[is_finite]
        if result is not None:
            colours = get_display_colours(result.class_set, result.labels[is_finite])
        else:
            colours = apply_colour_map(xyz[:, 2]) if cloud.rgb is None else cloud.rgb[is_finite]
        defaults = _DEFAULT_ANGLES if cloud.pixels is None and cloud.depth_error is None else _STEREO_ANGLES
        angles = defaults[0] if azimuth is None else azimuth, defaults[1] if elevation is None else elevation
        _draw_points(canvas, xyz, colours, np.radians(angles), zoom)

    image = cv2.resize(canvas, size, interpolation=cv2.INTER_AREA)
    draw_title(image, title)
    if result is not None:
        draw_legend(image, result)
    return image


def check_image_path(path: AnyPath) -> None:
    """Raise `InputError` unless `save_picture` accepts `path`."""
    if check_output_path(path).suffix.lower() != ".png":
        raise InputError(f"{path}: images are written as PNG; use the extension .png")


def save_picture(path: AnyPath, panels: Sequence[np.ndarray]) -> None:
    """Stack (H, W, 3) RGB or (H, W) grey uint8 images vertically in a PNG file, scaled to the largest width."""
    check_image_path(path)
    if len(panels) == 0 or not all(map(_is_image, panels)):
        raise InputError(f"{path}: `panels` must be a list of uint8 images, each (H, W, 3) or (H, W)")
    width = max(panel.shape[1] for panel in panels)
    rows = []
    for panel in panels:
        height = round(panel.shape[0] * width / panel.shape[1])
        bgr = cv2.cvtColor(panel, cv2.COLOR_RGB2BGR if panel.ndim == 3 else cv2.COLOR_GRAY2BGR)
        rows += [cv2.resize(bgr, (width, height)), np.zeros((_PANEL_GAP, width, 3), np.uint8)]
    with create_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".png", np.concatenate(rows[:-1]))[1].tobytes())


def _is_image(panel: np.ndarray) -> bool:
    return (panel.ndim == 2 or panel.shape[2:] == (3,)) and panel.dtype == np.uint8 and panel.size > 0


def apply_colour_map(
    values: np.ndarray, value_range: tuple[float, float] | None = None, colour_map: int = cv2.COLORMAP_VIRIDIS
) -> np.ndarray:
    """Map (N,) values to (N, 3) uint8 RGB. The default `value_range` is the 2nd to the 98th percentile."""
    values = np.nan_to_num(values)
    limits = value_range or (np.percentile(values, [2, 98]) if len(values) else (0, 1))
    table = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], colour_map)[:, 0, ::-1]
    return table[np.interp(values, limits, [50, 255]).astype(np.uint8)]


def compute_bounding_sphere(xyz: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (3,) centre and the radius of (N, 3) finite points, excluding outliers."""
    inliers = _sample_inliers(xyz) if len(xyz) else np.zeros((1, 3))
    centre = inliers.mean(axis=0)
    return centre, max(float(np.linalg.norm(inliers - centre, axis=1).max()), 1e-3)


def _draw_points(canvas: np.ndarray, xyz: np.ndarray, colours: np.ndarray, angles: np.ndarray, zoom: float) -> None:
    height, width = canvas.shape[:2]
    camera = _Camera.from_orbit(*compute_bounding_sphere(xyz), azimuth=angles[0], elevation=angles[1])
    min_xy, max_xy = np.percentile(camera.project_points(_sample_inliers(xyz))[0], [0.5, 99.5], axis=0)
    focal = zoom * (np.array([0.96, 0.86]) * (width, height) / np.maximum(max_xy - min_xy, 1e-3)).min()

    image_xy, depth = camera.project_points(xyz)
    pixels = (image_xy - (min_xy + max_xy) / 2) * focal + (width / 2, height / 2)
    visible_indices = np.flatnonzero((depth > 0) & ((pixels >= 0) & (pixels < (width, height))).all(axis=1))
    if len(visible_indices) == 0:
        return
    # A minimum filter over depth ranks both dilates the points and resolves occlusion.
    visible_indices = visible_indices[np.argsort(depth[visible_indices])]
    x, y = pixels[visible_indices].astype(np.intp).T
    ranks = np.full((height, width), float(len(visible_indices)))
    np.minimum.at(ranks, (y, x), np.arange(len(visible_indices), dtype=np.float64))
    point_size = int(np.clip(1.1 * np.sqrt(width * height / len(visible_indices)), 5, 9)) | 1
    ranks = cv2.erode(ranks, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (point_size, point_size)))

    drawn_mask = ranks < len(visible_indices)
    nearest_indices = visible_indices[ranks[drawn_mask].astype(np.intp)]
    brightness = _compute_shading(drawn_mask, np.log(depth[nearest_indices]), point_size)
    canvas[drawn_mask] = colours[nearest_indices] * brightness[:, None]


def _sample_inliers(xyz: np.ndarray) -> np.ndarray:
    """Return a random sample of `xyz` without outliers and sparse distant points, for framing."""
    sample = xyz[np.random.default_rng(0).integers(len(xyz), size=_FRAMING_SAMPLE_SIZE)]
    distance = np.hypot.reduce(sample - np.median(sample, axis=0), axis=1)
    return sample[distance <= 2 * np.percentile(distance, 70)]


def _compute_shading(drawn_mask: np.ndarray, log_depth: np.ndarray, point_size: int) -> np.ndarray:
    """Return eye-dome lighting factors, which darken pixels that are deeper than their neighbours."""
    image = np.zeros(drawn_mask.shape, np.float32)
    image[drawn_mask] = log_depth
    coverage = drawn_mask.astype(np.float32)
    occlusion = np.zeros(len(log_depth))
    for radius, strength in ((point_size // 2, 45), (3 * point_size, 9)):
        window = (2 * radius + 1, 2 * radius + 1)
        local_mean = cv2.blur(image, window)[drawn_mask] / cv2.blur(coverage, window)[drawn_mask]
        occlusion += strength * np.maximum(log_depth - local_mean, 0)
    relative_depth = np.interp(log_depth, (log_depth.min(), log_depth.max()), (0, 1))
    return (0.3 + 0.7 * np.exp(-occlusion)) * (1 - 0.25 * relative_depth)
