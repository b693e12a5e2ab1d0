"""The layers that the stereo networks share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.attributes import LUMA_WEIGHTS
from pc3d.ops.convolution import apply_conv_norm

NEGATIVE_SLOPE = 0.1
_IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Conv(nn.Module):
    """A convolution whose output size depends only on its stride, with batch norm and an activation.

    Args:
        slope: the negative slope of the activation, so 0 is ReLU; None for no activation.
        dims: 3 for a cost volume.
        transposed: whether the stride upsamples.
        bias: whether to add a bias; by default only without `norm`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 3,
        stride: int = 1,
        dilation: int = 1,
        *,
        slope: float | None = 0,
        norm: bool = True,
        bias: bool | None = None,
        dims: int = 2,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        padding = (kernel - stride + 1) // 2 if transposed else dilation * (kernel - 1) // 2
        extra_options = {"output_padding": (kernel - stride) % 2} if transposed else {"dilation": dilation}
        conv_class = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
        self.conv = conv_class(
            in_channels,
            out_channels,
            kernel,
            stride,
            padding,
            bias=bias or (bias is None and not norm),
            **extra_options,
        )
        self.norm = getattr(nn, f"BatchNorm{dims}d")(out_channels) if norm else None
        self.slope = slope

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        """Apply the layer to `x`, adding `skip` before the activation."""
        if self.training or torch.is_grad_enabled():
            y = self.conv(x)
            y = y if self.norm is None else self.norm(y)
            y = y if skip is None else y + skip
        else:
            y = apply_conv_norm(x, self.conv, self.norm)
            y = y if skip is None else y.add_(skip)
        if self.slope is None:
            return y
        return functional.leaky_relu_(y, self.slope) if self.slope else y.relu_()


def build_conv_stack(widths: Sequence[int], *, last_options: dict[str, Any] | None = None, **options: Any) -> Any:
    """Return convolutions from each channel count in `widths` to the next. `last_options` apply to the last."""
    *inner, final = pairwise(widths)
    layers = [Conv(*channels, **options) for channels in inner]
    return nn.Sequential(*layers, Conv(*final, **options | (last_options or {})))


class Residual(nn.Module):
    """Two convolutions and a shortcut. With `activate_sum`, an activation follows their sum."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        stride: int = 1,
        dilation: int = 1,
        *,
        activate_sum: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        out_channels = out_channels or in_channels
        self.first = Conv(in_channels, out_channels, 3, stride, dilation, **options)
        options = options if activate_sum else options | {"slope": None}
        self.second = Conv(out_channels, out_channels, 3, 1, dilation, **options)
        changes_shape = stride != 1 or in_channels != out_channels
        self.shortcut = Conv(in_channels, out_channels, 1, slope=None) if changes_shape else nn.Identity()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # Sliced, since with AVX2 torch's gradient of a narrow, strided 1 x 1 convolution can hang.
        skip = self.shortcut(x[..., :: self.stride, :: self.stride])
        return self.second(self.first(x), skip)


class Hourglass(nn.Module):
    """PSMNet's encoder-decoder: two downsamplings and two upsamplings of a volume, with skips at half size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = Conv(width, 2 * width, stride=2, dims=3)
        self.middle = Conv(2 * width, 2 * width, dims=3)
        self.bottom = nn.Sequential(Conv(2 * width, 2 * width, stride=2, dims=3), Conv(2 * width, 2 * width, dims=3))
        self.rise = Conv(2 * width, 2 * width, stride=2, dims=3, transposed=True)
        self.out = Conv(2 * width, width, stride=2, dims=3, transposed=True, slope=None)

    def forward(
        self, x: Tensor, base: Tensor, upward_skip: Tensor | None, downward_skip: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output plus `base`, and the half-size volumes of the encoder and the decoder."""
        descending = self.middle(self.down(x), downward_skip)
        ascending = self.rise(self.bottom(descending), descending if upward_skip is None else upward_skip)
        return self.out(ascending, base), descending, ascending


class Refiner(nn.Module):
    """Adds a residual to a disparity, predicted from the disparity and guide images."""

    def __init__(self, layers: Sequence[nn.Module], width: int, kernel: int = 3) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.residual = zero_initialize(Conv(width, 1, kernel, slope=None, norm=False))

    def forward(self, disparity: Tensor, *guides: Tensor) -> Tensor:
        """Return the refined (B, 1, H, W) disparity. Each guide is (B, C, H, W)."""
        residual = self.residual(self.layers(concatenate_channels(disparity / 32, *guides)))
        return disparity + residual.float()


def zero_initialize(layer: Any) -> Conv:
    """Set the parameters of the convolution in `layer` to zero, and return `layer`."""
    for parameter in layer.conv.parameters():
        nn.init.zeros_(parameter)
    return cast(Conv, layer)


def concatenate_channels(*feature_maps: Tensor) -> Tensor:
    """Concatenate (B, C, H, W) tensors along C, in channels-last memory, for which convolutions are faster."""
    dtype = feature_maps[:2][-1].dtype  # the first may be a disparity, which is never in half precision
    return torch.cat([feature_map.to(dtype).movedim(1, -1) for feature_map in feature_maps], dim=-1).movedim(-1, 1)


def resize_bilinear(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    return functional.interpolate(x, tuple(size[-2:]), mode="bilinear", align_corners=align_corners)


def normalize_imagenet(image: Tensor) -> Tensor:
    """Standardise (B, 3, H, W) RGB in 0-1 with the mean and deviation of ImageNet."""
    mean, deviation = image.new_tensor(_IMAGENET_STATISTICS)[..., None, None]
    return (image - mean) / deviation


def to_luma(image: Tensor) -> Tensor:
    return (image * image.new_tensor(LUMA_WEIGHTS)[:, None, None]).sum(dim=1, keepdim=True)


def apply_siamese(layers: nn.Module, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Apply shared layers to two views. In training they form one batch, to share batch norm statistics."""
    if not layers.training:
        return layers(left), layers(right)
    left_features, right_features = layers(torch.cat([left, right])).chunk(2)
    return left_features, right_features
