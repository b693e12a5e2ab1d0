"""A stereo cloud's texture: from the image, through files, to a model's feature."""

from dataclasses import replace

import cv2
import laspy
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d.core.attributes import TEXTURE_COLUMNS
from pc3d.models import Architecture, Preprocessing
from pc3d.models.config import ModelConfig
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import voxelize_points
from pc3d.stereo.reconstruction.texture import compute_texture
from pc3d.training import Recipe
from pc3d.training.segmentation.task import build_segmentation_task
from tests.helpers import datasets as dataset_files

EDGES, UPRIGHT, ALIGNED, SQUARE, FINE, SPECKS = range(len(TEXTURE_COLUMNS))
Y, X = np.indices((60, 90))


def compute_texture_map(image, focal=700):
    pixels = np.argwhere(np.ones(image.shape))[:, ::-1]
    return compute_texture(image.astype(np.uint8), focal, pixels).reshape(*image.shape, -1).astype(int)


def make_stripes(coordinate):
    return 128 + 100 * np.sin(coordinate / 1.5)


def make_smooth_noise(seed=0):
    noise = np.random.default_rng(seed).normal(128, 120, X.shape)
    return cv2.GaussianBlur(noise, (0, 0), 1.5).clip(40, 255)


def test_each_channel_discriminates_its_pattern():
    def compute_central_mean(image):
        return compute_texture_map(image)[15:-15, 15:-15].mean(axis=(0, 1))

    vertical, horizontal, diagonal = (
        compute_central_mean(make_stripes(coordinate)) for coordinate in (X, Y, (X + Y) / 1.4)
    )
    assert vertical[EDGES] > compute_central_mean(0 * X + 128)[EDGES] + 100
    assert vertical[UPRIGHT] > diagonal[UPRIGHT] + 100 > horizontal[UPRIGHT] + 200
    assert diagonal[ALIGNED] > compute_central_mean(make_smooth_noise())[ALIGNED] + 50
    assert min(vertical[SQUARE], horizontal[SQUARE]) > diagonal[SQUARE] + 200
    assert compute_central_mean(np.random.default_rng(0).normal(128, 9, X.shape))[FINE] > vertical[FINE] + 50
    dots = 90 * ((X % 5 == 0) & (Y % 5 == 0))
    assert compute_central_mean(128 + dots)[SPECKS] > compute_central_mean(128 - dots)[SPECKS] + 100


@given(st.integers(0, 100))
def test_texture_is_invariant_to_mirroring_and_exposure(seed):
    image = make_smooth_noise(seed)
    np.testing.assert_allclose(compute_texture_map(image[:, ::-1])[:, ::-1], compute_texture_map(image), atol=1)
    assert np.abs(compute_texture_map(image * 0.7) - compute_texture_map(image)).mean() < 3


def test_texture_is_invariant_to_resolution():
    image = make_smooth_noise()
    upscaled_texture = compute_texture_map(image.repeat(2, axis=0).repeat(2, axis=1), focal=1500)
    np.testing.assert_array_equal(upscaled_texture[::2, ::2], compute_texture_map(image))


@given(st.integers(1, 20), st.integers(1, 20), st.floats(1, 1e5))
def test_uniform_image_of_any_size_has_constant_texture(height, width, focal):
    assert (compute_texture_map(np.full((height, width), 77), focal) == [20, 128, 88, 100, 67, 128]).all()


def test_texture_matches_golden_values():
    image = (7 * X + 3 * Y * Y + X * Y) % 97 + 60
    expected = [[159, 152, 130, 88, 199, 119], [130, 97, 120, 159, 255, 125]]
    np.testing.assert_allclose(compute_texture_map(image)[[10, 40], [20, 70]], expected, atol=1)


@pytest.mark.parametrize(
    ("texture", "expected"), [([[168] * 6, [208] * 6], [1.5] * 6 + [1]), (None, [0] * 7), ([[0] * 6] * 2, [0] * 7)]
)
def test_feature_is_voxel_mean_and_validity_flag(texture, expected):
    settings = Preprocessing(grid_size=1, features=("texture",))
    cloud = pc3d.PointCloud(np.zeros((2, 3)), texture=texture)
    voxels, _ = voxelize_points(PointSet.from_cloud(cloud, settings.required_attributes), 1)
    config = ModelConfig(architecture=Architecture(), preprocessing=settings)
    assert config.build_training_batch(voxels, torch.zeros(1)).features.tolist() == [expected]


