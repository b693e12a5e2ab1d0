import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pc3d
from pc3d.metrics import Confusion
from pc3d.models import RandLANet
from pc3d.models.point_set import PointSet
from pc3d.training import Recipe
from pc3d.training.optimizer import MuonAdamW
from pc3d.training.recipes.recipe import list_bundled_recipes
from pc3d.training.recipes.segmentation import SegmentationAugmentation
from pc3d.training.segmentation import augmentation
from pc3d.training.segmentation.crops import CropCentreSampler, CropDataset
from pc3d.training.segmentation.losses import (
    Targets,
    compute_class_weights,
    compute_lovasz_loss,
    compute_segmentation_loss,
)
from pc3d.training.segmentation.task import build_segmentation_task
from tests.helpers import datasets as dataset_files


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    directory = tmp_path_factory.mktemp("task")
    overrides = ["augmentation.paste=2", "augmentation.paste_classes=[class 64]"]
    recipe = Recipe.load("own-data", [*dataset_files.TINY_OVERRIDES, *overrides])
    return build_segmentation_task(
        recipe, dataset_files.write_custom_dataset(directory / "data"), directory, lambda *progress: None
    )


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_bundled_recipe_round_trips_through_yaml(name, tmp_path):
    (tmp_path / "r.yaml").write_text(Recipe.load(name).to_yaml())
    assert Recipe.load(tmp_path / "r.yaml") == Recipe.load(name)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("training.stepz=3", "unknown key training.stepz; use one of steps, minutes"),
        ("trainning.steps=3", "unknown key trainning"),
        ("training.steps=-1", "training.steps is invalid"),
        ("data.split=00", "should be text, which for a number takes quotes"),
        ("training.steps", "not an override"),
        ("training.steps=[", "not valid YAML"),
        ("version.x=1", "no keys inside"),
    ],
)
def test_invalid_override_is_rejected(override, cause):
    with pytest.raises(pc3d.InputError, match=cause):
        Recipe.load("own-data", [override])


@pytest.mark.parametrize(("text", "cause"), [("a: [", "line 1"), ("words", "not a recipe"), ("version: 2", "newer")])
def test_invalid_recipe_file_error_names_path(tmp_path, text, cause):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(pc3d.InputError, match=f"r.yaml: .*{cause}"):
        Recipe.load(tmp_path / "r.yaml")


def test_loss_is_zero_without_labels():
    logits = torch.randn(9, 3, requires_grad=True)
    loss = compute_segmentation_loss(logits, Targets(torch.full((9,), -1), torch.ones(9)), torch.ones(3), 1)
    loss.backward()
    assert loss == 0
    assert (logits.grad == 0).all()


@given(st.integers(0, 99))
def test_lovasz_loss_equals_one_minus_miou_for_hard_predictions(seed):
    ground_truth, predicted = np.random.default_rng(seed).integers(4, size=(2, 60))
    confusion = Confusion.empty(tuple("abcd"))
    confusion.add(ground_truth, predicted)
    loss = compute_lovasz_loss(torch.eye(4)[predicted], torch.tensor(ground_truth))
    assert loss.item() == pytest.approx(1 - confusion.miou(), abs=1e-5)


def test_inverse_class_weights_match_paper():
    weights = compute_class_weights(np.array([98, 2, 0]), "inverse")
    np.testing.assert_allclose(weights / weights[0], [1, 25, 50])


def test_muon_update_has_similar_singular_values():
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 16)
    initial_weight, optimizer = layer.weight.detach().clone(), MuonAdamW(layer, 0, muon=True)
    layer.weight.grad, layer.bias.grad = torch.diag(torch.logspace(-1, 0, 16)), torch.ones(16)
    optimizer.step()
    singular_values = torch.linalg.svdvals(layer.weight.detach() - initial_weight)
    assert 0 < singular_values.max() < 2 * singular_values.min()


