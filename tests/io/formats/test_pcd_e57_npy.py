"""PCD, E57 and NumPy files."""

import numpy as np
import pye57
import pytest

import pc3d
from tests.helpers.cloud_files import ROWS, make_pcd_bytes
from tests.helpers.clouds import assert_read_fails, make_cloud, make_result, write_and_read


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_output_preserves_fields_and_header(tmp_path, encoding):
    (tmp_path / "a.pcd").write_bytes(make_pcd_bytes(encoding))
    cloud = pc3d.read(tmp_path / "a.pcd")
    np.testing.assert_array_equal(cloud.xyz, [[1, 2, 3], [np.nan, 0, 0.5]] * 2)
    assert cloud.rgb[:2].tolist() == [[0x10, 0x20, 0x30], [0x40, 0x50, 0x60]]

    pc3d.write(tmp_path / "b.pcd", cloud, result := make_result(cloud))
    header, body = (tmp_path / "b.pcd").read_bytes().split(b"DATA binary\n")
    for line in ("# by Zoë", "HEIGHT 2", "VIEWPOINT 1 2 3", "FIELDS x y z rgb h t label confidence"):
        assert line in header.decode()
    copied_fields = [field for field in ROWS.dtype.descr if field[0] != "_"]
    table = np.frombuffer(body, [*copied_fields, ("label", "i4"), ("confidence", "f4")])
    for name, *_ in copied_fields:
        np.testing.assert_array_equal(table[name], ROWS[name])
    np.testing.assert_array_equal(table["label"], result.labels)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_corrupt_pcd_is_rejected(tmp_path, encoding):
    content = make_pcd_bytes(encoding)
    for corrupt_content, cause in [
        (content[:-8], "truncated"),
        (content.replace(b"POINTS 4", b"POINTS 99999999999"), "declares"),
        (content.replace(b"SIZE 4 ", b"SIZE "), "differ in length"),
        (content.replace(b"FIELDS x", b"FIELDS u"), "x, y and z"),
    ]:
        (tmp_path / "a.pcd").write_bytes(corrupt_content)
        assert_read_fails(tmp_path / "a.pcd", cause)


@pytest.mark.parametrize(
    ("name", "point_count"), [("lamppost", 1771), ("learn0", 307200), ("min_cut_segmentation_tutorial", 9311)]
)
def test_real_pcd_round_trips(data, tmp_path, name, point_count):
    cloud = pc3d.read(path := data / f"formats/pcd/{name}.pcd")
    loaded = write_and_read(tmp_path / "a.pcd", cloud)
    assert len(cloud) == point_count
    for attribute in ("xyz", "rgb", "labels"):
        np.testing.assert_array_equal(getattr(loaded, attribute), getattr(cloud, attribute))
    if name != "learn0":
        np.testing.assert_array_equal(cloud.xyz, np.loadtxt(path, "f4", skiprows=11))


def read_xyz_with_pye57(path):
    with pye57.E57(str(path)) as file:
        scans = [file.read_scan(n, ignore_missing_fields=True) for n in range(file.scan_count)]
    return np.vstack([np.stack([scan[f"cartesian{a}"] for a in "XYZ"], axis=1) for scan in scans])


def test_e57_scans_are_transformed_by_their_poses(tmp_path):
    path, cloud = tmp_path / "a.e57", make_cloud()
    fields = {f"cartesian{axis}": values for axis, values in zip("XYZ", cloud.xyz.T, strict=True)}
    fields |= dict(zip(["colorRed", "colorGreen", "colorBlue"], cloud.rgb.T, strict=True))
    invalid = np.arange(len(cloud)) == 3
    fields |= {"intensity": cloud.intensity, "cartesianInvalidState": np.int8(invalid * 2)}
    with pye57.E57(str(path), "w") as file:
        file.write_scan_raw(fields)
        file.write_scan_raw(fields, rotation=np.r_[0.6, 0, 0, 0.8], translation=np.r_[6e5, 5e6, 30])
    loaded = pc3d.read(path)
    np.testing.assert_array_equal(loaded.get_finite_mask(), np.tile(~invalid, 2))
    np.testing.assert_allclose(loaded.xyz[loaded.get_finite_mask()], read_xyz_with_pye57(path), rtol=0, atol=1e-8)
    np.testing.assert_array_equal(loaded.rgb, np.vstack([cloud.rgb] * 2))
    np.testing.assert_allclose(loaded.intensity, np.tile(cloud.intensity, 2), atol=1e-6)

    path.write_bytes(path.read_bytes()[:-1500])
    assert_read_fails(path, "truncated")
    with pytest.raises(pc3d.InputError, match="not written"):
        pc3d.write(tmp_path / "b.e57", cloud)


@pytest.mark.parametrize("name", ["A_moved_B", "bunnyDouble"])
def test_real_e57_matches_pye57(data, name):
    path = data / f"formats/e57/{name}.e57"
    np.testing.assert_allclose(pc3d.read(path).xyz, read_xyz_with_pye57(path), rtol=0, atol=1e-9)


@pytest.mark.parametrize("convert_layout", [np.copy, np.asfortranarray, lambda a: a.reshape(20, 10, -1)])
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_numpy_array_round_trips_in_any_layout(tmp_path, convert_layout, dtype):
    cloud = make_cloud()
    np.save(tmp_path / "a.npy", rows := convert_layout(np.c_[cloud.xyz, cloud.rgb].astype(dtype)))
    loaded = pc3d.read(tmp_path / "a.npy")
    np.testing.assert_array_equal(np.c_[loaded.xyz, loaded.rgb], rows.reshape(-1, 6))
    pc3d.write(tmp_path / "b.npy", loaded)
    np.testing.assert_array_equal(np.load(tmp_path / "b.npy"), rows)
    pc3d.write(tmp_path / "c.npy", loaded, result := make_result(loaded))
    table = np.load(tmp_path / "c.npy")
    np.testing.assert_array_equal(table["z"], rows[..., 2])
    np.testing.assert_array_equal(table["label"].ravel(), result.labels)


@pytest.mark.parametrize("array", [np.zeros((3, 500)), np.zeros(9), np.array([{}]), np.array(1)])
def test_non_cloud_arrays_are_rejected(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    assert_read_fails(tmp_path / "a.npy", "not a cloud|objects")