@pytest.fixture(scope="module")
def cloud(scene):
    return pc3d.stereo.reconstruct(scene.left, scene.right, scene.rig)[::8]


@pytest.mark.parametrize("suffix", ["ply", "pcd", "laz", "npy", "csv", "xyz"])
def test_texture_round_trips_and_can_be_removed(cloud, tmp_path, suffix):
    pc3d.write(textured_path := tmp_path / f"a.{suffix}", cloud)
    loaded = pc3d.read(textured_path)
    np.testing.assert_array_equal(loaded.texture, cloud.texture)
    loaded.texture = None
    pc3d.write(untextured_path := tmp_path / f"b.{suffix}", loaded)
    assert pc3d.read(untextured_path).texture is None


def test_csv_row_with_missing_value_has_zero_texture(tmp_path):
    header = ",".join(["x,y,z", *(f"Scalar_{name.upper()}" for name in TEXTURE_COLUMNS)])
    rows = "0,0,0,1,2,3,4,5,6.0", "1,0,0,,,,,,", "2,0,0,1,2,NA,4,5,6"
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    assert pc3d.read(tmp_path / "a.csv").texture.tolist() == [[1, 2, 3, 4, 5, 6], [0] * 6, [0] * 6]


@pytest.mark.parametrize("value", [300, -1, np.nan, 0.5])
def test_texture_outside_uint8_is_rejected(value):
    with pytest.raises(pc3d.InputError, match="texture is out of range"):
        pc3d.PointCloud(np.zeros((1, 3)), texture=[[value] * 6])


def test_write_rejects_texture_length_mismatch(cloud, tmp_path):
    truncated = cloud[:]
    truncated.xyz, truncated.rgb, truncated.pixels, truncated.depth_error = truncated.xyz[5:], None, None, None
    with pytest.raises(pc3d.InputError, match=r"texture has shape .* use cloud\[rows\]"):
        pc3d.write(tmp_path / "a.ply", truncated)
    assert not any(tmp_path.iterdir())


def test_file_labels_match_in_memory_labels(cloud, command, tmp_path):
    source, output = tmp_path / "a.ply", tmp_path / "b.laz"
    pc3d.write(source, cloud)
    assert "texture" in command("info", source).out
    assert command("segment", source, "-o", output, "--model", "stereo-street").status == 0
    labelled = pc3d.read(output)
    np.testing.assert_array_equal(labelled.texture, cloud.texture)
    segmenter = pc3d.Segmenter.load("stereo-street")
    assert (labelled.labels == segmenter(cloud).labels).all()
    without_texture = segmenter(pc3d.PointCloud(cloud.xyz, cloud.rgb))
    assert 0.7 < np.mean(labelled.labels == without_texture.labels) < 1


def test_halo_from_adjacent_tile_includes_texture(cloud, tmp_path):
    translated = replace(cloud, xyz=cloud.xyz + np.array([500_000, 5_400_000, 100]))
    pc3d.write(tmp_path / "all.las", translated)
    las, segmenter = laspy.read(tmp_path / "all.las"), pc3d.Segmenter.load("stereo-street")
    merged, left_mask = segmenter(pc3d.read(tmp_path / "all.las")), cloud.xyz[:, 1] > 0
    (tmp_path / "in").mkdir()
    las[left_mask].write(tmp_path / "in/a.las")
    las[~left_mask].write(tmp_path / "in/b.las")
    pc3d.segment_files(segmenter, tmp_path / "in", tmp_path / "out")
    confidence = laspy.read(tmp_path / "out/a.las").confidence
    assert np.mean(np.abs(confidence - merged.confidence[left_mask]) > 1e-3) < 0.001


def test_training_detects_texture_in_custom_dataset(cloud, tmp_path):
    labelled = cloud[:]
    labelled.labels = (cloud.xyz[:, 2] > 0).astype(np.int32)
    pc3d.write(tmp_path / "data/a.ply", labelled)
    recipe = Recipe.load("own-data", dataset_files.TINY_OVERRIDES)
    task = build_segmentation_task(recipe, tmp_path / "data", tmp_path / "cache", lambda *arguments: None)
    assert task.card.preprocessing.features[-2:] == ("colour", "texture")
    assert task.build_dataset()[0][0].features.isfinite().all()
