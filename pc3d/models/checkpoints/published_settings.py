"""The settings that published RandLA-Net weights were trained with, which their files do not store."""

from typing import NamedTuple

from pc3d.core.classes import PARISLILLE3D, S3DIS, SEMANTIC3D, SEMANTICKITTI, TORONTO3D, ClassSet
from pc3d.models.checkpoints.checkpoint_layouts import Implementation, SourceCheckpoint
from pc3d.models.config import Centring
from pc3d.models.domain import TrainingDomain

_KITTI_SENSOR_HEIGHT = 1.73
_KITTI_CROP_POINTS = 45056
_OPEN3D_ML_SLOPE, _PAPER_SLOPE = 0.01, 0.2


class PublishedSettings(NamedTuple):
    """The settings for one data set.

    Attributes:
        colour_scale: The network's input for a full colour channel.
        output_names: The class of each logit, if not in the order of `classes`.
    """

    classes: ClassSet
    domain: TrainingDomain
    grid_size: float
    centre: Centring
    crop_points: int | None
    residual_slope: float
    colour_scale: float = 1
    output_names: tuple[str, ...] | None = None


def _build_domain(kind: str, grid_size: float, length: tuple[float, float], z: float, dz: float) -> TrainingDomain:
    """Return an approximate domain for a data set, since a checkpoint does not include its clouds."""
    return TrainingDomain(
        kind=kind,
        spacing=(grid_size, 2 * grid_size),
        length=length,
        level_share=(0.1, 0.9),
        unevenness=(0.2 if length[0] < 10 else 1, 3),
        intensity=None,
        middle=((-10, -10, z - dz), (10, 10, z + dz)),
    )


_SCANS = _build_domain("street scans from a car", 0.06, (50, 130), -1, 1)
_SENSOR_FRAME_SCANS = _SCANS.model_copy(update={"sensor_height": _KITTI_SENSOR_HEIGHT})
_ROOMS = _build_domain("rooms", 0.04, (1, 45), 1.5, 1.5)
_TRIPOD_SCANS = _build_domain("scans from a tripod", 0.06, (30, 300), 0, 10)
_TORONTO_STREETS = _build_domain("streets from mobile mapping", 0.05, (30, 300), 140, 10)
_FRENCH_STREETS = _build_domain("streets from mobile mapping", 0.08, (30, 600), 35, 10)

# The published weights. SemanticKITTI's take positions relative to the sensor, and so need no crops.
BENCHMARKS = {
    "semantickitti": PublishedSettings(SEMANTICKITTI, _SENSOR_FRAME_SCANS, 0.06, "none", None, _PAPER_SLOPE),
    "s3dis": PublishedSettings(S3DIS, _ROOMS, 0.04, "xy", 40960, _OPEN3D_ML_SLOPE, colour_scale=255),
    "semantic3d": PublishedSettings(SEMANTIC3D, _TRIPOD_SCANS, 0.06, "xy", 65536, _PAPER_SLOPE),
    "toronto3d": PublishedSettings(
        TORONTO3D, _TORONTO_STREETS, 0.05, "xyz-unit", 65536, _OPEN3D_ML_SLOPE, colour_scale=255
    ),
    "parislille3d": PublishedSettings(PARISLILLE3D, _FRENCH_STREETS, 0.08, "xy-floor", 65536, _PAPER_SLOPE),
}
_TORCH_POINTCLOUD_S3DIS_NAMES = (*S3DIS.names[:7], "chair", "table", "bookcase", "sofa", "board", "clutter")


def select_settings(source: SourceCheckpoint, dataset: str) -> PublishedSettings:
    """Return the settings that the program which saved `source` uses for `dataset`."""
    published = BENCHMARKS[dataset]
    if source.implementation == Implementation.TORCH_POINTCLOUD:
        return published._replace(output_names=_TORCH_POINTCLOUD_S3DIS_NAMES) if dataset == "s3dis" else published
    if source.implementation == Implementation.TSUNGHAN_WU:
        return published._replace(centre="none", residual_slope=_PAPER_SLOPE)
    # Open3D-ML's weights of 2020 were copied into its current layout, after a single batch. They predate
    # its current residual slope and centring; trained weights count thousands of batches.
    if (batch_count := source.get_tensor("stem.norm.num_batches_tracked")) is not None and batch_count.item() == 1:
        return published
    current = published._replace(residual_slope=_OPEN3D_ML_SLOPE)
    if dataset == "semantickitti":
        return current._replace(domain=_SCANS, centre="xy", crop_points=_KITTI_CROP_POINTS)
    return current._replace(grid_size=0.06, centre="xyz") if dataset == "parislille3d" else current
