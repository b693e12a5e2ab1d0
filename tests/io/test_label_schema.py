"""Label schemas, corrections to a result, noise codes, and `keep_classes`."""

import json
import pickle

import laspy
import numpy as np
import pytest

import pc3d
from pc3d import InputError, PointCloud, Segmentation
from pc3d.core.classes import SEMANTIC3D, SEMANTICKITTI
from pc3d.core.cloud import NoiseCode
from pc3d.datasets import get_dataset
from pc3d.datasets.segmentation import custom_classes, label_metadata
from pc3d.evaluation import evaluate
from pc3d.evaluation.scoring import MetricAccumulator, accumulate_sample
from pc3d.io import in_memory, read_truth
from pc3d.io.formats.registry import open_reader
from pc3d.io.streaming import sampling
from pc3d.metrics import Confusion
from pc3d.models import Preprocessing
from pc3d.training import Recipe
from pc3d.training.segmentation.cache import CloudCache
from pc3d.training.segmentation.task import build_segmentation_task
from pc3d.view import Display
from tests.helpers import datasets as dataset_files

ROW_COUNT = 3000
CODES = np.array([1, 2, 5, 6])
AERIAL_CLASSES = custom_classes.build_class_set(
    custom_classes.get_default_names(CODES.tolist(), is_asprs=True), is_asprs=True
)
LABELS = np.arange(ROW_COUNT) % 4
GROUND_ROWS, TREE_ROWS = np.flatnonzero(LABELS == 1), np.flatnonzero(LABELS == 2)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(in_memory, "_CHUNK_ROWS", 700)
    monkeypatch.setattr(sampling, "_CHUNK_ROWS", 1100)


def write_las(path, classification, point_format=6, withheld=False):
    las = laspy.create(point_format=point_format)
    las.x, las.y, las.z = np.random.default_rng(0).uniform(0, 100, (3, len(classification)))
    las.classification = np.array(classification)
    las.withheld = np.broadcast_to(withheld, len(classification))
    las.write(path)
    return path


def make_result(labels=LABELS, class_set=AERIAL_CLASSES, noise=None):
    labels = np.array(labels)
    confidence = np.random.default_rng(1).uniform(0.3, 1, len(labels)) * (labels >= 0)
    return Segmentation(labels, confidence, class_set, None if noise is None else np.uint8(noise))


def write_result(directory, result=None, classification=0, **options):
    result = make_result() if result is None else result
    input_path = write_las(directory / "input.las", np.broadcast_to(classification, len(result)))
    pc3d.write(path := directory / "result.las", pc3d.read(input_path), result, **options)
    return path


def edit_las(path, rows=slice(None), **edits):
    """Each edit is (row indices, value). Only `rows` are then saved, in that order."""
    las = laspy.read(path)
    for name, (edited_rows, value) in edits.items():
        values = np.array(las[name])
        values[edited_rows] = value
        las[name] = values
    las.points = las.points[np.arange(len(las.points))[rows]]
    las.write(path)


def read_class_counts(path):
    return {name: point_count for name, point_count in Display.read(path).counts.items() if point_count}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("field", ["label", "classification"])
@pytest.mark.parametrize("kept_row_count", [ROW_COUNT, 2000])
def test_correction_to_either_field_is_applied(tmp_path, seed, field, kept_row_count):
    rng, path = np.random.default_rng(seed), write_result(tmp_path)
    edit_count = 1 + 40 * seed if kept_row_count == ROW_COUNT else 100
    edited_rows, labels = rng.choice(ROW_COUNT, edit_count, replace=False), LABELS.copy()
    labels[edited_rows] = (labels[edited_rows] + rng.integers(1, 4, edit_count)) % 4
    values = labels if field == "label" else CODES[labels]
    rows = rng.permutation(ROW_COUNT)[:kept_row_count]
    edit_las(path, rows, **{field: (edited_rows, values[edited_rows])})
    np.testing.assert_array_equal(read_truth(path).labels, CODES[labels[rows]])
    assert list(read_class_counts(path).values()) == np.bincount(labels[rows]).tolist()
    np.testing.assert_array_equal(Display.read(path).result.labels, labels[rows])


def test_corrections_to_different_points_are_merged(tmp_path, command):
    path, expected = write_result(tmp_path), CODES[LABELS]
    edit_las(path, label=(GROUND_ROWS[:10], 3), classification=(TREE_ROWS[:20], 9))
    expected[GROUND_ROWS[:10]], expected[TREE_ROWS[:20]] = 6, 9
    np.testing.assert_array_equal(read_truth(path).labels, expected)
    report = command("info", path).out
    assert "corrected in label and classification" in report
    assert "building: 760" in report
    assert "code 9 " in report
    assert "water: 20" in report


