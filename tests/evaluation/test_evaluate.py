import json
import zipfile

import cv2
import numpy as np
import pytest

import pc3d
from pc3d.core.classes import SEMANTICKITTI
from pc3d.evaluation import evaluate
from tests.helpers import datasets as dataset_files


@pytest.fixture(scope="module")
def kitti_root(tmp_path_factory):
    return dataset_files.write_semantickitti(tmp_path_factory.mktemp("kitti"), (8, 11, 12))


def write_predictions(kitti_root, directory, transform_ids):
    for scan_path in kitti_root.glob("sequences/08/velodyne/*.bin"):
        labels = SEMANTICKITTI.from_codes(pc3d.read(scan_path).labels, "semantickitti")
        path = directory / "sequences/08/predictions" / f"{scan_path.stem}.label"
        result = pc3d.Segmentation(labels, np.ones(len(labels), "f4"), SEMANTICKITTI)
        pc3d.write(path, pc3d.read(scan_path), result)
        transform_ids(np.fromfile(path, "<u4"), labels).astype("<u4").tofile(path)
    return directory


def test_ground_truth_as_predictions_scores_full_accuracy(kitti_root, tmp_path):
    write_predictions(kitti_root, tmp_path, lambda ids, labels: ids)
    report = evaluate("semantickitti", kitti_root, predictions=tmp_path)
    present_ious = [value for value in report.iou.values() if value is not None]
    assert (report.accuracy, set(present_ious)) == (1, {1})
    assert report.miou == pytest.approx(len(present_ious) / 19)
    assert sum(metrics.points for metrics in report.by_range.values()) == report.points


def test_training_ids_in_predictions_log_warning(kitti_root, tmp_path, caplog):
    write_predictions(kitti_root, tmp_path, lambda ids, labels: labels + 1)
    assert evaluate("semantickitti", kitti_root, predictions=tmp_path).miou < 0.05
    assert len(caplog.messages) == 1
    assert "write the raw ids" in caplog.messages[0]


def test_missing_or_short_prediction_file_raises(kitti_root, tmp_path):
    with pytest.raises(pc3d.InputError, match=r"000000\.label: the prediction is missing"):
        evaluate("semantickitti", kitti_root, predictions=tmp_path)
    write_predictions(kitti_root, tmp_path, lambda ids, labels: ids[1:])
    with pytest.raises(pc3d.InputError, match="5,999 labels for 6,000 points"):
        evaluate("semantickitti", kitti_root, predictions=tmp_path)


def test_model_and_its_prediction_files_score_equally(command, kitti_root, tmp_path):
    dataset_arguments = ("semantickitti", "--data", kitti_root)
    model_report = json.loads(command("evaluate", *dataset_arguments, "--model", "lidar-street", "--json").out)
    assert command("predict", *dataset_arguments, "--model", "lidar-street", "-o", tmp_path).status == 0
    file_report = json.loads(command("evaluate", *dataset_arguments, "--predictions", tmp_path, "--json").out)
    assert 0.1 < model_report["miou"] == file_report["miou"] < 1
    assert (model_report["split"], model_report["votes"], model_report["clouds"]) == ("valid", 1, 2)
    assert "counts as 0" in model_report["convention"]


def test_evaluate_prints_protocol_and_saves_confusion_image(command, kitti_root, tmp_path):
    options = ("--model", "lidar-street", "--votes", 2, "--confusion", tmp_path / "c.png")
    stdout = command("evaluate", "semantickitti", "--data", kitti_root, *options).out
    for expected_text in ("split valid", "2 clouds of 4,071: a subset", "2 votes", "mIoU-9", "10-20 m"):
        assert expected_text in stdout
    assert "absent" in stdout
    assert cv2.imread(str(tmp_path / "c.png")).std() > 10


def test_submission_has_directory_entries_and_raw_ids(kitti_root, tmp_path, caplog):
    pc3d.evaluation.write_predictions("semantickitti", kitti_root, "lidar-street", tmp_path / "s.zip", split="test")
    assert "of the 20351 clouds of split test" in caplog.text
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        directories = [name for name in archive.namelist() if name.endswith("/")]
        ids = np.frombuffer(archive.read("sequences/12/predictions/000001.label"), "<u4")
    assert directories[:3] == ["sequences/", "sequences/11/", "sequences/11/predictions/"]
    assert len(directories) == 5
    assert len(ids) == 6000
    assert (SEMANTICKITTI.from_codes(ids, "semantickitti") >= 0).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either a model or"),
        ({"model": "lidar-street", "split": "test"}, "no public ground truth"),
        ({"model": "lidar-street", "split": "9"}, "no scans in sequences 09"),
        ({"model": "lidar-aerial"}, "no codes in this data set"),
        ({"predictions": __file__}, "unpack an archive first"),
        ({"model": ["lidar-street"] * 2}, "takes 1 model"),
    ],
)
def test_invalid_arguments_raise_input_error(kitti_root, arguments, cause):
    with pytest.raises(pc3d.InputError, match=cause):
        evaluate("semantickitti", kitti_root, **arguments)


def test_six_fold_split_pools_confusion_matrices(tmp_path):
    dataset_files.write_s3dis(tmp_path)
    for sample in pc3d.datasets.get_dataset("s3dis").list_samples(tmp_path, "6-fold"):
        codes = sample.read_cloud().labels * (not sample.name.startswith("Area_1"))
        (tmp_path / "p" / sample.name).parent.mkdir(parents=True)
        np.savetxt(tmp_path / "p" / f"{sample.name}.labels", codes, "%d")
    report = evaluate("s3dis", tmp_path, predictions=tmp_path / "p", split="6-fold")
    assert report.iou["floor"] == pytest.approx(5 / 6)
    assert report.iou["ceiling"] == pytest.approx(6 / 11)
    assert report.miou == pytest.approx((4 * 5 / 6 + 6 / 11) / 5)
