"""Labels keep their meaning and their corrections in a subset, in another format, and when segmented again."""

import json

import laspy
import numpy as np
import pytest

import pc3d
from pc3d.core.classes import SEMANTICKITTI
from pc3d.datasets.segmentation import custom_classes
from pc3d.io import read_truth
from pc3d.io.formats.registry import open_reader

CLASS_SET = custom_classes.build_class_set({2: "ground", 5: "tree", 6: "roof"}, is_asprs=True)
LABELS = np.array([0, 0, 1, 1, 2, 2])
CORRECTIONS = {"classification": (9, [9, 2, 5, 5, 6, 6]), "label": (2, [6, 2, 5, 5, 6, 6])}


def make_result(class_set=CLASS_SET):
    return pc3d.Segmentation(LABELS, np.linspace(0.4, 1, len(LABELS)), class_set)


def write_las(path, classification=0, withheld=0):
    las = laspy.create(point_format=6)
    las.x, las.y, las.z = np.random.default_rng(0).uniform(0, 100, (3, len(LABELS)))
    las.classification[:], las.withheld[:] = classification, withheld
    las.write(path)
    return path


def write_corrected_result(directory, field, value, classification=0, class_set=CLASS_SET):
    cloud = pc3d.read(write_las(directory / "input.las", classification))
    pc3d.write(path := directory / "result.las", cloud, make_result(class_set))
    las = laspy.read(path)
    las[field][0] = value
    las.write(path)
    return path


@pytest.mark.parametrize("suffix", [".las", ".ply", ".pcd", ".csv", ".npy"])
@pytest.mark.parametrize("field", CORRECTIONS)
@pytest.mark.parametrize("read_cloud", [pc3d.read, read_truth])
def test_correction_is_preserved_in_another_file(tmp_path, read_cloud, field, suffix):
    value, expected = CORRECTIONS[field]
    pc3d.write(path := tmp_path / f"output{suffix}", read_cloud(write_corrected_result(tmp_path, field, value)))
    assert read_truth(path).labels.tolist() == expected


@pytest.mark.parametrize("suffix", [".las", ".ply", ".csv"])
@pytest.mark.parametrize("read_cloud", [pc3d.read, read_truth])
def test_correction_is_preserved_in_subset(tmp_path, read_cloud, suffix):
    subset = read_cloud(write_corrected_result(tmp_path, "classification", 9))[::-1][LABELS != 1]
    pc3d.write(path := tmp_path / f"output{suffix}", subset)
    assert read_truth(path).labels.tolist() == [6, 6, 2, 9]
    assert suffix != ".las" or list(laspy.read(path).classification) == [6, 6, 2, 9]


def test_subset_of_classified_las_keeps_classification(tmp_path):
    pc3d.write(tmp_path / "b.las", pc3d.read(write_las(tmp_path / "a.las", [0, 2, 9, 6, 7, 64]))[1:])
    assert list(laspy.read(tmp_path / "b.las").classification) == [2, 9, 6, 7, 64]


@pytest.mark.parametrize("suffix", [".ply", ".csv"])
def test_classes_that_share_a_code_stay_distinct(tmp_path, suffix):
    cloud = pc3d.read(write_corrected_result(tmp_path, "label", 3, class_set=SEMANTICKITTI))
    pc3d.write(path := tmp_path / f"output{suffix}", cloud)
    assert pc3d.read(path).labels.tolist() == [3, *LABELS[1:]]
    assert open_reader(path).label_schema.is_result


def test_ply_result_keeps_codes_in_las(tmp_path):
    pc3d.write(tmp_path / "a.ply", pc3d.PointCloud(np.zeros((len(LABELS), 3))), make_result())
    pc3d.write(tmp_path / "b.las", pc3d.read(tmp_path / "a.ply"))
    assert list(laspy.read(tmp_path / "b.las").classification) == [2, 2, 5, 5, 6, 6]


def test_edited_codes_are_not_written_as_class_indices(tmp_path):
    cloud = read_truth(write_corrected_result(tmp_path, "label", 2))
    cloud.labels[1] = 1
    with pytest.raises(pc3d.InputError, match="edited codes from read_truth"):
        pc3d.write(tmp_path / "output.las", cloud)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".csv", ".xyz", ".npy"])
def test_noise_codes_are_preserved_in_another_format(tmp_path, suffix):
    cloud = pc3d.read(write_las(tmp_path / "a.las", [2, 7, 18, 2, 2, 2], withheld=[0, 0, 0, 1, 0, 0]))
    pc3d.write(path := tmp_path / f"b{suffix}", cloud)
    assert read_truth(path).noise.tolist() == [0, 7, 18, 1, 0, 0]


@pytest.mark.parametrize(("value", "is_ambiguous"), [(0, False), (2, True)])
def test_label_edit_without_vlr_is_ambiguous(tmp_path, value, is_ambiguous):
    las = laspy.read(path := write_corrected_result(tmp_path, "label", value))
    las.header.vlrs.remove(las.header.vlrs.get_by_id("pc3d")[0])
    las.write(path)
    assert pc3d.read(path).labels.tolist() == [2, 2, 5, 5, 6, 6]
    if is_ambiguous:
        with pytest.raises(pc3d.InputError, match="label and classification disagree"):
            read_truth(path)
    else:
        assert read_truth(path).labels.tolist() == [2, 2, 5, 5, 6, 6]


def test_kept_classification_without_checksums_logs_warning(tmp_path, caplog):
    las = laspy.read(path := write_corrected_result(tmp_path, "label", 2, classification=9))
    (vlr,) = las.header.vlrs.get_by_id("pc3d")
    vlr.record_data = json.dumps(json.loads(vlr.record_data) | {"checksums": ""}).encode()
    las.write(path)
    assert read_truth(path).labels.tolist() == [9] * 6
    assert "no checksum shows whether label was corrected" in caplog.text


@pytest.mark.parametrize("classification", [0, 9])
@pytest.mark.parametrize("value", [0, 2])
def test_new_result_keeps_only_corrected_labels_as_input_label(tmp_path, value, classification):
    cloud = pc3d.read(write_corrected_result(tmp_path, "label", value, classification))
    pc3d.write(tmp_path / "output.las", cloud, make_result())
    las = laspy.read(tmp_path / "output.las")
    assert list(las.label) == list(LABELS)
    assert list(getattr(las, "input_label", [])) == ([value, *LABELS[1:]] if value else [])


@pytest.mark.parametrize("suffix", [".ply", ".csv"])
def test_keep_classes_requires_las_output(tmp_path, suffix):
    cloud = pc3d.read(write_las(tmp_path / "a.las", 9))
    with pytest.raises(pc3d.InputError, match="--keep-classes applies only to a LAS"):
        pc3d.write(tmp_path / f"b{suffix}", cloud, make_result(), reclassify=True, keep_classes=[9])
