import struct

import laspy
import numpy as np
import pytest
from pyproj import CRS, Geod, Transformer

import pc3d
from pc3d.io.formats.registry import open_reader
from tests.helpers.clouds import assert_read_fails

FOOT, SURVEY_FOOT = 0.3048, 1200 / 3937
OFFSETS = np.array([[0.0, 0, 10], [100, 0, 20], [0, 100, 30]])
LONG_ISLAND, NAVD88_FEET = (CRS(code).to_wkt("WKT1_GDAL") for code in (2263, 6360))


def create_wkt_vlr(definition, dialect="WKT1_GDAL"):
    data = definition if isinstance(definition, bytes) else CRS(definition).to_wkt(dialect).encode()
    return [laspy.VLR("LASF_Projection", 2112, "", data + b"\0")]


def create_key_vlrs(keys):
    directory, doubles = struct.pack("<4H", 1, 1, 0, len(keys)), b""
    for key, value in keys.items():
        is_double = isinstance(value, float)
        entry = (key, 34736, 1, len(doubles) // 8) if is_double else (key, 0, 1, value)
        directory += struct.pack("<4H", *entry)
        doubles += struct.pack("<d", value) * is_double
    return [laspy.VLR("LASF_Projection", 34735, "", directory), laspy.VLR("LASF_Projection", 34736, "", doubles)]


def write_tile(path, vlrs, origin=(990_000, 200_000, 0), wkt_bit=False):
    header = laspy.LasHeader(version="1.4", point_format=1)
    header.offsets, header.global_encoding.wkt = np.round(origin), wkt_bit
    header.vlrs.extend(vlrs)
    las = laspy.LasData(header)
    las.x, las.y, las.z = (OFFSETS + header.offsets).T
    las.write(path)
    return path


def project_point(definition, longitude, latitude):
    return *Transformer.from_crs(4326, definition, always_xy=True).transform(longitude, latitude), 0


@pytest.mark.parametrize(
    ("vlrs", "expected"),
    [
        *(
            (create_wkt_vlr("EPSG:2263+5703", dialect), (SURVEY_FOOT, SURVEY_FOOT, 1))
            for dialect in ("WKT1_GDAL", "WKT1_ESRI", "WKT2_2015", "WKT2_2019")
        ),
        (create_wkt_vlr("EPSG:2263+5715", "WKT2_2019"), (SURVEY_FOOT, SURVEY_FOOT, -1)),
        (create_wkt_vlr("EPSG:26918+6358"), (1, 1, -SURVEY_FOOT)),
        (create_wkt_vlr(CRS(2263).to_3d(), "WKT2_2019"), (SURVEY_FOOT, SURVEY_FOOT, 1)),
        (create_wkt_vlr("+proj=utm +zone=18 +towgs84=1,2,3 +units=ft", "WKT2_2019"), FOOT),
        (create_wkt_vlr(f'COMPD_CS["a",{LONG_ISLAND}],{NAVD88_FEET}]'.encode()), SURVEY_FOOT),
        *(
            (create_wkt_vlr(text.encode()), (1, 1, SURVEY_FOOT))
            for utm in [CRS(26918).to_wkt("WKT1_GDAL")]
            for text in (f"{utm},{NAVD88_FEET}", f"{utm[:-1]},{NAVD88_FEET}]")
        ),
        (create_wkt_vlr(LONG_ISLAND.replace("Long", "Höhe").encode("latin-1")), SURVEY_FOOT),
        (create_wkt_vlr(b'LOCAL_CS["site",UNIT["foot",0.3048]]'), FOOT),
        (create_wkt_vlr(b"PROJCS[broken") + create_key_vlrs({3072: 2263}), SURVEY_FOOT),
        (create_wkt_vlr(26918) + create_key_vlrs({4099: 9002}), (1, 1, FOOT)),
        (create_key_vlrs({3072: 32767, 3076: 32767, 3077: 0.25}), 0.25),
        (create_key_vlrs({3072: 26918, 4096: 5715, 4099: 9002}), (1, 1, -FOOT)),
        (create_key_vlrs({3072: 2263, 4096: 5105}), SURVEY_FOOT),
        (create_key_vlrs({3072: 1, 3076: 9002}), FOOT),
    ],
)
def test_units_are_parsed_per_axis(tmp_path, vlrs, expected):
    path = write_tile(tmp_path / "a.las", vlrs)
    cloud = pc3d.read(path)
    np.testing.assert_allclose(cloud.xyz, laspy.read(path).xyz * expected)
    assert open_reader(path).unit_source.startswith(("the WKT record", "the GeoTIFF keys"))
    cloud.xyz += 5
    pc3d.write(tmp_path / "b.las", cloud)
    np.testing.assert_allclose(pc3d.read(tmp_path / "b.las").xyz, cloud.xyz, rtol=0, atol=0.006)


@pytest.mark.parametrize("vlrs", [[], create_wkt_vlr(b""), create_wkt_vlr(b"''")])
def test_blank_crs_has_no_unit_source(tmp_path, vlrs):
    assert open_reader(write_tile(tmp_path / "a.las", vlrs)).unit_source is None


@pytest.mark.parametrize(("wkt_bit", "expected"), [(True, SURVEY_FOOT), (False, 1)])
def test_wkt_bit_selects_the_record(tmp_path, wkt_bit, expected):
    vlrs = create_wkt_vlr(2263) + create_key_vlrs({3072: 26918, 4099: 9001})
    reader = open_reader(write_tile(tmp_path / "a.las", vlrs, wkt_bit=wkt_bit))
    np.testing.assert_allclose(reader.metres_per_unit, expected)


@pytest.mark.parametrize(
    "vlrs",
    [
        create_wkt_vlr(LONG_ISLAND[:200].encode()),
        create_wkt_vlr(b"foo"),
        create_wkt_vlr(b"A[" * 20_000),
        create_key_vlrs({3072: 1}),
        create_key_vlrs({3072: 32767, 3075: 8}),
        create_key_vlrs({3076: 1234}),
        create_key_vlrs({3072: 26918, 4099: 1234}),
    ],
)
def test_invalid_crs_requires_the_units_option(tmp_path, vlrs):
    assert_read_fails(path := write_tile(tmp_path / "a.las", vlrs), "cannot be parsed.*--units")
    np.testing.assert_allclose(pc3d.read(path, units="ft").xyz, laspy.read(path).xyz * FOOT)


@pytest.mark.parametrize("vlrs", [create_wkt_vlr(4978), create_key_vlrs({1024: 3}), create_key_vlrs({2048: 4978})])
def test_geocentric_coordinates_are_refused(tmp_path, vlrs):
    path = write_tile(tmp_path / "a.las", vlrs, (-2_300_000, -3_640_000, 4_690_000))
    assert_read_fails(path, "geocentric")
    with pytest.raises(pc3d.InputError, match="geocentric"):
        pc3d.read(path, units="m")


@pytest.mark.parametrize("vlrs", [create_wkt_vlr("EPSG:4326+5703"), create_key_vlrs({2048: 4326})])
def test_geographic_crs_applies_only_to_angles(tmp_path, vlrs):
    assert_read_fails(write_tile(tmp_path / "a.las", vlrs, (10, -50, 0)), "degrees")
    assert open_reader(write_tile(tmp_path / "b.las", vlrs)).metres_per_unit.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("code", "location", "vlrs"),
    [
        (3857, (-122.3, 47.6), create_wkt_vlr(3857)),
        (3857, (151.2, -33.9), create_wkt_vlr(3857, "WKT1_ESRI")),
        (3857, (18, 69), create_key_vlrs({3072: 3857})),
        (3395, (10, 60), create_key_vlrs({3072: 32767, 3075: 7, 3076: 9001, 3092: 1.0})),
        (4087, (10, 50), create_wkt_vlr(4087)),
        (32631, (35, 10), create_wkt_vlr(32631)),
    ],
)
def test_distorted_lengths_are_converted(tmp_path, code, location, vlrs):
    path = write_tile(tmp_path / "a.las", vlrs, project_point(code, *location))
    inverse = Transformer.from_crs(code, 4326, always_xy=True)
    angles = np.array(inverse.transform(*laspy.read(path).xyz[:, :2].T))
    expected = Geod(ellps="WGS84").inv(*angles[:, [0, 0]], *angles[:, 1:])[2]
    xy = pc3d.read(path).xyz[:, :2]
    np.testing.assert_allclose(np.linalg.norm(xy[1:] - xy[0], axis=1), expected, rtol=0.003)
    assert "distortion" in open_reader(path).unit_source


