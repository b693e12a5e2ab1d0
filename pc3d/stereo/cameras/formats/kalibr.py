"""The YAML files of Kalibr and EuRoC, which describe a camera with the same keys."""

import re

import numpy as np

from pc3d.stereo.cameras.camera_model import CameraModel, is_rigid_transform
from pc3d.stereo.cameras.formats.entries import CalibrationEntries, TextFile, check_file_count
from pc3d.stereo.cameras.geometry import (
    LoadOptions,
    StereoGeometry,
    make_camera_matrix,
    make_camera_model,
    rectify_cameras,
)


def read_euroc(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    """Read each camera's sensor.yaml, which has its pose on the body."""
    check_file_count(files, 2, "two files, the left camera's and the right one's")
    first, second = map(CalibrationEntries.from_document, files)
    transform = np.linalg.inv(_read_transform(second, "T_BS")) @ _read_transform(first, "T_BS")
    return rectify_cameras(second.path, _read_camera(first), _read_camera(second), transform.round(12))


def read_camera_chain(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    """Read two cameras of a chain, in which each has the transform from the previous one."""
    check_file_count(files, 1)
    chain = CalibrationEntries.from_document(files[0])
    if not (pair := re.fullmatch(r"\D*(\d{1,2})\D+(\d{1,2})", options.cameras or "0,1")):
        raise chain.make_error(f"cameras is {options.cameras!r}; give two camera indices, as in 0,1")
    first_index, second_index = int(pair[1]), int(pair[2])
    first, second = (chain.get_section(f"cam{index}") for index in (first_index, second_index))
    transform: np.ndarray = np.eye(4)
    for index in range(min(first_index, second_index), max(first_index, second_index)):
        transform = _read_transform(chain.get_section(f"cam{index + 1}"), "T_cn_cnm1") @ transform
    transform = transform if first_index < second_index else np.linalg.inv(transform)
    return rectify_cameras(chain.path, _read_camera(first), _read_camera(second), transform)


def _read_transform(entries: CalibrationEntries, key: str) -> np.ndarray:
    if not is_rigid_transform(transform := entries.get_array((4, 4), key)):
        raise entries.make_error(f"{key} is not a rigid transform in row-major order; correct it")
    return transform


def _read_camera(entries: CalibrationEntries) -> CameraModel:
    if (model := entries.get_text("camera_model")).lower() not in ("", "pinhole"):
        raise entries.make_error(
            f"has the unknown lens model {model[:40]!r}; calibrate with pinhole-radtan or pinhole-equi"
        )
    return make_camera_model(
        entries.path,
        make_camera_matrix(*entries.get_array((4,), "intrinsics")),
        str(entries.get_value("distortion_model")),
        entries.get_array((-1,), "distortion_coeffs", "distortion_coefficients"),
        entries.get_size("resolution"),
    )
