"""Stereo calibration from image pairs of a chessboard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_output_path
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.stereo.cameras.camera_model import CameraModel, ImageSize
from pc3d.stereo.cameras.formats import opencv
from pc3d.stereo.cameras.geometry import rectify_cameras
from pc3d.stereo.cameras.rig import Rig
from pc3d.stereo.io.images import AnyImage, StereoPair

_MIN_PAIRS = 3
_BOARD_DETECTION_PAIRS = 8
_MAX_BOARD_CORNERS = 200
_MAX_REPROJECTION_ERROR = 2.0  # px
_OUTLIER_FACTOR = 2.5  # times the median error of the pairs
_MIN_TILT = np.radians(10)  # between two boards; parallel boards do not constrain the focal length
_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_MAX_ITER | cv2.TERM_CRITERIA_EPS, 100, 1e-7)

ImagePairs = Sequence[tuple[AnyImage, AnyImage | None]]
CornerGrids = tuple[np.ndarray, np.ndarray]  # (rows, columns, 2) pixels in the left and the right image


@dataclass(frozen=True, eq=False)
class Calibration:
    """Two calibrated cameras and the quality of the fit.

    Attributes:
        transform: 3 x 4, from the left camera's frame to the right one's, in metres.
        error: the root mean square reprojection error of the corners, in pixels.
        board: the inner corner counts, as columns and rows.
        pair_count: the number of pairs in the fit.
        rejected_pairs: maps the name of each excluded pair to the reason.
    """

    left: CameraModel
    right: CameraModel
    transform: np.ndarray
    error: float
    board: ImageSize
    pair_count: int
    rejected_pairs: dict[str, str]

    @property
    def rig(self) -> Rig:
        return Rig.from_geometry(rectify_cameras(Path("the calibration"), self.left, self.right, self.transform))

    def save(self, path: AnyPath) -> None:
        """Write OpenCV's YAML or XML, which `Rig.load` reads."""
        width, height = self.left.size or (0, 0)
        values: dict[str, Any] = {"image_width": width, "image_height": height, "units": "m"}
        values |= {"distortion_model": "fisheye" if self.left.fisheye else "pinhole"}
        for side, camera in enumerate((self.left, self.right), 1):
            values |= {f"M{side}": camera.matrix, f"D{side}": camera.distortion[None]}
        values |= {"R": self.transform[:, :3].copy(), "T": self.transform[:, 3:].copy()}
        opencv.write_calibration(check_output_path(path), values | {"reprojection_error": self.error})