@pytest.mark.parametrize("rows", [slice(None), slice(2500)])
@pytest.mark.parametrize("classification", [0, 9])
def test_conflicting_corrections_are_an_error(tmp_path, rows, classification):
    path = write_result(tmp_path, classification=classification)
    edit_las(path, rows, label=(GROUND_ROWS[:50], 3), classification=(GROUND_ROWS[:50], 5))
    for read_labels in read_truth, Display.read:
        with pytest.raises(InputError, match="both corrected, and conflict"):
            read_labels(path)
    assert len(pc3d.read(path)) > 0


def test_equal_corrections_to_both_fields_agree(tmp_path):
    edit_las(path := write_result(tmp_path), label=(GROUND_ROWS, 3), classification=(GROUND_ROWS, 6))
    assert read_class_counts(path) == {"unclassified": 750, "high vegetation": 750, "building": 1500}


def test_code_in_label_field_is_rejected(tmp_path):
    edit_las(path := write_result(tmp_path), label=(0, 9))
    with pytest.raises(InputError, match="label 9 is not an index of its 4 classes"):
        read_truth(path)


def test_corrections_apply_to_classes_with_the_same_code(tmp_path):
    path = write_result(tmp_path, make_result([0, 0, 0, 8, 8], SEMANTICKITTI))
    edit_las(path, label=(0, 3), classification=([3, 4], [2, 6]))
    assert read_class_counts(path) == {"car": 2, "truck": 1, "building": 1, "ground": 1}
    assert read_truth(path).labels.tolist() == [1, 1, 1, 2, 6]


def remove_checksums(path):
    """Rewrite the VLR as version 0.8.1 writes it."""
    las = laspy.read(path)
    (record,) = las.header.vlrs.get_by_id("pc3d")
    stored = json.loads(record.record_data)
    keys = "classes", "has_label", "filled_codes", "intensity_top"
    record.record_data = json.dumps({key: stored[key] for key in keys}).encode()
    las.write(path)


def test_classification_takes_precedence_without_checksums(tmp_path, caplog):
    remove_checksums(path := write_result(tmp_path))
    np.testing.assert_array_equal(read_truth(path).labels, CODES[LABELS])
    assert not caplog.text
    edit_las(path, classification=(GROUND_ROWS, 6))
    assert read_class_counts(path)["building"] == 1500
    assert "differ at 750 points" in caplog.text


@pytest.mark.parametrize(
    ("edits", "expected_codes", "expected_counts"),
    [
        ({}, [9, 9, 9], {"ground": 2, "building": 1}),
        ({"label": (0, 3)}, [6, 2, 6], {"ground": 1, "building": 2}),
        ({"classification": (0, 2)}, [2, 9, 9], {"ground": 1, "water": 2}),
    ],
)
def test_corrections_apply_when_classification_was_kept(tmp_path, edits, expected_codes, expected_counts):
    edit_las(path := write_result(tmp_path, make_result([1, 1, 3]), classification=9), **edits)
    assert read_truth(path).labels.tolist() == expected_codes
    assert read_class_counts(path) == expected_counts


def test_keep_classes_preserves_listed_codes(tmp_path):
    old_codes, result = [2, 9, 17, 3, 1], make_result([3, 1, 1, 1, 2])
    path = write_result(tmp_path, result, old_codes, reclassify=True, keep_classes=(2, 9, 17))
    las = laspy.read(path)
    assert list(las.classification) == read_truth(path).labels.tolist() == [2, 9, 17, 2, 5]
    assert (list(las.input_classification), list(las.label)) == (old_codes, [3, 1, 1, 1, 2])
    edit_las(path, label=(4, 3))
    assert read_truth(path).labels.tolist() == [2, 9, 17, 2, 6]
    edit_las(path, label=(1, 3))
    with pytest.raises(InputError, match="--keep-classes preserved"):
        read_truth(path)

    subset = pc3d.read(tmp_path / "input.las")[:4]
    pc3d.write(path, subset, result[:4], reclassify=True, keep_classes=[9])
    assert list(laspy.read(path).classification) == [6, 9, 2, 2]
    with pytest.raises(InputError, match="keep-classes contains 256"):
        pc3d.write(path, subset, result[:4], reclassify=True, keep_classes=[256])


