import shutil

import numpy as np
import pytest

import pc3d
from pc3d import datasets
from pc3d.core.classes import S3DIS, SEMANTICKITTI
from pc3d.datasets.segmentation import s3dis, semantic3d
from tests.helpers import datasets as dataset_files


def list_sample_names(dataset, directory, split):
    return [sample.name for sample in datasets.get_dataset(dataset).list_samples(directory, split)]


def test_semantickitti_lists_splits_and_maps_ids(tmp_path):
    dataset_files.write_semantickitti(tmp_path / "dataset", (0, 8, 11))
    assert list_sample_names("semantickitti", tmp_path, "train") == ["00/000000", "00/000001"]
    assert list_sample_names("semantickitti", tmp_path, "valid") == ["08/000000", "08/000001"]
    assert list_sample_names("semantickitti", tmp_path, "11,0")[0] == "11/000000"
    labels = datasets.get_dataset("semantickitti").map_codes_to_labels(np.array([0, 52, 252, 60]), SEMANTICKITTI, "")
    assert labels.tolist() == [-1, -1, 0, SEMANTICKITTI.names.index("road")]


@pytest.mark.parametrize(("size", "cause"), [(None, "missing"), (400, "100 labels for the 6,000")])
def test_listing_reports_missing_or_truncated_label_file(tmp_path, size, cause):
    label_path = dataset_files.write_semantickitti(tmp_path, [0]) / "sequences/00/labels/000001.label"
    label_path.unlink() if size is None else label_path.write_bytes(bytes(size))
    with pytest.raises(pc3d.InputError, match=f"000001.label: .*{cause}"):
        list_sample_names("semantickitti", tmp_path, "train")


@pytest.mark.parametrize("dataset", [name for name in datasets.DATASET_NAMES if not name.startswith("generated")])
def test_invalid_directory_is_named_in_error(tmp_path, dataset):
    for directory in (tmp_path, tmp_path / "absent"):
        with pytest.raises(pc3d.InputError, match=str(directory)):
            list_sample_names(dataset, directory, "train")


@pytest.mark.parametrize(
    ("dataset", "cause"), [("semantickitti-maps", "no ten consecutive scans"), ("semantickitti-stereo", "image_2")]
)
def test_incomplete_download_is_reported(tmp_path, dataset, cause):
    with pytest.raises(pc3d.InputError, match=cause):
        list_sample_names(dataset, dataset_files.write_semantickitti(tmp_path, [0], frames=1), "train")


