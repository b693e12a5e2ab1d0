"""PASMnet (Wang et al., 2020): a cascade of parallax attention, trainable without ground truth."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.settings import Factor
from pc3d.stereo.nets import layers
from pc3d.stereo.nets.base import CostVolumeConfig, EndToEndNetwork, StereoBatch, compute_safe_mean
from pc3d.stereo.nets.cost_volumes import warp_to_left
from pc3d.stereo.nets.layers import NEGATIVE_SLOPE, concatenate_channels, normalize_imagenet, resize_bilinear
from pc3d.stereo.nets.parallax_attention import ParallaxAttention, compute_row_scores, fill_invalid_pixels

Conv, Residual = (
    partial(layers.Conv, slope=NEGATIVE_SLOPE, bias=True),
    partial(layers.Residual, slope=NEGATIVE_SLOPE, bias=True),
)
_LOSS_WEIGHTS_BY_STRIDE = {16: 0.2, 8: 0.3, 4: 0.5}
_DISPARITY_SCALE = 128  # px of disparity per unit of the refinement's input and output


class PasmNetConfig(CostVolumeConfig):
    """`smoothness` weights the disparity smoothness loss, and `regularity` the attention regularisation losses."""

    name: Literal["pasmnet"] = "pasmnet"
    supervised: bool = False
    smoothness: Factor = 0.1
    regularity: Factor = 1


class UNet(nn.Module):
    """An encoder of `widths` and `strides`, and a decoder whose first `skip_count` stages have skip connections."""

    def __init__(
        self, widths: Sequence[int], strides: Sequence[int], decoder_widths: Sequence[int], skip_count: int
    ) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(Conv(a, b, 3, stride), Residual(b))
            for (a, b), stride in zip(pairwise(widths), strides, strict=True)
        )
        skip_widths = [*widths[-3::-1][:skip_count], *[0] * len(decoder_widths)]
        self.up = nn.ModuleList(
            nn.Sequential(Conv(a + skip_width, b, 1), Residual(b))
            for (a, b), skip_width in zip(pairwise([widths[-1], *decoder_widths]), skip_widths, strict=False)
        )
        self.skip_count = skip_count

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs of the encoder stages and of the decoder stages."""
        encoder_outputs, decoder_outputs = [x := stage(x) for stage in self.down], []
        for index, stage in enumerate(self.up):
            x = functional.interpolate(x, scale_factor=2, mode="bilinear")
            decoder_outputs.append(
                x := stage(concatenate_channels(x, encoder_outputs[-3 - index]) if index < self.skip_count else x)
            )
        return encoder_outputs, decoder_outputs