def calibrate(
    pairs: ImagePairs,
    square: float,
    board: ImageSize | None = None,
    fisheye: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Calibration:
    """Calibrate from ten or more pairs that show the whole board at different positions and tilts.

    Args:
        square: the side length of a square, in metres.
        board: the inner corner counts, as columns and rows; by default they are detected.
    """
    if not 0 < square < 2:
        raise InputError(f"square is {square}; give the side of a square in metres, below 2")
    if board and not 3 <= min(board) <= max(board) <= _MAX_BOARD_CORNERS:
        raise InputError(f"board is {board}; give 3 to {_MAX_BOARD_CORNERS} inner corners a side")
    views, rejected_pairs, size = _detect_views(pairs, board or _detect_board_size(pairs), progress)
    while True:
        if len(views) < _MIN_PAIRS or size is None:
            raise InputError(
                f"the board was found in {len(views)} of {len(pairs)} pairs; give ten or more that "
                "show all of it, and count its inner corners"
            )
        rows, columns, _ = next(iter(views.values()))[0].shape
        board_points = np.zeros((rows * columns, 1, 3))
        board_points[:, 0, :2] = np.mgrid[:columns, :rows].T.reshape(-1, 2) * square
        left, right, transform, errors = _fit_cameras(board_points, list(views.values()), size, fisheye)
        if errors.max() <= max(_OUTLIER_FACTOR * np.median(errors), 0.3):
            break
        outlier_name = list(views)[errors.argmax()]
        rejected_pairs[outlier_name] = f"the reprojection error is {errors.max():.2f} px"
        del views[outlier_name]
    if (error := float(np.sqrt(np.mean(errors**2)))) > _MAX_REPROJECTION_ERROR:
        raise InputError(
            f"the reprojection error is {error:.1f} px; check that the images of each pair are synchronized "
            "and the board is flat, and use --fisheye for a very wide lens"
        )
    return Calibration(left, right, transform, error, (columns, rows), len(views), rejected_pairs)


def _detect_views(
    pairs: ImagePairs, board: ImageSize, progress: ProgressCallback
) -> tuple[dict[str, CornerGrids], dict[str, str], ImageSize | None]:
    """Return the corners by pair name, the reasons for rejected pairs, and the image size."""
    views, rejected_pairs, size = {}, {}, None
    for index, images in enumerate(pairs):
        progress("Finding corners", index, len(pairs))
        pair = StereoPair.from_images(*images)
        name = pair.name if isinstance(images[0], str | Path) else f"pair {index}"
        if (size := size or pair.size) != pair.size:
            raise InputError(f"{name} differ in size from the first pair; give images of one size")
        left, right = (_detect_corners(image, board) for image in pair.grey)
        if left is None or right is None:
            rejected_pairs[name] = "the whole board is not in both views"
        else:
            views[name] = left, _align_corner_order(right, left)
    return views, rejected_pairs, size


def _detect_board_size(pairs: ImagePairs) -> ImageSize:
    """Return the size with the most detected corners. Without a known size, detection is often partial."""
    subset = pairs[:: len(pairs) // _BOARD_DETECTION_PAIRS + 1]
    grids = (_detect_corners(image, None) for images in subset for image in StereoPair.from_images(*images).grey)
    size_counts = Counter((len(grid[0]), len(grid)) for grid in grids if grid is not None)
    if not size_counts:
        raise InputError("no chessboard was found; count its inner corners, and give --board")
    return max(size_counts, key=lambda size: size_counts[size] * size[0] * size[1])


def _detect_corners(image: np.ndarray, board: ImageSize | None) -> np.ndarray | None:
    """Return the (rows, columns, 2) corner pixels with rows <= columns, or None if there is no board."""
    flags = cv2.CALIB_CB_NORMALIZE_IMAGE | (0 if board else cv2.CALIB_CB_LARGER)
    is_detected, corners, metadata = cv2.findChessboardCornersSBWithMeta(image, board or (3, 3), flags)
    if not is_detected and board:  # The quad-based detector tolerates more distortion.
        is_detected, corners = cv2.findChessboardCorners(image, board)
        metadata = np.empty(board[::-1])
    if not is_detected:
        return None
    grid: np.ndarray = corners.reshape(*metadata.shape, 2)
    spacing = min(np.linalg.norm(np.diff(grid, axis=axis), axis=2).min() for axis in (0, 1))
    # A window that includes the next corner or the board's border biases the refinement.
    window = (int(np.clip(0.3 * spacing, 2, 15)),) * 2
    grid = cv2.cornerSubPix(image, corners, window, (-1, -1), _TERMINATION_CRITERIA).reshape(grid.shape)
    grid = grid if len(grid) <= len(grid[0]) else grid.swapaxes(0, 1)
    return grid if np.linalg.det(grid[[0, -1], [-1, 0]] - grid[0, 0]) > 0 else grid[::-1]


def _align_corner_order(grid: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Rotate `grid` to start at the same corner as `reference`, since a board is rotationally symmetric."""
    candidates = [rotated for k in range(4) if (rotated := np.rot90(grid, k)).shape == reference.shape]
    return min(
        candidates or [grid],
        key=lambda candidate: float((candidate.reshape(-1, 2) - reference.reshape(-1, 2)).std(axis=0).sum()),
    )


def _fit_cameras(
    board_points: np.ndarray, views: list[CornerGrids], size: ImageSize, fisheye: bool
) -> tuple[CameraModel, CameraModel, np.ndarray, np.ndarray]:
    """Return both cameras, the 3 x 4 transform between them, and each pair's RMS reprojection error."""
    dtype = np.float64 if fisheye else np.float32
    object_points = [board_points.astype(dtype).reshape(1, -1, 3)] * len(views)
    image_points = [[view[side].astype(dtype).reshape(1, -1, 2) for view in views] for side in (0, 1)]
    module: Any = cv2.fisheye if fisheye else cv2
    flags = cv2.CALIB_RECOMPUTE_EXTRINSIC | cv2.CALIB_FIX_SKEW if fisheye else 0
    calibrate_camera = module.calibrate if fisheye else module.calibrateCamera
    calibrate_pair = module.stereoCalibrate if fisheye else partial(module.stereoCalibrateExtended, R=None, T=None)
    try:
        left_guess, right_guess = (
            calibrate_camera(object_points, corners, size, None, None, flags=flags)[1:3] for corners in image_points
        )
        result = calibrate_pair(
            object_points, *image_points, *left_guess, *right_guess, size,
            flags=flags | cv2.CALIB_USE_INTRINSIC_GUESS, criteria=_TERMINATION_CRITERIA,
        )  # fmt: skip
    except cv2.error as error:
        raise InputError("these views do not constrain a calibration; tilt and move the board more") from error
    cameras = [CameraModel(result[index], result[index + 1].ravel(), fisheye, size) for index in (1, 3)]
    transform, squared_errors = np.c_[result[5], result[6].ravel()], np.zeros(len(views))
    extrinsics = zip(*(result[7:9] if fisheye else result[9:11]), strict=True)
    poses = [np.c_[cv2.Rodrigues(rotation)[0], translation.ravel()] for rotation, translation in extrinsics]
    normals = np.array([pose[:, 2] for pose in poses])
    if (normals @ normals.T).min() > np.cos(_MIN_TILT):
        raise InputError("the board has the same orientation in all pairs; tilt it in different directions")
    for index, pose in enumerate(poses):
        left_points = board_points @ pose[:, :3].T + pose[:, 3]
        right_points = left_points @ transform[:, :3].T + transform[:, 3]
        for camera, corners, points in zip(cameras, image_points, (left_points, right_points), strict=True):
            pixels = module.projectPoints(points, np.zeros(3), np.zeros(3), camera.matrix, camera.distortion)[0]
            squared_errors[index] += np.mean(np.sum((pixels.reshape(1, -1, 2) - corners[index]) ** 2, axis=2))
    return cameras[0], cameras[1], transform, np.sqrt(squared_errors / 2)
