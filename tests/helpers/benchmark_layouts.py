"""Generated files in the official layouts of nuScenes-lidarseg, Toronto-3D and DALES."""

import json

import laspy
import numpy as np
from plyfile import PlyData, PlyElement

POINT_COUNT = 1440
TORONTO3D_ORIGIN = np.array([627_400.0, 4_842_100.0, 140.0])
DALES_ORIGIN = np.array([508_000.0, 5_440_000.0, 60.0])
DALES_TILES = {"train": ("5080_54435", "5085_54320"), "test": ("5080_54400",)}


def make_points(seed, code_count):
    """Return a 12 m square with a strip for each code."""
    xyz = np.random.default_rng(seed).uniform(0, [12, 12, 0.5], (POINT_COUNT, 3)).round(3)
    return xyz, (xyz[:, 0] * code_count / 12.001).astype(np.uint8)


def write_nuscenes(root, version, scene_numbers):
    """Write two key frames for each scene, among records of cameras and sweeps."""
    tables = {name: [] for name in ("scene", "sample", "sample_data", "lidarseg")}
    for directory in ("samples/LIDAR_TOP", f"lidarseg/{version}", version):
        (root / directory).mkdir(parents=True, exist_ok=True)
    for number in scene_numbers:
        tables["scene"].append({"token": f"scene{number}", "name": f"scene-{number:04}"})
        for frame in range(2):
            token = f"{number}x{frame}"
            tables["sample"].append({"token": f"sample{token}", "scene_token": f"scene{number}"})
            scan, labels = (
                f"samples/LIDAR_TOP/n008__LIDAR_TOP__{token}.pcd.bin",
                f"lidarseg/{version}/{token}_lidarseg.bin",
            )
            files = {"camera": "samples/CAM_FRONT/a.jpg", token: scan, "sweep": "sweeps/LIDAR_TOP/a.pcd.bin"}
            for name, file in files.items():
                record = {"token": name, "sample_token": f"sample{token}", "is_key_frame": name != "sweep"}
                tables["sample_data"].append(record | {"filename": file})
            xyz, codes = make_points(number + frame, 32)
            rows = np.column_stack([xyz + np.array([2, 2, -1.8]), 5 * codes, np.arange(POINT_COUNT) % 32])
            rows.astype("<f4").tofile(root / scan)
            if version != "v1.0-test":
                codes.tofile(root / labels)
                tables["lidarseg"].append({"token": token, "sample_data_token": token, "filename": labels})
    for name, records in tables.items():
        (root / version / f"{name}.json").write_text(json.dumps(records, indent=0))
    return root


def _build_element(name, **columns):
    return PlyElement.describe(np.rec.fromarrays(list(columns.values()), names=list(columns)), name)


def write_toronto3d(root):
    (root / "Toronto_3D").mkdir(parents=True)
    for number in range(1, 5):
        xyz, codes = make_points(number, 9)
        axes = dict(zip("xyz", (xyz + TORONTO3D_ORIGIN).T, strict=True))
        scalars = {"Intensity": 10 * codes, "GPSTime": 0 * codes, "ScanAngleRank": 0 * codes, "Label": codes}
        scalars = {f"scalar_{name}": values.astype(np.float32) for name, values in scalars.items()}
        element = _build_element("vertex", **axes, red=20 * codes, green=codes, blue=codes, **scalars)
        PlyData([element]).write(root / f"Toronto_3D/L00{number}.ply")
    return root


def write_dales(root, release="dales_las"):
    for split, tiles in DALES_TILES.items():
        (directory := root / release / split).mkdir(parents=True)
        for tile in tiles:
            xyz, codes = make_points(int(tile[-5:]), 9)
            axes, labels = dict(zip("xyz", xyz.T.astype(np.float32), strict=True)), codes.astype(np.int32)
            if release == "dales_las":
                las = laspy.create(point_format=1, file_version="1.2")
                las.header.offsets, las.header.scales = DALES_ORIGIN, [0.001] * 3
                las.x, las.y, las.z = (xyz + DALES_ORIGIN).T
                las.classification, las.return_number, las.number_of_returns = codes, 1 + 0 * codes, 1 + (codes == 2)
                las.write(directory / f"{tile}.las")
            elif release == "dales_ply":
                element = _build_element("vertex", **axes, reflectance=0 * axes["x"], **{"class": labels})
                PlyData([element]).write(directory / f"{tile}.ply")
            elif release == "DALESObjects":
                element = _build_element(
                    "testing", **axes, intensity=5000 * labels, sem_class=labels, ins_class=-labels
                )
                PlyData([element]).write(directory / f"{tile}_new.ply")
            else:
                np.savetxt(directory / f"{tile}.txt", xyz + DALES_ORIGIN, "%.3f")
                np.savetxt(directory / f"{tile}.labels", codes, "%d")
    return root
