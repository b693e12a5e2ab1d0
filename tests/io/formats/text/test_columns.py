"""Which columns of a text table are the coordinates, in which unit, and the `columns` option."""

import pickle
import time

import numpy as np
import pytest

import pc3d
from pc3d.core.classes import SEMANTIC3D
from pc3d.core.errors import NoCloudError
from pc3d.io.formats.registry import open_reader

ROW_COUNT = 1200
FOOT, US_FOOT = 0.3048, 1200 / 3937
RNG = np.random.default_rng(0)
LOCAL = (RNG.random((ROW_COUNT, 3)) * [80, 60, 12] - [40, 30, 2]).round(3)
COORDINATES = {
    "local": LOCAL,
    "map": (LOCAL + np.array([770600, 6277500, 35])).round(3),
    "millimetres": (LOCAL * 1000).round(),
}
IDS = np.sort(RNG.choice(3 * ROW_COUNT, ROW_COUNT, replace=False))
TIMES = np.cumsum(RNG.exponential(1e-3, ROW_COUNT)).round(6)
INTENSITY = RNG.integers(0, 256, ROW_COUNT)
RGB = RNG.integers(0, 256, (ROW_COUNT, 3))
LEADING_COLUMNS = {
    "row number": np.arange(ROW_COUNT),
    "ids with gaps": IDS,
    "shuffled ids": RNG.permutation(IDS),
    "GPS time": TIMES + 3.1e8,
    "GPS week time": TIMES + 245000,
    "relative time": TIMES,
    "8-bit intensity": INTENSITY,
    "float intensity": (INTENSITY / 255).round(3),
    "ring": np.arange(ROW_COUNT) % 32,
    "scan number": np.ones(ROW_COUNT),
    "row and column": np.transpose(np.divmod(np.arange(ROW_COUNT), 100)),
}
TRAILING_COLUMNS = {
    "none": np.empty((ROW_COUNT, 0)),
    "8-bit intensity": INTENSITY,
    "float intensity": (INTENSITY / 255).round(3),
    "decibels": RNG.normal(-8, 4, ROW_COUNT).round(2),
    "colour": RGB,
    "Leica intensity and colour": np.c_[INTENSITY * 16 - 2048, RGB],
    "GPS time": TIMES + 3.1e8,
}


def write_text(directory, text, name="table.csv"):
    (directory / name).write_bytes(text.encode())
    return directory / name


def write_rows(directory, rows):
    np.savetxt(directory / "table.txt", rows, "%.15g")
    return directory / "table.txt"


def assert_outputs_match(directory, cloud):
    """Assert that copies and labelled outputs of `cloud` read back without any option."""
    labels = np.arange(len(cloud)) % 8
    result = pc3d.Segmentation(labels, np.ones(len(cloud), np.float32), SEMANTIC3D)
    for name in "output.csv", "output.txt", "output.npy":
        for output_result in None, result:
            pc3d.write(directory / name, cloud, output_result)
            output = pc3d.read(directory / name)
            np.testing.assert_allclose(output.xyz, cloud.xyz)
            assert (output.intensity is None) == (cloud.intensity is None)
        assert output.labels.tolist() == labels.tolist()


