"""Generated streets as data sets. They need no files; a split is a range of seeds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pc3d import stereo
from pc3d.core.cloud import PointCloud
from pc3d.datasets import street
from pc3d.datasets.base import Sample
from pc3d.datasets.segmentation import kitti_stereo_semantics, semantickitti


def _find_samples(generate_cloud: Callable[[int], PointCloud], directory: Path, split: str) -> list[Sample]:
    return [Sample(f"seed-{seed}", (), partial(generate_cloud, seed)) for seed in street.parse_seed_range(split)]


def _generate_scan(seed: int) -> PointCloud:
    return street.generate(seed).scan


def _generate_map(seed: int) -> PointCloud:
    return street.generate(seed).map


def _generate_stereo_cloud(seed: int) -> PointCloud:
    scene = street.generate(seed)
    cloud = stereo.reconstruct(scene.left, scene.right, scene.rig)
    x, y = np.asarray(cloud.pixels).T
    cloud.labels = scene.pixel_labels[y, x]
    return cloud


SCANS = replace(
    semantickitti.SCANS, find_samples=partial(_find_samples, _generate_scan), absent_class_policy="skip", split_sizes={}
)
MAPS = replace(SCANS, find_samples=partial(_find_samples, _generate_map), has_sensor_origin=False)
PAIRS = replace(kitti_stereo_semantics.ODOMETRY, find_samples=partial(_find_samples, _generate_stereo_cloud))