def test_eval_mode_matches_train_mode_at_batch_size_one():
    cloud = dataset_files.make_custom_cloud(0)
    xyz = torch.from_numpy(cloud.xyz - cloud.xyz.mean(0)).float()
    labels = torch.from_numpy(np.searchsorted([2, 6, 64], cloud.labels))
    torch.manual_seed(0)
    network = RandLANet(3, 3, widths=(16, 16), ratios=(4, 4), dropout=0)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(120):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(xyz, xyz), labels).backward()
        optimizer.step()
    for variant in (copy.deepcopy(network).eval(), network):
        assert (variant(xyz, xyz).argmax(1) == labels).float().mean() > 0.99


def test_cached_crop_contains_nearest_points(task):
    cloud = task.sources["folder"][0]
    centre = cloud.get_position(1234)
    all_distances = np.sort(np.linalg.norm(cloud.read_crop(centre, cloud.size).xyz, axis=1))
    assert len(all_distances) == cloud.size
    crop_distances = np.sort(np.linalg.norm(cloud.read_crop(centre, 300).xyz, axis=1))
    np.testing.assert_array_equal(crop_distances, all_distances[:300])


def test_centre_sampler_covers_clouds_uniformly(task):
    clouds, rng = task.sources["folder"], np.random.default_rng(0)
    sampler = CropCentreSampler(clouds, 200, [0])
    centres = [sampler.sample_centre(crop_index, rng) for crop_index in range(sampler.patch_ends[-1])]
    for cloud in clouds:
        xyz = cloud.read_crop(np.zeros(3), cloud.size).xyz
        cloud_centres = np.array([centre for source, centre in centres if source is cloud])
        crop_point_count = 200 * cloud.size // cloud.survey.cells
        visit_counts = np.bincount(
            pc3d.ops.knn(xyz, cloud_centres, crop_point_count).indices.ravel(), minlength=len(xyz)
        )
        assert np.mean(visit_counts > 0) > 0.95
        assert len(cloud_centres) == pytest.approx(len(centres) / 3, abs=2)


def test_batch_depends_only_on_index(task):
    first, second = (CropDataset(task.sources, task.card, task.recipe) for _ in range(2))
    assert not torch.equal(first[4][0].features, first[5][0].features)
    assert torch.equal(first[5][0].features, second[5][0].features)
    assert len(first[5][1].labels) == len(first[5][0].xyz) <= 2 * 512


def test_mixing_and_pasting_align_ground_height():
    def make_crop(seed, height):
        cloud = dataset_files.make_custom_cloud(seed)
        return PointSet(np.float32(cloud.xyz - [600_008, 4_800_008, height]), {}, cloud.labels)

    mixed = augmentation.mix_crops(make_crop(0, 100), make_crop(1, 93))
    assert np.abs(mixed.xyz[mixed.labels == 2, 2]).max() < 0.1
    assert not np.array_equal(mixed.xyz, make_crop(0, 100).xyz)
    roof = augmentation.extract_instance(make_crop(1, 93), [6])
    pasted = augmentation.paste_instance(make_crop(0, 100), roof, np.random.default_rng(0))
    assert len(roof) > 100
    assert pasted.xyz[-len(roof) :, 2] == pytest.approx(5, abs=0.1)


def test_keep_heights_preserves_z():
    points = PointSet(np.random.default_rng(0).random((50, 3), "f4"), {})
    settings = SegmentationAugmentation(rotate=True, scale=0.5, stretch=0.5, keep_heights=True)
    transformed = augmentation.apply_random_affine(points, settings, np.random.default_rng(0)).xyz
    np.testing.assert_array_equal(transformed[:, 2], points.xyz[:, 2])
    assert not np.allclose(np.hypot(*transformed.T[:2]), np.hypot(*points.xyz.T[:2]))


def test_slope_augmentation_preserves_height_above_ground():
    ground = np.random.default_rng(0).random((50, 3), "f4") * np.float32([9, 9, 0])
    points = PointSet(np.vstack([ground, ground + np.float32([0, 0, 2])]), {})
    low, high = np.split(
        augmentation.apply_sensor_augmentation(
            points, SegmentationAugmentation(hillside=1), np.random.default_rng(0)
        ).xyz,
        2,
    )
    np.testing.assert_allclose(high - low, np.tile([0, 0, 2], (50, 1)), atol=1e-5)
    assert np.ptp(low[:, 2]) > 0.5


