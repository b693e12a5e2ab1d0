"""KITTI and nuScenes scans, and SemanticKITTI label files."""

import numpy as np
import pytest

import pc3d
from pc3d import InputError, PointCloud, Segmentation
from pc3d.core.classes import SEMANTICKITTI, STEREO_STREET
from pc3d.io.kitti import read_labels
from tests.helpers.clouds import UTM_OFFSET, assert_read_fails, make_cloud, write_and_read


def make_scan(point_count=1200):
    rng = np.random.default_rng(0)
    azimuth = np.linspace(0, 20, point_count)
    radius = 10 + rng.normal(0, 0.05, point_count)
    columns = [radius * np.cos(azimuth), radius * np.sin(azimuth), radius / 10 - 2.7, rng.random(point_count)]
    return np.stack(columns, axis=1).astype(np.float32)


def make_modified_scan(index, value):
    rows = make_scan()
    rows[index] = value
    return rows


VALID_SCANS = {
    "one point": make_scan()[:1],
    "fifteen points": make_scan()[:15],
    "identical": make_scan()[:1].repeat(600, axis=0),
    "all zero": make_modified_scan(np.s_[:], 0),
    "all NaN": make_modified_scan(np.s_[:], np.nan),
    "NaN rows": make_modified_scan(np.s_[::3], np.nan),
    "infinity": make_modified_scan(np.s_[::7], np.inf),
    "outlier": make_modified_scan(np.s_[5, 0], 300_000),
    "millimetres": make_scan() * np.float32([1000, 1000, 1000, 1]),
    "no intensity": make_modified_scan(np.s_[:, 3], 0),
    "flat": make_modified_scan(np.s_[:, 2:], 0),
    "shuffled": np.random.default_rng(0).permutation(make_scan()),
    "unit cube": np.random.default_rng(0).random((600, 4), np.float32),
}
INVALID_CONTENTS = {
    "3 values": (make_scan()[:, :3] + np.float32([20, 50, 5])).tobytes(),
    "6 values": np.c_[make_scan(), make_scan()[:, 2:]].tobytes(),
    "not float32": make_scan().astype(np.float64).tobytes(),
    "not float32 coord": np.random.default_rng(0).bytes(1600),
    "values are not": np.full(400, 40, np.uint32).tobytes(),
    "text": b"1.5 2.25 3.0 40\n" * 50,
    r"\.ply file": b"ply\n".ljust(160),
    r"\.las file": b"LASF".ljust(160, b"\0"),
    "truncated": make_scan().tobytes()[:-4],
    "is not intensity": make_modified_scan(np.s_[:, 3], -5).tobytes(),
}


@pytest.mark.parametrize("case", VALID_SCANS)
@pytest.mark.filterwarnings("error")
def test_degenerate_scans_are_read(tmp_path, case):
    VALID_SCANS[case].tofile(tmp_path / "a.bin")
    np.testing.assert_array_equal(pc3d.read(tmp_path / "a.bin").xyz, VALID_SCANS[case][:, :3])


@pytest.mark.parametrize("cause", INVALID_CONTENTS)
@pytest.mark.filterwarnings("error")
def test_non_scan_content_is_rejected(tmp_path, cause):
    (tmp_path / "a.bin").write_bytes(INVALID_CONTENTS[cause])
    assert_read_fails(tmp_path / "a.bin", cause)


def test_eight_bit_intensity_is_scaled(tmp_path):
    rows = make_modified_scan(np.s_[:, 3], np.arange(1200) % 256)
    rows.tofile(tmp_path / "a.bin")
    np.testing.assert_allclose(pc3d.read(tmp_path / "a.bin").intensity, rows[:, 3] / 255)


