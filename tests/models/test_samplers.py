import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pc3d import ops
from pc3d.models import RandLANet, samplers


@given(st.integers(1, 900), st.integers(1, 9), st.integers(0, 99))
def test_farthest_point_sample_maximizes_min_distance(point_count, ratio, seed):
    xyz = np.random.default_rng(seed).normal(0, 3, (point_count, 3)).round(seed % 3)  # some coincide
    indices = ops.farthest_point_sample(xyz, ratio, first=seed % point_count)
    assert (indices[0], len(set(indices))) == (seed % point_count, max(point_count // ratio, 1))
    nearest = np.minimum.accumulate(np.linalg.norm(xyz[indices, None] - xyz, axis=2))[:-1]
    np.testing.assert_allclose(nearest[range(len(nearest)), indices[1:]], nearest.max(1), atol=1e-4)


def test_inverse_density_sample_selects_sparsest_points():
    xyz = np.random.default_rng(0).normal(0, 1, (500, 3))
    sums = np.sort(np.linalg.norm(xyz[:, None] - xyz, axis=2))[:, :16].sum(axis=1)
    assert set(ops.inverse_density_sample(xyz, 10)) == set(sums.argsort()[-50:])


@pytest.mark.parametrize("sampler", ["farthest", "inverse-density"])
def test_network_uses_geometric_sampler(sampler):
    xyz = torch.from_numpy(np.random.default_rng(0).normal(0, 1, (1024, 3))).float()
    pyramid, random_pyramid = (ops.build_pyramid(xyz, sampler=name) for name in (sampler, "random"))
    assert [len(level.xyz) for level in pyramid.levels] == [1024, 256, 64, 16]
    assert pyramid.levels[1].xyz.norm(dim=1).mean() > 1.2 * random_pyramid.levels[1].xyz.norm(dim=1).mean()
    network = RandLANet(sampler=sampler).eval()
    assert network(xyz, xyz).equal(network(xyz, xyz, pyramid))


def train_module(module, compute_loss, step_count=150):
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
    return module.eval()


@pytest.fixture
def xyz():
    torch.manual_seed(0)
    return torch.rand(200, 3) * 4


def test_generator_sampler_training_reduces_chamfer_loss(xyz):
    module = samplers.GeneratorSampler(3, 20)
    initial_loss = module.compute_loss(generated := module(xyz, xyz), xyz).item()
    assert len(module.select_indices(generated, xyz).unique()) == 20
    train_module(module, lambda: module.compute_loss(module(xyz, xyz), xyz))
    assert module.compute_loss(module(xyz, xyz), xyz) < initial_loss / 10


def test_relaxed_sampler_training_selects_high_points(xyz):
    module = samplers.RelaxedSampler(3, 10)
    train_module(module, lambda: -module(xyz, xyz)[0][:, 2].mean())
    assert module(xyz, xyz)[0][:, 2].min() > 3.5


def test_policy_sampler_training_increases_reward(xyz):
    module, rewards = samplers.PolicySampler(3, 10), [2.0]

    def compute_loss():
        indices, log_probability = module(xyz, xyz)
        rewards.append(xyz[indices, 2].mean().item())
        return module.compute_loss(log_probability, rewards[-1] - np.mean(rewards[-9:-1]))

    assert xyz[train_module(module, compute_loss)(xyz, xyz)[0], 2].min() > 3
