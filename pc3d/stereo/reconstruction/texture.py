"""Texture descriptors of each pixel's neighbourhood, which a voxel's mean colour does not capture.

Stored models and clouds depend on these definitions: a change needs a new name.
"""

import math

import cv2
import numpy as np

from pc3d.stereo.io.images import to_grey

_MAX_FOCAL = 750  # px; an image with a longer focal length is downscaled to this, for a constant scale
_BLOCK_SIZE = 3  # px; a pixel's neighbourhood is its block and the eight adjacent blocks
_LOG_BRIGHTNESS = np.log(np.arange(256, dtype=np.float32) / 255 + 0.05)


def compute_texture(rgb: np.ndarray, focal: float, pixels: np.ndarray) -> np.ndarray:
    """Return the (N, 6) uint8 `PointCloud.texture` of (N, 2) pixels x, y. It is nearly invariant to exposure."""
    grey, scale = to_grey(rgb), min(1, _MAX_FOCAL / focal)
    size = [math.ceil(side * scale) for side in grey.shape[::-1]]
    grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
    grey = np.pad(grey, [(0, -side % _BLOCK_SIZE) for side in grey.shape], "edge")
    descriptors = _compute_block_descriptors(cv2.LUT(grey, _LOG_BRIGHTNESS))
    quantized = np.rint(128 + 40 * descriptors).clip(0, 255).astype(np.uint8)
    block_columns, block_rows = (
        np.arange(n) * m // n // _BLOCK_SIZE for n, m in zip(rgb.shape[1::-1], size, strict=True)
    )
    x, y = block_columns.take(pixels[:, 0]), block_rows.take(pixels[:, 1])
    return quantized.reshape(-1, quantized.shape[2]).take(y * quantized.shape[1] + x, axis=0)


def _compute_block_descriptors(image: np.ndarray) -> np.ndarray:
    """Return the `TEXTURE_COLUMNS` of each block, scaled to a standard deviation of about 1 in streets."""

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        size = [side // _BLOCK_SIZE for side in values.shape[::-1]]
        return cv2.blur(cv2.resize(values, size, interpolation=cv2.INTER_AREA), (3, 3))

    gradient_x, gradient_y = (cv2.Sobel(image, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    laplacian = cv2.Laplacian(image, -1, scale=-1 / 4)
    magnitude = cv2.magnitude(gradient_x, gradient_y) + 0.005
    # The gradient at twice its angle, so that both sides of a line agree.
    cosine, sine = (
        (gradient_x * gradient_x - gradient_y * gradient_y) / magnitude,
        2 * gradient_x * gradient_y / magnitude,
    )
    axis_alignment = compute_local_mean((cosine * cosine - sine * sine) / magnitude)
    mean_magnitude, mean_cosine, abs_laplacian = (
        compute_local_mean(magnitude),
        compute_local_mean(cosine),
        np.abs(laplacian),
    )
    descriptors = [
        np.log(mean_magnitude) + 2.6,
        3 * mean_cosine / mean_magnitude,
        3 * np.hypot(mean_cosine, compute_local_mean(sine)) / mean_magnitude - 1,
        4 * axis_alignment / mean_magnitude - 0.7,
        2 * np.log((compute_local_mean(abs_laplacian) + 0.001) / mean_magnitude) + 1.7,
        3 * compute_local_mean(laplacian * abs_laplacian) / (compute_local_mean(laplacian * laplacian) + 0.0001),
    ]
    return np.stack(descriptors, axis=2)
