"""Training and scoring on files that pc3d has labelled."""

import re

import laspy
import numpy as np
import pytest

import pc3d
from pc3d import InputError
from pc3d.core.classes import SEMANTICKITTI, STEREO_STREET
from pc3d.datasets import get_dataset
from pc3d.datasets.segmentation import custom_classes, label_metadata
from pc3d.evaluation import evaluate, write_predictions
from pc3d.models import Model
from pc3d.training import Recipe, train
from tests.helpers import datasets as dataset_files
from tests.helpers.datasets import TINY_OVERRIDES


@pytest.fixture(scope="module")
def street_directory(scene, tmp_path_factory):
    """A scan labelled by lidar-street, in the subdirectories ply and laz."""
    directory, cloud = tmp_path_factory.mktemp("street"), pc3d.PointCloud(scene.scan.xyz[::8])
    result = pc3d.Segmenter.load("lidar-street")(cloud, force=True)
    for suffix in "ply", "laz":
        pc3d.write(directory / suffix / f"a.{suffix}", cloud, result)
    return directory


@pytest.fixture(scope="module")
def tuned_model(street_directory):
    recipe = Recipe.load("own-data", [*TINY_OVERRIDES, "training.steps=1", "start_from=lidar-street"])
    return train(recipe, street_directory / "ply", street_directory / "run").last


def write_result(path, classes):
    """Write a result with one point of each class."""
    labels = np.arange(len(classes))
    cloud = pc3d.PointCloud(np.random.default_rng(0).random((len(labels), 3)))
    pc3d.write(path, cloud, pc3d.Segmentation(labels, np.ones(len(labels)), classes))


def read_metadata(directory):
    return label_metadata.read_label_metadata(
        get_dataset("folder"), get_dataset("folder").list_samples(directory, "all")
    )


def collect_classes(directory):
    return custom_classes.collect_classes(read_metadata(directory), ())


@pytest.mark.parametrize(("suffix", "min_accuracy"), [("ply", 1), ("laz", 0.9)])  # LAZ rounds positions
def test_model_predictions_match_written_labels(street_directory, tmp_path, suffix, min_accuracy):
    accuracy = evaluate("folder", street_directory / suffix, model="lidar-street").accuracy
    write_predictions("folder", street_directory / suffix, "lidar-street", tmp_path)
    report = evaluate("folder", street_directory / suffix, predictions=tmp_path)
    assert report.accuracy == accuracy >= min_accuracy
    assert "1 with a pc3d result for truth" in report.protocol


def test_fine_tuning_on_results_preserves_names_and_standard_codes(street_directory, tuned_model, tmp_path):
    cloud = pc3d.read(street_directory / "ply/a.ply")
    result = pc3d.Segmenter.load(tuned_model)(cloud, force=True)
    unique_labels = np.unique(cloud.labels)
    assert result.classes == tuple(SEMANTICKITTI.names[label] for label in unique_labels)
    for scheme in "asprs", "semantickitti":
        expected = SEMANTICKITTI.to_codes(unique_labels, scheme)
        assert result.class_set.get_output_codes(scheme) == expected.tolist()
    pc3d.write(tmp_path / "a.las", cloud, result)
    expected = SEMANTICKITTI.to_codes(unique_labels[result.labels], "asprs")
    np.testing.assert_array_equal(laspy.read(tmp_path / "a.las").classification, expected)


def test_coincidental_standard_names_do_not_change_codes(tmp_path):
    classes = custom_classes.build_class_set({0: "road", 1: "sidewalk", 2: "kerb"}, is_asprs=False)
    write_result(tmp_path / "a.ply", classes)
    assert collect_classes(tmp_path) == classes


