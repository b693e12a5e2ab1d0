"""nuScenes-lidarseg, Toronto-3D and DALES, on generated files in their official layouts."""

import json
import zipfile

import numpy as np
import pytest

import pc3d
from pc3d.core.classes import SEMANTICKITTI
from pc3d.datasets import get_dataset
from pc3d.datasets.segmentation import nuscenes, nuscenes_index
from pc3d.evaluation import evaluate, write_predictions
from pc3d.evaluation.class_matching import translate_class_codes
from pc3d.evaluation.prediction_files import PredictionFormat
from pc3d.metrics import Confusion
from pc3d.training import Recipe, train
from tests.helpers import benchmark_layouts as layouts

# The challenge index of each raw id, as nuscenes-devkit's LidarsegClassMapper gives it.
CHALLENGE_INDICES = [0, 0, 7, 7, 7, 0, 7, 0, 0, 1, 0, 0, 8, 0, 2, 3]
CHALLENGE_INDICES += [3, 4, 5, 0, 0, 6, 9, 10, 11, 12, 13, 14, 15, 0, 16, 0]


def list_sample_names(dataset, directory, split):
    return [sample.name for sample in get_dataset(dataset).list_samples(directory, split)]


def write_nuscenes_mini(root):
    return layouts.write_nuscenes(root, "v1.0-mini", (103, 553))


@pytest.fixture
def mini_root(tmp_path):
    return write_nuscenes_mini(tmp_path / "nuscenes")


def test_nuscenes_splits_follow_installed_versions(mini_root):
    def list_scenes(split):
        return [name.rpartition("/")[0] for name in list_sample_names("nuscenes", mini_root.parent, split)[::2]]

    (mini_root / "v1.0-trainval").mkdir()  # as the lidarseg archive leaves it
    assert (list_scenes("train"), list_scenes("valid")) == (["mini_train/scene-0553"], ["mini_val/scene-0103"])
    layouts.write_nuscenes(mini_root, "v1.0-trainval", (1, 3, 103, 553))
    layouts.write_nuscenes(mini_root, "v1.0-test", [77])
    assert list_scenes("train") == ["train/scene-0001"]
    assert list_scenes("val") == ["val/scene-0003", "val/scene-0103", "val/scene-0553"]
    assert (list_scenes("mini_val"), list_scenes("test")) == (["mini_val/scene-0103"], ["test/scene-0077"])
    assert not get_dataset("nuscenes").list_samples(mini_root, "test")[0].labelled
    assert len(nuscenes_index.list_scene_names("val")) == 150


