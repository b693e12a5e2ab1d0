"""The input features that a model can ask for by name.

All but "xyz" are invariant to translation and to rotation about z, and need no sensor position.
Lengths are measured in voxels, so that one definition serves rooms and landscapes.
Stored models depend on these definitions: a change needs a new name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pc3d import ops
from pc3d.core.attributes import TEXTURE_COLUMNS
from pc3d.models.features.height import compute_height_features
from pc3d.models.features.terrain import compute_terrain_height
from pc3d.models.voxelization import VoxelSet, compute_luma
from pc3d.ops.backend import allocate_matrix
from pc3d.ops.covariance_features import compute_covariance_features
from pc3d.ops.tensors import Indices, split_into_blocks, take_rows

FeatureName = Literal[
    "xyz", "height", "terrain", "shape", "wide-shape", "roughness", "intensity", "returns",
    "remission", "colour", "texture", "rgb",
]  # fmt: skip


class FeatureContext:
    """What features are computed from. They are computed for one block at a time, on demand."""

    def __init__(self, voxels: VoxelSet, grid_size: float, pyramid: ops.Pyramid, intensity_mean: float) -> None:
        self.voxels, self.grid_size, self.intensity_mean = voxels, grid_size, intensity_mean
        self.order, self.levels = pyramid
        self._coarse_shapes: dict[int, Tensor] = {}

    def compute_features(self, names: Sequence[FeatureName], indices: Indices) -> Tensor:
        """Return the (n, channels) float32 features of some points of the pyramid's first level."""
        block = FeatureBlock(self, indices, self.voxels.select_voxels(self.order[indices]))
        parts = [part.float() for name in names for part in FEATURES[name].compute(block)]
        template = parts[0].new_empty(0, sum(FEATURES[name].channels for name in names))
        return torch.column_stack(parts, out=allocate_matrix(template, len(block.voxels)))

    def compute_shape_features(self, depth: int, indices: Indices) -> Tensor:
        """Return the neighbourhood shapes at level `depth`; each level is twice as wide."""
        level, size = self.levels[min(depth, len(self.levels) - 1)], self.grid_size * 2**depth
        if depth == 0:
            return _compute_level_shapes(level, indices, size)
        if depth not in self._coarse_shapes:
            self._coarse_shapes[depth] = torch.cat(
                [_compute_level_shapes(level, rows, size) for rows in split_into_blocks(level.xyz)]
            )
        for finer_level in self.levels[: min(depth, len(self.levels) - 1)]:
            indices = take_rows(finer_level.nearest, indices)
        return take_rows(self._coarse_shapes[depth], indices)

    @cached_property
    def roughness(self) -> Tensor:
        """(N, 2) for the first level: the log spread of z in a voxel, and whether there is any."""
        spread = take_rows(self.voxels.attributes["relief"], self.order).sqrt() / self.grid_size
        is_known = (spread * 500).clamp(max=1)  # a voxel of one point has no spread
        return torch.column_stack([((spread + 0.01).log() + 3) * is_known, is_known])


class FeatureBlock(NamedTuple):
    """Some voxels, and their indices in the first level of the pyramid."""

    context: FeatureContext
    indices: Indices
    voxels: VoxelSet


@dataclass(frozen=True)
class Feature:
    """How one feature is computed.

    Attributes:
        compute: Returns a block's (n,) or (n, c) tensors, with `channels` columns in all.
        attribute: The attribute of `PointSet` that it needs.
        compute_global: For a feature that needs the whole cloud, and so comes before tiling. Given
            positions, the voxel size and an origin, it returns the attribute of the feature's name.
    """

    channels: int
    compute: Callable[[FeatureBlock], list[Tensor]]
    attribute: str | None = None
    compute_global: Callable[[Tensor, float, np.ndarray], Tensor] | None = None


