"""PLY, PCD and NumPy headers as exporters write them, and headers with oversized values."""

import struct

import numpy as np
import pytest
from imagecodecs import lzf_encode

import pc3d
from pc3d.io.formats.registry import open_reader
from tests.helpers.clouds import UTM_OFFSET, assert_read_fails, make_result
from tests.helpers.header_files import PCD_HEADER, XYZ, write_file

EXTENSIONS = [".ply", ".pcd"]


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("is_ascii", [False, True])
def test_header_accepts_any_whitespace_case_and_line_ending(tmp_path, extension, is_ascii):
    for edit in [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b" \n"),
        lambda text: text.replace(b"\n", b"\n\n  ", 7),
        lambda text: text.replace(b" ", b" \t"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"FIELDS", b"COLUMNS").replace(b"float ", b"float32 "),
        lambda text: text.replace(b"SIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\n", b""),
        lambda text: text.replace(b"end_header", b"obj_info a\ncomment\nend_header"),
        bytes.upper,
        bytes.lower,
    ]:
        path = write_file(tmp_path / f"a{extension}", edit, is_ascii)
        np.testing.assert_array_equal(pc3d.read(path).xyz, XYZ)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("text", ["Höhe…à".encode(), b"H\xf6he\x85\xa0", "高度".encode("gbk")])
def test_non_ascii_comments_and_names_are_copied_verbatim(tmp_path, extension, text):
    field = {
        b"end_header": b"property list uchar int " + text + b"\nend_header",
        b"x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1": b"x y z " + text,
    }

    def add_field(content):
        for old, new in field.items():
            content = content.replace(old, new)
        return content.replace(b".0\n4", b".0 0\n4").replace(b"6.0", b"6.0 0")

    cloud = pc3d.read(write_file(tmp_path / f"a{extension}", add_field, True, text))
    pc3d.write(copy := tmp_path / f"b{extension}", cloud, make_result(cloud))
    assert copy.read_bytes().count(b" " + text) == 2
    np.testing.assert_array_equal(pc3d.read(copy).xyz, XYZ)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_ascii_map_coordinates_declared_as_float32_keep_precision(tmp_path, extension):
    xyz = np.array([[0, 0, 0], UTM_OFFSET])
    cloud = pc3d.read(write_file(tmp_path / f"a{extension}", is_ascii=True, xyz=xyz))
    np.testing.assert_array_equal(cloud.xyz, xyz)
    pc3d.write(copy := tmp_path / f"b{extension}", cloud)
    np.testing.assert_array_equal(pc3d.read(copy).xyz, xyz)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize(
    ("comment", "metres_per_unit"),
    [
        (b"Units: millimeters", 0.001),
        (b"unit=ft", 0.3048),
        (b"crs EPSG:2227", 1200 / 3937),
        (b"epsg 2227", 1200 / 3937),
        (b'LOCAL_CS["site",UNIT["foot",0.3048],AXIS["X",EAST],AXIS["Y",NORTH]]', 0.3048),
        (b"epsg 0", 1),
        (b"projection: UTM 30N", 1),
        (b"unit normals in world space", 1),
        (b"converted from EPSG:2227", 1),
    ],
)
def test_declared_unit_scales_the_cloud_but_not_the_copy(tmp_path, extension, comment, metres_per_unit):
    cloud = pc3d.read(path := write_file(tmp_path / f"a{extension}", comment=comment))
    np.testing.assert_allclose(cloud.xyz, np.float64(XYZ) * metres_per_unit)
    assert (open_reader(path).unit_source is None) == (metres_per_unit == 1)
    pc3d.write(copy := tmp_path / f"b{extension}", cloud, make_result(cloud))
    np.testing.assert_array_equal(pc3d.read(copy).xyz, cloud.xyz)
    np.testing.assert_array_equal(pc3d.read(copy, units="m").xyz, XYZ)


@pytest.mark.parametrize(
    ("comment", "cause"),
    [(b"crs: EPSG:4326", "degrees"), (b"crs: EPSG:4978", "geocentric"), (b"epsg 2227\ncomment units m", "contradicts")],
)
def test_unusable_crs_comment_is_rejected(tmp_path, comment, cause):
    assert_read_fails(write_file(tmp_path / "a.ply", comment=comment), cause)


