"""Samples that are large relative to the memory budget are streamed, with unchanged results."""

import tracemalloc
import zipfile
from dataclasses import replace
from unittest.mock import Mock

import laspy
import numpy as np
import pytest

import pc3d
from pc3d.core.classes import SEMANTIC3D
from pc3d.datasets.segmentation import semantic3d
from pc3d.evaluation import evaluate, sample_streaming, write_predictions
from pc3d.io.formats.text import table
from pc3d.io.formats.text.parser import read_line_blocks
from pc3d.io.streaming.truth_chunks import read_truth_chunks
from pc3d.models import Model
from tests.helpers.clouds import make_cloud, make_result
from tests.helpers.datasets import make_custom_cloud, write_semantic3d

SCAN_NAME = "bildstein_station3_xyz_intensity_rgb"


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """lidar-street, with each class given a Semantic3D code."""
    model, path = Model.load("lidar-street"), tmp_path_factory.mktemp("model") / "model.safetensors"
    classes = tuple(
        replace(member, codes={**member.codes, "semantic3d": (index % len(SEMANTIC3D) + 1,)})
        for index, member in enumerate(model.card.classes)
    )
    Model(model.card.model_copy(update={"classes": classes}), model.network).save(path)
    return path


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    return write_semantic3d(tmp_path_factory.mktemp("semantic3d"))


def force_streaming(monkeypatch, chunk_rows=1000):
    monkeypatch.setattr(sample_streaming, "_MAX_IN_MEMORY_FRACTION", 0)
    monkeypatch.setattr(sample_streaming, "_CHUNK_ROWS", chunk_rows)
    monkeypatch.setattr(semantic3d, "_CHUNK_BYTES", 50 * chunk_rows)
    monkeypatch.setattr(pc3d.Segmenter, "__call__", Mock(side_effect=AssertionError("the sample was loaded whole")))


def test_streamed_scores_and_predictions_equal_those_in_memory(scan_directory, model_path, tmp_path, monkeypatch):
    expected = evaluate("semantic3d", scan_directory, model=model_path)
    write_predictions("semantic3d", scan_directory, model_path, tmp_path / "expected")
    expected_content = (tmp_path / "expected/bildstein3.labels").read_bytes()
    assert len(set(expected_content.split())) > 2 and len(expected.by_range) > 2

    force_streaming(monkeypatch)
    assert evaluate("semantic3d", scan_directory, model=model_path) == expected
    for name in ("streamed", "streamed.zip"):
        write_predictions("semantic3d", scan_directory, model_path, tmp_path / name)
    assert (tmp_path / "streamed/bildstein3.labels").read_bytes() == expected_content
    with zipfile.ZipFile(tmp_path / "streamed.zip") as archive:
        assert archive.read("bildstein3.labels") == expected_content
    report = evaluate("semantic3d", scan_directory, predictions=tmp_path / "streamed")
    assert (report.confusion, report.by_range) == (expected.confusion, expected.by_range)


@pytest.mark.parametrize("difference", [-1500, 1])
def test_streamed_prediction_file_with_wrong_length_is_rejected(scan_directory, tmp_path, monkeypatch, difference):
    point_count = len((scan_directory / f"{SCAN_NAME}.labels").read_bytes().split())
    (tmp_path / "bildstein3.labels").write_text("1\n" * (point_count + difference))
    force_streaming(monkeypatch)
    with pytest.raises(pc3d.InputError, match=f"{point_count + difference:,} labels for {point_count:,} points"):
        evaluate("semantic3d", scan_directory, predictions=tmp_path)


def test_streamed_custom_file_has_the_same_scores(tmp_path, monkeypatch):
    pc3d.write(tmp_path / "a.laz", make_custom_cloud(0, codes=(2, 6, 5)))
    expected = evaluate("folder", tmp_path, model="lidar-aerial")
    force_streaming(monkeypatch)
    assert evaluate("folder", tmp_path, model="lidar-aerial") == expected


@pytest.mark.parametrize("extension", ["las", "ply", "csv"])
def test_truth_chunks_equal_read_truth(tmp_path, extension):
    cloud, path = make_cloud(3000), tmp_path / f"a.{extension}"
    cloud.labels = None
    pc3d.write(path, cloud, make_result(cloud))
    if extension == "las":  # a correction, which is only detected from the checksum of all rows
        las = laspy.read(path)
        las.classification[:50] = 9
        las.write(path)
    chunks, expected = list(read_truth_chunks(path, chunk_rows=700)), pc3d.io.read_truth(path).get_arrays()
    arrays = pc3d.PointCloud.concatenate(chunks).get_arrays()
    assert len(chunks) > 1 and "labels" in arrays
    np.testing.assert_equal(arrays, expected)


def test_peak_memory_is_independent_of_point_count(scan_directory, model_path, tmp_path, monkeypatch):
    """Repeating a scan adds points but no voxels. tracemalloc counts NumPy's arrays."""
    force_streaming(monkeypatch, chunk_rows=5000)
    # Fixed-size buffers are shrunk, so that both scans fill them.
    monkeypatch.setattr(
        table,
        "read_line_blocks",
        lambda stream, size: read_line_blocks(stream, 10_000 if stream.name.endswith(".labels") else size),
    )
    monkeypatch.setattr(sample_streaming.ChunkSpillFile.__init__, "__defaults__", (1,))
    peak_bytes, point_counts = [], []
    for repeat_count in (1, 5, 25):  # the first run loads the kernels
        for name in (f"{SCAN_NAME}.txt", f"{SCAN_NAME}.labels"):
            (tmp_path / name).write_bytes((scan_directory / name).read_bytes() * repeat_count)
        tracemalloc.start()
        try:
            point_counts.append(evaluate("semantic3d", tmp_path, model=model_path).points)
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert point_counts[2] == 5 * point_counts[1] > 100_000
    # A cloud in memory takes 35 bytes per point, and one int32 array 4.
    assert (peak_bytes[2] - peak_bytes[1]) / (point_counts[2] - point_counts[1]) < 3