def _compute_level_shapes(level: ops.PyramidLevel, indices: Indices, voxel_size: float) -> Tensor:
    features = compute_covariance_features(level.xyz, take_rows(level.neighbours, indices))
    largest, middle, smallest, vertical, verticality, height = features
    ratios = [middle / largest, smallest / largest, vertical / largest]
    log_extent = (largest / voxel_size + 0.1).log()
    log_thickness = (smallest / voxel_size + 0.02).log() / 2
    return torch.stack([*ratios, verticality, height / largest, log_extent, log_thickness], dim=1)


def _compute_shapes(block: FeatureBlock, depths: Sequence[int]) -> list[Tensor]:
    return [block.context.compute_shape_features(depth, block.indices) for depth in depths]


def _get_attribute(block: FeatureBlock, name: str) -> list[Tensor]:
    return [block.voxels.attributes[name]]


def _encode_terrain(block: FeatureBlock) -> list[Tensor]:
    """Return three ramps of the height, each steep where the previous one is flat."""
    heights = block.voxels.attributes["terrain"]
    return [2 * (heights / scale - 1).tanh() for scale in (0.4, 1.6, 6)]


def _compute_roughness(block: FeatureBlock) -> list[Tensor]:
    """Grass and paving differ by millimetres, which a voxel's centroid hides."""
    roughness = block.context.roughness
    neighbours = take_rows(block.context.levels[0].neighbours, block.indices)
    sums = torch.nn.functional.embedding_bag(neighbours, roughness, mode="sum")  # "mean" is far slower
    mean, known_fraction = sums.T / neighbours.shape[1]
    return [take_rows(roughness, block.indices), mean / (known_fraction + 0.05), known_fraction]


def _encode_intensity(block: FeatureBlock) -> list[Tensor]:
    intensity = block.voxels.attributes["intensity"]
    is_known = intensity.isfinite()
    return [(1.2 * (intensity / block.context.intensity_mean - 1)).where(is_known, 0), is_known]


def _encode_remission(block: FeatureBlock) -> list[Tensor]:
    return [block.voxels.attributes["intensity"].nan_to_num()]


def _encode_returns(block: FeatureBlock) -> list[Tensor]:
    """Pulses pass through foliage, and stop at roofs, cars and the ground."""
    returns = block.voxels.attributes["returns"]
    return [2 * returns.nan_to_num(), returns[:, 1].isfinite()]


def _encode_colour(block: FeatureBlock) -> list[Tensor]:
    rgb, contrast = block.voxels.attributes["rgb"], block.voxels.attributes["variance"].sqrt()
    # Ratios to the luma are alike in sun and shade.
    luma = compute_luma(rgb) + 0.05
    red, blue = (rgb[:, 0] - rgb[:, 1]) / luma, (rgb[:, 2] - rgb[:, 1]) / luma
    return [luma.log() + 1, 6 * red, 4 * blue, (contrast / luma + 0.02).log() + 2.5]


def _encode_texture(block: FeatureBlock) -> list[Tensor]:
    texture = block.voxels.attributes["texture"]
    return [((texture - 128) / 40).nan_to_num(), texture[:, 0].isfinite()]


FEATURES: dict[FeatureName, Feature] = {
    "xyz": Feature(3, lambda block: [block.voxels.xyz]),
    "height": Feature(6, partial(_get_attribute, name="height"), compute_global=compute_height_features),
    "terrain": Feature(3, _encode_terrain, compute_global=compute_terrain_height),
    "shape": Feature(7, partial(_compute_shapes, depths=[0])),
    "wide-shape": Feature(14, partial(_compute_shapes, depths=[1, 2])),
    "roughness": Feature(4, _compute_roughness, "relief"),
    "intensity": Feature(2, _encode_intensity, "intensity"),
    "returns": Feature(3, _encode_returns, "returns"),
    "colour": Feature(4, _encode_colour, "rgb"),
    "texture": Feature(len(TEXTURE_COLUMNS) + 1, _encode_texture, "texture"),
    # The raw attributes, as the paper's networks take them.
    "remission": Feature(1, _encode_remission, "intensity"),
    "rgb": Feature(3, partial(_get_attribute, name="rgb"), "rgb"),
}
