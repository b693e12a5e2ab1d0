"""The GPU's path, run on the CPU. `tools/checks/cuda.py` runs the same checks on a GPU."""

import logging
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d import ops
from pc3d.ops import backend, neighbour_index
from pc3d.stereo.matching import sgm, volume_memory
from pc3d.training.optimizer import _orthogonalize
from pc3d_kernels.cuda.points import block_search, keops, voxel_grid
from tools.checks import cuda_operators as checks
from tools.checks.cuda_operators import emulate_accelerator
from tools.data import large_clouds

CPU = torch.device("cpu")
needs_keops = pytest.mark.skipif(not shutil.which("g++"), reason="KeOps needs a compiler")
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@pytest.fixture
def device():
    with emulate_accelerator():
        yield CPU


@pytest.fixture
def block_sparse_search(monkeypatch):
    """Force the block-sparse search, even for small clouds."""
    monkeypatch.setattr(block_search, "MAX_DENSE_PAIRS", 0)


@pytest.fixture
def broken_keops(monkeypatch):
    def raise_load_error(*arguments):
        raise OSError("libnvrtc.so: cannot open\nshared object file")

    monkeypatch.setattr(keops, "_build_reduction", raise_load_error)
    caches = neighbour_index._find_keops_error, neighbour_index._can_use_keops
    for cached_function in caches:
        cached_function.cache_clear()
    yield
    for cached_function in caches:
        cached_function.cache_clear()


def make_points(kind, point_count, seed=0):
    rng = np.random.default_rng(seed)
    xyz = rng.normal(0, 10, (point_count, 3))
    if kind == "clusters":
        xyz = xyz[rng.integers(min(point_count, 9), size=point_count)] + xyz * 10.0 ** rng.integers(
            -5, 0, (point_count, 1)
        )
    elif kind == "duplicates":
        xyz = xyz[rng.integers(min(point_count, 40), size=point_count)]
    elif kind == "outliers":
        xyz[::211] *= 3e4
    elif kind == "lattice":
        xyz = np.rint(xyz / 5) * [1, 1, 0]
    return torch.from_numpy(xyz).float()


@needs_keops
class TestKeops:
    def test_search_matches_kdtree_on_real_scan(self, device, data):
        xyz = checks.to_centred_tensor(pc3d.read(data / "semantickitti/sequences/08/velodyne/000720.bin"), device)
        checks.check_neighbours(xyz, xyz)
        checks.check_pyramid(xyz[::3])

    @pytest.mark.parametrize("kind", ["clusters", "duplicates", "outliers", "lattice"])
    @given(point_count=st.integers(1, 4000), query_count=st.integers(0, 900), k=st.sampled_from([1, 16]))
    def test_search_matches_kdtree_on_degenerate_clouds(self, kind, point_count, query_count, k):
        xyz = make_points(kind, point_count, query_count)
        with emulate_accelerator(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(block_search, "MAX_DENSE_PAIRS", 0)
            if k == 1 or point_count >= k:  # each k needs another compilation
                checks.check_neighbours(xyz, xyz, k)
                checks.check_neighbours(xyz, make_points("gaussian", query_count), k)

    def test_search_stays_within_each_cloud_of_ragged_batch(self, device, block_sparse_search):
        xyz, lengths = make_points("clusters", 3000), [1500, 0, 7, 1493]
        checks.check_neighbours(xyz, xyz, 16, lengths)
        indices = ops.knn(xyz, xyz, 16, "keops", lengths=lengths).indices
        assert indices[1500].sort().values.tolist() == [-1] * 9 + list(range(1500, 1507))
        assert indices[:1500].max() < 1500 < 1507 <= indices[1507:].min()

    def test_concurrent_searches_agree(self, device):
        clouds = [make_points("gaussian", 200 + seed, seed) for seed in range(4)] * 100
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda xyz: ops.knn(xyz, xyz, 16, "keops").indices, clouds))
        assert all(indices.equal(results[index % 4]) for index, indices in enumerate(results))

    def test_search_is_exact_on_arrays_at_utm_coordinates(self):
        xyz = make_points("gaussian", 500).double().numpy() / 100 + [6e5, 5e6, 0]
        actual, expected = ops.knn(xyz, xyz, 16, "keops"), ops.knn(xyz, xyz, 16)
        np.testing.assert_array_equal(actual.indices, expected.indices)

    def test_search_supports_indices_beyond_float32_precision(self, device, block_sparse_search, monkeypatch):
        monkeypatch.setattr(keops, "MAX_EXACT_INDEX", 1000)
        monkeypatch.setattr(keops, "_QUERY_ROWS", 1500)
        xyz = make_points("outliers", 5000)
        checks.check_neighbours(xyz, xyz)

    @pytest.mark.parametrize("identical", [False, True])
    def test_compared_pair_count_grows_linearly(self, device, scene, identical):
        def count_pairs_per_point(point_count):
            def record_search(points, queries, pairs, k):
                pair_counts.append(len(pairs.points) * points.size * queries.size)
                # Only the first search decides what is compared.
                return keops.search_brute_force(points, queries, pairs, k) if len(pair_counts) == 1 else None

            cloud = pc3d.PointCloud.concatenate(list(large_clouds.iterate_shifted_copies(scene.scan, point_count)))
            pair_counts, blocks = (
                [],
                block_search.build_blocks(checks.to_centred_tensor(cloud, device) * (not identical)),
            )
            block_search.search_blocks(blocks, blocks, 16, record_search)
            return sum(pair_counts) / point_count

        small, large = count_pairs_per_point(10**5), count_pairs_per_point(10**6)
        assert large < 1.5 * small < 6000


