import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d import ops


def compute_pairwise_distances(queries, points):
    return np.linalg.norm(np.float64(queries)[:, None] - np.float64(points), axis=-1)


def make_points(kind, point_count, seed):
    rng = np.random.default_rng(seed)
    xyz = rng.normal(size=(point_count, 3))
    return {
        "gaussian": xyz,
        "clusters": xyz * 0.01 + 50 * rng.integers(3, size=(point_count, 3)),
        "lattice": np.rint(2 * xyz),
        "line": np.sort(xyz, axis=0) * [1, 0, 0],
        "identical": xyz * 0 + 7,
        "outlier": np.where(np.arange(point_count)[:, None] == 3, 3e5, xyz),
    }[kind].astype(np.float32)


KINDS = st.sampled_from(["gaussian", "clusters", "lattice", "line", "identical", "outlier"])
clouds = st.builds(make_points, KINDS, st.integers(1, 700), st.integers(0, 99))


@given(clouds, clouds, st.integers(1, 40))
def test_knn_equals_brute_force(points, queries, k):
    k = min(k, len(points))
    neighbours, all_distances = ops.knn(points, queries, k), compute_pairwise_distances(queries, points)
    np.testing.assert_allclose(neighbours.distances, np.sort(all_distances)[:, :k], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(
        np.take_along_axis(all_distances, neighbours.indices, 1), neighbours.distances, rtol=1e-5, atol=1e-6
    )
    assert (np.diff(np.sort(neighbours.indices)) > 0).all()


def test_knn_is_exact_on_a_scan_at_utm_coordinates(scene):
    xyz = scene.scan.xyz + np.array([600_000, 4_800_000, 0])
    query_indices = np.arange(0, len(xyz), 2000)
    expected = np.sort(compute_pairwise_distances(xyz[query_indices], xyz))[:, :16]
    np.testing.assert_allclose(ops.knn(xyz, xyz, 16).distances[query_indices], expected, atol=2e-5)


@pytest.mark.parametrize("point_count", [0, 1, 3])
def test_missing_neighbours_have_negative_index_and_infinite_distance(point_count):
    neighbours = ops.knn(make_points("gaussian", point_count, 0), np.zeros((2, 3)), 5)
    assert (neighbours.indices[:, :point_count] >= 0).all()
    assert (neighbours.indices[:, point_count:] == -1).all()
    assert np.isinf(neighbours.distances[:, point_count:]).all()


def test_knn_returns_tensors_for_tensor_input():
    points = torch.tensor([[0.0, 0, 0], [3, 4, 0]], requires_grad=True)
    neighbours = ops.knn(points, points, 2)
    assert torch.equal(neighbours.indices, torch.tensor([[0, 1], [1, 0]]))
    assert torch.equal(neighbours.distances, torch.tensor([[0.0, 5], [0, 5]]))


@pytest.mark.parametrize(
    ("points", "k", "message"), [([[0, 0]], 1, "shape"), ([[0, np.nan, 0]], 1, "NaN"), ([[0, 0, 0]], 0, "at least one")]
)
def test_knn_rejects_invalid_input(points, k, message):
    with pytest.raises(pc3d.InputError, match=message):
        ops.knn(points, points, k)


@given(clouds, st.sampled_from([(4, 4, 4, 4), (4, 2), (30,)]))
def test_pyramid_is_exact(xyz, ratios):
    pyramid = ops.build_pyramid(xyz, ratios)
    assert sorted(pyramid.order.tolist()) == list(range(len(xyz)))
    np.testing.assert_array_equal(pyramid.levels[0].xyz, xyz[pyramid.order.numpy()])
    for depth, level in enumerate(pyramid.levels):
        points, neighbours, groups, nearest = (tensor.numpy() for tensor in level)
        all_distances, k = compute_pairwise_distances(points, points), min(16, len(points))
        neighbour_distances = np.take_along_axis(all_distances, neighbours, 1)
        np.testing.assert_allclose(neighbour_distances[:, :k], np.sort(all_distances)[:, :k], rtol=1e-5, atol=1e-6)

        assert len(groups) == max(1, len(xyz) // np.prod(ratios[: depth + 1]))
        sampled = points[groups[:, 0]]
        if depth + 1 < len(ratios):
            np.testing.assert_array_equal(pyramid.levels[depth + 1].xyz, sampled)
        sample_distances = compute_pairwise_distances(points, sampled)
        nearest_distances = sample_distances[np.arange(len(points)), nearest]
        np.testing.assert_allclose(nearest_distances, sample_distances.min(axis=1), rtol=1e-5, atol=1e-6)


def test_pyramid_indices_stay_within_each_cloud_of_batch():
    lengths = [300, 0, 1, 15, 90]
    pyramid = ops.build_pyramid(make_points("gaussian", sum(lengths), 0), lengths=lengths)
    cloud_indices = torch.repeat_interleave(torch.tensor(lengths))[pyramid.order]
    for level in pyramid.levels:
        assert (cloud_indices[level.neighbours] == cloud_indices[:, None]).all()
        next_cloud_indices = cloud_indices[level.groups[:, 0]]
        assert torch.equal(next_cloud_indices[level.nearest], cloud_indices)
        cloud_indices = next_cloud_indices


def test_pyramid_terminates_on_identical_points():
    pyramid = ops.build_pyramid(np.ones((300_000, 3)))
    assert [len(level.xyz) for level in pyramid.levels] == [300_000, 75_000, 18_750, 4687]


def compute_max_neighbour_distance(xyz):
    return ops.knn(xyz, xyz, 4).distances.max()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_thread_pool_works_after_fork():
    xyz = make_points("gaussian", 30_000, 0)
    expected = compute_max_neighbour_distance(xyz)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_max_neighbour_distance, [xyz]).get(60) == expected
