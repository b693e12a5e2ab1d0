"""iResNet (Liang et al., 2018): an initial disparity, refined iteratively by feature constancy."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from pc3d.stereo.nets import layers
from pc3d.stereo.nets.base import CostVolumeConfig, EndToEndNetwork
from pc3d.stereo.nets.cost_volumes import build_correlation_volume, warp_to_left
from pc3d.stereo.nets.layers import NEGATIVE_SLOPE, concatenate_channels, resize_bilinear

Conv = partial(layers.Conv, norm=False, slope=NEGATIVE_SLOPE)
_DISPARITY_SCALE = 32  # px of disparity per unit of the layers' inputs and outputs
_INITIAL_RANGE, _REFINEMENT_RANGE = range(-40, 41), range(-20, 21)


class IResNetConfig(CostVolumeConfig):
    """`feature_correlation` and `reconstruction_error` enable the refinement's inputs, for the paper's ablations."""

    name: Literal["iresnet"] = "iresnet"
    iterations: int = Field(default=2, ge=0, le=64)
    feature_correlation: bool = True
    reconstruction_error: bool = True


class Decoder(nn.Module):
    """Each stage doubles the resolution, concatenates a skip and the previous disparity, and predicts a new one."""

    def __init__(self, widths: Sequence[int], skip_widths: Sequence[int]) -> None:
        super().__init__()
        stage_widths = list(zip(pairwise(widths), skip_widths, strict=True))
        self.heads = nn.ModuleList(layers.zero_initialize(Conv(width, 1, slope=None)) for width in widths)
        self.up = nn.ModuleList(Conv(a, b, 4, 2, transposed=True) for (a, b), _ in stage_widths)
        self.lift = nn.ModuleList(Conv(1, 1, 4, 2, transposed=True, slope=None) for _ in stage_widths)
        self.fuse = nn.ModuleList(Conv(b + 1 + skip, b, slope=None) for (_, b), skip in stage_widths)

    def forward(self, x: Tensor, skips: Sequence[Tensor]) -> list[Tensor]:
        disparities = [self.heads[0](x)]
        for index, skip in enumerate(skips):
            x = self.fuse[index](concatenate_channels(self.lift[index](disparities[-1]), self.up[index](x), skip))
            disparities.append(self.heads[index + 1](x))
        return [_DISPARITY_SCALE * disparity.float() for disparity in disparities]


class Refinement(nn.Module):
    """DRS-net, which predicts disparity residuals from coarse to fine."""

    def __init__(self, config: IResNetConfig) -> None:
        super().__init__()
        w, self.config = config.width, config
        self.narrow = Conv(2 * w, w // 2) if config.feature_correlation else None
        self.entry = Conv(w + 1 + w * config.reconstruction_error, w)
        self.down = Conv(w, 2 * w, 3, 2)
        self.middle = Conv(2 * w + len(_REFINEMENT_RANGE) * config.feature_correlation, 2 * w)
        self.bottom = nn.Sequential(Conv(2 * w, 4 * w, 3, 2), Conv(4 * w, 4 * w))
        self.decoder = Decoder([4 * w, 2 * w, w], [2 * w, w])

    def correlate_views(self, left: Tensor, right: Tensor) -> list[Tensor]:
        """Return the correlation of half-size features, which is the same in every iteration, if it is enabled."""
        return [_correlate_features(self.narrow(left), self.narrow(right), _REFINEMENT_RANGE)] if self.narrow else []

    def forward(self, disparity: Tensor, left: Tensor, right: Tensor, correlations: list[Tensor]) -> list[Tensor]:
        inputs = [disparity / _DISPARITY_SCALE, left]
        inputs += [(left - warp_to_left(right, disparity)).abs()] if self.config.reconstruction_error else []
        full_size = self.entry(concatenate_channels(*inputs))
        half_size = self.middle(concatenate_channels(self.down(full_size), *correlations))
        return [residual / 8 for residual in self.decoder(self.bottom(half_size), [half_size, full_size])]


class IResNet(EndToEndNetwork):
    size_multiple = 64

    def __init__(self, config: IResNetConfig) -> None:
        super().__init__()
        w, self.disparity_count, self.iterations = config.width, config.levels, config.iterations
        self.pixel_bytes = 45 * w + 300
        self.loss_weights = (0.1,) * 6 + (1,) + (0.2, 0.2, 1) * config.iterations
        self.first, self.second = Conv(3, 2 * w, 7, 2), Conv(2 * w, 4 * w, 5, 2)
        self.first_up, self.second_up = (Conv(2 * w, w, 4, 2, transposed=True), Conv(4 * w, w, 8, 4, transposed=True))
        self.merge, self.redirect = Conv(2 * w, w, 1), Conv(4 * w, 2 * w, 1)
        widths = [len(_INITIAL_RANGE) + 2 * w, 8 * w, 16 * w, 16 * w, 32 * w]
        self.encoder = nn.ModuleList(
            nn.Sequential(Conv(a, b, kernel, 2), Conv(b, b))
            for (a, b), kernel in zip(pairwise(widths), (5, 3, 3, 3), strict=True)
        )
        self.decoder = Decoder([n * w for n in (32, 16, 8, 4, 2, 1, 1)], [n * w for n in (16, 16, 8, 4, 2, 1)])
        self.refinement = Refinement(config) if config.iterations else None
        for layer in self.modules():  # without a norm, activations vanish under torch's default initialisation
            if isinstance(layer, layers.Conv) and layer.slope is not None:
                nn.init.kaiming_normal_(layer.conv.weight, NEGATIVE_SLOPE)

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        (full_size, half_size, quarter_size), right_features = (
            self._extract_stem_features(left),
            self._extract_stem_features(right),
        )
        x = concatenate_channels(
            _correlate_features(quarter_size, right_features[2], _INITIAL_RANGE), self.redirect(quarter_size)
        )
        skips = [full_size, half_size, quarter_size]
        for stage in self.encoder:
            skips.append(x := stage(x))
        disparities = self.decoder(x, skips[-2::-1])
        disparities = [
            resize_bilinear(output, left.shape) for output in (disparities if self.training else disparities[-1:])
        ]
        if self.refinement:
            correlations = self.refinement.correlate_views(half_size, right_features[1])
            for _ in range(self.iterations):
                residuals = self.refinement(disparities[-1].detach(), full_size, right_features[0], correlations)
                disparities += [disparities[-1] + resize_bilinear(output, left.shape) for output in residuals]
        return disparities if self.training else [disparities[-1].relu()]

    def _extract_stem_features(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        quarter_size = self.second(half_size := self.first(image))
        return (
            self.merge(concatenate_channels(self.first_up(half_size), self.second_up(quarter_size))),
            half_size,
            quarter_size,
        )


def _correlate_features(left: Tensor, right: Tensor, disparity_range: range) -> Tensor:
    return functional.leaky_relu(
        build_correlation_volume(left, right, disparity_range).movedim(-1, 1) / left.shape[1], NEGATIVE_SLOPE
    )