def test_label_sidecar_is_read_validated_and_never_overwritten(tmp_path):
    scan, label_path = tmp_path / "velodyne/7.bin", tmp_path / "labels/7.label"
    assert write_and_read(scan, make_cloud(3)).labels is None
    label_path.parent.mkdir()
    np.uint32([40, 10 + (3 << 16), 252]).tofile(label_path)
    cloud = pc3d.read(scan)
    assert cloud.labels.tolist() == [40, 10, 252]
    with pytest.raises(InputError, match="never overwritten"):
        pc3d.write(label_path, cloud)
    assert_read_fails(label_path, "no points")
    np.uint32([40, 10]).tofile(label_path)
    assert_read_fails(scan, "2 labels for the 3 points")


@pytest.mark.parametrize(("class_set", "raw_ids"), [(SEMANTICKITTI, [10, 40, 0]), (STEREO_STREET, [40, 10, 0])])
def test_label_file_stores_raw_ids(tmp_path, class_set, raw_ids):
    result = Segmentation(np.array([0, 8, -1]), np.ones(3), class_set)
    pc3d.write(tmp_path / "a.label", make_cloud(3), result)
    assert np.fromfile(tmp_path / "a.label", "<u4").tolist() == raw_ids
    assert read_labels(tmp_path / "a.label").tolist() == raw_ids


def test_lossy_writes_are_rejected(tmp_path):
    with pytest.raises(InputError, match="subtract an origin"):
        pc3d.write(tmp_path / "a.bin", make_cloud(offset=UTM_OFFSET))
    with pytest.raises(InputError, match="empty"):
        pc3d.write(tmp_path / "a.bin", make_cloud(0))
    from_ply = write_and_read(tmp_path / "a.ply", PointCloud(np.eye(3), labels=[0, 1, 2]))
    with pytest.raises(InputError, match="no SemanticKITTI ids"):
        pc3d.write(tmp_path / "a.label", from_ply)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ply"]


def test_real_scans_have_labels_and_round_trip(data, tmp_path):
    scans = sorted(data.glob("semantickitti/sequences/*/velodyne/*.bin"))
    for path in scans:
        cloud = pc3d.read(path)
        assert 40 in cloud.labels
    pc3d.write(tmp_path / "a.bin", cloud)
    assert (tmp_path / "a.bin").read_bytes() == scans[-1].read_bytes()


@pytest.mark.parametrize("name", ["a.bin", "a.pcd.bin"])
@pytest.mark.parametrize("count", [4, 20, 1000, 1200])
@pytest.mark.parametrize("shuffled", [False, True])
def test_row_width_is_inferred_for_kitti_and_nuscenes(tmp_path, name, count, shuffled):
    scan = (np.random.default_rng(1).permutation(make_scan()) if shuffled else make_scan())[:count]
    sweep = np.c_[scan[:, :3], np.rint(scan[:, 3] * 255), np.arange(count) % 32].astype("f4")
    for rows in [sweep] + [scan] * (name == "a.bin" or count > 100):
        rows.tofile(tmp_path / name)
        cloud = pc3d.read(tmp_path / name)
        np.testing.assert_array_equal(cloud.xyz, scan[:, :3])
        np.testing.assert_allclose(cloud.intensity, scan[:, 3], atol=0.002)


def test_real_nuscenes_sweep_round_trips(data, tmp_path):
    (sweep,) = data.glob("formats/nuscenes/*.bin")
    (tmp_path / "a.bin").write_bytes(sweep.read_bytes())
    cloud, rows = pc3d.read(tmp_path / "a.bin"), np.fromfile(sweep, "<f4").reshape(-1, 5)
    np.testing.assert_array_equal(cloud.xyz, rows[:, :3])
    np.testing.assert_allclose(cloud.intensity, rows[:, 3] / 255)
    pc3d.write(tmp_path / "b.bin", cloud)
    assert (tmp_path / "b.bin").read_bytes() == sweep.read_bytes()
    (tmp_path / "a.bin").write_bytes(sweep.read_bytes()[:-16])
    assert_read_fails(tmp_path / "a.bin", "truncated")
