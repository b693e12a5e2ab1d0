import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pc3d import InputError, ops
from pc3d.core.classes import SEMANTICKITTI
from pc3d.datasets.street import camera, generate
from pc3d.datasets.street.ground import Ground
from pc3d.datasets.street.materials import METAL
from pc3d.datasets.street.ray_casting import cast_rays
from pc3d.datasets.street.shapes import WORLD, Rays

SIZE = (414, 125)
ROAD = 40


@pytest.fixture(scope="module", params=[0, 1, 2])
def scene(request):
    return generate(request.param, SIZE)


def test_scene_is_deterministic_for_seed():
    scene, same_scene, other_scene = generate(5, (96, 32)), generate(5, (96, 32)), generate(6, (96, 32))
    assert not np.array_equal(scene.left, other_scene.left)
    # The scenes evaluate their lazy images and scans in opposite order.
    assert np.array_equal(same_scene.scan.xyz, scene.scan.xyz)
    assert np.array_equal(same_scene.right, scene.right)


def test_invalid_seed_and_size_are_rejected():
    with pytest.raises(InputError, match="seed"):
        generate(-1)
    with pytest.raises(InputError, match="size"):
        generate(0, (100, 0))


def test_scan_statistics_match_kitti(scene):
    scan = scene.scan
    assert 105_000 < len(scan) < 130_000
    assert 2 < np.median(np.linalg.norm(scan.xyz, axis=1)) < 15
    assert np.linalg.norm(scan.xyz, axis=1).max() < 82
    assert 0 <= scan.intensity.min() < scan.intensity.max() < 1
    assert (SEMANTICKITTI.from_codes(scan.labels, "semantickitti") >= 0).all()
    assert {10, 40, 70, 72, 80} <= set(scan.labels)
    road_mask = (scan.labels == ROAD) & (np.linalg.norm(scan.xyz, axis=1) < 7)
    assert np.abs(scan.xyz[road_mask, 2] + 1.73).mean() < 0.06
    assert 0.15 < scan.intensity[road_mask].mean() < 0.35


def test_ground_truth_disparity_unprojects_road_to_ground_height(scene):
    assert scene.left.shape == scene.right.shape == (125, 414, 3)
    assert (scene.left.dtype, scene.disparity.dtype) == (np.uint8, np.float32)
    assert np.array_equal(np.isnan(scene.disparity), scene.pixel_labels == 0)
    y, x = np.nonzero(scene.pixel_labels == ROAD)
    xyz = scene.rig.unproject(np.c_[x, y], scene.disparity[y, x]) + camera.POSITION
    ground = scene._street.ground.compute_height(*np.float32(xyz.T[:2, :, None]))[:, 0]
    assert np.median(np.abs(xyz[:, 2] - ground)) < 2e-3


def test_ground_truth_disparity_minimizes_photometric_error(scene):
    y, x = np.indices(scene.disparity.shape, np.float32)
    valid_mask = x - scene.disparity > 1

    def compute_photometric_error(disparity_offset):
        source = np.nan_to_num(x - scene.disparity + disparity_offset)
        warped = cv2.remap(scene.right.astype(np.float32), source, y, cv2.INTER_LINEAR)
        return np.abs(warped - scene.left)[valid_mask].mean()

    assert compute_photometric_error(0) < min(
        compute_photometric_error(-0.5), compute_photometric_error(0.5), 0.7 * compute_photometric_error(3)
    )


def test_scan_and_stereo_agree_in_label_and_depth(scene):
    rig = scene.rig
    front_scan = scene.scan[scene.scan.xyz[:, 0] > 3]
    x, y, z = (front_scan.xyz - (0.27, 0, -0.08)).T
    u, v = np.rint([rig.cx - rig.focal * y / x, rig.cy - rig.focal * z / x]).astype(int)
    is_in_image = (u >= 0) & (u < SIZE[0]) & (v >= 0) & (v < SIZE[1])
    pixels = v[is_in_image], u[is_in_image]
    assert (scene.pixel_labels[pixels] == front_scan.labels[is_in_image]).mean() > 0.88
    depth = rig.focal * rig.baseline / scene.disparity[pixels]
    assert np.nanmedian(np.abs(depth / x[is_in_image] - 1)) < 0.015


def test_map_is_registered_to_scan():
    scene = generate(2)
    near_scan = scene.scan[np.linalg.norm(scene.scan.xyz, axis=1) < 12][::20]
    neighbours = ops.knn(scene.map.xyz, near_scan.xyz, 1)
    assert len(scene.map) > 5 * len(scene.scan)
    assert np.median(neighbours.distances) < 0.04
    assert np.mean(scene.map.labels[neighbours.indices[:, 0]] == near_scan.labels) > 0.93


@given(st.integers(0, 10**6))
def test_origin_is_on_road_below_kerb_height(seed):
    ground = Ground.sample_random(np.random.default_rng(seed))
    y = np.linspace(-30, 30, 3001, dtype=np.float32)[None]
    x, centre_index = np.zeros_like(y), y.size // 2
    height, kerb_distance = ground.compute_height(x, y)[0], ground.to_road_coordinates(x, y).kerb_distance[0]
    assert ground.road_network.materials[ground.get_material_index(x, y)[0, centre_index]].label in (ROAD, 60)
    assert abs(height[centre_index]) < 1e-3
    assert np.isfinite(height).all()
    kerb_index = centre_index + np.argmax(kerb_distance[centre_index:] > 0)
    assert height[kerb_index + 4] > height[kerb_index - 1] - 0.03


def test_culling_matches_brute_force_intersections():
    rng = np.random.default_rng(0)
    azimuths = np.linspace(0.01, 2 * np.pi, 300, dtype=np.float32)
    rays = Rays(np.zeros(3), np.cos(azimuths), np.sin(azimuths), np.linspace(1, -1, 40, dtype=np.float32))
    shapes = [WORLD.make_box(METAL, (-30, 30), (-30, 30), (-5, -4))]
    for _ in range(30):
        frame = WORLD.make_child(yaw=rng.uniform(0, 7)).make_child(rng.uniform(4, 20), 0, rng.uniform(-4, 4))
        shapes += [frame.make_box(METAL, (0, 1), (-1, 1), (0, 2)), frame.make_child(y=2).make_ellipsoid(METAL, 1, 2)]
    inverse_distances = np.array([next(shape.intersect_rays(rays)) for shape in shapes])
    expected = np.where(inverse_distances.max(axis=0) > 0, inverse_distances.argmax(axis=0), -1)
    assert np.array_equal(cast_rays(shapes, rays).material_index, expected)