def test_nuscenes_skips_scans_that_are_not_downloaded(mini_root):
    next(mini_root.glob("samples/*/*103x0*")).unlink()
    assert list_sample_names("nuscenes", mini_root, "val") == ["mini_val/scene-0103/103x1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nuscenes_index_replaces_tables(mini_root, encoding):
    (mini_root / "v1.0-mini/scene.json").unlink()
    row = "samples/LIDAR_TOP/n008__LIDAR_TOP__103x1.pcd.bin\tlidarseg/v1.0-mini/103x1_lidarseg.bin\t7\tvalid"
    (mini_root / "scans.tsv").write_text(f"scan\tlabels\tscene\tsplit\r\n{row}\r\n\t\t\t\r\n", encoding)
    assert list_sample_names("nuscenes", mini_root, "val") == ["val/7/103x1"]
    with pytest.raises(pc3d.InputError, match="no scan of split train; use val"):
        list_sample_names("nuscenes", mini_root, "train")
    (mini_root / "scans.tsv").write_text("scan,labels\na,b\n", encoding)
    with pytest.raises(pc3d.InputError, match="line 2: expected tab-separated"):
        list_sample_names("nuscenes", mini_root, "val")


@pytest.mark.parametrize(
    ("file", "size", "cause"),
    [
        ("v1.0-mini/lidarseg.json", None, "unpack nuScenes-lidarseg"),
        ("v1.0-mini/scene.json", None, "tables of split val are missing"),
        ("v1.0-mini/sample.json", 30, "sample.json: invalid JSON"),
        ("v1.0-mini/sample_data.json", 30, "has no LIDAR_TOP record"),
        ("lidarseg/v1.0-mini/103x0_lidarseg.bin", None, "label file is missing"),
        ("lidarseg/v1.0-mini/103x0_lidarseg.bin", 30, "30 labels for the 1,440 points"),
    ],
)
def test_nuscenes_reports_missing_or_truncated_file(mini_root, file, size, cause):
    path = mini_root / file
    path.unlink() if size is None else path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(pc3d.InputError, match=cause):
        list_sample_names("nuscenes", mini_root, "val")


def test_nuscenes_scores_submission_files(mini_root, tmp_path):
    (directory := tmp_path / "out/lidarseg/mini_val").mkdir(parents=True)
    label_paths = list(mini_root.glob("lidarseg/*/103*"))
    for path in label_paths:
        np.uint8(CHALLENGE_INDICES)[np.fromfile(path, np.uint8)].clip(1).tofile(directory / path.name)
    for name, class_count in ("nuscenes", 16), ("nuscenes-groups", 9):
        report = evaluate(name, mini_root, predictions=tmp_path / "out")
        assert (list(report.iou.values()), report.frequency_weighted_iou) == ([1] * class_count, 1)
        assert "split mini_val (2 clouds of 81" in report.protocol
    label_paths[0].copy_into(directory)
    with pytest.raises(pc3d.InputError, match="not raw lidarseg ids"):
        evaluate("nuscenes", mini_root, predictions=tmp_path / "out")


def test_nuscenes_submission_has_no_unlabelled_index():
    content = PredictionFormat(nuscenes.SCANS, nuscenes.NUSCENES).encode_labels(np.array([0, 15, 15, -1, -1, -1]))
    assert list(content) == [1, 16, 16, 16, 16, 16]


def test_nuscenes_mean_counts_absent_class_only_if_predicted():
    confusion = Confusion.empty(("a", "b", "predicted", "absent"))
    confusion.add(np.array([0, 0, 0, 1, -1]), np.array([0, 0, 2, 1, 3]))
    assert confusion.miou("zero-if-predicted") == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert list(confusion.compute_iou("zero-if-predicted").values())[2:] == [0, None]
    assert confusion.frequency_weighted_iou == pytest.approx((3 * 2 / 3 + 1) / 4)


def test_street_model_is_scored_on_shared_groups(mini_root):
    codes = translate_class_codes(SEMANTICKITTI, nuscenes.SHARED_GROUPS, "nuscenes")
    assert codes == [17, 14, 14, 23, 23, 2, 14, 14, 24, 24, 26, -1, 28, 28, 30, 30, 27, 28, 28]
    report = evaluate("nuscenes-groups", mini_root, model="lidar-street")
    assert 0 < np.array(report.confusion)[:, :-1].sum() <= report.points
    with pytest.raises(pc3d.InputError, match="no codes in this data set"):
        evaluate("nuscenes", mini_root, model="lidar-street")


def test_toronto3d_subtracts_utm_offset_and_tests_on_l002(tmp_path):
    layouts.write_toronto3d(tmp_path)
    assert list_sample_names("toronto3d", tmp_path, "train") == ["L001", "L003", "L004"]
    assert list_sample_names("toronto3d", tmp_path, "L004,L001") == ["L004", "L001"]
    (sample,), (xyz, codes) = get_dataset("toronto3d").list_samples(tmp_path, "valid"), layouts.make_points(2, 9)
    for cloud in sample.read_cloud(), *sample.read_finite_chunks():
        np.testing.assert_allclose(cloud.xyz, xyz + np.array([115, 152, 140]), rtol=0, atol=1e-6)
        np.testing.assert_array_equal(cloud.labels, codes)
        np.testing.assert_array_equal(cloud.rgb[:, 0], 20 * codes)
    sample.files[0].unlink()
    with pytest.raises(pc3d.InputError, match=r"L002\.ply: the tile is missing"):
        list_sample_names("toronto3d", tmp_path, "test")


@pytest.mark.parametrize("release", ["dales_las", "dales_ply", "dales_txt", "DALESObjects"])
def test_dales_reads_each_release_with_poles_as_class(tmp_path, release):
    layouts.write_dales(tmp_path, release)
    assert len(list_sample_names("dales", tmp_path, "train")) == 2
    (sample,), (xyz, codes) = (
        get_dataset("dales").list_samples(tmp_path / release, "test"),
        layouts.make_points(54400, 9),
    )
    for cloud in sample.read_cloud(), *sample.read_finite_chunks():
        np.testing.assert_allclose(cloud.xyz - cloud.xyz[0], xyz - xyz[0], atol=1e-4)
        np.testing.assert_array_equal(cloud.labels, codes)
        assert cloud.noise is None


def test_truncated_dales_objects_tile_raises(tmp_path):
    (sample,) = get_dataset("dales").list_samples(layouts.write_dales(tmp_path, "DALESObjects"), "test")
    sample.files[0].write_bytes(sample.files[0].read_bytes()[:-100])
    with pytest.raises(pc3d.InputError, match="invalid DALES Objects tile"):
        sample.read_cloud()


@pytest.mark.parametrize("name", ["nuscenes", "toronto3d", "dales"])
def test_unknown_split_raises(tmp_path, name):
    with pytest.raises(pc3d.InputError, match="has no split 'area-5'"):
        list_sample_names(name, tmp_path, "area-5")


@pytest.mark.parametrize(
    ("name", "write_dataset", "expected_entries"),
    [
        ("nuscenes", write_nuscenes_mini, {"lidarseg/mini_val/103x0_lidarseg.bin", "mini_val/submission.json"}),
        ("toronto3d", layouts.write_toronto3d, {"L002.labels"}),
        ("dales", layouts.write_dales, {"5080_54400.labels"}),
    ],
)
def test_recipe_trains_evaluates_and_predicts(command, tmp_path, name, write_dataset, expected_entries):
    root = write_dataset(tmp_path / "data")
    recipe = Recipe.load(f"{name}:short", ["training.steps=1", "training.crop_points=1024"])
    model = train(recipe, root, tmp_path / "run").last
    report = json.loads(command("evaluate", name, "--data", root, "--model", model, "--json").out)
    # Every class has ground truth points, and none of them is dropped as noise.
    assert np.array(report["confusion"])[:, :-1].sum(axis=1).all()
    assert list(report["iou"]) == list(get_dataset(name).classes.names)

    write_predictions(name, root, model, tmp_path / "out.zip")
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        assert expected_entries <= set(archive.namelist())
        archive.extractall(tmp_path / "out")
    assert evaluate(name, root, predictions=tmp_path / "out").confusion == report["confusion"]
