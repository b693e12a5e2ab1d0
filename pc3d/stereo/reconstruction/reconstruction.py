"""Reconstruction of a filtered, metric cloud from images, disparities or depths."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.stereo.cameras.rectification import rectify_pair, warn_if_rectification_unknown
from pc3d.stereo.cameras.rig import Rig
from pc3d.stereo.disparity import HIGH_CONFIDENCE, Match
from pc3d.stereo.io import disparity_io
from pc3d.stereo.io.images import AnyImage, StereoPair, get_image_name, load_image, to_grey, to_rgb
from pc3d.stereo.matcher import Matcher, match_pair
from pc3d.stereo.reconstruction import filters
from pc3d.stereo.reconstruction.gravity_alignment import UpDirection, compute_gravity_rotation
from pc3d.stereo.reconstruction.texture import compute_texture

_LOG_DEPTH_EDGE_STEP = 0.04  # the relative depth change within three pixels that marks an edge


@dataclass(eq=False, kw_only=True)
class StereoCloud(PointCloud):
    """A cloud with the rig, the image and the match from which it was reconstructed.

    Attributes:
        rig: the rig of the rectified images.
        left: the rectified left image as RGB, if there is one.
        match: None for a cloud from a depth image.
        size: the width and height of the rectified images.
        dropped: the number of dropped pixels, by the first reason that applied.
        rotation: the 3 x 3 gravity alignment that was applied after `rig.unproject`.
    """

    rig: Rig = field(repr=False)
    left: np.ndarray | None = field(repr=False)
    match: Match | None = field(repr=False)
    size: tuple[int, int]
    dropped: dict[str, int]
    rotation: np.ndarray = field(repr=False)

    def scatter_to_image(self, values: np.ndarray, fill_value: float = 0) -> np.ndarray:
        """Return an (H, W, ...) image with the (N, ...) `values` at their pixels in the rectified left image."""
        image = np.full((*self.size[::-1], *values.shape[1:]), fill_value, values.dtype)
        x, y = np.asarray(self.pixels).T
        image[y, x] = values
        return image


@dataclass(frozen=True, kw_only=True)
class PointFilterOptions:
    """The options of `reconstruct`, `lift` and `lift_map`.

    Attributes:
        min_confidence: drop the matches below this.
        min_probability: drop the matches below this, if a confidence network gave one.
        max_depth_error: drop the points whose depth changes by more metres than this per quarter pixel.
        mask: an image, over the rectified left one, that is black at the pixels to drop.
        up: for a tilted camera: "ground", or a direction as forward, left, up.
        filtered: False keeps every pixel that has a depth.
    """

    min_confidence: float = 0.03
    min_probability: float = 0.8
    max_depth_error: float = 2.0
    mask: AnyImage | None = None
    up: UpDirection | None = None
    filtered: bool = True

    def __post_init__(self) -> None:
        if not self.max_depth_error > 0:
            raise InputError(f"max_depth_error is {self.max_depth_error}; give metres above 0")
        for name in ("min_confidence", "min_probability"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} is {getattr(self, name)}; give 0 to 1")


def reconstruct(
    left: AnyImage,
    right: AnyImage | None,
    rig: Rig,
    matcher: AnyPath | Matcher = "sgm",
    max_disparity: float | None = None,
    *,
    rectified: bool | None = None,
    confidence: AnyPath | None = None,
    device: str = "cpu",
    **filter_options: Any,
) -> StereoCloud:
    """Reconstruct a cloud from a pair with `rectify`, `match` and `lift`, which describe the arguments.

    Args:
        rectified: whether the images are already rectified. By default that is detected.
    """
    options = PointFilterOptions(**filter_options)
    pair, rig, valid_masks = rectify_pair(StereoPair.from_images(left, right).to_device(device), rig, rectified)
    pair_match = match_pair(pair, matcher, max_disparity, -rig.offset or 0, confidence)
    padding = None if valid_masks is None else filters.find_padding_pixels(pair_match.disparity, *valid_masks)
    cloud = _lift_match(pair_match, to_rgb(pair.left), rig, options, padding)
    if len(cloud) + cloud.dropped.get("masked", 0) < 0.05 * pair_match.disparity.size:
        warnings.warn(
            f"{pair.name} hardly match, and give only {len(cloud)} points; "
            "check that they are a rectified pair, left first, of a scene within range",
            stacklevel=2,
        )
    return cloud


def lift(match: Match, left: AnyImage | None, rig: Rig, **filter_options: Any) -> StereoCloud:
    """Unproject each reliable pixel, dropping sky, depth discontinuities and distant points.

    Args:
        left: the rectified left image, a path or an array, which gives colour and texture.
        filter_options: the fields of `PointFilterOptions`.

    Returns:
        Points in metres, x forward, y left and z up from the left camera, in the image's row
        order, with `rgb`, `texture`, `pixels` and `depth_error`.
    """
    rgb = _load_colours(left, match.disparity, match.confidence)
    return _lift_match(match, rgb, rig.select_mode(*match.disparity.shape[::-1]), PointFilterOptions(**filter_options))


def lift_map(
    source: AnyPath | np.ndarray,
    left: AnyImage | None,
    rig: Rig,
    encoding: str | None = None,
    *,
    depth_scale: float | None = None,
    **filter_options: Any,
) -> StereoCloud:
    """Apply `lift` to a disparity or depth image. `read_map` describes `encoding` and `depth_scale`."""
    values, options = (disparity_io.read_map(source, encoding, depth_scale), PointFilterOptions(**filter_options))
    rgb, rig = _load_colours(left, values), rig.select_mode(*values.shape[::-1])
    if not disparity_io.is_depth(encoding, depth_scale):
        if np.count_nonzero(values + rig.offset < 0) > np.count_nonzero(values + rig.offset > 0):
            raise InputError(f"{get_image_name(source)}: its disparities are negative, as a ZED's are; negate them")
        return _lift_match(Match(values, np.where(np.isnan(values), values, np.float32(1))), rgb, rig, options)
    warn_if_rectification_unknown(rig)
    pixel_filter = _create_pixel_filter(options, values.shape)
    pixel_filter.drop_pixels("unknown", np.isnan(values))
    if options.filtered:
        pixel_filter.drop_pixels("edge", filters.find_edge_pixels(np.log(values), _LOG_DEPTH_EDGE_STEP))
    disparity = rig.focal * rig.baseline / values.astype(np.float64) - rig.offset
    return _build_cloud(pixel_filter, disparity, rgb, rig, options, None)


def _load_colours(left: AnyImage | None, *images: np.ndarray) -> np.ndarray | None:
    rgb = None if left is None else to_rgb(load_image(left))
    shapes = [image.shape for image in images] + ([] if rgb is None else [rgb.shape[:2]])
    if len(set(shapes)) > 1 or len(shapes[0]) != 2:
        raise InputError(
            f"the match has shape {shapes[0]} but the image {shapes[-1]}; give the left image that was matched"
        )
    return rgb


def _create_pixel_filter(options: PointFilterOptions, shape: tuple[int, ...]) -> filters.PixelFilter:
    pixel_filter = filters.PixelFilter(shape)
    if (mask := options.mask) is not None:
        is_boolean = isinstance(mask, np.ndarray) and mask.dtype == bool
        keep_mask = np.asarray(mask) if is_boolean else to_grey(load_image(mask)) > 0
        if keep_mask.shape != shape:
            raise InputError(f"{get_image_name(mask, 'the mask')} has shape {keep_mask.shape}; expected {shape}")
        pixel_filter.drop_pixels("masked", ~keep_mask)
    return pixel_filter


def _lift_match(
    match: Match, rgb: np.ndarray | None, rig: Rig, options: PointFilterOptions, padding: np.ndarray | None = None
) -> StereoCloud:
    disparity = np.asarray(match.disparity, np.float32)
    pixel_filter, invalid_mask = _create_pixel_filter(options, disparity.shape), ~np.isfinite(disparity)
    pixel_filter.drop_pixels("padding", padding)
    if match.occluded is not None:
        pixel_filter.drop_pixels("occluded", match.occluded if options.filtered else match.occluded & invalid_mask)
    pixel_filter.drop_pixels("unmatched", invalid_mask)
    if options.filtered:
        low_confidence = ~(match.confidence >= options.min_confidence)
        far = filters.find_far_pixels(disparity, rig, options.max_depth_error)
        pixel_filter.drop_pixels("unsure", low_confidence)
        pixel_filter.drop_pixels("far", far)
        if rgb is not None:
            is_near = disparity > rig.focal * rig.baseline / filters.SKY_MIN_DISTANCE - rig.offset
            sky = filters.find_sky_pixels(rgb, low_confidence | far, rig.cy)
            pixel_filter.drop_pixels("sky", sky & ~(is_near & (match.confidence > HIGH_CONFIDENCE)))
        pixel_filter.drop_pixels("edge", filters.find_edge_pixels(disparity))
        pixel_filter.drop_pixels(
            "unsure", filters.find_low_confidence_regions(pixel_filter.keep_mask, match.confidence)
        )
        if match.probability is not None:
            pixel_filter.drop_pixels("doubted", match.probability < options.min_probability)
    pixel_filter.drop_pixels("far", disparity + rig.offset <= 0)
    return _build_cloud(pixel_filter, disparity, rgb, rig, options, match)


def _build_cloud(
    pixel_filter: filters.PixelFilter,
    disparity: np.ndarray,
    rgb: np.ndarray | None,
    rig: Rig,
    options: PointFilterOptions,
    match: Match | None,
) -> StereoCloud:
    (height, width), pixel_indices = disparity.shape, np.flatnonzero(pixel_filter.keep_mask)
    pixels = np.empty((len(pixel_indices), 2), np.int32)
    pixels[:, 1], pixels[:, 0] = np.divmod(pixel_indices.astype(np.int32), np.int32(width))
    xyz, depth_error = rig.unproject(pixels, disparity.take(pixel_indices)), None
    if match is not None:
        error = filters.estimate_disparity_error(match.confidence.take(pixel_indices))
        depth_error = xyz[:, 0].astype(np.float32) ** 2 * error / (rig.focal * rig.baseline)
    rotation = np.eye(3) if options.up is None else compute_gravity_rotation(options.up, xyz)
    return StereoCloud(
        xyz if options.up is None else xyz @ rotation.T,
        None if rgb is None else rgb.reshape(-1, 3).take(pixel_indices, axis=0),
        pixels=pixels,
        depth_error=depth_error,
        texture=None if rgb is None else compute_texture(rgb, rig.focal, pixels),
        rig=rig,
        left=rgb,
        match=match,
        size=(width, height),
        dropped=pixel_filter.dropped,
        rotation=rotation,
    )
