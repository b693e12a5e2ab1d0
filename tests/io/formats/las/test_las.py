import json
import struct

import laspy
import numpy as np
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from pyproj import CRS

import pc3d
from pc3d import PointCloud, Segmentation
from pc3d.core.classes import SEMANTICKITTI, ClassSet, PointClass
from pc3d.io.formats.registry import open_reader
from tests.helpers.clouds import assert_read_fails, make_cloud, make_result, write_and_read

FOOT, SURVEY_FOOT = 0.3048, 1200 / 3937
STORED_XYZ = np.array([[10.0, 20, 30], [40, 50, 60]])


def write_las(path, vlr=None, point_format=0, **fields):
    las = laspy.create(point_format=point_format)
    las.x, las.y, las.z = STORED_XYZ.T
    las.header.vlrs.extend([vlr] if vlr else [])
    for name, values in fields.items():
        if name not in las.point_format.dimension_names:
            las.add_extra_dim(laspy.ExtraBytesParams(name, "u1"))
        las[name] = np.array(values)
    las.write(path)
    return path


def create_wkt_vlr(name):
    return WktCoordinateSystemVlr(CRS(name).to_wkt("WKT1_GDAL"))


def create_key_vlr(values):
    vlr = GeoKeyDirectoryVlr()
    vlr.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in values.items()]
    vlr.geo_keys_header.number_of_keys = len(values)
    return vlr


@pytest.mark.parametrize(
    ("vlr", "metres_per_unit"),
    [
        (None, 1),
        (create_key_vlr({3072: 32767, 3076: 32767}), 1),
        (create_key_vlr({3072: 2263}), SURVEY_FOOT),
        (create_key_vlr({2048: 4269, 3072: 32767, 3076: 9002, 4099: 9001}), (FOOT, FOOT, 1)),
        (create_key_vlr({3072: 26910, 4096: 6360}), (1, 1, SURVEY_FOOT)),
        (create_wkt_vlr("EPSG:2992"), FOOT),
        (create_wkt_vlr("EPSG:2263+5703"), (SURVEY_FOOT, SURVEY_FOOT, 1)),
    ],
)
def test_crs_units_are_converted_to_metres(tmp_path, vlr, metres_per_unit):
    cloud = pc3d.read(write_las(tmp_path / "a.las", vlr))
    np.testing.assert_allclose(cloud.xyz, STORED_XYZ * metres_per_unit)
    cloud.xyz += 5
    np.testing.assert_allclose(write_and_read(tmp_path / "b.las", cloud).xyz, cloud.xyz, atol=0.005)


@pytest.mark.parametrize("vlr", [create_wkt_vlr("EPSG:4326"), create_key_vlr({1024: 2, 2048: 4326})])
def test_geographic_coordinates_are_rejected(tmp_path, vlr):
    assert_read_fails(write_las(tmp_path / "a.las", vlr), "degrees.*reproject")


@pytest.mark.parametrize("values", [[51, 255], [13107, 65535]])
def test_8_and_16_bit_attributes_are_normalized(tmp_path, values):
    fields = dict.fromkeys(["red", "green", "blue", "intensity"], values)
    cloud = pc3d.read(write_las(tmp_path / "a.las", point_format=2, **fields))
    assert cloud.rgb.tolist() == [[51] * 3, [255] * 3]
    np.testing.assert_allclose(cloud.intensity, [0.2, 1])


def test_return_numbers_are_read(data):
    path = data / "formats/las/simple.las"
    las, cloud = laspy.read(path), pc3d.read(path)
    np.testing.assert_array_equal(cloud.returns, np.c_[las.return_number, las.number_of_returns])
    np.testing.assert_array_equal(cloud[5:9].returns, cloud.returns[5:9])


def test_adding_colour_upgrades_point_format(tmp_path):
    cloud = pc3d.read(write_las(tmp_path / "a.las", user_data=[3, 4], vendor=[5, 6]))
    cloud.rgb = np.uint8([[1, 2, 3], [4, 5, 6]])
    assert np.array_equal(write_and_read(tmp_path / "b.las", cloud).rgb, cloud.rgb)
    output = laspy.read(tmp_path / "b.las")
    assert (output.user_data.tolist(), output.vendor.tolist()) == ([3, 4], [5, 6])


@pytest.mark.parametrize(("input_codes", "is_written"), [([0, 1], True), ([1, 64], False)])
def test_classification_is_written_only_if_unclassified(tmp_path, input_codes, is_written):
    cloud = pc3d.read(write_las(tmp_path / "0.laz", point_format=6, classification=input_codes, label=[7, 9]))
    for run_index, (labels, asprs_codes) in enumerate([([8, 12], [11, 6]), ([14, 16], [5, 2])], start=1):
        result = Segmentation(np.array(labels), np.float32([0.5, 1]), SEMANTICKITTI)
        cloud = write_and_read(tmp_path / f"{run_index}.laz", cloud, result)
        output = laspy.read(tmp_path / f"{run_index}.laz")
        assert list(output.classification) == (asprs_codes if is_written else input_codes)
        assert (list(output.label), list(output.input_label)) == (labels, [7, 9])
        assert list(output.confidence) == [0.5, 1]
        (metadata_vlr,) = output.header.vlrs.get_by_id("pc3d")
        assert json.loads(metadata_vlr.record_data)["classes"] == list(result.classes)


