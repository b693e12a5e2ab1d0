"""Training on several sources: class mappings, label sets, and per-source directories."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

import pc3d
from pc3d.core.classes import SEMANTICKITTI
from pc3d.models import Model
from pc3d.training import Recipe, train
from pc3d.training.segmentation.label_sets import HeldOutConfusion, LabelSpace
from pc3d.training.segmentation.losses import Targets, compute_lovasz_loss, compute_segmentation_loss
from pc3d.training.segmentation.task import build_segmentation_task
from tests.helpers import datasets as dataset_files
from tests.helpers.benchmark_layouts import write_dales

SPACE = LabelSpace(("ground", "roof", "wire"), ((1, 2),))
MEMBERSHIP = torch.tensor(SPACE.membership)
CLASS_NAMES = "data.names={2: ground, 6: roof, 14: wire}"
# No point is labelled "roof": it is the only class that both sets allow.
SOURCES = {
    "north": {"dataset": "folder", "directory": "north", "mapping": {1: ["roof", "wire"]}},
    "south": {"dataset": "folder", "directory": "south", "mapping": {1: ["ground", "roof"], 20: "ground", 30: "wire"}},
}


def make_coloured_cloud(seed, codes):
    cloud = dataset_files.make_custom_cloud(seed, codes)
    return replace(cloud, rgb=np.repeat(200 * np.eye(3, dtype=np.uint8), [2400, 600, 200], axis=0))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The codes of ground, roof and wire differ between the directories."""
    root = tmp_path_factory.mktemp("sources")
    for name, codes in {"north": (2, 1, 14), "south": (20, 1, 30)}.items():
        for seed in range(2):
            pc3d.write(root / name / f"tile{seed}.ply", make_coloured_cloud(seed, codes))
    return root


def load_recipe(*overrides, sources=SOURCES):
    defaults = [CLASS_NAMES, "preprocessing={grid_size: 0.4, features: [height]}"]
    sources_override = f"data.sources={yaml.safe_dump(sources, sort_keys=False, default_flow_style=True)}"
    return Recipe.load("own-data", [*dataset_files.TINY_OVERRIDES, *defaults, sources_override, *overrides])


def build_task(data, cache, *overrides, sources=SOURCES):
    return build_segmentation_task(load_recipe(*overrides, sources=sources), data, cache, lambda *progress: None)


def test_label_sets_teach_their_intersection(data, tmp_path):
    hold_outs = [f"data.sources.{name}.hold_out=[tile1.ply]" for name in SOURCES]
    overrides = [
        "training.steps=25",
        "training.validations=1",
        "augmentation={}",
        "preprocessing={grid_size: 1, features: [rgb]}",
        *hold_outs,
    ]
    recipe = load_recipe(*overrides)
    run = train(recipe, data, tmp_path)
    segmenter, cloud = pc3d.Segmenter.load(run.best), make_coloured_cloud(99, codes=(0, 1, 2))
    predicted = segmenter(cloud).labels
    assert segmenter.classes == SPACE.class_names
    for label in range(3):
        assert np.mean(predicted[cloud.labels == label] == label) > 0.9

    scores = Model.load(run.best).card.scores
    assert [score.protocol.split(" held-out")[0] for score in scores] == ["2", "north: 1", "south: 1"]
    assert (list(scores[0].iou), scores[0].iou["roof"]) == (["ground", "roof", "wire"], None)
    assert scores[0].accuracy > 0.95
    assert Recipe.load(run.recipe_path).data.sources == recipe.data.sources
    train(recipe, data, tmp_path, resume=True)
    with pytest.raises(pc3d.InputError, match=r"data\.sources\.south\.mapping\.1 "):
        train(load_recipe(*overrides, "data.sources.south.mapping.1=roof"), data, tmp_path, resume=True)


def test_loss_is_weighted_marginal_likelihood():
    logits = torch.tensor([[0.5, 0.2, 0.3]] * 3).log().requires_grad_()
    targets, label_weights = Targets(torch.tensor([1, 3, -1]), torch.ones(3)), torch.tensor([1.0, 2, 3, 4])
    loss = compute_segmentation_loss(logits, targets, label_weights, 0, MEMBERSHIP)
    assert loss.item() == pytest.approx(-(2 * np.log(0.2) + 4 * np.log(0.2 + 0.3)) / 2)
    loss.backward()
    assert logits.grad[1].sign().tolist() == [1, -1, -1]
    assert not logits.grad[2].any()


