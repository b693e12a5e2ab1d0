"""Stereo networks through the commands: training, model files, matching, importing."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import pc3d
from pc3d import InputError
from pc3d.metrics.disparity import DisparityScore, compute_sparsification_auc
from pc3d.stereo import classic, match, nets, reconstruct, write_disparity
from pc3d.stereo.nets import StereoModel, checkpoint_import, inference
from pc3d.stereo.nets.architectures import selector
from pc3d.stereo.nets.model import StereoModelMetadata
from pc3d.training import Recipe, train
from pc3d.training.licences import inherit_licence
from pc3d.training.recipes.stereo import StereoAugmentation
from pc3d.training.run import RunDirectory
from pc3d.training.stereo import crops
from pc3d.training.stereo.task import StereoTask
from tests.helpers.stereo_pairs import RIG, add_box, compute_inlier_fraction, make_shifted_pair
from tests.helpers.training import InterruptingObserver, RecordingObserver

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/stereo-run-v1"
TINY_OVERRIDES = "training.steps=4", "training.crops=2", "training.crop=[64, 32]", "training.validations=2"


def build_untrained_model(name, **settings):
    card = StereoModelMetadata.from_values({"network": {"name": name, **settings}}, name)
    return StereoModel(card, card.build_network().eval())


@pytest.fixture
def pair_directory(tmp_path):
    for index in range(3):
        for side, view in zip(("left", "right"), make_shifted_pair(4 + index, (48, 96)), strict=True):
            (tmp_path / "own" / side).mkdir(exist_ok=True, parents=True)
            cv2.imwrite(str(tmp_path / "own" / side / f"{index}.png"), view)
        write_disparity(tmp_path / f"own/disparity/{index}.pfm", np.full((48, 96), 4 + index))
    return tmp_path / "own"


@pytest.mark.parametrize("name", sorted({*nets.NETWORKS, "emcua"} - {"selector"}))
def test_network_recipe_has_variant_per_dataset(name):
    recipes = [Recipe.load(name)]
    recipes += [Recipe.load(f"{name}:{variant}") for variant in ("kitti2015", "middlebury", "own")]
    assert {"kitti2015", "middlebury", "pairs"} <= {next(iter(recipe.data.sources)) for recipe in recipes}
    with pytest.raises(InputError, match="no variant 'mars'; use kitti"):
        Recipe.load(f"{name}:mars")


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_bfloat16_requires_cpu_support(pair_directory, tmp_path, monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    recipe = Recipe.load("stereonet:own", ["network.width=4", "training.bfloat16=true"])
    network = SimpleNamespace(compute_loss=lambda _: torch.ones(2, 2) @ torch.ones(2, 2))
    task = StereoTask.from_recipe(recipe, pair_directory, RunDirectory(tmp_path / "run"))
    loss = task.compute_loss(network, torch.ones(1), torch.device("cpu"))
    assert loss.dtype == (torch.bfloat16 if has_bfloat16 else torch.float32)


def test_resumed_run_matches_uninterrupted_run(command, pair_directory, tmp_path):
    overrides = *TINY_OVERRIDES, "network.width=4", "network.levels=16", "augmentation.noise=0.1"
    process_result = command("train", "stereonet:own", "--data", pair_directory, "-o", tmp_path / "a", *overrides)
    assert "held out: D1" in process_result.out
    recipe = Recipe.load("stereonet:own", overrides)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, pair_directory, tmp_path / "b", observer=InterruptingObserver(3))
    stored_recipe = Recipe.load(tmp_path / "b/recipe.yaml")
    resumed = train(stored_recipe, pair_directory, tmp_path / "b", resume=True, workers=1)
    assert resumed.last.read_bytes() == (tmp_path / "a/last.safetensors").read_bytes()
    report = command("evaluate", "pairs", "--data", pair_directory, "--matcher", resumed.last, "--json")
    assert "TRAINED ON 2" in json.loads(report.out)["protocol"]


def test_only_supervised_networks_read_ground_truth(command, pair_directory, tmp_path):
    for path in (pair_directory / "disparity").iterdir():
        path.write_text("not to be read")
    arguments = "--data", pair_directory, *TINY_OVERRIDES, "network.width=4"
    assert "photometric error" in command("train", "pasmnet:own", *arguments, "-o", tmp_path / "a").out
    shutil.rmtree(pair_directory / "disparity")
    assert "train pasmnet" in command("train", "psmnet:own", *arguments, "-o", tmp_path / "b").errors[0]


def test_fine_tuning_keeps_parent_network_config(pair_directory, tmp_path):
    build_untrained_model("passrnet", width=4, residual=True).save(parent_path := tmp_path / "a.safetensors")
    settings = *TINY_OVERRIDES, f"start_from={parent_path}"
    run = train(Recipe.load("passrnet", settings), pair_directory, tmp_path / "run")
    assert StereoModel.load(run.last).card.network == StereoModel.load(parent_path).card.network
    with pytest.raises(InputError, match=r"network\.residual True, not False"):
        train(Recipe.load("passrnet", [*settings, "network.residual=false"]), pair_directory, tmp_path / "b")


def test_fine_tuning_inherits_licence_and_fingerprints(pair_directory, tmp_path, caplog):
    settings = *TINY_OVERRIDES, "network.width=4", "data.hold_out=0", "data.licence=theirs"
    parent_path = train(Recipe.load("passrnet", settings), pair_directory, tmp_path / "a").last
    recipe = Recipe.load("passrnet", [*TINY_OVERRIDES, f"start_from={parent_path}", "data.licence=mine"])
    with pytest.raises(KeyboardInterrupt):
        train(recipe, pair_directory, tmp_path / "b", observer=InterruptingObserver(3))
    run = train(recipe, pair_directory, tmp_path / "b", resume=True)
    assert StereoModel.load(run.last).card.licence == "mine; and theirs"
    assert caplog.text.count("was trained on held-out samples") == 1


@pytest.mark.parametrize(
    ("licence", "parent_licence", "expected"),
    [
        ("unspecified", "A", "A"),
        ("A", "unspecified", "A"),
        ("B", "A; and B", "A; and B"),
        ("CC BY-SA", "CC BY", "CC BY-SA; and CC BY"),
    ],
)
@pytest.mark.parametrize("name", ["own-data", "passrnet"])
def test_inherited_licence_is_union_of_licences(name, licence, parent_licence, expected):
    recipe = Recipe.load(name, [f"data.licence={licence}"])
    recipe, model_licence = inherit_licence(recipe, SimpleNamespace(licence=parent_licence), None)
    assert recipe.data.licence == model_licence == expected


def test_run_resumes_after_parent_model_is_replaced(pair_directory, tmp_path):
    build_untrained_model("passrnet", width=4).save(parent_path := tmp_path / "a.safetensors")
    recipe = Recipe.load("passrnet", [*TINY_OVERRIDES, f"start_from={parent_path}"])
    expected = train(recipe, pair_directory, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(recipe, pair_directory, tmp_path / "interrupted", observer=InterruptingObserver(3))
    build_untrained_model("passrnet", width=8).save(parent_path)
    resumed = train(recipe, pair_directory, tmp_path / "interrupted", resume=True)
    assert resumed.last.read_bytes() == expected.last.read_bytes()


@pytest.mark.parametrize(
    ("ground_truth", "override", "cause"),
    [
        (np.full((48, 96), np.nan), "training.epochs=1", "no disparity is known"),
        (np.full((48, 96), 200), "training.epochs=1", "raise network.levels"),
        (np.full((48, 90), 4), "training.epochs=1", "2.png: its ground truth has shape (48, 90), expected (48, 96)"),
        (np.full((48, 96), 4), "data.matchers=[sgn]", "no matcher 'sgn'"),
        (np.full((48, 96), 4), "network.widht=4", "use one of name, width"),
        (np.full((48, 96), 4), "training.drops={200: 0.1}", "fractions of the run"),
    ],
)
def test_invalid_data_or_settings_fail_before_training(
    command, pair_directory, tmp_path, ground_truth, override, cause
):
    write_disparity(pair_directory / "disparity/2.pfm", ground_truth)
    process_result = command("train", "gc-net:own", "--data", pair_directory, "-o", tmp_path / "run", override)
    assert cause in process_result.errors[0]
    assert not (tmp_path / "run/recipe.yaml").exists()


def test_upscale_command_uses_trained_model(command, pair_directory, tmp_path):
    views, output_path = (pair_directory / "left/0.png", pair_directory / "right/0.png"), tmp_path / "large.png"
    assert "pc3d train passrnet" in command("upscale", *views, "-o", output_path).errors[0]
    settings = *TINY_OVERRIDES, "network.width=4", "network.scale=2", "network.residual=true"
    model = train(Recipe.load("passrnet", settings), pair_directory, tmp_path / "run").best
    assert command("upscale", *views, "--model", model, "-o", output_path).status == 0
    large, small = cv2.imread(str(output_path), 0), cv2.imread(str(views[0]), 0)
    assert cv2.PSNR(cv2.resize(large, (96, 48), interpolation=cv2.INTER_AREA), small) > 20
    with pytest.raises(InputError, match=r"expected a stereo matcher, got a stereo upscaler \(passrnet\)"):
        match(*views, model)


def test_version_1_run_resumes(tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    result = match(*make_shifted_pair(), tmp_path / "last.safetensors")
    assert compute_inlier_fraction(result.disparity[:, 16:], 8) > 0.95
    observer = RecordingObserver(lambda state, loss: state.step)
    train(Recipe.load(tmp_path / "recipe.yaml"), tmp_path, tmp_path, resume=True, observer=observer)
    assert observer.values == [3, 4]


def test_augmented_crop_matches_ground_truth():
    left, right = (cv2.GaussianBlur(image, (0, 0), 2) for image in make_shifted_pair())
    pair = crops.LoadedPair(left, right, np.full((240, 320), 8, "f4"), np.empty(0), np.arange(80, 160))
    settings = StereoAugmentation(scale=(0.7, 1.4), flip=True, rotate=10, slant=0.1)
    for seed in range(8):
        left_crop, right_crop, ground_truth, _ = crops._sample_crop(
            pair, (96, 48), settings, np.random.default_rng(seed)
        )
        y, x = np.indices((48, 96), np.float32)
        warped_right = cv2.remap(right_crop, x - np.nan_to_num(ground_truth[..., 0]), y, cv2.INTER_LINEAR)
        assert np.median(np.abs(warped_right - left_crop)[:, 24:-8]) < 0.003


@pytest.mark.parametrize("name", ["gc-net", "psmnet", "mcua", "stereonet", "iresnet", "pasmnet", "luo"])
def test_network_accepts_any_image_size(name):
    model = build_untrained_model(name, **({"widths": [4, 4]} if name == "luo" else {"width": 4, "levels": 32}))
    grey = make_shifted_pair(shape=(100, 130))
    for views in (grey, [np.dstack([image[:77, :101]] * 3) for image in grey]):
        result = match(*views, inference.LearnedMatcher(model))
        assert result.disparity.shape == result.confidence.shape == views[0].shape[:2]
        assert np.isfinite(result.disparity).mean() > 0.5


@pytest.mark.parametrize(
    ("matcher", "cause"),
    [
        ("psmnet", "no weights; train it with `pc3d train psmnet"),
        ("lidar-street", "this is a segmentation model"),
        ("laf-net", "confidence network"),
        ("best", "no matcher 'best'"),
    ],
)
def test_match_rejects_non_matcher_model(matcher, cause):
    with pytest.raises(InputError, match=cause):
        match(*make_shifted_pair(), matcher)


def test_match_rejects_input_over_memory_budget(monkeypatch):
    monkeypatch.setattr(inference, "get_default_budget", lambda: 10**8)
    with pytest.raises(pc3d.TooLargeError, match="need about"):
        match(*make_shifted_pair(), inference.LearnedMatcher(build_untrained_model("gc-net")))


def build_source_state_dict(model):
    """Rename the tensors with the importer's table; tools/benchmarks/psmnet.py checks that table."""

    class IdentityMapping(dict):
        def __missing__(self, key):
            return key

    state = {}
    for key, tensor in model.network.state_dict().items():
        if not key.endswith("tracked"):
            name = checkpoint_import._get_source_tensor(key, IdentityMapping())
            has_no_norm = key.rsplit(".", 2)[0] + ".norm.weight" not in model.network.state_dict()
            state["module." + (name.replace(".0.weight", ".weight") if has_no_norm else name)] = tensor
    return state