@pytest.mark.parametrize("leading", LEADING_COLUMNS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_leading_column_requires_columns_option(tmp_path, coordinates, leading):
    rows = np.c_[LEADING_COLUMNS[leading], COORDINATES[coordinates]]
    path = write_rows(tmp_path, rows)
    with pytest.raises(pc3d.InputError, match="--columns"):
        pc3d.read(path)
    cloud = pc3d.read(path, columns="_," * (rows.shape[1] - 3) + "x,y,z")
    np.testing.assert_array_equal(cloud.xyz, COORDINATES[coordinates])


@pytest.mark.parametrize("trailing", TRAILING_COLUMNS)
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_headerless_coordinates_are_read_in_any_row_order(tmp_path, coordinates, trailing):
    xyz = COORDINATES[coordinates]
    for rows in xyz, xyz[np.argsort(xyz[:, 0])], xyz[:1], xyz[:5], xyz[:30]:
        path = write_rows(tmp_path, np.c_[rows, TRAILING_COLUMNS[trailing][: len(rows)]])
        np.testing.assert_array_equal(pc3d.read(path).xyz, rows)


@pytest.mark.parametrize("indexing", ["xy", "ij"])
@pytest.mark.parametrize("origin", [(0, 0), (500000, 5400000), (500000.5, 5400000.5)])
def test_elevation_grid_is_read_unless_it_has_ids(tmp_path, indexing, origin):
    x, y = np.meshgrid(np.arange(40) + origin[0], np.arange(30) + origin[1], indexing=indexing)
    xyz = np.c_[x.ravel(), y.ravel(), LOCAL[:, 2] + 100].round(3)
    for trailing in "none", "8-bit intensity", "float intensity", "colour":
        path = write_rows(tmp_path, np.c_[xyz, TRAILING_COLUMNS[trailing]])
        np.testing.assert_array_equal(pc3d.read(path).xyz, xyz)
    with pytest.raises(pc3d.InputError, match="--columns"):
        pc3d.read(write_rows(tmp_path, np.c_[IDS, xyz]))


@pytest.mark.parametrize(
    "text",
    [
        "101,5000.12,2000.34,100.5,TREE\n",
        "101,5000,2000,100,TREE\n107,5010,2004,101,FENCE\n",
        "CP1,5000.12,2000.34,100.5,NAIL\n2,5001.12,2003.34,100.7,TREE\n",
        "2024-05-01 12:00:00 1.5 2.5 3.5\n",
        "a,b,c\n1.5,2.5,3.5\n",
        '"","V1","V2","V3"\n"1",1.5,2.5,3.5\n',
        "range azimuth elevation\n1.5 2.5 3.5\n",
        "normal_x,normal_y,normal_z\n1.5,2.5,3.5\n",
        "world_x,world_y,world_z,local_x,local_y,local_z\n1.5,2,3,4,5,6\n",
        "X_cubits,Y_cubits,Z_cubits\n1.5,2.5,3.5\n",
        "1.5 " * 100,
    ],
)
def test_ambiguous_table_requires_columns_option(tmp_path, text):
    with pytest.raises(pc3d.InputError, match="--columns"):
        pc3d.read(write_text(tmp_path, text))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ('"intensity","Points_m_XYZ:0","Points_m_XYZ:1","Points_m_XYZ:2"', "9,X,Y,Z"),
        ('"Points_m_XYZ:0","Points_m_XYZ:1","Points_m_XYZ:2","X","Y","Z"', "X,Y,Z,X,Y,Z"),
        ('"Normals:0","Normals:1","Normals:2","Points:0","Points:1","Points:2"', "0,0,1,X,Y,Z"),
        ("Point ID,Points_0,Points_1,Points_2,Points_Magnitude", "0,X,Y,Z,9"),
        ("//X Y Z Coord._Z Nx Ny Nz", "X Y Z 9 0 0 1"),
        ('"GpsTime","X","Y","Z"', "9,X,Y,Z"),
        ("# scale factor x y z 0.01 0.01 0.01\n# min x y z 1 2 3", "X Y Z"),
        ("# frame num: 0\n# TIMESTAMP (ns), RANGE (mm), X (m), Y (m), Z (m)", "9,9,X,Y,Z"),
        ("RANGE (mm),X1 (m),Y1 (m),Z1 (m),X2 (m),Y2 (m),Z2 (m)", "9,X,Y,Z,0,0,0"),
        ("Error Code,X,Y,Z,Reflectivity,Ori_x,Ori_y,Ori_z", "0x00000000,X,Y,Z,9,7,7,7"),
        ("Point Id;Northing;Easting;Ortho. Height;Code", "P1;Y;X;Z;tree"),
        ("fid,xcoord,ycoord,zcoord", "1,X,Y,Z"),
        ("OBJECTID,POINT_X,POINT_Y,POINT_Z", "1,X,Y,Z"),
        ("Time,PosX,PosY,PosZ", "9,X,Y,Z"),
        ("Nr;Hochwert;Rechtswert;Höhe", "1;Y;X;Z"),
        (",x,y,z", "0,X,Y,Z"),
        (",0,1,2", "0,X,Y,Z"),
        ("0,1,2", "X,Y,Z"),
        ("%time,field.header.seq,field.point.x,field.point.y,field.point.z", "9,9,X,Y,Z"),
        ("# columns: id x y z", "9 X Y Z"),
        ("# x y z of the north face", "X Y Z"),
        ("Scan of bridge", "X Y Z"),
        ("# Units: metric\nx y z", "X Y Z"),
        ("# Units: SI\nx y z", "X Y Z"),
        ("# Unit: VLP-16\nx y z", "X Y Z"),
        ("# Unit 5, angle units: deg, points in room", "X Y Z"),
    ],
)
def test_exporter_header_is_recognised(tmp_path, header, row):
    row = row.translate({ord("X"): "1.5", ord("Y"): "2.5", ord("Z"): "3.5"})
    cloud = pc3d.read(write_text(tmp_path, f"{header}\n{row}\n"))
    assert cloud.xyz.tolist() == [[1.5, 2.5, 3.5]]
    assert_outputs_match(tmp_path, cloud)


