"""Calibration files and the geometry of a rig."""

import numpy as np
import pytest

from pc3d import InputError
from pc3d.stereo import Rig
from tests.helpers.calibration_files import CAMERAS, KITTI_RAW_CALIBRATION, KITTI_VELODYNE_CALIBRATION

EXPECTED_RIG = Rig(focal=700, cx=600, cy=180, baseline=0.5)


@pytest.fixture
def rig_loader(tmp_path):
    def load_rig(*texts, **options):
        paths = [tmp_path / f"calib{index}.txt" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Rig.load(*paths, **options)

    return load_rig


@pytest.mark.parametrize(
    "text",
    [
        CAMERAS,
        "\ufeff" + CAMERAS.replace("\n", "\r\n"),
        "My camera\n\n" + CAMERAS.lower().replace("\n", "  # a note\n\n"),
        CAMERAS.replace(" ", "\t"),
        CAMERAS.replace(" ", ", "),
        CAMERAS.replace(":", ""),
    ],
)
def test_kitti_syntax_variants_load_equal_rigs(rig_loader, text):
    assert rig_loader(text) == EXPECTED_RIG


def test_grey_pair_is_selected_by_option_or_as_fallback(rig_loader):
    assert rig_loader(CAMERAS, cameras="grey").baseline == 0.6
    assert rig_loader(CAMERAS[: CAMERAS.index("P2")]).baseline == 0.6
    with pytest.raises(InputError, match="colour, grey"):
        rig_loader(CAMERAS, cameras="thermal")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (b"\x89PNG\r\n", "not UTF-8 text"),
        ("unrelated text", "no camera matrix"),
        (KITTI_VELODYNE_CALIBRATION, "no camera matrix"),
        (CAMERAS[: CAMERAS.index("P3")], "P3 .* is missing"),
        (CAMERAS[:-9], "P3 is not 12"),
        (CAMERAS.replace("-308", "nan"), "P3 is not 12 finite"),
        (CAMERAS.replace("-308", "-308,5"), "decimal points"),
        (CAMERAS + CAMERAS.replace("-308", "-300"), "twice"),
        (CAMERAS.replace("-308", "42"), "baseline is zero"),
        (CAMERAS.replace("-308", "308"), "reversed"),
        (CAMERAS.replace("-308", "-308000"), "metres"),
        (CAMERAS.replace("700", "0"), "not a rectified camera"),
        (CAMERAS.replace("-308 0 700 180", "-308 0 700 190"), "rectified pair"),
    ],
)
def test_invalid_file_error_names_path_and_cause(rig_loader, text, cause):
    with pytest.raises(InputError, match=f"calib0.txt: .*{cause}"):
        rig_loader(text)


def test_duplicate_or_unrelated_second_file_is_rejected(rig_loader):
    with pytest.raises(InputError, match="both describe the cameras"):
        rig_loader(CAMERAS, KITTI_RAW_CALIBRATION)
    with pytest.raises(InputError, match=r"calib1\.txt"):
        rig_loader(CAMERAS, "unrelated text")


def test_velodyne_pose_is_equal_in_all_layouts(rig_loader):
    rotation_90_degrees = "0 -1 0 1 0 0 0 0 1\n"
    unrectified_pose = "R: 0 0 -1 0 1 0 1 0 0\nT: -0.1 0 -0.3\n"
    imu_calibration = "R: 1 0 0 0 1 0 0 0 1\nT: -0.8 0.3 -0.8\n"
    for rig in (
        rig_loader(CAMERAS + KITTI_VELODYNE_CALIBRATION),
        rig_loader(imu_calibration, unrectified_pose, f"{KITTI_RAW_CALIBRATION}R_rect_00: {rotation_90_degrees}"),
        rig_loader(f"{CAMERAS}R0_rect: {rotation_90_degrees}Tr_velo_to_cam: 0 0 -1 -0.1 0 1 0 0 1 0 0 -0.3"),
    ):
        point = np.array([[10, 2, 1.0]])
        np.testing.assert_allclose(rig.from_velodyne(point), [[9.7, 1.94, 1.1]])
        np.testing.assert_allclose(rig.to_velodyne(rig.from_velodyne(point)), point)
    with pytest.raises(InputError, match="calib_velo_to_cam"):
        rig_loader(KITTI_RAW_CALIBRATION, imu_calibration).from_velodyne(point)


def test_check_size_rejects_mismatched_images(rig_loader):
    for rig in rig_loader(CAMERAS), rig_loader(KITTI_RAW_CALIBRATION):
        rig.check_size(1242, 375)
        rig.check_size(1224, 370)
        with pytest.raises(InputError, match="unrectified"):
            rig.check_size(1392, 512)
        for size in (621, 188), (2484, 750):
            with pytest.raises(InputError, match=f"these are {size[0]} x"):
                rig.check_size(*size)


def test_depth_applies_offset_and_is_nan_beyond_infinity():
    rig = Rig(focal=3997.684, cx=1176, cy=1011, baseline=0.193001, offset=131.111)
    np.testing.assert_allclose(rig.depth(np.array([100, -140])), [3.338, np.nan], atol=1e-3)
    assert np.isnan(rig.project(np.array([[-1.0, 0, 0]]))).all()


def test_unproject_gives_equal_points_for_arrays_and_tensors():
    torch = pytest.importorskip("torch")
    pixels, disparity = np.array([[600.0, 180], [530, 40], [0, 0]]), np.array([35.0, 70, -1])
    expected = [[10, 0, 0], [5, 0.5, 1], [np.nan] * 3]
    np.testing.assert_allclose(EXPECTED_RIG.unproject(pixels, disparity), expected)
    np.testing.assert_allclose(EXPECTED_RIG.unproject(torch.tensor(pixels), torch.tensor(disparity)).numpy(), expected)


def test_kitti_raw_calibration_has_expected_baseline_and_size(data):
    rig = Rig.load(data / "rigs" / "kitti_raw" / "2011_09_26" / "calib_cam_to_cam.txt")
    assert (rig.baseline, rig.size) == (pytest.approx(0.5327, abs=1e-4), (1242, 375))