class AttentionBlock(nn.Module):
    """Updates the features and attention scores of both views. Left views come first in the batch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head = nn.Sequential(Conv(width, width), Conv(width, width))
        self.query, self.key = (Conv(width, width, 1, slope=None) for _ in range(2))

    def forward(self, x: Tensor, scores: Tensor | int) -> tuple[Tensor, Tensor]:
        y = self.head(x)
        other_view_keys = self.key(y).roll(len(y) // 2, dims=0)
        return x + y, scores + compute_row_scores(self.query(y) / y.shape[1], other_view_keys)


class PasmNet(EndToEndNetwork):
    size_multiple = 32

    def __init__(self, config: PasmNetConfig) -> None:
        super().__init__()
        w, self.disparity_count, self.config = config.width, config.levels, config
        self.supervised, self.loss_weights, self.pixel_bytes = (
            config.supervised,
            (*_LOSS_WEIGHTS_BY_STRIDE.values(), 1),
            20 * w,
        )
        stage_widths = [4 * w, 3 * w, 2 * w]
        self.features = UNet([3, w, 2 * w, 3 * w, 4 * w, 5 * w, 5 * w], [2] * 5 + [1], stage_widths, 3)
        self.cascade: Any = nn.ModuleList(
            nn.ModuleList(AttentionBlock(width) for _ in range(4)) for width in stage_widths
        )
        self.bridges = nn.ModuleList(Conv(a + b, b, 1) for a, b in pairwise(stage_widths))
        encoder_widths = [2 * w + 1, 2 * w, 3 * w, 4 * w, 5 * w, 5 * w]
        self.refinement = UNet(encoder_widths, [1, 2, 2, 2, 1], [*stage_widths, w, w // 2], 3)
        self.value, self.trust = (
            nn.Sequential(Conv(w // 2, w // 2), Conv(w // 2, 1, slope=None, norm=False)) for _ in range(2)
        )
        # The initial output is the attention's disparity; otherwise the refinement converges to a constant first.
        nn.init.constant_(layers.zero_initialize(self.trust[1]).conv.bias, -4)
        nn.init.constant_(layers.zero_initialize(self.value[1]).conv.bias, 0.2)

    def normalize_image(self, image: Tensor) -> Tensor:
        return normalize_imagenet(image)

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        attentions, disparity = self._run_cascade(left, right, disparity_count)
        coarse = zip(_LOSS_WEIGHTS_BY_STRIDE, attentions, strict=True) if self.training else ()
        return [
            *(resize_bilinear(stride * attention.compute_disparity(), left.shape) for stride, attention in coarse),
            disparity,
        ]

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        if self.supervised:
            return super().compute_loss(batch)
        left, right = self.pad_image(batch.left), self.pad_image(batch.right)
        attentions, disparity = self._run_cascade(left, right, self.disparity_count)
        with torch.autocast(left.device.type, enabled=False):
            valid_mask = resize_bilinear(attentions[-1].compute_valid_mask().float(), left.shape) > 0.5
            loss = compute_photometric_loss(left, warp_to_left(right, disparity), valid_mask)
            loss += self.config.smoothness * compute_smoothness_loss(disparity, left)
            factors = left.new_tensor([1, self.config.regularity, self.config.regularity])
            for (stride, weight), attention in zip(_LOSS_WEIGHTS_BY_STRIDE.items(), attentions, strict=True):
                downsampled = (functional.avg_pool2d(image, stride) for image in (left, right))
                loss += weight * attention.compute_losses(*downsampled) @ factors
        return loss

    def estimate_memory(self, height: int, width: int, disparity_count: int) -> float:
        return height * width * (self.pixel_bytes + 0.7 * width)

    def _run_cascade(self, left: Tensor, right: Tensor, disparity_count: int) -> tuple[list[ParallaxAttention], Tensor]:
        encoder_outputs, decoder_outputs = self.features(torch.cat([left, right]))
        x, attentions = decoder_outputs[0], list[ParallaxAttention]()
        scores: Any = 0
        for stage, stride in enumerate(_LOSS_WEIGHTS_BY_STRIDE):
            if stage:
                x = self.bridges[stage - 1](
                    concatenate_channels(resize_bilinear(x, decoder_outputs[stage].shape), decoder_outputs[stage])
                )
                scores = functional.interpolate(scores[:, None], scale_factor=2, mode="trilinear")[:, 0]
            for block in self.cascade[stage]:
                x, scores = block(x, scores)
            attentions.append(
                ParallaxAttention.from_scores(scores[: len(left)], scores[len(left) :], disparity_count // stride + 1)
            )
        initial_disparity = 4 * fill_invalid_pixels(
            attentions[-1].compute_disparity(), attentions[-1].compute_valid_mask()
        )
        x = self.refinement(
            concatenate_channels(initial_disparity / _DISPARITY_SCALE, encoder_outputs[1][: len(left)])
        )[1][-1]
        refined_disparity, blend_weight = (
            _DISPARITY_SCALE * self.value(x).float().relu(),
            self.trust(x).float().sigmoid(),
        )
        return attentions, torch.lerp(resize_bilinear(initial_disparity, left.shape), refined_disparity, blend_weight)


def compute_photometric_loss(image: Tensor, warped: Tensor, valid_mask: Tensor) -> Tensor:
    """Return a weighted sum of the L1 distance and the structural dissimilarity, averaged over `valid_mask`."""
    gaussian = (torch.arange(-5, 6, device=image.device).square() / (-2 * 1.5**2)).softmax(dim=0)
    moments = concatenate_channels(image, warped, image * image, warped * warped, image * warped)
    for shape in ((11, 1), (1, 11)):
        kernel = gaussian.view(shape).expand(moments.shape[1], 1, *shape)
        moments = functional.conv2d(moments, kernel, padding="same", groups=len(kernel))
    a, b, aa, bb, ab = moments.chunk(5, dim=1)
    similarity = (2 * a * b + 1e-4) * (2 * (ab - a * b) + 9e-4)
    similarity = similarity / ((a * a + b * b + 1e-4) * (aa - a * a + bb - b * b + 9e-4))
    return compute_safe_mean(
        (0.15 * (image - warped).abs() + 0.85 * (1 - similarity) / 2).mean(1, keepdim=True)[valid_mask]
    )


def compute_smoothness_loss(disparity: Tensor, image: Tensor) -> Tensor:
    """Return the mean absolute gradient of a (B, 1, H, W) disparity, with lower weight at edges of `image`."""
    weights = [(-image.diff(dim=axis).abs().mean(1, keepdim=True)).exp() for axis in (2, 3)]
    weighted_gradients = [(disparity.diff(dim=axis).abs() * weights[axis - 2]).sum() for axis in (2, 3)]
    return (weighted_gradients[0] + weighted_gradients[1]) / (weights[0].sum() + weights[1].sum())