@pytest.mark.parametrize(
    ("header", "metres_per_unit"),
    [
        ("X_ft,Y_ft,Z_ft", FOOT),
        ("Easting ft,Northing ft,Elevation ft", FOOT),
        ("Easting ft Northing ft Elevation ft", FOOT),
        ("X [US survey feet] Y [US survey feet] Z [US survey feet]", US_FOOT),
        ("x_us_ft,y_us_ft,z_us_ft", US_FOOT),
        ("E (m),N (m),Elev (ft NAVD88)", [1, 1, FOOT]),
        ("X (mm),Y (mm),Z", 0.001),
        ("X/km,Y/km,Z/m", [1000, 1000, 1]),
        ("Points_mm_XYZ:0,Points_mm_XYZ:1,Points_mm_XYZ:2", 0.001),
        ("X,Y,Z\nft,ft,ft", FOOT),
        ("X Y Z\n[m] [m] [cm]", [1, 1, 0.01]),
        ("X Y Z\n# in in in", 0.0254),
        ("mm,mm,mm", 0.001),
        ("# units: feet\nX,Y,Z", FOOT),
        ("# Coordinates (ft)\nX,Y,Z", FOOT),
        ("# unit of measure: feet\nX,Y,Z", FOOT),
        ("# UOM: ft\nX,Y,Z", FOOT),
        ("# feet\nX,Y,Z", FOOT),
        ("# CRS: NAD83 / Texas Central (ftUS)\nX,Y,Z", US_FOOT),
        ("Units,US Survey Feet,\nX,Y,Z", US_FOOT),
        ("X,Y,Z\n# units: in", 0.0254),
        ("# Coordinates are in millimetres.\n# x y z", 0.001),
        ("# horizontal units: m vertical units: ft\nX,Y,Z", [1, 1, FOOT]),
    ],
)
def test_declared_unit_is_applied_and_written(tmp_path, header, metres_per_unit):
    delimiter = "," if "," in header else " "
    path = write_text(tmp_path, f"{header}\n{delimiter.join(['1.5', '2.5', '3.5'])}\n")
    cloud = pc3d.read(path)
    np.testing.assert_allclose(cloud.xyz[0], np.multiply([1.5, 2.5, 3.5], metres_per_unit))
    assert open_reader(path).unit_source == "the table's header"
    assert_outputs_match(tmp_path, cloud)