@pytest.mark.parametrize("library", ["torch", "torch_scatter"])
def test_voxel_grid_matches_cpu(device, scene, monkeypatch, library):
    package = pytest.importorskip(library) if library == "torch_scatter" else None
    if package:
        monkeypatch.delattr(torch, "segment_reduce")  # disables the fallback
    monkeypatch.setattr(voxel_grid, "import_torch_scatter", lambda: package)
    checks.check_voxel_grid(pc3d.PointCloud(scene.scan.xyz + np.array([6e5, 5e6, 0])), device)
    labels = torch.from_numpy(scene.scan.labels)
    device_grid, host_grid = (ops.grid_subsample(xyz, 0.5) for xyz in (torch.tensor(scene.scan.xyz), scene.scan.xyz))
    expected = host_grid.majority(scene.scan.labels)[host_grid.cell_of_row]
    np.testing.assert_array_equal(device_grid.majority(labels)[device_grid.cell_of_row], expected)


def test_voxel_grid_falls_back_if_torch_scatter_import_fails(device, scene, tmp_path, monkeypatch):
    (tmp_path / "torch_scatter.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_scatter", raising=False)
    monkeypatch.setattr(voxel_grid, "import_torch_scatter", voxel_grid.import_torch_scatter.__wrapped__)
    checks.check_voxel_grid(scene.scan[::9], device)


@needs_keops
@pytest.mark.parametrize(
    ("model", "votes", "crop_points"),
    [("lidar-street", 1, None), ("stereo-street", 2, None), ("lidar-street", 1, 6000)],
)
def test_segmenter_labels_match_cpu(scene, model, votes, crop_points):
    cloud = scene.scan[::4]
    if model == "stereo-street":
        cloud = pc3d.stereo.reconstruct(scene.left, scene.right, scene.rig)[::9]
    segmenter = pc3d.Segmenter.load(model, "cpu")
    settings = segmenter.card.preprocessing.model_copy(update={"crop_points": crop_points})
    segmenter.card = segmenter.card.model_copy(update={"preprocessing": settings})
    expected = segmenter(cloud, votes).labels
    # A tensor created without a device goes to "meta", and fails as it would with GPU tensors.
    with emulate_accelerator(), pytest.MonkeyPatch.context() as patch:
        neighbour_index.select_index_type(torch.zeros(1), 16)
        patch.setattr(neighbour_index, "KdTreeIndex", None)
        patch.setattr(keops, "_find_nearest", wrap_with_cpu_default(keops._find_nearest))
        with torch.device("meta"):
            assert np.mean(segmenter(cloud, votes).labels == expected) >= 0.999


def wrap_with_cpu_default(function):
    def call_on_cpu(*arguments):
        with torch.device("cpu"):
            return function(*arguments)

    return call_on_cpu