def test_loss_without_set_labels_equals_cross_entropy():
    logits = 50 * torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    targets, weights = Targets(torch.arange(40) % 4 - 1, torch.arange(40.0) + 1), torch.tensor([1.0, 2, 3, 4])
    expected = compute_segmentation_loss(logits, targets, weights[:3], 1)
    torch.testing.assert_close(compute_segmentation_loss(logits, targets, weights, 1, MEMBERSHIP), expected)


def test_lovasz_loss_and_score_count_only_predictions_outside_the_set():
    ground_truth, predicted = np.array([0, 0, 1, 1, 3, 3, 3]), np.array([0, 0, 1, 2, 1, 2, 0])
    confusion = HeldOutConfusion(SPACE.names, np.zeros((4, 5), np.int64), 3)
    confusion.add(ground_truth, SPACE.match_predictions(ground_truth, predicted))
    assert confusion.build_score("").iou == {"ground": 2 / 3, "roof": 1 / 2, "wire": None}
    assert (confusion.accuracy, confusion.miou()) == pytest.approx((5 / 7, 7 / 12))
    probabilities, labels = torch.eye(3)[predicted], torch.tensor(ground_truth)
    assert compute_lovasz_loss(probabilities, labels, MEMBERSHIP).item() == pytest.approx(1 - 7 / 12)
    assert compute_lovasz_loss(probabilities[4:], labels[4:], MEMBERSHIP) == 0


def test_sources_keep_their_label_sets_weights_and_cache_entries(data, tmp_path):
    task = build_task(data, tmp_path, "data.sources.south.weight=3", "augmentation={}", "training.crops=1")
    assert task.label_space.names[3:] == ("ground | roof", "roof | wire")
    batches = task.build_dataset()
    assert [batches[index][1].labels.max().item() for index in range(4)] == [3, 4, 3, 3]
    assert task.label_weights @ task.label_counts == pytest.approx(task.label_counts.sum())
    assert task.class_weights[0] < task.label_weights[3] < task.class_weights[1]
    assert "Codes of south: 2,20 -> ground; 6 -> roof; 14,30 -> wire; 1 -> ground | roof." in task.iterate_summary()
    north_task = build_task(data, tmp_path, "data.sources.south=0")
    assert north_task.sources["north"][0].stem == task.sources["north"][0].stem


def test_only_single_class_points_of_enabled_sources_are_pasted(data, tmp_path):
    overrides = ["augmentation.paste=1", "augmentation.paste_classes=[roof, wire]"]
    for source_overrides, cloud_count in [([], 2), (["data.sources.south.paste=true"], 4)]:
        batches = build_task(data, tmp_path, *overrides, *source_overrides).build_dataset()
        assert [(label, len(clouds)) for label, clouds in batches.instance_sources] == [(2, cloud_count)]


def test_model_labelled_results_match_by_name_and_are_not_scored(tmp_path):
    kitti = dataset_files.write_semantickitti(tmp_path / "kitti", sequences=[0], frames=1)
    labels = [SEMANTICKITTI.names.index("car"), SEMANTICKITTI.names.index("building"), -1]
    cloud = dataset_files.make_custom_cloud(0)[::8]
    result = replace(pc3d.Segmenter.load("lidar-street")(cloud, force=True), labels=np.repeat(labels, [300, 75, 25]))
    for index in range(5):
        pc3d.write(tmp_path / f"labelled/tile{index}.ply", cloud, result)
    labelled = {"dataset": "folder", "directory": "../labelled", "model_labelled": True}
    overrides = ["data.names={}", "preprocessing.grid_size=0.02"]
    sources = {"semantickitti": 1, "labelled": labelled}
    task = build_task(kitti, tmp_path / "cache", *overrides, "data.ignore=[0]", sources=sources)  # 0 is no class index
    counts = task.sources["labelled"][0].class_counts
    assert (counts[labels[0]], counts[labels[1]], sum(counts)) == (300, 75, 375)
    assert "labelled, split all, 5 clouds, model-labelled" in task.card.trained_on
    for hold_out, cloud_count in [("null", 5), ("[tile0.ply]", 4)]:
        task = build_task(
            kitti, tmp_path / "cache", *overrides, f"data.hold_out={hold_out}", sources={"labelled": labelled}
        )
        assert (task.held_out, len(task.sources["labelled"])) == ([], cloud_count)


