"""The named matchers, and the classic pipeline's parts."""

import itertools
from functools import partial

import cv2
import numpy as np
import pytest

from pc3d import InputError
from pc3d.datasets.street import generate
from pc3d.metrics.disparity import DisparityScore, compute_sparsification_auc
from pc3d.stereo import Match, classic, match
from pc3d.stereo.classic import Pipeline
from pc3d.stereo.classic.aggregation import GreyViews
from pc3d.stereo.matching import volume_memory
from pc3d.stereo.matching.strips import split_into_strips
from tests.helpers.stereo_pairs import add_box, compute_inlier_fraction, make_shifted_pair

COST_NAMES = ["sad", "ssd", "ncc", "zncc", "rank", "census", "gradient"]
STEP_NAMES = ["box", "gaussian", "shiftable", "cross", "scanline", "semi_global"]


@pytest.fixture(scope="module")
def street_crop(scene):
    window = np.s_[170:330, 300:800]
    return scene.left[window], scene.right[window], scene.disparity[window]


@pytest.fixture(scope="module")
def small_street():
    scene = generate(1, (500, 160))
    return scene.left, scene.right, scene.disparity


@pytest.mark.parametrize("matcher", ["sgm", "sgm-fast", "slanted-plane", Pipeline()])
def test_matcher_returns_disparity_confidence_and_occlusions(matcher):
    result = match(*add_box(*make_shifted_pair()), matcher)
    assert compute_inlier_fraction(result.disparity[80:160, 130:210], 20) > 0.9
    assert compute_inlier_fraction(result.disparity[:60, 16:], 8) > 0.9
    assert result.occluded[76:164, 110:118].mean() > 0.7 > 0.02 > result.occluded[:60, 16:].mean()
    assert np.array_equal(np.isnan(result.disparity), np.isnan(result.confidence))
    assert 0 <= np.nanmin(result.confidence) <= np.nanmax(result.confidence) <= 1