@pytest.mark.parametrize(
    ("code", "location"), [(3035, (-9, 38)), (5070, (-122, 47)), (25833, (30, 70)), (27572, (2, 47)), (5514, (15, 50))]
)
def test_national_grids_keep_their_coordinates(tmp_path, code, location):
    for origin in (project_point(code, *location), (0, 0, 0)):
        path = write_tile(tmp_path / "a.las", create_wkt_vlr(code), origin)
        assert open_reader(path).metres_per_unit.tolist() == [1, 1, 1]


def test_sheared_projection_is_refused(tmp_path):
    origin = project_point("ESRI:54008", 100, 50)
    assert_read_fails(write_tile(tmp_path / "a.las", create_wkt_vlr("ESRI:54008"), origin), "shears")


def test_adjacent_mercator_tiles_share_a_scale(tmp_path):
    south_reader, north_reader = (
        open_reader(write_tile(tmp_path / f"{y}.las", create_wkt_vlr(3857), (1e7, y, 0)))
        for y in (6_040_000, 6_040_100)
    )
    assert south_reader.get_footprint().crs_name == north_reader.get_footprint().crs_name
    assert south_reader.get_footprint().bounds[1, 1] == north_reader.get_footprint().bounds[0, 1]


def test_crs_names_match_only_for_equivalent_systems(tmp_path):
    dialects = "WKT1_GDAL", "WKT1_ESRI", "WKT2_2019"
    groups = [
        [create_key_vlrs({3072: code}), *(create_wkt_vlr(code, dialect) for dialect in dialects)]
        for code in (2193, 2263, 26918, 32618, 32619)
    ]
    groups[1].append(create_wkt_vlr(LONG_ISLAND.replace("Long Island", "renamed").encode()))
    for definition in ("+proj=tmerc +lon_0=7.1 +datum=WGS84", "+proj=tmerc +lon_0=7.2 +datum=WGS84"):
        groups.append([create_wkt_vlr(definition, dialect) for dialect in dialects])
    groups += [[create_key_vlrs({3075: 1, 3076: 9001, 3080: value})] for value in (7.0, 8.0)]
    groups.append([create_wkt_vlr("EPSG:26918+5703"), create_key_vlrs({3072: 26918, 4096: 6360})])
    crs_names = [
        {open_reader(write_tile(tmp_path / "a.las", vlrs)).get_footprint().crs_name for vlrs in group}
        for group in groups
    ]
    assert [group for group in crs_names if len(group) > 1] == []
    assert len(set.union(*crs_names)) == len(groups)
