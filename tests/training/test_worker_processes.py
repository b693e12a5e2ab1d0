"""Pickling, and training and inference in worker processes."""

import multiprocessing
import os
import pickle
import signal

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pc3d
from pc3d.datasets.stereo.benchmarks import STEREO_DATASETS
from pc3d.stereo import Rig, match, write_disparity
from pc3d.stereo.nets import StereoModel
from pc3d.training import Observer, Recipe, data_loading, train
from pc3d.training.run import RunDirectory
from pc3d.training.segmentation.task import build_segmentation_task
from pc3d.training.stereo.task import StereoTask
from tests.helpers import datasets as dataset_files
from tests.helpers.stereo_pairs import make_shifted_pair

STEREO_OVERRIDES = "training.steps=3", "training.crops=2", "training.crop=[64, 32]"
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this platform")


@pytest.fixture
def pair_directory(tmp_path):
    directory = tmp_path / "pairs"
    for index in range(3):
        for side, image in zip(("left", "right"), make_shifted_pair(4 + index, (48, 96)), strict=True):
            (directory / side).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(directory / side / f"{index}.png"), image)
        write_disparity(directory / f"disparity/{index}.pfm", np.full((48, 96), 4 + index))
    return directory


def load_stereo_recipe(*overrides, name="stereonet"):
    return Recipe.load(f"{name}:own", [*STEREO_OVERRIDES, "network.width=4", *overrides])


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


def run_forked(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(timeout=120)


@requires_fork
def test_segmenter_runs_in_forked_worker_after_parent():
    xyz = np.random.default_rng(0).random((20_000, 3)) * [60, 60, 2]
    segmenter = pc3d.Segmenter.load("lidar-aerial", "cpu")
    expected = segmenter(xyz, force=True)
    torch.ones(10**6).sum()  # starts the OpenMP threads, on which a forked child could deadlock
    result = run_forked(segmenter, xyz, 1, True)
    np.testing.assert_array_equal(result.labels, expected.labels)
    assert result.classes == expected.classes


@requires_fork
def test_learned_matcher_runs_in_forked_worker_after_parent():
    left, right = make_shifted_pair(6, (64, 128))
    expected = match(left, right, "accurate").disparity
    np.testing.assert_array_equal(run_forked(match, left, right, "accurate").disparity, expected)


def test_models_rigs_and_errors_are_picklable():
    model = StereoModel.load("laf-net")
    assert copy_by_pickle(model).card == model.card
    torch.testing.assert_close(copy_by_pickle(model).network.state_dict(), model.network.state_dict())
    assert copy_by_pickle(Rig(focal=400, cx=1, cy=2, baseline=0.1)).baseline == 0.1
    error = copy_by_pickle(pc3d.TooLargeError("message"))
    assert (type(error), str(error)) == (pc3d.TooLargeError, "message")


@pytest.mark.parametrize(
    ("name", "split"),
    [("kitti2012", "train"), ("kitti2015", "all"), ("middlebury", "valid"), ("generated-stereo", "0-0")],
)
def test_stereo_samples_are_picklable(data, name, split):
    sample = STEREO_DATASETS[name].list_samples(data, split)[1][0]
    restored = copy_by_pickle(sample)
    for actual, expected in (
        (restored.read_pair, sample.read_pair),
        (restored.read_ground_truth, sample.read_ground_truth),
    ):
        assert (actual.func, actual.args) == (expected.func, expected.args)


@pytest.mark.parametrize(
    ("name", "file_names"),
    [
        ("middlebury", ["2003/cones/disp2.png", "2003/cones/im2.png", "2003/cones/im6.png"]),
        ("sceneflow", ["a/frames_cleanpass/b/left/0.png", "a/frames_cleanpass/b/right/0.png"]),
    ],
)
def test_training_split_samples_are_picklable(tmp_path, name, file_names):
    for path in map(tmp_path.joinpath, file_names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (sample,) = STEREO_DATASETS[name].list_samples(tmp_path, "train")[1]
    assert copy_by_pickle(sample).read_ground_truth.args == sample.read_ground_truth.args


@pytest.mark.parametrize("name", ["stereonet", "mc-cnn-fast", "laf-net", "pasmnet", "passrnet"])
def test_stereo_batches_are_picklable(pair_directory, tmp_path, name):
    recipe = load_stereo_recipe(name=name)
    batches = StereoTask.from_recipe(recipe, pair_directory, RunDirectory(tmp_path / "run")).build_dataset()
    torch.testing.assert_close(copy_by_pickle(batches)[1], batches[1], equal_nan=True)


def test_segmentation_batches_are_picklable(tmp_path):
    directory = dataset_files.write_custom_dataset(tmp_path / "clouds", 1)
    recipe = Recipe.load("own-data", dataset_files.TINY_OVERRIDES)
    batches = build_segmentation_task(recipe, directory, tmp_path / "cache", lambda *_: None).build_dataset()
    assert torch.equal(copy_by_pickle(batches)[1][0].features, batches[1][0].features)


def test_stereo_weights_match_under_spawn(pair_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(data_loading, "_START_METHOD", "spawn")
    recipe = load_stereo_recipe("training.echoes=2", "data.hold_out=0")
    runs = [train(recipe, pair_directory, tmp_path / f"run{n}", workers=n) for n in (0, 1)]
    torch.testing.assert_close(*(load_file(run.last) for run in runs), rtol=0, atol=0)


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="no forkserver")
def test_segmentation_weights_match_under_forkserver(tmp_path, monkeypatch):
    monkeypatch.setattr(data_loading, "_START_METHOD", "forkserver")
    directory = dataset_files.write_custom_dataset(tmp_path / "clouds", 1)
    recipe = Recipe.load("own-data", [*dataset_files.TINY_OVERRIDES, "training.steps=2"])
    runs = [train(recipe, directory, tmp_path / f"run{n}", workers=n) for n in (0, 1)]
    torch.testing.assert_close(*(load_file(run.last) for run in runs), rtol=0, atol=0)


def test_worker_error_has_no_traceback(pair_directory, tmp_path):
    class ImageCorrupter(Observer):
        def planned(self, task, state):
            for path in (pair_directory / "right").iterdir():
                path.write_bytes(b"corrupt")

    with pytest.raises(pc3d.InputError, match=r"\A[^\n]*\.png: [^\n]*\Z"):
        train(
            load_stereo_recipe(), pair_directory, tmp_path / "run", workers=1,
            observer=ImageCorrupter(),
        )  # fmt: skip


@requires_fork
def test_killed_worker_is_reported(pair_directory, tmp_path):
    existing_workers = set(multiprocessing.active_children())

    class WorkerKiller(Observer):
        def stepped(self, state, loss):
            for worker in set(multiprocessing.active_children()) - existing_workers:
                os.kill(worker.pid, signal.SIGKILL)

    recipe = load_stereo_recipe("training.steps=50")
    with pytest.raises(pc3d.Pc3dError, match="worker process was terminated"):
        train(recipe, pair_directory, tmp_path / "run", workers=1, observer=WorkerKiller())
