"""LAF-Net (Kim et al., 2019): confidence by a local fusion of cost, disparity and colour."""

from functools import partial
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.settings import PositiveFactor, Width
from pc3d.stereo.nets import layers
from pc3d.stereo.nets.base import StereoBatch, StereoNetwork, StereoNetworkConfig, compute_safe_mean
from pc3d.stereo.nets.confidence_features import PEAK_COUNT
from pc3d.stereo.nets.layers import concatenate_channels

Conv, build_conv_stack = partial(layers.Conv, bias=True), partial(layers.build_conv_stack, bias=True)
Input = Literal["cost", "disparity", "colour"]
_CHANNELS = {"cost": PEAK_COUNT, "disparity": 1, "colour": 3}
_SCALAR_HEAD_OPTIONS = {"kernel": 1, "slope": None}
_DISPARITY_SCALE = 228  # px


class LafNetConfig(StereoNetworkConfig):
    """`attention`, `scale` and `recursions` configure the three sub-networks; `recursions=1` disables the third.

    With `relative`, the disparity input is the difference from its local mean instead of the absolute value.
    """

    name: Literal["laf-net"] = "laf-net"
    width: Width = 64
    inputs: tuple[Input, ...] = Field(default=("cost", "disparity", "colour"), min_length=1, max_length=3)
    attention: bool = True
    scale: bool = True
    recursions: int = Field(default=3, ge=1, le=64)
    relative: bool = False
    threshold: PositiveFactor = 3


class LafNet(StereoNetwork):
    role = "confidence network"
    receptive_field_radius = 32  # px; no input further away affects a pixel

    def __init__(self, config: LafNetConfig) -> None:
        super().__init__()
        w, self.config = config.width, config
        self.features = nn.ModuleList(
            build_conv_stack([_CHANNELS[name], w, w, w], last_options={"kernel": 1}) for name in config.inputs
        )
        self.attention = nn.ModuleList(
            build_conv_stack([w, w, 1], last_options=_SCALAR_HEAD_OPTIONS) for _ in config.inputs if config.attention
        )
        self.fusion = Conv(len(config.inputs) * w, w)
        self.scale = build_conv_stack([w, w, w, 1], last_options=_SCALAR_HEAD_OPTIONS) if config.scale else None
        if self.scale:
            nn.init.zeros_(self.scale[-1].norm.weight)  # gives an initial spacing of 1
        # A 3 x 3 convolution of stride 3 over nine samples per pixel equals a 1 x 1 convolution over their channels.
        self.gather = Conv(9 * w, w, 1) if config.scale else Conv(w, w)
        steps = [
            build_conv_stack([w + 1, w, w, 1], last_options=_SCALAR_HEAD_OPTIONS) for _ in range(config.recursions)
        ]
        for step in steps[1:]:  # recursions share convolutions but have separate norms
            for layer, shared_layer in zip(step, steps[0], strict=True):
                layer.conv = shared_layer.conv
        self.recursion = nn.ModuleList(steps)

    def forward(self, left: Tensor, confidence_features: Tensor) -> Tensor:
        """Return the (B, 1, H, W) logit that each disparity is correct. The arguments are as in `StereoBatch`."""
        disparity = confidence_features[:, :1] / _DISPARITY_SCALE
        if self.config.relative:
            local_mean = functional.avg_pool2d(confidence_features[:, :1], 9, 1, 4, count_include_pad=False)
            disparity = (confidence_features[:, :1] - local_mean).asinh()
        inputs_by_name = {"cost": confidence_features[:, 1:], "disparity": disparity, "colour": left}
        branches = zip(self.features, self.config.inputs, strict=True)
        features = [branch(concatenate_channels(inputs_by_name[name])) for branch, name in branches]
        if self.attention:
            scores = concatenate_channels(*(branch(x) for branch, x in zip(self.attention, features, strict=True)))
            features = [x * weight for x, weight in zip(features, scores.softmax(1).split(1, 1), strict=True)]
        y = self.fusion(concatenate_channels(*features))
        z = self.gather(_sample_neighbourhood(y, 2 * self.scale(y).sigmoid()) if self.scale else y)
        logit = torch.zeros_like(z[:, :1])
        for step in self.recursion:
            logit = step(concatenate_channels(logit.sigmoid(), z))
        return logit.float()

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        valid_mask = batch.ground_truth.isfinite()
        correct_mask = ((batch.confidence_features[:, :1] - batch.ground_truth).abs() <= self.config.threshold)[
            valid_mask
        ]
        logit = self(batch.left, batch.confidence_features)[valid_mask]
        return compute_safe_mean(functional.softplus(torch.where(correct_mask, -logit, logit)))

    def estimate_memory(self, height: int, width: int, disparity_count: int = 0) -> float:
        return 130 * height * width * self.config.width


def _sample_neighbourhood(x: Tensor, spacing: Tensor) -> Tensor:
    """Return (B, 9 C, H, W): `x` interpolated on a 3 x 3 grid of (B, 1, H, W) `spacing` around each pixel."""
    (height, width), offsets = x.shape[-2:], torch.arange(-1, 2, device=x.device)
    axes = (torch.arange(side, device=x.device) for side in (width, height))
    pixels = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1) + 0.5
    positions = pixels[:, :, None] + torch.cartesian_prod(offsets, offsets) * spacing[:, 0, ..., None, None].float()
    grid = (2 * positions / positions.new_tensor([width, height]) - 1).flatten(1, 2)
    samples = functional.grid_sample(x.float(), grid, align_corners=False).to(x.dtype)
    return samples.permute(0, 2, 3, 1).reshape(len(x), height, width, -1).movedim(-1, 1)
