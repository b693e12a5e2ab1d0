"""Assignment of a trajectory file's poses to frames."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from pc3d import InputError
from pc3d.stereo import Rig, read_poses

RIG = Rig(focal=400, cx=160, cy=120, baseline=0.1)
EPOCH = 1_403_715_273
KITTI_LINE = "1 0 0 0 0 1 0 0 0 0 1 {}\n"


@pytest.fixture
def pose_selector(tmp_path):
    """Write TUM poses whose x is the line index, and return the x of each frame."""

    def select_poses(timestamps, names, **options):
        path = tmp_path / "poses.txt"
        path.write_text("".join(f"{time} {x} 0 0 0 0 0 1\n" for x, time in enumerate(timestamps)))
        frames = [tmp_path / "image_2" / f"{name}.png" for name in names]
        return read_poses(path, frames, RIG, **options)[:, 0, 3].round(3).tolist()

    return select_poses


@pytest.mark.parametrize(
    ("timestamps", "names", "expected"),
    [
        (range(0, 16, 2), ["000000", "000002", "000006"], [0, 1, 3]),
        (range(1, 9), ["cam0_001", "cam0_002"], [0, 1]),
        ([4, 2, 0], ["0", "2", "4"], [2, 1, 0]),
        ([0.0, 0.3, 1.1], ["0", "3", "11"], [0, 1, 2]),
        ([0.5, 0.6, 0.7], ["a", "b", "c"], [0, 1, 2]),
        ([0, 0, 0], ["0", "1", "2"], [0, 1, 2]),
        ([0.0, 0.7, 0.9, 3.0], ["0.700", "3.001"], [1, 3]),
        (EPOCH + np.arange(9) / 10, [f"{EPOCH}.2", f"{EPOCH}.405"], [2, 4]),
        (EPOCH + np.arange(9) / 10, [f"{EPOCH}200", f"{EPOCH}400"], [2, 4]),
        (EPOCH + np.arange(9) / 10, [f"{EPOCH}200000"], [2]),
        (EPOCH + np.arange(9) / 10, [f"left_{EPOCH}200000000", f"left_{EPOCH}400000000"], [2, 4]),
        (EPOCH + np.arange(9) / 10, [f"{EPOCH}_200000000", f"{EPOCH}_400000000"], [2, 4]),
        (EPOCH * 10**9 + np.arange(9) * 10**8, [f"{EPOCH}.2", f"{EPOCH}.4"], [2, 4]),
        (EPOCH * 10**9 + np.arange(9) * 10**8, [f"{EPOCH}200000000", f"{EPOCH}400000000"], [2, 4]),
        (EPOCH + np.arange(19) / 10, [f"{EPOCH}_900000", f"{EPOCH + 1}_000000"], [9, 10]),
        (EPOCH + np.arange(9) / 10, [f"{EPOCH}_200000", f"{EPOCH}_400000"], [2, 4]),
        (EPOCH + np.arange(9) / 10, [f"left-{EPOCH}-200", f"left-{EPOCH}-400"], [2, 4]),
        (EPOCH + np.arange(9) / 10, [f"000000_{EPOCH}.300000", f"000001_{EPOCH}.400000"], [3, 4]),
        (EPOCH + np.arange(9) / 10, [f"000000_{EPOCH}_300000", f"000001_{EPOCH}_400000"], [3, 4]),
        (EPOCH + np.arange(9) / 10, [f"{EPOCH}300_0", f"{EPOCH}400_1"], [3, 4]),
        (np.arange(9) / 10, ["0_0.300", "1_0.400"], [3, 4]),
        (range(9), [f"{EPOCH}_000002", f"{EPOCH}_000004"], [2, 4]),
        (EPOCH + np.arange(9), [EPOCH + 1, EPOCH + 3], [1, 3]),
        (np.arange(200) / 100, ["0.033", "0.067"], [3, 7]),
        (np.arange(9) / 10, ["0.133", "0.167"], [1.33, 1.67]),
        ([0.0, 0.1, 0.3], [f"{EPOCH}.0", f"{EPOCH}.1", f"{EPOCH}.3"], [0, 1, 2]),
        (np.arange(2000) / 10, ["10000000", "110000000"], [0, 1]),
    ],
)
def test_timestamps_select_poses(pose_selector, timestamps, names, expected):
    assert pose_selector(timestamps, names) == expected


@pytest.mark.parametrize(
    ("timestamps", "names"),
    [
        (range(0, 16, 2), ["0", "1", "2"]),
        ([0, 2, 4], ["0", "1", "2"]),
        ([0.0, 0.1, 0.5, 0.6, 1.4], ["0", "1", "2"]),
        (np.arange(500) / 200, ["0", "1", "2"]),
        ([0.0, 1.0, 2.0], ["0.0", "0.9", "2.0"]),
        ([0.0, 0.1, 0.2], ["0.1", "0.2", "0.3"]),
        ([0.0, 0.1, 0.2], ["5.0", "5.1", "5.2"]),
        ([0.1, 0.1, 0.2], ["0.1", "0.2"]),
        (EPOCH + np.arange(2, 6) / 10, [f"{index:06}_{EPOCH}.{index}00000" for index in range(4)]),
        (EPOCH + np.arange(4) / 10, [f"{EPOCH}_{index}00000" for index in range(4, 8)]),
        (EPOCH + np.arange(3) / 2, [f"{EPOCH}_0", f"{EPOCH}_500000", f"{EPOCH + 1}_0"]),
        (EPOCH + np.arange(3) / 2, [f"0_{EPOCH}", f"1_{EPOCH}", f"2_{EPOCH + 1}"]),
    ],
)
def test_frames_without_a_pose_are_refused(pose_selector, timestamps, names):
    with pytest.raises(InputError, match=r"poses\.txt: .*timestamp"):
        pose_selector(timestamps, names)


def test_times_file_maps_frame_numbers_to_timestamps(pose_selector, tmp_path):
    np.savetxt(tmp_path / "times.txt", np.arange(20) / 10)
    timestamps, names = [0.0, 0.4, 0.5, 1.2, 1.3, 1.9], ["000004", "000005"]
    assert pose_selector(timestamps, names, times=tmp_path / "times.txt") == [1, 2]
    (tmp_path / "image_2").mkdir()
    (tmp_path / "image_2/000004.png").touch()
    assert pose_selector(timestamps, names) == [1, 2]


@pytest.mark.parametrize("scalar_first", [False, True])
def test_rotations_are_converted_and_interpolated(tmp_path, scalar_first):
    axis, path = np.array([2, -1, 2]) / 3, tmp_path / "poses.csv"
    quaternions = [[*axis * np.sin(angle / 2), np.cos(angle / 2)] for angle in (2.0, 2.4)]
    header = "time,x,y,z," + ("qw,qx,qy,qz" if scalar_first else "qx,qy,qz,qw")
    rows = np.c_[[1.0, 1.2], np.zeros((2, 3)), np.roll(quaternions, scalar_first, axis=1)]
    np.savetxt(path, rows, delimiter=",", header=header, comments="")
    poses = read_poses(path, ["1.00.png", "1.05.png"], RIG) @ np.linalg.inv(RIG.cloud_to_reference_camera)
    expected = [cv2.Rodrigues(axis * angle)[0] for angle in (2.0, 2.1)]
    np.testing.assert_allclose(poses[:, :3, :3], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (KITTI_LINE.format(0) + "lost\n" + KITTI_LINE.format(2), "line 2"),
        ("nan " * 12 + "\n" + KITTI_LINE.format(1), "line 1"),
        ("-" + KITTI_LINE.format(0), "rigid"),
        ("1 0 0 0 0 1 0 0 0 0 1 0 4 5 6 1\n", "rigid"),
        ("0 1 2 3 0 0 0 0\n", "rigid"),
        ("#timestamp [ns],x,y,z,q_RS_w [],a,b,c\n1,0,0,0,1,0,0,0\n", "EuRoC"),
    ],
)
def test_invalid_pose_lines_are_rejected(tmp_path, text, cause):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_poses(tmp_path / "poses.txt", [Path("000000.png")], RIG)
