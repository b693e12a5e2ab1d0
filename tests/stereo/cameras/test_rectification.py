"""Rectification of raw images, calibration files of other tools, and chessboard calibration."""

from functools import cache

import cv2
import numpy as np
import pytest
import yaml

import pc3d
from pc3d import InputError
from pc3d.stereo import Rig, calibrate, find_pairs, reconstruct, rectify
from pc3d.stereo.cameras.alignment import Correspondences
from pc3d.stereo.io.images import StereoPair, to_grey
from tests.helpers.calibration_files import (
    CAMERA_MATRIX,
    DISTORTION_COEFFICIENTS,
    ROTATION_VECTOR,
    TRANSLATION,
    write_kalibr,
    write_ros,
)
from tests.helpers.stereo_pairs import RIG, make_shifted_pair, make_texture


@cache
def compute_rays(model):
    """Return the (240 * 320, 3) viewing ray of each raw pixel."""
    grid = np.float64(np.indices((240, 320))[::-1].reshape(2, -1).T[:, None])
    undistort = cv2.fisheye.undistortPoints if model == "equidistant" else cv2.undistortPoints
    return np.c_[undistort(grid, CAMERA_MATRIX, np.array(DISTORTION_COEFFICIENTS[model]))[:, 0], np.ones(len(grid))]


def render_raw_views(image, pose, model, width_metres):
    """Render both raw views of a planar `image` at a 3 x 4 `pose` in the left camera's frame."""
    right_pose = cv2.Rodrigues(ROTATION_VECTOR)[0] @ pose + np.c_[np.zeros((3, 3)), TRANSLATION]
    views = []
    for camera_pose in (pose, right_pose):
        texels = compute_rays(model) @ np.linalg.inv(camera_pose[:, [0, 1, 3]]).T
        texels = texels[:, :2] / texels[:, 2:] * image.shape[1] / width_metres
        texels = np.float32(texels + np.array(image.shape[::-1]) / 2).reshape(240, 320, 2)
        views.append(cv2.remap(image, texels, None, cv2.INTER_LINEAR, borderValue=255))
    return views


def render_wall(model="radtan"):
    """Render both raw views of a textured plane at 2 m."""
    image = cv2.normalize(cv2.GaussianBlur(make_texture(3, (500, 500)), (0, 0), 1), None, 0, 230, 32)
    return render_raw_views(image, np.c_[np.eye(3), [0, 0, 2]], model, 2.6)


def compute_plane_distance(cloud):
    """Return the distance to the fitted plane, which does not depend on the rectifying rotation."""
    return 1 / np.linalg.norm(np.linalg.lstsq(cloud.xyz, np.ones(len(cloud)))[0])


@pytest.mark.parametrize("model", DISTORTION_COEFFICIENTS)
def test_raw_images_are_rectified_once(tmp_path, model):
    rig, raw = Rig.load(write_kalibr(tmp_path / "chain.yaml", model)), render_wall(model)
    cloud = reconstruct(*raw, rig)
    assert len(cloud) > 0.7 * 320 * 240
    assert compute_plane_distance(cloud) == pytest.approx(2, abs=0.03)
    with pytest.warns(UserWarning, match="does not say how images were rectified"):
        assert compute_plane_distance(reconstruct(*rectify(*raw, rig), rig)) == pytest.approx(2, abs=0.03)
    with pytest.raises(InputError, match="swapped"):
        reconstruct(*raw[::-1], rig)


def test_rectification_padding_is_dropped(tmp_path):
    left, right = write_ros(tmp_path)
    for path in (left, right):
        values = yaml.safe_load(path.read_text())
        values["projection_matrix"]["data"][6] = 150.0  # the top 30 rows lie outside the raw image
        path.write_text(yaml.safe_dump(values))
    cloud = reconstruct(*make_shifted_pair(), Rig.load(left, right), rectified=False)
    assert cloud.pixels[:, 1].min() >= 30
    assert cloud.dropped["padding"] >= 30 * 320


def test_vertical_offset_is_reported_and_corrected():
    left, right = (cv2.GaussianBlur(view, (0, 0), 1) for view in make_shifted_pair())
    with pytest.warns(UserWarning, match=r"vertical offset of about (2\.9|3\.[01]) px"):
        cloud = reconstruct(left, np.roll(right, 3, axis=0), RIG)
    assert np.median(cloud.xyz[:, 0]) == pytest.approx(5, abs=0.05)


