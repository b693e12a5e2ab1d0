"""GC-Net (Kendall et al., 2017): a 3D encoder and decoder over a volume of paired features."""

from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from pc3d.stereo.nets.base import CostVolumeConfig, EndToEndNetwork
from pc3d.stereo.nets.cost_volumes import build_concatenation_volume, compute_soft_argmax
from pc3d.stereo.nets.layers import Conv, Residual, apply_siamese, build_conv_stack


class GcNetConfig(CostVolumeConfig):
    name: Literal["gc-net"] = "gc-net"


class GcNet(EndToEndNetwork):
    size_multiple = 32

    def __init__(self, config: GcNetConfig) -> None:
        super().__init__()
        w, self.disparity_count = config.width, config.levels
        self.pixel_bytes, self.voxel_bytes = 10 * w, 3.2 * w
        self.features = nn.Sequential(
            Conv(3, w, 5, 2, bias=True),
            *(Residual(w, activate_sum=False, bias=True) for _ in range(8)),
            Conv(w, w, slope=None, norm=False),
        )
        encoder_widths, skip_widths = [2 * w, 2 * w, 2 * w, 2 * w, 4 * w], [w, 2 * w, 2 * w, 2 * w, 4 * w]
        self.down = nn.ModuleList(Conv(a, b, 3, 2, dims=3, bias=True) for a, b in pairwise(encoder_widths))
        self.across = nn.ModuleList(
            build_conv_stack([a, b, b], dims=3, bias=True) for a, b in zip(encoder_widths, skip_widths, strict=True)
        )
        self.up = nn.ModuleList(
            Conv(a, b, 3, 2, dims=3, transposed=True, bias=True) for a, b in pairwise(skip_widths[::-1])
        )
        self.cost = Conv(w, 1, 3, 2, dims=3, transposed=True, slope=None, norm=False)

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        x = build_concatenation_volume(*apply_siamese(self.features, left, right), disparity_count // 2)
        skips = [self.across[0](x)]
        for downsample, skip_layers in zip(self.down, self.across[1:], strict=True):
            skips.append(skip_layers(x := downsample(x)))
        x = skips.pop()
        for upsample in self.up:
            x = upsample(x) + skips.pop()
        return [compute_soft_argmax(-self.cost(x)[:, 0])]
