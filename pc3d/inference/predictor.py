"""Running the network over voxels: in one pass or in tiles, with votes, or in crops."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pc3d.core.progress import ProgressCallback
from pc3d.inference.memory_budget import MemoryBudget
from pc3d.inference.tiling import Tiling
from pc3d.models import ModelMetadata, RandLANet
from pc3d.models.point_set import find_nearest_indices
from pc3d.models.voxelization import VoxelSet
from pc3d.ops.random_sampling import compute_hash_priorities
from pc3d.ops.tensors import to_numpy, to_tensor

log = logging.getLogger("pc3d")

_MIN_CROP_COVERAGE = 0.25  # the summed crop weight that every voxel must reach


class VoxelPredictions(NamedTuple):
    """The (M,) int32 label and float32 confidence of each voxel, on the host."""

    labels: np.ndarray
    confidence: np.ndarray

    @classmethod
    def allocate_arrays(cls, voxel_count: int) -> VoxelPredictions:
        return cls(np.empty(voxel_count, np.int32), np.empty(voxel_count, np.float32))


@dataclass(frozen=True)
class VoxelPredictor:
    """Labels voxels that have their global features; a model with crops computes those per crop."""

    card: ModelMetadata
    network: RandLANet
    device: torch.device
    budget: MemoryBudget

    def predict_labels(
        self, voxels: VoxelSet, hashes: Tensor, name: object, progress: ProgressCallback
    ) -> VoxelPredictions:
        """Label `voxels` in one pass if the budget allows, and otherwise in overlapping tiles."""
        min_z = float(voxels.xyz[:, 2].min()) if self.card.preprocessing.crop_points else None
        if self.budget.fits_one_pass(len(voxels)):
            return self._predict_tile(voxels, hashes, min_z)
        max_tile_voxels = self.budget.compute_max_tile_voxels(len(voxels))
        tiles = Tiling(voxels.xyz, hashes, self.card.architecture, max_tile_voxels)
        self.budget.check_fits(name, len(voxels), tiles.max_tile_voxels)
        log.info("%s is labelled in %d tiles, to save memory.", name, len(tiles))
        predictions = VoxelPredictions.allocate_arrays(len(voxels))
        for tile_index, (indices, core_mask) in enumerate(tiles):
            progress("Labelling", tile_index, len(tiles))
            rows = to_tensor(indices)
            tile_predictions = self._predict_tile(voxels.select_voxels(rows), hashes[rows], min_z)
            for values, tile_values in zip(predictions, tile_predictions, strict=True):
                values[indices[core_mask]] = tile_values[core_mask]
        return predictions

    @torch.inference_mode()
    def _predict_tile(self, voxels: VoxelSet, hashes: Tensor, min_z: float | None) -> VoxelPredictions:
        voxels, hashes = voxels.to(self.device), hashes.to(self.device)
        if self.budget.votes == 1 and self.card.preprocessing.crop_points is None:
            labels, confidence = (hashes.new_empty(len(voxels)).int(), voxels.xyz.new_empty(len(voxels)))
            for rows, probabilities in self._run_network(voxels, hashes, vote=0):
                confidence[rows], block_labels = probabilities.max(dim=1)
                labels[rows] = block_labels.int()
        else:
            sums = voxels.xyz.new_zeros(len(voxels), len(self.card.classes))
            for vote in range(self.budget.votes):
                for rows, weighted_probabilities in self._run_vote(voxels, hashes, vote, min_z):
                    sums[rows] += weighted_probabilities
            max_sums, labels = sums.max(dim=1)
            confidence = max_sums / sums.sum(dim=1)
        return VoxelPredictions(to_numpy(labels.int()), to_numpy(confidence))

    def _run_vote(
        self, voxels: VoxelSet, hashes: Tensor, vote: int, min_z: float | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if (crop_points := self.card.preprocessing.crop_points) is None:
            yield from self._run_network(voxels, hashes, vote)
            return
        priorities = to_numpy(compute_hash_priorities(hashes, vote))
        for crop_arrays in _iterate_covering_crops(to_numpy(voxels.xyz), crop_points, priorities):
            indices, weights = (to_tensor(array, self.device) for array in crop_arrays)
            crop = self.card.compute_global_features(voxels.select_voxels(indices), min_z=min_z)
            for rows, probabilities in self._run_network(crop, hashes[indices], vote):
                yield indices[rows], weights[rows, None] * probabilities

    def _run_network(self, voxels: VoxelSet, hashes: Tensor, vote: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield blocks of (n,) voxel indices with their (n, classes) probabilities."""
        inputs = self.card.build_network_inputs(voxels, compute_hash_priorities(hashes, vote))
        blocks = self.network.forward_chunked(*inputs, self.budget.max_block_elements)
        del inputs  # so that the pyramid can be freed level by level
        for rows, logits in blocks:
            yield rows, logits.float().softmax(dim=1)


def _iterate_covering_crops(
    xyz: np.ndarray, crop_points: int, priorities: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield crops of the `crop_points` nearest points to the least covered one, as in the paper.

    Each comes with its points' weights, which fall from 1 at the centre to nearly 0 at the edge.
    """
    if len(xyz) <= crop_points:
        yield np.arange(len(xyz)), np.ones(len(xyz), np.float32)
        return
    coverage = priorities * 1e-3
    while coverage[centre := coverage.argmin()] < _MIN_CROP_COVERAGE:
        indices, squared_distances = find_nearest_indices(xyz, xyz[centre], crop_points)
        weights = (1 - squared_distances / max(squared_distances.max(), 1e-12)) ** 2 + 1e-3
        coverage[indices] += weights
        yield indices, weights
