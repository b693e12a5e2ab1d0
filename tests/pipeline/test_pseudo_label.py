"""`pc3d pseudo-label`: which labels are kept, and that the outputs are training data."""

import numpy as np
import pytest

import pc3d
from pc3d.core.classes import PARISLILLE3D, S3DIS, SEMANTIC3D, SEMANTICKITTI, STEREO_STREET
from pc3d.core.progress import ignore_progress
from pc3d.inference.memory_budget import MemoryBudget
from pc3d.io.formats.registry import open_reader
from pc3d.models import Model
from pc3d.pipeline.pseudo_label import TeacherEnsemble
from pc3d.pipeline.pseudo_label_classes import match_classes
from pc3d.training import Recipe
from pc3d.training.segmentation.task import build_segmentation_task
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.clouds import UTM_OFFSET


@pytest.fixture(scope="module")
def second_model(tmp_path_factory):
    """lidar-street on a coarser grid, so that it disagrees in places."""
    model, path = Model.load("lidar-street"), tmp_path_factory.mktemp("run") / "best.safetensors"
    preprocessing = model.card.preprocessing.model_copy(update={"grid_size": 1.5 * model.card.preprocessing.grid_size})
    card = model.card.model_copy(update={"preprocessing": preprocessing, "licence": "CC BY 4.0 © Zoë"})
    Model(card, model.network).save(path)
    return path


def list_matches(classes, other_classes, name):
    row = match_classes(classes, other_classes)[classes.names.index(name)]
    return [other_classes.names[index] for index in np.flatnonzero(row)]


def test_classes_match_by_name_then_by_code():
    assert (match_classes(S3DIS, S3DIS) == np.eye(len(S3DIS))).all()
    assert list_matches(SEMANTICKITTI, STEREO_STREET, "truck") == ["vehicle"]
    assert list_matches(SEMANTICKITTI, STEREO_STREET, "terrain") == ["terrain"]
    assert list_matches(STEREO_STREET, SEMANTICKITTI, "vegetation") == ["vegetation", "trunk"]
    assert list_matches(SEMANTICKITTI, SEMANTIC3D, "car") == ["cars"]
    assert list_matches(SEMANTICKITTI, SEMANTIC3D, "road") == ["man-made terrain", "natural terrain"]
    assert list_matches(SEMANTICKITTI, SEMANTIC3D, "person") == []  # ASPRS 1 is not a class


def test_asprs_matches_group_ground_and_are_logged(tmp_path, caplog):
    assert list_matches(SEMANTICKITTI, SEMANTIC3D, "sidewalk") == ["man-made terrain", "natural terrain"]
    assert list_matches(SEMANTICKITTI, PARISLILLE3D, "road") == ["ground"]
    assert list_matches(SEMANTICKITTI, PARISLILLE3D, "person") == ["pedestrian"]
    write_checkpoint(tmp_path / "model.safetensors", class_count=len(PARISLILLE3D))
    TeacherEnsemble(["lidar-street", tmp_path / "model.safetensors"], 0.8, "cpu", None)
    (message,) = (message for message in caplog.messages if "only by ASPRS code" in message)
    assert "road = ground; " in message
    assert "person" not in message


def test_output_of_ply_in_feet_reads_back_in_metres(scene, tmp_path):
    xyz = scene.scan.xyz[::60]
    pc3d.write(tmp_path / "a.ply", pc3d.PointCloud(xyz / 0.3048))
    (outcome,) = pc3d.pseudo_label_files("lidar-street", tmp_path / "a.ply", tmp_path / "out", units="ft", force=True)
    np.testing.assert_allclose(pc3d.read(outcome.output).xyz, xyz, atol=1e-4)
    assert open_reader(outcome.output).label_schema.teachers[0].name == "lidar-street"


