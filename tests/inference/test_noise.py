"""Noise is excluded from inference, and changes no other point's label."""

import laspy
import numpy as np
import pytest
import torch

import pc3d
from pc3d.core.classes import PointClass
from pc3d.core.cloud import NoiseCode
from pc3d.models import Model
from pc3d.ops import grid_subsample
from pc3d.ops.outliers import find_outliers

GROUND_IDS = (40, 44, 48, 49, 72)
UTM_OFFSET = np.array([456_000.0, 5_428_000.0, 115.0])


@pytest.fixture(scope="module")
def segmenter():
    return pc3d.Segmenter.load("lidar-street", device="cpu")


@pytest.fixture(scope="module")
def scan(scene):
    return scene.scan[::3]


@pytest.fixture(scope="module")
def reference_result(segmenter, scan):
    return segmenter(scan)


def generate_ground(rng, density=12, side_length=60, slope=0.0):
    xy = rng.uniform(0, side_length, (int(density * side_length**2), 2))
    return np.c_[xy, slope * xy[:, 0] + rng.normal(0, 0.03, len(xy))]


def displace_points(rng, xyz, point_count, min_offset, max_offset):
    displaced = rng.choice(xyz, point_count, replace=False)
    displaced[:, 2] += rng.uniform(min_offset, max_offset, point_count)
    return displaced


def classify_points(*point_sets):
    """Return the noise codes of each point set, detected in their union on 1 m voxels."""
    grid = grid_subsample(torch.from_numpy(np.vstack(point_sets)), 1.0)
    codes = find_outliers(grid.offsets, grid.counts, 1.0)[grid.cell_of_row].numpy()
    return np.split(codes, np.cumsum([len(points) for points in point_sets])[:-1])


def append_points(cloud, xyz, noise_code=NoiseCode.NONE):
    noise = np.r_[np.zeros(len(cloud)), np.full(len(xyz), noise_code)]
    intensity = np.r_[cloud.intensity, np.full(len(xyz), 0.3)]
    return pc3d.PointCloud(np.vstack([cloud.xyz, xyz]), intensity=intensity, noise=noise)


