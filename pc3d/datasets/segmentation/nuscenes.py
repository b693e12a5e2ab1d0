"""nuScenes-lidarseg as downloaded: `samples/LIDAR_TOP`, `lidarseg/<version>` and the tables in `<version>`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pc3d import io
from pc3d.core.classes import ClassSet, PointClass
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.core.files import check_input_file
from pc3d.datasets.base import Dataset, Sample, require_file
from pc3d.datasets.segmentation import nuscenes_index

SCHEME = "nuscenes"  # the 32 ids of the label files

_ID_COUNT = 32
_ROW_BYTES = 20  # float32 x, y, z, intensity, ring

# The classes of the lidarseg challenge, whose indices in a submission start at 1.
NUSCENES = ClassSet(
    tuple(
        PointClass(name, colour, {SCHEME: raw_ids, "asprs": (asprs,)})
        for name, colour, raw_ids, asprs in [
            ("barrier", (255, 120, 50), (9,), 1),
            ("bicycle", (100, 230, 245), (14,), 1),
            ("bus", (0, 0, 255), (16, 15), 1),
            ("car", (100, 150, 245), (17,), 1),
            ("construction_vehicle", (0, 140, 140), (18,), 1),
            ("motorcycle", (30, 60, 150), (21,), 1),
            ("pedestrian", (255, 30, 30), (2, 3, 4, 6), 1),
            ("traffic_cone", (255, 240, 150), (12,), 1),
            ("trailer", (135, 60, 0), (22,), 1),
            ("truck", (80, 30, 180), (23,), 1),
            ("driveable_surface", (255, 0, 255), (24,), 11),
            ("other_flat", (175, 0, 75), (25,), 2),
            ("sidewalk", (75, 0, 75), (26,), 2),
            ("terrain", (150, 240, 80), (27,), 2),
            ("manmade", (255, 200, 0), (28,), 6),
            ("vegetation", (0, 175, 0), (30,), 5),
        ]
    )
)
# The unions of classes that SemanticKITTI has too. nuScenes labels a rider as part of the two-wheeler.
SHARED_GROUPS = ClassSet(
    tuple(
        PointClass(name, colour, {SCHEME: raw_ids, "semantickitti": semantickitti_ids, "asprs": (asprs,)})
        for name, colour, raw_ids, semantickitti_ids, asprs in [
            ("car", (100, 150, 245), (17,), (10, 252), 1),
            ("large-vehicle", (80, 30, 180), (23, 15, 16, 18, 22), (18, 13, 16, 20, 256, 257, 258, 259), 1),
            ("two-wheeler", (100, 230, 245), (14, 21), (11, 15, 31, 32, 253, 255), 1),
            ("person", (255, 30, 30), (2, 3, 4, 6), (30, 254), 1),
            ("road", (255, 0, 255), (24,), (40, 44, 60), 11),
            ("sidewalk", (75, 0, 75), (26,), (48,), 2),
            ("terrain", (150, 240, 80), (27,), (72,), 2),
            ("man-made", (255, 200, 0), (28,), (50, 51, 80, 81), 6),
            ("vegetation", (0, 175, 0), (30,), (70, 71), 5),
        ]
    )
)


def _find_samples(directory: Path, split: str) -> list[Sample]:
    """List the scans on disk as "<split>/<scene>/<token>". The download is in parts, so others are skipped."""
    split, root = nuscenes_index.resolve_split(directory, split), nuscenes_index.find_root(directory)
    samples = []
    for frame in sorted(nuscenes_index.list_key_frames(root, split), key=lambda frame: (frame.scene, frame.scan)):
        if not (scan_path := root / frame.scan).exists():
            continue
        files = (scan_path, _check_label_file(root / frame.labels, scan_path)) if frame.labels else (scan_path,)
        name = f"{split}/{frame.scene}/{frame.token}"
        samples.append(Sample(name, files, partial(_read_scan, *files), labelled=bool(frame.labels)))
    return samples


def _check_label_file(label_path: Path, scan_path: Path) -> Path:
    label_count = require_file(label_path, "the label file").stat().st_size
    if label_count != (point_count := scan_path.stat().st_size // _ROW_BYTES):
        raise InputError(
            f"{label_path}: {label_count:,} labels for the {point_count:,} points of {scan_path}; copy both files again"
        )
    return label_path


def _read_scan(scan_path: Path, label_path: Path | None = None) -> PointCloud:
    labels = None if label_path is None else np.fromfile(check_input_file(label_path), np.uint8)
    return replace(io.read(scan_path), labels=labels, source=None)


def _list_unscored_ids(classes: ClassSet) -> frozenset[int]:
    return frozenset(range(_ID_COUNT)).difference(*(member.codes[SCHEME] for member in classes.members))


SCANS = Dataset(
    _find_samples,
    SCHEME,
    NUSCENES,
    _list_unscored_ids(NUSCENES),
    default_splits=("train", "val"),
    absent_class_policy="zero-if-predicted",
    has_sensor_origin=True,
    resolve_split=nuscenes_index.resolve_split,
    split_sizes={"train": 28130, "val": 6019, "test": 6008, "mini_train": 323, "mini_val": 81},
)
GROUPS = replace(SCANS, classes=SHARED_GROUPS, ignored_codes=_list_unscored_ids(SHARED_GROUPS))
