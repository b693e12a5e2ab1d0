"""Synthetic street scenes: one seeded world, observed by a laser scanner and a stereo camera."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.datasets.street import camera, layout, scanner

if TYPE_CHECKING:
    from pc3d.stereo import Rig

__all__ = ["StreetScene", "generate"]

# Seeds below 1000 are never trained on, so the demo and the tests see new streets.
_SPLITS = {"train": "1000-1063", "valid": "0-3"}
_MAX_SCENE_COUNT = 1_000_000


@dataclass(frozen=True)
class StreetScene:
    """A street with exact ground truth. The scan and the stereo pair are generated lazily.

    Both sensors are level and face the same way: x forward, y left, z up. The scanner is 1.73 m
    above the road, and the left camera 0.27 m ahead of it and by default 0.08 m lower, as on
    KITTI's car.
    """

    seed: int
    size: tuple[int, int]
    camera_height: float

    @cached_property
    def scan(self) -> PointCloud:
        """One revolution of a 64-beam scanner, with intensity and raw SemanticKITTI labels."""
        return scanner.simulate_scan(self._street, np.random.default_rng([self.seed, 1]))

    @cached_property
    def map(self) -> PointCloud:
        """The merged cloud of several scans along the road."""
        return scanner.simulate_map(self._street, np.random.default_rng([self.seed, 3]))

    @property
    def left(self) -> np.ndarray:
        """The rectified left image, (H, W, 3) uint8 RGB."""
        return self._pair.left

    @property
    def right(self) -> np.ndarray:
        """The rectified right image, (H, W, 3) uint8 RGB."""
        return self._pair.right

    @property
    def disparity(self) -> np.ndarray:
        """The (H, W) float32 ground truth disparity of the left image; NaN for the sky."""
        return self._pair.disparity

    @property
    def pixel_labels(self) -> np.ndarray:
        """The (H, W) int32 raw SemanticKITTI ids of the left image; 0 for the sky."""
        return self._pair.labels

    @property
    def rig(self) -> Rig:
        """The calibration of the pair."""
        from pc3d.stereo import Rig

        focal, cx, cy = camera.compute_intrinsics(self.size)
        return Rig(focal=focal, cx=cx, cy=cy, baseline=camera.BASELINE)

    @cached_property
    def _street(self) -> layout.Street:
        return layout.build_street(np.random.default_rng([self.seed, 0]))

    @cached_property
    def _pair(self) -> camera.RenderedPair:
        return camera.render_pair(self._street, self.size, self.camera_height, np.random.default_rng([self.seed, 2]))


def parse_seed_range(split: str) -> range:
    """Return the seeds of `split`: "train", "valid" or a range such as "0-9"."""
    match = re.fullmatch(r"(\d{1,18})-(\d{1,18})", _SPLITS.get(split, split))
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"generated streets have no split {split!r}; use train, valid or 0-9")
    if len(seed_range := range(int(match[1]), int(match[2]) + 1)) > _MAX_SCENE_COUNT:
        raise InputError(f"split {split!r} has over {_MAX_SCENE_COUNT:,} scenes; use a shorter range")
    return seed_range


def generate(
    seed: int = 0, size: tuple[int, int] = (1242, 375), camera_height: float = camera.POSITION[2]
) -> StreetScene:
    """Return the scene of `seed`. `size` is the image width and height in pixels."""
    if seed < 0:
        raise InputError(f"seed is {seed}; give 0 or more")
    if min(size) < 16:
        raise InputError(f"size is {size}; give a width and height of at least 16 pixels")
    if not 0.2 <= camera_height <= 10:
        raise InputError(f"camera_height is {camera_height}; give 0.2 to 10 metres")
    return StreetScene(seed, size, camera_height)