@pytest.mark.parametrize(("density", "slope"), [(2, 0), (12, 0.1), (50, 0), (12, 0.25)])
def test_low_and_high_outliers_are_detected(density, slope):
    rng = np.random.default_rng(density)
    ground = generate_ground(rng, density, slope=slope)
    low = displace_points(rng, ground, len(ground) // 1000, -30, -2)
    high = displace_points(rng, ground, len(ground) // 1000, 10, 200)
    ground_codes, low_codes, high_codes = classify_points(ground, low, high)
    assert not ground_codes.any()
    assert (low_codes == NoiseCode.LOW).all()
    assert (high_codes == NoiseCode.HIGH).all()


def test_low_outlier_layer_below_dense_ground_is_detected():
    rng = np.random.default_rng(0)
    ground = generate_ground(rng)
    ghosts = displace_points(rng, ground, len(ground) // 200, -1.7, -1.3)
    ground_codes, ghost_codes = classify_points(ground, ghosts)
    assert not ground_codes.any()
    assert np.mean(ghost_codes == NoiseCode.LOW) > 0.95


def test_sparse_ground_below_a_canopy_is_not_noise():
    rng = np.random.default_rng(0)
    canopy = generate_ground(rng, density=20)
    canopy[:, 2] = 20 + 4 * np.sin(canopy[:, 0]) * np.cos(canopy[:, 1]) + rng.random(len(canopy))
    _, ground_codes = classify_points(canopy, generate_ground(rng, density=0.1))
    assert np.mean(ground_codes > 0) < 0.02


def test_sparse_wire_is_not_noise():
    ground = generate_ground(np.random.default_rng(0))
    x = np.arange(0, 60, 2.0)
    _, wire_codes = classify_points(ground, np.c_[x, np.full_like(x, 30), 20 + (x - 30) ** 2 / 500])
    assert not wire_codes.any()


def test_sparse_far_returns_are_not_noise():
    rng = np.random.default_rng(0)
    angles, ranges = rng.uniform(0, 2 * np.pi, 100), rng.uniform(60, 300, 100)
    heights = ranges * rng.uniform(-0.03, 0.1, 100)
    far_returns = np.c_[30 + ranges * np.cos(angles), 30 + ranges * np.sin(angles), heights]
    assert not classify_points(generate_ground(rng), far_returns)[1].any()


@pytest.mark.parametrize(
    ("min_offset", "max_offset", "expected_code"), [(-30, -2, NoiseCode.LOW), (30, 100, NoiseCode.HIGH)]
)
def test_outliers_change_no_other_label(segmenter, scan, reference_result, min_offset, max_offset, expected_code):
    ground = scan.xyz[np.isin(scan.labels, GROUND_IDS)]
    outliers = displace_points(np.random.default_rng(0), ground, 40, min_offset, max_offset)
    result = segmenter(append_points(scan, outliers))
    assert np.mean(result.labels[: len(scan)] == reference_result.labels) >= 0.99
    assert (result.noise[len(scan) :] == expected_code).all()
    assert (result.labels[len(scan) :] == -1).all()
    assert (result.confidence[len(scan) :] == 0).all()
    assert result.unusable == 0


@pytest.mark.parametrize("code", [NoiseCode.WITHHELD, NoiseCode.LOW, NoiseCode.HIGH])
def test_flagged_points_change_no_other_label(segmenter, scan, reference_result, code):
    result = segmenter(append_points(scan, scan.xyz[::4] - [0, 0, 0.5], code))
    np.testing.assert_array_equal(result.labels[: len(scan)], reference_result.labels)
    assert (result.noise[len(scan) :] == code).all()


@pytest.mark.parametrize("offset", [np.zeros(3), UTM_OFFSET])
def test_zero_rows_change_no_other_label(segmenter, scan, offset):
    cloud = pc3d.PointCloud(scan.xyz + offset, intensity=scan.intensity)
    result = segmenter(append_points(cloud, np.zeros((2 * len(scan), 3))))
    np.testing.assert_array_equal(result.labels[: len(scan)], segmenter(cloud).labels)
    assert result.count_noise()[NoiseCode.ZERO_POSITION] == 2 * len(scan)


def test_real_point_at_the_origin_is_labelled(segmenter, scan):
    origin_index = np.flatnonzero(scan.labels == 40)[-1]
    assert segmenter(scan.xyz - scan.xyz[origin_index]).labels[origin_index] >= 0


def test_model_trained_on_class_7_labels_flagged_points(scan):
    model = Model.load("lidar-street")
    classes = (PointClass("pole", (0, 0, 0), {"own": (7,)}), *model.card.classes[1:])
    segmenter = pc3d.Segmenter(Model(model.card.model_copy(update={"classes": classes}), model.network))
    result = segmenter(append_points(scan, scan.xyz[-100:], NoiseCode.LOW))
    assert (result.labels[len(scan) :] >= 0).all()


def test_streamed_file_has_the_same_noise_as_the_cloud_in_memory(scan, tmp_path):
    ground = scan.xyz[np.isin(scan.labels, GROUND_IDS)]
    outliers = displace_points(np.random.default_rng(0), ground, 40, -30, -2)
    cloud = append_points(scan, np.vstack([outliers, np.zeros((50, 3)), np.full((5, 3), np.nan)]))
    pc3d.write(tmp_path / "scan.las", pc3d.PointCloud(cloud.xyz, intensity=cloud.intensity))
    segmenter = pc3d.Segmenter.load("lidar-street", "cpu", memory="60MB")
    assert segmenter.create_budget().chunk_rows < len(cloud)
    outcome = pc3d.segment_file(segmenter, tmp_path / "scan.las", tmp_path / "labelled.las")
    expected = segmenter(pc3d.read(tmp_path / "scan.las"))
    output = laspy.read(tmp_path / "labelled.las")
    np.testing.assert_array_equal(output["label"], expected.labels)
    assert outcome.noise_counts == expected.count_noise()
    assert (outcome.unusable, outcome.noise_counts[NoiseCode.ZERO_POSITION]) == (5, 50)
    assert (np.array(output.classification)[len(scan) : -5] == 7).all()


def test_real_tile_keeps_its_labels_with_low_outliers(data):
    tile = pc3d.read(data / "formats/las/test_data_77055_627760_LA93_IGN69.laz")
    segmenter = pc3d.Segmenter.load("lidar-aerial", device="cpu")
    outliers = displace_points(np.random.default_rng(0), tile.xyz[tile.labels == 2], 60, -30, -2)
    labels = segmenter(np.vstack([tile.xyz, outliers])).labels[: len(tile)]
    assert np.mean(labels == segmenter(tile.xyz).labels) >= 0.99


@pytest.mark.parametrize("is_planar", [False, True])
def test_dense_low_noise_below_shrubs_is_detected(is_planar):
    rng = np.random.default_rng(0)
    surface = generate_ground(rng, density=30)
    is_shrub = (surface[:, 0] % 12 < 6) & (surface[:, 1] % 12 < 6)
    surface[is_shrub, 2] += 2 + 2 * np.sin(2 * surface[is_shrub, 0])
    outliers = rng.choice(surface, len(surface) // (1000 if is_planar else 100), replace=False)
    outliers[:, 2] = -15 if is_planar else rng.uniform(-30, -3, len(outliers))
    assert np.mean(classify_points(surface, outliers)[1] == NoiseCode.LOW) > 0.99
