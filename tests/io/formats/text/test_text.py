import numpy as np
import pytest

import pc3d
from pc3d import PointCloud
from pc3d.core.classes import SEMANTIC3D
from pc3d.io import in_memory
from tests.helpers.clouds import assert_read_fails, make_cloud, make_result, write_and_read

XYZ = [[1.5, -2.25, 3], [600000.125, 5, 6], [7, 8e-3, 9.75]]
SPACES = "1.5 -2.25 3 51\n600000.125 5 6 102\n7 8e-3 9.75 255\n"
COMMAS, DECIMAL_COMMAS = SPACES.replace(" ", ","), SPACES.replace(" ", ";").replace(".", ",")
QUOTED = "".join('"' + '","'.join(row.split(";")) + '"\n' for row in DECIMAL_COMMAS.splitlines())
VARIANTS = {
    "clean": SPACES,
    "no last line end": SPACES[:-1],
    "commas": COMMAS,
    "commas and spaces": SPACES.replace(" ", ", "),
    "tabs": SPACES.replace(" ", "\t"),
    "bars": SPACES.replace(" ", "|"),
    "aligned": "  " + SPACES.replace(" ", " \t  ").replace("\n", "  \n "),
    "decimal commas": DECIMAL_COMMAS,
    "decimal commas and spaces": SPACES.replace(".", ","),
    "quoted decimal commas": QUOTED,
    "BOM and CRLF": "\ufeff" + COMMAS.replace("\n", "\r\n"),
    "CR CR LF": COMMAS.replace("\n", "\r\r\n"),
    "mixed line ends": COMMAS.replace("\n", "\r", 1),
    "CR": ("x y z i\n" + SPACES).replace("\n", "\r"),
    "BOM and header": "\ufeffX,Y,Z,Intensity\n" + COMMAS,
    "title": "Survey 12 of 3 May 2021, Zoë\n\n" + SPACES,
    "title and header": "Site 1;;;\n;;;\nx;y;z;i\n" + DECIMAL_COMMAS,
    "units row": "x,y,z,intensity\nm,m,m,\n" + COMMAS,
    "CloudCompare": "//X Y Z Scalar_Intensity\n3\n" + SPACES,
    "surveyor": "Easting (m),Northing (m),Elevation (m),Intensity\n" + COMMAS,
    "empty rows": "\n" + COMMAS.replace("\n", "\n,,,\n\n  \n"),
    "only separators": COMMAS.replace("\n", "\n,,,\n"),
    "comments": "# 1 2 3 4\n" + SPACES.replace("\n", "\n# 5 6 7 8\n"),
    "ending separator": "x,y,z,i\n" + COMMAS.replace("\n", ",\n"),
    "other order": 'id,note,z,y,x,i\n1,"a, b",3,-2.25,1.5,51\n2,,6,5,600000.125,102\n3,c,9.75,8e-3,7,255\n',
}