@pytest.mark.parametrize(
    ("old_codes", "reclassify", "expected"),
    [([0, 1], False, "written"), ([1, 7], False, "written"), ([1, 2], False, "kept"), ([1, 2], True, "written")],
)
def test_write_returns_the_classification_status(tmp_path, old_codes, reclassify, expected):
    cloud, result = pc3d.read(write_las(tmp_path / "a.las", old_codes)), make_result([3, 3])
    assert pc3d.write(tmp_path / "b.laz", cloud, result, reclassify) == expected
    assert pc3d.write(tmp_path / "b.ply", cloud, result, reclassify) is None


@pytest.mark.parametrize(("point_format", "high_code"), [(1, 7), (6, 18)])
def test_noise_is_written_with_asprs_noise_codes(tmp_path, command, point_format, high_code):
    withheld = [1, 0, 0, 0, 0, 0, 0]
    cloud = pc3d.read(write_las(tmp_path / "a.las", [5, 7, 18, 2, 2, 2, 2], point_format, withheld))
    assert cloud.noise.tolist() == [NoiseCode.WITHHELD, 7, 18, 0, 0, 0, 0]
    result = make_result([-1] * 6 + [3], noise=[1, 7, 18, 7, 18, NoiseCode.ZERO_POSITION, 0])
    pc3d.write(path := tmp_path / "b.las", cloud, result, reclassify=True)
    expected = [5, 7, 18, 7, high_code, 7, 6]
    assert list(laspy.read(path).classification) == expected
    assert read_class_counts(path) == {
        "building": 1,
        "low noise": expected.count(7),
        "high noise": expected.count(18),
        "withheld": 1,
    }
    assert "corrected" not in command("info", path).out

    labelled = pc3d.read(path)
    result = make_result([-1] * 6 + [1], noise=labelled.noise)
    assert pc3d.write(tmp_path / "c.las", labelled, result) == "written"
    assert list(laspy.read(tmp_path / "c.las").classification) == [*expected[:6], 2]

    edit_las(path, label=(3, 1))
    ground_truth = read_truth(path)
    assert (ground_truth.labels[3], ground_truth.noise[3], ground_truth.noise[5]) == (2, 0, 7)


def test_noise_codes_are_preserved_in_subset(tmp_path):
    cloud = pc3d.read(write_las(tmp_path / "a.las", [5, 7, 18, 2, 2], withheld=[1, 0, 0, 0, 0]))
    cloud.xyz[3] = np.nan
    pc3d.write(tmp_path / "b.laz", cloud[:4])
    subset = pc3d.read(tmp_path / "b.laz")
    assert (subset.noise.tolist(), subset.labels.tolist()) == ([1, 7, 18, 0], [5, 7, 18, 2])


def test_model_class_with_code_0_or_7_is_not_noise(tmp_path):
    class_set = custom_classes.build_class_set({0: "road", 7: "pole"}, is_asprs=False)
    path = write_result(tmp_path, make_result([0, 1, -1, -1], class_set, noise=[0, 0, 7, 0]))
    assert list(laspy.read(path).classification) == [0, 7, 7, 0]
    assert pc3d.read(path).noise.tolist() == [0, 0, 7, 0]
    assert read_truth(path).labels.tolist() == [0, 7, -1, -1]
    assert read_class_counts(path) == {"road": 1, "pole": 1, "low noise": 1}
    assert pc3d.read(write_result(tmp_path, make_result([6], SEMANTIC3D))).noise is None
    class_set = custom_classes.build_class_set(custom_classes.get_default_names([0, 2], is_asprs=True), is_asprs=True)
    assert read_truth(write_result(tmp_path, make_result([0, 1], class_set))).labels.tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("names", "expected_counts"), [(None, [40, 20]), ({2: "ground", 6: "roof", 7: "pole"}, [40, 20, 5])]
)
def test_noise_and_code_0_are_excluded_from_training_and_evaluation(tmp_path, names, expected_counts):
    codes = np.repeat([9, 0, 2, 6, 7, 18], [3, 10, 40, 20, 5, 2])
    path, dataset = write_las(tmp_path / "a.las", codes, withheld=codes == 9), get_dataset("folder")
    label_files = label_metadata.read_label_metadata(dataset, samples := dataset.list_samples(path, "all"))
    assert custom_classes.collect_code_names(label_files, ()) == {2: "ground", 6: "building"}
    classes = custom_classes.build_named_classes(
        label_files, names or custom_classes.collect_code_names(label_files, ())
    )
    cache = CloudCache(tmp_path / "cache", "folder", classes, (), Preprocessing(grid_size=0.05, features=("height",)))
    (cached,) = cache.load_clouds(samples, 0, lambda *_: None)
    assert (list(cached.class_counts), cached.size) == (expected_counts, 10 + sum(expected_counts))

    accumulator = MetricAccumulator(Confusion.empty(classes.names))
    accumulate_sample(accumulator, dataset, samples[0], classes, lambda _, cloud: np.where(cloud.noise, -1, 0))
    assert accumulator.overall.counts[:, 0].tolist() == expected_counts


