"""The architecture of `accurate`, original to pc3d: a U-Net selects among candidate disparities.

The candidates come from census-SGM, from Luo's network, and from SGM on both their costs, at the pixel and its
neighbours. The three matchers fail at different pixels, and a neighbour's candidate moves an edge or fills a hole.
"""

from itertools import pairwise
from typing import Literal, Self

import cv2
import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.settings import Width
from pc3d.stereo.disparity import Match
from pc3d.stereo.io.images import StereoPair
from pc3d.stereo.matching.plane_fitting import slanted_plane
from pc3d.stereo.matching.strips import split_into_strips
from pc3d.stereo.nets.architectures.patch_networks import Luo, LuoConfig
from pc3d.stereo.nets.base import StereoBatch, compute_safe_mean
from pc3d.stereo.nets.candidates import CANDIDATE_OFFSETS, FEATURE_CHANNELS, DisparityCandidates
from pc3d.stereo.nets.layers import Conv, to_luma, zero_initialize
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import candidates as kernels

_STRIP_PIXELS, _STRIP_HALO = 1 << 20, 64
_FEATURE_CHUNK_ROWS = 16
_CONFIDENCE_EXPONENT = 8  # tuned on KITTI 2012 and Middlebury 2003-2006


class SelectorConfig(LuoConfig):
    """`scales` are the U-Net's widths. With `frozen`, the patch network that computes the costs is not trained."""

    name: Literal["selector"] = "selector"  # type: ignore[assignment]
    scales: tuple[Width, ...] = Field(default=(32, 32, 48, 64, 64), min_length=2, max_length=16)
    frozen: bool = False


