import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import pc3d
from pc3d.core import serialization
from pc3d.models import Model, RandLANet, import_checkpoint
from pc3d.stereo.nets import StereoModel
from tests.helpers import datasets as dataset_files
from tests.helpers.checkpoints import to_open3d_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSION_1 = FIXTURES / "model-v1.safetensors"


def test_version_1_model_matches_golden_predictions():
    """This also covers the model's features; "terrain" and "roughness" have separate golden values."""
    golden = np.load(FIXTURES / "model-v1-answers.npz")
    cloud = pc3d.PointCloud(golden["xyz"], golden["rgb"], golden["intensity"], returns=golden["returns"])
    result = pc3d.Segmenter.load(VERSION_1)(cloud)
    assert result.classes == ("ground", "roof", "wire")
    assert np.mean(np.abs(result.confidence - golden["confidence"]) < 1e-3) > 0.99
    assert np.mean(result.labels == golden["labels"]) > 0.99


@pytest.mark.parametrize("half", [False, True])
def test_save_and_load_round_trip(tmp_path, half):
    model = Model.load("lidar-street")
    model.save(tmp_path / "m", half)
    loaded = Model.load(tmp_path / "m")
    assert loaded.card == model.card
    torch.testing.assert_close(loaded.network.state_dict(), model.network.state_dict(), rtol=0, atol=0)


def test_bundled_models_have_training_data_scores_and_licence():
    segmentation_models, stereo_models = ["lidar-aerial", "lidar-street", "stereo-street"], ["accurate", "laf-net"]
    assert serialization.list_bundled_models() == stereo_models + segmentation_models
    for card in (StereoModel.load(name).card for name in stereo_models):
        assert "non-commercial" in card.licence
        assert card.scores
        assert "kitti2015" not in card.trained_on
    for name in segmentation_models:
        card = Model.load(name).card
        assert card.scores
        assert card.domain.kind != "its own data"
        assert card.licence != "unspecified"
        assert ("non-commercial" in card.licence) == name.endswith("street")


def test_load_preserves_rng_state():
    initial_state = torch.get_rng_state()
    Model.load(VERSION_1)
    assert torch.equal(torch.get_rng_state(), initial_state)


def write_modified_model(path, tensors=None, **changes):
    with safe_open(VERSION_1, "pt") as file:
        metadata = json.loads(file.metadata()["pc3d"]) | changes
    save_file(load_file(VERSION_1) | (tensors or {}), path, {"pc3d": json.dumps(metadata)})


@pytest.mark.parametrize(
    ("write_invalid_file", "message"),
    [
        (lambda path: None, "no such model.*lidar-street"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_bytes(VERSION_1.read_bytes()[:-9]), "truncated"),
        (lambda path: torch.save({}, path), "pc3d import"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "not a pc3d"),
        (lambda path: write_modified_model(path, version=2), "newer pc3d"),
        (lambda path: write_modified_model(path, kind="training state"), "is a training state"),
        (lambda path: write_modified_model(path, classes=[]), "classes is invalid"),
        (lambda path: write_modified_model(path, {"class_bias": torch.ones(9)}), "state dict mismatch"),
        (lambda path: write_modified_model(path, {"class_bias": torch.ones(3) / 0}), "NaN or infinity"),
    ],
)
def test_invalid_model_file_error_names_path_and_cause(tmp_path, write_invalid_file, message):
    write_invalid_file(tmp_path / "m.safetensors")
    with pytest.raises(pc3d.InputError, match=f"m.safetensors: .*{message}"):
        pc3d.Segmenter.load(tmp_path / "m.safetensors")


def test_import_restores_weights_and_preprocessing(command, tmp_path):
    network, scan = RandLANet(residual_slope=0.01), dataset_files.make_small_scan(0)
    xyz = torch.from_numpy(scan.xyz).float()
    for _ in range(2):  # a single batch marks the weights of 2020
        network(xyz, xyz)
    torch.save(to_open3d_checkpoint(network), tmp_path / "c.pth")
    assert command("import", tmp_path / "c.pth", "-o", tmp_path / "m").status == 0
    model = Model.load(tmp_path / "m")
    assert torch.equal(model.network(xyz, xyz), network.eval()(xyz, xyz))
    settings = model.card.preprocessing
    assert (settings.grid_size, settings.centre, settings.crop_points) == (0.06, "xy", 45056)

    segmenter = pc3d.Segmenter(model)
    translated = segmenter(scan.xyz + np.array([5e5, 5e6, 0]))
    assert np.mean(translated.labels == segmenter(scan).labels) > 0.99
    with pytest.raises(pc3d.OutOfDomainError, match="lies at z"):
        segmenter(scan.xyz + np.array([0, 0, 300]))


def test_import_of_eight_classes_requires_dataset_name(tmp_path):
    torch.save(to_open3d_checkpoint(RandLANet(6, 8, widths=[16], ratios=[4])), tmp_path / "c.pth")
    with pytest.raises(pc3d.InputError, match="--dataset semantic3d"):
        import_checkpoint(tmp_path / "c.pth")
    assert import_checkpoint(tmp_path / "c.pth", "semantic3d").card.classes[7].name == "cars"


def test_import_executes_no_pickled_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "a.pth").write_bytes(pickle.dumps(Payload()))
    torch.save({"model_state_dict": Payload()}, tmp_path / "b.pth")
    for name in ("a.pth", "b.pth"):
        with pytest.raises(pc3d.InputError, match="never runs"):
            import_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_import_rejects_other_architecture(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "c.pth")
    with pytest.raises(pc3d.InputError, match="not a RandLA-Net"):
        import_checkpoint(tmp_path / "c.pth")
