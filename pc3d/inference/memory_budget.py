"""The memory that each step of inference takes, and so how much may be done at once.

The figures are peaks in bytes, measured by tools/benchmarks/scale.py and rounded up.
"""

import math
from dataclasses import dataclass

from pc3d.core.memory import check_memory
from pc3d.models import ModelMetadata
from pc3d.models.point_set import ATTRIBUTE_CHANNELS
from pc3d.models.randlanet import MAX_BLOCK_ELEMENTS

_BLOCK_ELEMENT_BYTES = 80  # for each element of one block of the network
_MIN_BLOCK_ELEMENTS = 1 << 16
_CHUNK_ROW_BYTES = 400  # for each row that is being read, voxelized or written
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 20_000, 1_000_000
_WORKING_FRACTION = 1 / 8  # of a small budget, for blocks and for chunks
_MAX_USEFUL_PASS_BYTES = 7 * 10**9  # a larger pass is no faster than tiles
_MAX_TILE_COUNT = 64  # beyond this, halos would take most of the time
# Counted from the tensors' sizes without Triton, whose kernels take less.
_GPU_BLOCK_ELEMENTS, _GPU_POINT_BYTES, _GPU_SEARCH_BYTES = 1 << 24, 250, 450


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes for inference with one model, on top of what the program already holds.

    Attributes:
        is_default: Whether the user set no budget. It is then not used up to save a few tiles.
        gpu_bytes: The same for the GPU's memory; None without a GPU.
    """

    host_bytes: int
    card: ModelMetadata
    votes: int = 1
    is_default: bool = False
    gpu_bytes: int | None = None

    @property
    def max_block_elements(self) -> int:
        """The argument of `RandLANet.forward_chunked`."""
        if self.gpu_bytes is None:
            return self._host_block_elements
        element_count = self.gpu_bytes // (4 * self._gpu_element_bytes)
        return min(max(element_count, _MIN_BLOCK_ELEMENTS), _GPU_BLOCK_ELEMENTS)

    @property
    def chunk_rows(self) -> int:
        """The number of rows of a cloud to process at a time."""
        row_count = int(self.host_bytes * _WORKING_FRACTION / _CHUNK_ROW_BYTES)
        return min(max(row_count, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)

    def can_voxelize_on_gpu(self, point_count: int) -> bool:
        return point_count * (_GPU_POINT_BYTES + 32 * self._channel_count) < (self.gpu_bytes or 0)

    def fits_one_pass(self, voxel_count: int) -> bool:
        return self.compute_max_tile_voxels(voxel_count) >= voxel_count

    def estimate_min_bytes(self, voxel_count: int, tile_voxels: int = 0) -> int:
        """Return the host bytes that a cloud needs, if some tile must have `tile_voxels`."""
        tile_voxels = max(tile_voxels, voxel_count // _MAX_TILE_COUNT)
        voxelization_bytes = voxel_count * (76 + 8 * self._channel_count)
        tiled_bytes = voxel_count * self._resident_bytes + tile_voxels * self._tile_bytes
        return max(voxelization_bytes, tiled_bytes) + self._estimate_block_bytes(voxel_count)

    def check_fits(self, name: object, voxel_count: int, tile_voxels: int = 0, qualifier: str = "about") -> None:
        """Raise `TooLargeError` if the cloud `name` cannot be labelled, even in tiles."""
        min_bytes = self.estimate_min_bytes(voxel_count, tile_voxels)
        check_memory(name, min_bytes, self.host_bytes, qualifier)
        if self.gpu_bytes is not None:
            min_bytes = self._estimate_gpu_bytes(max(tile_voxels, voxel_count // _MAX_TILE_COUNT))
            check_memory(name, min_bytes, self.gpu_bytes, qualifier, "GPU memory")

    def compute_max_tile_voxels(self, voxel_count: int) -> int:
        """Return the largest number of a cloud's voxels that one pass may take."""
        host_bytes = self.host_bytes
        if self.is_default and self.gpu_bytes is None:
            min_bytes = self.estimate_min_bytes(voxel_count, voxel_count // 16)
            host_bytes = min(host_bytes, max(_MAX_USEFUL_PASS_BYTES, min_bytes))
        free_bytes = host_bytes - self._estimate_block_bytes(voxel_count)
        free_bytes -= voxel_count * self._resident_bytes
        fits_host = voxel_count * self._pass_bytes <= free_bytes
        tile_voxels = voxel_count if fits_host else free_bytes // self._tile_bytes
        if self.gpu_bytes is None or self._estimate_gpu_bytes(tile_voxels) <= self.gpu_bytes:
            return tile_voxels
        free_bytes = self.gpu_bytes - self.max_block_elements * self._gpu_element_bytes
        return free_bytes // (self._tile_bytes + _GPU_SEARCH_BYTES)

    def _estimate_gpu_bytes(self, voxel_count: int) -> int:
        element_count = min(self.max_block_elements, voxel_count * self.card.architecture.widths[0])
        voxel_bytes = self._tile_bytes + _GPU_SEARCH_BYTES
        return element_count * self._gpu_element_bytes + voxel_count * voxel_bytes

    def _estimate_block_bytes(self, voxel_count: int) -> int:
        element_count = voxel_count * self.card.architecture.widths[0]
        return min(self._host_block_elements, element_count) * _BLOCK_ELEMENT_BYTES

    @property
    def _host_block_elements(self) -> int:
        element_count = int(self.host_bytes * _WORKING_FRACTION / _BLOCK_ELEMENT_BYTES)
        return min(max(element_count, _MIN_BLOCK_ELEMENTS), MAX_BLOCK_ELEMENTS)

    @property
    def _gpu_element_bytes(self) -> int:
        """Plain torch also holds several tensors of edges."""
        return _BLOCK_ELEMENT_BYTES + 28 * self.card.architecture.neighbours

    @property
    def _channel_count(self) -> int:
        return sum(map(ATTRIBUTE_CHANNELS.__getitem__, self.card.preprocessing.required_attributes))

    @property
    def _resident_bytes(self) -> int:
        """For each voxel of the cloud: position, hash, attributes, heights, prediction and tile."""
        return 66 + 4 * self._channel_count

    @property
    def _tile_bytes(self) -> int:
        """For each voxel of a tile, which is a copy."""
        return self._pass_bytes + self._resident_bytes

    @property
    def _pass_bytes(self) -> int:
        """For each voxel of a pass: the pyramid, the first stage's output, and any vote sums."""
        architecture, preprocessing = self.card.architecture, self.card.preprocessing
        ratios = architecture.ratios
        pyramid_points = sum(1 / math.prod(ratios[:depth]) for depth in range(len(ratios)))
        with_next_level = 1 + 1 / ratios[0]
        pyramid_bytes = pyramid_points * (16 + 4 * architecture.neighbours * with_next_level)
        output_bytes = 8 * architecture.widths[0] * with_next_level
        has_votes = self.votes > 1 or preprocessing.crop_points is not None
        vote_bytes = 4 * len(self.card.classes) * has_votes
        roughness_bytes = 8 * ("roughness" in preprocessing.features)
        return int(50 + roughness_bytes + pyramid_bytes + output_bytes + vote_bytes)
