"""File names that are not valid UTF-8, in images, HTML files, runs and reports."""

import json
import sys

import numpy as np
import pytest

import pc3d
from pc3d.training import Recipe
from tests.helpers import datasets as dataset_files

NAME = "caf\udce9"
ESCAPED_NAME = r"caf\udce9"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="file names must be Unicode")


def test_captions_show_escaped_name():
    cloud = dataset_files.make_custom_cloud(0)
    np.testing.assert_array_equal(
        *(pc3d.view.render(cloud, size=(200, 100), title=title) for title in (NAME, ESCAPED_NAME))
    )
    np.testing.assert_array_equal(
        *(pc3d.view.render_confusion(["a"], [[1, 0]], title) for title in (NAME, ESCAPED_NAME))
    )


def test_html_title_shows_escaped_name(tmp_path, command):
    pc3d.write(tmp_path / f"{NAME}.ply", dataset_files.make_custom_cloud(0))
    assert command("view", tmp_path / f"{NAME}.ply", "-o", tmp_path / "a.html").status == 0
    assert f"<title>{ESCAPED_NAME}.ply" in (tmp_path / "a.html").read_text("utf-8")


def test_training_and_evaluation_accept_non_utf8_path(tmp_path, command):
    directory = dataset_files.write_custom_dataset(tmp_path / NAME, 1)
    run_directory = tmp_path / f"run-{NAME}"
    overrides = [*dataset_files.TINY_OVERRIDES, "training.steps=1"]
    result = command("train", "own-data", *overrides, "--data", directory, "-o", run_directory)
    assert result.status == 0
    assert any((run_directory / "log").iterdir())
    model_path = run_directory / "best.safetensors"
    assert Recipe.load("own-data", [f"start_from={model_path}"]).start_from == str(model_path)
    result = command("evaluate", "folder", "--data", directory, "--model", model_path, "--json")
    assert ESCAPED_NAME in json.loads(result.out)["predictor"]