@pytest.mark.parametrize("is_ascii", [False, True])
@pytest.mark.parametrize(
    ("extension", "old", "new", "cause"),
    [
        (".pcd", b"COUNT 1 1 1", b"COUNT 1 1 400000000", "limit is 4,096"),
        (".pcd", b"SIZE 4 4 4", b"SIZE 4 4 400000000", "SIZE"),
        (".pcd", b"POINTS 2", b"POINTS " + b"9" * 19, "999,999"),
        (".ply", b"vertex 2", b"vertex " + b"9" * 19, "999,999"),
        (".ply", b"end_", b"element a 99999999999\nproperty list int int b\nend_", "truncated"),
        (".ply", b"end_", b"property int a\n" * 5000 + b"end_", "limit is 4,096"),
        (".ply", b"end_", b"comment\n" * 200_000 + b"end_", "1,048,576 bytes"),
    ],
    ids=["count", "size", "points", "vertices", "element", "properties", "header"],
)
def test_oversized_header_is_rejected(tmp_path, is_ascii, extension, old, new, cause):
    path = write_file(tmp_path / f"a{extension}", lambda text: text.replace(old, new), is_ascii)
    assert_read_fails(path, cause)


def test_oversized_list_length_is_rejected(tmp_path):
    new = b"property list uint double a\nend_"
    path = write_file(tmp_path / "a.ply", lambda text: text.replace(b"end_", new))
    path.write_bytes(path.read_bytes() + b"\xff" * 16)
    assert_read_fails(path, "corrupt")


def test_element_without_properties_is_skipped(tmp_path):
    new = b"element a 999999999999999\nelement vertex"
    path = write_file(tmp_path / "a.ply", lambda text: text.replace(b"element vertex", new))
    np.testing.assert_array_equal(pc3d.read(path).xyz, XYZ)


@pytest.mark.parametrize(("point_count", "size"), [(2, 2**32 - 1), (2**28, 12 * 2**28), (1, 24)])
def test_wrong_decompressed_size_is_rejected(tmp_path, point_count, size):
    header = PCD_HEADER.replace(b"ENCODING", b"binary_compressed")
    header = header.replace(b"POINTS 2", b"POINTS %d" % point_count)
    block = lzf_encode(XYZ.T.tobytes(), out=100)
    (tmp_path / "a.pcd").write_bytes(header + struct.pack("<II", len(block), size) + block)
    assert_read_fails(tmp_path / "a.pcd", "truncated")


@pytest.mark.parametrize(
    "fields",
    [
        "'descr': '<f4', 'shape': (999999999999, 3)",
        f"'descr': '<f4', 'shape': ({2**62}, {2**62}, 3)",
        "'descr': '<f4', 'shape': (-1, 3)",
        "'descr': [('x', '<f4', (400000000,))], 'shape': (1,)",
        "'descr': [('x', 'S1'), ('y', 'S1'), ('z', 'S1')], 'shape': (1,)",
        "'descr': (), 'shape': {[]}",
        "'descr': " + "-" * 20_000 + "1",
    ],
    ids=["rows", "overflow", "negative", "width", "strings", "literal", "nesting"],
)
def test_invalid_numpy_header_is_rejected(tmp_path, fields):
    header = f"{{{fields}, 'fortran_order': False}}\n".encode()
    prefix = np.lib.format.magic(1, 0) + struct.pack("<H", len(header))
    (tmp_path / "a.npy").write_bytes(prefix + header + bytes(24))
    assert_read_fails(tmp_path / "a.npy", "corrupt|not a cloud")


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_numpy_field_names_outside_latin1_are_copied(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 2, 3, 4)], [(name, "f4") for name in "xyz高"]))
    pc3d.write(tmp_path / "b.npy", pc3d.read(tmp_path / "a.npy"))
    assert np.load(tmp_path / "b.npy")["高"].tolist() == [4]
