"""Networks that compare small patches: MC-CNN (Žbontar and LeCun, 2016) and Luo et al. (2016).

They are trained on every labelled pixel of a crop at once, so overlapping patches share computation.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.memory import split_range
from pc3d.core.settings import MAX_LAYER_COUNT, Factor, LayerCount, PositiveFactor, Width
from pc3d.stereo.matching.strips import split_into_strips
from pc3d.stereo.nets.base import StereoBatch, StereoNetwork, StereoNetworkConfig, compute_safe_mean
from pc3d.stereo.nets.cost_volumes import build_correlation_volume
from pc3d.stereo.nets.layers import Conv, apply_siamese, build_conv_stack, to_luma

_MIN_DEVIATION = 0.12  # avoids amplifying the noise of a textureless crop
_STRIP_VALUES = 1 << 23  # of one layer's output
_CHUNK_PIXELS = 1 << 13


class PatchNetwork(StereoNetwork):
    """Computes a descriptor for each pixel of both views with `tower`, and compares the descriptors."""

    tower: Any  # a sequence of `Conv`
    colour = learns_occlusions = False

    def compute_costs(self, left: Tensor, right: Tensor, disparity_range: range) -> Tensor:
        """Return the (B, H, W, D) costs, 0-1, of (B, C, H, W) features."""
        raise NotImplementedError

    def normalize_image(self, image: Tensor) -> Tensor:
        image = image if self.colour else to_luma(image)
        deviation, mean = torch.std_mean(image, dim=(1, 2, 3), keepdim=True, correction=0)
        standardised = (image - mean) / deviation.clamp(min=_MIN_DEVIATION)
        return torch.empty_like(standardised, memory_format=torch.channels_last).copy_(standardised)

    def extract_features(self, batch: StereoBatch) -> tuple[Tensor, Tensor]:
        return apply_siamese(self.tower, self.normalize_image(batch.left), self.normalize_image(batch.right))

    def forward(self, left: Tensor, right: Tensor, disparity_range: range) -> Iterator[tuple[slice, Tensor]]:
        """Yield row slices of one pair of (1, 3, H, W) images, each with its (rows, W, D) costs."""
        left, right, (height, width) = (self.normalize_image(left), self.normalize_image(right), left.shape[-2:])
        halo = sum(layer.conv.padding[0] for layer in self.tower)
        max_rows = max(8 * halo, _STRIP_VALUES // (width * self.tower[-1].conv.out_channels))
        chunk_rows = max(2, _CHUNK_PIXELS // width) if left.is_cpu else height
        for strip in split_into_strips(height, math.ceil(height / math.ceil(height / max_rows)), halo):
            left_features, right_features = (
                self.tower(x[:, :, strip.rows_with_halo])[:, :, strip.core_slice] for x in (left, right)
            )
            for rows in split_range(left_features.shape[2], chunk_rows):
                costs = self.compute_costs(left_features[:, :, rows], right_features[:, :, rows], disparity_range)[0]
                yield slice(strip.rows.start + rows.start, strip.rows.start + rows.stop), costs

    def estimate_memory(self, height: int, width: int, disparity_count: int) -> float:
        return 4 * (5 * max(_STRIP_VALUES, 200 * width * 64) + 8 * height * width)


class McCnnFastConfig(StereoNetworkConfig):
    """`offsets` bound the distance in pixels of a negative example from the ground truth; `slack`, of a positive."""

    name: Literal["mc-cnn-fast"] = "mc-cnn-fast"
    width: Width = 64
    layers: LayerCount = 4
    slack: Factor = 1
    offsets: tuple[PositiveFactor, PositiveFactor] = (4, 10)


class McCnnFast(PatchNetwork):
    """Compares unit-length descriptors by their dot product."""

    def __init__(self, config: McCnnFastConfig | McCnnAccurateConfig) -> None:
        super().__init__()
        self.config = config
        self.tower = build_conv_stack([1] + [config.width] * config.layers, norm=False, last_options={"slope": None})

    def compute_costs(self, left: Tensor, right: Tensor, disparity_range: range) -> Tensor:
        left_features, right_features = (functional.normalize(features) for features in (left, right))
        return (1 - build_correlation_volume(left_features, right_features, disparity_range)).clamp_(0, 1)

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        anchor, positive, negative = (functional.normalize(x.float()) for x in self.sample_triplets(batch))
        return compute_safe_mean((0.2 + (anchor * (negative - positive)).sum(dim=1)).relu())

    def sample_triplets(self, batch: StereoBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (N, C) features of labelled left pixels, and of a positive and a negative match of each."""
        left, right = (features.movedim(1, -1).flatten(0, 2) for features in self.extract_features(batch))
        ground_truth, width = batch.ground_truth, batch.ground_truth.shape[-1]
        x, (min_offset, max_offset) = torch.arange(width, device=ground_truth.device), self.config.offsets
        noise = 2 * torch.rand((2, *ground_truth.shape), device=ground_truth.device) - 1
        offsets = noise[0] * self.config.slack, noise[1].sign() * min_offset + noise[1] * (max_offset - min_offset)
        columns = torch.stack([x - ground_truth + offset for offset in offsets]).round()
        pixel_indices = ((columns >= 0) & (columns < width)).all(dim=0).flatten().nonzero()[:, 0]
        match_indices = (columns - x).flatten(1)[:, pixel_indices].long() + pixel_indices
        return left[pixel_indices], right.index_select(0, match_indices[0]), right.index_select(0, match_indices[1])


