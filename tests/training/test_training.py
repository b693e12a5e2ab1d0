import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import laspy
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pc3d
from pc3d.core.serialization import resolve_model_path
from pc3d.evaluation import evaluate, write_predictions
from pc3d.models import Model
from pc3d.training import Recipe, train
from tests.helpers import datasets as dataset_files
from tests.helpers.datasets import TINY_OVERRIDES
from tests.helpers.training import InterruptingObserver, RecordingObserver


@pytest.fixture(scope="module")
def cloud_directory(tmp_path_factory):
    return dataset_files.write_custom_dataset(tmp_path_factory.mktemp("own"), 5)


@pytest.fixture(scope="module")
def run(cloud_directory, tmp_path_factory):
    return train(load_recipe("training.steps=60"), cloud_directory, tmp_path_factory.mktemp("run"))


def load_recipe(*overrides, name="own-data"):
    return Recipe.load(name, [*TINY_OVERRIDES, *overrides])


def assert_same_weights(first, second):
    torch.testing.assert_close(load_file(first), load_file(second), rtol=0, atol=0)


def test_training_on_ply_directory_generalizes(run):
    segmenter, test_cloud = pc3d.Segmenter.load(run.best), dataset_files.make_custom_cloud(99)
    assert segmenter.classes == ("class 2", "class 6", "class 64")
    assert np.mean(np.array([2, 6, 64])[segmenter(test_cloud).labels] == test_cloud.labels) > 0.95
    resolved_recipe = Recipe.load(run.recipe_path)
    assert resolved_recipe.data.hold_out == ("tile4.ply",)
    assert "intensity" not in resolved_recipe.preprocessing.features
    assert 0.2 < resolved_recipe.preprocessing.grid_size < 0.8


def test_stored_score_matches_evaluate(run, cloud_directory):
    report = evaluate("folder", cloud_directory / "tile4.ply", model=run.best)
    assert Model.load(run.best).card.scores[0].iou == report.iou


def test_tensorboard_log_records_decreasing_loss(run):
    log = EventAccumulator(str(run.directory / "log")).Reload()
    losses = [event.value for event in log.Scalars("train/loss")]
    assert losses[-1] < losses[0] / 2
    assert len(log.Scalars("held_out/miou")) == 2


def test_command_prints_task_summary(command, tmp_path):
    data = dataset_files.write_custom_dataset(tmp_path / "data", 2, codes=(0, 6, 64))
    process_result = command(
        "train", "own-data", "--data", data, "-o", tmp_path / "r", *TINY_OVERRIDES, "data.ignore=[64]"
    )
    assert (process_result.status, process_result.errors) == (0, [])
    for expected_text in ("class 0", "Ignored codes: 64", "Grid size", "Held out: nothing", "weight"):
        assert expected_text in process_result.out
    assert pc3d.Segmenter.load(tmp_path / "r/best.safetensors").classes == ("class 0", "class 6")
    assert evaluate("folder", data, model=tmp_path / "r/last.safetensors").points == 6000


def test_very_small_file_is_not_held_out(tmp_path):
    data = dataset_files.write_custom_dataset(tmp_path / "data", 6)
    pc3d.write(data / "tile4.ply", dataset_files.make_custom_cloud(0)[:3])
    run = train(load_recipe("training.steps=1"), data, tmp_path / "run")
    assert Recipe.load(run.recipe_path).data.hold_out == ("tile5.ply",)


def test_existing_run_is_not_overwritten(run, cloud_directory):
    original_bytes = run.last.read_bytes()
    with pytest.raises(pc3d.InputError, match="--resume"):
        train(load_recipe("training.steps=60"), cloud_directory, run.directory)
    with pytest.raises(pc3d.InputError, match=r"training\.steps 60, not 61"):
        train(load_recipe("training.steps=61"), cloud_directory, run.directory, resume=True)
    train(Recipe.load(run.recipe_path), cloud_directory, run.directory, resume=True)
    assert run.last.read_bytes() == original_bytes


@pytest.mark.parametrize(("stop_step", "echoes"), [(1, 1), (3, 1), (5, 1), (5, 3)])
def test_interrupted_run_resumes_to_same_weights(cloud_directory, tmp_path, stop_step, echoes):
    recipe = load_recipe(f"training.echoes={echoes}")
    with pytest.raises(KeyboardInterrupt):
        train(recipe, cloud_directory, tmp_path / "interrupted", observer=InterruptingObserver(stop_step))
    resumed = train(recipe, cloud_directory, tmp_path / "interrupted", resume=True)
    uninterrupted = train(recipe, cloud_directory, tmp_path / "whole")
    assert_same_weights(resumed.last, uninterrupted.last)
    assert_same_weights(resumed.best, uninterrupted.best)


