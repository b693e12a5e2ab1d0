"""The options `--keep-classes` and `--columns` of `pc3d segment`, and its per-file summary."""

import laspy
import numpy as np
import pytest

import pc3d


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--keep-classes", "2"], "needs --reclassify"),
        (["--keep-classes", "2,water", "--reclassify"], "from 0 to 255"),
        (["--keep-classes", "256", "--reclassify"], "contains 256"),
        (["--keep-classes", "", "--reclassify"], "from 0 to 255"),
    ],
)
def test_invalid_keep_classes_is_rejected(command, tmp_path, arguments, expected):
    result = command("segment", tmp_path, "-o", tmp_path / "out", *arguments)
    assert (result.status, len(result.errors)) == (1, 1)
    assert expected in result.errors[0]


def test_summary_states_classification_and_noise(command, scene, tmp_path):
    source, output = tmp_path / "a.las", tmp_path / "b.las"
    pc3d.write(source, pc3d.PointCloud(scene.scan.xyz[::20]))
    las = laspy.read(source)
    las.classification[:9] = [9, 9, 64, 64, 7, 7, 7, 18, 18]
    las.write(source)
    summary = command("segment", source, "-o", output).out
    assert "classification: kept as in the input; --reclassify" in summary
    assert "noise: 5 points excluded (3 low, 2 high)" in summary
    summary = command("segment", source, "-o", output, "--reclassify", "--keep-classes", "9, 17").out
    assert "classification: written" in summary
    codes = np.array(laspy.read(output).classification[:4])
    assert list(codes[:2]) == [9, 9]
    assert 64 not in codes


def test_columns_and_units_apply_in_a_directory_run(command, scene, tmp_path):
    xyz = scene.scan.xyz[::20]
    (tmp_path / "in").mkdir()
    np.savetxt(tmp_path / "in/a.txt", xyz[:, ::-1] / 0.3048, "%.4f")
    options = "--columns", "z,y,x", "--units", "ft", "--format", "ply"
    result = command("segment", tmp_path / "in", "-o", tmp_path / "out", *options)
    assert "unit: feet, from the units option" in result.out
    np.testing.assert_allclose(pc3d.read(tmp_path / "out/a.ply").xyz, xyz, atol=1e-3)
