"""The input of every viewer: a sample of a cloud's points, and their colour modes."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pc3d.core.classes import ClassSet, PointClass
from pc3d.core.cloud import PointCloud, Segmentation
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_input_file
from pc3d.io.streaming.sampling import read_sample
from pc3d.view import rendering
from pc3d.view.captions import get_display_colours
from pc3d.view.labels import build_display_classes, compare_with_ground_truth

MAX_POINTS = 1_000_000
_ERROR_CLASSES = ClassSet(
    (
        PointClass("right", (70, 160, 110)),
        PointClass("wrong", (255, 40, 40)),
        PointClass("no ground_truth", (90, 90, 100)),
    )
)


@dataclass(frozen=True, eq=False)
class Display:
    """A sample of a cloud, ready to draw. Create one with `Display.of` or `Display.read`.

    Attributes:
        cloud: The N finite points that are shown.
        point_count: The number of points before sampling.
        result: The labels of `cloud`. Its confidence is NaN if the file stores none.
        counts: The number of points by class name, before sampling.
        errors: Whether each label matches the ground truth, if that was given.
    """

    title: str
    cloud: PointCloud
    point_count: int
    result: Segmentation | None = None
    counts: dict[str, int] = field(default_factory=dict)
    errors: Segmentation | None = None

    @classmethod
    def of(
        cls,
        cloud: PointCloud,
        result: Segmentation | None = None,
        ground_truth: np.ndarray | None = None,
        title: str = "",
        max_points: int = MAX_POINTS,
    ) -> Display:
        """Sample a cloud in memory. `ground_truth` holds (N,) indices into the classes of `result`, or -1."""
        for name, labels in {"result": result, "ground_truth": ground_truth}.items():
            if labels is not None and len(labels) != len(cloud):
                raise InputError(f"`{name}` has {len(labels):,} labels for {len(cloud):,} points; pass one per point")
        indices = np.flatnonzero(np.isfinite(cloud.xyz).all(axis=1))
        if len(indices) > max_points:
            indices = np.sort(np.random.default_rng(0).choice(indices, max_points, replace=False))
        if result is None:
            return cls(title, cloud[indices], len(cloud))
        errors = None
        if ground_truth is not None:
            errors = _build_error_classes(result.labels[indices] == ground_truth[indices], ground_truth[indices] >= 0)
        return cls(title, cloud[indices], len(cloud), result[indices], result.counts(), errors)

    @classmethod
    def read(
        cls,
        path: AnyPath,
        ground_truth: AnyPath | None = None,
        max_points: int = MAX_POINTS,
        units: str | None = None,
        columns: str | None = None,
    ) -> Display:
        """Sample a file of any size. `ground_truth` is a file with the true labels of the same rows."""
        sample = read_sample(path, max_points, units, columns)
        is_finite = np.isfinite(sample.cloud.xyz).all(axis=1)
        cloud, title = sample.cloud[is_finite], Path(path).name
        if cloud.labels is None:
            if ground_truth is not None:
                raise InputError(f"{path}: no labels to compare with the ground truth; run pc3d segment first")
            return cls(title, cloud, sample.point_count)
        classes = build_display_classes(sample)
        confidence = np.full(len(is_finite), np.nan) if sample.confidence is None else sample.confidence
        result = Segmentation(classes.get_class_indices(sample.labels), confidence, classes.class_set)
        errors = None
        if ground_truth is not None:
            errors = _build_error_classes(*compare_with_ground_truth(sample, result, check_input_file(ground_truth)))[
                is_finite
            ]
        return cls(title, cloud, sample.point_count, result[is_finite], classes.count_rows(sample), errors)

    def compute_colour_modes(self) -> dict[str, np.ndarray]:
        """Return (N, 3) uint8 RGB colours for each available colour mode. The first is the default."""
        cloud, result, modes = self.cloud, self.result, dict[str, np.ndarray]()
        if self.errors is not None:
            modes["error"] = _ERROR_CLASSES.get_colours(self.errors.labels)
        if result is not None:
            modes["label"] = get_display_colours(result.class_set, result.labels)
        if cloud.rgb is not None:
            modes["rgb"] = cloud.rgb
        modes["height"] = rendering.apply_colour_map(cloud.xyz[:, 2])
        if result is not None and np.isfinite(result.confidence).any():
            modes["confidence"] = rendering.apply_colour_map(result.confidence, (0, 1), cv2.COLORMAP_PLASMA)
        if cloud.intensity is not None:
            modes["intensity"] = rendering.apply_colour_map(cloud.intensity, None, cv2.COLORMAP_BONE)
        return modes

    def resolve_colour_mode(self, colour: str | None) -> str:
        """Return `colour` if that mode is available, or the default mode if it is None."""
        mode_names = list(self.compute_colour_modes())
        if colour is not None and colour not in mode_names:
            raise InputError(
                f"{self.title or 'the cloud'} cannot be coloured by {colour!r}; use "
                f"{', '.join(mode_names)}{'; error needs --truth' * (colour == 'error')}"
            )
        return colour or mode_names[0]

    def render(self, colour: str | None = None, **render_options: Any) -> np.ndarray:
        """Return an (H, W, 3) uint8 RGB image. `render_options` are passed to `pc3d.view.render`."""
        colour = self.resolve_colour_mode(colour)
        cloud = replace(self.cloud, rgb=self.compute_colour_modes()[colour])
        result = {"label": self.result, "error": self.errors}.get(colour)
        return rendering.render(cloud, result, title=f"{self.title}, by {colour}", **render_options)


def _build_error_classes(is_correct: np.ndarray, has_ground_truth: np.ndarray) -> Segmentation:
    return Segmentation(np.where(has_ground_truth, ~is_correct, 2), np.ones(len(is_correct)), _ERROR_CLASSES)