def test_killed_run_resumes_to_same_weights(command, cloud_directory, tmp_path):
    arguments = ["train", "own-data", "--data", str(cloud_directory), *TINY_OVERRIDES]
    arguments += ["training.steps=60", "training.validations=30"]
    with subprocess.Popen([sys.executable, "-m", "pc3d", *arguments, "-o", tmp_path / "k"]) as process:
        while process.poll() is None and not (tmp_path / "k/last.safetensors").exists():
            time.sleep(0.01)
        time.sleep(0.15)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert command(*arguments, "-o", tmp_path / "k", "--resume").status == 0
    assert command(*arguments, "-o", tmp_path / "whole").status == 0
    assert_same_weights(tmp_path / "k/last.safetensors", tmp_path / "whole/last.safetensors")


def test_loader_workers_do_not_change_weights(cloud_directory, tmp_path):
    serial_run, parallel_run = (train(load_recipe(), cloud_directory, tmp_path / str(n), workers=n) for n in (0, 2))
    assert_same_weights(serial_run.last, parallel_run.last)


@pytest.mark.skipif(os.name != "posix", reason="it counts file descriptors")
def test_echoing_does_not_leak_file_descriptors(cloud_directory, tmp_path):
    initial_count, observer = psutil.Process().num_fds(), RecordingObserver(lambda *_: psutil.Process().num_fds())
    train(load_recipe("training.echoes=4"), cloud_directory, tmp_path, workers=1, observer=observer)
    assert max(observer.values) < initial_count + 60


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere workers are not forked")
def test_script_with_workers_needs_no_main_guard(cloud_directory, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from pc3d.training import Recipe, train\n"
        f"train(Recipe.load('own-data', {[*TINY_OVERRIDES]}), {str(cloud_directory)!r}, 'run', workers=1)\n"
        "print('trained')\n"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path).split() == [b"trained"]


def test_small_steps_reserve_and_restore_one_thread(cloud_directory, tmp_path):
    thread_count, observer = torch.get_num_threads(), RecordingObserver(lambda *_: torch.get_num_threads())
    train(load_recipe("training.steps=1"), cloud_directory, tmp_path, observer=observer)
    assert (observer.values, torch.get_num_threads()) == ([max(1, thread_count - 1)], thread_count)


def test_cache_worker_error_names_file_and_stops_pool(cloud_directory, tmp_path):
    with pytest.raises(pc3d.InputError, match=r"^\S+tile0.ply: unknown class code 64;"):
        train(load_recipe("data.names={2: ground, 6: roof}"), cloud_directory, tmp_path, workers=2)
    assert not [process for process in psutil.Process().children() if "LokyProcess" in str(process.cmdline())]


def test_cache_worker_logs_reach_main_logger(tmp_path, caplog):
    ceiling = next(dataset_files.write_s3dis(tmp_path).glob("*/Area_1/*/*/ceiling_1.txt"))
    ceiling.write_bytes(ceiling.read_bytes().replace(b" ", b"\0", 1))
    overrides = ("training.steps=1", "preprocessing.intensity_mean=1")
    train(load_recipe(*overrides, name="s3dis"), tmp_path, tmp_path / "run", workers=2)
    assert caplog.messages == [f"{ceiling}, line 1: stray control byte; read as a space."]