def test_kept_labels_are_agreed_and_confident(scene, second_model, tmp_path, monkeypatch):
    monkeypatch.setattr(MemoryBudget, "chunk_rows", 3000)
    cloud = scene.scan[::20]
    cloud.xyz[5] = np.nan
    pc3d.write(tmp_path / "a.ply", cloud)
    models = ["lidar-street", second_model]
    first, second = (pc3d.Segmenter.load(model)(pc3d.read(tmp_path / "a.ply"), force=True) for model in models)
    is_agreed = (first.labels == second.labels) & (first.labels >= 0)
    is_kept = is_agreed & (first.confidence >= 0.6) & (second.confidence >= 0.6)
    assert 0 < is_kept.sum() < is_agreed.sum() < (first.labels >= 0).sum()

    (outcome,) = pc3d.pseudo_label_files(models, tmp_path / "a.ply", tmp_path / "out", min_confidence=0.6, force=True)
    np.testing.assert_array_equal(pc3d.io.read_truth(outcome.output).labels, np.where(is_kept, first.labels, -1))
    assert (outcome.counts, outcome.unusable) == (first[is_kept].counts(), 1)
    assert outcome.rejected_counts == {
        "disagreement": first[~is_agreed].counts(),
        "low confidence": first[is_agreed & ~is_kept].counts(),
    }
    schema = open_reader(outcome.output).label_schema
    assert schema.class_names == SEMANTICKITTI.names
    assert schema.teachers == (
        ("lidar-street", Model.load("lidar-street").card.licence),
        (f"{second_model.parent.name}/best.safetensors", "CC BY 4.0 © Zoë"),
    )
    pc3d.write(tmp_path / "subset.pcd", pc3d.read(outcome.output)[:100])
    assert open_reader(tmp_path / "subset.pcd").label_schema.teachers == schema.teachers


def test_adjacent_tiles_get_the_labels_of_segment(scene, second_model, tmp_path):
    xyz, models = scene.scan.xyz[::30], ["lidar-street", second_model]
    for name, mask in {"west": xyz[:, 0] < 0, "east": xyz[:, 0] >= 0}.items():
        pc3d.write(tmp_path / f"in/{name}.las", pc3d.PointCloud(xyz[mask] + UTM_OFFSET))
    labels = []
    for index, model in enumerate(models):
        pc3d.segment_files(pc3d.Segmenter.load(model), tmp_path / "in", tmp_path / str(index), force=True)
        labels.append(pc3d.read(tmp_path / f"{index}/west.las").labels)
    pc3d.pseudo_label_files(models, tmp_path / "in", tmp_path / "out", min_confidence=0, force=True)
    expected = np.where(labels[0] == labels[1], labels[0], -1)
    np.testing.assert_array_equal(pc3d.read(tmp_path / "out/west.ply").labels, expected)


def test_command_reports_resumes_and_writes_training_data(scene, tmp_path, command):
    pc3d.write(tmp_path / "in/a.bin", scene.scan[::30])
    (tmp_path / "in/broken.ply").write_text("not a cloud")
    arguments = "pseudo-label", tmp_path / "in", "--model", "lidar-street", "-o", tmp_path / "out", "--force"
    result = command(*arguments)
    assert result.status == 1 and len(result.errors) == 1 and "broken.ply" in result.errors[0]
    labels = pc3d.read(tmp_path / "out/a.ply").labels
    assert f"{(labels >= 0).sum():,} of" in result.out and "low confidence" in result.out
    assert "1 skipped as finished" in command(*arguments).out
    assert "1 file(s) labelled" in command(*arguments, "--min-confidence", 0.9).out

    labels = pc3d.read(tmp_path / "out/a.ply").labels
    card = build_segmentation_task(Recipe.load("own-data"), tmp_path / "out", tmp_path / "cache", ignore_progress).card
    assert labels.min() == -1
    assert "model-labelled by lidar-street" in card.trained_on
    assert Model.load("lidar-street").card.licence in card.licence
    assert card.class_set.names == tuple(SEMANTICKITTI.names[label] for label in np.unique(labels)[1:])


def test_unrelated_class_sets_and_invalid_options_are_rejected(scene, tmp_path):
    pc3d.write(tmp_path / "a.bin", scene.scan[:100])
    model = Model.load("lidar-street")
    classes = (*S3DIS.members, *S3DIS.members)[: len(model.card.classes)]
    Model(model.card.model_copy(update={"classes": classes}), model.network).save(tmp_path / "indoor.safetensors")
    for models, min_confidence, message in [
        (["lidar-street", tmp_path / "indoor.safetensors"], 0.8, r"indoor.safetensors: its classes \(ceiling"),
        ([], 0.8, "models is empty"),
        ("lidar-street", 80, "min_confidence is 80"),
    ]:
        with pytest.raises(pc3d.InputError, match=message):
            pc3d.pseudo_label_files(models, tmp_path / "a.bin", tmp_path / "out", min_confidence=min_confidence)
    assert not (tmp_path / "out").exists()
