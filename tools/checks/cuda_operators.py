"""Each GPU operator against its plain definition or the CPU's kernel. A check raises if it fails.

With the CPU as the device, the same code runs: KeOps in its CPU mode, Triton in its interpreter.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

import pc3d
from pc3d import PointCloud, ops
from pc3d.datasets.street import StreetScene
from pc3d.ops.covariance_features import compute_covariance_features
from pc3d.ops.random_sampling import compute_hash_priorities
from pc3d.ops.voxel_hashing import VoxelSize
from pc3d.stereo.io.images import StereoPair


def emulate_accelerator() -> AbstractContextManager[object]:
    """Within this block, tensors on the CPU take the code path of those on a GPU."""
    return mock.patch("pc3d.ops.backend.is_accelerator", lambda device: True)


@contextmanager
def compute_on_cpu() -> Iterator[None]:
    """Suspend `emulate_accelerator`, for the reference result."""
    with mock.patch("pc3d.ops.backend.is_accelerator", lambda device: device.type != "cpu"):
        yield


@contextmanager
def set_triton_enabled(enabled: bool = True) -> Iterator[None]:
    with mock.patch.dict(os.environ, PC3D_TRITON=str(int(enabled))):
        yield


def to_centred_tensor(cloud: PointCloud, device: torch.device) -> Tensor:
    return torch.from_numpy(cloud.xyz - np.median(cloud.xyz, axis=0)).float().to(device)


def check_neighbours(
    xyz: Tensor, queries: Tensor, k: int = 16, lengths: list[int] | None = None, backend: str = "keops"
) -> None:
    actual = ops.knn(xyz, queries, k, backend, lengths=lengths)
    host_arrays = xyz.cpu().numpy(), queries.cpu().numpy()
    with compute_on_cpu():
        expected = ops.knn(*host_arrays, k, "kdtree", lengths=lengths)
    assert actual.indices.device == xyz.device
    assert_close(actual.distances.cpu().numpy(), expected.distances, rtol=1e-5, atol=1e-6)
    sorted_indices = actual.indices.cpu().sort(dim=1).values
    assert ((sorted_indices.diff(dim=1) > 0) | (sorted_indices[:, 1:] < 0)).all(), "duplicate neighbour index"
    valid_mask = actual.indices >= 0
    distances = (xyz[actual.indices] - queries[:, None]).norm(dim=2).float()
    assert_close(actual.distances[valid_mask], distances[valid_mask], rtol=1e-5, atol=1e-6)


def check_pyramid(xyz: Tensor, backend: str = "keops") -> None:
    def iterate_edge_lengths(pyramid: ops.Pyramid) -> Iterator[Tensor]:
        for level, next_level in zip(pyramid.levels, [*pyramid.levels[1:], None], strict=True):
            yield (level.xyz[level.neighbours] - level.xyz[:, None]).norm(dim=2).flatten()
            if next_level:
                yield (next_level.xyz[level.nearest] - level.xyz).norm(dim=1)

    actual = ops.build_pyramid(xyz, backend=backend)
    with compute_on_cpu():
        expected = ops.build_pyramid(xyz.cpu())
    assert_close(xyz[actual.order], actual.levels[0].xyz, rtol=0, atol=0)
    for actual_lengths, expected_lengths in zip(
        iterate_edge_lengths(actual), iterate_edge_lengths(expected), strict=True
    ):
        assert_close(actual_lengths.cpu().sort().values, expected_lengths.sort().values, rtol=1e-5, atol=1e-6)


def check_voxel_grid(cloud: PointCloud, device: torch.device) -> None:
    def compute_point_values(xyz: Tensor, size: VoxelSize) -> list[Tensor]:
        grid = ops.grid_subsample(xyz, size)
        voxel_values = grid.xyz, grid.counts, grid.mean(xyz), *grid.compute_min_max(xyz[:, 2])
        priorities = compute_hash_priorities(grid.voxel_hashes, 3)
        return [values[grid.cell_of_row].cpu() for values in (*voxel_values, priorities)]

    xyz = torch.from_numpy(cloud.xyz)
    for size in (0.12, (0.5, 0.5, np.inf)):
        with compute_on_cpu():
            expected = compute_point_values(xyz, size)
        assert_close(compute_point_values(xyz.to(device), size), expected, rtol=1e-6, atol=1e-6)


def check_covariance_features(xyz: Tensor) -> None:
    with compute_on_cpu():
        neighbours = ops.knn(xyz.cpu(), xyz.cpu(), 16).indices
        expected = compute_covariance_features(xyz.cpu(), neighbours)
    actual = compute_covariance_features(xyz, neighbours.to(xyz.device))
    assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)


def make_pooling_inputs(
    device: torch.device, point_count: int, half_width: int, edge_channels: int, layer_count: int, k: int = 16
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return positions, neighbours, and a list of the features, score weight and encoder tensors."""
    generator = torch.Generator().manual_seed(half_width + layer_count)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    xyz = sample_normal(point_count, 3)
    level = ops.build_pyramid(xyz, [1], k).levels[0]
    tensors = [sample_normal(point_count, half_width), sample_normal(2 * half_width, 2 * half_width) / half_width**0.5]
    for in_channels in [edge_channels, half_width][:layer_count]:
        tensors += [sample_normal(in_channels, half_width) / in_channels**0.5, sample_normal(half_width)]
    return level.xyz, level.neighbours, [tensor.requires_grad_() for tensor in tensors]