def test_distributed_training_writes_one_model(cloud_directory, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher_arguments = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = ["-m", "pc3d", "train", "own-data", "--data", cloud_directory, "-o", tmp_path / "run", *TINY_OVERRIDES]
    process_result = subprocess.run(
        [sys.executable, *launcher_arguments, f"--master-port={port}", *arguments, 'data.hold_out=["tile[234]*"]'],
        env=os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process_result.returncode == 0, process_result.stderr
    assert process_result.stdout.count("Best model") == 1
    held_out = tmp_path / "held"
    for seed in (2, 3, 4):
        pc3d.write(held_out / f"{seed}.ply", dataset_files.make_custom_cloud(seed))
    model = tmp_path / "run/last.safetensors"
    assert Model.load(model).card.scores[0].iou == evaluate("folder", held_out, model=model).iou


def test_time_budget_stops_run(cloud_directory, tmp_path):
    run = train(load_recipe("training.steps=1000000", "training.minutes=0.005"), cloud_directory, tmp_path)
    assert len(Model.load(run.best).card.classes) == 3


def test_fine_tuning_keeps_backbone_and_shared_class_weights(cloud_directory, tmp_path):
    names = "data.names={2: road, 6: roof, 64: wire}"
    overrides = ("start_from=lidar-street", names, "training.learning_rate=1.0e-9")
    tuned, parent = (
        Model.load(train(load_recipe(*overrides), cloud_directory, tmp_path).last),
        Model.load("lidar-street"),
    )
    assert tuned.card.class_set.names == ("road", "roof", "wire")
    assert tuned.card.licence == parent.card.licence
    torch.testing.assert_close(tuned.network.bottleneck.weight, parent.network.bottleneck.weight)
    torch.testing.assert_close(tuned.network.class_weight[:, 0], parent.network.class_weight[:, 8])


def test_fine_tuning_summary_lists_new_classes(command, cloud_directory, tmp_path):
    overrides = "start_from=lidar-street", "data.names={2: road, 6: roof, 64: wire}"
    process_result = command(
        "train", "own-data", "--data", cloud_directory, "-o", tmp_path, *dataset_files.TINY_OVERRIDES, *overrides
    )
    assert "start afresh: roof, wire.\n" in process_result.out


@pytest.mark.parametrize(("stop_step", "licence"), [(1, "unspecified"), (5, "mine")])
def test_run_resumes_after_parent_model_is_replaced(cloud_directory, tmp_path, stop_step, licence):
    parent = shutil.copy(resolve_model_path("lidar-aerial"), tmp_path / "start.safetensors")
    recipe = load_recipe(f"start_from={parent}", f"data.licence={licence}")
    uninterrupted = train(recipe, cloud_directory, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(recipe, cloud_directory, tmp_path / "interrupted", observer=InterruptingObserver(stop_step))
    shutil.copy(resolve_model_path("lidar-street"), parent)
    resumed = train(recipe, cloud_directory, tmp_path / "interrupted", resume=True)
    assert_same_weights(resumed.last, uninterrupted.last)
    if stop_step > 1:  # the run's last model then records the parent's training samples
        assert Model.load(resumed.last).card == Model.load(uninterrupted.last).card


def test_held_out_sample_in_parent_training_data_warns(run, cloud_directory, tmp_path, caplog):
    for tile, warning_count in (4, 0), (0, 1):
        overrides = (f"start_from={run.last}", f"data.hold_out=[tile{tile}.ply]", "training.steps=1")
        train(load_recipe(*overrides), cloud_directory, tmp_path / str(tile))
        assert caplog.text.count("was trained on held-out samples") == warning_count


def test_cache_is_invalidated_by_files_and_settings(tmp_path):
    data, cache = dataset_files.write_custom_dataset(tmp_path / "data", 2), tmp_path / "cache"

    def count_cache_entries(name, *overrides):
        base_overrides = ("training.steps=1", "preprocessing.grid_size=0.5")
        train(load_recipe(*base_overrides, *overrides), data, tmp_path / name, cache=cache)
        return len(list(cache.glob("*.json")))

    assert count_cache_entries("first") == count_cache_entries("again") == 2
    pc3d.write(data / "tile0.ply", dataset_files.make_custom_cloud(7))
    assert count_cache_entries("file") == 3
    assert count_cache_entries("grid", "preprocessing.grid_size=0.4") == 5


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.names={2: a, 6: b}", r"tile0\.ply: unknown class code 64"),
        ("data.hold_out=[nothing]", "matches nothing"),
        ("data.hold_out=['*']", "no labelled point"),
        ("data.ignore=[2, 6]", "1 class code"),
        ("preprocessing.features=[colour]", "no colour"),
        ("augmentation.paste_classes=[cat]", "'cat'"),
    ],
)
def test_invalid_settings_fail_before_run_is_created(cloud_directory, tmp_path, override, cause):
    with pytest.raises(pc3d.InputError, match=cause):
        train(load_recipe(override), cloud_directory, tmp_path)
    train(load_recipe("training.steps=1"), cloud_directory, tmp_path)


@pytest.mark.parametrize("suffix", ["", "-paper"])
@pytest.mark.parametrize("name", ["semantickitti", "s3dis", "semantic3d"])
def test_benchmark_recipe_trains_and_evaluates(tmp_path, name, suffix):
    data = getattr(dataset_files, f"write_{name}")(tmp_path / "data")
    overrides = ["training.crop_points=2048", "training.crops=2", "training.steps=2"]
    overrides += ["preprocessing.crop_points=4096"] if suffix else []
    run = train(Recipe.load(name + suffix, overrides), data, tmp_path / "run")
    report = evaluate(name, data, model=run.best)
    write_predictions(name, data, run.best, tmp_path / "out")
    assert report.points > 1000
    assert evaluate(name, data, predictions=tmp_path / "out").confusion == report.confusion


def test_version_1_run_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path, dirs_exist_ok=True)
    observer = RecordingObserver(lambda state, loss: (state.step, loss))
    data = dataset_files.write_custom_dataset(tmp_path / "data")
    train(Recipe.load(tmp_path / "recipe.yaml"), data, tmp_path, resume=True, observer=observer)
    assert [step for step, _ in observer.values] == [41, 42]
    assert observer.values[0][1] < 0.6  # an untrained network's loss is above 1