def test_las_1_0_round_trips(tmp_path):
    content = bytearray(write_las(tmp_path / "a.las").read_bytes())
    content[25] = 0
    (tmp_path / "a.las").write_bytes(content)
    assert np.array_equal(write_and_read(tmp_path / "b.las", pc3d.read(tmp_path / "a.las")).xyz, STORED_XYZ)


def test_classes_without_asprs_codes_leave_classification_zero(tmp_path):
    cloud = make_cloud()
    result = make_result(cloud, class_set=ClassSet((PointClass("façade", (1, 2, 3)),)))
    assert np.array_equal(write_and_read(tmp_path / "a.las", cloud, result).labels, result.labels)
    assert not np.any(laspy.read(tmp_path / "a.las").classification)


def test_non_finite_points_are_withheld_inside_bounds(tmp_path):
    cloud = PointCloud([[np.nan, 0, 0], *STORED_XYZ])
    reloaded = write_and_read(tmp_path / "a.las", cloud, make_result(cloud))
    output = laspy.read(tmp_path / "a.las")
    assert (list(output.withheld), output.label[0]) == ([1, 0, 0], -1)
    assert np.array_equal([output.header.mins, output.header.maxs], STORED_XYZ)

    reloaded.xyz[0] = 15
    assert np.isfinite(write_and_read(tmp_path / "b.las", reloaded).xyz).all()
    assert not np.any(laspy.read(tmp_path / "b.las").withheld)
    assert np.array_equal(pc3d.read(write_las(tmp_path / "c.las", withheld=[1, 0])).xyz, STORED_XYZ)


def test_outlier_at_origin_keeps_millimetre_precision(tmp_path):
    cloud = PointCloud([[600_000.1234, 5_400_000.5678, 250], [0, 0, 0]])
    assert np.abs(write_and_read(tmp_path / "a.laz", cloud).xyz - cloud.xyz).max() <= 0.001


@pytest.mark.parametrize("row_count", [700, 50_000, 60_001])
def test_laz_records_are_independent_of_chunk_size(tmp_path, row_count):
    pc3d.write(path := tmp_path / "a.laz", make_cloud(120_003))
    expected = laspy.read(path).points.array.tobytes()
    for records in (open_reader(path).read_all_chunks(row_count), open_reader(path).read_chunks(row_count)):
        assert b"".join(chunk.array.tobytes() for chunk in records) == expected


@pytest.mark.parametrize("extension", [".las", ".laz"])
@pytest.mark.parametrize("declared_count", [300, 2**60])
def test_excessive_point_count_is_rejected(tmp_path, extension, declared_count, capfd):
    path = tmp_path / f"a{extension}"
    pc3d.write(path, make_cloud(200))
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, 247, declared_count)
    path.write_bytes(content)
    assert_read_fails(path, "truncated")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "metres_per_unit"),
    [
        ("autzen_trim.laz", FOOT),
        ("simple.copc.laz", (1, 1, SURVEY_FOOT)),  # as it declares
        ("simple.las", 1),
        ("extrabytes.las", 1),
        ("test_data_77050_627760_LA93_IGN69.laz", 1),
    ],
)
def test_real_files_round_trip(data, tmp_path, name, metres_per_unit):
    path = data / "formats/las" / name
    cloud, source = pc3d.read(path), laspy.read(path)
    np.testing.assert_allclose(cloud.xyz, source.xyz * metres_per_unit, rtol=1e-12)
    assert np.array_equal(cloud.labels, source.classification)
    assert (cloud.rgb is None) == ("IGN" in name)

    result = make_result(cloud)
    assert np.array_equal(write_and_read(tmp_path / "a.laz", cloud, result).xyz, cloud.xyz)
    output = laspy.read(tmp_path / "a.laz")
    for dimension in source.point_format.dimension_names:
        assert np.array_equal(output[dimension], source[dimension]), dimension
    assert np.array_equal(output.label, result.labels)
    assert np.array_equal(output.header.scales, source.header.scales)
    assert np.array_equal(output.header.offsets, source.header.offsets)
    assert output.header.parse_crs() == source.header.parse_crs()


@pytest.mark.parametrize(
    ("key", "value"),
    [("filled_codes", [[], 1]), ("filled_codes", [300]), ("class_codes", [2**40]), ("classes", 5), ("checksums", [1])],
)
def test_invalid_metadata_field_is_rejected(tmp_path, key, value):
    vlr = laspy.VLR("pc3d", 1, "Labels", json.dumps({key: value}).encode())
    assert_read_fails(write_las(tmp_path / "a.las", vlr), f"VLR has an invalid {key}")
