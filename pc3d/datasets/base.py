"""The interface of a data set: labelled clouds that are read one at a time, and a scoring protocol."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pc3d.core.classes import UNLABELLED, ClassSet
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.core.label_schema import NOISE_CLASSES
from pc3d.metrics.segmentation import AbsentClassPolicy


@dataclass(frozen=True)
class Sample:
    """A cloud that is read on demand.

    Attributes:
        name: unique within its data set, such as "08/000720".
        files: those that `read_cloud` opens, with the label file last. A change to one invalidates the cache.
        read_cloud: returns the cloud, with the data set's codes as labels.
        labelled: False if the ground truth is not published.
        weight: the relative sampling frequency in training, at most 1.
        count_pixels: returns the pixel count of the source image of a stereo cloud.
        read_chunks: yields the rows of `read_cloud` in chunks, for a cloud that may not fit in memory.
        units, columns: the options with which a user's file is read.
    """

    name: str
    files: tuple[Path, ...]
    read_cloud: Callable[[], PointCloud] = field(repr=False)
    labelled: bool = True
    weight: float = 1.0
    count_pixels: Callable[[], int] = field(default=int, repr=False)
    read_chunks: Callable[[], Iterator[PointCloud]] | None = field(default=None, repr=False)
    units: str | None = None
    columns: str | None = None

    @property
    def label_source(self) -> object:
        """The file, or else the sample name, to cite in a message about the labels."""
        return self.files[-1] if self.files else self.name

    def compute_fingerprint(self) -> str:
        return compute_file_fingerprint(self.files[0]) if self.files else self.name

    def read_finite_chunks(self) -> Iterator[PointCloud]:
        """Yield the finite rows, in chunks if `read_chunks` is set. Raise if there are none, or no labels."""
        row_count = 0
        for cloud in self.read_chunks() if self.read_chunks else [self.read_cloud()]:
            _require_labels(cloud.labels, self.label_source)
            if (finite_mask := cloud.get_finite_mask()).any():
                row_count += len(cloud)
                yield cloud if finite_mask.all() else cloud[finite_mask]
        if not row_count:
            raise InputError(f"{self.label_source}: it has no finite points; remove the file from the data set")


@dataclass(frozen=True)
class Dataset:
    """A directory layout and a scoring protocol.

    Attributes:
        find_samples: lists the samples of a split under a directory, and raises if a file is missing.
        scheme: the code scheme of the labels, as a key of `PointClass.codes`.
        classes: the scored classes; None if they are derived from the data.
        ignored_codes: codes that are excluded from training and scoring.
        default_splits: the default training split and the default evaluation split.
        absent_class_policy: what a class with no ground truth points contributes to the mean IoU.
        has_sensor_origin: whether the origin of a cloud is its sensor, so that range is defined.
        excludes_unlabelled: whether points with no prediction are excluded from the accuracy, or count as errors.
        resolve_split: returns the canonical name of a requested split, for a directory.
        class_groups: named subsets of the classes, over which a mean IoU is also reported.
        folds: the splits of each cross-validation split, which are scored with one model each.
        split_sizes: the number of clouds in each official split.
        model_labelled: whether a model made the labels. Such clouds are never scored, and do not extend a
            model's training domain.
        find_inputs: lists the samples to predict, if `find_samples` omits those with no labels.
    """

    find_samples: Callable[[Path, str], list[Sample]]
    scheme: str
    classes: ClassSet | None
    ignored_codes: frozenset[int] = frozenset()
    default_splits: tuple[str, str] = ("train", "valid")
    absent_class_policy: AbsentClassPolicy = "skip"
    has_sensor_origin: bool = False
    excludes_unlabelled: bool = False
    resolve_split: Callable[[Path, str], str] = lambda directory, split: split
    class_groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    folds: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    split_sizes: Mapping[str, int] = field(default_factory=dict)
    model_labelled: bool = False
    find_inputs: Callable[[Path, str], list[Sample]] | None = None

    def list_samples(self, directory: Path, split: str, to_predict: bool = False) -> list[Sample]:
        """Return the samples of `split`, and raise if there are none. `to_predict` includes unlabelled clouds."""
        find_samples = self.find_inputs if to_predict and self.find_inputs else self.find_samples
        if not (samples := find_samples(directory, split)):
            raise InputError(f"{directory}: no samples of split {split!r}; check the directory and the split")
        return samples

    def map_codes_to_labels(
        self,
        codes: np.ndarray | None,
        classes: ClassSet,
        label_source: object,
        ignore: Collection[int] = (),
        noise: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the (N,) class indices of `codes`, with -1 for ignored codes and noise. An unknown code raises."""
        codes = _require_labels(codes, label_source)
        codes = codes if noise is None else np.where(noise, UNLABELLED, codes)
        unique_codes, inverse_indices = np.unique(codes, return_inverse=True)
        labels = classes.from_codes(unique_codes, self.scheme)
        labels[np.isin(unique_codes, list(ignore))] = -1
        unknown_codes = set(unique_codes[labels < 0].tolist()) - self.ignored_codes - set(ignore) - {-1}
        if unknown_codes:
            raise InputError(
                f"{label_source}: unknown class code {', '.join(map(str, sorted(unknown_codes)[:8]))}; "
                f"none of the classes ({', '.join(classes.names[:3])}...) has it, so exclude it "
                "with --ignore (data.ignore in training), or correct the labels"
            )
        return labels[inverse_indices]