def test_costs_match_reference_formulas():
    left, right = (image[:20, :40] // 8 for image in make_shifted_pair())
    left_patch, right_patch = left[8:13, 18:23].astype(float), right[8:13, 15:20].astype(float)
    darker_masks = left_patch < left_patch[2, 2], right_patch < right_patch[2, 2]
    expected = {
        "sad": np.abs(left_patch - right_patch).mean() / 40,
        "ssd": np.sqrt(np.mean((left_patch - right_patch) ** 2)) / 40,
        "ncc": min(
            1, 3 * np.linalg.norm(left_patch / np.linalg.norm(left_patch) - right_patch / np.linalg.norm(right_patch))
        ),
        "zncc": (1 - np.corrcoef(left_patch.ravel(), right_patch.ravel())[0, 1]) / 2,
        "census": np.sum(darker_masks[0] != darker_masks[1]) / 24,
    }
    for name, expected_cost in expected.items():
        volume = getattr(classic, name)(left, right, range(-2, 9), window=5)
        assert volume[5, 10, 20] == pytest.approx(expected_cost, abs=2e-3), name


@pytest.mark.parametrize("cost", COST_NAMES)
def test_cost_function_recovers_constant_disparity(cost):
    result = match(*make_shifted_pair(shape=(60, 160)), Pipeline(getattr(classic, cost), steps=()), 16)
    assert compute_inlier_fraction(result.disparity[:, 14:-4], 8) > 0.95


@pytest.mark.parametrize("step", STEP_NAMES)
def test_aggregation_step_reduces_d1_error(street_crop, step):
    def compute_d1(*steps):
        pipeline = Pipeline(partial(classic.census, window=5), steps, left_right=None, refinements=())
        return DisparityScore.of(match(*street_crop[:2], pipeline, 64).disparity, street_crop[2]).d1

    assert compute_d1(getattr(classic, step)) < compute_d1()


def test_across_disparities_blends_adjacent_costs():
    volume = np.random.default_rng(0).random((5, 2, 3), np.float32)
    padded = np.pad(volume, [(1, 1), (0, 0), (0, 0)], "edge")
    blended = classic.across_disparities(volume, GreyViews(None, None, range(5)), neighbour_weight=0.1)
    np.testing.assert_allclose(blended, 0.8 * volume + 0.1 * (padded[2:] + padded[:-2]), rtol=1e-5)


def test_scanline_matches_exhaustive_search():
    volume = np.random.default_rng(0).random((4, 1, 6), np.float32)

    def compute_path_cost(path):
        changes = np.abs(np.diff(path))
        return volume[path, 0, range(6)].sum() + 0.2 * np.sum(changes == 1) + 0.5 * np.sum(changes > 1)

    expected_path = min(itertools.product(range(4), repeat=6), key=compute_path_cost)
    optimised = classic.scanline(volume, GreyViews(None, None, range(4)), penalty_p1=0.2, penalty_p2=0.5)
    assert tuple(optimised.argmin(axis=0)[0]) == expected_path


def test_fill_distinguishes_occlusions_from_mismatches():
    disparity = np.full((30, 40), 20, np.float32)
    disparity[:, :10], disparity[10:20, 20:22] = 8, 3
    occluded = np.zeros(disparity.shape, bool)
    occluded[:, 10:14] = True
    disparity[occluded] = disparity[15, 22:26] = np.nan
    filled = classic.fill(Match(disparity, disparity * 0 + 1, occluded), occluded)
    assert (filled.disparity[5, 12], filled.disparity[15, 24]) == (8, 20)
    assert (filled.confidence[15, 24], filled.confidence[0, 0]) == (0, 1)


@pytest.mark.parametrize("name", ["median", "bilateral", "slanted_plane"])
def test_refinement_reduces_noise_and_preserves_edges(name):
    y, x = np.indices((120, 160), np.float32)
    ground_truth, image = np.where(x < 77, 10 + y / 20, 30), np.uint8(np.where(x < 77, 50, 200))
    noisy = np.float32(ground_truth + np.random.default_rng(0).normal(0, 0.3, ground_truth.shape))
    refined = getattr(classic, name)(Match(noisy, noisy * 0 + 0.1), image).disparity
    assert np.abs(refined - ground_truth).mean() < 0.5 * np.abs(noisy - ground_truth).mean()


@pytest.mark.parametrize("measure", classic.CONFIDENCE_MEASURES)
def test_confidence_measure_ranks_errors(small_street, measure):
    left, right, ground_truth = small_street
    noisy = cv2.add(right, np.random.default_rng(0).integers(0, 20, right.shape, np.uint8))
    pipeline = Pipeline(steps=(classic.box,), left_right=None, refinements=(), confidence=measure)
    result, valid_mask = match(left, noisy, pipeline, 64), np.isfinite(ground_truth)
    error_mask = ~(np.abs(result.disparity - ground_truth) <= 3)[valid_mask]
    auc, optimal_auc = compute_sparsification_auc(result.confidence[valid_mask], error_mask)
    assert 0.9 * optimal_auc < auc < 0.85 * error_mask.mean()


def test_strips_cover_each_row_once_and_clip_the_halo():
    strips, rows = split_into_strips(row_count=10, strip_height=4, halo=3), np.arange(10)
    assert [strip.rows_with_halo for strip in strips] == [slice(0, 7), slice(1, 10), slice(5, 10)]
    assert [strip.rows for strip in strips] == [slice(0, 4), slice(4, 8), slice(8, 10)]
    assert all(np.array_equal(rows[strip.rows_with_halo][strip.core_slice], rows[strip.rows]) for strip in strips)


def test_pipeline_recovers_disparity_in_strips(monkeypatch):
    monkeypatch.setattr(volume_memory, "MEMORY_BUDGET", 30 * 10**6)
    assert compute_inlier_fraction(match(*make_shifted_pair(), Pipeline(), 16).disparity[:, 14:], 8) > 0.98


def test_invalid_pipeline_options_raise_input_error():
    with pytest.raises(InputError, match="unknown confidence measure 'best'"):
        Pipeline(confidence="best")
    with pytest.raises(InputError, match="odd number of pixels, got 4"):
        match(*make_shifted_pair(), Pipeline(partial(classic.sad, window=4)))
