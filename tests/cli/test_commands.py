import os
import subprocess
import sys

import cv2
import numpy as np
import pytest

import pc3d
from pc3d.core.classes import SEMANTICKITTI, STEREO_STREET


@pytest.fixture
def scan_path(scene, tmp_path):
    pc3d.write(tmp_path / "scan.bin", scene.scan[::5])
    return tmp_path / "scan.bin"


def write_stereo_inputs(scene, directory, baseline_scale=1.0):
    """Write a pair and its calibration, and return the arguments of `pc3d stereo`."""
    for name in ("left", "right"):
        cv2.imwrite(str(directory / f"{name}.png"), getattr(scene, name)[..., ::-1])
    rig = scene.rig
    translations = {"P2": 0, "P3": -rig.focal * rig.baseline * baseline_scale}
    lines = (f"{key}: {rig.focal} 0 {rig.cx} {x} 0 {rig.focal} {rig.cy} 0 0 0 1 0\n" for key, x in translations.items())
    (directory / "calib.txt").write_text("".join(lines))
    return directory / "left.png", directory / "right.png", "--calib", directory / "calib.txt"


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def assert_fails_with_message(result, *expected_texts):
    assert result.status == 1
    assert len(result.errors) == 1
    assert all(text in result.errors[0] for text in expected_texts), result.errors


def test_cli_import_does_not_load_torch_numba_or_numpy():
    result = run_python("import sys, pc3d.cli; print({'torch', 'numba', 'numpy'} & set(sys.modules))")
    assert result.stdout == "set()\n"


def test_compilation_notice_is_printed_only_on_first_run(tmp_path):
    code = (
        "import pc3d.cli.console as console, numpy as np, pc3d_kernels.cpu.points.voxel_grid as grid\n"
        "with console.redirect_log_messages(): grid.fill_hash_priorities(np.ones(1, 'u8'), 0, np.ones(1))"
    )
    first_run, second_run = (run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (first_run.stderr.count("Compiling"), second_run.stderr) == (1, "")


def test_missing_extra_prints_install_command():
    result = run_python(
        "import sys, pc3d.cli; sys.modules['accelerate'] = None\n"
        "sys.argv = 'pc3d train own-data --data . -o run'.split(); pc3d.cli.main()"
    )
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "pip install '.[train]'" in result.stderr


def test_demo_writes_labelled_clouds_and_image(command, tmp_path):
    result = command("demo", "-o", tmp_path)
    assert (result.status, result.errors) == (0, [])
    assert "generated" in result.out
    for name in ("scan.ply", "stereo.ply"):
        assert len(np.unique(pc3d.read(tmp_path / name).labels)) >= 6
    assert cv2.imread(str(tmp_path / "demo.png")).std() > 20


@pytest.mark.parametrize("extension", ["ply", "laz", "label"])
def test_segment_output_matches_segmenter_labels(command, scan_path, extension):
    output_path = scan_path.with_name(f"out.{extension}")
    assert command("segment", scan_path, "-o", output_path).status == 0
    labels = pc3d.Segmenter.load()(pc3d.read(scan_path)).labels
    if extension == "label":
        np.testing.assert_array_equal(np.fromfile(output_path, "<u4"), SEMANTICKITTI.to_codes(labels, "semantickitti"))
    else:
        np.testing.assert_array_equal(pc3d.read(output_path).labels, labels)


def test_segment_reports_non_finite_row_count(command, scan_path):
    rows = np.fromfile(scan_path, "<f4").reshape(-1, 4)
    rows[[3, 9], 0] = np.nan, np.inf
    rows.tofile(scan_path)
    assert "2 rows with NaN or infinity" in command("segment", scan_path, "-o", scan_path.with_suffix(".ply")).out


def test_segment_continues_after_truncated_file(command, scan_path, tmp_path):
    (tmp_path / "[bold]partial\n.bin").write_bytes(scan_path.read_bytes()[:-3])
    result = command("segment", tmp_path / "[bold]partial\n.bin", scan_path, "-o", tmp_path / "out")
    assert_fails_with_message(result, "[bold]partial\\n.bin", "truncated")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {".pc3d-manifest", "scan.ply"}


def test_segment_never_overwrites_input(command, scene, tmp_path):
    pc3d.write(tmp_path / "a.ply", scene.scan[::50])
    original_bytes = (tmp_path / "a.ply").read_bytes()
    for output_path in (tmp_path / "a.ply", tmp_path):
        assert_fails_with_message(command("segment", tmp_path / "a.ply", "-o", output_path), "never overwritten")
    assert_fails_with_message(command("segment", tmp_path / "a.ply", "a.bin", "-o", tmp_path / "o"), "both")
    assert (tmp_path / "a.ply").read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [(["--model", "nope"], "lidar-street"), (["--device", "tpu"], "cpu"), (["--device", "cuda:99"], "no GPU")],
)
def test_invalid_option_writes_no_output(command, scan_path, options, expected_text):
    assert_fails_with_message(
        command("segment", scan_path, "-o", scan_path.with_suffix(".ply"), *options), expected_text
    )
    assert list(scan_path.parent.iterdir()) == [scan_path]


def test_force_skips_domain_validation(command, scan_path):
    (np.fromfile(scan_path, "<f4").reshape(-1, 4) * np.float32([1000, 1000, 1000, 1])).tofile(scan_path)
    output_path = scan_path.with_suffix(".ply")
    assert_fails_with_message(command("segment", scan_path, "-o", output_path), "scan.bin", "millimetres", "--force")
    assert not output_path.exists()
    assert command("segment", scan_path, "-o", output_path, "--force").status == 0


def test_stereo_labels_match_generated_ground_truth(command, scene, tmp_path):
    assert command("stereo", *write_stereo_inputs(scene, tmp_path), "-o", tmp_path / "o.ply").status == 0
    output_cloud, cloud = (pc3d.read(tmp_path / "o.ply"), pc3d.stereo.reconstruct(scene.left, scene.right, scene.rig))
    np.testing.assert_allclose(output_cloud.xyz, cloud.xyz)
    np.testing.assert_array_equal(output_cloud.rgb, cloud.rgb)
    ground_truth = STEREO_STREET.from_codes(scene.pixel_labels[*cloud.pixels.T[::-1]], "semantickitti")
    assert np.mean(output_cloud.labels == ground_truth) > 0.8


def test_stereo_writes_out_of_domain_cloud_without_labels(command, scene, tmp_path):
    result = command("stereo", *write_stereo_inputs(scene, tmp_path, baseline_scale=0.01), "-o", tmp_path / "o.ply")
    cloud = pc3d.read(tmp_path / "o.ply")
    assert (result.status, cloud.labels) == (0, None)
    assert len(cloud) > 100_000
    assert "m across" in result.errors[0]
    assert "unlabelled" in result.out


def test_stereo_no_labels_option_omits_labels(command, scene, tmp_path):
    assert command("stereo", *write_stereo_inputs(scene, tmp_path), "-o", tmp_path / "o.laz", "--no-labels").status == 0
    assert pc3d.read(tmp_path / "o.laz").labels is None


def test_stereo_rejects_images_of_different_sizes(command, scene, tmp_path):
    arguments = write_stereo_inputs(scene, tmp_path)
    cv2.imwrite(str(arguments[1]), scene.right[1:])
    assert_fails_with_message(command("stereo", *arguments, "-o", tmp_path / "o.ply"), "right.png", "374")
    assert not (tmp_path / "o.ply").exists()