@pytest.mark.parametrize(
    "header",
    [
        "X (cubits),Y (cubits),Z (cubits)",
        "X [0.01 ft],Y [0.01 ft],Z [0.01 ft]",
        "X,Y,Z\nchains,chains,chains",
        "# units: chains\nX,Y,Z",
        "# units: mm\nX_ft,Y_ft,Z_ft",
        "X,Y,Z (ft)",
        "# spacing in mm\nX,Y,Z",
        "# EPSG:2277\nX_m,Y_m,Z_m",
    ],
)
def test_unknown_or_ambiguous_unit_requires_units_option(tmp_path, header):
    path = write_text(tmp_path, f"{header}\n100,200,300\n")
    with pytest.raises(pc3d.InputError, match="--units"):
        pc3d.read(path)
    np.testing.assert_allclose(pc3d.read(path, units="cm").xyz, [[1, 2, 3]])


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("7,1.5,2.5,3.5,51,tree", "_,x,y,z,intensity"),
        ("7 2.5 1.5 3.5 51 tree", "P,N,E,Z,I,D"),
        ("7,1500,2500,3500,51", "id,x[mm],y[mm],z[mm],intensity"),
        ("7,1.5,2.5,3.5,51", "x=2,y=3,z=4,intensity=5"),
        ("n,a,b,c,d\n7,1.5,2.5,3.5,51", "_,x,y,z,intensity"),
        ("n a b c intensity\n7 1.5 2.5 3.5 51", "a,b,c"),
        ("A (mm),B (mm),C (mm),Amp,Intensity\n1500,2500,3500,51,0", "x=a,y=b,z=c,intensity=Amp"),
        ("X,Y,Z,u,v,w,i\n0,0,0,1.5,2.5,3.5,51", "x=u,y=v,z=w"),
        ("x,y,z,Amp\n1.5,2.5,3.5,51", "intensity=Amp"),
        ("id,x,y,z,i\n7,1.5,2.5,3.5,51", "x,y,z"),
        ("x,y,z,i\n2.5,1.5,3.5,51", "y,x,z,i"),
        ("x,y,z,intensity,d\n1.5,2.5,3.5,0,51", "x,y,z,_,reflectance"),
        ("n,a,b,c,d\n,cm,cm,cm,\n7,150,250,350,51", "_,x,y,z,intensity"),
    ],
)
def test_columns_option_selects_columns_and_is_written(tmp_path, text, columns):
    cloud = pc3d.read(write_text(tmp_path, text), columns=columns)
    np.testing.assert_allclose(np.c_[cloud.xyz, cloud.intensity], [[1.5, 2.5, 3.5, 0.2]])
    assert_outputs_match(tmp_path, pickle.loads(pickle.dumps(cloud)))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("", "invalid --columns"),
        ("x,y=2,z", "invalid --columns"),
        ("x,x,z", "repeated"),
        ("x,y,z,_,_", "lists 5 columns"),
        ("_,x,y,z", "contradicts the header"),
        ("x,y,_", "does not name x, y and z"),
        ("x=9", "neither a number"),
        ("x=1,y=1", "twice"),
        ("x,y,z,intesity", "use 'intensity'"),
    ],
)
def test_invalid_columns_option_is_refused(tmp_path, columns, message):
    with pytest.raises(pc3d.InputError, match=message):
        pc3d.read(write_text(tmp_path, "x,y,z,w\n1,2,3,4\n"), columns=columns)


def test_columns_option_applies_to_unnamed_arrays_only(tmp_path):
    np.save(tmp_path / "array.npy", np.c_[IDS, LOCAL])
    with pytest.raises(pc3d.InputError, match="--columns"):
        pc3d.read(tmp_path / "array.npy")
    cloud = pc3d.read(tmp_path / "array.npy", columns="_,x,y,z")
    assert_outputs_match(tmp_path, cloud)
    pc3d.write(tmp_path / "cloud.ply", cloud)
    np.testing.assert_array_equal(pc3d.read(tmp_path / "cloud.ply", columns="_,x,y,z").xyz, LOCAL)