def test_ros_baseline_must_be_positive_in_any_file_order(tmp_path):
    for files in (write_ros(tmp_path), write_ros(tmp_path)[::-1]):
        assert Rig.load(*files).baseline == pytest.approx(0.1)
    with pytest.raises(InputError, match=r"yaml.*baseline is zero"):
        Rig.load(*write_ros(tmp_path, 0))
    with pytest.raises(InputError, match=r"yaml.*reversed"):
        Rig.load(*write_ros(tmp_path, 40))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "fov"}, "unknown lens model 'fov'"),
        ({"camera_model": "omni"}, "omni"),
        ({"intrinsics": None}, "cam1 intrinsics is missing"),
        ({"intrinsics": [400, 400]}, "not 4 finite numbers"),
        ({"T_cn_cnm1": np.eye(4).tolist()}, "baseline is zero"),
    ],
)
def test_invalid_kalibr_error_names_path_and_cause(tmp_path, changes, cause):
    with pytest.raises(InputError, match=f"chain.yaml.*{cause}"):
        Rig.load(write_kalibr(tmp_path / "chain.yaml", **changes))


def test_mismatched_resolution_requires_resized_rig():
    large_rig = Rig(focal=800, cx=320, cy=240, baseline=0.1, size=(640, 480))
    with pytest.raises(InputError, match="640 x 480"):
        reconstruct(*make_shifted_pair(), large_rig)
    with pytest.raises(InputError, match="cannot be scaled"):
        large_rig.resized(320, 200)
    assert large_rig.resized(320, 240).depth(8) == pytest.approx(5)
    assert large_rig.cropped(100, 50, 320, 240).project(np.array([[1.0, 0, 0]])).tolist() == [[220, 190]]


def test_rig_without_size_rejects_resized_images():
    rig = Rig(focal=800, cx=330, cy=235, baseline=0.1)
    assert rig.select_mode(640, 480) is rig
    for size in ((512, 384), (720, 540)):
        with pytest.raises(InputError, match="state its size"):
            rig.select_mode(*size)


def test_inapplicable_option_is_rejected(tmp_path):
    with pytest.raises(InputError, match="units does not apply"):
        Rig.load(*write_ros(tmp_path), units="mm")


def test_swapped_pair_with_disparity_offset_is_rejected(data):
    for scene in data.glob("middlebury/MiddEval3/trainingQ/*"):
        with pytest.raises(InputError, match="swapped"):
            reconstruct(scene / "im1.png", scene / "im0.png", Rig.load(scene / "calib.txt"))


@pytest.mark.parametrize(("gain", "black"), [(4, 0), (2, 29_500)])
def test_uint16_conversion_preserves_contrast(gain, black):
    views = [gain * view.astype(np.uint16) + black for view in make_shifted_pair()]
    views[0][0, 0] = 65535
    assert StereoPair.from_images(*views).left.std() > 70


def test_middlebury_applies_millimetre_baseline_and_doffs(tmp_path):
    (tmp_path / "calib.txt").write_text(
        "cam0=[3997.684 0 1176.728; 0 3997.684 1011.728; 0 0 1]\ndoffs=131.111\n"
        "cam1=[3997.684 0 1307.839; 0 3997.684 1011.728; 0 0 1]\nbaseline=193.001\n"
    )
    assert Rig.load(tmp_path / "calib.txt").depth(100) == pytest.approx(3.338, abs=1e-3)


@pytest.mark.parametrize("name", ["a.yml", "a.xml"])
def test_opencv_baseline_unit_is_inferred_or_required(tmp_path, name):
    def load_baseline(baseline, **options):
        storage = cv2.FileStorage(str(tmp_path / name), cv2.FILE_STORAGE_WRITE)
        values = {"M1": CAMERA_MATRIX, "M2": CAMERA_MATRIX, "D1": np.zeros(5), "D2": np.zeros(5), "R": np.eye(3)}
        for key, value in (values | {"T": np.array([-baseline, 0.0, 0])}).items():
            storage.write(key, value)
        storage.release()
        return Rig.load(tmp_path / name, **options).baseline

    assert load_baseline(0.1) == load_baseline(10, units="cm") == pytest.approx(0.1)
    with pytest.warns(UserWarning, match="millimetres"):
        assert load_baseline(100) == pytest.approx(0.1)
    with pytest.raises(InputError, match="--calib-units"):
        load_baseline(3.3)