def test_added_and_renamed_classes_get_asprs_codes(street_directory, tmp_path):
    files = read_metadata(street_directory / "ply")
    names = {0: "car", 8: "paved", 9: "paved", 12: "building", 19: "kiosk"}
    classes = custom_classes.build_named_classes(files, names)
    assert classes.get_output_codes("asprs") == [1, 11, 6, 1]
    # Its results and its parent's can share a directory.
    names = {0: "car", 8: "road", 12: "building", 19: "kiosk"}
    write_result(tmp_path / "a.ply", custom_classes.build_named_classes(files, names))
    write_result(tmp_path / "b.ply", SEMANTICKITTI)
    assert collect_classes(tmp_path).names == (*SEMANTICKITTI.names, "kiosk")


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("b.laz", SEMANTICKITTI),
        ("b.ply", STEREO_STREET),
        ("b.ply", custom_classes.build_class_set({2: "ground", 6: "roof"}, is_asprs=False)),
    ],
)
def test_conflicting_code_schemes_are_rejected(tmp_path, name, classes):
    write_result(tmp_path / "a.ply", SEMANTICKITTI)
    write_result(tmp_path / name, classes)
    with pytest.raises(InputError, match=rf"{name}: its code.*a\.ply; label all files with one"):
        collect_classes(tmp_path)
    with pytest.raises(InputError, match="label all files with one"):
        evaluate("folder", tmp_path, model="lidar-street")


def test_evaluation_rejects_indices_against_asprs_codes(street_directory, tuned_model, tmp_path):
    assert evaluate("folder", street_directory / "ply", model=tuned_model).clouds == 1
    assert "road surface" in evaluate("folder", street_directory / "laz", model=tuned_model).iou
    with pytest.raises(InputError, match=r"motorcycle\.\.\., but the model's are ASPRS"):
        evaluate("folder", street_directory / "ply", model="lidar-aerial")
    with pytest.raises(InputError, match="but the model's are ASPRS"):
        write_predictions("folder", street_directory / "ply", "lidar-aerial", tmp_path)
    write_result(tmp_path / "a.ply", Model.load("lidar-aerial").card.class_set)
    with pytest.raises(InputError, match="its code for building is 6, but the model's is 12"):
        evaluate("folder", tmp_path, model=tuned_model)


def test_custom_class_never_matches_benchmark_class(tmp_path):
    model, directory = (Model.load("lidar-street"), dataset_files.write_semantickitti(tmp_path / "kitti"))
    original_report = evaluate("semantickitti", directory, model="lidar-street")
    members = [*model.card.classes]
    members[8] = custom_classes.build_point_class("kiosk", 8, (19,), is_asprs=False)
    card = model.card.model_copy(update={"classes": tuple(members)})
    Model(card, model.network).save(tmp_path / "m.safetensors")
    modified_report = evaluate("semantickitti", directory, model=tmp_path / "m.safetensors")
    assert modified_report.iou["road"] == 0 < original_report.iou["road"]
    assert modified_report.iou["building"] == original_report.iou["building"]


def test_possibly_merged_las_classes_log_warning(tmp_path, caplog):
    write_result(tmp_path / "a.laz", custom_classes.build_class_set({2: "ground", 3: "plant"}, is_asprs=True))
    collect_classes(tmp_path)
    assert not caplog.text
    write_result(tmp_path / "b.laz", Model.load("lidar-aerial").card.class_set)
    collect_classes(tmp_path)
    assert "a.laz calls code 3 'plant'" in caplog.text


def test_las_results_keep_custom_names_unless_they_conflict(street_directory, tmp_path):
    assert {"ground", "road surface"} <= set(collect_classes(street_directory / "laz").names)
    pc3d.write(tmp_path / "plain.laz", dataset_files.make_custom_cloud(0))
    write_result(tmp_path / "a.laz", custom_classes.build_class_set({2: "soil", 6: "roof"}, is_asprs=True))
    assert collect_classes(tmp_path).names[:2] == ("soil", "roof")
    write_result(tmp_path / "b.laz", custom_classes.build_class_set({2: "soil", 6: "house"}, is_asprs=True))
    assert collect_classes(tmp_path).names[:2] == ("soil", "building")


