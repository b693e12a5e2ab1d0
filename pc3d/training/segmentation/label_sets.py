"""Set-valued labels, which say that a point belongs to one of several classes.

With C classes, labels 0 to C - 1 are the classes and label C + s is set s. Voxelization and augmentation
treat both alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pc3d.metrics import Confusion
from pc3d.metrics.segmentation import AbsentClassPolicy
from pc3d.models.model import SegmentationScore

type LabelSet = tuple[int, ...]  # sorted class indices


@dataclass(frozen=True)
class LabelSpace:
    """The classes of a model, followed by the distinct label sets of all its sources."""

    class_names: tuple[str, ...]
    label_sets: tuple[LabelSet, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        set_names = (" | ".join(self.class_names[index] for index in label_set) for label_set in self.label_sets)
        return (*self.class_names, *set_names)

    @cached_property
    def membership(self) -> np.ndarray:
        """The (C + S, C) bool matrix of the classes that each label allows."""
        class_indices = np.arange(len(self.class_names))
        return np.array([np.isin(class_indices, indices) for indices in (*class_indices, *self.label_sets)])

    def get_label_table(self, label_sets: tuple[LabelSet, ...]) -> tuple[int, ...]:
        """Return the label in this space of each label of a source that has `label_sets`."""
        class_count = len(self.class_names)
        return (*range(class_count), *(class_count + self.label_sets.index(label_set) for label_set in label_sets))

    def estimate_class_fractions(self, label_counts: np.ndarray) -> np.ndarray:
        """Return the (C + S, C) fraction of each label's points in each class, from the single-class counts."""
        counts = self.membership * (label_counts[: len(self.class_names)] + 1.0)
        return counts / counts.sum(axis=1, keepdims=True)

    def match_predictions(self, ground_truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the (N,) `predicted` classes, with each that `ground_truth` allows replaced by that label."""
        is_allowed = (ground_truth >= 0) & (predicted >= 0) & self.membership[ground_truth, predicted]
        return np.where(is_allowed, ground_truth, predicted)


@dataclass(frozen=True, eq=False)
class HeldOutConfusion(Confusion):
    """A confusion matrix whose rows after the first `class_count` are label sets.

    A prediction within a point's set is correct in the accuracy, and enters no class's IoU. One outside the
    set is an error, and a false positive of the predicted class.

    Attributes:
        by_source: the matrix of each source, if several are scored.
    """

    class_count: int
    by_source: Mapping[str, HeldOutConfusion] = field(default_factory=dict)

    def build_score(self, protocol: str) -> SegmentationScore:
        """Return the score for a model file, with the IoU of the classes only."""
        iou = dict(list(self.iou.items())[: self.class_count])
        return SegmentationScore(protocol=protocol, accuracy=self.accuracy, miou=self.miou(), iou=iou)

    def miou(self, absent: AbsentClassPolicy = "skip", classes: tuple[str, ...] | None = None) -> float:
        return super().miou(absent, classes or self.classes[: self.class_count])
