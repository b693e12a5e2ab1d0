"""StereoNet (Khamis et al., 2018): a very coarse match, refined at each doubling of its size."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from pc3d.stereo.nets.base import CostVolumeConfig, EndToEndNetwork
from pc3d.stereo.nets.cost_volumes import build_difference_volume, compute_soft_argmax
from pc3d.stereo.nets.layers import Conv, Refiner, Residual, apply_siamese, build_conv_stack, resize_bilinear

_SLOPE = 0.2
_DILATIONS = (1, 2, 4, 8, 1, 1)


class StereoNetConfig(CostVolumeConfig):
    name: Literal["stereonet"] = "stereonet"
    halvings: Literal[2, 3, 4] = 3


class StereoNet(EndToEndNetwork):
    def __init__(self, config: StereoNetConfig) -> None:
        super().__init__()
        w, halvings, self.disparity_count = config.width, config.halvings, config.levels
        self.size_multiple, self.loss_weights = 2**halvings, (1,) * (halvings + 1)
        self.pixel_bytes, self.voxel_bytes = 20 * w, 16 * w / 8**halvings

        def build_refiner() -> Refiner:
            blocks = (Residual(w, dilation=dilation, slope=_SLOPE, bias=True) for dilation in _DILATIONS)
            return Refiner([Conv(4, w, slope=_SLOPE, bias=True), *blocks], w)

        self.features = nn.Sequential(
            *build_conv_stack([3] + [w] * halvings, kernel=5, stride=2, slope=None, norm=False),
            *(Residual(w, slope=_SLOPE, bias=True) for _ in range(6)),
            Conv(w, w, slope=None, norm=False),
        )
        head_options = {"slope": None, "norm": False}
        self.cost = build_conv_stack([w] * 5 + [1], dims=3, slope=_SLOPE, bias=True, last_options=head_options)
        self.refiners = nn.ModuleList(build_refiner() for _ in range(halvings))

    def compute_penalty(self, error: Tensor) -> Tensor:
        return ((error / 2).square() + 1).sqrt() - 1

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        volume = build_difference_volume(
            *apply_siamese(self.features, left, right), disparity_count // self.size_multiple
        )
        disparities, scale = ([self.size_multiple * compute_soft_argmax(-self.cost(volume)[:, 0])], self.size_multiple)
        for refiner in self.refiners:
            guide = functional.avg_pool2d(left, scale := scale // 2)
            disparities.append(refiner(resize_bilinear(disparities[-1], guide.shape), guide).relu())
        return [resize_bilinear(disparity, left.shape) for disparity in disparities]
