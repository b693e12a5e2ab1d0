"""PSMNet (Chang and Chen, 2018): pyramid-pooled features, and three stacked hourglasses."""

from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.settings import MAX_LAYER_COUNT, PositiveFactor
from pc3d.stereo.nets.base import CostVolumeConfig, EndToEndNetwork
from pc3d.stereo.nets.cost_volumes import build_concatenation_volume, compute_soft_argmax
from pc3d.stereo.nets.layers import (
    Conv,
    Hourglass,
    Residual,
    apply_siamese,
    build_conv_stack,
    concatenate_channels,
    normalize_imagenet,
    resize_bilinear,
)

_POOL_SIZES = (8, 16, 32, 64)
_BlockCount = Annotated[int, Field(ge=0, le=MAX_LAYER_COUNT)]


class StackedHourglassConfig(CostVolumeConfig):
    """`blocks` are the residual block counts of the four feature stages."""

    blocks: tuple[_BlockCount, _BlockCount, _BlockCount, _BlockCount] = (3, 16, 3, 3)


class PsmNetConfig(StackedHourglassConfig):
    """The 2018 weights were trained with `align_corners`, and the Scene Flow set of them needs a `scale`."""

    name: Literal["psmnet"] = "psmnet"
    align_corners: bool = False
    scale: PositiveFactor = 1


class PyramidFeatures(nn.Module):
    """Four stages at half size and three at quarter size, followed by spatial pyramid pooling."""

    def __init__(self, config: StackedHourglassConfig, align_corners: bool = False) -> None:
        super().__init__()

        def build_stage(
            in_channels: int, out_channels: int, block_count: int, stride: int, dilation: int
        ) -> nn.Sequential:
            later_blocks = (
                Residual(out_channels, dilation=dilation, activate_sum=False) for _ in range(block_count - 1)
            )
            return nn.Sequential(
                Residual(in_channels, out_channels, stride, dilation, activate_sum=False), *later_blocks
            )

        w, self.align_corners = config.width, align_corners
        self.widths = [w, w, w, w, 2 * w, 4 * w, 4 * w]
        stage_arguments = self.widths[2:-1], self.widths[3:], config.blocks, (1, 2, 1, 1), (1, 1, 1, 2)
        self.stages = nn.ModuleList(
            [Conv(3, w, 3, 2), Conv(w, w), Conv(w, w), *map(build_stage, *stage_arguments, strict=True)]
        )
        self.branches = nn.ModuleList(Conv(4 * w, w, 1) for _ in _POOL_SIZES)
        self.fusion = build_conv_stack(
            [10 * w, 4 * w, w], last_options={"kernel": 1, "slope": None, "norm": False, "bias": False}
        )

    def forward(self, x: Tensor) -> Tensor:
        for stage in self.stages[:5]:
            x = stage(x)
        return self.apply_pyramid_pooling(x, self.stages[6](self.stages[5](x)))

    def apply_pyramid_pooling(self, early_features: Tensor, late_features: Tensor) -> Tensor:
        height, width = late_features.shape[-2:]
        pooled = (functional.avg_pool2d(late_features, (min(size, height), min(size, width))) for size in _POOL_SIZES)
        context = (branch(x) for branch, x in zip(self.branches, pooled, strict=True))
        context = (resize_bilinear(x, late_features.shape, self.align_corners) for x in context)
        return self.fusion(concatenate_channels(early_features, late_features, *context))


class StackedHourglass(EndToEndNetwork):
    """The cost volume, hourglasses and disparity regression of PSMNet, on any `features`."""

    size_multiple = 16
    loss_weights: tuple[float, ...] = (0.5, 0.7, 1)

    def __init__(self, config: StackedHourglassConfig, features: PyramidFeatures) -> None:
        super().__init__()
        w, self.disparity_count, self.features = config.width, config.levels, features
        self.pixel_bytes, self.voxel_bytes = 10 * w, 0.3 * w
        self.entry = build_conv_stack([2 * w, w, w], dims=3)
        self.residual = Residual(w, activate_sum=False, dims=3)
        self.hourglasses = nn.ModuleList(Hourglass(w) for _ in range(3))
        head_options = {"slope": None, "norm": False, "bias": False}
        self.heads = nn.ModuleList(build_conv_stack([w, w, 1], dims=3, last_options=head_options) for _ in range(3))

    def normalize_image(self, image: Tensor) -> Tensor:
        return normalize_imagenet(image)

    def compute_penalty(self, error: Tensor) -> Tensor:
        return functional.smooth_l1_loss(error, 0 * error.detach(), reduction="none")

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        x = build_concatenation_volume(*apply_siamese(self.features, left, right), disparity_count // 4)
        for layer in (*self.entry, self.residual):  # one by one, so that each input is freed
            x = layer(x)
        base = x
        first_descending, ascending, scores = None, None, list[Tensor]()
        for hourglass, head in zip(self.hourglasses, self.heads, strict=True):
            x, descending, ascending = hourglass(x, base, first_descending, ascending)
            first_descending = descending if first_descending is None else first_descending
            scores.append(head(x)[:, 0] + (scores[-1] if scores else 0))
        del x, base
        size = disparity_count, left.shape[-2], left.shape[-1]
        output_scores = scores if self.training else scores[-1:]
        return [compute_soft_argmax(stage_scores, size, self.features.align_corners) for stage_scores in output_scores]


class PsmNet(StackedHourglass):
    def __init__(self, config: PsmNetConfig) -> None:
        super().__init__(config, PyramidFeatures(config, config.align_corners))
        self.scale = config.scale

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        return [self.scale * disparity for disparity in super().predict_stages(left, right, disparity_count)]
