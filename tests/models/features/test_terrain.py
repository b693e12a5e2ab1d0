"""The feature "terrain"."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pc3d.models.features.terrain import compute_terrain_height
from tools.checks.cuda_operators import emulate_accelerator

VOXEL_SIZE, ORIGIN = 0.25, np.zeros(3)


def compute_heights(xyz):
    return compute_terrain_height(torch.from_numpy(xyz), VOXEL_SIZE, ORIGIN).numpy()


def make_occluded_ground(seed, slope):
    """Return sloping ground occluded by shrubs 2 m wide, and each point's ground truth height above it."""
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, 20, (2, 8000))
    expected_heights = np.where((x % 10 > 4) & (x % 10 < 6) & (y % 10 > 4) & (y % 10 < 6), 1.2, 0)
    return np.float32(np.c_[x, y, slope * x + expected_heights + rng.normal(0, 0.01, len(x))]), expected_heights


@given(st.integers(0, 99), st.floats(-0.7, 0.7))
def test_height_is_measured_from_occluded_ground(seed, slope):
    xyz, expected_heights = make_occluded_ground(seed, slope)
    error = np.abs(VOXEL_SIZE * compute_heights(xyz) - expected_heights)
    assert np.median(error[expected_heights == 0]) < 0.03
    assert error[expected_heights > 0].max() < 0.2


def test_low_outliers_do_not_lower_terrain():
    xyz, expected_heights = make_occluded_ground(0, 0.05)
    xyz[::2000, 2] -= 5
    expected_heights[::2000] -= 5
    assert np.abs(VOXEL_SIZE * compute_heights(xyz) - expected_heights).max() < 0.2


def test_terrain_matches_golden_values():
    golden = np.load(Path(__file__).parents[2] / "fixtures/terrain-v1.npz")
    actual = compute_heights(golden["xyz"])
    assert np.mean(np.abs(actual - golden["terrain"]) < 1e-3) > 0.995


def test_terrain_is_correct_with_tied_heights():
    xyz, expected_heights = make_occluded_ground(0, 0)
    xyz[:, 2] = expected_heights
    np.testing.assert_allclose(VOXEL_SIZE * compute_heights(xyz), expected_heights, atol=0.05)


def test_terrain_is_invariant_to_order_and_device():
    xyz, order = make_occluded_ground(0, 0.1)[0], np.random.default_rng(0).permutation(8000)
    expected = compute_heights(xyz)[order]
    np.testing.assert_allclose(compute_heights(xyz[order]), expected, atol=1e-4)
    with emulate_accelerator():
        actual = compute_heights(xyz[order])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    "xyz",
    [np.eye(3) * 1e8, np.ones((1, 3)), np.ones((40, 3)), np.arange(90).reshape(30, 3), make_occluded_ground(0, 3)[0]],
)
def test_terrain_is_finite_on_degenerate_clouds(xyz):
    assert np.isfinite(compute_heights(np.float32(xyz))).all()
