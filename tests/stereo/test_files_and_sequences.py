"""Disparity and depth files, sequences, and the commands that use them."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import pc3d
from pc3d import InputError
from pc3d.core.classes import STEREO_STREET
from pc3d.metrics.disparity import compute_sparsification_auc
from pc3d.stereo import find_pairs, lift_map, read_map, read_poses, reconstruct, write_disparity
from tests.helpers.stereo_pairs import RIG, add_box, make_shifted_pair, make_slanted_pair, make_texture

RIG_ARGUMENTS = "--focal", 400, "--baseline", 0.1, "--no-labels"


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)
    return path


@pytest.mark.parametrize(
    ("value", "invalid_value", "encoding"),
    [
        (np.int16(128), -16, "opencv"),
        (np.uint16(2048), 0, "kitti"),
        (np.float32(8), np.inf, "disparity"),
        (np.uint16(5000), 0, "depth-mm"),
        (np.float32(5), np.nan, "depth-m"),
    ],
)
def test_all_encodings_give_equal_depth(value, invalid_value, encoding):
    values = np.full((240, 320), value)
    values[:10] = invalid_value
    cloud = lift_map(values, None, RIG, encoding)
    assert len(cloud) == 230 * 320
    np.testing.assert_allclose(cloud.xyz[:, 0], 5, rtol=1e-6)


def test_missing_encoding_and_out_of_range_disparities_are_rejected(tmp_path):
    with pytest.raises(InputError, match="--encoding"):
        read_map(save_image(tmp_path / "a.png", np.full((9, 9), 2048, np.uint16)))
    with pytest.raises(InputError, match="negative"):
        lift_map(np.full((240, 320), -8.0), None, RIG, "disparity")
    with pytest.raises(InputError, match="0 to 256"):
        write_disparity(tmp_path / "b.png", np.full((9, 9), 300))


@given(arrays("f4", (3, 5), elements=st.just(np.nan) | st.floats(1, 255, width=32)))
def test_disparities_round_trip(tmp_path_factory, values):
    for name, encoding in (("a.pfm", None), ("a.npy", "disparity"), ("a.png", "kitti")):
        write_disparity(path := tmp_path_factory.getbasetemp() / name, values)
        np.testing.assert_allclose(read_map(path, encoding), values, atol=1 / 256)


def test_stereo_command_reports_dropped_pixels_and_saves_disparity(command, tmp_path):
    side_by_side = save_image(tmp_path / "both.png", np.hstack(add_box(*make_shifted_pair())).astype(np.uint16) * 16)
    mask = save_image(tmp_path / "mask.png", np.pad(np.ones((230, 320), np.uint8), [(10, 0), (0, 0)]))
    output_paths = {name: tmp_path / name for name in ("a.laz", "a.pfm", "a.png", "b.ply")}
    extra_arguments = "--disparity", output_paths["a.pfm"], "--preview", output_paths["a.png"], "--mask", mask
    result = command("stereo", side_by_side, *RIG_ARGUMENTS, "-o", output_paths["a.laz"], *extra_arguments)
    assert "baseline 0.1 m" in result.out
    assert "3,200 masked" in result.out
    assert " occluded" in result.out
    cloud = pc3d.read(output_paths["a.laz"])
    assert np.median(cloud.xyz[:, 0]) == pytest.approx(5, abs=0.02)
    near_mask = cloud.xyz[:, 0] < 3
    assert 0 < 4 * np.median(cloud.depth_error[near_mask]) < np.median(cloud.depth_error[~near_mask]) < 0.5
    assert cv2.imread(str(output_paths["a.png"])).shape == (240, 320, 3)
    assert command("lift", output_paths["a.pfm"], *RIG_ARGUMENTS, "-o", output_paths["b.ply"]).status == 0
    assert np.median(pc3d.read(output_paths["b.ply"]).xyz[:, 0]) == pytest.approx(5, abs=0.02)
    rejected_result = command(
        "stereo", side_by_side, *RIG_ARGUMENTS, "-o", output_paths["b.ply"], "--preview", side_by_side
    )
    assert "never overwritten" in rejected_result.errors[0]


def test_lift_command_writes_label_image(command, scene, tmp_path):
    image = save_image(tmp_path / "left.png", scene.left[..., ::-1])
    np.save(tmp_path / "d.npy", scene.disparity)
    rig = [f"--{name}={getattr(scene.rig, name)}" for name in ("focal", "baseline", "cx", "cy")]
    extra_arguments = "--encoding=disparity", "--image", image, "--label-image", tmp_path / "labels.png"
    assert command("lift", tmp_path / "d.npy", *rig, *extra_arguments, "-o", tmp_path / "a.ply").status == 0
    label_image = cv2.imread(str(tmp_path / "labels.png"))[..., ::-1]
    assert tuple(label_image[-20, 620]) == STEREO_STREET.members[0].colour


def test_explicit_or_estimated_up_aligns_ground_plane():
    # A floor 1 m below a camera that looks down by 30 degrees.
    up = np.array([-0.5, 0, 0.75**0.5])
    views = make_slanted_pair(np.float32(0.1 * (200 + up[2] * (np.arange(240) - 120))))
    for up_option in ("ground", up):
        heights = reconstruct(*views, RIG, up=up_option).xyz[:, 2]
        assert np.percentile(np.abs(heights + 1), 95) < 0.02


@pytest.fixture
def sequence(tmp_path):
    """The camera moves 0.25 m to the right each frame, along a wall at 5 m with a box at 2 m."""
    wall, box = (
        cv2.GaussianBlur(make_texture(seed, shape), (0, 0), 0.8) for seed, shape in [(0, (240, 420)), (1, (80, 80))]
    )
    for frame in range(3):
        for name, steps in (("left", 2.5 * frame), ("right", 2.5 * frame + 1)):
            view = wall[:, int(8 * steps) :][:, :320].copy()
            view[80:160, int(200 - 20 * steps) :][:, :80] = box
            save_image(tmp_path / name / f"{frame:06}.png", view)
    lines = (f"1 0 0 {0.25 * frame} 0 1 0 0 0 0 1 0\n" for frame in range(3))
    (tmp_path / "poses.txt").write_text("".join(lines))
    return tmp_path


@pytest.mark.parametrize("has_poses", [True, False])
def test_sequence_is_fused_with_poses_or_odometry(command, sequence, has_poses):
    poses = ("--poses", sequence / "poses.txt") * has_poses
    directories = sequence / "left", sequence / "right"
    assert command("stereo", *directories, *RIG_ARGUMENTS, *poses, "-o", sequence / "a.ply").status == 0
    x, y, _ = pc3d.read(sequence / "a.ply").xyz.T
    assert np.percentile(y[x < 3], [1, 99]) == pytest.approx([-0.6, -0.2], abs=0.03)


def test_sequence_continues_after_invalid_pair(command, sequence):
    (sequence / "right/000001.png").write_text("no image")
    result = command("stereo", sequence / "left", sequence / "right", *RIG_ARGUMENTS, "-o", sequence / "out")
    assert (result.status, len(result.errors)) == (1, 1)
    names = sorted(path.stem for path in (sequence / "out").iterdir())
    assert names == [".pc3d-manifest", "000000", "000002"]
    (sequence / "right/000001.png").unlink()
    with pytest.raises(InputError, match=r"000001\.png: the other camera has no image"):
        find_pairs(sequence / "left", sequence / "right")


def test_fusion_weights_votes_by_inverse_depth_error():
    classes, stereo_map = STEREO_STREET, pc3d.StereoMap(0.5, STEREO_STREET)
    for label, error in ((1, 2.0), (2, 0.01), (1, 2.0)):
        cloud = lift_map(np.full((240, 320), 8.0), None, RIG, "disparity")
        cloud.depth_error[:] = error
        predictions = np.full(len(cloud), label), np.ones(len(cloud))
        stereo_map.add(cloud, pc3d.Segmentation(*predictions, classes), np.eye(4))
    assert set(stereo_map.finish()[1].labels) == {2}


@pytest.mark.parametrize("noise_confidence", [0, 1])
def test_fusion_ignores_votes_of_noise_points(noise_confidence):
    stereo_map = pc3d.StereoMap(0.5, STEREO_STREET)
    cloud = lift_map(np.full((240, 320), 8.0), None, RIG, "disparity")
    for labels in (np.where(cloud.xyz[:, 1] > 0, 2, -1), np.full(len(cloud), -1)):
        confidence = np.where(labels < 0, noise_confidence, 0.75)
        stereo_map.add(cloud, pc3d.Segmentation(labels, confidence, STEREO_STREET), np.eye(4))
    map_cloud, result = stereo_map.finish()
    y = map_cloud.xyz[:, 1]
    assert set(result.labels[y > 0.5]) == {2}
    assert set(result.labels[y < -0.5]) == {-1}
    np.testing.assert_allclose(result.confidence, np.where(result.labels < 0, 0, 0.75), rtol=1e-6)


def test_tum_poses_are_selected_by_timestamp(tmp_path):
    text = "# time x y z qx qy qz qw\n1.0 9 9 9 0 0 0 1\n1.1 1 2 3 0 0 1 0\n1.2 4 5 6 0 0 0 1\n"
    (tmp_path / "poses.txt").write_text(text)
    frames = [tmp_path / "1101000000.png", tmp_path / "1199000000.png"]
    world_points = read_poses(tmp_path / "poses.txt", frames, RIG) @ [2, 1, 0, 1]
    np.testing.assert_allclose(world_points[:, :3], [[2, 2, 5], [3, 5, 8]], atol=1e-9)


def test_frame_numbers_are_not_interpreted_as_timestamps(tmp_path):
    lines = (f"{line / 10} {line} 0 0 0 0 0 1\n" for line in range(40))
    (tmp_path / "poses.txt").write_text("".join(lines))
    frames = [tmp_path / "000000.png", tmp_path / "000002.png"]
    assert read_poses(tmp_path / "poses.txt", frames, RIG)[:, 0, 3].tolist() == [0, 2]


@pytest.mark.parametrize("names", [("imageL0", "imageR0"), ("bright_l", "bright_r"), ("Left1", "Right1")])
def test_find_pairs_matches_side_markers(tmp_path, names):
    paths = tuple(save_image(tmp_path / f"{name}.png", make_texture()) for name in names)
    assert find_pairs(tmp_path) == [paths]


def test_sparsification_auc_matches_analytic_values():
    wrong = np.arange(1000) < 200
    assert compute_sparsification_auc(np.ones(1000), wrong) == pytest.approx((0.19, 0.2 + 0.8 * np.log(0.8)))
    area, optimum = compute_sparsification_auc(np.arange(1000.0), wrong)
    assert area == pytest.approx(optimum, abs=1e-3)


def test_kitti_predictions_are_scored_by_region(command, tmp_path):
    ground_truth, estimate = np.full((10, 20), 100.0), np.full((10, 20), 104.0)  # 4 px is under 5%
    estimate[:, :2], estimate[:, 10] = 110, np.nan
    for directory in ("image_2", "image_3", "obj_map"):
        save_image(tmp_path / "training" / directory / "000007_10.png", np.uint8(estimate > 105))
    write_disparity(tmp_path / "training/disp_occ_0/000007_10.png", ground_truth)
    ground_truth[:, 0] = np.nan
    write_disparity(tmp_path / "training/disp_noc_0/000007_10.png", ground_truth)
    arguments = "evaluate", "kitti2015", "--data", tmp_path, "--predictions", tmp_path / "out"
    assert "000007_10.png, .pfm or .npy is missing" in command(*arguments).errors[0]
    write_disparity(tmp_path / "out/disp_0/000007_10.png", estimate)
    report = json.loads(command(*arguments, "--json").out)
    d1 = {name: region["d1"] for name, region in report["regions"].items()}
    assert (report["d1"], d1["all"], d1["all foreground"], d1["all background"]) == (1 / 19, 0.1, 1, 0)
    assert (report["bad"]["3"], report["density"]) == (1, 18 / 19)
    assert report["regions"]["all"]["epe"] == pytest.approx(4.6)


def test_eth3d_layout_is_evaluated(command, tmp_path):
    for index, view in enumerate(make_shifted_pair(3)):
        save_image(tmp_path / f"two_view_training/forest_1s/im{index}.png", view)
    ground_truth_directory = tmp_path / "two_view_training_gt/forest_1s"
    write_disparity(ground_truth_directory / "disp0GT.pfm", np.full((240, 320), 3.0))
    save_image(ground_truth_directory / "mask0nocc.png", np.uint8(np.where(np.indices((240, 320))[1] < 3, 128, 255)))
    report = json.loads(command("evaluate", "eth3d", "--data", tmp_path, "--json").out)
    assert (report["pixels"], report["bad"]["1"], report["auc"]) == (240 * 317, 0, 0)


@pytest.mark.parametrize(("name", "limit"), [("kitti2012", 0.05), ("middlebury", 0.15), ("sceneflow", 0.35)])
def test_sgm_error_on_real_benchmarks_is_below_limit(data, name, limit):
    report = pc3d.evaluation.evaluate_stereo(name, data)
    assert 0 < report.d1 < limit
    assert report.optimal_auc < report.auc < 0.5 * report.bad["1"]
