"""Batches of augmented crops of stereo pairs. A batch depends only on the seed and its index."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np
import torch

from pc3d.core.errors import InputError
from pc3d.datasets.stereo.benchmarks import StereoSample
from pc3d.stereo import match
from pc3d.stereo.io.images import StereoPair, to_rgb
from pc3d.stereo.nets.architectures.lafnet import LafNet
from pc3d.stereo.nets.base import StereoBatch, StereoNetwork
from pc3d.stereo.nets.confidence_features import compute_confidence_features
from pc3d.training.recipes.recipe import StereoRecipe
from pc3d.training.recipes.stereo import StereoAugmentation

_MAX_CACHE_BYTES = 3 * 10**9  # of decoded pairs, in each process


def load_ground_truth(sample: StereoSample, pair: StereoPair, network: StereoNetwork) -> np.ndarray:
    """Return the (H, W) float32 disparity in pixels that `network` trains on, NaN where it is unknown."""
    if not (network.supervised and sample.read_ground_truth):
        return np.full(pair.left.shape[:2], np.nan, np.float32)
    regions = sample.read_ground_truth()
    ground_truth = regions.disparity if network.learns_occlusions else regions.non_occluded
    if ground_truth.shape != pair.left.shape[:2]:
        raise InputError(
            f"{sample.files[0]}: its ground truth has shape {ground_truth.shape}, expected {pair.left.shape[:2]}; "
            "check both files"
        )
    return ground_truth


class LoadedPair(NamedTuple):
    """A decoded pair. `valid_rows` are the indices of the image rows that have ground truth."""

    left: np.ndarray
    right: np.ndarray
    ground_truth: np.ndarray
    confidence_features: np.ndarray
    valid_rows: np.ndarray

    @classmethod
    def from_sample(cls, sample: StereoSample, network: StereoNetwork, matcher: str) -> LoadedPair:
        pair = sample.read_pair()
        ground_truth = load_ground_truth(sample, pair, network)
        features = np.empty((*ground_truth.shape, 0), np.float16)
        if isinstance(network, LafNet):
            features = compute_confidence_features(pair, match(pair, None, matcher)).astype(np.float16)
        valid_rows = np.flatnonzero(np.isfinite(ground_truth).any(axis=1))
        return cls(
            pair.left,
            pair.right,
            ground_truth,
            features,
            valid_rows if len(valid_rows) else np.arange(len(ground_truth)),
        )


@dataclass
class StereoCropDataset:
    """Maps a batch index to a `StereoBatch`, and caches the decoded pairs."""

    sources: dict[str, list[StereoSample]]
    network: StereoNetwork  # has no weights; only its type and settings are used
    recipe: StereoRecipe
    _cache: dict[tuple[str, int], LoadedPair] = field(default_factory=dict)
    _cache_bytes: int = 0

    def __getitem__(self, batch_index: int) -> StereoBatch:
        settings = self.recipe.training
        rng = np.random.default_rng([settings.seed, batch_index])
        weights = np.array([self.recipe.data.sources[name] for name in self.sources])
        crops = []
        for source in rng.choice(list(self.sources), settings.crops, p=weights / weights.sum()):
            pair = self._load_pair(source, int(rng.integers(len(self.sources[source]))))
            crops.append(_sample_crop(pair, settings.crop, self.recipe.augmentation, rng))
        return StereoBatch(*(torch.from_numpy(np.stack(arrays)).movedim(-1, 1) for arrays in zip(*crops, strict=True)))

    def _load_pair(self, source: str, index: int) -> LoadedPair:
        if (pair := self._cache.get((source, index))) is None:
            matchers = self.recipe.data.matchers
            pair = LoadedPair.from_sample(self.sources[source][index], self.network, matchers[index % len(matchers)])
            if self._cache_bytes < _MAX_CACHE_BYTES:
                self._cache[source, index] = pair
                self._cache_bytes += sum(array.nbytes for array in pair)
        return pair


def _sample_crop(
    pair: LoadedPair, size: tuple[int, int], settings: StereoAugmentation, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return the fields of a `StereoBatch` for one crop, each (H, W, C) float32."""
    (height, width), half_size = pair.ground_truth.shape, np.array(size) / 2
    scale = np.exp(rng.uniform(*np.log(sorted(settings.scale))))
    half_extent = half_size / scale
    x = rng.uniform(min(half_extent[0], width / 2), max(width - half_extent[0], width / 2))
    y = np.clip(rng.choice(pair.valid_rows), min(half_extent[1], height / 2), max(height - half_extent[1], height / 2))
    flip = -1 if settings.flip and rng.random() < 0.5 else 1
    # Maps crop pixels to image pixels. A shear replaces the rotation, to keep epipolar lines horizontal.
    shear = np.tan(np.radians(settings.rotate) * rng.uniform(-1, 1))
    linear = np.array([[1, shear], [0, flip]]) / scale
    left_transform = np.c_[linear, np.floor((x, y) - linear @ half_size)]
    slant, offset = rng.uniform(-1, 1, 2) * (settings.slant, settings.offset)
    right_transform = left_transform + np.array([[0, slant, -slant * size[1]], [0, 0, offset]]) / scale

    def warp_image(image: np.ndarray, transform: np.ndarray, interpolation: int, border_value: float = 0) -> np.ndarray:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, transform, size, flags=flags, borderValue=(border_value,) * 4)

    ground_truth = scale * warp_image(pair.ground_truth, left_transform, cv2.INTER_NEAREST, np.nan)
    ground_truth += slant * (np.arange(size[1], dtype=np.float32) - size[1])[:, None]
    features = np.empty((*size[::-1], 0), np.float32)
    if pair.confidence_features.size:
        pixel_indices = np.arange(height * width, dtype=np.float32).reshape(height, width)
        source_indices = warp_image(pixel_indices, left_transform, cv2.INTER_NEAREST).astype(np.intp)
        features = pair.confidence_features.reshape(height * width, -1)[source_indices].astype(np.float32)
        features[..., 0] *= scale
    augment_image = _sample_photometric_augmentation(settings, rng)
    left, right = (
        augment_image(warp_image(pair.left, left_transform, cv2.INTER_CUBIC)),
        augment_image(warp_image(pair.right, right_transform, cv2.INTER_CUBIC)),
    )
    return left, right, ground_truth.astype(np.float32)[..., None], features


def _sample_photometric_augmentation(
    settings: StereoAugmentation, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that simulates a random camera, with a small perturbation for each image."""
    shared_offsets, blur, noise = rng.uniform(-1, 1, 3) * settings.colour, *rng.random(2) ** 2
    is_grey = rng.random() < settings.drop_colour

    def augment_image(image: np.ndarray) -> np.ndarray:
        if is_grey and image.ndim == 3:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        gain, gamma, bias = shared_offsets + rng.uniform(-1, 1, 3) * settings.unlike
        lookup_table = (np.exp(gain) * np.linspace(0, 1, 256) ** np.exp(gamma) + bias / 5).astype("f4")
        image = lookup_table.take(image)
        if (sigma := settings.blur * blur * rng.uniform(0.7, 1)) > 0.3:
            image = cv2.GaussianBlur(image, (0, 0), sigma)
        if settings.noise:
            image += np.float32(settings.noise * noise) * rng.standard_normal(image.shape, "f4")
        return to_rgb(image.clip(0, 1))

    return augment_image
