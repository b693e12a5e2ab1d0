from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pc3d
from pc3d.core.classes import SEMANTICKITTI
from pc3d.evaluation import evaluate
from pc3d.models import Model


@pytest.fixture(scope="module")
def segmenter():
    return pc3d.Segmenter.load("lidar-street", device="cpu")


@pytest.fixture(scope="module", params=["generated", "real"])
def points(request, scene):
    scan = scene.scan
    if request.param == "real":
        scan = pc3d.read(request.getfixturevalue("data") / "semantickitti/sequences/08/velodyne/000720.bin")
    return np.c_[scan.xyz, scan.intensity]


@pytest.fixture(scope="module")
def labels(segmenter, points):
    return segmenter(points).labels


def test_single_forward_pass_labels_every_point(segmenter, scene):
    forward_calls = []
    with segmenter.network.bottleneck.register_forward_hook(lambda *call: forward_calls.append(call)):
        result = segmenter(scene.scan)
    ground_truth = SEMANTICKITTI.from_codes(scene.scan.labels, "semantickitti")
    assert len(forward_calls) == 1
    assert result.classes == SEMANTICKITTI.names
    assert np.mean(result.labels == ground_truth) > 0.75
    assert ((result.confidence > 1 / 19) & (result.confidence <= 1)).all()
    assert (
        result.confidence[result.labels == ground_truth].mean()
        > result.confidence[result.labels != ground_truth].mean()
    )


def test_labels_are_deterministic_across_threads_and_input_types(segmenter, points, labels):
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(segmenter, [points, torch.from_numpy(points)]):
            np.testing.assert_array_equal(result.labels, labels)


def test_labels_are_invariant_to_order_and_duplication(segmenter, points, labels):
    order = np.random.default_rng(0).permutation(len(points))
    assert np.mean(segmenter(points[order]).labels == labels[order]) > 0.99
    assert np.mean(segmenter(np.vstack([points, points])).labels == np.tile(labels, 2)) > 0.99


def test_labels_are_invariant_to_translation_and_outlier(segmenter, points, labels):
    translated = points + np.array([612_345.678, 5_432_109.87, 321.5, 0])
    assert np.mean(segmenter(translated).labels == labels) > 0.95
    assert np.mean(segmenter(np.vstack([[3e5, 0, 0, 0], points])).labels[1:] == labels) > 0.95


def test_missing_or_invalid_intensity_is_ignored(segmenter, points, labels, caplog):
    expected = segmenter(points[:, :3]).labels
    assert np.mean(expected == labels) > 0.8
    np.testing.assert_array_equal(segmenter(points * [1, 1, 1, 0]).labels, expected)
    np.testing.assert_array_equal(segmenter(points * [1, 1, 1, 255]).labels, expected)
    assert len(caplog.messages) == 1
    assert "without its intensity" in caplog.messages[0]


def test_non_finite_points_are_unlabelled_and_keep_their_index(segmenter, points):
    invalid_mask = np.random.default_rng(0).random(len(points)) < 0.3
    invalid_mask[:2] = True
    corrupted = points.copy()
    corrupted[2:, 1][invalid_mask[2:]], corrupted[0, 2], corrupted[1, 3] = np.nan, -np.inf, np.inf
    result = segmenter(corrupted)
    assert result.unusable == invalid_mask.sum()
    assert (result.labels[invalid_mask] == -1).all()
    assert (result.confidence[invalid_mask] == 0).all()
    np.testing.assert_array_equal(result.labels[~invalid_mask], segmenter(points[~invalid_mask]).labels)


