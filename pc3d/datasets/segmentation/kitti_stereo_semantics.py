"""Labelled clouds reconstructed from KITTI stereo pairs with the default matcher."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pc3d import io, ops, stereo
from pc3d.core.classes import STEREO_STREET
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.datasets.base import Dataset, Sample, find_dataset_root, parse_frame_range, require_file
from pc3d.datasets.segmentation import semantickitti
from pc3d.stereo.io.images import read_raw_image

_KITTI2015_SPLITS = {"train": "1-30", "valid": "31-40"}
_CITYSCAPES_IDS = frozenset(range(34))
_OTHER_GROUND = 49

# A stereo point takes the label of a laser point that is this close in (x, y, disparity) pixels.
# Disparity counts double, so that foreground labels do not transfer to the adjacent background.
_DISPARITY_WEIGHT, _MAX_MATCH_DISTANCE = 2.0, 5.0
_TOP_BEAM_ROWS = 15  # image rows
_TALL_IDS = (50, 70, 71)  # building, vegetation, trunk


def _count_pixels(image_path: Path) -> int:
    height, width = read_raw_image(image_path).shape[:2]
    return int(height * width)


def _find_kitti2015_samples(directory: Path, split: str) -> list[Sample]:
    """List the labelled frames of `split`, which is "train", "valid" or a range such as "0-199"."""
    subdirectories = ("training", "kitti2015", "kitti2015/training")
    root = find_dataset_root(directory, "semantic/*_10.png", subdirectories, "training/{image_2,image_3,semantic}")
    samples = []
    for frame_index in parse_frame_range(split, _KITTI2015_SPLITS):
        label_path = root / "semantic" / f"{frame_index:06}_10.png"
        if label_path.exists():
            images = [require_file(root / f"image_{camera}" / label_path.name, "the image") for camera in (2, 3)]
            calibration_path = require_file(root / "calib_cam_to_cam" / f"{frame_index:06}.txt", "the calibration")
            files = (*images, calibration_path, label_path)
            read_cloud = partial(_reconstruct_with_image_labels, *files)
            samples.append(
                Sample(f"{frame_index:06}", files, read_cloud, count_pixels=partial(_count_pixels, label_path))
            )
    return samples


def _reconstruct_with_image_labels(
    left_path: Path, right_path: Path, calibration_path: Path, label_path: Path
) -> PointCloud:
    cloud = stereo.reconstruct(left_path, right_path, stereo.Rig.load(calibration_path))
    ids = read_raw_image(label_path)
    if ids.shape != read_raw_image(left_path).shape[:2]:
        raise InputError(
            f"{label_path}: expected a single-channel id image of the size of {left_path}; unpack it again"
        )
    x, y = np.asarray(cloud.pixels).T
    cloud.labels = ids[y, x].astype(np.int32)
    return cloud


def _find_odometry_samples(directory: Path, split: str, extend: bool = False) -> list[Sample]:
    """List the SemanticKITTI frames that have a colour pair from the odometry download."""
    samples = []
    for sequence in semantickitti.find_sequences(directory, split):
        for scan_path in semantickitti.list_scan_files(sequence):
            left_path, right_path = (sequence / f"image_{camera}" / f"{scan_path.stem}.png" for camera in (2, 3))
            if left_path.exists():
                calibration_path = require_file(sequence / "calib.txt", "the calibration")
                files = (left_path, require_file(right_path, "the image"), calibration_path, scan_path)
                read_cloud = partial(_reconstruct_with_scan_labels, *files, extend)
                name = f"{sequence.name}/{scan_path.stem}"
                dependencies = (*files, semantickitti.find_label_file(scan_path))
                samples.append(Sample(name, dependencies, read_cloud, count_pixels=partial(_count_pixels, left_path)))
    if not samples:
        raise InputError(
            f"{directory}: no scan of split {split} has a colour pair; unpack KITTI's odometry images "
            "into sequences/NN/image_2 and image_3"
        )
    return samples


def _reconstruct_with_scan_labels(
    left_path: Path, right_path: Path, calibration_path: Path, scan_path: Path, extend: bool
) -> PointCloud:
    rig, scan = stereo.Rig.load(calibration_path), io.read(scan_path)
    cloud = stereo.reconstruct(left_path, right_path, rig)
    scan.xyz = rig.from_velodyne(scan.xyz)
    cloud.labels = transfer_scan_labels(cloud, scan, rig, extend)
    return cloud


def transfer_scan_labels(cloud: PointCloud, scan: PointCloud, rig: stereo.Rig, extend: bool) -> np.ndarray:
    """Return (N,) int32 raw SemanticKITTI ids for a stereo `cloud`, with 0 where no scan point is near.

    Args:
        scan: a labelled scan in the frame of `cloud`, in metres.
        extend: also extrapolate buildings and trees above the top laser beam.
    """
    scan = scan[scan.xyz[:, 0] > np.maximum(1, np.abs(scan.xyz[:, 1]))]  # the 90 degrees in front of the camera

    def project_points(xyz: np.ndarray) -> np.ndarray:
        disparity = rig.focal * rig.baseline / xyz[:, 0]
        return np.column_stack([rig.project(xyz), _DISPARITY_WEIGHT * disparity])

    scan_pixels, cloud_pixels = project_points(scan.xyz), project_points(cloud.xyz)
    labels = _find_nearest_ids(scan_pixels, np.asarray(scan.labels), cloud_pixels)
    if extend and len(scan):
        # Points above a building or tree in the top beams belong to it, so the image row is ignored.
        top_row = np.percentile(scan_pixels[:, 1], 1)
        is_top_beam = scan_pixels[:, 1] < top_row + _TOP_BEAM_ROWS
        is_above_scan = (cloud_pixels[:, 1] < top_row) & (labels == 0)
        axis_weights = np.array([1, 0, 2])
        ids = _find_nearest_ids(
            scan_pixels[is_top_beam] * axis_weights,
            np.asarray(scan.labels)[is_top_beam],
            cloud_pixels[is_above_scan] * axis_weights,
        )
        labels[is_above_scan] = np.where(np.isin(ids, _TALL_IDS), ids, 0)
    return labels


def _find_nearest_ids(positions: np.ndarray, ids: np.ndarray, queries: np.ndarray) -> np.ndarray:
    nearest = ops.knn(positions, queries, 1)
    nearest_ids = np.append(ids, 0)[nearest.indices[:, 0]]
    return np.where(nearest.distances[:, 0] < _MAX_MATCH_DISTANCE, nearest_ids, 0).astype(np.int32)


KITTI2015 = Dataset(
    _find_kitti2015_samples,
    "cityscapes",
    STEREO_STREET,
    _CITYSCAPES_IDS,
    has_sensor_origin=True,
    class_groups={"miou_6": ("road", "sidewalk", "terrain", "vegetation", "building", "vehicle")},
)
ODOMETRY = replace(
    KITTI2015,
    find_samples=_find_odometry_samples,
    scheme="semantickitti",
    ignored_codes=semantickitti.UNLABELLED_IDS | {_OTHER_GROUND},
)
# The laser covers only 2 degrees above the horizon, so its labels leave all tall structures
# unlabelled. This variant extrapolates them, and is meant for training, never for scoring.
ODOMETRY_EXTENDED = replace(ODOMETRY, find_samples=partial(_find_odometry_samples, extend=True))
