"""A model's training domain, and whether a cloud is outside it.

The margins are wide: a refusal is for wrong units, axes or kind of survey, not for a hard scene.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field
from torch import Tensor

from pc3d import ops
from pc3d.core.settings import Settings
from pc3d.models.config import ModelConfig
from pc3d.models.voxelization import VoxelSet
from pc3d.ops.covariance_features import compute_covariance_features
from pc3d.ops.random_sampling import select_by_hash
from pc3d.ops.tensors import to_numpy

_SAMPLE_VOXELS = 512  # voxels whose neighbourhoods are measured
_MAX_AIRBORNE_UNEVENNESS = 0.75  # walls and range make a ground-based scan's coverage vary more
_MIN_VOXELS = 1000  # below this, a cloud's layout says nothing of its kind
_MIN_AIRBORNE_VOXELS = 5000  # the far edge of a street scan is even too, but has fewer
_MIN_DISTINCT_POINTS = 100  # below this, neither does its size
MAX_SENSOR_DISTANCE = 15  # metres from the median point; the part of a scan that a camera sees has about 12
_MAX_SENSOR_HEIGHT_ERROR = 0.6  # metres; an error of 1 costs 10 to 15 points of accuracy


class CloudStatistics(Settings):
    """Measurements of a voxelized cloud. The training cache and model files store these names."""

    middle: tuple[float, float, float]  # median position
    cells: int
    spacing: float  # median metres from a voxel to the nearest
    length: float  # metres covered along the longer and the shorter of x and y, and along z
    width: float
    height: float
    level_share: float  # the fraction of voxels on level surfaces
    unevenness: float  # standard deviation over mean of the voxel counts of columns
    intensity: float | None  # mean, unless it is absent or all the same

    @classmethod
    def from_voxels(cls, voxels: VoxelSet, hashes: Tensor) -> CloudStatistics:
        xyz = voxels.xyz
        sample = xyz[select_by_hash(hashes, _SAMPLE_VOXELS)]
        neighbours = ops.knn(xyz, sample, min(16, len(xyz)))
        distances = np.median(to_numpy(neighbours.distances), axis=0)
        verticality = to_numpy(compute_covariance_features(xyz, neighbours.indices)[4])
        trimmed_count = min(len(sample) // 50 + 1, (len(sample) - 1) // 2)
        low, high = np.sort(to_numpy(sample), axis=0)[[trimmed_count, -1 - trimmed_count]]
        column_width = max(2.5 * distances[-1], 1e-3)
        columns = ops.grid_subsample(xyz, (column_width, column_width, np.inf), np.zeros(3))
        counts = to_numpy(columns.counts)
        intensity = voxels.attributes.get("intensity", xyz.new_zeros(1))
        return cls(
            middle=voxels.origin.tolist(),
            cells=len(xyz),
            spacing=distances[min(1, len(distances) - 1)],
            length=max((high - low)[:2]),
            width=min((high - low)[:2]),
            height=(high - low)[2],
            level_share=float(np.mean(verticality > 0.9)),
            unevenness=counts.std() / counts.mean(),
            intensity=float(intensity.mean()) if intensity.max() > intensity.min() else None,
        )

    @property
    def is_airborne(self) -> bool:
        """Whether the cloud is wide and evenly covered, and not just densely scanned ground."""
        is_wide_and_even = (
            self.cells >= _MIN_AIRBORNE_VOXELS and self.width > 15 and self.unevenness < _MAX_AIRBORNE_UNEVENNESS
        )
        return is_wide_and_even and (self.spacing > 0.12 or self.height > 5)


class TrainingDomain(Settings):
    """The ranges of the statistics of a model's training clouds, which `kind` describes.

    Attributes:
        sensor_height: If set, a cloud must have its sensor at the origin, this many metres above the ground.
    """

    kind: str
    spacing: tuple[float, float]
    length: tuple[float, float]
    level_share: tuple[float, float]
    unevenness: tuple[float, float]
    intensity: tuple[float, float] | None
    middle: tuple[tuple[float, float, float], tuple[float, float, float]]
    sensor_height: float | None = Field(default=None, exclude_if=lambda height: height is None)

    @classmethod
    def from_statistics(cls, kind: str, clouds: Sequence[CloudStatistics]) -> TrainingDomain:
        def compute_range(name: str) -> list[Any] | None:
            values = [value for cloud in clouds if (value := getattr(cloud, name)) is not None]
            return np.round([np.min(values, 0), np.max(values, 0)], 5).tolist() if values else None

        ranges = {name: compute_range(name) for name in cls.model_fields if name in CloudStatistics.model_fields}
        return cls.model_validate({"kind": kind, **ranges})

    def find_domain_violation(self, statistics: CloudStatistics, xyz: np.ndarray, config: ModelConfig) -> str | None:
        """Return why the cloud with points `xyz` is outside the domain, and the remedy; or None."""
        sample = xyz[:: len(xyz) // 1000 + 1].clip(-1e30, 1e30)
        if len(np.unique(sample, axis=0)) < _MIN_DISTINCT_POINTS:
            return None
        grid_size = config.preprocessing.grid_size
        float32_step = np.spacing(np.float32(min(np.abs(statistics.middle).max(), 1e30)))
        if float32_step > grid_size / 4 and (sample.astype(np.float32) == sample).all():
            return (
                f"its coordinates have been float32, which rounds them to {float32_step:.2g} m at "
                "this distance from the origin; export them again as doubles or as LAS"
            )
        (width, depth, height), max_xy = np.ptp(sample, axis=0), np.abs(sample[:, :2]).max()
        if max(width, depth) < min(0.1, height / 50) and max_xy <= 360:
            return "its x and y look like degrees of longitude and latitude; reproject it to metres"
        trained_on = f"the model was trained on {self.kind}"
        if statistics.is_airborne and self.unevenness[0] > max(
            _MAX_AIRBORNE_UNEVENNESS - 0.15, 1.1 * statistics.unevenness
        ):
            return f"it looks like an airborne tile, and {trained_on}; use the model lidar-aerial"
        # A small sample of a good cloud is sparse too, by the square root of its size.
        if statistics.spacing * min(1, statistics.cells / 5000) ** 0.5 > 12 * self.spacing[1]:
            return (
                f"its points lie {statistics.spacing:.3g} apart, and {trained_on} with points "
                f"{self.spacing[1]:.2g} m apart; if the unit is millimetres or centimetres, "
                "say so (--units) or scale the cloud to metres"
            )
        # A few false matches far behind a small scene can fill most of the voxels, but few rows.
        bulk_extent = np.ptp(np.percentile(sample, [5, 95], axis=0), axis=0).max()
        extent = min(max(statistics.length, statistics.height), 2 * bulk_extent)
        if extent < min(self.length[0] / 4, 50 * grid_size):
            return (
                f"it is only {max(extent, grid_size):.2g} m across, and {trained_on} at least "
                f"{self.length[0]:.2g} m across; check that the unit is metres, or train a model "
                "on scenes of this size"
            )
        if cause := self.find_sensor_violation(sample):
            return f"{cause}; translate it to the sensor's frame, or use a model such as lidar-street"
        for axis in config.absolute_axes:
            low, high, median = self.middle[0][axis], self.middle[1][axis], statistics.middle[axis]
            if max(low - median, median - high) > self.length[1] / (20 if axis == 2 else 2):
                return (
                    f"it lies at {'xyz'[axis]} = {median:.1f} m, and {trained_on} at {low:.1f} to "
                    f"{high:.1f} m, by position; move it there, or use a model such as lidar-street"
                )
        if statistics.cells < _MIN_VOXELS:
            return None
        is_sideways = statistics.height > 2 * statistics.width and statistics.level_share < self.level_share[0] / 2
        if is_sideways or statistics.height > max(5 * statistics.width, self.length[0] / 2):
            return (
                f"its z extent is {statistics.height:.3g} m and its width {statistics.width:.3g} "
                f"m, and {trained_on} with z up; rotate the cloud so that z is up"
            )
        # A forest edge is uneven from above too, but it is taller than a car's scanner sees.
        is_airborne_model = self.unevenness[1] < _MAX_AIRBORNE_UNEVENNESS and self.length[0] > 30
        if is_airborne_model and statistics.unevenness > 1 and statistics.height < 8:
            return f"it looks scanned from the ground, and {trained_on}; use the model lidar-street"
        return None

    def find_sensor_violation(self, sample: np.ndarray) -> str | None:
        """Return why the finite (N, 3) `sample` is not in the sensor frame that the model needs, or None.

        A scan is densest around its sensor, and the lowest points there are the ground.
        """
        if self.sensor_height is None or len(sample) < _MIN_DISTINCT_POINTS:
            return None
        requirement = "the model needs a single scan with the sensor at the origin"
        x, y = np.median(sample[:, :2], axis=0)
        if np.hypot(x, y) > MAX_SENSOR_DISTANCE:
            return f"its median point is at x = {x:.1f} m, y = {y:.1f} m, and {requirement}"
        ranges = np.hypot(sample[:, 0], sample[:, 1])
        ground_z = np.percentile(sample[ranges <= np.median(ranges), 2], 20)
        if abs(ground_z + self.sensor_height) > _MAX_SENSOR_HEIGHT_ERROR:
            return (
                f"its ground is at z = {ground_z:.1f} m, and {requirement}, {self.sensor_height:g} m above the ground"
            )
        return None

    def is_intensity_in_range(self, statistics: CloudStatistics) -> bool:
        """Return whether the cloud's intensity is on the scale of the training data."""
        if statistics.intensity is None or self.intensity is None:
            return False
        return self.intensity[0] / 2 <= statistics.intensity <= self.intensity[1] * 2
