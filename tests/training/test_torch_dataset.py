"""`PointCloudDataset` in a plain torch loop."""

import gc
import pickle
import tempfile

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import pc3d
from pc3d.models import Model, RandLANet
from pc3d.training import PointCloudDataset, collate_clouds
from tests.helpers.datasets import make_custom_cloud, write_custom_dataset, write_semantickitti

ARCHITECTURE = {"widths": (16, 16), "ratios": (4, 4), "encoding": "relative"}
SETTINGS = {"grid_size": 0.4, "features": ["height", "shape"], "architecture": ARCHITECTURE}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    write_custom_dataset(root / "train", files=2)
    write_custom_dataset(root / "valid", files=1, codes=(2, 64, 64))
    return root


@pytest.fixture(scope="module")
def crops(directory):
    return PointCloudDataset("folder", directory, crop_points=512, augmentation=True, **SETTINGS)


def test_plain_loop_learns_a_model_that_segmenter_loads(crops, tmp_path):
    torch.manual_seed(0)
    network = RandLANet(crops.channel_count, len(crops.class_names), **ARCHITECTURE | {"dropout": 0})
    optimizer = torch.optim.AdamW(network.parameters(), 0.01)
    sampler = torch.utils.data.RandomSampler(crops, num_samples=50)
    for batch in DataLoader(crops, 2, sampler=sampler, collate_fn=collate_clouds):
        optimizer.zero_grad()
        logits = network(batch.xyz, batch.features, batch.pyramid)
        torch.nn.functional.cross_entropy(logits, batch.labels, ignore_index=-1).backward()
        optimizer.step()
    crops.build_model(network).save(tmp_path / "model.safetensors")
    assert network.training
    cloud = make_custom_cloud(9)
    labels = pc3d.Segmenter.load(tmp_path / "model.safetensors")(cloud).labels
    assert np.mean(np.array([2, 6, 64])[labels] == cloud.labels) > 0.9


def test_collated_pyramid_is_that_of_the_batch_vector(crops):
    items = [crops[0], crops[-1]]
    batch = collate_clouds(items).to("cpu")
    assert batch.features.shape == (len(batch.xyz), crops.channel_count)
    assert batch.batch.bincount().tolist() == [len(item.xyz) for item in items]
    expected = pc3d.ops.build_pyramid(batch.xyz, (4, 4), batch=batch.batch)
    assert_close(batch.pyramid.levels[0].neighbours, expected.levels[0].neighbours)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_draw_new_crops_each_epoch(crops, is_persistent):
    loader = DataLoader(
        crops, 2, sampler=[0, 1], collate_fn=collate_clouds, num_workers=1,
        multiprocessing_context="fork", persistent_workers=is_persistent,
    )  # fmt: skip
    (first,), (second,) = loader, loader
    assert not torch.equal(first.xyz, second.xyz)


def test_crops_follow_the_torch_seed(crops):
    torch.manual_seed(1)
    expected = crops[3]
    torch.manual_seed(1)
    assert_close(crops[3], expected)


def test_other_split_keeps_classes_and_is_deterministic(crops, directory):
    validation = crops.load_split("valid")
    (cloud,) = validation
    assert validation.class_names == crops.class_names == ("class 2", "class 6", "class 64")
    assert cloud.labels.unique().tolist() == [0, 2]
    assert_close(validation[0], cloud)
    with pytest.raises(pc3d.InputError, match="no splits"):
        PointCloudDataset("folder", directory / "valid", **SETTINGS).load_split("valid")


def test_benchmark_takes_a_models_features_and_ignores_codes(tmp_path):
    write_semantickitti(tmp_path, sequences=(0,), frames=1)
    dataset, model = (
        PointCloudDataset("semantickitti", tmp_path, model="lidar-street", ignore=[40, 60]),
        Model.load("lidar-street"),
    )
    assert dataset.card.preprocessing == model.card.preprocessing
    assert dataset.card.licence == model.card.licence
    (cloud,) = dataset
    assert cloud.labels.min() == -1
    assert dataset.class_names.index("road") not in cloud.labels
    assert model.network(cloud.xyz, cloud.features, cloud.pyramid).shape == (len(cloud.xyz), 19)


def test_model_of_absolute_positions_predicts_in_crops(directory):
    dataset = PointCloudDataset("folder", directory, grid_size=0.4, features=["xyz"], crop_points=300)
    assert len(dataset[0].xyz) == 300
    assert dataset.build_model(dataset.build_network()).card.preprocessing.crop_points == 300


def test_temporary_cache_is_deleted_with_its_owner(directory, tmp_path, monkeypatch):
    """A spawned worker gets a pickled copy, which must leave the cache in place."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dataset = PointCloudDataset("folder", directory, "valid", **SETTINGS)
    assert_close(pickle.loads(pickle.dumps(dataset))[0], dataset[0])
    assert list(tmp_path.glob("pc3d-cache-*/*.npy"))
    del dataset
    gc.collect()
    assert not list(tmp_path.glob("pc3d-cache-*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["heigth"]}, "features.0 is invalid"),
        ({"crop_points": 0}, "crop_points is invalid"),
        ({"augmentation": {"mix": 0.5}}, "only `pc3d train`"),
        ({"model": "lidar-street", "features": ["xyz"]}, "omit"),
    ],
)
def test_invalid_options_are_refused(directory, options, message):
    with pytest.raises(pc3d.InputError, match=message):
        PointCloudDataset("folder", directory, **options)


def test_mismatched_network_is_not_saved(crops):
    with pytest.raises(pc3d.InputError, match=r"\(3, 3\), the data \(13, 3\)"):
        crops.build_model(RandLANet(3, 3, **ARCHITECTURE))
    with pytest.raises(pc3d.InputError, match="neighbours=8"):
        crops.build_model(RandLANet(13, 3, neighbours=8, **ARCHITECTURE))