def test_psmnet_import_checks_known_disparity(command, tmp_path, monkeypatch):
    model = build_untrained_model("psmnet")
    torch.save({"state_dict": build_source_state_dict(model)}, tmp_path / "a.tar")
    monkeypatch.setattr(checkpoint_import, "_TEST_SHIFT", 95.5 * 1.17 // 1)
    monkeypatch.setattr(checkpoint_import, "_measure_test_shift", lambda model: 95.5 * model.network.scale)
    arguments = "import", tmp_path / "a.tar", "-o", tmp_path / "a.safetensors"
    with pytest.warns(UserWarning, match="--scale"):
        nets.import_psmnet(tmp_path / "a.tar")
    with pytest.warns(UserWarning, match="--scale"):
        assert StereoModel.load(tmp_path / "a.tar", "matcher").card.network.name == "psmnet"
    assert command(*arguments, "--scale", 1.17).errors == []
    imported = StereoModel.load(tmp_path / "a.safetensors")
    assert (imported.card.network.align_corners, imported.card.network.scale) == (True, 1.17)
    torch.testing.assert_close(imported.network.state_dict(), model.network.state_dict())


def test_accurate_matches_in_strips_and_as_pipeline_cost(monkeypatch):
    views = [cv2.GaussianBlur(image, (0, 0), 0.7) for image in add_box(*make_shifted_pair())]
    expected = match(*views, "accurate")
    assert compute_inlier_fraction(expected.disparity[80:160, 130:210], 20) > 0.95
    assert expected.occluded[76:164, 110:118].mean() > 0.7
    assert np.median(reconstruct(*views, RIG, "accurate").xyz[:, 0]) == pytest.approx(5, abs=0.1)
    monkeypatch.setattr(selector, "_STRIP_PIXELS", 1)
    stacked_views = [np.vstack([image, image]) for image in views]
    assert np.nanmedian(abs(match(*stacked_views, "accurate").disparity[240:] - expected.disparity)) < 0.02
    result = match(*views, classic.Pipeline(nets.LearnedCost("accurate")))
    assert np.nanmedian(result.disparity) == pytest.approx(8, abs=0.2)


def test_accurate_drops_textureless_sky():
    rng, views = np.random.default_rng(0), make_shifted_pair()
    for view in views:
        view[:80] = rng.normal(150, 2, (80, 320))
    assert reconstruct(*views, RIG, "accurate").pixels[:, 1].min() >= 78


def test_bundled_networks_improve_on_sgm_on_kitti_pair(data):
    root = data / "kitti2015/training"
    views = [root / f"image_{n}/000031_10.png" for n in (2, 3)]
    ground_truth = pc3d.stereo.read_map(root / "disp_noc_0/000031_10.png", "kitti")
    sgm_result, learned_result = match(*views, confidence="laf-net"), match(*views, "accurate")
    assert (
        DisparityScore.of(learned_result.disparity, ground_truth).d1
        < DisparityScore.of(sgm_result.disparity, ground_truth).d1
    )
    error_mask, valid_mask = (
        DisparityScore.compute_errors(sgm_result.disparity, ground_truth) > 3,
        np.isfinite(ground_truth),
    )
    areas = [
        compute_sparsification_auc(confidence[valid_mask], error_mask)[0]
        for confidence in (sgm_result.probability, sgm_result.confidence)
    ]
    assert areas[0] < areas[1]
    rig = pc3d.stereo.Rig.load(root / "calib_cam_to_cam/000031.txt")
    assert pc3d.stereo.lift(sgm_result, views[0], rig).dropped["doubted"] > 0
