"""Camera models with lens distortion, and the mapping of raw images to a rectified pair."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.typing import ArrayLike

ImageSize = tuple[int, int]  # width and height

_MIN_CONVERGENCE_SINE = np.sin(np.radians(8))
_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 50, 1e-6)


@dataclass(frozen=True, eq=False)
class CameraModel:
    """The intrinsics and the rectifying rotation of a camera.

    Attributes:
        matrix: 3 x 3, of the raw image.
        distortion: OpenCV's coefficients, for a pinhole or else for its `fisheye` model.
        size: of the raw image, if known.
        rotation: 3 x 3, from the camera's frame to the rectified one.
    """

    matrix: np.ndarray
    distortion: np.ndarray
    fisheye: bool = False
    size: ImageSize | None = None
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))

    def rectify_points(self, xy: np.ndarray, rectified_matrix: np.ndarray) -> np.ndarray:
        """Map (N, 2) raw pixels to those of the camera with the 3 x 3 `rectified_matrix`."""
        undistort = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
        points = xy.astype(np.float64).reshape(-1, 1, 2)
        return undistort(
            points, self.matrix, self.distortion, R=self.rotation, P=rectified_matrix, criteria=_UNDISTORT_CRITERIA
        ).reshape(-1, 2)

    def rectify_image(
        self, image: np.ndarray, rectified_matrix: np.ndarray, size: ImageSize
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rectified image of `size`, and the (H, W) mask of pixels that lie inside the raw image."""
        compute_maps = cv2.fisheye.initUndistortRectifyMap if self.fisheye else cv2.initUndistortRectifyMap
        x, y = compute_maps(self.matrix, self.distortion, self.rotation, rectified_matrix, size, cv2.CV_32FC1)
        valid_mask = (x > -0.5) & (y > -0.5) & (x < image.shape[1] - 0.5) & (y < image.shape[0] - 0.5)
        return cv2.remap(image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), valid_mask


@dataclass(frozen=True, eq=False)
class CameraPair:
    """The two physical cameras of a rig.

    Attributes:
        has_stored_rectification: the calibration says how to rectify, so other programs rectify identically.
        is_swapped: the calibration's first camera is the right one.
        rectified_views: the cameras of images that the calibration's own projections rectified,
            if those differ in focal length or centre row and so need resampling.
    """

    left: CameraModel
    right: CameraModel
    has_stored_rectification: bool = True
    is_swapped: bool = False
    rectified_views: CameraPair | None = None

    def swap_cameras(self) -> CameraPair:
        views = self.rectified_views and self.rectified_views.swap_cameras()
        return CameraPair(self.right, self.left, self.has_stored_rectification, not self.is_swapped, views)

    def transform_pixels(self, pixel_transform: np.ndarray, size: ImageSize | None) -> CameraPair:
        """Return the cameras of images of `size` whose pixels a 3 x 3 transform has moved."""
        left, right = (
            replace(camera, matrix=pixel_transform @ camera.matrix, size=size) for camera in (self.left, self.right)
        )
        views = self.rectified_views and self.rectified_views.transform_pixels(pixel_transform, size)
        return replace(self, left=left, right=right, rectified_views=views)


def is_rotation(matrices: np.ndarray) -> bool:
    """Return whether all (..., 3, 3) `matrices` are rotations, allowing for rounded text."""
    return bool(
        np.abs(matrices).max() < 2
        and np.allclose(matrices @ matrices.mT, np.eye(3), atol=1e-2)
        and (np.linalg.det(matrices) > 0).all()
    )


def is_rigid_transform(matrices: np.ndarray) -> bool:
    """Return whether all (..., 4, 4) `matrices` are rigid transforms, allowing for rounded text."""
    return is_rotation(matrices[..., :3, :3]) and np.allclose(matrices[..., 3, :], [0, 0, 0, 1])


def make_transform(rotation: np.ndarray, translation: ArrayLike = (0, 0, 0)) -> np.ndarray:
    """Return the 4 x 4 matrix of a 3 x 3 `rotation` followed by a (3,) `translation`."""
    return np.vstack([np.c_[rotation, translation], [0, 0, 0, 1]])


def compute_rectification(
    first: CameraModel, second: CameraModel, rotation: np.ndarray, translation: np.ndarray
) -> tuple[CameraModel, CameraModel, np.ndarray, np.ndarray]:
    """Return both cameras with their rectifying rotations, and 3 x 4 projections cropped to their overlap.

    `rotation` and `translation` take a point from the first camera's frame to the second's.
    """
    centre = (first.matrix[:2, 2] + second.matrix[:2, 2]).round()
    size = first.size or (int(centre[0]), int(centre[1]))
    cameras = first.matrix, first.distortion, second.matrix, second.distortion
    extrinsics, flags = (rotation.copy(), translation.reshape(3, 1).copy()), cv2.CALIB_ZERO_DISPARITY
    focal = min(first.matrix[1, 1], second.matrix[1, 1])
    projections = None
    if first.fisheye:
        # OpenCV fits the whole field of view, which near 180 degrees leaves no resolution.
        rotations = cv2.fisheye.stereoRectify(*cameras, size, *extrinsics, flags)[:2]
    else:
        # Cameras that converge keep separate principal points, or their views would barely overlap.
        flags *= bool(abs(rotation[0, 2]) < _MIN_CONVERGENCE_SINE)
        result = cv2.stereoRectify(*cameras, size, *extrinsics, flags=flags, alpha=0)
        rotations = result[:2]
        # OpenCV's crop fails where the distortion polynomial has no inverse at the image border.
        if focal / 3 < result[2][0, 0] < focal * 3:
            projections = result[2], result[3]
    if projections is None:
        left = np.array([[focal, 0, (size[0] - 1) / 2, 0], [0, focal, (size[1] - 1) / 2, 0], [0, 0, 1, 0]])
        projections = left, left + np.outer(focal * rotations[1] @ translation * [1, 1, 0], [0, 0, 0, 1])
    first, second = replace(first, rotation=rotations[0]), replace(second, rotation=rotations[1])
    return first, second, projections[0], projections[1]
