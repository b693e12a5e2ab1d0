"""Files through `pc3d segment`: streamed, in batches, as neighbouring tiles, and interrupted."""

import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import laspy
import numpy as np
import pytest
import torch

import pc3d
from pc3d.core.classes import SEMANTICKITTI
from pc3d.inference import memory_budget
from pc3d.pipeline.manifest import MANIFEST_DIRECTORY
from tests.helpers.clouds import HEADER_FORMATS, TABLE_FORMATS, UTM_OFFSET


@pytest.fixture(scope="module")
def segmenter():
    return pc3d.Segmenter.load()


@pytest.fixture(scope="module")
def cloud(scene):
    scan = scene.scan[::5]
    return pc3d.PointCloud(scan.xyz + UTM_OFFSET, None, scan.intensity)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(memory_budget.MemoryBudget, "chunk_rows", 3000)


@pytest.fixture
def input_directory(scene, tmp_path):
    for index, name in enumerate(["a.bin", "b.ply", "deep/a.xyz", "deep/c.laz"]):
        pc3d.write(tmp_path / "in" / name, scene.scan[index::20])
    return tmp_path / "in"


def read_directory_files(directory):
    files = (path for path in sorted(directory.rglob("*")) if path.is_file())
    files = (path for path in files if path.parent.name != MANIFEST_DIRECTORY)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("input_extension", "output_extension"),
    [
        *((extension, extension) for extension in HEADER_FORMATS + TABLE_FORMATS),
        (".ply", ".laz"),
        (".laz", ".ply"),
        (".xyz", ".csv"),
    ],
)
def test_streamed_output_equals_in_memory_output(
    segmenter, cloud, tmp_path, small_chunks, input_extension, output_extension
):
    non_finite_cloud = cloud[np.arange(len(cloud))]
    non_finite_cloud.xyz[:3500], non_finite_cloud.xyz[-7, 1] = np.nan, np.inf
    non_finite_cloud.intensity[-5] = 0.999  # the range must come from the whole file
    pc3d.write(source := tmp_path / f"in{input_extension}", non_finite_cloud)
    result = segmenter(input_cloud := pc3d.read(source))
    pc3d.write(tmp_path / f"in_memory{output_extension}", input_cloud, result)
    outcome = pc3d.segment_file(segmenter, source, tmp_path / f"streamed{output_extension}")
    assert (outcome.counts, outcome.unusable) == (result.counts(), 3501)
    files = read_directory_files(tmp_path)
    assert files[f"streamed{output_extension}"] == files[f"in_memory{output_extension}"]


@pytest.mark.parametrize("point_count", [0, 1, 15])
def test_tiny_file_gets_one_label_per_point(segmenter, cloud, tmp_path, point_count):
    pc3d.write(tmp_path / "a.laz", cloud[:point_count])
    pc3d.segment_file(segmenter, tmp_path / "a.laz", tmp_path / "b.laz")
    assert len(pc3d.read(tmp_path / "b.laz").labels) == point_count


def test_classification_is_kept_without_reclassify(command, cloud, tmp_path, small_chunks):
    pc3d.write(tmp_path / "a.las", cloud)
    las = laspy.read(tmp_path / "a.las")
    las.classification[-1] = 64  # only in the last chunk
    las.write(tmp_path / "a.las")
    command("segment", tmp_path / "a.las", "-o", tmp_path / "kept.las")
    command("segment", tmp_path / "a.las", "-o", tmp_path / "new.las", "--reclassify")
    kept, new = laspy.read(tmp_path / "kept.las"), laspy.read(tmp_path / "new.las")
    np.testing.assert_array_equal(kept.classification, las.classification)
    np.testing.assert_array_equal(new.input_classification, las.classification)
    codes = SEMANTICKITTI.to_codes(new.label, "asprs")
    np.testing.assert_array_equal(new.classification, codes)


def test_units_option_resolves_domain_error(command, segmenter, scene, tmp_path):
    np.savetxt(tmp_path / "a.xyz", scene.scan.xyz[::5] * 1000, "%.4f")
    arguments = "segment", tmp_path / "a.xyz", "-o", tmp_path / "b.xyz"
    assert "--units" in command(*arguments).errors[0]
    assert command(*arguments, "--units", "mm").status == 0
    labels = segmenter(scene.scan.xyz[::5]).labels
    assert np.mean(pc3d.read(tmp_path / "b.xyz").labels == labels) > 0.97