@pytest.mark.parametrize("point_count", [0, 1, 15, 17, 255, 45_055])
def test_segmenter_accepts_any_point_count(segmenter, points, point_count):
    result = segmenter(np.random.default_rng(0).permutation(points)[:point_count])
    assert (len(result), result.unusable) == (point_count, 0)
    assert np.isfinite(result.confidence).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "xyz",
    [
        np.ones((50_000, 3)),
        np.vstack([np.ones((999, 3)), [3e5, 0, 0]]),
        np.array([[0, 0, 0], [1e300, -1e300, 1e300], [1, 1, 1]]),
        np.full((5, 3), np.nan),
    ],
)
def test_degenerate_cloud_gives_finite_confidence(segmenter, xyz):
    result = segmenter(xyz)
    np.testing.assert_array_equal(result.labels >= 0, np.isfinite(xyz[:, 0]))
    assert np.isfinite(result.confidence).all()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda xyz: xyz * 1000, "millimetres"),
        (lambda xyz: xyz * 100, "centimetres"),
        (lambda xyz: xyz / 100, "only .* m across"),
        (lambda xyz: np.vstack([xyz / 100, xyz[::50]]), "only .* m across"),
        (lambda xyz: xyz[:, [1, 2, 0]], "z is up"),
        (lambda xyz: np.float32(xyz + np.array([6e5, 4.8e6, 0])), "float32"),
    ],
)
def test_out_of_domain_cloud_is_rejected(segmenter, points, transform, message):
    xyz = transform(points[:, :3])
    with pytest.raises(pc3d.OutOfDomainError, match=message):
        segmenter(xyz)
    assert segmenter(xyz, force=True).unusable == 0


def test_domain_error_suggests_matching_bundled_model(segmenter, data, scene):
    for tile in [*data.glob("formats/las/test_data*"), data / "formats/las/autzen_trim.laz"]:
        with pytest.raises(pc3d.OutOfDomainError, match=f"{tile.name}.*airborne.*lidar-aerial"):
            segmenter(pc3d.read(tile))
    with pytest.raises(pc3d.OutOfDomainError, match="lidar-street"):
        pc3d.Segmenter.load("lidar-aerial")(scene.scan)


def test_votes_average_different_random_samples(segmenter, scene):
    single_vote, three_votes = segmenter(scene.scan[::4]), segmenter(scene.scan[::4], votes=3)
    assert 0.8 < np.mean(single_vote.labels == three_votes.labels) < 1
    assert three_votes.confidence.max() <= 1


def test_crop_inference_covers_every_point(segmenter, scene):
    card = segmenter.card
    settings = card.preprocessing.model_copy(update={"crop_points": 8000})
    crop_segmenter = pc3d.Segmenter(Model(card.model_copy(update={"preprocessing": settings}), segmenter.network))
    sizes = []
    with crop_segmenter.network.stem.register_forward_hook(lambda module, args, output: sizes.append(len(output))):
        result = crop_segmenter(scene.scan[::5])
    assert set(sizes) == {8000}
    assert np.mean(result.labels == segmenter(scene.scan[::5]).labels) > 0.8


@pytest.mark.parametrize("invalid_input", [np.zeros((4, 5)), np.zeros(3), "scan.bin"])
def test_invalid_array_is_rejected(segmenter, invalid_input):
    with pytest.raises(pc3d.InputError, match="rows of x y z"):
        segmenter(invalid_input)


def test_colour_model_rejects_cloud_without_colour(scene):
    with pytest.raises(pc3d.InputError, match="no colour"):
        pc3d.Segmenter.load("stereo-street")(scene.scan)


@pytest.mark.parametrize(
    ("dataset", "model", "min_accuracy"),
    [("semantickitti", "lidar-street", 0.78), ("kitti2015-semantics", "stereo-street", 0.88)],
)
def test_bundled_model_reaches_min_validation_accuracy(data, dataset, model, min_accuracy):
    assert evaluate(dataset, data, model=model).accuracy > min_accuracy


@pytest.mark.parametrize("slope", [0, 0.4])
def test_aerial_model_is_accurate_on_sloped_validation_tile(data, slope):
    tile = pc3d.read(next(data.glob("formats/las/*77060_627755*")))
    tile.xyz[:, 2] += slope * (tile.xyz[:, 0] - tile.xyz[0, 0])
    assert np.mean(pc3d.Segmenter.load("lidar-aerial")(tile).labels + 1 == tile.labels) > 0.9