def test_resume_rejects_changed_data(run, cloud_directory, tmp_path):
    copied_directory = shutil.copytree(cloud_directory, tmp_path / "moved")
    train(Recipe.load(run.recipe_path), copied_directory, run.directory, resume=True)
    pc3d.write(copied_directory / "tile0.ply", dataset_files.make_custom_cloud(7))
    with pytest.raises(pc3d.InputError, match="was started on other data"):
        train(Recipe.load(run.recipe_path), copied_directory, run.directory, resume=True)


def test_locked_run_rejects_second_process(run, cloud_directory):
    with run.acquire_lock(resume=True), pytest.raises(pc3d.InputError, match="another process"):
        train(Recipe.load(run.recipe_path), cloud_directory, run.directory, resume=True)


def test_resume_with_changed_recipe_error_has_hint(run, cloud_directory):
    with pytest.raises(pc3d.InputError, match=r"steps 60, not 70.*start_from=.*last\.safetensors"):
        train(load_recipe("training.steps=70"), cloud_directory, run.directory, resume=True)
    with pytest.raises(pc3d.InputError, match="another kind of model"):
        train(Recipe.load("passrnet"), cloud_directory, run.directory, resume=True)


def test_report_protocol_counts_training_samples(run, cloud_directory):
    protocol = evaluate("folder", cloud_directory, model=run.best).protocol
    assert "split all (5 clouds, 4 of them in the model's training data)" in protocol


def test_predicted_class_absent_from_ground_truth_counts_as_error(run, tmp_path):
    pc3d.write(tmp_path / "data/t.ply", dataset_files.make_custom_cloud(9, codes=(2, 2, 64)))
    write_predictions("folder", tmp_path / "data", run.best, tmp_path / "out")
    direct = evaluate("folder", tmp_path / "data", model=run.best)
    assert direct.accuracy < 0.85
    assert evaluate("folder", tmp_path / "data", predictions=tmp_path / "out").accuracy == direct.accuracy


@pytest.mark.parametrize("name", ["t.ply", "t.laz"])
def test_labelled_output_is_read_as_class_codes(run, tmp_path, name):
    cloud = pc3d.PointCloud(dataset_files.make_custom_cloud(9).xyz)
    result = pc3d.Segmenter.load(run.best)(cloud)
    pc3d.write(tmp_path / name, cloud, result)
    np.testing.assert_array_equal(pc3d.read(tmp_path / name).labels, result.labels)
    codes = pc3d.datasets.get_dataset("folder").list_samples(tmp_path, "train")[0].read_cloud().labels
    np.testing.assert_array_equal(codes, np.array([2, 6, 64])[result.labels])


def test_las_corrections_are_preserved_after_relabelling(run, tmp_path):
    segmenter, cloud = (pc3d.Segmenter.load(run.best), pc3d.PointCloud(dataset_files.make_custom_cloud(9).xyz))
    pc3d.write(tmp_path / "a.las", cloud, segmenter(cloud))
    las = laspy.read(tmp_path / "a.las")
    las.classification[:50] = 9
    las.write(tmp_path / "a.las")
    corrected = pc3d.read(tmp_path / "a.las")
    pc3d.write(tmp_path / "b.las", corrected, segmenter(corrected))
    for name in ("a.las", "b.las"):
        np.testing.assert_array_equal(pc3d.io.read_truth(tmp_path / name).labels, las.classification)
