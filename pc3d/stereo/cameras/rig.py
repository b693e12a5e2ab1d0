"""The geometry of a rectified stereo camera."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.stereo.cameras.camera_model import CameraPair, ImageSize, make_transform
from pc3d.stereo.cameras.formats import load_geometry
from pc3d.stereo.cameras.geometry import ZERO_BASELINE_MESSAGE, LoadOptions, StereoGeometry, make_camera_matrix

if TYPE_CHECKING:
    from torch import Tensor

# From a camera's right, down, forward to a cloud's forward, left, up.
CAMERA_TO_CLOUD = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])
_MIN_BASELINE, _MAX_BASELINE = 0.002, 20  # m; a value outside is in another unit
_MAX_INTRINSIC = 1e7  # px
_MAX_ASPECT = 16
_RAW_KITTI_SIZE = (1392, 512)
_MISSING_SIZE_HINT = "state its size (image_width and image_height in an OpenCV file; size= for a Rig)"


@dataclass(frozen=True, kw_only=True)
class Rig:
    """Two rectified cameras side by side. Clouds are x forward, y left, z up from the left one.

    Attributes:
        focal, cx, cy: the left camera's focal length and principal point, in pixels.
        baseline: the distance to the right camera, in metres.
        offset: the right camera's cx minus the left's, which Middlebury calls doffs.
        aspect: fy / fx, for pixels that are not square. `focal` is fx.
        size: the width and height of the calibrated images, if known.
        velodyne_pose: the 4 x 4 transform from KITTI's laser frame to the cloud's, if known.
        reference_pose: the 4 x 4 transform to the cloud's frame from a data set's reference camera, if not the left.
        camera_pair: the physical cameras, if raw images can be rectified.
        other_modes: the same camera at its other resolutions.
        source: the calibration file.
    """

    focal: float
    cx: float
    cy: float
    baseline: float
    offset: float = 0.0
    aspect: float = 1.0
    size: ImageSize | None = None
    velodyne_pose: np.ndarray | None = field(default=None, repr=False, compare=False)
    reference_pose: np.ndarray | None = field(default=None, repr=False, compare=False)
    camera_pair: CameraPair | None = field(default=None, repr=False, compare=False)
    other_modes: tuple[Rig, ...] = field(default=(), repr=False, compare=False)
    source: Path | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        numbers = self.focal, self.cx, self.cy, self.baseline, self.offset
        if not all(abs(number) < _MAX_INTRINSIC for number in numbers) or self.focal <= 0:
            raise self._make_error(
                f"focal must be above 0, and focal, cx, cy, baseline and offset "
                f"finite and below {_MAX_INTRINSIC:,.0f}; correct them"
            )
        if not 1 / _MAX_ASPECT <= self.aspect <= _MAX_ASPECT:
            raise self._make_error(f"fy / fx is {self.aspect:.4g}, which is implausible; correct them")
        if self.baseline == 0:
            raise self._make_error(ZERO_BASELINE_MESSAGE)
        if self.baseline < 0:
            raise self._make_error(
                f"the baseline is reversed ({self.baseline:.4g} m), which puts the right camera on "
                "the left; swap the two cameras or correct the sign"
            )
        if not _MIN_BASELINE <= self.baseline <= _MAX_BASELINE:
            raise self._make_error(
                f"a baseline of {self.baseline:.4g} m is implausible; expected {_MIN_BASELINE} to "
                f"{_MAX_BASELINE} metres, which a projection matrix holds multiplied by -fx"
            )

    @classmethod
    def load(
        cls,
        path: AnyPath,
        *other_paths: AnyPath,
        cameras: str | None = None,
        units: str | None = None,
        lens: str | None = None,
    ) -> Rig:
        """Read the calibration of KITTI, Middlebury, OpenCV, ROS, Kalibr, EuRoC, DepthAI or a ZED.

        Args:
            cameras: KITTI's "colour" (the default) or "grey" pair; two of Kalibr's cameras or
                DepthAI's sockets, as in "0,1".
            units: "m", "cm", "mm" or "in", for an OpenCV file, or for a ROS, Kalibr or EuRoC
                baseline over 5.
            lens: "pinhole" or "fisheye", for an OpenCV or ROS INI file with four coefficients.
        """
        return cls.from_geometry(load_geometry([path, *other_paths], LoadOptions(cameras, units, lens)))

    @classmethod
    def from_geometry(cls, geometry: StereoGeometry) -> Rig:
        """Build the rig of a calibration's projection matrices."""
        if not geometry.has_aligned_rows:
            raise InputError(
                f"{geometry.source}: the two projections differ in focal length or centre row; "
                "give the calibration of the rectified pair"
            )
        (fx, _, cx, _), (_, fy, cy, _), _ = geometry.left.tolist()
        reference_pose = velodyne_pose = None
        if geometry.reference_to_left is not None:
            reference_pose = make_transform(CAMERA_TO_CLOUD) @ geometry.reference_to_left
            if geometry.velodyne_to_reference is not None:
                velodyne_pose = reference_pose @ geometry.velodyne_to_reference
        return cls(
            focal=fx,
            cx=cx,
            cy=cy,
            baseline=geometry.baseline,
            offset=float(geometry.right[0, 2]) - cx,
            aspect=fy / fx,
            size=geometry.size,
            velodyne_pose=velodyne_pose,
            reference_pose=reference_pose,
            camera_pair=geometry.camera_pair,
            other_modes=tuple(map(cls.from_geometry, geometry.other_modes)),
            source=geometry.source,
        )

    @classmethod
    def from_image_size(cls, focal: float, baseline: float, size: ImageSize) -> Rig:
        """Build a rig whose principal point is the centre of images of `size`, as width and height."""
        cx, cy = (size[0] - 1) / 2, (size[1] - 1) / 2
        return cls(focal=focal, cx=cx, cy=cy, baseline=baseline, size=size)

    @property
    def name(self) -> str:
        return str(self.source or "the rig")

    @property
    def camera_matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """The 3 x 3 matrices of the left and the right rectified camera."""
        left = make_camera_matrix(self.focal, self.focal * self.aspect, self.cx, self.cy)
        return left, left + np.outer([self.offset, 0, 0], [0, 0, 1])

    @property
    def cloud_to_reference_camera(self) -> np.ndarray:
        """The 4 x 4 transform from the cloud's frame to the reference camera's (right, down, forward)."""
        if self.reference_pose is not None:
            return np.linalg.inv(self.reference_pose)
        rectification = self.camera_pair.left.rotation if self.camera_pair else np.eye(3)
        return make_transform((CAMERA_TO_CLOUD @ rectification).T)

    def select_mode(self, width: int, height: int) -> Rig:
        """Return the rig of the sensor mode with this image size, or raise `InputError` if none matches."""
        rig = next((mode for mode in self.other_modes if mode.size == (width, height)), self)
        rig.check_size(width, height)
        return rig

    def resized(self, width: int, height: int) -> Rig:
        """Return the rig of the same views, scaled to `width` x `height` pixels."""
        raw_size = self.camera_pair.left.size if self.camera_pair else None
        sizes = [size for size in (self.size, raw_size) if size]
        matching_sizes = [size for size in sizes if abs(size[1] * width / size[0] - height) <= 1.5]
        if not matching_sizes:
            description = f"images of {sizes[0][0]} x {sizes[0][1]}" if sizes else "no stated size"
            hint = "calibrate at the size that you use" if sizes else _MISSING_SIZE_HINT
            raise self._make_error(f"it is for {description}, which cannot be scaled to {width} x {height}; {hint}")
        scale = width / matching_sizes[0][0]

        def scale_size(size: ImageSize | None) -> ImageSize | None:
            if size == matching_sizes[0]:
                return width, height
            return size and (round(size[0] * scale), round(size[1] * scale))

        pixel_offset = (scale - 1) / 2  # a pixel's coordinates are those of its centre
        pixel_transform = np.array([[scale, 0, pixel_offset], [0, scale, pixel_offset], [0, 0, 1]])
        return self._transform_pixels(pixel_transform, scale_size(self.size), scale_size(raw_size))

    def cropped(self, left: int, top: int, width: int, height: int) -> Rig:
        """Return the rig of both views, cropped to the same window in pixels."""
        pixel_transform = np.array([[1.0, 0, -left], [0, 1, -top], [0, 0, 1]])
        return self._transform_pixels(pixel_transform, (width, height), (width, height))

    def _transform_pixels(self, pixel_transform: np.ndarray, size: ImageSize | None, raw_size: ImageSize | None) -> Rig:
        (focal, _, cx), (_, _, cy), _ = (pixel_transform @ self.camera_matrices[0]).tolist()
        camera_pair = self.camera_pair and self.camera_pair.transform_pixels(pixel_transform, raw_size)
        offset = self.offset * focal / self.focal
        return replace(
            self, focal=focal, cx=cx, cy=cy, offset=offset, size=size, camera_pair=camera_pair, other_modes=()
        )

    def depth[T: (np.ndarray, Tensor)](self, disparity: T | float) -> T:
        """Return float64 depths in metres, on a tensor's device; NaN for a disparity at or beyond infinity."""
        if hasattr(disparity, "double"):  # An isinstance check would import torch.
            shifted = disparity.double() + self.offset
            return self.focal * self.baseline / shifted.where(shifted > 0, np.nan)
        shifted = np.asarray(disparity, np.float64) + self.offset
        return cast(T, self.focal * self.baseline / np.where(shifted > 0, shifted, np.nan))

    def unproject[T: (np.ndarray, Tensor)](self, pixels: T, disparity: T) -> T:
        """Return the (N, 3) float64 points in metres of (N, 2) left pixels x, y and (N,) disparities."""
        depth = self.depth(disparity)
        xyz = getattr(depth, "new_empty", np.empty)((len(pixels), 3))
        xyz[:, 0] = depth
        xyz[:, 1] = (self.cx - pixels[:, 0]) / self.focal * depth
        xyz[:, 2] = (self.cy - pixels[:, 1]) / (self.focal * self.aspect) * depth
        return cast(T, xyz)

    def project(self, xyz: np.ndarray) -> np.ndarray:
        """Return the (N, 2) float left pixels x, y of (N, 3) points in metres; NaN behind the camera."""
        depth = np.where(xyz[:, :1] > 0, xyz[:, :1], np.nan)
        return (self.cx, self.cy) - self.camera_matrices[0].diagonal()[:2] * xyz[:, 1:] / depth

    def from_velodyne(self, xyz: np.ndarray) -> np.ndarray:
        """Transform (N, 3) points from KITTI's laser frame to the cloud's."""
        pose = self._get_velodyne_pose()
        return xyz @ pose[:3, :3].T + pose[:3, 3]

    def to_velodyne(self, xyz: np.ndarray) -> np.ndarray:
        """Transform (N, 3) points from the cloud's frame to KITTI's laser frame."""
        pose = self._get_velodyne_pose()
        return (xyz - pose[:3, 3]) @ np.linalg.inv(pose[:3, :3]).T

    def check_size(self, width: int, height: int) -> None:
        """Raise `InputError` if `width` x `height` is inconsistent with the calibrated image size."""
        if self.camera_pair and self.camera_pair.left.size == (width, height):
            return
        # With no size stated, the principal point is near the image centre. KITTI's recordings differ by 1.5%.
        expected = self.size or (round(2 * self.cx), round(2 * self.cy))
        tolerance = (1.0, 1.0) if self.size else (1.25, 1.6)
        if self.camera_pair and not self.size:  # rectification may move the principal point anywhere
            centre_x_sum, centre_y_sum = (self.camera_pair.left.matrix + self.camera_pair.right.matrix)[:2, 2]
            expected, tolerance = (round(centre_x_sum), round(centre_y_sum)), (1.2, 1.3)
        if 700 <= self.focal < 725 and 595 < self.cx < 615:  # KITTI's cameras
            tolerance = (1.03, 1.03) if self.size else (1.06, 1.12)
        # A similar deviation on both axes indicates resizing, not an off-centre principal point.
        ratios = np.log(np.divide((width, height), np.maximum(expected, 1)))
        if not self.size and np.abs(ratios).min() > max(0.08, np.ptp(ratios)):
            tolerance = (1.0, 1.0)
        sides = zip((width, height), expected, tolerance, strict=True)
        if self.source and (width, height) == _RAW_KITTI_SIZE != self.size:
            raise self._make_error(
                f"images of {width} x {height} are KITTI's unrectified ones; "
                "use those of the synced and rectified download"
            )
        if not all(side / factor - 1 <= actual <= side * factor + 1 for actual, side, factor in sides):
            qualifier, hint = ("", "") if self.size else ("about ", f"{_MISSING_SIZE_HINT}, and ")
            raise self._make_error(
                f"it is for images of {qualifier}{expected[0]} x {expected[1]}, but these are "
                f"{width} x {height}; {hint}use them as calibrated or, if they were resized "
                "and not cropped, --scale-calib (Rig.resized)"
            )

    def _get_velodyne_pose(self) -> np.ndarray:
        if self.velodyne_pose is None:
            raise self._make_error("the laser's pose (Tr) is missing; load calib_velo_to_cam.txt as well")
        return self.velodyne_pose

    def _make_error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")
