"""SemanticKITTI as downloaded: `sequences/NN/{velodyne,labels}`, as scans or merged into maps."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pc3d import io
from pc3d.core.classes import SEMANTICKITTI
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.datasets.base import Dataset, Sample, find_dataset_root, require_file
from pc3d.stereo.cameras.formats import kitti
from pc3d.stereo.cameras.formats.entries import TextFile
from pc3d.stereo.mapping.poses import Trajectory

SPLITS = {"train": (0, 1, 2, 3, 4, 5, 6, 7, 9, 10), "valid": (8,), "test": tuple(range(11, 22))}
UNLABELLED_IDS = frozenset({0, 1, 52, 99})
# The classes that are frequent enough to score on a small subset.
COMMON_CLASSES = ("car", "road", "sidewalk", "building", "fence", "vegetation", "trunk", "terrain", "pole")

_SPLIT_ALIASES = dict.fromkeys(("val", "validation", "8", "08"), "valid")
_SCANS_PER_MAP = 10
_REVISIT_RADIUS = 10.0  # metres


def find_sequences(directory: Path, split: str) -> list[Path]:
    """Return the sequence directories of `split` that have scans. `split` may also be a list such as "00,05"."""
    subdirectories = ("dataset", "semantickitti", "semantickitti/dataset")
    root = find_dataset_root(directory, "sequences/*/velodyne", subdirectories, "sequences/NN/velodyne")
    split = _SPLIT_ALIASES.get(split, split)
    if split not in SPLITS and not re.fullmatch(r"\d+(,\d+)*", split):
        raise InputError(f"SemanticKITTI has no split {split!r}; use train, valid, test or 00,05")
    sequence_ids = SPLITS.get(split) or map(int, split.split(","))
    expected_sequences = [root / "sequences" / f"{sequence_id:02}" for sequence_id in sequence_ids]
    sequences = [sequence for sequence in expected_sequences if list_scan_files(sequence)]
    if not sequences:
        names = ", ".join(sequence.name for sequence in expected_sequences)
        raise InputError(f"{root}: no scans in sequences {names}; unpack them or choose a split")
    return sequences


def list_scan_files(sequence: Path) -> list[Path]:
    return sorted(sequence.glob(f"velodyne/{'[0-9]' * 6}.bin"))


def find_label_file(scan_path: Path) -> Path:
    """Return the label file of `scan_path`, after checking that the file sizes give the same point count."""
    label_path = require_file(scan_path.parent.parent / "labels" / f"{scan_path.stem}.label", "the label file")
    label_count, point_count = label_path.stat().st_size // 4, scan_path.stat().st_size // 16
    if label_count != point_count:
        raise InputError(
            f"{label_path}: {label_count:,} labels for the {point_count:,} points of {scan_path}; copy both files again"
        )
    return label_path


def _read_camera_poses(sequence: Path, scan_paths: Sequence[Path]) -> np.ndarray:
    """Return the (len(scans), 4, 4) transforms from each frame's camera to the first frame's."""
    trajectory = Trajectory.from_file(sequence / "poses.txt")
    if trajectory.timestamps is not None:
        raise InputError(f"{trajectory.path}: expected 12 numbers per line; copy it again")
    return trajectory.select_by_index([int(scan_path.stem) for scan_path in scan_paths])


def _read_scanner_poses(sequence: Path, scan_paths: Sequence[Path]) -> np.ndarray:
    entries = kitti.parse_entries(TextFile.from_path(sequence / "calib.txt"))
    if (to_camera := kitti.find_velodyne_to_camera(entries)) is None:
        raise entries.make_error("it has no Tr; use the one from the SemanticKITTI download")
    return np.linalg.inv(to_camera) @ _read_camera_poses(sequence, scan_paths) @ to_camera


def _compute_sampling_weights(sequence: Path, scan_paths: Sequence[Path]) -> np.ndarray:
    """Return a weight for each scan that decreases with the number of nearby scans, which are redundant."""
    if not (sequence / "poses.txt").exists():
        return np.ones(len(scan_paths))
    positions = _read_camera_poses(sequence, scan_paths)[:, :3, 3]
    neighbour_counts = [
        np.count_nonzero(np.linalg.norm(positions - position, axis=1) < _REVISIT_RADIUS) for position in positions
    ]
    return np.array(neighbour_counts) ** -0.5


def _find_scan_samples(directory: Path, split: str) -> list[Sample]:
    samples = []
    for sequence in find_sequences(directory, split):
        scan_paths, is_labelled = list_scan_files(sequence), int(sequence.name) not in SPLITS["test"]
        weights = _compute_sampling_weights(sequence, scan_paths) if split == "train" else np.ones(len(scan_paths))
        for scan_path, weight in zip(scan_paths, weights.tolist(), strict=True):
            files = (scan_path, find_label_file(scan_path)) if is_labelled else (scan_path,)
            name = f"{sequence.name}/{scan_path.stem}"
            samples.append(Sample(name, files, partial(io.read, scan_path), is_labelled, weight))
    return samples


def _find_map_samples(directory: Path, split: str) -> list[Sample]:
    """List each group of ten consecutive frames that starts at a multiple of ten."""
    samples = []
    for sequence in find_sequences(directory, split):
        groups: dict[int, list[Path]] = {}
        for scan_path in list_scan_files(sequence):
            groups.setdefault(int(scan_path.stem) // _SCANS_PER_MAP, []).append(scan_path)
        for scan_paths in (group for group in groups.values() if len(group) == _SCANS_PER_MAP):
            pose_path = require_file(sequence / "poses.txt", "the pose file")
            files = (
                pose_path,
                require_file(sequence / "calib.txt", "the calibration"),
                *scan_paths,
                *map(find_label_file, scan_paths),
            )
            name = f"{sequence.name}/{scan_paths[0].stem}-{scan_paths[-1].stem}"
            samples.append(Sample(name, files, partial(_merge_scans, sequence, scan_paths)))
    if not samples:
        raise InputError(
            f"{directory}: split {split} has no ten consecutive scans, such as 0-9, to merge into a map; "
            "unpack more, or train with data.sources.semantickitti-maps=0"
        )
    return samples


def _merge_scans(sequence: Path, scan_paths: list[Path]) -> PointCloud:
    clouds = [io.read(scan_path) for scan_path in scan_paths]
    for cloud, pose in zip(clouds, _read_scanner_poses(sequence, scan_paths), strict=True):
        cloud.xyz = cloud.xyz @ pose[:3, :3].T + pose[:3, 3]
    return PointCloud.concatenate(clouds)


SCANS = Dataset(
    _find_scan_samples,
    "semantickitti",
    SEMANTICKITTI,
    UNLABELLED_IDS,
    absent_class_policy="zero",
    has_sensor_origin=True,
    excludes_unlabelled=True,
    resolve_split=lambda directory, split: _SPLIT_ALIASES.get(split, split),
    class_groups={"miou_9": COMMON_CLASSES},
    split_sizes={"train": 19130, "valid": 4071, "test": 20351},
)
MAPS = replace(SCANS, find_samples=_find_map_samples, has_sensor_origin=False, split_sizes={})
