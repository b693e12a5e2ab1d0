"""PLY properties, meshes and corrupt files."""

from io import BytesIO

import numpy as np
import pytest
from plyfile import PlyData

import pc3d
from pc3d import PointCloud
from tests.helpers.cloud_files import MESH, write_ply_file
from tests.helpers.clouds import UTM_OFFSET, assert_read_fails, make_cloud, make_result, write_and_read


@pytest.mark.parametrize(("text", "byte_order"), [(True, "="), (False, "<"), (False, ">")])
@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("red green blue intensity label", np.uint8([51, 255])),
        ("R G B Reflectance Class", np.uint16([13107, 65535])),
        ("diffuse_red diffuse_green diffuse_blue remission semantic", np.float32([0.2, 1])),
        ("Red Green Blue scalar_Intensity scalar_Classification", np.float64([51, 255])),
    ],
)
def test_property_aliases_are_read_and_normalized(tmp_path, text, byte_order, names, values):
    *channel_names, label = names.split()
    columns = dict.fromkeys(channel_names, values) | {label: np.array([3, 6], values.dtype)}
    cloud = pc3d.read(write_ply_file(tmp_path / "a.ply", text, byte_order, **columns))
    assert cloud.rgb.tolist() == [[51] * 3, [255] * 3]
    np.testing.assert_allclose(cloud.intensity, [0.2, 1], rtol=1e-6)
    assert cloud.labels.tolist() == [3, 6]


def test_signed_intensity_is_rescaled_to_unit_range(tmp_path):
    cloud = pc3d.read(write_ply_file(tmp_path / "a.ply", intensity=np.int16([-2048, 2047])))
    assert cloud.intensity.tolist() == [0, 1]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_output_preserves_properties_elements_and_comments(tmp_path, line_end):
    (tmp_path / "a.ply").write_text(MESH, newline=line_end)
    cloud = pc3d.read(tmp_path / "a.ply")
    result = make_result(cloud)
    assert np.array_equal(write_and_read(tmp_path / "b.ply", cloud, result).labels, result.labels)

    output = PlyData.read(tmp_path / "b.ply")
    vertex = output["vertex"]
    np.testing.assert_array_equal(vertex["Z"], [0, 0, 0.1, np.nan])
    assert vertex["input_label"].tolist() == [7, 7, 9, 9]
    assert vertex["views"][2].tolist() == [0.25, 0.75]
    assert np.array_equal(vertex["confidence"], result.confidence)
    assert np.array_equal(vertex["red"], result.class_set.get_colours(result.labels)[:, 0])
    assert [face.tolist() for face in output["face"]["vertex_indices"]] == [[0, 1, 2], [0, 1, 2, 3]]
    assert {"by a scanner", "pc3d class 8 road"} <= set(output.comments)
    assert output.obj_info == ["station 4"]


def test_mesh_is_copied_after_source_is_deleted(tmp_path):
    text = MESH.replace("a scanner", "Zoë").replace("property list uchar float views\n", "")
    text = text.replace(" 7 1 0.5", " 7").replace(" 2 0.25 0.75", "").replace(" 7 0", " 7")
    (tmp_path / "a.ply").write_text(text.replace(" 9 0", " 9"), encoding="utf-8")
    for source, copy in ("ab", "bc"):  # from text, then from binary
        cloud = pc3d.read(tmp_path / f"{source}.ply")
        (tmp_path / f"{source}.ply").unlink()
        pc3d.write(tmp_path / f"{copy}.ply", cloud)
    content = (tmp_path / "c.ply").read_bytes()
    assert "comment by Zoë\n".encode() in content
    output = PlyData.read(BytesIO(content.replace("ë".encode(), b"e", 1)))  # plyfile requires ASCII
    assert [face.tolist() for face in output["face"]["vertex_indices"]] == [[0, 1, 2], [0, 1, 2, 3]]


def test_second_result_updates_class_colours(tmp_path):
    cloud = PointCloud(make_cloud().xyz)
    second_result = make_result(cloud, seed=1)
    pc3d.write(tmp_path / "b.ply", write_and_read(tmp_path / "a.ply", cloud, make_result(cloud)), second_result)
    green = PlyData.read(tmp_path / "b.ply")["vertex"]["green"]
    assert np.array_equal(green, second_result.class_set.get_colours(second_result.labels)[:, 1])


@pytest.mark.parametrize(("point", "dtype"), [((0.5, np.nan, 3), "f4"), (UTM_OFFSET, "f8")])
def test_coordinates_are_float32_only_if_lossless(tmp_path, point, dtype):
    pc3d.write(tmp_path / "a.ply", PointCloud([point]))
    assert PlyData.read(tmp_path / "a.ply")["vertex"]["x"].dtype == dtype


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("vertex 4", "vertex 999999999999", "declares"),
        ("vertex 4", "vertex -4", "corrupt"),
        ("4 0 1 2 3\n", "", "truncated"),
        ("double Z", "double W", "x, y and z"),
        ("element vertex", "element point", "no vertex element"),
        ("0.1", "0,1", "row 2"),
        ("0 0 0 7", "0 0 0 700", "corrupt"),
    ],
)
def test_corrupt_file_is_rejected(tmp_path, old, new, cause):
    (tmp_path / "a.ply").write_text(MESH.replace(old, new), encoding="utf-8")
    assert_read_fails(tmp_path / "a.ply", cause)


@pytest.mark.parametrize("name", ["bunny_bin", "platonic_shelf", "platonic_shelf_big_endian"])
def test_real_file_is_copied_with_all_elements(data, tmp_path, name):
    path = data / f"formats/ply/{name}.ply"
    cloud, original = pc3d.read(path), PlyData.read(path)
    assert np.array_equal(cloud.xyz.T, [original["vertex"][axis] for axis in "xyz"])

    pc3d.write(tmp_path / "a.ply", cloud, make_result(cloud))
    output = PlyData.read(tmp_path / "a.ply")
    for element in original:
        for column in element.data.dtype.names:
            output_column = "input_confidence" if column == "confidence" else column
            actual, expected = output[element.name][output_column], element[column]
            if expected.dtype.hasobject:  # a list property
                actual, expected = np.concatenate(actual), np.concatenate(expected)
            assert np.array_equal(actual, expected)