def run_pooling(xyz: Tensor, neighbours: Tensor, tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return the output, and the gradient of each of `tensors`."""
    features, score_weight, *layers = tensors
    encoder = list(zip(layers[::2], layers[1::2], strict=True))
    with torch.autocast(xyz.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = ops.attentive_pool(xyz, neighbours, features.to(dtype), encoder, score_weight, 0.2)
    weights = torch.arange(output.numel(), device=output.device).view_as(output).cos()
    return [output, *torch.autograd.grad((output * weights).sum(), tensors)]


def check_pooling(device: torch.device, point_count: int) -> None:
    cases = [(8, 10, 1, 16), (8, 4, 2, 16), (48, 4, 2, 16), (64, 10, 2, 16), (32, 4, 1, 8)]
    for half_width, edge_channels, layer_count, k in cases:
        inputs = make_pooling_inputs(device, point_count, half_width, edge_channels, layer_count, k)
        with ops.plain():
            expected = run_pooling(*inputs, torch.float32)
        for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 5e-2)):
            with set_triton_enabled():
                actual = run_pooling(*inputs, dtype)
            assert "Triton" in type(actual[0].grad_fn).__name__
            if dtype == torch.bfloat16:  # cancellation increases the error of any implementation
                with ops.plain():
                    tolerance = max(tolerance, 2 * _compute_relative_error(run_pooling(*inputs, dtype), expected))
            error = _compute_relative_error(actual, expected)
            assert error < tolerance, f"h {half_width}, {layer_count} layer(s), {dtype}: relative error {error:.2g}"


def _compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(tensor - reference).norm() / reference.norm() for tensor, reference in pairs]).max().item()


def check_layers(device: torch.device, point_count: int) -> None:
    generator = torch.Generator().manual_seed(0)
    x, weight, scale, shift, add = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((point_count, 45), (45, 70), (70,), (70,), (point_count, 70))
    )
    groups = torch.randint(point_count, (point_count, 5), generator=generator).to(device).int()

    def compute_outputs() -> list[Tensor]:
        with torch.no_grad():
            actual = [ops.dense(x, weight), ops.dense(x, weight, scale, shift, 0.2, add)]
            actual += [ops.dense(x, weight, None, shift, 0.2, add, groups[:, 0])]
            actual += [ops.max_pool(x, groups), ops.max_pool(x.log(), groups)]  # with NaN
        pooled = ops.max_pool(x.requires_grad_(), groups)
        return [*actual, pooled, *torch.autograd.grad(pooled.square().sum(), x)]

    with ops.plain():
        expected = compute_outputs()
    with set_triton_enabled():
        assert_close(compute_outputs(), expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def check_stereo(scene: StreetScene, device: torch.device, window: tuple[slice, slice], fused: bool) -> None:
    pair = StereoPair.from_images(scene.left[window], scene.right[window])
    expected = pc3d.stereo.match(pair, None)
    with set_triton_enabled(fused):
        # With a device index, since plain "cpu" never takes the accelerator's code path.
        actual = pc3d.stereo.match(pair, None, device=f"{device.type}:{device.index or 0}")
    assert np.isfinite(expected.disparity).mean() > 0.3
    assert_close(actual.disparity, expected.disparity, rtol=0, atol=1e-3, equal_nan=True)
    assert_close(actual.confidence, expected.confidence, rtol=0, atol=1e-4, equal_nan=True)
    disparity = torch.from_numpy(actual.disparity).to(device)
    pixels = disparity.isfinite().nonzero().flip(1)
    device_xyz = scene.rig.unproject(pixels, disparity[disparity.isfinite()])
    host_xyz = scene.rig.unproject(pixels.cpu().numpy(), actual.disparity[np.isfinite(actual.disparity)])
    assert device_xyz.device == disparity.device
    assert_close(device_xyz.cpu().numpy(), host_xyz, rtol=1e-5, atol=1e-4, equal_nan=True)


def check_label_agreement(segmenter: pc3d.Segmenter, cloud: PointCloud, expected: np.ndarray) -> float:
    agreement = float(np.mean(segmenter(cloud).labels == expected))
    assert agreement >= 0.999, f"only {agreement:.2%} of the labels match the CPU's"
    return agreement