def test_map_merges_scans_by_pose(tmp_path):
    world, sequence = dataset_files.make_small_scan(0), tmp_path / "sequences/00"
    to_camera = np.array([[0, -1, 0, 0.1], [0, 0, -1, 0.2], [1, 0, 0, 0.3], [0, 0, 0, 1]])
    poses = []
    for frame in range(10):
        cosine, sine = np.cos(frame / 9), np.sin(frame / 9)
        pose = np.array([[cosine, -sine, 0, frame], [sine, cosine, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
        scan = pc3d.PointCloud((world.xyz - pose[:3, 3]) @ pose[:3, :3], labels=world.labels)
        pc3d.write(sequence / f"velodyne/{frame:06}.bin", scan)
        pc3d.write(sequence / f"labels/{frame:06}.label", scan)
        poses.append((to_camera @ pose @ np.linalg.inv(to_camera))[:3].ravel())
    np.savetxt(sequence / "poses.txt", poses)
    (sequence / "calib.txt").write_text("Tr: " + " ".join(map(str, to_camera[:3].ravel())))
    (sample,) = datasets.get_dataset("semantickitti-maps").list_samples(tmp_path, "train")
    np.testing.assert_allclose(sample.read_cloud().xyz, np.tile(world.xyz, (10, 1)), atol=1e-4)


def test_s3dis_lists_areas_and_labels_objects(tmp_path):
    dataset_files.write_s3dis(tmp_path)
    assert list_sample_names("s3dis", tmp_path, "valid") == ["Area_5/office_1"]
    assert [name[5] for name in list_sample_names("s3dis", tmp_path, "not-area-2")] == list("13456")
    cloud = datasets.get_dataset("s3dis").list_samples(tmp_path, "area-1")[0].read_cloud()
    class_names = [S3DIS.names[code] for code in cloud.labels[::300]]
    assert class_names == ["ceiling", "floor", "clutter", "table", "wall", "wall"]
    np.testing.assert_allclose(cloud.xyz[:300], dataset_files.make_room(1)["ceiling_1"][:, :3], atol=6e-4)
    np.testing.assert_array_equal(cloud.rgb[:300], dataset_files.make_room(1)["ceiling_1"][:, 3:])


def test_s3dis_control_bytes_are_reported_with_file_and_line(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(s3dis, "_BLOCK_BYTES", 20)
    path = tmp_path / "ceiling_1.txt"
    path.write_bytes(b"1 2 3 4 5 6\n" * 3 + b"7 8 9 185\x00187 1\n1 1 1 103.0\x100000 2 2\n")
    rows = s3dis.read_object_rows(path)
    assert rows[2:].tolist() == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 185, 187, 1]]
    assert caplog.messages == [
        f"{path}, line 4: stray control byte; read as a space.",
        f"{path}, line 5: stray control byte; the row is dropped.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf1 2.5 3 4 5 6\r\n3 4 5 6 7 8\r\n",
        b"\n1\t2.5\t3\t4\t5\t6\n\n3\t4\t5\t6\t7\t8",
        b"1,2.5,3,4,5,6\n3, 4, 5, 6, 7, 8\n",
        b"1;2.5;3;4;5;6\r3;4;5;6;7;8\r",
    ],
)
def test_s3dis_accepts_delimiter_and_line_end_variants(tmp_path, text):
    (tmp_path / "t.txt").write_bytes(text)
    assert s3dis.read_object_rows(tmp_path / "t.txt").tolist() == [[1, 2.5, 3, 4, 5, 6], [3, 4, 5, 6, 7, 8]]


@pytest.mark.parametrize("line", [b"3", b"x y", b"3 4,5", b"3 \xe9"])
def test_s3dis_malformed_line_is_reported(tmp_path, line):
    (tmp_path / "t.txt").write_bytes(b"1 2 3 4 5 6\n1 2 3 4 " + line + b"\n")
    with pytest.raises(pc3d.InputError, match=r"t\.txt, line 2"):
        s3dis.read_object_rows(tmp_path / "t.txt")


def test_semantic3d_assigns_short_names_to_splits(tmp_path):
    dataset_files.write_semantic3d(tmp_path)
    assert list_sample_names("semantic3d", tmp_path, "train") == ["sg27_1", "neugasse1"]
    assert list_sample_names("semantic3d", tmp_path, "valid") == ["bildstein3"]
    assert list_sample_names("semantic3d", tmp_path, "test") == ["marketsquarefeldkirch4", "sg27_10"]
    assert list_sample_names("semantic3d", tmp_path, "reduced") == ["marketsquarefeldkirch4-reduced"]
    cloud = datasets.get_dataset("semantic3d").list_samples(tmp_path, "valid")[0].read_cloud()
    np.testing.assert_allclose(cloud.xyz, dataset_files.make_small_scan(0).xyz, atol=6e-4)


def test_semantic3d_rejects_missing_or_truncated_labels(tmp_path):
    label_path = dataset_files.write_semantic3d(tmp_path) / "sg27_station1_intensity_rgb.labels"
    label_path.write_text("1\n2\n")
    with pytest.raises(pc3d.InputError, match="2 labels for the 6,000 points"):
        datasets.get_dataset("semantic3d").list_samples(tmp_path, "train")[0].read_cloud()
    label_path.unlink()
    with pytest.raises(pc3d.InputError, match=f"{label_path.name}: the label file is missing"):
        list_sample_names("semantic3d", tmp_path, "train")


def test_directory_dataset_uses_split_subdirectories(tmp_path):
    dataset_files.write_custom_dataset(tmp_path / "flat", 2)
    assert list_sample_names("folder", tmp_path / "flat", "valid") == ["tile0.ply", "tile1.ply"]
    shutil.copytree(tmp_path / "flat", tmp_path / "split/Train")
    with pytest.raises(pc3d.InputError, match="no subdirectory valid"):
        list_sample_names("folder", tmp_path / "split", "valid")
    dataset_files.write_custom_dataset(tmp_path / "split/val", 1)
    assert list_sample_names("folder", tmp_path / "split", "valid") == ["tile0.ply"]


def test_semantic3d_chunks_match_numpy_loadtxt(data, tmp_path, monkeypatch):
    monkeypatch.setattr(semantic3d, "_CHUNK_BYTES", 5000)
    rows = np.loadtxt(shutil.copy(data / "semantic3d/bildstein_station1_sample1.txt", tmp_path))
    (tmp_path / "labels").mkdir()
    np.savetxt(tmp_path / "labels/bildstein_station1.labels", codes := np.arange(len(rows)) % 9, "%d")
    (sample,) = datasets.get_dataset("semantic3d").list_samples(tmp_path, "train")
    chunks = list(sample.read_chunks())
    assert len(chunks) > 1
    cloud = pc3d.PointCloud.concatenate(chunks)
    np.testing.assert_array_equal(np.c_[cloud.xyz, cloud.rgb, cloud.labels], np.c_[rows[:, :3], rows[:, 4:], codes])
    np.testing.assert_array_equal(cloud.intensity, np.float32((rows[:, 3] + 2048) / 4095))


@pytest.mark.parametrize("column_count", [6, 8])
def test_semantic3d_rejects_wrong_column_count(tmp_path, column_count):
    np.savetxt(tmp_path / "sg27_station10.txt", np.ones((3, column_count)))
    with pytest.raises(pc3d.InputError, match=rf"station10\.txt: .*{column_count}"):
        datasets.get_dataset("semantic3d").list_samples(tmp_path, "test")[0].read_cloud()


def test_transferred_scan_labels_mark_road_ahead(data):
    sample = datasets.get_dataset("semantickitti-stereo").list_samples(data, "00")[0]
    cloud = sample.read_cloud()
    is_ahead = (np.abs(cloud.xyz[:, 1]) < 0.5) & (cloud.xyz[:, 0] < 12)
    assert np.isin(cloud.labels[is_ahead], (40, 60)).mean() > 0.9
    extended_labels = (
        datasets.get_dataset("semantickitti-stereo-extended").list_samples(data, "00")[0].read_cloud().labels
    )
    assert ((extended_labels == cloud.labels) | (cloud.labels == 0)).all()
    assert (extended_labels == 0).sum() < 0.8 * (cloud.labels == 0).sum()
