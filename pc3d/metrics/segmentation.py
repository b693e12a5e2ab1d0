"""Scores of a segmentation, from one confusion matrix pooled over every point."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pc3d.core.errors import InputError

# How a class with no ground truth points enters the mean IoU. "zero-if-predicted" is nuScenes' convention.
AbsentClassPolicy = Literal["zero", "skip", "zero-if-predicted"]


@dataclass(frozen=True, eq=False)
class Confusion:
    """A (C, C + 1) int64 matrix `counts[true, predicted]`, whose last column is for unlabelled predictions.

    Points whose ground truth is -1 are not counted. An unlabelled prediction is a false negative of its
    true class, and a false positive of no class.
    """

    classes: tuple[str, ...]
    counts: np.ndarray

    @classmethod
    def empty(cls, classes: tuple[str, ...]) -> Confusion:
        """Return a zero matrix for the class names in `classes`."""
        return cls(classes, np.zeros((len(classes), len(classes) + 1), np.int64))

    def add(self, ground_truth: np.ndarray, predicted: np.ndarray) -> None:
        """Add points to the matrix. Both arguments are (N,) class indices, or -1."""
        class_count = len(self.classes)
        ground_truth, predicted = np.asarray(ground_truth, np.int64), np.asarray(predicted, np.int64)
        if ground_truth.shape != predicted.shape:
            raise InputError(f"{predicted.size} predictions for {ground_truth.size} points; pass one per point")
        if any(((labels < -1) | (labels >= class_count)).any() for labels in (ground_truth, predicted)):
            raise InputError(f"a label is not one of {class_count} class indices or -1; map codes first")
        flat_indices = (ground_truth + 1) * (class_count + 1) + np.where(predicted < 0, class_count, predicted)
        counts = np.bincount(flat_indices.ravel(), minlength=(class_count + 1) ** 2)
        self.counts[:] += counts.reshape(class_count + 1, -1)[1:]

    @property
    def points(self) -> np.ndarray:
        """The (C,) number of ground truth points of each class."""
        return self.counts.sum(axis=1)

    @property
    def accuracy(self) -> float:
        """The fraction of points that are predicted correctly."""
        return float(np.trace(self.counts) / max(self.counts.sum(), 1))

    @property
    def accuracy_excluding_unlabelled(self) -> float:
        """The accuracy without unlabelled predictions, as SemanticKITTI's evaluator defines it."""
        return float(np.trace(self.counts) / max(self.counts[:, :-1].sum(), 1))

    @property
    def iou(self) -> dict[str, float | None]:
        """The intersection over union by class name; None for a class with no ground truth points."""
        true_positives = np.diagonal(self.counts)
        return self._divide_by_class(true_positives, self.points + self.counts[:, :-1].sum(axis=0) - true_positives)

    @property
    def recall(self) -> dict[str, float | None]:
        """The recall by class name; None for a class with no ground truth points."""
        return self._divide_by_class(np.diagonal(self.counts), self.points)

    @property
    def mean_class_accuracy(self) -> float:
        """The mean recall of the classes that have ground truth points."""
        return _compute_mean([value for value in self.recall.values() if value is not None])

    def miou(self, absent: AbsentClassPolicy = "skip", classes: tuple[str, ...] | None = None) -> float:
        """Return the mean IoU over `classes`, by default over all classes."""
        iou = self.compute_iou(absent)
        values = [iou[name] for name in classes or self.classes]
        return _compute_mean([value or 0.0 for value in values if value is not None or absent == "zero"])

    def compute_iou(self, absent: AbsentClassPolicy) -> dict[str, float | None]:
        """Return `iou`, with 0 for a class that has only false positives if `absent` is "zero-if-predicted"."""
        has_iou = self.counts[:, :-1].any(axis=0) & (absent == "zero-if-predicted")
        rows = zip(self.iou.items(), has_iou, strict=True)
        return {name: (value or 0.0) if is_defined else value for (name, value), is_defined in rows}

    @property
    def frequency_weighted_iou(self) -> float:
        """The mean IoU with each class weighted by its number of ground truth points."""
        return float(self.points @ [value or 0.0 for value in self.iou.values()] / max(self.points.sum(), 1))

    def _divide_by_class(self, true_positives: np.ndarray, totals: np.ndarray) -> dict[str, float | None]:
        rows = zip(self.classes, true_positives, totals, self.points, strict=True)
        return {name: float(count / total) if support else None for name, count, total, support in rows}


def _compute_mean(values: list[float]) -> float:
    return sum(values) / max(len(values), 1)
