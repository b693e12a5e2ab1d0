import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import pc3d
from pc3d.metrics import Confusion


def build_confusion(class_count, *batches):
    confusion = Confusion.empty(tuple(map(str, range(class_count))))
    for ground_truth, predicted in batches:
        confusion.add(ground_truth, predicted)
    return confusion


@given(st.integers(2, 20), st.integers(0, 99))
def test_metrics_match_scikit_learn(class_count, seed):
    ground_truth, predicted = np.random.default_rng(seed).integers(class_count, size=(2, 1000))
    confusion = build_confusion(
        class_count, (ground_truth[:300], predicted[:300]), (ground_truth[300:], predicted[300:])
    )
    assert confusion.accuracy == pytest.approx(metrics.accuracy_score(ground_truth, predicted))
    assert confusion.miou() == pytest.approx(metrics.jaccard_score(ground_truth, predicted, average="macro"))
    balanced_accuracy = metrics.balanced_accuracy_score(ground_truth, predicted)
    assert confusion.mean_class_accuracy == pytest.approx(balanced_accuracy)


def test_miou_follows_absent_class_policy():
    confusion = build_confusion(6, ([0, 1, 2, 3], [0, 1, 2, 3]))
    assert list(confusion.iou.values()) == [1, 1, 1, 1, None, None]
    assert (confusion.miou("skip"), confusion.miou("zero")) == (1, pytest.approx(4 / 6))


def test_miou_pools_points_across_scans():
    large, small = ([0] * 9 + [1] * 9, [0] * 9 + [1] * 9), ([0, 1], [1, 0])
    assert build_confusion(2, large, small).miou() == pytest.approx(9 / 11)


def test_unlabelled_points_follow_semantickitti_convention():
    confusion = build_confusion(2, ([-1, 0, 0, 1], [1, 0, -1, 1]))
    assert confusion.iou == {"0": 0.5, "1": 1}
    assert (confusion.accuracy_excluding_unlabelled, confusion.accuracy) == (1, pytest.approx(2 / 3))


def test_out_of_range_class_index_raises():
    with pytest.raises(pc3d.InputError, match="map codes first"):
        build_confusion(19, ([40], [8]))
