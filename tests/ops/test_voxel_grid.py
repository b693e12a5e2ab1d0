import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d import ops
from pc3d.ops.random_sampling import compute_hash_priorities
from pc3d_kernels.cpu.points.voxel_grid import ORIGIN_PHASE


@given(st.integers(1, 2000), st.sampled_from([0.05, 0.3, 4]), st.integers(0, 99))
def test_voxel_grid_matches_brute_force(point_count, voxel_size, seed):
    rng = np.random.default_rng(seed)
    xyz, values = rng.normal(size=(point_count, 3)) + 5e6, rng.random(point_count).astype(np.float32)
    labels = rng.integers(-1, 3, point_count)
    grid = ops.grid_subsample(xyz, voxel_size)
    voxel_coordinates = np.floor((xyz - grid.origin) / voxel_size + ORIGIN_PHASE)
    assert len(grid) == len(np.unique(voxel_coordinates, axis=0))
    means, (low, high), majority_labels = (
        grid.mean(values),
        ops.grid_subsample(torch.from_numpy(xyz), voxel_size).compute_min_max(torch.from_numpy(values)),
        grid.majority(labels),
    )
    for voxel_index in range(0, len(grid), len(grid) // 20 + 1):
        voxel_mask = grid.cell_of_row == voxel_index
        assert (voxel_coordinates[voxel_mask] == voxel_coordinates[voxel_mask][0]).all()
        np.testing.assert_allclose(grid.xyz[voxel_index], xyz[voxel_mask].mean(axis=0), rtol=0, atol=1e-6)
        assert means[voxel_index] == pytest.approx(values[voxel_mask].mean(), abs=1e-6)
        assert (low[voxel_index], high[voxel_index]) == (values[voxel_mask].min(), values[voxel_mask].max())
        valid_labels = labels[voxel_mask & (labels >= 0)]
        assert majority_labels[voxel_index] == (np.bincount(valid_labels).argmax() if len(valid_labels) else -1)


def test_priorities_are_invariant_to_order_duplication_and_translation():
    rng = np.random.default_rng(0)
    xyz, order = rng.normal(size=(5000, 3)).round(2), rng.permutation(5000)

    def compute_priorities(points):
        grid = ops.grid_subsample(torch.from_numpy(points), 0.1)
        return compute_hash_priorities(grid.voxel_hashes, 0)[grid.cell_of_row]

    np.testing.assert_array_equal(compute_priorities(xyz[order]), compute_priorities(xyz)[order])
    np.testing.assert_array_equal(compute_priorities(xyz.repeat(2, axis=0))[::2], compute_priorities(xyz))
    np.testing.assert_array_equal(
        compute_priorities(xyz + np.array([612345.678, 4812345.9, 77.7])), compute_priorities(xyz)
    )


def test_priorities_are_uniform_and_independent_across_seeds(scene):
    voxel_hashes = ops.grid_subsample(torch.from_numpy(scene.scan.xyz), 0.12).voxel_hashes
    first_mask, second_mask = (
        compute_hash_priorities(voxel_hashes, 0) < 0.25,
        compute_hash_priorities(voxel_hashes, 1) < 0.25,
    )
    assert first_mask.numpy().mean() == pytest.approx(1 / 4, abs=0.01)
    assert (first_mask & second_mask).numpy().mean() == pytest.approx(1 / 16, abs=0.01)


def test_distant_points_get_separate_voxels():
    grid = ops.grid_subsample([[0, 0, 0], [0, 0, 0.01], [3e5, 0, 0], [-1e300, 0, 0]], 0.06)
    assert grid.cell_of_row.tolist() == [0, 0, 1, 2]
    assert np.isfinite(grid.offsets).all()


@pytest.mark.parametrize("voxel_size", [0, -1, np.nan])
def test_non_positive_voxel_size_is_rejected(voxel_size):
    with pytest.raises(pc3d.InputError, match="positive"):
        ops.grid_subsample(np.zeros((2, 3)), voxel_size)


@given(st.integers(0, 3000), st.integers(1, 20))
def test_random_sample_is_deterministic_with_expected_size(point_count, ratio):
    indices = ops.random_sample(point_count, ratio)
    assert len(set(indices)) == len(indices) == max(point_count // ratio, min(point_count, 1))
    np.testing.assert_array_equal(indices, ops.random_sample(point_count, ratio))
