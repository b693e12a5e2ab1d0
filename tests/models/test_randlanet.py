import copy

import pytest
import torch
from torch import nn

import pc3d
from pc3d import ops
from pc3d.models import RandLANet
from pc3d.models.shared_mlp import SharedMLP

FIVE_STAGES = {"widths": (16, 64, 128, 256, 512), "ratios": (4, 4, 4, 4, 2)}


@pytest.fixture(scope="module")
def xyz(scene):
    return torch.from_numpy(scene.scan.xyz[::30]).float()


@pytest.fixture(scope="module")
def network(xyz):
    """The paper's network, with running statistics from one training batch."""
    torch.manual_seed(0)
    network = RandLANet()
    network(xyz, xyz)
    return network.eval()


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [
        ({}, 1_241_379),
        ({"in_channels": 6, "num_classes": 13, **FIVE_STAGES}, 4_993_141),
        ({"in_channels": 6, "num_classes": 8, **FIVE_STAGES}, 4_992_976),
    ],
)
def test_parameter_count_matches_paper(arguments, expected_count):
    assert sum(parameter.numel() for parameter in RandLANet(**arguments).parameters()) == expected_count


def test_fused_logits_match_plain(network, xyz):
    fused = network(xyz, xyz)
    with ops.plain():
        plain = network(xyz, xyz)
    assert not torch.equal(fused, plain)
    torch.testing.assert_close(fused, plain, rtol=0, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"encoding": "relative"}, {"encoding": "relative", "decoder_pooling": True}])
def test_fused_gradients_match_plain(xyz, options):
    torch.manual_seed(0)
    fused = RandLANet(**options, dropout=0)
    plain, pyramid = copy.deepcopy(fused).double(), ops.build_pyramid(xyz)
    labels = torch.randint(19, (len(xyz),))
    for network in (fused, plain):
        nn.functional.cross_entropy(network(xyz, xyz, pyramid), labels).backward()
    for actual, expected in zip(fused.parameters(), plain.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() <= 0.03 * expected.grad.norm() + 1e-5


def test_fused_batch_norm_equals_linear_then_batch_norm():
    torch.manual_seed(0)
    layer, x = SharedMLP(10, 8), torch.randn(500, 10) * 3 + 1
    expected = nn.functional.batch_norm(x @ layer.weight + layer.bias, None, None, training=True)
    weight, bias = layer.fuse_batch_norm(x)
    torch.testing.assert_close(x @ weight + bias, expected, rtol=0, atol=1e-4)
    weight, bias = layer.eval().fuse_batch_norm(None)
    torch.testing.assert_close(x @ weight + bias, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("point_count", [0, 1, 15, 17, 255])
@pytest.mark.parametrize("training", [False, True])
def test_network_accepts_any_point_count(xyz, point_count, training):
    logits = RandLANet().train(training)(xyz[:point_count], xyz[:point_count])
    assert logits.shape == (point_count, 19)
    assert logits.isfinite().all()


def test_ragged_batch_matches_separate_clouds(network, xyz):
    lengths = [1500, 1, 15, 700]
    points = xyz[: sum(lengths)]
    expected = torch.cat([network(cloud, cloud) for cloud in points.split(lengths)])
    torch.testing.assert_close(network(points, points, lengths=lengths), expected, rtol=1e-4, atol=1e-4)


def test_only_relative_encoding_is_translation_invariant():
    torch.manual_seed(0)
    xyz, features = torch.randint(4096, (500, 3)) / 256, torch.rand(500, 3)
    for encoding, is_invariant in ("relative", True), ("absolute", False):
        network = RandLANet(encoding=encoding).eval()
        assert torch.allclose(network(xyz, features), network(xyz + 64, features)) == is_invariant


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_odd_widths_and_mixed_precision_run_the_plain_definition(xyz, dtype):
    network = RandLANet(widths=(6, 20), ratios=(3, 3), neighbours=7, stem_width=5)
    network(xyz, xyz).sum().backward()
    with torch.autocast("cpu", dtype):
        network(xyz, xyz).float().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_mismatched_arguments_are_rejected(network, xyz):
    with pytest.raises(pc3d.InputError, match="features has shape"):
        network(xyz, xyz[:, :2])
    with pytest.raises(pc3d.InputError, match="another cloud"):
        network(xyz, xyz, ops.build_pyramid(xyz[:99]))
    with pytest.raises(pc3d.InputError, match="do not add up"):
        network(xyz, xyz, lengths=[5])