def write_text(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunk_rows", [1, 1000])
def test_dialect_variants_round_trip(tmp_path, monkeypatch, variant, chunk_rows):
    monkeypatch.setattr(in_memory, "_CHUNK_ROWS", chunk_rows)
    cloud = pc3d.read(write_text(tmp_path / "a.csv", VARIANTS[variant]))
    result = make_result(cloud)
    for name in ("b.csv", "b.xyz"):
        reloaded = write_and_read(tmp_path / name, cloud, result)
        assert reloaded.labels.tolist() == result.labels.tolist()
        for candidate in (cloud, reloaded):
            assert candidate.xyz.tolist() == XYZ
            np.testing.assert_allclose(candidate.intensity, [0.2, 0.4, 1], rtol=1e-6)


def test_output_preserves_every_input_line(tmp_path):
    text = 'Site\r\nId;X [ft];Y [ft];Z [ft];Label\r\n007;1,0;2;3;"a;b"\r\n\r\n8;4;;6;c\r\n'
    cloud = pc3d.read(write_text(tmp_path / "a.csv", text))
    np.testing.assert_allclose(cloud.xyz / 0.3048, [[1, 2, 3], [4, np.nan, 6]])
    result = pc3d.Segmentation(np.array([8, -1]), np.float32([0.5, 0]), SEMANTIC3D)
    pc3d.write(tmp_path / "b.csv", cloud, result)
    assert (tmp_path / "b.csv").read_bytes() == (
        b"Site\r\nId;X [ft];Y [ft];Z [ft];input_label;label;confidence\r\n"
        b'007;1,0;2;3;"a;b";8;0,5\r\n\r\n8;4;;6;c;-1;0\r\n'
    )


@pytest.mark.parametrize(
    ("attribute_fields", "intensity", "rgb"),
    [
        (["200 190 180", "90 95 100"], None, [200, 190, 180]),
        (["1 0.2 0.4", "0.5 0.5 0.5"], None, [255, 51, 102]),
        (["0 0 1", "0.6 0 -0.8"], None, None),
        (["-2048 200 190 180", "1000 90 95 100"], 0, [200, 190, 180]),
        (["51 200 190 180", "255 90 95 100"], 0.2, [200, 190, 180]),
        (["200 190 180 2", "90 95 100 6"], None, [200, 190, 180]),
        (["200 190 180 0.25", "90 95 100 0.5"], None, [200, 190, 180]),
        (["200 190 180 0 0 1", "90 95 100 0 1 0"], None, [200, 190, 180]),
        (["51 1 2", "255 2 2"], 0.2, None),
    ],
)
def test_unnamed_attribute_columns_are_inferred(tmp_path, attribute_fields, intensity, rgb):
    cloud = pc3d.read(write_text(tmp_path / "a.xyz", "".join(f"1 2 3 {fields}\n" for fields in attribute_fields)))
    assert rgb == (None if cloud.rgb is None else cloud.rgb[0].tolist())
    assert (None if cloud.intensity is None else cloud.intensity[0]) == pytest.approx(intensity)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SPACES * 50 + "1 2\n" + SPACES, "line 151: '1 2'"),
        ("x y z i\n\n" + SPACES + "# note\n1 2 x 4\n", "line 7"),
        (COMMAS + "1,2", "line 4.*truncated"),
        ("1 2\n" + SPACES, "line 1"),
        ("1 2 x 4\n" + SPACES, "line 1"),
        ("x,y,z\n1,5,2,5,3,5\n", "decimal commas"),
        ("1,5,2,25,3,75\n4,5,5,125,6,5\n7,25,8,5,9,0\n" * 20, "decimal commas"),
        ("".join(f"{n} {n * 7 % 5}.5 3 4\n" for n in range(9)), "row numbers"),
        ("lon,lat,h\n1,2,3\n", "longitude"),
        ("acc z,acc x,acc y\n1,2,3\n", "--columns"),
        ("Dear reader,\nnothing here.\n", "not a table"),
        (SPACES.encode("utf-16").decode("latin-1"), "UTF-8"),
        ('x,y,z,note\n1,2,3,a\n4,5,6,"12 pipe\n7,8,9,b\n', "line 3: a quote is not closed"),
        ('x,y,z,note\n1,2,3,"two\nlines"\n7,8,9,b\n', "line 2: a quote is not closed"),
        ("Longitude (deg),Latitude (deg),Height (m)\n8.4,49.1,3\n", "longitude and latitude"),
        ("X (deg),Y (deg),Z (m)\n8.4,49.1,3\n", "longitude and latitude"),
        ("P0,62.08,5.7,2.3\nP1,60.4,6.8,2.2\n", "first column holds no numbers"),
    ],
)
def test_malformed_or_ambiguous_tables_are_rejected(tmp_path, text, cause):
    assert_read_fails(write_text(tmp_path / "a.txt", text), cause)


def test_missing_values_keep_their_rows(tmp_path):
    cloud = pc3d.read(write_text(tmp_path / "a.csv", f"#DIV/0!,2,3,4\n# note\n1,,3,4\nNA,2,3,4\n{COMMAS}"))
    assert cloud.get_finite_mask().tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("missing_value", ["", "-", "?"])
def test_missing_values_are_preserved_across_delimiters(tmp_path, missing_value):
    rows = "x,y,z,intensity,return_number,number_of_returns,label\n1,2,3,0.5,1,2,5\n4,5,6"
    (tmp_path / "a.csv").write_text(rows + f",{missing_value}" * 4)
    pc3d.write(tmp_path / "a.txt", pc3d.read(tmp_path / "a.csv"))
    cloud = pc3d.read(tmp_path / "a.txt")
    np.testing.assert_array_equal(cloud.intensity, [0.5, np.nan])
    assert (cloud.labels.tolist(), cloud.returns.tolist()) == ([5, -1], [[1, 2], [0, 0]])


