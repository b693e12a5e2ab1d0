"""From stereo pairs to files: one labelled cloud per pair, or one fused map for a sequence.

Importing this module does not import torch, and neither does writing unlabelled pairs.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import pc3d
from pc3d.core.cloud import PointCloud, Segmentation
from pc3d.core.errors import InputError, OutOfDomainError, OutputError
from pc3d.core.files import AnyPath, check_output_path
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.stereo.io.disparity_io import check_disparity_path, render_disparity, write_disparity
from pc3d.stereo.reconstruction.reconstruction import StereoCloud

if TYPE_CHECKING:
    from pc3d.pipeline.manifest import OutputManifest
    from pc3d.stereo.mapping.fusion import StereoMap

PairPaths = tuple[Path, Path | None]
Reconstruct = Callable[[Path, Path | None], StereoCloud]


@dataclass
class CloudLabeller:
    """Labels clouds with a model that is loaded on first use.

    Attributes:
        model: None for no labels.
        on_unlabelled: receives the reason when a cloud is left unlabelled.
    """

    model: str | None
    device: str
    votes: int
    force: bool
    on_unlabelled: Callable[[InputError], object]

    @cached_property
    def segmenter(self) -> pc3d.Segmenter | None:
        return None if self.model is None else pc3d.Segmenter.load(self.model, self.device)

    def label_cloud(self, cloud: StereoCloud, output_path: Path) -> Segmentation | None:
        """Return the labels, or None if the model rejects `cloud` and `output_path` can store it without them."""
        if self.segmenter is None:
            return None
        requires_labels = output_path.suffix.lower() == ".label"
        if cloud.rgb is None and "rgb" in self.segmenter.card.preprocessing.required_attributes and not requires_labels:
            self.on_unlabelled(InputError(f"{self.model} needs colours, so there are no labels; give --image"))
            return None
        try:
            return self.segmenter(cloud, self.votes, self.force)
        except OutOfDomainError as error:
            if requires_labels:
                raise
            self.on_unlabelled(error)
            return None


class PairOutcome(NamedTuple):
    """A pair's cloud and labels, which were written to `path`."""

    path: Path
    cloud: StereoCloud
    result: Segmentation | None


class MapOutcome(NamedTuple):
    """A map's cloud and labels, and the emptied `stereo_map` with its poses and counts."""

    stereo_map: StereoMap
    cloud: PointCloud
    result: Segmentation | None


