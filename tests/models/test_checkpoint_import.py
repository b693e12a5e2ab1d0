"""tools/checks/imported_logits.py compares imported models with torch-pointcloud's own modules."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import pc3d
from pc3d.evaluation.sample_streaming import ModelPredictor
from pc3d.evaluation.segmentation import evaluate, write_predictions
from pc3d.models import Model, RandLANet, import_checkpoint
from pc3d.models.cloud_chunks import CloudChunks
from pc3d.models.voxelization import VoxelSet
from pc3d.training.segmentation.torch_dataset import PointCloudDataset
from tests.helpers import datasets as dataset_files
from tests.helpers.checkpoints import to_open3d_checkpoint, to_torch_pointcloud_state, write_checkpoint


def import_small_model(directory, channel_count=3, class_count=19, dataset=None):
    write_checkpoint(directory / "model.safetensors", channel_count, class_count)
    return import_checkpoint(directory / "model.safetensors", dataset)


@pytest.mark.parametrize(
    ("dataset", "channel_count", "class_count", "colour_scale", "expected_settings"),
    [
        ("semantickitti", 3, 19, 1, (0.06, "none", None, 0.2)),
        ("s3dis", 6, 13, 255, (0.04, "xy", 40960, 0.01)),
        ("semantic3d", 6, 8, 1, (0.06, "xy", 65536, 0.2)),
        ("toronto3d", 6, 8, 255, (0.05, "xyz-unit", 65536, 0.01)),
        ("parislille3d", 3, 9, 1, (0.08, "xy-floor", 65536, 0.2)),
    ],
)
def test_import_restores_weights_and_settings(
    tmp_path, dataset, channel_count, class_count, colour_scale, expected_settings
):
    path = tmp_path / f"randlanet.{dataset}.open3d" / "model.safetensors"
    expected_state = write_checkpoint(path, channel_count, class_count).state_dict()
    expected_state["stem.weight"][3:] *= colour_scale
    if dataset == "s3dis":  # torch-pointcloud has chair before table, and bookcase before sofa
        for key in ("class_weight", "class_bias"):
            expected_state[key] = expected_state[key][..., [*range(7), 8, 7, 10, 9, 11, 12]]
    imported = import_checkpoint(path)
    imported.save(tmp_path / "converted")
    model = Model.load(tmp_path / "converted")
    assert model.card == imported.card
    torch.testing.assert_close(model.network.state_dict(), expected_state, rtol=0, atol=0)
    settings, slope = model.card.preprocessing, model.card.architecture.residual_slope
    assert (settings.grid_size, settings.centre, settings.crop_points, slope) == expected_settings
    assert model.card.class_set.get_output_codes(dataset)


def test_import_rejects_unread_and_missing_tensors(tmp_path):
    path = tmp_path / "model.safetensors"
    network = write_checkpoint(path, extra_tensors={"aggr.lins.1.weight": torch.ones(16, 16)})
    with pytest.raises(pc3d.InputError, match=r"aggr\.lins\.1\.weight is not a tensor"):
        import_checkpoint(path)
    state = to_torch_pointcloud_state(network)
    del state["aggr.norms.0.module.running_var"]
    save_file(state, path)
    with pytest.raises(pc3d.InputError, match=r"running_var' is missing"):
        import_checkpoint(path)


def test_open3d_weights_of_2020_get_original_slope_and_one_pass(tmp_path):
    checkpoint = to_open3d_checkpoint(RandLANet(widths=[4], ratios=[4]))
    checkpoint["model_state_dict"]["bn0.num_batches_tracked"] = torch.tensor(1)
    torch.save(checkpoint, tmp_path / "c.pth")
    card = import_checkpoint(tmp_path / "c.pth").card
    assert card.architecture.residual_slope == 0.2
    assert (card.preprocessing.centre, card.preprocessing.crop_points) == ("none", None)


def test_unit_centring_divides_by_longest_side(tmp_path):
    card = import_small_model(tmp_path, 6, 8, "toronto3d").card
    voxels = VoxelSet(torch.tensor([[0.0, 0, 0], [2, 4, 1]]), {}, np.array([6e5, 4e6, 140]))
    assert card.compute_global_features(voxels).xyz.tolist() == [[-0.25, -0.5, -0.125], [0.25, 0.5, 0.125]]


def test_floor_centring_measures_crops_from_lowest_voxel_of_cloud(tmp_path):
    model = import_small_model(tmp_path, 3, 9)
    settings = model.card.preprocessing.model_copy(update={"crop_points": 300})
    segmenter = pc3d.Segmenter(Model(model.card.model_copy(update={"preprocessing": settings}), model.network), "cpu")
    x, y = np.mgrid[:100, :10].reshape(2, -1) * 0.2
    crops = []
    with model.network.stem.register_forward_hook(lambda module, args, output: crops.append(args[0])):
        segmenter(np.column_stack([x + 6e5, y, 50 + x / 4]))
    assert min(crop[:, 2].min() for crop in crops) == 0
    assert max(crop[:, 2].max() for crop in crops) == pytest.approx(x.max() / 4, abs=1e-3)
    assert max(crop[:, :2].mean(dim=0).abs().max() for crop in crops) < 1e-3


def test_scan_without_sensor_at_origin_is_refused(tmp_path):
    segmenter, xyz = pc3d.Segmenter(import_small_model(tmp_path)), dataset_files.make_small_scan(0).xyz
    assert len(segmenter(xyz).labels) == len(xyz)
    for offset, cause in ([30, 0, 0], "median point is at x"), ([0, 0, 1.73], "ground is at z"):
        with pytest.raises(pc3d.OutOfDomainError, match=f"{cause} = .*sensor at the origin"):
            segmenter(xyz + offset)
    assert len(segmenter(xyz + offset, force=True).labels) == len(xyz)


def write_translated_scan(root, offset):
    dataset_files.write_semantickitti(root, (8,), frames=1)
    path = root / "sequences/08/velodyne/000000.bin"
    (np.fromfile(path, np.float32).reshape(-1, 4) + np.float32([*offset, 0])).tofile(path)
    return root


def test_evaluation_checks_the_sensor_position(tmp_path, caplog):
    write_checkpoint(path := tmp_path / "model.safetensors")
    assert evaluate("semantickitti", write_translated_scan(tmp_path / "a", (0, 0, 0)), model=path).clouds == 1
    assert "sensor" not in caplog.text
    assert evaluate("semantickitti", write_translated_scan(tmp_path / "b", (0, 0, 1.7)), model=path).clouds == 1
    assert "sensor at the origin" in caplog.text
    root = write_translated_scan(tmp_path / "c", (300, 200, 40))
    with pytest.raises(pc3d.OutOfDomainError, match="sensor at the origin"):
        write_predictions("semantickitti", root, path, tmp_path / "predictions")
    predictor = ModelPredictor(pc3d.Segmenter.load(path), 1, np.arange(20))
    with pytest.raises(pc3d.OutOfDomainError, match="sensor at the origin"):
        predictor.predict_chunks(CloudChunks.from_cloud(pc3d.read(root / "sequences/08/velodyne/000000.bin"), 2000))


@pytest.mark.parametrize(("offset", "expected_height"), [((0, 0, 0), 1.73), ((0, 0, 1.5), None)])
def test_fine_tuning_keeps_a_sensor_height_that_its_clouds_have(tmp_path, offset, expected_height):
    write_checkpoint(path := tmp_path / "model.safetensors")
    dataset = PointCloudDataset("semantickitti", write_translated_scan(tmp_path, offset), "08", model=path)
    assert dataset.build_model(dataset.build_network()).card.domain.sensor_height == expected_height


def test_cloud_without_colour_is_refused(tmp_path):
    with pytest.raises(pc3d.InputError, match="has no colour"):
        pc3d.Segmenter(import_small_model(tmp_path, 6, 13))(dataset_files.make_small_scan(0).xyz)


def test_domain_without_sensor_height_is_stored_without_it():
    assert "sensor_height" not in Model.load("lidar-street").card.model_dump_json()