class McCnnAccurateConfig(StereoNetworkConfig):
    name: Literal["mc-cnn-accurate"] = "mc-cnn-accurate"
    width: Width = 112
    layers: LayerCount = 4
    hidden: tuple[Width, ...] = Field(default=(384,) * 4, min_length=1, max_length=MAX_LAYER_COUNT)
    slack: Factor = 1
    offsets: tuple[PositiveFactor, PositiveFactor] = (4, 10)


class McCnnAccurate(McCnnFast):
    """Predicts the dissimilarity of two descriptors with fully connected layers."""

    def __init__(self, config: McCnnAccurateConfig) -> None:
        super().__init__(config)
        self.tower = build_conv_stack([1] + [config.width] * config.layers, norm=False)
        self.entry = nn.Linear(2 * config.width, config.hidden[0])
        layers = map(nn.Linear, config.hidden, [*config.hidden[1:], 1], strict=True)
        self.decision = nn.Sequential(*(module for layer in layers for module in (nn.ReLU(True), layer)))
        for layer in self.modules():  # without a norm, activations vanish under torch's default initialisation
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def compute_costs(self, left: Tensor, right: Tensor, disparity_range: range) -> Tensor:
        # The first layer is a sum over both views, so each half is computed once for all disparities.
        view_weights = self.entry.weight.chunk(2, dim=1)
        left_features = functional.linear(left.movedim(1, -1), view_weights[0], self.entry.bias)
        right_features = functional.linear(right.movedim(1, -1), view_weights[1])
        logits = [
            self.decision(right_features.roll(disparity, dims=2).add_(left_features)) for disparity in disparity_range
        ]
        return torch.cat(logits, dim=-1).sigmoid_()

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        anchor, *matches = self.sample_triplets(batch)
        positive_logit, negative_logit = (self.decision(self.entry(torch.cat([anchor, x], 1))) for x in matches)
        return (
            compute_safe_mean(functional.softplus(positive_logit))
            + compute_safe_mean(functional.softplus(-negative_logit))
        ) / 2


class LuoConfig(StereoNetworkConfig):
    """`targets` are the target probabilities at 0, 1, 2 ... pixels from the ground truth."""

    name: Literal["luo"] = "luo"
    widths: tuple[Width, ...] = Field(default=(32,) * 3 + (64,) * 6, min_length=1, max_length=MAX_LAYER_COUNT)
    kernel: Literal[3, 5] = 5
    dilations: tuple[Annotated[int, Field(ge=1, le=256)], ...] | None = None
    colour: bool = True
    reach: int = Field(default=100, ge=1, le=10**6)
    targets: tuple[PositiveFactor, ...] = Field(default=(0.5, 0.2, 0.05), min_length=1, max_length=MAX_LAYER_COUNT)

    @model_validator(mode="after")
    def _check_dilation_count(self) -> Self:
        if self.dilations and len(self.dilations) != len(self.widths):
            raise ValueError(f"give as many dilations as widths: got {len(self.dilations)} and {len(self.widths)}")
        return self


class Luo(PatchNetwork):
    """Dot products along the row are the logits of a softmax over the disparities."""

    LOGIT_RANGE = 12.0  # a logit this far below the maximum has cost 1

    def __init__(self, config: LuoConfig) -> None:
        super().__init__()
        self.config, self.colour = config, config.colour
        widths, dilations = config.widths, config.dilations or [1] * len(config.widths)
        layers = zip([3 if config.colour else 1, *widths], widths, dilations, strict=False)
        self.tower = nn.Sequential(
            *(Conv(a, b, config.kernel, dilation=dilation, bias=True) for a, b, dilation in layers)
        )
        self.tower[-1].slope = None
        nn.init.constant_(self.tower[-1].norm.weight, (4 / widths[-1]) ** 0.5)

    def compute_costs(self, left: Tensor, right: Tensor, disparity_range: range) -> Tensor:
        logits = build_correlation_volume(left, right, disparity_range).div_(-self.LOGIT_RANGE)
        return logits.sub_(logits.amin(dim=-1, keepdim=True)).clamp_(max=1)

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        left, right = (features.movedim(1, -1) for features in self.extract_features(batch))
        width, device, targets = left.shape[2], left.device, self.config.targets
        columns = torch.arange(width, device=device)
        right_x = columns - batch.ground_truth[:, 0]
        valid_mask = (right_x >= len(targets)) & (right_x < width - 1 - len(targets))
        # Sample at most a quarter of each row, about the density of lidar ground truth.
        sampled_columns = (valid_mask + torch.rand_like(right_x)).topk(-(-width // 4)).indices[..., None]
        logits = left.take_along_dim(sampled_columns, 2) @ right.mT.contiguous()
        valid_mask = valid_mask.gather(2, sampled_columns[..., 0])
        logits, right_x = logits[valid_mask], right_x.gather(2, sampled_columns[..., 0])[valid_mask][:, None]
        if self.config.reach < width:
            logits = logits.masked_fill((columns - right_x).abs() > self.config.reach, -1e4)
        # The ground truth has subpixel precision, so the targets are interpolated.
        target_columns = right_x.floor() + torch.arange(1 - len(targets), len(targets) + 1, device=device)
        distance, table = (target_columns - right_x).abs(), right_x.new_tensor([*targets, 0, 0])
        target_weights = torch.lerp(table[distance.long()], table[distance.long() + 1], distance.frac())
        log_probabilities = logits.log_softmax(dim=1, dtype=torch.float32).gather(1, target_columns.long())
        return -compute_safe_mean((target_weights * log_probabilities).sum(dim=1) / target_weights.sum(dim=1))
