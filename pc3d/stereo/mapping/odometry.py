"""Frame-to-frame visual odometry, for sequences without poses."""

import cv2
import numpy as np

from pc3d.stereo.cameras.alignment import MIN_CORRESPONDENCES, Correspondences
from pc3d.stereo.cameras.camera_model import make_transform
from pc3d.stereo.cameras.rig import CAMERA_TO_CLOUD
from pc3d.stereo.io.images import to_grey
from pc3d.stereo.reconstruction.reconstruction import StereoCloud

_MAX_REPROJECTION_ERROR = 1.5  # px


def estimate_relative_pose(previous: StereoCloud, current: StereoCloud) -> np.ndarray | None:
    """Return the 4 x 4 transform from the camera of `current` to that of `previous`; None for too few inliers.

    It solves PnP for features of the previous image, with depths from its cloud.
    """
    if previous.left is None or current.left is None:
        return None
    correspondences = Correspondences.from_features(to_grey(previous.left), to_grey(current.left))
    x, y = np.rint(correspondences.left).astype(int).T
    depth = previous.scatter_to_image(previous.xyz @ previous.rotation[:, 0], np.nan)[y, x]
    valid_mask, camera_matrix = np.isfinite(depth), previous.rig.camera_matrices[0]
    if valid_mask.sum() < MIN_CORRESPONDENCES:
        return None
    points = np.c_[correspondences.left, np.ones(len(x))] @ np.linalg.inv(camera_matrix).T * depth[:, None]
    is_solved, rotation_vector, translation, inliers = cv2.solvePnPRansac(
        points[valid_mask], correspondences.right[valid_mask].astype(float), camera_matrix, np.zeros(4),
        iterationsCount=500, reprojectionError=_MAX_REPROJECTION_ERROR,
    )  # fmt: skip
    if not is_solved or len(inliers) < MIN_CORRESPONDENCES:
        return None
    rotation = CAMERA_TO_CLOUD @ cv2.Rodrigues(rotation_vector)[0] @ CAMERA_TO_CLOUD.T
    return np.linalg.inv(make_transform(rotation, CAMERA_TO_CLOUD @ translation.ravel()))
