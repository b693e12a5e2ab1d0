"""Noise in world coordinates, so that every sensor observes the same pattern at each point."""

from functools import cache

import cv2
import numpy as np

_VOXEL_SIZE = 0.035  # metres, of the noise volume
_WAVELENGTHS = (0.025, 0.07, 0.2, 0.6, 2.0)  # metres
_TEXELS_PER_WAVELENGTH = 5


def sample_volume_noise(points: np.ndarray) -> np.ndarray:
    """Return leaf-sized noise at (3, N) `points`, uniformly distributed over 0-1."""
    x, y, z = np.floor(points / _VOXEL_SIZE).astype(np.int32) & 63
    return _get_noise_volume()[x, y, z]


def sample_surface_texture(u: np.ndarray, v: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Return texture of about unit variance at (H, W) surface coordinates in metres.

    Detail finer than a pixel's `footprint` fades out, as it would alias differently in each view.
    """
    texture = np.zeros_like(u)
    for wavelength in _WAVELENGTHS:
        texture += sample_smooth_noise(u, v, wavelength) * np.clip(0.4 * wavelength / footprint - 0.5, 0, 1)
    return texture * 0.5


def sample_smooth_noise(u: np.ndarray, v: np.ndarray, wavelength: float) -> np.ndarray:
    """Return smooth noise of unit variance at (H, W) float32 coordinates."""
    scale = _TEXELS_PER_WAVELENGTH / wavelength
    return cv2.remap(_get_noise_image(), u * scale, v * scale, cv2.INTER_LINEAR, None, cv2.BORDER_WRAP)


@cache
def _get_noise_volume() -> np.ndarray:
    values = _generate_smooth_noise((64, 64, 64), sigma=1.6)
    return (values.ravel().argsort().argsort() / values.size).reshape(values.shape)


@cache
def _get_noise_image() -> np.ndarray:
    return _generate_smooth_noise((512, 512), sigma=1.0)


def _generate_smooth_noise(shape: tuple[int, ...], sigma: float) -> np.ndarray:
    """Return Gaussian-filtered white noise. Filtering by FFT makes it periodic."""
    white_noise = np.random.default_rng(0).standard_normal(shape)
    squared_frequency = sum(axis**2 for axis in np.ix_(*map(np.fft.fftfreq, shape)))
    values = np.fft.ifftn(np.fft.fftn(white_noise) * np.exp(-2 * (np.pi * sigma) ** 2 * squared_frequency)).real
    return (values / values.std()).astype(np.float32)
