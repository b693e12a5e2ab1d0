"""KITTI's rules for scoring disparity."""

import numpy as np
import pytest

from pc3d import InputError
from pc3d.metrics.disparity import DisparityScore
from pc3d.stereo.disparity import fill_holes

NAN_ROW = [np.nan] * 5


def test_fill_holes_uses_smaller_disparity_and_nearest_row():
    disparity = np.array([NAN_ROW, [np.nan, 9, np.nan, 4, np.nan], NAN_ROW, [2, np.nan, 7, 7, 7], NAN_ROW])
    upper, lower = [9, 9, 4, 4, 4], [2, 2, 7, 7, 7]
    np.testing.assert_array_equal(fill_holes(disparity), [upper, upper, NAN_ROW, lower, lower])


def test_outlier_error_exceeds_3_px_and_5_percent():
    ground_truth = np.array([[10, 10, 100, 100, np.inf]])
    score = DisparityScore.of(np.array([[13, 14, 104, np.nan, 106]]), ground_truth, threshold=3)
    assert (score.d1, score.bad, score.density) == (0.25, 0.75, 0.75)


def test_score_addition_pools_pixels():
    exact_score = DisparityScore.of(np.ones((1, 15)), np.ones((1, 15)))
    missing_score = DisparityScore.of(np.array([NAN_ROW]), np.ones((1, 5)))
    assert (exact_score + missing_score).d1 == 0.25
    assert np.isnan(DisparityScore().d1)


def test_shape_mismatch_raises():
    with pytest.raises(InputError, match="the same size"):
        DisparityScore.of(np.ones((2, 3)), np.ones((3, 2)))