def test_source_split_overrides_default_split(tmp_path):
    def build_task(splits):
        overrides = [*dataset_files.TINY_OVERRIDES, "data.sources={generated-scans: 1}", f"data.splits={splits}"]
        return build_segmentation_task(Recipe.load("own-data", overrides), tmp_path, tmp_path, lambda *progress: None)

    assert build_task("{generated-scans: 7-8}").card.seen == ("seed-7", "seed-8")
    with pytest.raises(pc3d.InputError, match="no data set 'generated'"):
        build_task("{generated: 7-8}")


@pytest.mark.parametrize(("attribute", "expected_fraction"), [("intensity", 1), ("relief", 0.3)])
def test_jitter_probability_depends_on_z_variance(attribute, expected_fraction):
    rng, points = np.random.default_rng(0), PointSet(np.zeros((5, 3), "f4"), {attribute: np.zeros(5)})
    crops = [
        augmentation.apply_sensor_augmentation(points, SegmentationAugmentation(jitter=0.01), rng) for _ in range(200)
    ]
    assert np.mean([crop.xyz.any() for crop in crops]) == pytest.approx(expected_fraction, abs=0.1)


def test_quantization_matches_rounded_returns():
    rng = np.random.default_rng(0)
    returns = rng.normal(0, 0.004, (50, 2)) + rng.random((50, 1))
    points = PointSet(np.c_[np.ones((50, 2)), returns.mean(1)], {"relief": returns.var(1)})
    crops = (
        augmentation.apply_sensor_augmentation(points, SegmentationAugmentation(jitter=0.01), rng) for _ in range(50)
    )
    crop = next(crop for crop in crops if crop.attributes["relief"] is not points.attributes["relief"])
    np.testing.assert_allclose(crop.xyz[:, 2], returns.round(2).mean(1), atol=1e-9)
    np.testing.assert_allclose(crop.attributes["relief"], returns.round(2).var(1), atol=1e-9)


def test_return_number_zero_maps_to_nan():
    cloud = pc3d.PointCloud(np.zeros((4, 3)), returns=[[1, 2], [2, 2], [0, 0], [0, 2]])
    returns = PointSet.from_cloud(cloud, ["returns"]).attributes["returns"]
    np.testing.assert_array_equal(returns, [[0, 1], [1, 0], [np.nan] * 2, [np.nan] * 2])


def test_subsampling_resets_z_variance():
    points = PointSet(np.ones((50, 3), "f4"), {"relief": np.ones(50, "f4")})
    subsampled = augmentation.apply_sensor_augmentation(
        points, SegmentationAugmentation(thin=1), np.random.default_rng(0)
    )
    assert len(subsampled) < 50
    assert subsampled.attributes["relief"].tolist() == [0] * len(subsampled)


def test_colour_augmentation_shifts_or_drops_texture():
    rng = np.random.default_rng(0)
    points = PointSet(np.ones((5, 3), "f4"), {"texture": np.full((5, 6), 128, "f4")})
    crops = (
        augmentation.apply_sensor_augmentation(points, SegmentationAugmentation(colour=0.2), rng) for _ in range(200)
    )
    textures = np.array([crop.attributes["texture"] for crop in crops])
    missing_mask = np.isnan(textures).all(axis=(1, 2))
    assert missing_mask.mean() == pytest.approx(0.15, abs=0.07)
    assert not np.ptp(textures[~missing_mask], axis=1).any()
    assert textures[~missing_mask, 0].std(axis=0).min() > 1


def test_default_augmentation_is_identity():
    rng = np.random.default_rng(0)
    xyz, rgb, (intensity, variance) = *rng.random((2, 50, 3), "f4"), rng.random((2, 50), "f4")
    attributes = {"rgb": rgb, "variance": variance, "intensity": intensity}
    points = PointSet(xyz, attributes | {"texture": rng.random((50, 6), "f4")})
    augmented = augmentation.apply_sensor_augmentation(
        augmentation.apply_random_affine(points, SegmentationAugmentation(), rng), SegmentationAugmentation(), rng
    )
    np.testing.assert_array_equal(augmented.xyz, xyz)
    for name, values in points.attributes.items():
        np.testing.assert_allclose(augmented.attributes[name], values, atol=1e-6)
