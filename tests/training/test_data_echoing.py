import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pc3d.datasets import street
from pc3d.models import Model
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import voxelize_points
from pc3d.ops.random_sampling import compute_rank_priorities
from pc3d.training import Recipe
from pc3d.training.data_echoing import echo_batches
from pc3d.training.segmentation.task import build_segmentation_task
from tests.helpers import datasets as dataset_files


def list_step_batches(first_step, step_count, echo_count):
    return list(itertools.islice(echo_batches(itertools.count, first_step, echo_count), step_count))


def test_echo_count_one_preserves_batch_order():
    assert list_step_batches(7, 3, 1) == [(7, 0), (8, 0), (9, 0)]


@given(st.integers(0, 60), st.integers(1, 4))
def test_step_batch_is_independent_of_resume_step(first_step, echo_count):
    assert (
        list_step_batches(first_step, 20, echo_count) == list_step_batches(0, first_step + 20, echo_count)[first_step:]
    )


@pytest.mark.parametrize("echo_count", [2, 3, 4])
def test_echoes_are_unique_and_spaced_apart(echo_count):
    step_batches = list_step_batches(0, 100 * echo_count, echo_count)
    batch_indices = [batch_index for batch_index, _ in step_batches]
    assert len(set(step_batches)) == len(step_batches)
    assert {Counter(batch_indices)[batch_index] for batch_index in range(30, 100)} == {echo_count}
    assert all(len(set(batch_indices[n : n + 6])) == 6 for n in range(len(batch_indices) - 6))


def test_rotated_batch_matches_batch_of_rotated_cloud():
    card = Model.load("lidar-street").card
    points = PointSet.from_cloud(street.generate(0).scan[::9], card.preprocessing.required_attributes)
    voxels, _ = voxelize_points(points, card.preprocessing.grid_size)
    priorities, (x, y, z) = compute_rank_priorities(len(voxels), 0), voxels.xyz.T
    echo = card.build_training_batch(voxels, priorities).rotate_90_degrees(1)
    expected = card.build_training_batch(replace(voxels, xyz=np.column_stack([-y, x, z])), priorities)
    assert torch.equal(echo.xyz, expected.xyz)
    for echo_level, expected_level in zip(echo.pyramid.levels, expected.pyramid.levels, strict=True):
        assert sorted(echo_level.xyz.tolist()) == sorted(expected_level.xyz.tolist())
    assert torch.isclose(echo.features, expected.features, atol=0.01).float().mean() > 0.99


@pytest.mark.parametrize(
    ("override", "is_rotated"),
    [("augmentation.rotate=true", True), ("augmentation.rotate=false", False), ("preprocessing.features=[xyz]", False)],
)
def test_echo_rotation_depends_on_recipe(tmp_path, override, is_rotated):
    recipe = Recipe.load("own-data", [*dataset_files.TINY_OVERRIDES, override])
    directory = dataset_files.write_custom_dataset(tmp_path / "data", 1)
    task = build_segmentation_task(recipe, directory, tmp_path / "cache", lambda *_: None)
    batch = task.build_dataset()[0]
    echo = task.echo_batch(batch, 1)
    assert torch.equal(echo[0].xyz, batch[0].xyz) != is_rotated