@pytest.mark.parametrize("row", ["P0,NA,NA,NA", "P0,1.5,,", ",#N/A,#N/A,#N/A"])
def test_first_row_with_missing_values_is_a_point(tmp_path, row):
    cloud = pc3d.read(write_text(tmp_path, f"id,x,y,z\n{row}\nP1,1,2,3\n"))
    assert cloud.get_finite_mask().tolist() == [False, True]


def test_output_has_header_if_x_resembles_ids(tmp_path):
    xyz = np.c_[IDS, LOCAL[:, 1:]]
    assert_outputs_match(tmp_path, pc3d.PointCloud(xyz, intensity=INTENSITY / 255))


def test_header_bytes_in_any_encoding_are_copied(tmp_path):
    header = b"Gel\xe4nde\nx;y;z;Gr\xf6\xdfe;" + "Größe".encode()
    (tmp_path / "input.csv").write_bytes(header + b"\n1;2;3;4;5\n")
    result = pc3d.Segmentation(np.array([1]), np.float32([1]), SEMANTIC3D)
    pc3d.write(tmp_path / "output.csv", pc3d.read(tmp_path / "input.csv"), result)
    assert (tmp_path / "output.csv").read_bytes() == header + b";label;confidence\n1;2;3;4;5;1;1\n"


@pytest.mark.parametrize("header", ["ncols 4\nnrows 1\ncellsize 1", "north: 1\nsouth: 0\nrows: 1", "DSAA\n4 1"])
def test_raster_grid_is_not_a_cloud(tmp_path, header):
    with pytest.raises(NoCloudError, match="raster"):
        pc3d.read(write_text(tmp_path, f"{header}\n10.1 10.2 10.3 10.4\n", "grid.asc"))


@pytest.mark.parametrize(
    ("template", "repeated", "repeat_count", "message"),
    [
        ("{}\n", "1 ", 10**6, "64 KiB"),
        ("{}\n", "1 ", 30000, "limit of 4,096"),
        ("{}x\n", "1", 60000, "not a table"),
        ("x{}y,(\n", " ", 60000, "not a table"),
        ("{}\n", "x ( ", 15000, "not a table"),
        ("{}", "x y\n", 15000, "not a table"),
        ("1 2 3\n{}\n", "1 ", 10**6, "line 2"),
        ("{}\n1 2 3\n", "9", 18, "999,999,999"),
    ],
)
def test_oversized_input_is_rejected_within_timeout(tmp_path, template, repeated, repeat_count, message):
    path = write_text(tmp_path, template.format(repeated * repeat_count), "table.pts")
    start = time.process_time()
    with pytest.raises(pc3d.InputError, match=message):
        pc3d.read(path)
    assert time.process_time() - start < 3


@pytest.mark.parametrize("header", ["# EPSG:2277\nx,y,z", "# crs: EPSG:2277\nx_ftUS,y_ftUS,z_ftUS"])
def test_crs_comment_is_applied_and_written(tmp_path, header):
    cloud = pc3d.read(write_text(tmp_path, f"{header}\n3100000.5,10070000.5,500.5\n"))
    np.testing.assert_allclose(cloud.xyz / US_FOOT, [[3100000.5, 10070000.5, 500.5]])
    assert_outputs_match(tmp_path, cloud)


@pytest.mark.parametrize("extent", [(300, 16, 15), (40, 0.4, 12), (6, 6, 28)])
def test_trailing_decibel_column_is_not_parsed_as_z(tmp_path, extent):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.random((ROW_COUNT, 3)) * extent, rng.normal(-5, 2, ROW_COUNT)].round(3)
    np.testing.assert_array_equal(pc3d.read(write_rows(tmp_path, rows)).xyz, rows[:, :3])
