"""The learned samplers of RandLA-Net's study. None scales to large clouds, as the study found.

Each takes (N, 3) positions and (N, C) features, and keeps `count` points.
"""

import numpy as np
import torch
from torch import Tensor, nn

from pc3d import ops


def _build_mlp(in_channels: int, width: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(), nn.Linear(width, out_channels))


class GeneratorSampler(nn.Module):
    """Dovrat et al. (2019): generates a small point set, then matches it to input points."""

    def __init__(self, channels: int, count: int, width: int = 64) -> None:
        super().__init__()
        self.describe, self.generate = (_build_mlp(3 + channels, width, width), _build_mlp(width, width, 3 * count))

    def forward(self, xyz: Tensor, features: Tensor) -> Tensor:
        """Return (count, 3) generated points."""
        return self.generate(self.describe(torch.cat([xyz, features], 1)).amax(dim=0)).view(-1, 3)

    @staticmethod
    def compute_loss(generated: Tensor, xyz: Tensor) -> Tensor:
        """Return the symmetric Chamfer distance, in squared units, between `generated` and `xyz`."""
        forward_offsets = xyz[ops.knn(xyz, generated.detach(), 1).indices[:, 0]] - generated
        backward_offsets = generated[ops.knn(generated.detach(), xyz, 1).indices[:, 0]] - xyz
        return forward_offsets.square().sum(dim=1).mean() + backward_offsets.square().sum(dim=1).mean()

    @staticmethod
    def select_indices(generated: Tensor, xyz: Tensor) -> Tensor:
        """Return the indices of the nearest input points. Farthest point sampling replaces duplicates."""
        nearest = ops.knn(xyz, generated.detach(), 1).indices[:, 0].unique().cpu().numpy()
        farthest = ops.farthest_point_sample(xyz, len(xyz) // len(generated), int(nearest[0]))
        indices = np.concatenate([nearest, farthest[~np.isin(farthest, nearest)]])[: len(generated)]
        return torch.from_numpy(indices).to(xyz.device)


class RelaxedSampler(nn.Module):
    """Continuous relaxation (Abid et al., 2019): each output is a convex combination of all inputs."""

    def __init__(self, channels: int, count: int, width: int = 64) -> None:
        super().__init__()
        self.scores = _build_mlp(3 + channels, width, count)

    def forward(self, xyz: Tensor, features: Tensor, temperature: float = 0.5) -> tuple[Tensor, Tensor]:
        """Return (count, 3) positions and (count, C) features. Training adds Gumbel noise to the weights."""
        scores = self.scores(torch.cat([xyz, features], 1)).T
        weights = ((scores + _sample_gumbel_noise(scores) if self.training else scores) / temperature).softmax(dim=1)
        return weights @ xyz, weights @ features


class PolicySampler(nn.Module):
    """Samples points sequentially by learned scores, and is trained with REINFORCE (Williams, 1992)."""

    def __init__(self, channels: int, count: int, width: int = 64) -> None:
        super().__init__()
        self.scores, self.count = _build_mlp(3 + channels, width, 1), count

    def forward(self, xyz: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return (count,) point indices, and the log probability of sampling them in this order."""
        scores = self.scores(torch.cat([xyz, features], 1))[:, 0]
        # Sorting scores with Gumbel noise samples without replacement.
        order = (scores + _sample_gumbel_noise(scores) if self.training else scores).argsort()
        log_probabilities = scores[order] - scores[order].logcumsumexp(dim=0)
        return order[-self.count :].flip(0), log_probabilities[-self.count :].sum()

    @staticmethod
    def compute_loss(log_probability: Tensor, advantage: float) -> Tensor:
        """Return the policy gradient loss. `advantage` is the reward minus its baseline."""
        return -advantage * log_probability


def _sample_gumbel_noise(template: Tensor) -> Tensor:
    return -torch.empty_like(template).exponential_().clamp(min=1e-20).log()
