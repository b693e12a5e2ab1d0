"""Calibration files of a known camera pair."""

import cv2
import numpy as np
import yaml

CAMERA_MATRIX = np.array([[400.0, 0, 160], [0, 400, 120], [0, 0, 1]])
ROTATION_VECTOR, TRANSLATION = np.array([0.02, -0.015, 0.01]), np.array([-0.1, 0.002, 0])
DISTORTION_COEFFICIENTS = {"radtan": [-0.25, 0.08, 0.001, -0.001], "equidistant": [0.05, -0.02, 0.01, 0.001]}


def write_kalibr(path, model="radtan", **changes):
    camera = {"camera_model": "pinhole", "intrinsics": [400, 400, 160, 120]}
    camera |= {"distortion_model": model, "distortion_coeffs": DISTORTION_COEFFICIENTS.get(model, [0] * 4)}
    camera |= {"resolution": [320, 240]}
    transform = np.r_[np.c_[cv2.Rodrigues(ROTATION_VECTOR)[0], TRANSLATION], [[0, 0, 0, 1]]].tolist()
    second_camera = {k: v for k, v in (camera | {"T_cn_cnm1": transform} | changes).items() if v is not None}
    path.write_text(yaml.safe_dump({"cam0": camera, "cam1": second_camera}))
    return path


def write_ros(directory, right_tx=-40.0):
    def make_matrix_node(values):
        return {"rows": len(values), "cols": len(values[0]), "data": np.ravel(values).tolist()}

    for name, tx in (("left", 0), ("right", right_tx)):
        values = {"image_width": 320, "image_height": 240, "camera_name": name}
        values |= {"camera_matrix": make_matrix_node(CAMERA_MATRIX), "distortion_model": "plumb_bob"}
        values |= {"distortion_coefficients": make_matrix_node([[0.0] * 5])}
        values |= {"rectification_matrix": make_matrix_node(np.eye(3))}
        values |= {"projection_matrix": make_matrix_node(np.c_[CAMERA_MATRIX, [tx, 0, 0]])}
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(values))
    return directory / "left.yaml", directory / "right.yaml"


# The colour cameras lie 6 cm left and 44 cm right of camera 0; the grey ones are 60 cm apart.
CAMERAS = "".join(
    f"P{camera}: 700 0 600 {right_tx} 0 700 180 0 0 0 1 0\n" for camera, right_tx in enumerate([0, -420, 42, -308])
)
KITTI_VELODYNE_CALIBRATION = "Tr: 0 -1 0 0 0 0 -1 -0.1 1 0 0 -0.3\n"
KITTI_RAW_CALIBRATION = "calib_time: 09-Jan-2012 13:57:47\nS_rect_02: 1242 375\n" + CAMERAS.replace("P", "P_rect_0")
