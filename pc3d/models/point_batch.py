"""A training batch: the network's input for several concatenated crops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pc3d import ops


class PointBatch(NamedTuple):
    """The arguments of `RandLANet.forward`."""

    xyz: Tensor
    features: Tensor
    pyramid: ops.Pyramid

    def to(self, device: torch.device) -> PointBatch:
        return PointBatch(self.xyz.to(device), self.features.to(device), self.pyramid.to(device))

    def rotate_90_degrees(self, turn_count: int) -> PointBatch:
        """Rotate about z, which keeps the grid, the neighbours and every feature but "xyz"."""
        if not turn_count:
            return self

        def rotate_xyz(xyz: Tensor) -> Tensor:
            x, y, z = xyz.unbind(1)
            for _ in range(turn_count):
                x, y = -y, x
            return torch.stack([x, y, z], dim=1)

        levels = tuple(level._replace(xyz=rotate_xyz(level.xyz)) for level in self.pyramid.levels)
        return PointBatch(rotate_xyz(self.xyz), self.features, self.pyramid._replace(levels=levels))

    @staticmethod
    def concatenate(batches: Sequence[PointBatch]) -> PointBatch:
        xyz, features, pyramids = zip(*batches, strict=True)
        return PointBatch(torch.cat(xyz), torch.cat(features), ops.Pyramid.concatenate(pyramids))
