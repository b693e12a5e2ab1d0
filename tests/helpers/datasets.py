"""Small generated data sets, written in the benchmarks' official layouts."""

from functools import cache

import numpy as np

import pc3d
from pc3d.core.classes import SEMANTIC3D, SEMANTICKITTI
from pc3d.datasets import street

# Settings under which a run takes a second or two.
TINY_OVERRIDES = [
    "architecture={widths: [16, 16], ratios: [4, 4], encoding: relative, dropout: 0.2}",
    "training.crop_points=512",
    "training.crops=2",
    "training.steps=6",
    "training.validations=2",
]


@cache
def _generate_scan(seed):
    return street.generate(seed).scan


def make_small_scan(seed):
    scan = _generate_scan(seed)
    return scan[np.random.default_rng(seed).permutation(len(scan))[:6000]]


def write_semantickitti(root, sequences=(0, 1, 8), frames=2):
    scans = [make_small_scan(frame) for frame in range(frames)]
    for sequence in sequences:
        directory = root / "sequences" / f"{sequence:02}"
        for frame, scan in enumerate(scans):
            pc3d.write(directory / "velodyne" / f"{frame:06}.bin", scan)
            if sequence < 11:
                (directory / "labels").mkdir(exist_ok=True)
                with_instances = scan.labels.astype("<u4") | (7 << 16)
                with_instances.tofile(directory / "labels" / f"{frame:06}.label")
    return root


def make_room(seed):
    """Return (300, 6) rows of x y z r g b for each S3DIS object name."""
    rng = np.random.default_rng(seed)
    boxes = {
        "floor_1": ([0, 0, 0], [5, 4, 0.01], 90),
        "ceiling_1": ([0, 0, 3], [5, 4, 3.01], 240),
        "wall_1": ([0, 0, 0], [0.01, 4, 3], 180),
        "wall_2": ([0, 4, 0], [5, 4.01, 3], 180),
        "table_1": ([2, 1, 0.75], [3.5, 2, 0.78], 40),
        "stairs_1": ([4, 0, 0], [5, 1, 1], 120),
    }
    return {
        name: np.hstack([rng.uniform(low, high, (300, 3)), grey + rng.integers(9, size=(300, 3))])
        for name, (low, high, grey) in boxes.items()
    }


def write_s3dis(root):
    for area in range(1, 7):
        directory = root / "Stanford3dDataset_v1.2_Aligned_Version" / f"Area_{area}" / "office_1"
        (directory / "Annotations").mkdir(parents=True)
        (directory.parent / ".DS_Store").write_bytes(b"\0")
        for name, rows in make_room(area).items():
            np.savetxt(directory / "Annotations" / f"{name}.txt", rows, "%.3f %.3f %.3f %d %d %d")
    return root


def write_semantic3d(root):
    scan = make_small_scan(0)
    codes_by_name = {"road": 1, "terrain": 2, "vegetation": 3, "building": 5, "fence": 6, "car": 8}
    code_table = np.array([codes_by_name.get(name, 0) for name in SEMANTICKITTI.names] + [0])
    codes = code_table[SEMANTICKITTI.from_codes(scan.labels, "semantickitti")]
    rows = np.c_[scan.xyz, scan.intensity * 4000 - 2048, SEMANTIC3D.get_colours(codes - 1)]
    label_stems = {
        "station1_xyz_intensity_rgb": "neugasse_station1_xyz_intensity_rgb",
        "sg27_station1_intensity_rgb": "sg27_station1_intensity_rgb",
        "bildstein_station3_xyz_intensity_rgb": "bildstein_station3_xyz_intensity_rgb",
        "marketplacefeldkirch_station4_intensity_rgb": None,
        "sg27_station10_intensity_rgb": None,
        "MarketplaceFeldkirch_Station4_rgb_intensity-reduced": None,
    }
    root.mkdir(exist_ok=True)
    for name, label_stem in label_stems.items():
        np.savetxt(root / f"{name}.txt", rows, "%.3f %.3f %.3f %d %d %d %d")
        if label_stem:
            np.savetxt(root / f"{label_stem}.labels", codes, "%d")
    return root


def make_custom_cloud(seed, codes=(2, 6, 64)):
    """Return a cloud of ground, a roof and a wire, in projected coordinates."""
    rng = np.random.default_rng(seed)
    boxes = [([0, 0, 0], [20, 20, 0.05]), ([4, 4, 5], [12, 12, 5.05]), ([0, 16, 9], [20, 16.1, 9.1])]
    counts = [2400, 600, 200]
    parts = [rng.uniform(*box, (count, 3)) for box, count in zip(boxes, counts, strict=True)]
    xyz = np.concatenate(parts) + np.array([600_000, 4_800_000, 100])
    return pc3d.PointCloud(xyz, labels=np.repeat(codes, counts))


def write_custom_dataset(root, files=3, codes=(2, 6, 64)):
    for seed in range(files):
        pc3d.write(root / f"tile{seed}.ply", make_custom_cloud(seed, codes))
    return root
