"""The record that every calibration reader returns, and the geometry that builds it."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.cameras.camera_model import CameraModel, CameraPair, ImageSize, compute_rectification, is_rotation

ZERO_BASELINE_MESSAGE = "the baseline is zero; calibrate two separate cameras as a stereo pair"
_PINHOLE_MODELS = (
    *("pinhole", "plumb_bob", "rational_polynomial", "radtan", "radial-tangential"),
    *("brown_conrady", "none"),
)
_FISHEYE_MODELS = ("fisheye", "equidistant", "equi", "kannala_brandt")


@dataclass(frozen=True)
class LoadOptions:
    """The keyword arguments of `Rig.load`."""

    cameras: str | None = None
    units: str | None = None
    lens: str | None = None


@dataclass(frozen=True, eq=False)
class StereoGeometry:
    """A rectified pair as a calibration describes it.

    Attributes:
        left, right: the 3 x 4 projection matrices of the rectified cameras, in pixels and metres.
        size: of the rectified images, if known.
        other_modes: the same cameras at other resolutions.
        reference_to_left: the 4 x 4 transform from the camera that a data set's poses refer to.
        velodyne_to_reference: the 4 x 4 transform from KITTI's laser scanner to that camera.
    """

    source: Path
    left: np.ndarray
    right: np.ndarray
    size: ImageSize | None = None
    camera_pair: CameraPair | None = None
    other_modes: tuple[StereoGeometry, ...] = ()
    reference_to_left: np.ndarray | None = None
    velodyne_to_reference: np.ndarray | None = None

    def __post_init__(self) -> None:
        for projection in (self.left, self.right):
            (fx, _, cx), (_, fy, cy), _ = matrix = projection[:, :3]
            if min(fx, fy) <= 0 or not np.allclose(matrix, make_camera_matrix(fx, fy, cx, cy)):
                raise InputError(
                    f"{self.source}: a projection is not a rectified camera, fx 0 cx . 0 fy cy . "
                    "0 0 1 . with fx and fy above 0; correct it or copy the file again"
                )
        if abs(self.translation[1]) > abs(self.baseline):
            raise InputError(
                f"{self.source}: one camera is above the other; rotate the images by 90 degrees, and calibrate those"
            )

    @property
    def translation(self) -> np.ndarray:
        """The x and y of the right camera in the left one's frame."""
        left, right = (matrix[:2, 3] / matrix.diagonal()[:2] for matrix in (self.left, self.right))
        return left - right

    @property
    def baseline(self) -> float:
        return float(self.translation[0])

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the two cameras share fx, fy and cy."""
        indices = [0, 1, 1], [0, 1, 2]
        return np.allclose(self.left[indices], self.right[indices])

    def replace_camera_matrix(self, matrix: np.ndarray) -> StereoGeometry:
        """Return the geometry in which both cameras are rectified to the 3 x 3 `matrix`."""
        left, right = (matrix @ np.c_[np.eye(3), [-x, 0, 0]] for x in (0.0, self.baseline))
        return replace(self, left=left, right=right)


def make_camera_matrix(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def make_camera_model(
    path: Path,
    matrix: np.ndarray,
    model: str,
    distortion: np.ndarray,
    size: ImageSize | None,
    rotation: np.ndarray | None = None,
) -> CameraModel:
    """Validate one camera. An empty `model` is inferred from the length of `distortion`."""
    if not model and len(distortion) == 4 and distortion.any():
        raise InputError(
            f"{path}: four distortion coefficients may be a fisheye's or a pinhole's; select the model with --lens"
        )
    if (name := model.lower() or "pinhole") not in (*_PINHOLE_MODELS, *_FISHEYE_MODELS):
        raise InputError(
            f"{path}: unknown lens model {model[:40]!r}; calibrate with one of "
            "plumb_bob, rational_polynomial, radtan or equidistant"
        )
    is_fisheye = name in _FISHEYE_MODELS
    if not distortion.any():
        distortion = np.zeros(4)
    elif is_fisheye and not distortion[4:].any():
        distortion = distortion[:4]
    if len(distortion) not in ((4,) if is_fisheye else (4, 5, 8, 12, 14)):
        raise InputError(
            f"{path}: {len(distortion)} distortion coefficients do not match the lens model {name}; correct either"
        )
    if min(matrix[0, 0], matrix[1, 1]) <= 0 or matrix[2].tolist() != [0, 0, 1]:
        raise InputError(f"{path}: a camera matrix is not fx 0 cx, 0 fy cy, 0 0 1; correct it")
    if rotation is not None and not is_rotation(rotation):
        raise InputError(f"{path}: a rectification matrix is not a rotation; correct it")
    return CameraModel(matrix, distortion, is_fisheye, size, np.eye(3) if rotation is None else rotation)


def rectify_cameras(path: Path, first: CameraModel, second: CameraModel, transform: np.ndarray) -> StereoGeometry:
    """Rectify two cameras, given the 3 x 4 `transform` in metres from the first's frame."""
    rotation, translation = transform[:3, :3], transform[:3, 3]
    if not is_rotation(rotation):
        raise InputError(f"{path}: the matrix between the cameras is not a rotation; correct it")
    if np.trace(rotation) < 1:
        raise InputError(f"{path}: the cameras differ in orientation by over 90 degrees; choose another pair")
    if first.fisheye != second.fisheye or first.size != second.size:
        raise InputError(f"{path}: the cameras differ in lens model or size; choose another pair")
    if not translation.any():
        raise InputError(f"{path}: {ZERO_BASELINE_MESSAGE}")
    if abs(translation[2]) > np.abs(translation[:2]).max():
        raise InputError(f"{path}: one camera is in front of the other; choose another pair")
    try:
        first, second, *projections = compute_rectification(first, second, rotation, translation)
    except (cv2.error, OverflowError) as error:
        raise InputError(f"{path}: these cameras cannot be rectified; calibrate again") from error
    geometry = StereoGeometry(path, projections[0], projections[1], first.size)
    return order_cameras(replace(geometry, camera_pair=CameraPair(first, second, has_stored_rectification=False)))


def attach_cameras(geometry: StereoGeometry, left: CameraModel, right: CameraModel) -> StereoGeometry:
    """Add the raw cameras to projections that a calibration states."""
    if geometry.has_aligned_rows:
        return replace(geometry, camera_pair=CameraPair(left, right))
    # Matching needs one camera matrix for both views, so both are resampled to the left one.
    views = (CameraModel(matrix[:, :3], np.zeros(4), size=geometry.size) for matrix in (geometry.left, geometry.right))
    camera_pair = CameraPair(
        left, right, has_stored_rectification=False, rectified_views=CameraPair(next(views), next(views))
    )
    return replace(geometry.replace_camera_matrix(geometry.left[:, :3]), camera_pair=camera_pair)


def order_cameras(geometry: StereoGeometry) -> StereoGeometry:
    """Swap the cameras, with a warning, if the first one is on the right."""
    if geometry.baseline >= 0 or (camera_pair := geometry.camera_pair) is None:
        return geometry
    warnings.warn(
        f"{geometry.source}: left and right are swapped in this calibration: its second camera "
        "is the one on the left, so that one is taken as the left",
        stacklevel=2,
    )
    return replace(geometry, left=geometry.right, right=geometry.left, camera_pair=camera_pair.swap_cameras())
