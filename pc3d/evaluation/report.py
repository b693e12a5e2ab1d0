"""Segmentation metrics, with the protocol that is needed to compare them."""

from pc3d.core.settings import Settings, Text
from pc3d.datasets import Dataset
from pc3d.evaluation.scoring import MetricAccumulator
from pc3d.metrics import Confusion

_CONVENTIONS = {
    "zero": "a class with no true points counts as 0 in the mean",
    "skip": "a class with no true points is left out of the mean",
    "zero-if-predicted": "a class with no true points counts as 0 in the mean if it is predicted, and else is left out",
}


class SegmentationMetrics(Settings):
    """Fractions from one pooled confusion matrix.

    A class with no ground truth points has no IoU, except on nuScenes, where it has 0 if it is predicted.
    """

    points: int
    accuracy: float
    miou: float
    frequency_weighted_iou: float | None = None  # None only in a report that an earlier version saved
    mean_class_accuracy: float
    groups: dict[str, float]
    iou: dict[str, float | None]

    @classmethod
    def from_confusion(cls, confusion: Confusion, dataset: Dataset) -> SegmentationMetrics:
        """Compute the metrics under the conventions of `dataset`."""
        policy = dataset.absent_class_policy
        return cls(
            points=confusion.points.sum(),
            accuracy=confusion.accuracy_excluding_unlabelled if dataset.excludes_unlabelled else confusion.accuracy,
            miou=confusion.miou(policy),
            frequency_weighted_iou=confusion.frequency_weighted_iou,
            mean_class_accuracy=confusion.mean_class_accuracy,
            groups={name: confusion.miou(policy, classes) for name, classes in dataset.class_groups.items()},
            iou=confusion.compute_iou(policy),
        )


class SegmentationReport(SegmentationMetrics):
    """The metrics over all points, and their protocol.

    Attributes:
        trained_on_clouds: The number of clouds that the model is known to have been trained on.
        result_clouds: The number of clouds whose labels pc3d wrote, whether corrected or not.
        official_clouds: The size of the whole split, if it is known.
        votes: The number of passes averaged; None for prediction files.
        pixels_kept: The fraction of the images' pixels that became points, for stereo.
        confusion: Counts by true and predicted class; the last column is for unlabelled predictions.
    """

    dataset: str
    split: Text
    predictor: Text
    votes: int | None
    convention: str
    clouds: int
    trained_on_clouds: int
    result_clouds: int
    official_clouds: int | None
    pixels_kept: float | None
    by_range: dict[str, SegmentationMetrics]
    confusion: list[list[int]]

    @classmethod
    def from_accumulator(
        cls, accumulator: MetricAccumulator, name: str, dataset: Dataset, split: str, predictor: str, votes: int | None
    ) -> SegmentationReport:
        by_range = {
            range_name: SegmentationMetrics.from_confusion(confusion, dataset)
            for range_name, confusion in accumulator.by_range.items()
            if confusion.points.any()
        }
        ignored_codes = ", ".join(map(str, accumulator.ignored_codes))
        exclusion = f" but those of code {ignored_codes}" if ignored_codes else ""
        return cls(
            **dict(SegmentationMetrics.from_confusion(accumulator.overall, dataset)),
            dataset=name,
            split=split,
            predictor=predictor,
            votes=votes,
            convention=f"every raw point{exclusion}, pooled; {_CONVENTIONS[dataset.absent_class_policy]}",
            clouds=accumulator.cloud_count,
            trained_on_clouds=accumulator.trained_on_count,
            result_clouds=accumulator.result_count,
            official_clouds=dataset.split_sizes.get(split),
            pixels_kept=accumulator.point_count / accumulator.pixel_count if accumulator.pixel_count else None,
            by_range=by_range,
            confusion=accumulator.overall.counts.tolist(),
        )

    @property
    def protocol(self) -> str:
        """One sentence to quote with the metrics."""
        clouds = f"{self.clouds:,} cloud{'s' * (self.clouds != 1)}"
        if self.official_clouds and self.clouds < self.official_clouds:
            clouds += f" of {self.official_clouds:,}: a subset, not comparable with published scores"
        if self.trained_on_clouds:
            clouds += f", {self.trained_on_clouds:,} of them in the model's training data"
        if self.result_clouds:
            clouds += f", {self.result_clouds:,} with a pc3d result for truth, unless corrected"
        votes = {None: "prediction files", 1: "single pass"}.get(self.votes, f"{self.votes} votes")
        return f"{self.dataset}, split {self.split} ({clouds}); {votes}; {self.convention}"
