"""E57 limits, invalid flags, CRS and malformed XML."""

import os

import numpy as np
import pytest

import pc3d
from tests.helpers.clouds import assert_read_fails
from tests.helpers.e57_files import XYZ, edit_xml, make_colour_scan, write_e57

UNBOUNDED = -1e300, 1e300


def make_intensity_scan(values, bounds, limits=None, **fields):
    named_limits = dict(zip(("intensityMinimum", "intensityMaximum"), limits or (), strict=False))
    return {"intensity": (values, *bounds)} | fields, {"intensityLimits": named_limits} if named_limits else {}


COLOUR_SCANS = [
    make_colour_scan([0, 819, 4095], (0, 65535), (0, 4095)),
    make_colour_scan([0, 205, 1023], (0, 1023)),
    make_colour_scan([0, 51 * 256, 255 * 256], (0, 65535), (0, 65535)),
    make_colour_scan([0, 51 * 257, 255 * 257], (0, 65535), (0, 65535)),
    make_colour_scan([0, 51, 255], (0, 255), (0, 0)),
    make_colour_scan([-128, -77, 127], (-128, 127), (-128, 127)),
    make_colour_scan([0, 0.2, 1], UNBOUNDED, (0.0, 1.0)),
    make_colour_scan([0, 51, 255], UNBOUNDED),
]
INTENSITY_SCANS = [
    make_intensity_scan([0, 25, 50], (0, 65535), (0, 100)),
    make_intensity_scan([1000, 1500, 2000], (0, 65535), (1000, 3000)),
    make_intensity_scan([0, 512, 1024], (0, 2048)),
    make_intensity_scan([-2048, -1024, 0], UNBOUNDED, (-2048.0, 2048.0)),
    make_intensity_scan([0, 0.25, 0.5], UNBOUNDED, (0.0, 0.5)),
    make_intensity_scan([0, 63.75, 127.5], UNBOUNDED),
]


def test_colour_limits_apply_per_scan(tmp_path):
    for scans in [*([scan] for scan in COLOUR_SCANS), COLOUR_SCANS]:
        rgb = pc3d.read(write_e57(tmp_path / "a.e57", *scans)).rgb
        assert rgb.T.tolist() == [[0, 51, 255] * len(scans)] * 3


def test_intensity_limits_apply_per_scan(tmp_path):
    for scans in [*([scan] for scan in INTENSITY_SCANS), INTENSITY_SCANS]:
        intensity = pc3d.read(write_e57(tmp_path / "a.e57", *scans)).intensity
        np.testing.assert_allclose(intensity, [0, 0.25, 0.5] * len(scans), atol=1e-6)


def test_invalid_colour_and_intensity_are_zero_or_absent(tmp_path):
    def read_with_flags(flags):
        fields = dict.fromkeys(["isColorInvalid", "isIntensityInvalid"], (flags, 0, 1))
        scan = make_colour_scan([9] * 3, (0, 255), intensity=([1] * 3, 0, 2), **fields)
        return pc3d.read(write_e57(tmp_path / "a.e57", scan))

    cloud = read_with_flags([0, 1, 0])
    assert cloud.rgb[:, 0].tolist() == [9, 0, 9]
    assert cloud.intensity.tolist() == [0.5, 0, 0.5]
    assert cloud.get_finite_mask().all()
    cloud = read_with_flags([1, 1, 1])
    assert cloud.rgb is cloud.intensity is None


def test_spherical_scan_is_converted_with_nan_for_invalid_points(tmp_path):
    fields = {
        "sphericalRange": ([2, 1, 1], *UNBOUNDED),
        "sphericalAzimuth": ([np.pi / 2] * 3, *UNBOUNDED),
        "sphericalElevation": ([np.pi / 6] * 3, *UNBOUNDED),
        "sphericalInvalidState": ([0, 1, 2], 0, 2),
    }
    pose = {"pose": {"translation": {"x": 10.0, "y": 0.0, "z": 0.0}}}
    xyz = pc3d.read(write_e57(tmp_path / "a.e57", (fields, pose))).xyz
    np.testing.assert_allclose(xyz, [[10, 3**0.5, 1], [np.nan] * 3, [np.nan] * 3])


@pytest.mark.parametrize("crs", ["", "Système local", "EPSG:25832"])
def test_metric_or_absent_crs_keeps_coordinates(tmp_path, crs):
    path = write_e57(tmp_path / "a.e57", ({}, {}), crs=crs)
    np.testing.assert_array_equal(pc3d.read(path).xyz, XYZ)


@pytest.mark.parametrize(
    ("crs", "cause"),
    [
        ("EPSG:4326", "degrees"),
        ("EPSG:4978", "geocentric"),
        ('PROJCS["a",', "cannot be parsed"),
        ("EPSG:2227", "pass --units"),
    ],
)
def test_crs_that_is_not_in_metres_requires_units(tmp_path, crs, cause):
    assert_read_fails(path := write_e57(tmp_path / "a.e57", ({}, {}), crs=crs), cause)
    np.testing.assert_allclose(pc3d.read(path, units="ft").xyz, XYZ * 0.3048)


def test_web_mercator_is_scaled_to_ground_metres(tmp_path):
    pose = {"pose": {"translation": {"x": 1e6, "y": 8_399_738.0, "z": 0.0}}}  # 60 degrees north
    xyz = pc3d.read(write_e57(tmp_path / "a.e57", ({}, pose), crs="EPSG:3857")).xyz
    np.testing.assert_allclose(xyz[1] - xyz[0], [1.5, 1.5, 3], rtol=0.01)


NESTED_XML = b'<a type="Structure">' * 50_000 + b"</a>" * 50_000


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"<data3D", NESTED_XML + b"<data3D", "nesting"),
        (b"<e57Root", b'<!DOCTYPE e57Root [<!ENTITY a "b">]><e57Root', "DOCTYPE"),
        (b'recordCount="3"', b'recordCount="999999999999"', "999,999,999,999"),
        (b'recordCount="3"', b'recordCount="-3"', "points element"),
        (b'recordCount="3"', b'recordCount="4"', "truncated"),
        (b'<x type="Float"', b'<x type="String"', "unexpected type"),
        (b"<x ", b"<u ", "XML|incomplete"),
    ],
    ids=["nesting", "doctype", "huge", "negative", "missing", "type", "tag"],
)
def test_malformed_xml_is_rejected(tmp_path, old, new, cause):
    pose = {"pose": {"translation": {"x": 1.0, "y": 0.0, "z": 0.0}}}
    path = write_e57(tmp_path / "a.e57", ({}, pose))
    path.write_bytes(edit_xml(path.read_bytes(), lambda xml: xml.replace(old, new)))
    assert_read_fails(path, cause)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems require Unicode names")
def test_non_utf8_file_name_is_read(tmp_path):
    path = write_e57(tmp_path / "a.e57", ({}, {})).rename(tmp_path / os.fsdecode(b"\xe9.e57"))
    np.testing.assert_array_equal(pc3d.read(path).xyz, XYZ)