@pytest.mark.parametrize("budget", [10**9, 13 * 10**7])
def test_stereo_match_equals_cpu(device, scene, monkeypatch, budget):
    monkeypatch.setattr(volume_memory, "MEMORY_BUDGET", budget // 20)  # the same strips on both
    monkeypatch.setattr("pc3d.ops.backend.get_device_budget", lambda device: budget)
    monkeypatch.setattr(sgm, "_match_strip_on_device", spy := Mock(wraps=sgm._match_strip_on_device))
    checks.check_stereo(scene, device, np.s_[:, 400:801], fused=False)
    assert spy.call_count == 1 if budget == 10**9 else spy.call_count > 1


def test_missing_keops_warns_once_and_falls_back(broken_keops, scene, tmp_path, caplog):
    segmenter = pc3d.Segmenter.load(device="cpu")
    expected = segmenter(scan := scene.scan[::6]).labels
    pc3d.write(tmp_path / "a.ply", scan)
    with emulate_accelerator(), caplog.at_level(logging.WARNING):
        checks.check_label_agreement(segmenter, scan, expected)
        pc3d.segment_file(segmenter, tmp_path / "a.ply", tmp_path / "b.ply")
    assert np.mean(pc3d.read(tmp_path / "b.ply").labels == expected) >= 0.999
    (message,) = caplog.messages
    assert "KeOps cannot be used" in message
    with pytest.raises(pc3d.Pc3dError, match=r"cannot open shared.*\[cuda\]"):
        ops.knn(scan.xyz, scan.xyz, 4, backend="keops")


def test_missing_triton_warns_once_and_falls_back(monkeypatch, caplog):
    monkeypatch.setenv("PC3D_TRITON", "1")
    monkeypatch.setitem(sys.modules, "pc3d_kernels.cuda.network.layers", None)
    monkeypatch.setattr(backend, "_is_triton_usable", cache(backend._is_triton_usable.__wrapped__))
    x, groups = torch.randn(50, 3), torch.randint(50, (40_000, 2))
    with emulate_accelerator(), caplog.at_level(logging.WARNING):
        assert ops.max_pool(x, groups).equal(x[groups].amax(dim=1))
    (message,) = caplog.messages
    assert "Triton cannot be used" in message


def test_batched_orthogonalization_matches_unbatched():
    matrices = [torch.randn(shape) for shape in ((8, 20), (20, 8), (300, 16), (64, 64))]
    expected = [_orthogonalize([matrix.clone()])[0] for matrix in matrices]
    with emulate_accelerator():
        torch.testing.assert_close(_orthogonalize(matrices), expected, atol=1e-4, rtol=0)


def test_memory_budget_applies_to_gpu_memory(broken_keops, scene, monkeypatch, caplog):
    segmenter = pc3d.Segmenter.load(device="cpu")
    cloud = pc3d.PointCloud.concatenate(list(large_clouds.iterate_shifted_copies(scene.scan[::3], 120_000)))
    expected, free_memory = segmenter(cloud).labels, SimpleNamespace(size=84e6)
    monkeypatch.setattr(backend, "get_device_budget", lambda device: int(free_memory.size))
    with emulate_accelerator(), caplog.at_level(logging.INFO, "pc3d"):
        assert np.mean(segmenter(cloud).labels == expected) >= 0.995
        assert any("tiles" in message for message in caplog.messages)
        free_memory.size = 20e6
        with pytest.raises(pc3d.TooLargeError, match="GPU memory"):
            segmenter(cloud)


def test_cpu_inference_imports_no_gpu_library():
    code = (
        "import sys, numpy, pc3d; pc3d.Segmenter.load(device='cpu')(numpy.eye(3)); "
        "assert not {'pykeops', 'keopscore', 'triton', 'torch_scatter'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@needs_keops
@needs_triton
def test_cuda_checks_pass_in_triton_interpreter():
    arguments = [sys.executable, "-m", "tools.checks.cuda", "--device", "cpu"]
    process = subprocess.run(arguments, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert process.returncode == 0, process.stderr
    assert "Triton pooling: ok" in process.stdout


@pytest.fixture(params=[80, 90])
def compiled_kernels(request, monkeypatch):
    """Compile kernels for the GPU architecture instead of running them, and return the list of their names."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    def compile_only(kernel, *arguments, grid, warmup, enable_fp_fusion, num_warps=4, **constants):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        constexpr_names = {
            parameter.name for parameter in kernel.params if parameter.is_constexpr or values[parameter.name] is None
        }
        signature = {
            name: "constexpr" if name in constexpr_names else mangle_type(values[name]) for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, {name: values[name] for name in constexpr_names})
        options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
        binary = triton.compile(source, GPUTarget("cuda", request.param, 32), options)
        assert f".target sm_{request.param}" in binary.asm["ptx"]
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= 99 * 1024  # the shared memory of these architectures' smaller GPUs
        names.append(kernel.__name__.removesuffix("_kernel"))

    monkeypatch.setattr(JITFunction, "run", compile_only)
    return (names := [])


@needs_triton
@pytest.mark.parametrize(
    ("half_width", "layer_count", "dtype"), [(8, 1, "float32"), (64, 2, "float32"), (32, 2, "bfloat16")]
)
def test_pooling_kernels_compile(compiled_kernels, half_width, layer_count, dtype):
    from pc3d_kernels.cuda.network import attention

    xyz, indices, (features, weight, *encoder) = checks.make_pooling_inputs(CPU, 19, half_width, 4, layer_count)
    features, scores = (torch.zeros(19, n, dtype=getattr(torch, dtype)) for n in (half_width, 2 * half_width))
    tensors = xyz, indices, features, scores, weight[half_width:], *encoder
    attention.pool_forward(0.2, tensors)
    attention.pool_backward(0.2, tensors, scores)
    assert compiled_kernels == ["forward", "backward"]


@needs_triton
def test_point_and_stereo_kernels_compile(compiled_kernels):
    from pc3d_kernels.cuda.network import layers
    from pc3d_kernels.cuda.points import morton_tree, triton_geometry
    from pc3d_kernels.cuda.stereo import triton_paths

    xyz, indices, costs = torch.zeros(40, 3), torch.zeros(40, 16).int(), torch.zeros(4, 4, 256).short()
    morton_tree.build_tree(xyz).find_neighbours(xyz, 16)
    triton_geometry.compute_voxel_hashes(xyz, torch.ones(2, 3).double())
    triton_geometry.compute_covariance_features(xyz, indices)
    layers.apply_dense(xyz, torch.eye(3), xyz[0], xyz[0], 0.2, xyz, indices[:, 0])
    layers.apply_max_pool(xyz, indices)
    triton_paths.aggregate_downward_paths(costs, 3, costs[..., 0])
    expected = "morton_code boxes search voxel_hash covariance dense max_pool paths"
    assert compiled_kernels == expected.split()