@dataclass(frozen=True)
class StereoOutputs:
    """The output paths of a pair, or the output directories of a sequence."""

    cloud: Path
    label_image: Path | None = None
    disparity: Path | None = None
    preview: Path | None = None

    def expand_directories(self, pairs: list[PairPaths]) -> list[StereoOutputs]:
        """Return each pair's paths inside these directories, named after its left image."""
        stems = [left.stem for left, _ in pairs]
        if duplicates := [stem for stem, count in Counter(stems).items() if count > 1]:
            raise InputError(f"{pairs[0][0].parent}: two images are named {duplicates[0]}; rename one")
        return [
            StereoOutputs(
                self.cloud / f"{stem}.ply",
                self.label_image and self.label_image / f"{stem}-labels.png",
                self.disparity and self.disparity / f"{stem}.pfm",
                self.preview and self.preview / f"{stem}-preview.png",
            )
            for stem in stems
        ]

    def check_paths(self, inputs: Iterable[AnyPath | None], labelled: bool) -> None:
        """Raise `InputError` for a path that has an unsupported format, is repeated, or is one of `inputs`."""
        input_paths = [path for path in inputs if path]
        pc3d.io.check_writable(self.cloud, input_paths, labelled=labelled)
        if self.label_image and not labelled:
            raise InputError("--label-image needs labels; omit --no-labels")
        paths = [check_output_path(path, input_paths) for path in vars(self).values() if path]
        if len({path.resolve() for path in paths}) < len(paths):
            raise InputError(f"{paths[-1]}: two outputs have the same path; give distinct paths")
        for image_path in filter(None, (self.label_image, self.preview)):
            pc3d.view.check_image_path(image_path)
        if self.disparity:
            check_disparity_path(self.disparity)

    def write_files(
        self, cloud: StereoCloud, labeller: CloudLabeller, source: Path, manifest: OutputManifest | None = None
    ) -> PairOutcome | None:
        """Label `cloud` and write each output. Return None if `manifest` protects the cloud's existing file."""

        def write_file(path: Path, write: Callable[[Path], object]) -> bool:
            if manifest:
                return manifest.write_unless_protected(path, write)
            write(path)
            return True

        if len(cloud) == 0:
            raise InputError(
                f"{source}: no points are left ({format_dropped_pixels(cloud)}); "
                "check the views, their order and the calibration"
            )
        result = labeller.label_cloud(cloud, self.cloud)
        if match := cloud.match:
            if self.disparity:
                write_file(self.disparity, lambda path: write_disparity(path, match.disparity))
            if self.preview:
                write_file(self.preview, lambda path: pc3d.view.save_picture(path, [render_disparity(match.disparity)]))
        if self.label_image and result is not None:
            image = cloud.scatter_to_image(result.class_set.get_colours(result.labels))
            write_file(self.label_image, lambda path: pc3d.view.save_picture(path, [image]))
        is_written = write_file(self.cloud, lambda path: pc3d.write(path, cloud, result))
        return PairOutcome(self.cloud, cloud, result) if is_written else None


def write_pair_clouds(
    pairs: list[PairPaths],
    outputs: list[StereoOutputs],
    reconstruct: Reconstruct,
    labeller: CloudLabeller,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Iterator[PairOutcome | InputError]:
    """Write one cloud per pair, and yield each outcome, or the error of a pair that failed.

    Raises:
        OutputError: at once if an output cannot be written; or at the end, if no pair failed and
            edited or unrecorded files were kept because `overwrite` is False.
    """
    from pc3d.pipeline.manifest import OutputManifest

    manifest, has_failures = OutputManifest(overwrite), False
    for index, ((left, right), pair_outputs) in enumerate(zip(pairs, outputs, strict=True)):
        progress(left.name, index, len(pairs))
        try:
            if outcome := pair_outputs.write_files(reconstruct(left, right), labeller, left, manifest):
                yield outcome
        except OutputError:
            raise
        except InputError as error:
            has_failures = True
            yield error
    if not has_failures:
        manifest.raise_if_protected(outputs[0].cloud.parent)


def write_fused_map(
    pairs: list[PairPaths],
    output_path: Path,
    reconstruct: Reconstruct,
    labeller: CloudLabeller,
    poses: np.ndarray | None = None,
    voxel_size: float | None = None,
    progress: ProgressCallback = ignore_progress,
) -> MapOutcome:
    """Fuse all pairs into one file, at the (N, 4, 4) `poses` or else at those from visual odometry."""
    stereo_map = pc3d.StereoMap(voxel_size, labeller.segmenter.card.class_set if labeller.segmenter else None)
    for index, (left, right) in enumerate(pairs):
        progress(left.name, index, len(pairs))
        cloud = reconstruct(left, right)
        result = labeller.label_cloud(cloud, output_path) if len(cloud) else None
        stereo_map.add(cloud, result, None if poses is None else poses[index], left)
    outcome = MapOutcome(stereo_map, *stereo_map.finish())
    pc3d.write(output_path, outcome.cloud, outcome.result)
    return outcome


def format_dropped_pixels(cloud: StereoCloud) -> str:
    """Return the number of dropped pixels, in total and by reason."""
    counts = Counter(cloud.dropped)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
    total = f"{counts.total():,} of {counts.total() + len(cloud):,} pixels dropped"
    return f"{total}: {reasons}" if reasons else total
