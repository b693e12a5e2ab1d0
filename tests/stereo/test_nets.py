"""The stereo networks: parameter counts, layers, and convergence in training."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pc3d.stereo.nets import build, cost_volumes
from pc3d.stereo.nets.architectures.patch_networks import Luo
from pc3d.stereo.nets.base import EndToEndNetwork, StereoBatch
from pc3d.stereo.nets.layers import Conv, Residual
from pc3d.stereo.nets.parallax_attention import ParallaxAttention, fill_invalid_pixels
from pc3d.training.optimizer import build_optimizer


@pytest.mark.parametrize(
    ("name", "settings", "expected_count", "unit"),
    [
        ("mc-cnn-fast", {}, 111_424, 1),
        ("mc-cnn-accurate", {}, 870_449, 1),
        ("luo", {}, 618_240, 1),
        ("gc-net", {}, 285, 10**4),
        ("psmnet", {}, 5_224_768, 1),
        ("mcua", {}, 5_308_352, 1),
        ("stereonet", {}, 626, 10**3),
        ("iresnet", {}, 4335, 10**4),
        ("iresnet", {"iterations": 0}, 4276, 10**4),
        ("pasmnet", {}, 782, 10**4),
        ("passrnet", {"scale": 2}, 137, 10**4),
        ("passrnet", {}, 142, 10**4),
        ("laf-net", {}, 539_603, 1),
    ],
)
def test_default_network_has_expected_parameter_count(name, settings, expected_count, unit):
    with torch.device("meta"):
        assert (
            round(sum(parameter.numel() for parameter in build(name, **settings).parameters()) / unit) == expected_count
        )


@given(st.integers(1, 150), st.integers(-45, 20), st.integers(1, 90))
def test_correlation_volume_matches_reference(width, min_disparity, disparity_count):
    left, right = torch.randn(2, 2, 3, 2, width, generator=torch.Generator().manual_seed(0))
    right_x = torch.arange(width)[:, None] - torch.arange(min_disparity, min_disparity + disparity_count)
    products = (left[..., None] * right[..., right_x.clamp(0, width - 1)]).sum(dim=1)
    expected = products * ((right_x >= 0) & (right_x < width))
    torch.testing.assert_close(
        cost_volumes.build_correlation_volume(left, right, range(min_disparity, min_disparity + disparity_count)),
        expected,
    )


@pytest.mark.parametrize("align_corners", [False, True])
def test_soft_argmax_matches_trilinear_reference(align_corners):
    scores, size = 3 * torch.randn(2, 6, 5, 7), (24, 20, 28)
    upsampled = functional.interpolate(scores[:, None], size, mode="trilinear", align_corners=align_corners)
    expected = (upsampled.softmax(dim=2) * torch.arange(24)[:, None, None]).sum(dim=2)
    torch.testing.assert_close(cost_volumes.compute_soft_argmax(scores, size, align_corners), expected)


@pytest.mark.parametrize("depth", [1, 4, 7])
@pytest.mark.parametrize(
    ("out_channels", "stride", "transposed"), [(16, 1, False), (1, 1, False), (8, 2, False), (8, 2, True), (1, 2, True)]
)
def test_fused_3d_convolution_matches_torch(out_channels, stride, transposed, depth):
    layer, x = (
        Conv(8, out_channels, 3, stride, dims=3, transposed=transposed, bias=True),
        torch.randn(1, 8, depth, 6, 9),
    )
    layer(3 * x + 1)  # sets the running statistics
    expected = layer.eval()(x)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_residual_shortcut_equals_strided_convolution(grad_enabled):
    block, x = Residual(4, 8, stride=2, activate_sum=False).eval(), torch.randn(2, 4, 7, 10)
    skip = block.shortcut.norm(functional.conv2d(x, block.shortcut.conv.weight, stride=2))
    expected = block.second(block.first(x)) + skip
    with torch.set_grad_enabled(grad_enabled):
        torch.testing.assert_close(block(x), expected)


def test_parallax_attention_recovers_disparity_and_occlusions():
    columns = torch.arange(64)
    scores = 40.0 * (columns[:, None] - columns == 12).expand(1, 20, 64, 64)
    attention = ParallaxAttention.from_scores(scores, scores.mT - 40 * (columns < 12), disparity_count=20)
    valid = attention.compute_valid_mask()
    assert valid[..., 12:].all()
    assert not valid[..., :12].any()
    assert fill_invalid_pixels(attention.compute_disparity(), valid).allclose(torch.tensor(12.0))


def test_frozen_selector_keeps_tower_state():
    network = build("selector", widths=(8, 8), scales=(8, 8), frozen=True)
    initial_state = {name: tensor.clone() for name, tensor in network.tower.state_dict().items()}
    with torch.autocast("cpu", torch.bfloat16):
        network.compute_loss(make_batch(0)).backward()
    torch.testing.assert_close(dict(network.tower.state_dict()), initial_state, rtol=0, atol=0)


def make_batch(seed, size=(32, 64), batch_size=4, zoom=1):
    """Return textured planes at disparities of 2 to 13 px, with confidence features of which a third are errors."""
    rng, (height, width) = np.random.default_rng(seed), size
    noise = rng.normal(0, 1, (batch_size, height, width + 16)).astype(np.float32)
    textures = np.stack(
        [cv2.GaussianBlur(image, (0, 0), 1) + 3 * cv2.GaussianBlur(image, (0, 0), 4) for image in noise]
    )
    textures = torch.from_numpy(0.5 + 0.4 * textures).clamp(0, 1)[:, None].expand(-1, 3, -1, -1)
    shifts = rng.integers(2, 14, batch_size)
    right = torch.stack([texture[..., shift : shift + width] for texture, shift in zip(textures, shifts, strict=True)])
    ground_truth = torch.from_numpy(shifts).float().view(-1, 1, 1, 1).expand(-1, 1, *size)
    error_mask = torch.from_numpy(rng.random(ground_truth.shape) < 1 / 3)
    confidence_features = torch.cat(
        [ground_truth + 9 * error_mask, torch.rand(batch_size, 7, *size) - error_mask / 2], dim=1
    )
    tensors = textures[..., :width], right, zoom * ground_truth, confidence_features
    return StereoBatch(*(functional.interpolate(image, scale_factor=zoom, mode="bilinear") for image in tensors))


SMALL_SETTINGS = {"width": 4, "levels": 16}
HOURGLASS_SETTINGS = SMALL_SETTINGS | {"blocks": (1, 1, 1, 1)}


@pytest.mark.parametrize(
    ("name", "settings", "step_count"),
    [
        ("mc-cnn-fast", {"width": 8}, 40),
        ("mc-cnn-accurate", {"width": 16, "hidden": (16, 16)}, 60),
        ("luo", {"widths": (8, 8, 8)}, 40),
        ("gc-net", SMALL_SETTINGS | {"levels": 32}, 60),
        ("psmnet", HOURGLASS_SETTINGS | {"levels": 32}, 130),
        ("mcua", HOURGLASS_SETTINGS | {"levels": 32, "residual": True}, 80),
        ("stereonet", SMALL_SETTINGS | {"width": 8, "halvings": 2}, 60),
        ("iresnet", SMALL_SETTINGS | {"iterations": 1}, 60),
        ("pasmnet", {"width": 4, "levels": 32}, 80),
        ("passrnet", {"width": 8, "scale": 2}, 80),
        ("laf-net", {"width": 8}, 100),
        ("selector", {"widths": (8, 8), "scales": (8, 8)}, 40),
    ],
)
def test_training_halves_validation_error(name, settings, step_count):
    torch.manual_seed(0)
    assert measure_error_ratio(name, settings, step_count) < 0.5


@torch.no_grad()
def compute_validation_error(network, batch):
    if not isinstance(network, EndToEndNetwork):
        return network.eval().compute_loss(batch) - 1.4 * isinstance(network, Luo)  # the minimum of Luo's loss
    return (network.eval()(batch.left, batch.right)[-1] - batch.ground_truth)[..., 32:].abs().mean()


def measure_error_ratio(name, settings, step_count):
    """Train a new network, and return its final validation error divided by the initial one."""
    # These networks match at quarter resolution, where fine texture and small disparities are lost.
    batch_options = {"zoom": 2, "batch_size": 2} if name in ("psmnet", "mcua", "pasmnet") else {}
    network, validation_batch = build(name, **settings), make_batch(10**6, **batch_options | {"batch_size": 8})
    initial_error = compute_validation_error(network, validation_batch)
    optimizer = build_optimizer(network, "muon", 0)
    network.train()
    for step in range(step_count):
        for group in optimizer.param_groups:
            group["lr"] = (0.004 if name == "iresnet" else 0.02) * (1 - step / step_count)
        batch = make_batch(step, **batch_options)
        network.compute_loss(batch if network.supervised else batch._replace(ground_truth=None)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return compute_validation_error(network, validation_batch) / initial_error


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(
            ("mcua", HOURGLASS_SETTINGS | {"pattern": pattern})
            for pattern in ("dense", "dla", "uchi", "chi", "denpool")
        ),
        ("iresnet", SMALL_SETTINGS | {"feature_correlation": False, "reconstruction_error": False}),
        ("pasmnet", SMALL_SETTINGS | {"supervised": True}),
        ("laf-net", {"width": 4, "inputs": ["cost"], "attention": False, "scale": False}),
        ("laf-net", {"width": 4, "inputs": ["disparity", "colour"], "recursions": 1}),
    ],
)
def test_ablation_gives_every_parameter_a_gradient(name, settings):
    network = build(name, **settings)
    network.compute_loss(make_batch(0, batch_size=2)).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