def test_benchmark_classes_map_by_name_and_by_code(data, tmp_path):
    rooms = dataset_files.write_s3dis(tmp_path / "rooms")
    sources = {"north": SOURCES["north"], "s3dis": {"directory": str(rooms), "split": "area-1"}}
    with pytest.raises(pc3d.InputError, match="s3dis: the model has no class for its classes ceiling, floor, wall"):
        build_task(data, tmp_path / "cache", sources=sources)
    mapping = {0: ["roof", "wire"]} | dict.fromkeys(pc3d.core.classes.S3DIS.names) | {"floor": "ground"}
    sources["s3dis"]["mapping"] = mapping
    (room,) = build_task(data, tmp_path / "cache", sources=sources).sources["s3dis"]
    crop = room.read_crop(np.zeros(3), room.size)
    heights = crop.xyz[:, 2] + crop.origin[2]
    assert set(crop.labels) == {-1, 0, 3}
    assert heights[crop.labels == 0].max() < 0.3
    assert heights[crop.labels == 3].min() > 2.7
    with pytest.raises(pc3d.InputError, match="s3dis has no code 13"):
        build_task(data, tmp_path / "cache", "data.sources.s3dis.mapping.13=roof", sources=sources)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sources.south.mapping.1=[ground, roofs]", "1 maps to 'roofs', which is not a class of the model; use 'roof'"),
        ("sources.south.mapping={1: roof}", r"south: the model has no class for its codes 20, 30, as in .*tile0\.ply"),
        ("sources.south.mapping.tree=roof", "the source has no class 'tree'; use a code"),
        ("sources.south.mapping.1=6", "1 maps to 6; give a class name"),
        ("sources.south.mapping={1.5: roof}", "neither a class name nor an integer code"),
        ("sources.south.mapping.-1=roof", "always means unlabelled"),
        ("sources.south.path=x", "data.sources.south is invalid: unknown key path; use one of weight, dataset"),
        ("sources.south=-1", "data.sources.south is invalid: Input should be greater"),
        ("sources.south.dataset=null", "data.sources.south.dataset: there is no data set 'south'"),
        ("sources.south.directory=east", "east: no such directory"),
        ("sources.south.hold_out=[x]", "data.sources.south.hold_out 'x' matches nothing"),
        ("sources.south={dataset: folder, model_labelled: true}", "but ground truth in data.sources.north"),
        ("sources.south={dataset: folder, model_labelled: true, hold_out: ['*']}", "never scored"),
        ("names={}", "data.sources.north has a mapping, so its codes do not define the model's classes"),
    ],
)
def test_invalid_source_is_rejected_before_caching(data, tmp_path, override, message):
    with pytest.raises(pc3d.InputError, match=message):
        build_task(data, tmp_path, f"data.{override}")
    assert not list(tmp_path.iterdir())


def test_files_with_teachers_are_not_scored_and_pass_on_licences(tmp_path):
    cloud = dataset_files.make_custom_cloud(0)[::8]
    result = replace(pc3d.Segmenter.load("lidar-street")(cloud, force=True), labels=np.arange(len(cloud)) % 2)
    pc3d.write(path := tmp_path / "data/real.ply", cloud, result)
    comment = b"comment pc3d model-labelled by teacher; licence: CC BY 4.0\nelement vertex"
    for index in range(5):
        path.with_stem(f"tile{index}").write_bytes(path.read_bytes().replace(b"element vertex", comment, 1))
    task = build_task(path.parent, tmp_path, "data.names={}", sources={"folder": 1})
    assert task.card.trained_on == "folder, split all, 6 clouds, partly model-labelled by teacher"
    assert (task.card.licence, task.held_out) == ("CC BY 4.0", [])
    task = build_task(
        path.parent, tmp_path, "data.names={}", "data.hold_out=[real.ply, tile0.ply]", sources={"folder": 1}
    )
    assert ([sample.name for sample in task.held_out], len(task.sources["folder"])) == (["real.ply"], 4)


def test_ignored_codes_apply_only_to_the_scheme_of_the_first_source(data, tmp_path):
    write_dales(tmp_path / "dales")
    dales = {"directory": str(tmp_path / "dales"), "mapping": dict.fromkeys(range(2, 9), "roof")}
    sources = {"north": {"dataset": "folder", "directory": "north"}, "dales": dales}
    task = build_task(data, tmp_path / "cache", "data.ignore=[1]", sources=sources)
    first_mapping, dales_mapping = task.mappings.values()
    assert (first_mapping.ignore, dales_mapping.ignore) == ((1,), ())
    assert all(cloud.class_counts[0] for cloud in task.sources["dales"])
