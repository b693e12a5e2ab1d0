"""Covariance features of each point's neighbourhood, on tensors."""

import torch
from torch import Tensor

from pc3d_kernels.cpu.points.covariance_features import make_eigenvalue_function

_compute_eigen_features = make_eigenvalue_function(torch.sqrt, torch.cos, torch.acos, torch.clamp)


def compute_covariance_features(xyz: Tensor, neighbours: Tensor) -> Tensor:
    """Return (6, N) float32 features of (N, 3) `xyz` with (N, k) indices `neighbours`."""
    offsets = (xyz[neighbours] - xyz[neighbours[:, :1]]).double()
    mean = offsets.mean(dim=1)
    cov = offsets.mT @ offsets / neighbours.shape[1] - mean[:, :, None] * mean[:, None]
    features = _compute_eigen_features(
        cov[:, 0, 0], cov[:, 1, 1], cov[:, 2, 2], cov[:, 0, 1], cov[:, 0, 2], cov[:, 1, 2]
    )
    return torch.stack([*features, -mean[:, 2]]).float()