def write_table(path, **columns):
    xyz = np.random.default_rng(0).random((3, len(next(iter(columns.values())))))
    rows = np.column_stack([*xyz, *columns.values()])
    np.savetxt(path, rows, "%.3f", ",", header=",".join([*"XYZ", *columns]), comments="")
    return path


def test_table_has_asprs_scheme_only_with_las_fields(tmp_path):
    custom = read_truth(write_table(tmp_path / "a.csv", Classification=[0, 7, 2]))
    assert (custom.labels.tolist(), custom.noise) == ([0, 7, 2], None)
    path = write_table(tmp_path / "b.csv", Classification=[0, 7, 2], Withheld=[0, 0, 1])
    assert open_reader(path).label_schema.scheme == "asprs"
    export = read_truth(path)
    assert (export.labels.tolist(), export.noise.tolist()) == ([-1, 7, 2], [0, 7, 1])


@pytest.mark.parametrize(("codes", "expected"), [([2, 2, 9], [2, 2, 9]), ([0, 1, 0], [1, 1, 3]), ([2, 6, 6], None)])
def test_table_converted_from_result_resolves_label_columns(tmp_path, codes, expected):
    columns = {"label": [1, 1, 3], "confidence": [1, 1, 1], "UserData": [0, 0, 0]}
    path = write_table(tmp_path / "a.csv", Classification=codes, **columns)
    if expected:
        assert read_truth(path).labels.tolist() == expected
    else:
        with pytest.raises(InputError, match="label and Classification disagree"):
            read_truth(path)


@pytest.mark.parametrize("suffix", ["las", "laz", "ply", "pcd", "csv", "npy", "bin"])
def test_unpickled_cloud_writes_identical_file(tmp_path, suffix):
    pc3d.write(path := tmp_path / f"a.{suffix}", PointCloud(dataset_files.make_custom_cloud(0).xyz % 100))
    cloud = pc3d.read(path)
    pc3d.write(tmp_path / f"b.{suffix}", cloud)
    pc3d.write(tmp_path / f"c.{suffix}", pickle.loads(pickle.dumps(cloud)))
    assert (tmp_path / f"b.{suffix}").read_bytes() == (tmp_path / f"c.{suffix}").read_bytes()


def test_info_and_view_accept_columns(tmp_path, command):
    (path := tmp_path / "a.txt").write_text("7 100 200 300\n9 500 600 700\n")
    report = command("info", path, "--columns", "_,x,y,z", "--units", "cm").out
    assert "1.000 to 5.000 m" in report
    assert "0.01 m, from the units option" in report
    assert command("view", path, "--columns", "_,x,y,z", "-o", tmp_path / "a.png").status == 0


def test_training_and_evaluation_accept_columns_and_units(tmp_path):
    cloud, data = dataset_files.make_custom_cloud(0)[::4], tmp_path / "data"
    data.mkdir()
    np.savetxt(data / "a.txt", np.c_[cloud.labels, cloud.xyz * 100], "%.1f")
    np.savetxt(tmp_path / "a.txt.labels", cloud.labels, "%d")
    assert evaluate("folder", data, predictions=tmp_path, columns="label,x,y,z").accuracy == 1
    for units, scale in ("cm", 1), ("mm", 0.1):
        overrides = ['data.columns="label,x,y,z"', f"data.units={units}"]
        recipe = Recipe.load("own-data", [*overrides, "preprocessing.grid_size=0.1"])
        task = build_segmentation_task(recipe, data, tmp_path / "cache", lambda *_: None)
        assert task.sources["folder"][0].origin[0] == pytest.approx(600_000 * scale, abs=30)
    with pytest.raises(InputError, match="only to the data set folder"):
        evaluate("s3dis", data, predictions=tmp_path, units="cm")
