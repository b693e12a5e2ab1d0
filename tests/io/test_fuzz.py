"""Corrupted copies of valid files are read or raise InputError. PC3D_FUZZ sets the number of copies."""

import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pc3d
from pc3d.stereo import Rig, read_map, read_poses, write_disparity
from pc3d.stereo.cameras.formats import opencv
from pc3d.training import Recipe
from tests.helpers.calibration_files import (
    CAMERA_MATRIX,
    KITTI_RAW_CALIBRATION,
    KITTI_VELODYNE_CALIBRATION,
    write_kalibr,
    write_ros,
)
from tests.helpers.clouds import make_cloud, make_result
from tests.helpers.fuzzing import FUZZ_ROUNDS, generate_corrupted_copies
from tests.helpers.stereo_pairs import RIG

CLOUD_NAMES = ["a.ply", "a.pcd", "a.csv", "a.pts", "a.npy", "a.las"]
TEXT_CONTENTS = {
    "kitti.txt": KITTI_RAW_CALIBRATION + KITTI_VELODYNE_CALIBRATION,
    "middlebury.txt": "cam0=[9 0 4; 0 9 3; 0 0 1]\ncam1=[9 0 5; 0 9 3; 0 0 1]\ndoffs=1\n"
    "baseline=80\nwidth=8\nheight=6\n",
    "zed.conf": "".join(
        f"[{side}_CAM_VGA]\nfx=350\nfy=350\ncx=336\ncy=188\nk1=-0.1\nk2=0.02\n" for side in ("LEFT", "RIGHT")
    )
    + "[STEREO]\nBaseline=120\nRX_VGA=0\nCV_VGA=0.01\nRZ_VGA=0\n",
    "poses.txt": "0.1 1 2 3 0 0 0 1\n0.2 2 2 3 0 0 0 1\n",
}


def write_valid_file(path):
    """Write a valid file at `path`, and return the function that reads it."""
    if path.name in CLOUD_NAMES:
        pc3d.write(path, cloud := make_cloud()[:12], make_result(cloud))
        return pc3d.view.Display.read
    if path.suffix == ".pfm":
        write_disparity(path, np.ones((3, 4)))
        return read_map
    if path.name == "recipe.yaml":
        path.write_text(Recipe.load("psmnet:kitti2015").to_yaml())
        return Recipe.load
    if path.name == "left.yaml":
        return partial(Rig.load, write_ros(path.parent)[1])
    if path.name == "opencv.yml":
        intrinsics = {"M1": CAMERA_MATRIX, "M2": CAMERA_MATRIX, "D1": np.zeros(5), "D2": np.zeros(5)}
        opencv.write_calibration(
            path, intrinsics | {"R": np.eye(3), "T": np.array([-0.1, 0, 0]), "width": 320, "height": 240}
        )
    elif path.name in TEXT_CONTENTS:
        path.write_text(TEXT_CONTENTS[path.name])
    else:
        write_kalibr(path)
    frames = [Path("0.1.png"), Path("0.2.png")]
    return (lambda path: read_poses(path, frames, RIG)) if path.stem == "poses" else Rig.load


@pytest.mark.parametrize(
    "name", [*CLOUD_NAMES, *TEXT_CONTENTS, "a.pfm", "recipe.yaml", "left.yaml", "opencv.yml", "kalibr.yaml"]
)
def test_corrupt_file_is_read_or_raises_input_error(tmp_path, name):
    read_file, path = write_valid_file(tmp_path / name), tmp_path / name
    read_file(path)
    content = path.read_bytes()
    for seed in range(FUZZ_ROUNDS):
        path.write_bytes(generate_corrupted_copies(content, np.random.default_rng(seed)))
        with warnings.catch_warnings(action="ignore"), suppress(pc3d.InputError):
            read_file(path)
