"""`Segmenter`: the one path from a cloud to its labels."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch

from pc3d.core.classes import UNLABELLED
from pc3d.core.cloud import PointCloud, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.core.memory import get_default_budget, parse_size
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.inference.memory_budget import MemoryBudget
from pc3d.inference.predictor import VoxelPredictions, VoxelPredictor
from pc3d.models import Model
from pc3d.models.cloud_chunks import ChunkStore, CloudChunks
from pc3d.models.preprocessing import VoxelizedCloud, prepare_voxels, voxelize_cloud
from pc3d.ops import backend
from pc3d.ops.tensors import CPU, to_numpy

MAX_VOTES = 1000


class Segmenter:
    """Labels clouds with one model. Calls share no state, so threads may share a segmenter.

    Args:
        device: "cpu", "cuda", "cuda:N", or "auto", which prefers a GPU.
        memory: What a call may take, in bytes or as in "8GB". By default, most of what is free.
    """

    def __init__(self, model: Model, device: str | torch.device = "auto", memory: int | str | None = None) -> None:
        self.device = backend.select_device(device)
        self.memory = None if memory is None else parse_size(memory)
        # Moving a network changes it in place, and another segmenter may be using it.
        is_on_device = next(model.network.parameters()).device == self.device
        network = model.network if is_on_device else copy.deepcopy(model.network).to(self.device)
        self.card, self.network = model.card, network.eval()

    @classmethod
    def load(
        cls, model: AnyPath = "lidar-street", device: str | torch.device = "auto", memory: int | str | None = None
    ) -> Segmenter:
        """Load a model by name, `hf://` address, file, checkpoint or run directory, as `Model.load` does."""
        return cls(Model.load(model), device, memory)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names that labels index."""
        return self.card.class_set.names

    def __call__(
        self, cloud: PointCloud | np.ndarray | torch.Tensor, votes: int = 1, force: bool = False
    ) -> Segmentation:
        """Label a cloud, or (N, 3) or (N, 4) rows of x y z (metres, z up) and intensity (0-1).

        Args:
            votes: The number of passes to average, each with another random sample.
            force: Whether to label even a cloud that is unlike the model's training data.

        Raises:
            OutOfDomainError: For such a cloud without `force`.
            TooLargeError: For a cloud that does not fit the memory budget, even in tiles.
        """
        budget = self.create_budget(votes)
        cloud = cloud if isinstance(cloud, PointCloud) else _to_point_cloud(to_numpy(cloud))
        chunk_rows = len(cloud) if budget.can_voxelize_on_gpu(len(cloud)) else budget.chunk_rows
        results = self.segment_chunks(CloudChunks.from_cloud(cloud, chunk_rows), budget, force)
        return Segmentation.concatenate(list(results))

    def segment_chunks(
        self,
        chunks: CloudChunks,
        budget: MemoryBudget,
        force: bool = False,
        progress: ProgressCallback = ignore_progress,
        time_step: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> Iterator[Segmentation]:
        """Label a chunked cloud now, and return a lazy iterator of each chunk's result."""
        with backend.translate_gpu_memory_error(chunks.name):
            with time_step("gridding"):
                cloud = self._voxelize_cloud(chunks, budget, progress)
            with time_step("labelling"):
                predictions = self._predict_voxel_labels(cloud, budget, force, progress)
        return self._map_predictions_to_points(predictions, cloud.point_mapping)

    def create_budget(self, votes: int = 1) -> MemoryBudget:
        """Return the memory budget of a job that starts now."""
        if not 1 <= votes <= MAX_VOTES:
            raise InputError(f"votes is {votes}; give 1 to {MAX_VOTES:,}")
        gpu_bytes = None
        if backend.is_accelerator(self.device):
            gpu_bytes = min(backend.get_device_budget(self.device), self.memory or 2**62)
        host_bytes = self.memory or get_default_budget()
        return MemoryBudget(host_bytes, self.card, votes, self.memory is None, gpu_bytes)

    def _voxelize_cloud(self, chunks: CloudChunks, budget: MemoryBudget, progress: ProgressCallback) -> VoxelizedCloud:
        uses_gpu = chunks.is_single_chunk and budget.can_voxelize_on_gpu(chunks.point_count)
        check_voxel_count = partial(budget.check_fits, chunks.name, qualifier="over")
        cloud = voxelize_cloud(chunks, self.card, check_voxel_count, self.device if uses_gpu else None, progress)
        # A cloud that needs tiles stays on the host, and each tile goes to the device.
        return cloud.to(self.device if budget.fits_one_pass(len(cloud.voxels)) else CPU)

    def _predict_voxel_labels(
        self, cloud: VoxelizedCloud, budget: MemoryBudget, force: bool, progress: ProgressCallback
    ) -> VoxelPredictions:
        progress("Labelling", 0, 1)
        if not len(cloud.sample_xyz):
            return VoxelPredictions.allocate_arrays(0)
        voxels = prepare_voxels(cloud, self.card, force)
        predictor = VoxelPredictor(self.card, self.network, self.device, budget)
        return predictor.predict_labels(voxels, cloud.voxel_hashes, cloud.name, progress)

    def _map_predictions_to_points(
        self, predictions: VoxelPredictions, point_mapping: ChunkStore
    ) -> Iterator[Segmentation]:
        # The voxel index -1 takes the appended values.
        labels = np.append(predictions.labels, np.int32(UNLABELLED))
        confidence = np.append(predictions.confidence, np.float32(0))
        del predictions
        for chunk in point_mapping:
            indices, noise = chunk["voxel_indices"], chunk["noise"]
            yield Segmentation(
                labels.take(indices), confidence.take(indices), self.card.class_set, noise if noise.any() else None
            )


def _to_point_cloud(rows: np.ndarray) -> PointCloud:
    if rows.ndim != 2 or rows.shape[1] not in (3, 4) or rows.dtype.kind not in "fiu":
        raise InputError(
            f"the cloud is {rows.dtype} of shape {rows.shape}; give numbers in rows of x y z "
            "or x y z intensity, or a PointCloud such as pc3d.read returns"
        )
    return PointCloud(rows[:, :3], intensity=rows[:, 3] if rows.shape[1] == 4 else None)
