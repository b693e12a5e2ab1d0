"""Each fused operator against its plain definition in float64: values and gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pc3d import ops

point_counts = st.sampled_from([1, 3, 17, 130, 2500])
widths = st.sampled_from([8, 24, 32, 80, 128])


def sample_normal(*shape, scale=1.0):
    return torch.randn(*shape) * scale


def assert_matches_plain(operator, *inputs):
    results = []
    for dtype in (torch.float32, torch.float64):  # float64 always takes the plain definition
        leaves = [tensor.to(dtype).requires_grad_() for tensor in map(torch.clone, inputs)]
        output = operator(*leaves)
        assert output.grad_fn.name().startswith("_") == (dtype == torch.float32)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad(output, leaves, upstream.to(dtype))])
    for fused, plain in zip(*results, strict=True):
        assert fused.shape == plain.shape
        # Compare norms, since rounding near zero can select either branch of the LeakyReLU.
        assert (fused - plain).norm() <= 2e-3 * plain.norm() + 1e-3
    torch.testing.assert_close(results[0][0].double(), results[1][0], rtol=1e-4, atol=1e-4)


@given(point_counts, st.integers(1, 70), st.integers(1, 100), st.sampled_from([0.2, 1.0]))
def test_dense_matches_plain(point_count, in_channels, out_channels, slope):
    torch.manual_seed(point_count)
    tensors = (
        sample_normal(point_count, in_channels),
        sample_normal(in_channels, out_channels),
        sample_normal(out_channels),
        sample_normal(out_channels),
    )
    assert_matches_plain(lambda *arguments: ops.dense(*arguments, slope), *tensors)


@given(point_counts, widths, st.booleans())
def test_dense_with_addend_matches_plain(point_count, width, is_indexed):
    torch.manual_seed(point_count)
    indices = torch.randint(5, (point_count,), dtype=torch.int32) if is_indexed else None
    tensors = (
        sample_normal(point_count, 9),
        sample_normal(9, width),
        sample_normal(5 if is_indexed else point_count, width),
    )
    assert_matches_plain(lambda x, w, add: ops.dense(x, w, slope=0.2, add=add, add_rows=indices), *tensors)


@given(point_counts.filter(lambda n: n != 3), widths, st.booleans())
def test_batch_norm_matches_plain(point_count, width, has_addend):
    torch.manual_seed(point_count)
    tensors = (
        sample_normal(point_count, width) + 20,
        sample_normal(width),
        sample_normal(width),
        sample_normal(point_count, width),
    )

    def apply_batch_norm(x, gain, offset, add=None):
        y, mean, variance = ops.batch_norm(x, gain, offset, 0.1, 0.2, add)
        torch.testing.assert_close(mean, x.mean(0))
        torch.testing.assert_close(variance, x.var(0, correction=0), rtol=1e-3, atol=1e-5)
        return y

    assert_matches_plain(apply_batch_norm, *tensors[: 3 + has_addend])


@given(point_counts, widths)
def test_max_pool_matches_plain(point_count, width):
    torch.manual_seed(point_count)
    groups = torch.randint(point_count, (point_count // 2 + 1, 16))
    assert_matches_plain(lambda x: ops.max_pool(x, groups), sample_normal(point_count, width))


@given(
    point_counts.filter(lambda n: n < 999),
    widths,
    st.sampled_from([4, 10]),
    st.integers(1, 2),
    st.sampled_from([5, 16]),
)
def test_attentive_pool_matches_plain(point_count, half_width, edge_channels, layer_count, k):
    torch.manual_seed(point_count)
    xyz, neighbours = sample_normal(point_count, 3), torch.randint(point_count, (point_count, k))
    encoder = [
        sample_normal(edge_channels, half_width),
        sample_normal(half_width),
        sample_normal(half_width, half_width, scale=0.1),
        sample_normal(half_width),
    ]

    def apply_pooling(features, score_weight, *weights):
        pairs = list(zip(weights[::2], weights[1::2], strict=True))
        return ops.attentive_pool(xyz, neighbours, features, pairs, score_weight, 0.2)

    assert_matches_plain(
        apply_pooling,
        sample_normal(point_count, half_width),
        sample_normal(2 * half_width, 2 * half_width, scale=0.1),
        *encoder[: 2 * layer_count],
    )


def test_large_attention_scores_do_not_overflow():
    xyz, neighbours = sample_normal(20, 3, scale=3e5), torch.randint(20, (20, 16))
    encoder = [(sample_normal(4, 8), sample_normal(8))]
    assert (
        ops.attentive_pool(xyz, neighbours, sample_normal(20, 8), encoder, sample_normal(16, 16), 0.2).isfinite().all()
    )


@pytest.mark.parametrize("index", [-1, 4])
def test_max_pool_rejects_out_of_range_index(index):
    with pytest.raises(IndexError):
        ops.max_pool(sample_normal(4, 8), torch.tensor([[0, index]]))