def clear_class_noise_flags(cloud: PointCloud, classes: ClassSet, scheme: str) -> PointCloud:
    """Clear the noise flag of ASPRS codes 7 and 18 where `classes` gives them another meaning."""
    if cloud.noise is None or cloud.labels is None:
        return cloud
    is_class = (cloud.labels == cloud.noise) & np.isin(cloud.noise, NOISE_CLASSES)
    is_class[is_class] = classes.from_codes(cloud.labels[is_class], scheme) != UNLABELLED
    return replace(cloud, noise=np.where(is_class, 0, cloud.noise))


def remove_noise(cloud: PointCloud) -> PointCloud:
    """Return the points of `cloud` that are not flagged as noise."""
    return cloud if cloud.noise is None else cloud[cloud.noise == 0]


def _require_labels(codes: np.ndarray | None, label_source: object) -> np.ndarray:
    if codes is None:
        raise InputError(f"{label_source}: it has no labels; add them, or remove the file from the data set")
    return codes


def find_dataset_root(directory: Path, marker: str, subdirectories: Iterable[str], expected: str) -> Path:
    """Return `directory`, or the first of its `subdirectories`, that has a match for the glob `marker`."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory; pass the directory that contains {expected}")
    for root in (directory, *(directory / name for name in subdirectories)):
        if any(root.glob(marker)):
            return root
    raise InputError(f"{directory}: unexpected layout; pass the directory that contains {expected}")


def compute_file_fingerprint(path: Path) -> str:
    """Return a hash of the file's size and of 4 KiB from its middle, which identifies it under any name."""
    with path.open("rb") as stream:
        stream.seek((size := path.stat().st_size) // 2)
        return hashlib.sha256(b"%d" % size + stream.read(4096)).hexdigest()[:10]


def parse_frame_range(split: str, named_ranges: Mapping[str, str]) -> range:
    """Return the indices among KITTI's 200 stereo frames for a key of `named_ranges` or a range like "0-199"."""
    if not (match := re.fullmatch(r"(\d{1,9})-(\d{1,9})", named_ranges.get(split, split))):
        raise InputError(f"there is no split {split!r}; use {', '.join(named_ranges)} or frames like 0-199")
    return range(int(match[1]), min(int(match[2]), 199) + 1)


def require_file(path: Path, description: str) -> Path:
    """Return `path`, or raise InputError with `description` if the file is missing."""
    if not path.is_file():
        raise InputError(f"{path}: {description} is missing; unpack the data set again")
    return path