def test_pts_with_multiple_scans_validates_point_counts(tmp_path):
    cloud = pc3d.read(write_text(tmp_path / "a.pts", f"3\n{SPACES}3\n{SPACES}"))
    assert cloud.xyz.tolist() == XYZ * 2
    assert len(write_and_read(tmp_path / "b.pts", cloud, make_result(cloud))) == 6
    assert_read_fails(write_text(tmp_path / "a.pts", f"3\n{SPACES}4\n{SPACES}"), "declares 7 rows")


def test_semantic3d_label_sidecar_is_read_and_validated(tmp_path):
    scan_path = write_text(tmp_path / "a.txt", SPACES)
    write_text(tmp_path / "a.labels", "0\n5\n8\n")
    cloud = pc3d.read(scan_path)
    assert cloud.labels.tolist() == [0, 5, 8]
    result = make_result(cloud, class_set=SEMANTIC3D)
    pc3d.write(tmp_path / "b.labels", cloud, result)
    assert np.loadtxt(tmp_path / "b.labels").tolist() == (result.labels + 1).tolist()
    with pytest.raises(pc3d.InputError, match="never overwritten"):
        pc3d.write(tmp_path / "a.labels", cloud, result)
    for text, label_count in (("1\n2\n", 2), ("1\n" * 9, 9)):
        write_text(tmp_path / "a.labels", text)
        with pytest.raises(pc3d.InputError, match=f"{label_count} labels for the 3 points"):
            pc3d.read(scan_path)


def test_output_is_readable_by_numpy_loadtxt(tmp_path):
    cloud = make_cloud()
    pc3d.write(tmp_path / "a.xyz", cloud, result := make_result(cloud))
    table = np.loadtxt(tmp_path / "a.xyz")
    np.testing.assert_array_equal(table[:, [0, 1, 2, 7]], np.c_[cloud.xyz, result.labels])
    pc3d.write(tmp_path / "b.xyz", PointCloud(XYZ))
    assert (tmp_path / "b.xyz").read_text().startswith("1.5 -2.25 3\n")


def test_real_semantic3d_scan_matches_numpy_loadtxt(data):
    (path,) = data.glob("semantic3d/*.txt")
    cloud, rows = pc3d.read(path), np.loadtxt(path)
    np.testing.assert_array_equal(np.c_[cloud.xyz, cloud.rgb], rows[:, [0, 1, 2, 4, 5, 6]])
    np.testing.assert_allclose(cloud.intensity, (rows[:, 3] + 2048) / 4095, atol=1e-6)


@pytest.mark.parametrize(
    ("unit", "metres_per_unit"), [("US ft", 1200 / 3937), ("US survey feet", 1200 / 3937), ("foot", 0.3048)]
)
def test_spelled_out_units_are_applied(tmp_path, unit, metres_per_unit):
    text = f'Name,East ({unit}),North ({unit}),Elev ({unit}),class\nP0,1,2,3,\nP1,1,2,3,12" pipe\n'
    np.testing.assert_allclose(pc3d.read(write_text(tmp_path / "a.csv", text)).xyz[1] / metres_per_unit, [1, 2, 3])


@pytest.mark.parametrize("chunk_rows", [1, 1000])
@pytest.mark.parametrize("row_name", ["Total", ""])
def test_spreadsheet_total_row_is_rejected(tmp_path, monkeypatch, row_name, chunk_rows):
    monkeypatch.setattr(in_memory, "_CHUNK_ROWS", chunk_rows)
    rows = "".join(f"P{index},{index}.5,20.004,-3\n" for index in range(6))
    path = write_text(tmp_path / "a.csv", f"id,x,y,z\n{rows}P6,,,\n{row_name},18,120.02,-18\n,,,\n")
    with pytest.raises(pc3d.InputError, match="last row is the sum"):
        pc3d.read(path)


@pytest.mark.parametrize(
    "rows",
    [
        ["1,2,3"] * 6 + ["6,12,17"],
        ["1,2,3", *["0,0,0"] * 5, "1,2,3"],
        ["0,0,0"] * 7,
        ["1,1,1", "2,2,2", "3,3,3", "6,6,6"],
        ["1e308,2,3"] * 6 + ["inf,12,18"],
    ],
)
def test_last_point_is_not_parsed_as_total_row(tmp_path, rows):
    assert len(pc3d.read(write_text(tmp_path / "a.csv", "\n".join(["x,y,z", *rows])))) == len(rows)
