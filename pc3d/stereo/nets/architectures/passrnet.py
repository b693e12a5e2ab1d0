"""PASSRnet (Wang et al., 2019): super-resolution of the left image, with detail from the right image."""

from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.settings import MAX_WIDTH
from pc3d.stereo.nets import layers
from pc3d.stereo.nets.base import StereoBatch, StereoNetwork, StereoNetworkConfig
from pc3d.stereo.nets.layers import NEGATIVE_SLOPE, apply_siamese, concatenate_channels
from pc3d.stereo.nets.parallax_attention import ParallaxAttention, compute_row_scores

Conv = partial(layers.Conv, slope=NEGATIVE_SLOPE, norm=False, bias=False)
Residual = partial(layers.Residual, activate_sum=False, slope=NEGATIVE_SLOPE, norm=False, bias=False)
_ATTENTION_WEIGHT = 0.005


class PassrNetConfig(StereoNetworkConfig):
    """With `residual`, the network predicts the residual of bicubic upsampling, which takes far fewer steps."""

    name: Literal["passrnet"] = "passrnet"
    width: int = Field(default=64, ge=4, le=MAX_WIDTH)
    scale: Literal[2, 3, 4] = 4
    residual: bool = False


class Aspp(nn.Module):
    """Atrous spatial pyramid pooling: three sequential groups of three parallel dilated convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.groups: Any = nn.ModuleList(
            nn.ModuleList(Conv(width, width, dilation=dilation) for dilation in (1, 4, 8)) for _ in range(3)
        )
        self.merges = nn.ModuleList(Conv(3 * width, width, 1, slope=None) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        total = x
        for group, merge in zip(self.groups, self.merges, strict=True):
            x = merge(concatenate_channels(*(conv(x) for conv in group)))
            total = total + x
        return total


class PassrNet(StereoNetwork):
    role, supervised = "upscaler", False

    def __init__(self, config: PassrNetConfig) -> None:
        super().__init__()
        w, self.config = config.width, config
        self.features = nn.Sequential(Conv(3, w), Residual(w), Aspp(w), Residual(w), Aspp(w), Residual(w))
        self.transition = Residual(w)
        self.query, self.key, self.value = (Conv(w, w, 1, slope=None, bias=True) for _ in range(3))
        self.fusion = Conv(2 * w + 1, w, 1, slope=None, bias=True)
        self.enlarge = nn.Sequential(
            *(Residual(w) for _ in range(4)),
            Conv(w, w * config.scale**2, 1, slope=None),
            nn.PixelShuffle(config.scale),
            Conv(w, 3, slope=None),
            Conv(3, 3, slope=None),
        )
        if config.residual:
            layers.zero_initialize(self.enlarge[-1])

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, ParallaxAttention]:
        """Return the upscaled left image and the attention, from (B, 3, H, W) RGB in 0-1."""
        images = (concatenate_channels(image - 0.5 * self.config.residual) for image in (left, right))
        left_features, right_features = apply_siamese(self.features, *images)
        left_transition, right_transition = apply_siamese(self.transition, left_features, right_features)
        attention = ParallaxAttention.from_scores(
            compute_row_scores(self.query(left_transition), self.key(right_transition)),
            compute_row_scores(self.query(right_transition), self.key(left_transition)),
        )
        warped = attention.warp_to_left(self.value(right_features))
        upscaled = self.enlarge(
            self.fusion(concatenate_channels(warped, left_features, attention.compute_valid_mask()))
        ).float()
        return upscaled + self.upsample_bicubic(left) if self.config.residual else upscaled, attention

    def upsample_bicubic(self, image: Tensor) -> Tensor:
        return functional.interpolate(image, scale_factor=self.config.scale, mode="bicubic", antialias=True)

    def downsample_image(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image cropped to a multiple of the scale, and its downsampled copy quantized to 8 bits."""
        scale = self.config.scale
        size = [side // scale for side in image.shape[-2:]]
        image = image[..., : size[0] * scale, : size[1] * scale]
        downsampled = functional.interpolate(image, size, mode="bicubic", antialias=True)
        return image, (downsampled.clamp(0, 1) * 255).round() / 255

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        (target, left), (_, right) = (self.downsample_image(batch.left), self.downsample_image(batch.right))
        prediction, attention = self(left, right)
        with torch.autocast(left.device.type, enabled=False):
            regularity = attention.compute_losses(left, right).sum()
        return functional.mse_loss(prediction, target) + _ATTENTION_WEIGHT * regularity

    def estimate_memory(self, height: int, width: int, disparity_count: int = 0) -> float:
        w = self.config.width
        return height * width * (20 * width + 12 * w * self.config.scale**2 + 40 * w)
