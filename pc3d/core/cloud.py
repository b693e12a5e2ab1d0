"""The two central data types: a point cloud and its segmentation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from pc3d.core.attributes import ATTRIBUTES
from pc3d.core.classes import UNLABELLED, ClassSet
from pc3d.core.errors import InputError


class NoiseCode(IntEnum):
    """Why a point is excluded from inference. `LOW` and `HIGH` equal their ASPRS class codes."""

    NONE = 0
    WITHHELD = 1
    ZERO_POSITION = 2
    LOW = 7
    HIGH = 18


@dataclass(frozen=True)
class CloudSource:
    """The file that a cloud was read from, and its raw content, which a writer of that format copies."""

    path: Path
    content: object = None

    def select_rows(self, rows: np.ndarray | slice) -> CloudSource:
        """Return the source of the subset `rows`, which has no content to copy."""
        return CloudSource(self.path)


@dataclass(eq=False)
class PointCloud:
    """N points and their optional attributes. Rows with NaN or infinity keep their index.

    Attributes:
        xyz: (N, 3) float64 metres, z up.
        rgb: (N, 3) uint8. Floats are interpreted as 0-1.
        intensity: (N,) float32, 0-1.
        labels: (N,) int32 class codes, as the file stores them.
        pixels: (N, 2) int32 x, y in the rectified left image, for a stereo cloud.
        returns: (N, 2) uint8 return number and number of returns of the pulse; 0 if unknown.
        depth_error: (N,) float32 typical depth error of a stereo point, in metres.
        texture: (N, 6) uint8 descriptors of the image around a stereo point; all 0 if unknown.
        noise: (N,) uint8 `NoiseCode` that the file gives each point; 0 for a valid point.
    """

    xyz: np.ndarray
    rgb: np.ndarray | None = None
    intensity: np.ndarray | None = None
    labels: np.ndarray | None = None
    pixels: np.ndarray | None = None
    source: CloudSource | None = field(default=None, repr=False)
    returns: np.ndarray | None = None
    depth_error: np.ndarray | None = None
    texture: np.ndarray | None = None
    noise: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.xyz = np.ascontiguousarray(self.xyz, np.float64)
        if self.xyz.ndim != 2 or self.xyz.shape[1] != 3:
            raise InputError(f"xyz has shape {self.xyz.shape}; expected (N, 3), one row of x y z per point")
        for name, values in self.get_arrays().items():
            attribute = ATTRIBUTES[name]
            if attribute.convert_input:
                values = attribute.convert_input(np.asarray(values))
            values = np.ascontiguousarray(values, attribute.dtype)
            if values.shape != (expected_shape := (len(self), *attribute.shape)):
                hint = ". To select rows of all attributes at once, use cloud[rows]"
                hint = hint if values.shape[1:] == attribute.shape else ""
                raise InputError(f"{name} has shape {values.shape}; expected {expected_shape}{hint}")
            setattr(self, name, values)

    @classmethod
    def concatenate(cls, clouds: Sequence[PointCloud]) -> PointCloud:
        """Return the rows of `clouds` in order, with the attributes that all of them have."""
        names = [name for name in ATTRIBUTES if all(getattr(cloud, name) is not None for cloud in clouds)]
        return cls.from_arrays({name: np.concatenate([getattr(cloud, name) for cloud in clouds]) for name in names})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], source: CloudSource | None = None) -> PointCloud:
        """Return the cloud whose `get_arrays` is `arrays`."""
        return cls(source=source, **arrays)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return `xyz` and the attributes that the cloud has, by name."""
        return {name: values for name in ATTRIBUTES if (values := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(self.xyz)

    def __getitem__(self, rows: np.ndarray | slice) -> PointCloud:
        """Return the rows that a mask, an index array or a slice selects."""
        is_mask = isinstance(rows, np.ndarray) and rows.dtype == bool and rows.shape == (len(self),)
        arrays = {
            # `compress` is several times faster than indexing with a mask.
            name: values.compress(np.asarray(rows), axis=0) if is_mask else values[rows]
            for name, values in self.get_arrays().items()
        }
        return PointCloud.from_arrays(arrays, self.source and self.source.select_rows(rows))

    def get_finite_mask(self) -> np.ndarray:
        """Return the (N,) mask of rows with finite `xyz` and `intensity`. All-NaN intensity is ignored."""
        is_finite = np.isfinite(self.xyz)
        mask = is_finite[:, 0] & is_finite[:, 1] & is_finite[:, 2]
        if self.intensity is not None and (has_intensity := np.isfinite(self.intensity)).any():
            mask &= has_intensity
        return mask


@dataclass(frozen=True, eq=False)
class Segmentation:
    """One prediction for each row of a cloud, in the cloud's order.

    Attributes:
        labels: (N,) int32 indices into `classes`; -1 for noise and for a row with NaN or infinity.
        confidence: (N,) float32 probability of that label; 0 for such a row.
        class_set: the classes, with their colours and file codes.
        noise: (N,) uint8 `NoiseCode` of each point, flagged or detected; None if there is no noise.
    """

    labels: np.ndarray
    confidence: np.ndarray
    class_set: ClassSet = field(repr=False)
    noise: np.ndarray | None = None

    @classmethod
    def concatenate(cls, results: Sequence[Segmentation]) -> Segmentation:
        """Return the results of consecutive chunks of a cloud as a single result."""
        if len(results) == 1:
            return results[0]
        noise = np.concatenate(
            [np.zeros(len(result), np.uint8) if result.noise is None else result.noise for result in results]
        )
        labels = np.concatenate([result.labels for result in results])
        confidence = np.concatenate([result.confidence for result in results])
        return cls(labels, confidence, results[0].class_set, noise if noise.any() else None)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Segmentation:
        """Return the rows that a mask, an index array or a slice selects."""
        noise = None if self.noise is None else self.noise[rows]
        return Segmentation(self.labels[rows], self.confidence[rows], self.class_set, noise)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names."""
        return self.class_set.names

    @property
    def unusable(self) -> int:
        """The number of rows with NaN or infinity."""
        return int(np.count_nonzero(self.labels == UNLABELLED)) - self.noise_count

    @property
    def noise_count(self) -> int:
        """The number of points that were excluded as noise."""
        return 0 if self.noise is None else int(np.count_nonzero(self.noise))

    def count_noise(self) -> dict[NoiseCode, int]:
        """Return the number of noise points for each code that occurs."""
        counts = [] if self.noise is None else np.bincount(self.noise).tolist()
        return {NoiseCode(code): count for code, count in enumerate(counts) if code and count}

    def counts(self) -> dict[str, int]:
        """Return the point count of each class, by name."""
        class_counts = np.bincount(self.labels + 1, minlength=len(self.classes) + 1)[1:]
        return dict(zip(self.classes, class_counts.tolist(), strict=True))
