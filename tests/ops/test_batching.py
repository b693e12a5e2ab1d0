"""A batch vector and dense input give the results of `lengths`, and of each cloud alone."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pc3d
from pc3d import ops
from pc3d.models import RandLANet

LENGTHS = [0, 120, 0, 5, 175]
BATCH = torch.repeat_interleave(torch.tensor(LENGTHS))
XYZ = torch.rand(300, 3, generator=torch.Generator().manual_seed(0))
DENSE, FEATURES = XYZ.view(3, 100, 3), torch.cat([XYZ, XYZ[:, :1] ** 2], dim=1)
SAMPLERS = [ops.random_sample, ops.farthest_point_sample, ops.inverse_density_sample]


@pytest.fixture(scope="module")
def network():
    return RandLANet(4, 5, widths=(16, 16), ratios=(4, 4)).eval()


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def test_network_batch_forms_match_lengths(network):
    assert_equal(network(XYZ, FEATURES, batch=BATCH), network(XYZ, FEATURES, lengths=LENGTHS))
    pyramid = ops.build_pyramid(XYZ, (4, 4), lengths=LENGTHS)
    assert_equal(network(XYZ, FEATURES, pyramid, lengths=LENGTHS), network(XYZ, FEATURES, lengths=LENGTHS))
    expected = network(XYZ, FEATURES, lengths=[100] * 3).view(3, 100, 5)
    features = FEATURES.view(3, 100, 4).mT.contiguous().requires_grad_()
    logits = network(DENSE, features.mT)
    assert_equal(logits, expected)
    assert_equal(network(DENSE, features.mT, ops.build_pyramid(DENSE, (4, 4))), expected)
    logits[1].sum().backward()
    assert features.grad.flatten(1).any(dim=1).tolist() == [False, True, False]
    assert network(DENSE[:, :0], features.mT[:, :0]).shape == (3, 0, 5)


def test_knn_batch_vector_matches_lengths():
    assert_equal(ops.knn(XYZ, XYZ, 8, batch=BATCH), ops.knn(XYZ, XYZ, 8, lengths=LENGTHS))
    assert_equal(ops.knn(XYZ, XYZ.clone(), 8, batch=BATCH), ops.knn(XYZ, XYZ, 8, lengths=LENGTHS))
    assert_equal(ops.knn(XYZ, XYZ + 1, 8, lengths=LENGTHS), ops.knn(XYZ, XYZ + 1, 8, batch=BATCH, query_batch=BATCH))
    # The queries' batch vector ends before the last clouds.
    expected = ops.knn(XYZ, XYZ[:122], 8, lengths=LENGTHS, query_lengths=[0, 120, 0, 2, 0])
    assert_equal(ops.knn(XYZ, XYZ[:122], 8, batch=BATCH.numpy(), query_batch=BATCH[:122].int()), expected)


@pytest.mark.parametrize("k", [4, 101])
def test_dense_knn_indexes_within_each_cloud(k):
    neighbours = ops.knn(DENSE, DENSE[:, :7], k)
    for index, cloud in enumerate(DENSE):
        assert_equal([values[index] for values in neighbours], list(ops.knn(cloud, cloud[:7], k)))


def test_pyramid_batch_forms_match_lengths():
    assert_equal(ops.build_pyramid(XYZ, batch=BATCH), ops.build_pyramid(XYZ, lengths=LENGTHS))
    expected = ops.build_pyramid(XYZ, lengths=[100] * 3, sampling_priorities=XYZ[:, 0])
    assert_equal(ops.build_pyramid(DENSE, sampling_priorities=DENSE[..., 0]), expected)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_grid_voxelizes_each_cloud_alone(convert):
    labels = (XYZ[:, 0] * 3).long()
    grid = ops.grid_subsample(convert(XYZ), 0.3, batch=convert(BATCH))
    assert type(grid.batch) is type(grid.xyz) is type(convert(XYZ))
    assert_equal(grid.batch[grid.cell_of_row], convert(BATCH))
    for index in (1, 3, 4):
        point_mask, voxel_mask = index == BATCH, grid.batch == index
        expected = ops.grid_subsample(convert(XYZ[point_mask]), 0.3)
        assert_equal(grid.xyz[voxel_mask], expected.xyz)
        assert_equal(grid.counts[voxel_mask], expected.counts)
        assert_equal(grid.mean(convert(FEATURES))[voxel_mask], expected.mean(convert(FEATURES[point_mask])))
        assert_equal(grid.majority(convert(labels))[voxel_mask], expected.majority(convert(labels[point_mask])))
    dense, flat = ops.grid_subsample(convert(DENSE), 0.3), ops.grid_subsample(convert(XYZ), 0.3, lengths=[100] * 3)
    assert_equal(dense.cell_of_row, flat.cell_of_row.reshape(3, 100))
    assert_equal(dense.mean(convert(DENSE)), flat.mean(convert(XYZ)))


@pytest.mark.parametrize("sample", SAMPLERS)
def test_samplers_sample_each_cloud_alone(sample):
    expected = np.concatenate(
        [sample(XYZ[start:stop], 4) + start for start, stop in [(0, 120), (120, 125), (125, 300)]]
    )
    assert_equal(sample(XYZ, 4, batch=BATCH), expected)
    assert_equal(sample(XYZ, 4, lengths=LENGTHS), expected)
    assert_equal(sample(DENSE, 4), np.stack([sample(cloud, 4) for cloud in DENSE]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda network: network(FEATURES, XYZ), "swapped"),
        (lambda network: network(FEATURES, XYZ, BATCH), "swapped"),
        (lambda network: network(None, XYZ, BATCH), "is None"),
        (lambda network: network(XYZ, BATCH), "features is a vector.*batch="),
        (lambda network: network(XYZ, FEATURES, BATCH), "pyramid is a vector.*batch="),
        (lambda network: network(XYZ, FEATURES, LENGTHS), "pyramid has type list"),
        (lambda network: network(DENSE.mT, FEATURES.view(3, 100, 4).mT), "channels-first.*xyz"),
        (lambda network: network(DENSE, FEATURES.view(3, 100, 4).mT), "channels-first.*features"),
        (lambda network: network(XYZ, FEATURES, batch=BATCH.flip(0)), "not sorted"),
        (lambda network: network(XYZ, FEATURES, batch=BATCH - 2), "from -1 to 2"),
        (lambda network: network(XYZ, FEATURES, batch=BATCH.float()), "expected an integer"),
        (lambda network: network(XYZ, FEATURES, batch=LENGTHS), "go in lengths="),
        (lambda network: network(XYZ, FEATURES, batch=BATCH, lengths=LENGTHS), "both"),
        (lambda network: network(XYZ, FEATURES, lengths=torch.arange(300) // 100), "as batch="),
        (lambda _: ops.knn(XYZ, 16, BATCH), r"knn\(points, points, k\)"),
        (lambda _: ops.knn(XYZ, XYZ, BATCH), "k has type Tensor"),
        (lambda _: ops.knn(XYZ, XYZ, 16, BATCH, BATCH), "backend is a vector"),
        (lambda _: ops.knn(XYZ, XYZ[:9], 16, batch=BATCH), "pass query_batch"),
        (lambda _: ops.knn(XYZ, XYZ + 1, 16, batch=BATCH), "pass query_batch"),
        (lambda network: network(XYZ, FEATURES, ops.build_pyramid(XYZ, (4, 4)), batch=BATCH), "no effect"),
        (lambda network: network(XYZ.numpy(), FEATURES.numpy()), "features ndarray.*torch.as_tensor"),
        (lambda _: ops.knn(XYZ, XYZ, 16, query_batch=BATCH), "pass batch too"),
        (lambda _: ops.knn(DENSE, XYZ, 16), "same form"),
        (lambda _: ops.knn(DENSE, DENSE[:2], 16), "clouds: 3 and 2"),
        (lambda _: ops.build_pyramid(XYZ, BATCH), "ratios is a vector"),
        (lambda _: ops.build_pyramid(DENSE, batch=BATCH), "is a dense batch"),
        (lambda _: ops.grid_subsample(XYZ, 0.1, BATCH), "origin is a vector"),
        (lambda _: ops.farthest_point_sample(XYZ, BATCH, 0.25), "ratio is a vector"),
        (lambda _: ops.farthest_point_sample(XYZ, 0.25), "4 to keep a quarter"),
    ],
)
def test_misplaced_arguments_are_named(network, call, message):
    with pytest.raises(pc3d.InputError, match=message):
        call(network)