def test_directory_run_mirrors_tree_and_prints_totals(command, input_directory):
    (input_directory / "README.txt").write_text("Scans of a street.")
    (input_directory / "bad.ply").write_text("ply\n")
    for _ in range(2):  # the outputs inside the directory are not inputs
        result = command("segment", input_directory, "-o", input_directory / "out", "--overwrite")
        assert list(read_directory_files(input_directory / "out")) == ["a.ply", "b.ply", "deep/a.xyz", "deep/c.laz"]
    assert result.status == 1
    assert ["README.txt" in result.errors[0], "bad.ply" in result.errors[1]] == [True, True]
    assert "4 file(s) labelled, 1 failed" in result.out
    road_count = sum(np.sum(pc3d.read(path).labels == 8) for path in input_directory.glob("out/**/[!.]*.*"))
    assert ["road", f"{road_count:,}"] in [line.split()[:2] for line in result.out.splitlines()]


def test_glob_pattern_selects_inputs(command, input_directory, tmp_path):
    assert command("segment", input_directory / "**/a.*", "-o", tmp_path / "o", "--format", "npy").status == 0
    assert list(read_directory_files(tmp_path / "o")) == ["a.npy", "deep/a.npy"]
    assert "no file matches" in command("segment", input_directory / "*.e57", "-o", tmp_path / "o").errors[0]


def test_only_up_to_date_outputs_are_skipped(segmenter, scene, input_directory, tmp_path):
    def run_batch(segmenter=segmenter, **options):
        outcomes = pc3d.segment_files(segmenter, input_directory, tmp_path / "out", **options)
        return sorted(outcome.source.name for outcome in outcomes if not outcome.skipped)

    assert len(run_batch()) == 4
    assert run_batch() == []
    pc3d.write(input_directory / "b.ply", scene.scan[7::20])
    (tmp_path / "out/a.ply").unlink()
    (tmp_path / "out/deep/c.laz").unlink()
    assert run_batch() == ["a.bin", "b.ply", "c.laz"]
    assert len(run_batch(votes=2)) == len(run_batch(votes=2, overwrite=True)) == 4
    modified_segmenter = pc3d.Segmenter.load()
    modified_segmenter.network.class_bias.data += 1
    assert len(run_batch(modified_segmenter, votes=2)) == 4


def test_adjacent_tiles_match_labels_of_merged_file(segmenter, scene, tmp_path):
    pc3d.write(tmp_path / "all.las", pc3d.PointCloud(scene.scan.xyz[::2] + UTM_OFFSET))
    las, merged = laspy.read(tmp_path / "all.las"), segmenter(pc3d.read(tmp_path / "all.las"))
    tile_indices = (np.array(las.x) > UTM_OFFSET[0] + 3) * 2 + (np.array(las.y) > UTM_OFFSET[1] - 1)
    (tmp_path / "in").mkdir()
    for tile in range(4):
        las[tile_indices == tile].write(tmp_path / f"in/{tile}.laz")
    pc3d.segment_files(segmenter, tmp_path / "in", tmp_path / "out")
    batch_labels, isolated_labels = np.empty((2, len(merged)))
    for tile in range(4):
        batch_labels[tile_indices == tile] = pc3d.read(tmp_path / f"out/{tile}.laz").labels
        tile_cloud = pc3d.read(tmp_path / f"in/{tile}.laz")
        isolated_labels[tile_indices == tile] = segmenter(tile_cloud, force=True).labels
    assert np.mean(batch_labels == merged.labels) > 0.995 > 0.98 > np.mean(isolated_labels == merged.labels)


def test_overlapping_surveys_are_labelled_independently(segmenter, cloud, tmp_path):
    pc3d.write(tmp_path / "in/a.las", cloud)
    pc3d.write(tmp_path / "in/b.las", pc3d.PointCloud(cloud.xyz + 0.5))
    pc3d.segment_files(segmenter, tmp_path / "in", tmp_path / "out")
    isolated_labels = segmenter(pc3d.read(tmp_path / "in/a.las")).labels
    np.testing.assert_array_equal(pc3d.read(tmp_path / "out/a.las").labels, isolated_labels)


