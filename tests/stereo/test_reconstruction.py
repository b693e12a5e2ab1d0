"""Matching and lifting, on pairs with known ground truth."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pc3d import InputError
from pc3d.metrics.disparity import DisparityScore
from pc3d.stereo import Match, Rig, lift, match, reconstruct
from pc3d.stereo.matching import volume_memory
from pc3d_kernels.cpu import runtime
from tests.helpers.stereo_pairs import (
    RIG,
    add_box,
    compute_inlier_fraction,
    make_shifted_pair,
    make_slanted_pair,
    make_texture,
)


@pytest.mark.parametrize(("shift", "width"), [(0, 320), (2, 320), (8, 321), (80, 320), (403, 1000)])
def test_disparity_range_is_estimated(shift, width):
    result = match(*make_shifted_pair(shift, (121, width)))
    assert result.disparity.shape == result.confidence.shape == (121, width)
    assert result.disparity.dtype == result.confidence.dtype == np.float32
    assert compute_inlier_fraction(result.disparity[:, shift + 4 :], shift) > 0.98


def test_left_border_is_matched_where_views_overlap():
    disparity = match(*make_shifted_pair(), max_disparity=128).disparity
    assert compute_inlier_fraction(disparity[:, 12:128], 8) > 0.999
    assert np.isnan(disparity[:, :6]).mean() > 0.9


def test_insufficient_max_disparity_warns():
    with pytest.warns(UserWarning, match="about 80 px"):
        match(*make_shifted_pair(80), max_disparity=64)
    assert compute_inlier_fraction(match(*make_shifted_pair(64), max_disparity=64).disparity[:, 70:], 64) > 0.98


def test_converging_cameras_have_negative_disparities():
    cloud = reconstruct(*make_shifted_pair(-4), Rig(focal=400, cx=160, cy=120, baseline=0.1, offset=12))
    assert np.median(cloud.xyz[:, 0]) == pytest.approx(5, abs=0.02)


@pytest.mark.parametrize("shift", [1, 2, 3, 5, 8, 40, 150])
def test_swapped_views_are_refused(shift):
    with pytest.raises(InputError, match="swapped"):
        reconstruct(*make_shifted_pair(-shift), RIG)


def test_subpixel_disparity_has_no_pixel_locking():
    ground_truth = np.linspace(8, 9, 240)
    row_means = np.nanmean(match(*make_slanted_pair(ground_truth)).disparity[:, 20:-20], axis=1)
    assert abs(row_means - ground_truth).max() < 0.1


def test_match_is_independent_of_thread_count(monkeypatch):
    results = []
    for threads in 1, 5:
        monkeypatch.setattr(runtime, "get_thread_count", lambda threads=threads: threads)
        results.append(match(*add_box(*make_shifted_pair())))
    np.testing.assert_array_equal(results[0].disparity, results[1].disparity)
    np.testing.assert_array_equal(results[0].confidence, results[1].confidence)


@given(st.integers(1, 24), st.integers(1, 70), st.sampled_from([None, 1, 16, 5000]))
def test_match_is_deterministic_for_any_size(height, width, max_disparity):
    left, right = make_shifted_pair(1, (height, width))
    first, second = (match(left, right, max_disparity=max_disparity) for _ in range(2))
    np.testing.assert_array_equal(first.disparity, second.disparity)
    np.testing.assert_array_equal(np.isnan(first.disparity), np.isnan(first.confidence))
    assert first.disparity.shape == (height, width)
    assert not np.any((first.confidence < 0) | (first.confidence > 1))
    rig = Rig(focal=40, cx=width / 2, cy=height / 2, baseline=0.1)
    assert (lift(first, left, rig).xyz[:, 0] > 0).all()


def test_large_pair_is_matched_in_strips_or_rejected(monkeypatch):
    pair = make_shifted_pair(8, (600, 512))
    monkeypatch.setattr(volume_memory, "MEMORY_BUDGET", 2**23)
    assert compute_inlier_fraction(match(*pair, max_disparity=100).disparity[:, 12:], 8) > 0.999
    with pytest.raises(InputError, match="too large"):
        match(*pair, max_disparity=500)


@pytest.mark.parametrize(
    "convert",
    [
        lambda grey: np.dstack([grey] * 3),
        lambda grey: np.dstack([grey] * 3 + [grey * 0]),
        lambda grey: grey[..., None],
        lambda grey: grey.astype(np.uint16) * 257,
        lambda grey: np.rint(grey * (4095 / 255)).astype(np.uint16),
        lambda grey: grey / 255,
        lambda grey: grey.astype(np.float32),
        lambda grey: grey / 127.5 - 1,
        np.asfortranarray,
    ],
)
def test_match_is_independent_of_dtype_and_layout(convert):
    pair = make_shifted_pair(shape=(40, 64))
    np.testing.assert_array_equal(match(*map(convert, pair)).disparity, match(*pair).disparity)


def test_cloud_has_metric_coordinates_and_image_colours(tmp_path):
    left, right = (np.dstack([view, view // 2, view // 4]) for view in make_shifted_pair())
    for name, image in ("left.png", left), ("right.png", right):
        cv2.imwrite(str(tmp_path / name), image[..., ::-1])
    cloud = reconstruct(tmp_path / "left.png", str(tmp_path / "right.png"), RIG)
    x, y = cloud.pixels.T
    assert len(cloud) > 0.95 * 240 * 320
    np.testing.assert_array_equal(cloud.rgb, left[y, x])
    np.testing.assert_allclose(cloud.xyz[(x == 160) & (y == 120)], [[5, 0, 0]], atol=0.03)
    np.testing.assert_allclose(cloud.xyz[(x == 80) & (y == 80)], [[5, 1, 0.5]], atol=0.03)
    np.testing.assert_allclose(RIG.project(cloud.xyz), cloud.pixels, atol=1e-6)


def test_edge_filter_removes_flying_points():
    depth = reconstruct(*add_box(*make_shifted_pair()), RIG).xyz[:, 0]
    assert np.mean((depth > 2.3) & (depth < 4.5)) < 0.001
    assert np.sum(abs(depth - 2) < 0.05) > 0.85 * 100 * 100


def test_edge_filter_keeps_slanted_floor():
    cloud = reconstruct(*make_slanted_pair(0.33 * (np.arange(240) - 120).clip(0)), RIG)
    assert np.sum(cloud.pixels[:, 1] >= 140) > 0.8 * 100 * 320
    assert np.percentile(abs(cloud.xyz[:, 2] + 0.1 / 0.33), 95) < 0.02


@pytest.mark.parametrize(("level", "noise"), [(255, 0), (200, 0), (200, 1), (128, 2), (128, 5)])
def test_textureless_sky_is_dropped(level, noise):
    left, right = make_shifted_pair()
    left[:80], right[:80] = np.random.default_rng(0).normal(level, noise, (2, 80, 320)).round()
    rows = reconstruct(left, right, RIG).pixels[:, 1]
    assert np.sum(rows < 80) == 0
    assert np.sum(rows >= 80) > 0.85 * 160 * 320


def test_dark_textureless_region_is_dropped_except_at_boundary():
    left, right = make_shifted_pair()
    left[:80], right[:80] = np.random.default_rng(0).normal(60, 2, (2, 80, 320)).round()
    assert reconstruct(left, right, RIG).pixels[:, 1].min() > 50


def test_sky_filter_removes_boundary_pixels():
    views = [np.full((240, 320, 3), (140, 190, 250), np.uint8) for _ in range(2)]
    for view, start in zip(views, (140, 130), strict=True):
        view[30:, start : start + 40] = make_texture(shape=(210, 40, 3)) // 2
    x, y = reconstruct(*views, RIG).pixels.T
    assert np.all(((x >= 140) & (x < 180) & (y >= 30)) | (y >= 120))
    assert len(x) > 0.9 * 210 * 40


def test_max_depth_error_limits_depth_range():
    disparity = np.linspace(-1, 20, 240, dtype=np.float32)[:, None].repeat(320, axis=1)
    result = Match(disparity, np.ones_like(disparity))
    depth = lift(result, make_texture(), RIG, max_depth_error=0.4).xyz[:, 0]
    assert depth.max() == pytest.approx(8, abs=0.2)
    assert depth.min() == pytest.approx(2)


def test_constant_or_unrelated_images_give_empty_cloud():
    for pair in (make_texture() * 0, make_texture() * 0), (make_texture(1), make_texture(2)):
        with pytest.warns(UserWarning, match="hardly match"):
            assert len(reconstruct(*pair, RIG)) == 0


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp", ".pgm"])
def test_truncated_image_raises_without_decoder_output(tmp_path, capfd, suffix):
    path = tmp_path / f"left{suffix}"
    path.write_bytes(cv2.imencode(suffix, make_texture())[1][:20_000].tobytes())
    with pytest.raises(InputError, match=path.name):
        match(path, make_texture())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"right": make_texture(shape=(240, 300))}, "320 x 240 but the right image is 300 x 240"),
        ({"left": np.zeros((3, 240, 320))}, "shape"),
        ({"left": np.zeros((0, 0))}, "shape"),
        ({"left": np.full((240, 320), np.nan)}, "NaN"),
        ({"left": "absent.png"}, "no such file"),
        ({"left": __file__}, "not an image"),
        ({"matcher": "magic"}, "choose from sgm"),
        ({"max_disparity": 0}, "max_disparity"),
        ({"max_disparity": float("nan")}, "max_disparity"),
        ({"rig": Rig(focal=800, cx=320, cy=240, baseline=0.1)}, "about 640 x 480"),
    ],
)
def test_invalid_input_error_names_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        reconstruct(**{"left": make_texture(), "right": make_texture(), "rig": RIG, **changes})


def test_stereo_does_not_import_torch():
    script = "import sys, pc3d.stereo, pc3d.pipeline.stereo_sequence; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_kitti_pair_has_low_d1_and_expected_road_height(data):
    directory = data / "kitti2015" / "training"
    left, right, ground_truth, classes = (
        directory / name / "000031_10.png" for name in ("image_2", "image_3", "disp_noc_0", "semantic")
    )
    ground_truth, classes = (cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in (ground_truth, classes))
    rig = Rig.load(directory / "calib_cam_to_cam" / "000031.txt")
    result = match(left, right)
    assert DisparityScore.of(result.disparity, np.where(ground_truth, ground_truth / 256, np.nan)).d1 < 0.06

    cloud = lift(result, left, rig)
    road, sky = (classes[cloud.pixels[:, 1], cloud.pixels[:, 0]] == code for code in (7, 23))
    assert len(cloud) > 0.55 * ground_truth.size
    assert sky.mean() < 0.005
    assert np.median(cloud.xyz[road, 2]) == pytest.approx(-1.65, abs=0.15)
    with pytest.raises(InputError, match="swapped"):
        reconstruct(right, left, rig)
