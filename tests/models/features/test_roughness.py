"""The attribute "relief" (the variance of z in a voxel), and the feature "roughness" derived from it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d.models import Architecture, Preprocessing
from pc3d.models.config import ModelConfig
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import create_voxelizer, voxelize_points

VOXEL_SIZE = 0.12


def make_point_set(xyz):
    return PointSet.from_cloud(pc3d.PointCloud(xyz), {"relief"})


def make_rough_ground(seed):
    return np.random.default_rng(seed).normal(0, (0.5, 0.5, 0.01), (3000, 3))


def compute_roughness(xyz):
    settings = Preprocessing(grid_size=VOXEL_SIZE, features=("roughness",))
    voxels, _ = voxelize_points(make_point_set(xyz), VOXEL_SIZE)
    config = ModelConfig(architecture=Architecture(), preprocessing=settings)
    return config.build_training_batch(voxels, torch.linspace(0, 1, len(voxels))).features.numpy()


@given(st.integers(0, 100), st.sampled_from([0, 3e3, 5e6]), st.booleans())
def test_relief_is_z_variance_per_voxel(seed, altitude, on_device):
    xyz = make_rough_ground(seed)
    points = make_point_set(xyz + np.array([0, 0, altitude]))
    voxelizer = create_voxelizer(VOXEL_SIZE, points.xyz[0], torch.device("cpu") if on_device else None)
    voxel_indices = voxelizer.add_points(points)
    voxels, _ = voxelizer.compute_voxel_means()
    expected = [xyz[voxel_indices == index, 2].var() for index in range(len(voxels))]
    np.testing.assert_allclose(voxels.attributes["relief"], expected, atol=1e-9)


def test_relief_is_preserved_by_two_stage_voxelization():
    corners = np.indices((2, 2, 1)).reshape(3, -1).T * 0.02
    xyz = np.vstack([corners + np.array([0, 0, z_offset]) for z_offset in (-0.002, 0.002)])
    fine_voxels, _ = voxelize_points(make_point_set(xyz), 0.015)
    assert len(fine_voxels) == 4
    np.testing.assert_allclose(voxelize_points(fine_voxels, 1)[0].attributes["relief"], [0.002**2], rtol=1e-4)


@pytest.mark.parametrize(
    ("z_std", "expected"), [(0, [0, 0, 0, 0]), (0.0024, [-0.5066, 1, -0.4824, 1]), (0.012, [0.7927, 1, 0.755, 1])]
)
def test_roughness_matches_golden_values(z_std, expected):
    plane = np.indices((9, 9, 1)).reshape(3, -1).T * VOXEL_SIZE
    actual = compute_roughness(np.vstack([plane + np.array([0, 0, z_offset]) for z_offset in (-z_std, z_std)]))
    np.testing.assert_allclose(actual, [expected] * 81, atol=1e-3)


@pytest.mark.parametrize("outlier_z", [1e5, 1e30, -1e300])
def test_roughness_is_finite_with_outlier(outlier_z):
    assert np.isfinite(compute_roughness(np.vstack([make_rough_ground(0), [0, 0, outlier_z]]))).all()