@pytest.mark.parametrize("name", ["a.csv", "a.xyz", "a.npy", "edited.csv", "edited.ply"])
def test_unnamed_indices_are_not_interpreted_as_codes(tmp_path, name):
    path = tmp_path / name
    write_result(path, Model.load("lidar-aerial").card.class_set)
    if name.startswith("edited"):  # as CloudCompare saves it
        content = re.sub(rb"comment .*\n", b"", path.read_bytes())
        path.write_bytes(re.sub(rb"label|confidence", rb"scalar_\g<0>", content, count=2))
    assert collect_classes(tmp_path).get_output_codes("own") == [0, 1, 2, 3, 4, 5]
    with pytest.raises(InputError, match=f"{name}: .* not the codes of the model;"):
        evaluate("folder", tmp_path, model="lidar-aerial", ignore=[0])
    pc3d.write(tmp_path / "b.laz", dataset_files.make_custom_cloud(0))
    with pytest.raises(InputError, match=rf"{name}: .* not the codes of \S+b\.laz;"):
        collect_classes(tmp_path)


def test_unnamed_indices_match_named_results_by_index(tuned_model, tmp_path):
    write_result(tmp_path / "a.ply", SEMANTICKITTI)
    write_result(tmp_path / "b.csv", SEMANTICKITTI)
    assert collect_classes(tmp_path).names == SEMANTICKITTI.names
    unknown_codes = set(range(19)) - set(Model.load(tuned_model).card.class_set.get_output_codes("own"))
    assert evaluate("folder", tmp_path, model=tuned_model, ignore=unknown_codes).result_clouds == 2


def test_model_trained_on_unnamed_indices_is_scored_on_them(street_directory, tmp_path):
    cloud = pc3d.read(street_directory / "ply/a.ply")
    result = pc3d.Segmentation(cloud.labels, np.ones(len(cloud)), SEMANTICKITTI)
    pc3d.write(tmp_path / "data/a.csv", pc3d.PointCloud(cloud.xyz), result)
    run = train(Recipe.load("own-data", [*TINY_OVERRIDES, "training.steps=1"]), tmp_path / "data", tmp_path / "run")
    unique_labels = np.unique(cloud.labels)
    assert len(unique_labels) <= unique_labels.max()  # so its codes are not its own indices
    report = evaluate("folder", tmp_path / "data", model=run.last)
    assert list(report.iou) == [f"class {label}" for label in unique_labels]


def test_kept_las_classification_is_ground_truth(tmp_path):
    surveyed = dataset_files.make_custom_cloud(0)
    pc3d.write(tmp_path / "blank.laz", pc3d.PointCloud(surveyed.xyz))
    cloud = pc3d.read(tmp_path / "blank.laz")
    cloud.labels = surveyed.labels  # which then go to its classification
    result = pc3d.Segmenter.load("lidar-aerial")(cloud, force=True)
    pc3d.write(tmp_path / "out/a.laz", cloud, result)
    assert evaluate("folder", tmp_path / "out", model="lidar-aerial").result_clouds == 0


def test_prediction_accepts_index_results_with_unlabelled_clouds(tuned_model, tmp_path):
    for name in "a.csv", "a.laz":
        pc3d.write(tmp_path / "data" / name, pc3d.PointCloud(dataset_files.make_custom_cloud(0).xyz))
    write_result(tmp_path / "data/b.csv", SEMANTICKITTI)
    assert write_predictions("folder", tmp_path / "data", tuned_model, tmp_path / "out") == 3


def test_clouds_without_labels_are_predicted_but_not_scored(tmp_path):
    data_directory, cloud = tmp_path / "data", pc3d.PointCloud(dataset_files.make_custom_cloud(0).xyz)
    for suffix in "csv", "npy", "pcd":
        pc3d.write(data_directory / f"a.{suffix}", cloud)
    (data_directory / "notes.txt").write_text("Flown in May.\n")
    assert write_predictions("folder", data_directory, "lidar-aerial", tmp_path / "out") == 3
    with pytest.raises(InputError, match=r"a\.csv: no labels are found .* column named label"):
        evaluate("folder", data_directory, model="lidar-aerial")
    cloud.labels = np.full(len(cloud), -1)
    pc3d.write(data_directory / "b.ply", cloud)
    with pytest.raises(InputError, match="no labelled point is left to score"):
        evaluate("folder", data_directory, model="lidar-aerial")


def test_discovery_skips_run_directory(tuned_model, street_directory, caplog):
    caplog.set_level("INFO", "pc3d")
    assert list(tuned_model.parent.glob("cache/*.npy"))
    assert [path.name for path in pc3d.io.find_clouds(street_directory)] == ["a.laz", "a.ply"]
    assert not caplog.text
