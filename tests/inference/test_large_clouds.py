"""Blocks, chunks and tiles: a cloud of any size gets the labels of one pass."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d import ops
from pc3d.core import memory
from pc3d.models import RandLANet
from pc3d.ops.coordinates import compute_median_origin, compute_median_origin_chunked
from tests.helpers.clouds import UTM_OFFSET


@pytest.mark.parametrize("options", [{}, {"encoding": "relative"}, {"encoding": "relative", "decoder_pooling": True}])
def test_chunked_logits_equal_single_block(options):
    torch.manual_seed(0)
    network, xyz = RandLANet(**options).eval(), torch.rand(6000, 3) * torch.tensor([30, 30, 2])
    pyramid = ops.build_pyramid(xyz)
    with torch.no_grad():
        expected = network(xyz, xyz, pyramid)
        blocks = list(network.forward_chunked(lambda indices: xyz[pyramid.order[indices]], pyramid, 1 << 13))
    assert len(blocks) > 10
    point_indices, logits = map(torch.cat, zip(*blocks, strict=True))
    torch.testing.assert_close(logits, expected[point_indices], rtol=0, atol=0)
    assert sorted(point_indices.tolist()) == list(range(6000))


@given(st.integers(0, 3000), st.integers(1, 7), st.sampled_from([1, 3, 10**6]), st.booleans())
def test_chunked_median_equals_in_memory_median(point_count, chunk_count, value_count, is_sorted):
    xyz = np.random.default_rng(point_count).integers(value_count, size=(point_count, 3)) / 7
    xyz = np.sort(xyz, axis=0) if is_sorted else xyz
    origin = compute_median_origin_chunked(lambda: np.array_split(xyz, chunk_count))
    np.testing.assert_array_equal(origin, compute_median_origin(torch.from_numpy(xyz)))


def test_incremental_voxelization_equals_single_call():
    xyz = np.random.default_rng(0).normal(0, 3, (300_000, 3))
    gridder = ops.Gridder(0.1, np.zeros(3), channels=1)
    voxel_indices = np.concatenate([gridder.add(chunk, chunk[:, :1] ** 2) for chunk in np.array_split(xyz, 37)])
    expected = ops.grid_subsample(torch.from_numpy(xyz), 0.1, np.zeros(3))
    np.testing.assert_array_equal(voxel_indices, expected.cell_of_row)
    assert len(expected) == len(np.unique(np.floor(xyz / 0.1 + 0.5013717), axis=0))
    for voxel_slice, means, voxel_hashes in gridder.drain():
        np.testing.assert_array_equal(voxel_hashes, expected.voxel_hashes[voxel_slice])
        np.testing.assert_allclose(means[:, 3], expected.mean(torch.from_numpy(xyz[:, 0] ** 2))[voxel_slice], rtol=1e-6)


@pytest.fixture(scope="module")
def large_cloud(scene):
    scan = scene.scan[::2]
    copies = [pc3d.PointCloud(scan.xyz + UTM_OFFSET + (60 * n, 0, 0), None, scan.intensity) for n in range(4)]
    return pc3d.PointCloud.concatenate(copies)


@pytest.mark.parametrize("votes", [1, 2])
def test_tiled_labels_match_single_pass(large_cloud, votes, caplog):
    caplog.set_level("INFO", "pc3d")
    single_pass = pc3d.Segmenter.load()(large_cloud, votes)
    tiled = pc3d.Segmenter.load(memory="40MB")(large_cloud, votes)
    (message,) = caplog.messages
    assert int(message.split(" tiles")[0].split()[-1]) >= 3
    assert np.mean(tiled.labels == single_pass.labels) >= 0.995


def test_job_over_budget_is_rejected_with_memory_estimate(large_cloud, tmp_path):
    segmenter = pc3d.Segmenter.load(memory="10MB")
    with pytest.raises(pc3d.TooLargeError, match=r"takes \w+ \d+ MB.*budget is 10 MB"):
        segmenter(large_cloud)
    pc3d.write(tmp_path / "a.laz", large_cloud)
    progress_calls = []
    with pytest.raises(pc3d.TooLargeError, match=r"a\.laz.*about \d\d MB"):
        pc3d.segment_file(
            segmenter, tmp_path / "a.laz", tmp_path / "b.laz", progress=lambda *call: progress_calls.append(call)
        )
    assert progress_calls[-1][0] == "Reading"
    assert progress_calls[-1][1] < len(large_cloud) / 2
    assert [path.name for path in tmp_path.iterdir()] == ["a.laz"]


@pytest.mark.parametrize("extension", [".las", ".xyz"])
def test_peak_memory_is_independent_of_file_size(scene, tmp_path, extension):
    segmenter, peaks = pc3d.Segmenter.load(memory="60MB"), []
    for copy_count in (4, 4, 40):  # the first run is a warm-up
        pc3d.write(tmp_path / f"a{extension}", pc3d.PointCloud.concatenate([scene.scan[::6]] * copy_count))
        tracemalloc.start()
        pc3d.segment_file(segmenter, tmp_path / f"a{extension}", tmp_path / f"b{extension}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1] < 60e6


@pytest.mark.parametrize(("text", "size"), [("8GB", 8e9), ("1.5 gib", 1.5 * 2**30), ("500m", 5e8), (12345, 12345)])
def test_parse_size_accepts_units(text, size):
    assert memory.parse_size(text) == size


@pytest.mark.parametrize("text", ["8", "lots", "-1GB", "0MB", 0, float("nan")])
def test_parse_size_rejects_invalid_text(text):
    with pytest.raises(pc3d.InputError, match="such as 8GB"):
        memory.parse_size(text)


def test_default_budget_respects_cgroup_limit(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/pod/job\n")
    (tmp_path / "pod/job").mkdir(parents=True)
    for directory, limit in (("pod", 3 * 10**8), ("pod/job", "max")):
        (tmp_path / directory / "memory.max").write_text(f"{limit}\n")
        (tmp_path / directory / "memory.stat").write_text("anon 100000000\nfile 150000000\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_PROC_CGROUP_PATH", tmp_path / "cgroup")
    assert memory.get_default_budget() == 0.8 * 2e8
