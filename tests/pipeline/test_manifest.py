"""The manifest of an output directory, and the commands that rely on it."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

import pc3d
from pc3d.core.files import open_atomic_stream
from pc3d.pipeline import manifest as manifest_module
from pc3d.pipeline.manifest import MANIFEST_DIRECTORY, OutputManifest, ProtectedOutputError


def write_bytes(path, content):
    with open_atomic_stream(path) as stream:
        stream.write(content)


def run_job(source, output, config="a", overwrite=False):
    """Copy `source` as a directory run would, and return the status."""
    manifest = OutputManifest(overwrite)
    if manifest.is_up_to_date(output, config, [source]):
        return "skipped"
    try:
        with manifest.record_write(manifest.compute_job_digest(config, [source]), [source]):
            write_bytes(output, config.encode() + source.read_bytes())
    except ProtectedOutputError:
        return "protected"
    return "written"


def rewrite_preserving_mtime(path, content):
    status = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def paths(tmp_path):
    source, output = tmp_path / "input", tmp_path / "out/output"
    source.write_bytes(b"1")
    assert run_job(source, output) == "written"
    return source, output


def test_input_with_same_size_and_mtime_is_detected(paths):
    assert run_job(*paths) == "skipped"
    rewrite_preserving_mtime(paths[0], b"2")
    assert run_job(*paths) == "written"
    assert paths[1].read_bytes() == b"a2"


def test_copied_and_touched_files_are_recognised(paths, tmp_path):
    source, output = paths
    shutil.copytree(output.parent, tmp_path / "copy", copy_function=shutil.copyfile)
    os.utime(source, (1, 1))
    assert run_job(source, tmp_path / "copy/output") == "skipped"
    assert run_job(source, tmp_path / "copy/output", config="b") == "written"


def test_edited_output_is_replaced_only_with_overwrite(paths, caplog):
    rewrite_preserving_mtime(paths[1], b"xx")
    assert run_job(*paths) == "skipped"
    assert "modified after pc3d wrote it" in caplog.text
    assert run_job(*paths, config="b") == "protected"
    assert paths[1].read_bytes() == b"xx"
    assert run_job(*paths, overwrite=True) == "written"
    assert run_job(*paths, config="b") == "written"


@pytest.mark.parametrize("content", [None, b"", b"\xff\0", b"[]", b"[" * 10**5, b'{"version": 2}'])
def test_missing_or_corrupt_record_protects_output(paths, content):
    (record,) = (paths[1].parent / MANIFEST_DIRECTORY).iterdir()
    record.unlink() if content is None else record.write_bytes(content)
    assert run_job(*paths, config="b") == "protected"
    assert paths[1].read_bytes() == b"a1"
    assert [run_job(*paths, overwrite=True), run_job(*paths)] == ["written", "skipped"]


def test_unrecorded_sidecar_is_not_overwritten(tmp_path):
    (sidecar := tmp_path / "a.wdp").write_bytes(b"foreign")
    with pytest.raises(ProtectedOutputError, match="wdp"), OutputManifest().record_write():
        write_bytes(sidecar, b"waveforms")
    assert sidecar.read_bytes() == b"foreign"


def test_edit_during_write_is_kept(paths):
    output = paths[1]
    with pytest.raises(ProtectedOutputError), OutputManifest().record_write(), open_atomic_stream(output):
        output.write_bytes(b"correction")
    assert output.read_bytes() == b"correction"


@pytest.mark.parametrize("rename_count", range(3))
@pytest.mark.parametrize("next_config", "ab")
@pytest.mark.parametrize("overwrite", [False, True])
def test_interrupted_write_is_recovered(paths, monkeypatch, rename_count, next_config, overwrite):
    remaining, replace = iter(range(rename_count)), Path.replace

    def interrupt_rename(path, target):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_rename)
        with pytest.raises(KeyboardInterrupt):
            run_job(*paths, config="b", overwrite=overwrite)
    assert run_job(*paths, config=next_config) != "protected"
    assert paths[1].read_bytes() == next_config.encode() + b"1"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no change time to key the cache on")
def test_rerun_uses_cached_digests(paths, monkeypatch):
    monkeypatch.setattr(manifest_module, "_TIMESTAMP_RESOLUTION_NS", 0)
    assert run_job(*paths) == "skipped"
    monkeypatch.setattr(manifest_module, "_hash_file", hash_file := Mock())
    assert run_job(*paths) == "skipped"
    hash_file.assert_not_called()


@pytest.mark.parametrize("seed", range(5))
def test_random_operation_sequences_preserve_edits(paths, seed):
    (source, output), rng, edit = paths, np.random.default_rng(seed), None
    for action in rng.choice(["input", "edit", "delete", "run", "run", "run"], 60):
        if action == "input":
            rewrite_preserving_mtime(source, rng.bytes(1))
        elif action == "edit":
            output.write_bytes(edit := b"x" + rng.bytes(1))
        elif action == "delete":
            output.unlink(missing_ok=True)
            edit = None
        else:
            run_job(source, output, config := str(rng.choice(["a", "b"])))
            assert output.read_bytes() == (edit or config.encode() + source.read_bytes())


def test_segment_reports_protected_outputs_and_continues(command, scene, tmp_path):
    for index, name in enumerate("abc"):
        pc3d.write(tmp_path / f"in/{name}.ply", scene.scan[index::40])
    output_directory = tmp_path / "out"
    write_bytes(output_directory / "a.ply", b"foreign")
    arguments = "segment", tmp_path / "in", "-o", output_directory
    result = command(*arguments)
    assert (result.status, len(result.errors)) == (1, 1)
    assert "a.ply: kept and not updated" in result.errors[0]
    assert "2 file(s) labelled, 1 kept and not updated, 0 failed" in result.out
    assert (output_directory / "a.ply").read_bytes() == b"foreign"
    (output_directory / "a.ply").unlink()
    (output_directory / "b.ply").write_bytes(b"edited")
    result = command(*arguments)
    assert (result.status, len(result.errors)) == (0, 1)
    assert (output_directory / "b.ply").read_bytes() == b"edited"
    assert "3 file(s) labelled" in command(*arguments, "--overwrite").out


def test_stereo_keeps_an_edited_output(command, scene, tmp_path):
    for side, image in {"left": scene.left, "right": scene.right}.items():
        (tmp_path / side).mkdir()
        cv2.imwrite(str(tmp_path / side / "0.png"), image[::3, ::3])
    output_directory = tmp_path / "out"
    arguments = (
        *("stereo", tmp_path / "left", tmp_path / "right", "--focal", 240, "--baseline", 0.54),
        *("--no-labels", "-o", output_directory, "--preview", output_directory),
    )
    assert command(*arguments).status == command(*arguments).status == 0
    (output_directory / "0-preview.png").write_bytes(b"edited")
    (output_directory / "0.ply").unlink()
    result = command(*arguments)
    assert result.status == 1
    assert "0-preview.png: kept" in result.errors[0]
    assert (output_directory / "0-preview.png").read_bytes() == b"edited"
    assert len(pc3d.read(output_directory / "0.ply")) > 1000
    assert command(*arguments, "--overwrite").status == 0


def test_predict_keeps_an_edited_output(command, scene, tmp_path):
    for index, name in enumerate("ab"):
        pc3d.write(tmp_path / f"data/{name}.las", pc3d.PointCloud(scene.scan.xyz[index::40]))
    arguments = "predict", "folder", "--data", tmp_path / "data", "--model", "lidar-aerial"
    arguments += "-o", tmp_path / "out"
    assert command(*arguments).status == 0
    edited, deleted = sorted((tmp_path / "out").glob("[ab]*"))
    edited.write_bytes(b"1\n")
    deleted.unlink()
    assert command(*arguments).status == 1
    assert (edited.read_bytes(), deleted.exists()) == (b"1\n", True)
    assert command(*arguments, "--overwrite").status == 0
    assert edited.read_bytes() != b"1\n"


def test_earlier_outputs_below_input_directory_are_skipped(command, scene, tmp_path):
    def list_outputs(name):
        return [path.relative_to(tmp_path / name).as_posix() for path in (tmp_path / name).rglob("*.ply")]

    pc3d.write(tmp_path / "in/deep/a.ply", scene.scan[::40])
    pc3d.segment_files(segmenter := pc3d.Segmenter.load(), tmp_path / "in", tmp_path / "in/first")
    result = command("segment", tmp_path / "in", "-o", tmp_path / "in/second")
    assert (result.status, len(result.errors)) == (0, 1)
    assert "1 earlier output(s) of pc3d skipped" in result.errors[0]
    pc3d.segment_files(segmenter, tmp_path / "in", tmp_path / "third")
    pc3d.segment_files(segmenter, tmp_path / "in/first", tmp_path / "relabelled")
    assert list_outputs("in/second") == list_outputs("third") == list_outputs("relabelled") == ["deep/a.ply"]