@pytest.mark.parametrize("model", DISTORTION_COEFFICIENTS)
def test_calibrate_recovers_synthetic_cameras(tmp_path, model):
    squares = np.pad(np.indices((6, 8)).sum(axis=0) % 2 * 255, 1, constant_values=255)
    board = cv2.GaussianBlur(np.uint8(np.kron(squares, np.ones((40, 40)))), (0, 0), 1.5)
    rng, pairs = np.random.default_rng(0), []
    for _ in range(12):
        position = rng.uniform([-0.02, -0.08, 0.85], [0.12, 0.08, 1])
        pose = np.c_[cv2.Rodrigues(rng.uniform(-0.45, 0.45, 3))[0], position]
        pairs.append(render_raw_views(board, pose, model, 0.5))
    calibration = calibrate([*pairs, make_shifted_pair()], 0.05, fisheye=model == "equidistant")
    assert (calibration.board, calibration.error < 0.2, "pair 12" in calibration.rejected_pairs) == ((7, 5), True, True)
    calibration.save(tmp_path / "rig.yml")
    cloud = reconstruct(*render_wall(model), Rig.load(tmp_path / "rig.yml"))
    assert compute_plane_distance(cloud) == pytest.approx(2, abs=0.06)


@pytest.mark.parametrize(
    ("images", "files"),
    [
        ("ros_calibrationdata/*.png", "ros_calibrationdata/*.yaml"),
        ("euroc/mav0/*/data/*.png", "euroc/mav0/*/*.yaml"),
        ("euroc/mav0/*/data/*.png", "kalibr/*.yaml"),
    ],
)
def test_real_rigs_rectify_and_reconstruct_expected_depth(data, images, files):
    pair, rig = sorted(data.glob(f"rigs/{images}")), Rig.load(*sorted(data.glob(f"rigs/{files}")))
    assert Correspondences.from_features(*map(to_grey, rectify(*pair, rig))).row_error < 0.7
    assert np.median(reconstruct(*pair, rig).xyz[:, 0]) == pytest.approx(2.2, abs=0.15)


def compute_board_row_error(views):
    left, right = (cv2.findChessboardCorners(corners, (9, 6))[1].reshape(-1, 2) for corners in views)
    return min(np.median(abs(left - corners)[:, 1]) for corners in (right, right[::-1]))


def test_real_swapped_calibration_warns_and_rectifies(data):
    directory = data / "rigs/opencv_yml_user"
    with pytest.warns(UserWarning) as caught_warnings:
        rig = Rig.load(*directory.glob("*.yml"))
    assert any("swapped" in str(warning.message) for warning in caught_warnings)
    assert compute_board_row_error(rectify(directory / "left01.jpg", directory / "right01.jpg", rig)) < 0.7


def test_calibrate_command_fits_opencv_samples(command, data, tmp_path):
    directory = data / "rigs/opencv_samples"
    result = command("calibrate", directory, "--square", 0.025, "-o", tmp_path / "rig.yml")
    assert float(result.out.split("within ")[1].split()[0]) <= 0.25
    assert int(result.out.split(": ")[1].split()[0]) >= 11
    assert compute_board_row_error(rectify(*find_pairs(directory)[0], Rig.load(tmp_path / "rig.yml"))) < 0.7


def test_real_zed_and_kitti_files_have_expected_baselines(data):
    zed = Rig.load(data / "rigs/zed/SN1267.conf")
    assert zed.select_mode(672, 376).focal == pytest.approx(zed.select_mode(1280, 720).focal / 2, 0.1)
    assert zed.baseline == pytest.approx(0.12)
    assert Rig.load(*data.glob("rigs/zed/*.yaml")).baseline == pytest.approx(359.467 / 696.389)
    for path in data.glob("rigs/kitti_raw/*/*.txt"):
        assert pc3d.stereo.Rig.load(path).baseline == pytest.approx(0.535, abs=0.006)
