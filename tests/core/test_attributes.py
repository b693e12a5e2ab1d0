"""The attribute table, and the code that is derived from it."""

from dataclasses import fields

import numpy as np
import pytest

import pc3d
from pc3d.core.attributes import ATTRIBUTES
from pc3d.models.point_set import ATTRIBUTE_CHANNELS, PointSet


def make_complete_cloud():
    rng, arrays = np.random.default_rng(0), {}
    for name, attribute in ATTRIBUTES.items():
        arrays[name] = rng.integers(2, 7, (50, *attribute.shape)) / (8 if attribute.max_value == 1 else 1)
        arrays[name] = arrays[name].astype(attribute.dtype)
    return pc3d.PointCloud.from_arrays(arrays | {"noise": None})


def test_table_lists_every_cloud_field():
    assert {field.name for field in fields(pc3d.PointCloud)} == {*ATTRIBUTES, "source"}


@pytest.mark.parametrize("extension", [".ply", ".pcd", ".npy", ".csv", ".las"])
def test_every_attribute_with_columns_round_trips(tmp_path, extension):
    pc3d.write(path := tmp_path / f"a{extension}", cloud := make_complete_cloud())
    arrays = pc3d.read(path).get_arrays()
    assert list(arrays) == [name for name, attribute in ATTRIBUTES.items() if attribute.column_aliases]
    for name, values in arrays.items():
        assert values.dtype == ATTRIBUTES[name].dtype
        np.testing.assert_allclose(values, getattr(cloud, name), atol=1e-4)


@pytest.mark.parametrize("name", ATTRIBUTE_CHANNELS)
def test_channel_count_matches_point_set(name):
    arrays = list(PointSet.from_cloud(make_complete_cloud(), [name]).attributes.values())
    assert {values.dtype.name for values in arrays} == {"float32"}
    assert np.column_stack(arrays).shape[1] == ATTRIBUTE_CHANNELS[name]


def test_every_exported_name_is_importable():
    assert all(getattr(pc3d, name).__name__ == name for name in pc3d.__all__)
    assert pc3d.NoiseCode.LOW == 7