@pytest.mark.parametrize("extension", [".laz", ".ply", ".csv"])
def test_write_failure_leaves_no_partial_output(command, cloud, tmp_path, extension):
    resource = pytest.importorskip("resource")
    pc3d.write(tmp_path / "a.npy", cloud)
    original_files, limits = read_directory_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    command("segment", tmp_path / "a.npy", "-o", tmp_path / "b.npy")  # compiles, if it must
    (tmp_path / "b.npy").unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        result = command("segment", tmp_path / "a.npy", "-o", tmp_path / f"b{extension}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.status, len(result.errors)) == (1, 1)
    assert f"b{extension}: cannot be written" in result.errors[0]
    assert read_directory_files(tmp_path) == original_files


# Runs the command, and sends it $SIGNAL while it writes the output whose name starts with $OUTPUT_PREFIX.
INTERRUPTING_SCRIPT = """
import os, signal, time, pc3d.cli, pc3d.io.formats.ply as ply
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
write_ply = ply.write_ply
def write_and_signal(output, stream):
    if output.path.name.startswith(os.environ["OUTPUT_PREFIX"]):
        stream.write(b"half")
        stream.flush()
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        time.sleep(1)
    write_ply(output, stream)
ply.write_ply = write_and_signal
pc3d.cli.main()
"""


def run_python(*arguments, output_prefix="no-match", signal_number=0):
    environment = os.environ | {"OUTPUT_PREFIX": output_prefix, "SIGNAL": str(int(signal_number))}
    command_line = [sys.executable, *map(str, arguments)]
    return subprocess.run(command_line, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a kill leaves a hidden temporary file")
class TestSignalHandling:
    @pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
    def test_signal_leaves_no_partial_output(self, input_directory, name):
        original_files = read_directory_files(input_directory)
        arguments = "-c", INTERRUPTING_SCRIPT, "segment", input_directory / "b.ply", "-o", input_directory / "o.ply"
        result = run_python(*arguments, output_prefix="o", signal_number=getattr(signal, name))
        assert result.returncode != 0
        assert "Traceback" not in result.stderr
        assert read_directory_files(input_directory) == original_files

    def test_torchrun_resumes_after_kill_and_matches_single_process(self, command, input_directory, tmp_path):
        (input_directory / "a0.ply").write_text("an invalid file must not stop the other process")
        command("segment", input_directory, "-o", tmp_path / "single")
        (script := tmp_path / "interrupt.py").write_text(INTERRUPTING_SCRIPT)
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        arguments = *torchrun, "--nproc-per-node=2", script, "segment", input_directory, "-o", tmp_path / "distributed"
        run_python(*arguments, output_prefix="b", signal_number=signal.SIGKILL)
        assert "b.ply" not in read_directory_files(tmp_path / "distributed")
        result = run_python(*arguments)
        assert "1 failed" in result.stdout, result.stderr
        assert read_directory_files(tmp_path / "distributed") == read_directory_files(tmp_path / "single")


def test_directory_run_reports_unreadable_clouds_and_skips_other_files(segmenter, cloud, tmp_path):
    pc3d.write(tmp_path / "in/good.las", cloud[::9])
    las_bytes = (tmp_path / "in/good.las").read_bytes()
    (tmp_path / "in/accent.las").write_bytes(las_bytes[:26] + "Géomètre".encode("latin-1") + las_bytes[34:])
    uncounted = las_bytes[:107] + bytes(4) + las_bytes[111:247] + bytes(8) + las_bytes[255:]
    (tmp_path / "in/uncounted.las").write_bytes(uncounted)
    (tmp_path / "in/wide.txt").write_text("1 2 3\n4 5 6\n", "utf-16")
    (tmp_path / "in/notes.txt").write_text("Flown in May.\n")
    pc3d.write(tmp_path / "in/degrees.csv", pc3d.PointCloud(cloud.xyz * [1e-5, 1e-5, 1]))
    outcomes = pc3d.segment_files(segmenter, tmp_path / "in", tmp_path / "out")
    errors = {outcome.source.stem: str(outcome.error) for outcome in outcomes}
    assert errors.keys() == {"good", "accent", "uncounted", "wide", "degrees"}
    assert errors["good"] == errors["accent"] == "None"
    assert "Géomètre".encode("latin-1") in (tmp_path / "out/accent.las").read_bytes()
    assert "counts no points" in errors["uncounted"]
    assert "not UTF-8" in errors["wide"]
    assert "degrees" in errors["degrees"].split("labelled")[1]


def test_gpu_out_of_memory_is_reported_per_file(segmenter, input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(pc3d.Segmenter, "_predict_voxel_labels", Mock(side_effect=torch.OutOfMemoryError))
    outcomes = pc3d.segment_files(segmenter, input_directory, tmp_path / "out")
    assert ["GPU ran out" in str(outcome.error) for outcome in outcomes] == [True] * 4