class Selector(Luo):
    LOGIT_RANGE = 20.0
    learns_occlusions = True  # a neighbour's candidate can be correct where no cost is

    def __init__(self, config: SelectorConfig) -> None:
        super().__init__(config)
        widths, self.frozen = config.scales, config.frozen
        self.tower.requires_grad_(not config.frozen)
        self.entry = Conv(FEATURE_CHANNELS, widths[0], 1, norm=False)
        self.down = nn.ModuleList(nn.Sequential(Conv(a, b, 3, 2), Conv(b, b)) for a, b in pairwise(widths))
        self.narrow = nn.ModuleList(Conv(b, a, 1, slope=None, norm=False) for a, b in pairwise(widths))
        self.up = nn.ModuleList(Conv(width, width, norm=n > 0) for n, width in enumerate(widths[:-1]))
        self.head = zero_initialize(Conv(widths[0], len(CANDIDATE_OFFSETS) + 1, slope=None, norm=False))
        self.direct = zero_initialize(Conv(FEATURE_CHANNELS, len(CANDIDATE_OFFSETS) + 1, 1, slope=None, norm=False))
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tower.train(mode and not self.frozen)
        return self

    def score_candidates(self, x: Tensor, direct: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, H, W, K) logits and a (B, H, W) correction in pixels, from the outputs of `entry` and `direct`."""
        skips = [x, *(x := stage(x) for stage in self.down)]
        for narrow, up, skip in reversed(list(zip(self.narrow, self.up, skips, strict=False))):
            x = functional.interpolate(narrow(x), scale_factor=2)[..., : skip.shape[2], : skip.shape[3]]
            x = up(x + skip)
        out = self.head(x, direct).movedim(1, -1).float()
        return out[..., 1:], out[..., 0].tanh()

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        ground_truth = batch.ground_truth[:, 0]
        disparity_range = range(-8, int(ground_truth.nan_to_num().max()) // 32 * 32 + 56)
        with torch.no_grad():
            costs = _quantize_to_uint8(self.compute_costs(*self.extract_features(batch), disparity_range))
            views = (_quantize_to_uint8(to_luma(image.float()))[:, 0] for image in (batch.left, batch.right))
            crops = (StereoPair(left, right, "a crop") for left, right in zip(*views, strict=True))
            candidates = [
                DisparityCandidates.from_costs(pair, disparity_range, pair_costs)[0:None]
                for pair, pair_costs in zip(crops, costs, strict=True)
            ]
            disparities, features = (
                torch.from_numpy(np.stack(arrays)).to(ground_truth.device) for arrays in zip(*candidates, strict=True)
            )
        features = features.movedim(-1, 1)
        logits, correction = self.score_candidates(self.entry(features), self.direct(features))
        valid_mask = ground_truth.isfinite()
        errors, log_probabilities = (
            (disparities - ground_truth[..., None])[valid_mask],
            logits[valid_mask].log_softmax(dim=1),
        )
        # Any candidate near the ground truth counts. The heavy tail gives a gradient even if all are wrong.
        selection_loss = -(log_probabilities - (1 + (errors / 1.2).square()).log() * 1.5).logsumexp(dim=1)
        cluster_weights = (log_probabilities.exp() + 1e-4) * (errors.abs() < kernels.CLUSTER_RADIUS)
        residual = (cluster_weights * errors).sum(dim=1) / (cluster_weights.sum(dim=1) + 1e-9) + correction[valid_mask]
        loss = compute_safe_mean(selection_loss) + compute_safe_mean(residual.abs() * (cluster_weights.sum(dim=1) > 0))
        return loss if self.frozen else loss + super().compute_loss(batch)

    def select_disparity(self, pair: StereoPair, left: Tensor, right: Tensor, disparity_range: range) -> np.ndarray:
        """Return (2, H, W) float32: the disparity, and its selection probability, 0 where a plane replaced it."""
        width, height = pair.size
        costs = np.empty((height, width, len(disparity_range)), np.uint8)
        for rows, chunk in self(left, right, disparity_range):
            costs[rows] = _quantize_to_uint8(chunk)
        candidates, selection = (
            DisparityCandidates.from_costs(pair, disparity_range, costs),
            np.empty((2, height, width), "f4"),
        )
        for strip in split_into_strips(height, max(_STRIP_PIXELS // width // 16, 16) * 16, _STRIP_HALO):
            disparities, *projections = self._project_features(candidates, strip.rows_with_halo)
            logits, correction = (output[0, strip.core_slice] for output in self.score_candidates(*projections))
            probabilities = logits.softmax(dim=-1).cpu().numpy()
            run_in_parallel(
                kernels.select_candidates,
                len(probabilities),
                disparities[strip.core_slice],
                probabilities,
                selection[:, strip.rows],
            )
            selection[0, strip.rows] += correction.cpu().numpy()
        # Slanted planes replace the disparities that were selected with low probability.
        selected = Match(cv2.medianBlur(selection[0], 5), selection[1] ** _CONFIDENCE_EXPONENT)
        smoothed = slanted_plane(selected, pair.grey[0])
        return np.stack([smoothed.disparity, selection[1] * (smoothed.confidence > 0)])

    def _project_features(self, candidates: DisparityCandidates, rows: slice) -> tuple[np.ndarray, Tensor, Tensor]:
        """Return the candidates and the outputs of `entry` and `direct`, in chunks because the features are large."""
        disparity_chunks, entry_outputs, direct_outputs = [], [], []
        for start in range(rows.start, rows.stop, _FEATURE_CHUNK_ROWS):
            disparities, features = candidates[start : min(start + _FEATURE_CHUNK_ROWS, rows.stop)]
            x = torch.from_numpy(features).to(self.entry.conv.weight.device)[None].movedim(-1, 1)
            disparity_chunks.append(disparities)
            entry_outputs.append(self.entry(x))
            direct_outputs.append(self.direct(x))
        return np.concatenate(disparity_chunks), torch.cat(entry_outputs, dim=2), torch.cat(direct_outputs, dim=2)

    def estimate_memory(self, height: int, width: int, disparity_count: int) -> float:
        strip_pixels = min(height * width, 1.5 * _STRIP_PIXELS + 300 * width)
        return (
            super().estimate_memory(height, width, disparity_count)
            + height * width * (disparity_count + 200)
            + 1200 * strip_pixels
        )


def _quantize_to_uint8(values: Tensor) -> np.ndarray:
    """Map `values` in 0-1 to a uint8 array, 0-255."""
    return values.float().mul(255).add_(0.5).byte().contiguous().cpu().numpy()
