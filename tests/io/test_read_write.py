"""Reading and writing behaviour that all formats share."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d import InputError, PointCloud
from pc3d.core.classes import STEREO_STREET
from pc3d.io import check_writable
from pc3d.io.formats.common.normalization import compute_float32_error
from tests.helpers.clouds import (
    HEADER_FORMATS,
    TABLE_FORMATS,
    UTM_OFFSET,
    assert_read_fails,
    make_cloud,
    make_result,
    write_and_read,
)


def make_returns(point_count, seed=0):
    rng = np.random.default_rng(seed)
    return_counts = rng.integers(2, 8, point_count)
    return np.c_[rng.integers(1, return_counts + 1), return_counts]


@pytest.mark.parametrize("extension", HEADER_FORMATS + TABLE_FORMATS)
@given(
    point_count=st.integers(1, 60),
    seed=st.integers(0, 1000),
    offset=st.sampled_from([(0, 0, 0), UTM_OFFSET]),
    outlier_offset=st.sampled_from([0, 300_000]),
    non_finite_values=st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=3),
)
def test_round_trip_preserves_attributes_and_labels(
    tmp_path_factory, extension, point_count, seed, offset, outlier_offset, non_finite_values
):
    cloud = make_cloud(point_count, seed, offset)
    cloud.xyz[-1, 0] += outlier_offset
    for axis, value in enumerate(non_finite_values):
        cloud.xyz[(seed + axis) % point_count, axis] = value
    result = make_result(cloud, seed)
    loaded = write_and_read(tmp_path_factory.mktemp("io") / f"a{extension}", cloud, result)

    is_finite = result.labels >= 0
    assert np.array_equal(np.isfinite(loaded.xyz).all(axis=1), is_finite)
    # PCD rounds local coordinates to float32, and keeps all others exactly.
    if extension == ".pcd" and compute_float32_error(cloud.xyz) <= 0.0005:
        cloud.xyz[:] = cloud.xyz.astype(np.float32)
    tolerance = 1e-4 if extension in (".las", ".laz") else 0
    np.testing.assert_allclose(loaded.xyz[is_finite], cloud.xyz[is_finite], rtol=0, atol=tolerance)
    np.testing.assert_allclose(loaded.intensity, cloud.intensity, atol=1e-5)
    assert np.array_equal(loaded.rgb, cloud.rgb)
    assert np.array_equal(loaded.labels, result.labels)


@pytest.mark.parametrize("extension", HEADER_FORMATS + TABLE_FORMATS)
def test_return_numbers_are_kept_edited_and_removed(tmp_path, extension):
    cloud = make_cloud()
    for step, returns in enumerate([make_returns(200), make_returns(200, seed=1), None]):
        cloud.returns = returns
        cloud = write_and_read(tmp_path / f"{step}{extension}", cloud)
        assert np.array_equal(cloud.returns, returns)


@pytest.mark.parametrize(
    "header",
    [
        "ReturnNumber,NumberOfReturns",
        "Return Number,Number Of Returns",
        "scalar_Return_Number,scalar_Number_Of_Returns",
    ],
)
def test_return_number_column_aliases_are_read(tmp_path, header):
    (path := tmp_path / "a.csv").write_text(f"X,Y,Z,{header}\n0,0,0,2.000,3.000\n1,1,1,,\n")
    assert pc3d.read(path).returns.tolist() == [[2, 3], [0, 0]]
    path.write_text(f"X,Y,Z,{header}\n0,0,0,first,2\n")
    assert pc3d.read(path).returns is None


def test_return_numbers_above_255_are_clipped(tmp_path):
    fields = [*((axis, "f4") for axis in "xyz"), ("returnnumber", "u2"), ("numberofreturns", "u2")]
    np.save(tmp_path / "a.npy", np.array([(0, 0, 0, 2, 257)], fields))
    assert pc3d.read(tmp_path / "a.npy").returns.tolist() == [[2, 255]]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("second_value", "expected"), [("0", [1, 0]), ("-1e300", [np.nan, np.nan])])
def test_values_beyond_float32_are_read_without_warning(tmp_path, second_value, expected):
    (path := tmp_path / "a.csv").write_text(f"x,y,z,intensity,depth_error\n1,2,3,1e300,1e300\n4,5,6,{second_value},1\n")
    cloud = pc3d.read(path)
    np.testing.assert_array_equal(cloud.intensity, expected)
    assert cloud.depth_error.tolist() == [np.inf, 1]


@pytest.mark.parametrize("extension", HEADER_FORMATS)
class TestHeaderFormats:
    def test_empty_cloud_round_trips(self, tmp_path, extension):
        cloud = make_cloud(0)
        loaded = write_and_read(tmp_path / f"a{extension}", cloud, make_result(cloud))
        assert len(loaded) == len(write_and_read(tmp_path / f"b{extension}", loaded)) == 0

    def test_absent_attributes_stay_absent(self, tmp_path, extension):
        cloud = PointCloud(make_cloud().xyz)
        unlabelled = write_and_read(tmp_path / f"a{extension.upper()}", cloud)
        assert unlabelled.rgb is unlabelled.intensity is unlabelled.labels is None
        labelled = write_and_read(tmp_path / f"b{extension}", cloud, make_result(cloud))
        assert labelled.rgb is labelled.intensity is None

    def test_low_intensity_is_not_rescaled_as_eight_bit(self, tmp_path, extension):
        cloud = PointCloud(np.eye(3), intensity=[0.001, 0.002, 0])
        loaded = write_and_read(tmp_path / f"a{extension}", cloud)
        np.testing.assert_allclose(loaded.intensity, cloud.intensity, atol=1e-5)

    def test_cloud_labels_and_nan_rows_are_written_without_result(self, tmp_path, extension):
        cloud = PointCloud([[1, 2, 3], [np.nan, 0, 0], [4, 5, 6]], labels=[40, 259, 0])
        loaded = write_and_read(tmp_path / f"a{extension}", cloud)
        assert loaded.labels.tolist() == [40, 259, 0]
        assert np.isnan(loaded.xyz[:, 0]).tolist() == [False, True, False]

    def test_second_result_replaces_labels(self, tmp_path, extension):
        cloud = make_cloud()
        first_output = write_and_read(tmp_path / f"a{extension}", cloud, make_result(cloud))
        second_result = make_result(cloud, 1, STEREO_STREET)
        second_output = write_and_read(tmp_path / f"b{extension}", first_output, second_result)
        assert np.array_equal(second_output.labels, second_result.labels)
        stored = (tmp_path / f"b{extension}").read_bytes()
        assert b"input_label" not in stored
        assert b"bicycle" not in stored

    def test_modified_attributes_are_written(self, tmp_path, extension):
        cloud = write_and_read(tmp_path / f"a{extension}", make_cloud())
        cloud.xyz += UTM_OFFSET
        cloud.intensity[:10] = 0.5
        cloud.rgb = None
        cloud.labels = np.arange(len(cloud), dtype=np.int32)
        loaded = write_and_read(tmp_path / f"b{extension}", cloud)
        np.testing.assert_allclose(loaded.xyz, cloud.xyz, rtol=0, atol=1e-4)
        np.testing.assert_allclose(loaded.intensity, cloud.intensity, atol=1e-5)
        assert loaded.rgb is None
        assert np.array_equal(loaded.labels, cloud.labels)

    def test_source_file_is_never_overwritten(self, tmp_path, extension):
        path = tmp_path / f"a{extension}"
        cloud = write_and_read(path, make_cloud())
        original_bytes = path.read_bytes()
        for subset in (cloud, cloud[:5]):
            with pytest.raises(InputError, match="never overwritten"):
                pc3d.write(path, subset)
        assert path.read_bytes() == original_bytes

    def test_truncated_file_is_rejected_without_output(self, tmp_path, extension, capfd):
        path = tmp_path / f"a{extension}"
        cloud = make_cloud()
        pc3d.write(path, cloud, make_result(cloud))
        content = path.read_bytes()
        for length in range(5, len(content) - 30, 97):
            path.write_bytes(content[:length])
            assert_read_fails(path, "truncated")
        assert capfd.readouterr() == ("", "")

    def test_empty_or_random_file_is_rejected(self, tmp_path, extension):
        path = tmp_path / f"a{extension}"
        path.touch()
        assert_read_fails(path, "empty")
        path.write_bytes(np.random.default_rng(0).bytes(1600))
        assert_read_fails(path, "not a")


@pytest.mark.parametrize("extension", TABLE_FORMATS)
def test_tables_round_trip_empty_modified_and_relabelled_clouds(tmp_path, extension):
    assert len(write_and_read(tmp_path / f"0{extension}", make_cloud(0))) == 0
    cloud = write_and_read(tmp_path / f"a{extension}", make_cloud())
    np.testing.assert_array_equal(cloud.rgb, make_cloud().rgb)
    cloud.xyz += UTM_OFFSET
    for seed in (1, 2):
        result = make_result(cloud, seed)
        cloud = write_and_read(tmp_path / f"{seed}{extension}", cloud, result)
        np.testing.assert_array_equal(cloud.labels, result.labels)
        np.testing.assert_array_equal(cloud.xyz, make_cloud().xyz + UTM_OFFSET)
    assert b"input_label" in (tmp_path / f"2{extension}").read_bytes()


@pytest.mark.parametrize("extension", HEADER_FORMATS + TABLE_FORMATS)
def test_units_scale_cloud_but_not_stored_coordinates(tmp_path, extension):
    stored = write_and_read(tmp_path / f"a{extension}", make_cloud())
    cloud = pc3d.read(tmp_path / f"a{extension}", units="ft")
    np.testing.assert_allclose(cloud.xyz, stored.xyz * 0.3048)
    copy = write_and_read(tmp_path / f"b{extension}", cloud, make_result(cloud))
    np.testing.assert_array_equal(copy.xyz, stored.xyz)
    cloud.xyz += 0.3048
    np.testing.assert_allclose(write_and_read(tmp_path / f"c{extension}", cloud).xyz, stored.xyz + 1)
    with pytest.raises(InputError, match="unknown unit 'furlong'"):
        pc3d.read(tmp_path / f"a{extension}", units="furlong")


def test_missing_file_and_unknown_extension_are_rejected(tmp_path):
    assert_read_fails(tmp_path / "absent.ply", "no such file")
    (tmp_path / "a.obj").write_text("v 0 0 0")
    assert_read_fails(tmp_path / "a.obj", r"unknown file type \.obj.*\.ply")


@pytest.mark.parametrize(
    ("name", "labelled", "cause"),
    [
        ("a.obj", True, "unknown file type"),
        ("a", True, "no extension"),
        ("", True, "is a directory"),
        ("input.ply", True, "never overwritten"),
        ("a.label", False, "no labels"),
        ("a.bin", True, "cannot hold labels"),
    ],
)
def test_check_writable_rejects_invalid_output_path(tmp_path, name, labelled, cause):
    (tmp_path / "input.ply").touch()
    with pytest.raises(InputError, match=cause):
        check_writable(tmp_path / name, [tmp_path / "input.ply"], labelled)


def test_failed_write_keeps_existing_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "a.las"
    path.write_text("old")
    with pytest.raises(InputError, match=r"write \.ply"):
        pc3d.write(path, PointCloud([[0, 0, 0], [1e12, 0, 0]]))
    with pytest.raises(InputError, match="5 labels"):
        pc3d.write(path, make_cloud(), make_result(make_cloud(5)))
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_io_import_does_not_load_slow_modules():
    slow_modules = "{'torch', 'numba', 'laspy', 'plyfile'}"
    code = f"import sys, pc3d.io; assert not {slow_modules} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
