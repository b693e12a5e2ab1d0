"""Outputs as other programs read them, and inputs with other colour scales or from other processes."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import pc3d
from tests.helpers.cloud_files import MESH, make_pcd_bytes, write_ply_file
from tests.helpers.clouds import UTM_OFFSET, make_cloud, make_result
from tests.helpers.e57_files import write_e57


@pytest.mark.parametrize("extension", [".pcd", ".ply"])
@pytest.mark.parametrize("offset", [(0, 0, 0), UTM_OFFSET])
def test_open3d_reads_coordinates_and_colours(tmp_path, extension, offset):
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    cloud = make_cloud(offset=offset)
    cloud.xyz[3] = np.nan
    pc3d.write(path := tmp_path / f"a{extension}", cloud, make_result(cloud))
    loaded = open3d.io.read_point_cloud(str(path))
    np.testing.assert_allclose(loaded.points, cloud.xyz, rtol=0, atol=1e-5)
    np.testing.assert_allclose(np.asarray(loaded.colors) * 255, cloud.rgb)


def test_local_pcd_has_the_types_of_pcl_points(tmp_path):
    pc3d.write(tmp_path / "a.pcd", cloud := make_cloud())
    header, body = (tmp_path / "a.pcd").read_bytes().split(b"DATA binary\n")
    assert b"FIELDS x y z intensity rgb\nSIZE 4 4 4 4 4\nTYPE F F F F F\n" in header
    table = np.frombuffer(body, [("xyz", "<3f4"), ("intensity", "<f4"), ("bgra", "4u1")])
    np.testing.assert_array_equal(table["xyz"], cloud.xyz.astype(np.float32))
    np.testing.assert_array_equal(table["bgra"], np.c_[cloud.rgb[:, ::-1], [0] * len(cloud)])


def test_pcd_copy_with_doubles_is_exact_ascii(tmp_path):
    fields = [("x", "f8"), ("y", "f8"), ("z", "f8"), ("rgb", "u4"), ("h", "i1", 2), ("t", "u8")]
    table = np.array([(0.1, 0.2, np.nan, 0xFFFFFFFF, (-4, 5), 2**63 + 1)], fields)
    header = "FIELDS x y z rgb h t\nSIZE 8 8 8 4 1 8\nTYPE F F F F I U\nCOUNT 1 1 1 1 2 1\n"
    (tmp_path / "a.pcd").write_bytes(f"{header}POINTS 1\nDATA binary\n".encode() + table.tobytes())
    pc3d.write(tmp_path / "b.pcd", pc3d.read(tmp_path / "a.pcd"))
    expected = b"DATA ascii\n0.1 0.2 nan 4294967295 -4 5 9223372036854775809\n"
    assert (tmp_path / "b.pcd").read_bytes().endswith(expected)
    assert pc3d.read(tmp_path / "b.pcd").rgb.tolist() == [[255] * 3]


@pytest.mark.parametrize("factor", [256, 257])
@pytest.mark.parametrize("dtype", ["u2", "u4", "i4", "f4", "f8"])
def test_eight_bit_colour_stored_in_sixteen_bits_is_recovered(tmp_path, factor, dtype):
    expected = np.arange(256)
    columns = dict.fromkeys("xyz", np.float32(expected**0.5))
    columns |= dict.fromkeys(["red", "green", "blue"], (expected * factor).astype(dtype))
    table = np.rec.fromarrays(list(columns.values()), names=list(columns))
    np.save(tmp_path / "a.npy", table)
    np.savetxt(tmp_path / "a.xyz", table, "%g", header=" ".join(columns))
    write_ply_file(tmp_path / "a.ply", byte_order=">", **columns)
    for path in tmp_path.iterdir():
        assert pc3d.read(path).rgb.T.tolist() == [expected.tolist()] * 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_clouds_are_read_in_workers_and_pickled(tmp_path, start_method):
    for encoding in ("ascii", "binary", "binary_compressed"):
        (tmp_path / f"{encoding}.pcd").write_bytes(make_pcd_bytes(encoding))
    (tmp_path / "mesh.ply").write_text(MESH)
    for extension in (".ply", ".npy"):
        pc3d.write(tmp_path / f"a{extension}", make_cloud())
    write_e57(tmp_path / "a.e57", ({}, {}))
    paths = sorted(tmp_path.iterdir())
    expected_clouds = [pickle.loads(pickle.dumps(pc3d.read(path))) for path in paths]
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        clouds = list(pool.map(pc3d.read, paths, timeout=120))
    for path, cloud, expected in zip(paths, clouds, expected_clouds, strict=True):
        extension = path.suffix.replace(".e57", ".ply")
        pc3d.write(actual_path := tmp_path / f"actual{extension}", cloud)
        pc3d.write(expected_path := tmp_path / f"expected{extension}", expected)
        assert actual_path.read_bytes() == expected_path.read_bytes()
        np.testing.assert_array_equal(cloud.xyz, pc3d.read(path).xyz)
