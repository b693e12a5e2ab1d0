"""The shared MLP that RandLA-Net is made of: linear, batch norm, LeakyReLU."""

from typing import Any

import torch
from torch import Tensor, nn

from pc3d import ops

NEGATIVE_SLOPE = 0.2


def initialize_weight(in_channels: int, out_channels: int, fan_size: int) -> nn.Parameter:
    """Return an (in_channels, out_channels) matrix from a truncated normal of variance 2 / `fan_size`."""
    std = (2 / fan_size) ** 0.5
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(in_channels, out_channels), 0, std, -2 * std, 2 * std))


class SharedMLP(nn.Module):
    """One layer on (N, in_channels) features. In evaluation its batch norm is a fixed scale and shift."""

    def __init__(self, in_channels: int, out_channels: int, slope: float = NEGATIVE_SLOPE, fan_size: int = 0) -> None:
        super().__init__()
        self.weight = initialize_weight(in_channels, out_channels, fan_size or out_channels)
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.norm = nn.BatchNorm1d(out_channels, eps=1e-6, momentum=0.01)
        self.slope = slope

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return (N, out_channels) features. `residual` is added just before the activation."""
        if self.training:
            return self._apply_batch_norm(ops.dense(x, self.weight, shift=self.bias), residual)
        return ops.dense(x, self.weight, *self._compute_affine(), self.slope, add=residual)

    def fuse_batch_norm(self, sample: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the linear layer with the batch norm folded in.

        In training, `sample` is a subset of the input rows, and provides the batch statistics.
        """
        statistics = None
        if sample is not None:
            mean = sample.mean(dim=0)
            covariance = (sample - mean).T @ (sample - mean) / len(sample)
            variance = (self.weight * (covariance @ self.weight)).sum(dim=0).clamp(min=0)
            statistics = mean @ self.weight + self.bias, variance
            self._update_running_statistics(*statistics)
        scale, shift = self._compute_affine(statistics)
        return self.weight * scale, shift

    def _compute_affine(self, statistics: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        norm, (mean, variance) = self.norm, statistics or self._get_running_statistics()
        scale = norm.weight * torch.rsqrt(variance + norm.eps)
        return scale, torch.addcmul(norm.bias, self.bias - mean, scale)

    def _apply_batch_norm(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        norm = self.norm
        y, mean, variance = ops.batch_norm(x, norm.weight, norm.bias, norm.eps, self.slope, residual)
        self._update_running_statistics(mean, variance)
        return y

    def _get_running_statistics(self) -> tuple[Tensor, Tensor]:
        norm: Any = self.norm
        return norm.running_mean, norm.running_var

    @torch.no_grad()
    def _update_running_statistics(self, *statistics: Tensor) -> None:
        # A cumulative average at first, so that the initial values do not bias a short run.
        batch_count = self.norm.get_buffer("num_batches_tracked").add_(1)
        momentum = batch_count.reciprocal().clamp(min=self.norm.momentum or 0)
        for running, current in zip(self._get_running_statistics(), statistics, strict=True):
            running.lerp_(current.to(running.dtype), momentum)


class FeaturePropagation(SharedMLP):
    """A shared MLP on `[skip, coarse[nearest]]`, which projects `coarse` before upsampling it."""

    def __init__(self, skip_channels: int, coarse_channels: int, out_channels: int) -> None:
        super().__init__(skip_channels + coarse_channels, out_channels, fan_size=skip_channels + coarse_channels)

    def project_coarse(self, coarse: Tensor) -> Tensor:
        """Return the term of the output that depends on `coarse`, one row per coarse point."""
        scale = None if self.training else self._compute_affine()[0]
        return ops.dense(coarse, self.weight[-coarse.shape[1] :], scale)

    def forward(self, skip: Tensor, projected: Tensor, nearest: Tensor) -> Tensor:  # type: ignore[override]
        scale, shift, slope = (None, self.bias, 1.0) if self.training else (*self._compute_affine(), self.slope)
        y = ops.dense(skip, self.weight[: skip.shape[1]], scale, shift, slope, projected, nearest)
        return self._apply_batch_norm(y) if self.training else y
