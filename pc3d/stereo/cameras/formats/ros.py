"""ROS calibrations: camera YAML files, printed CameraInfo messages and the INI format."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.cameras.camera_model import CameraModel, ImageSize
from pc3d.stereo.cameras.formats.entries import CalibrationEntries, TextFile
from pc3d.stereo.cameras.geometry import (
    LoadOptions,
    StereoGeometry,
    attach_cameras,
    make_camera_matrix,
    make_camera_model,
)

_INI_KEYS = re.compile(
    r"^[ \t]*(width|height|camera matrix|distortion|rectification|projection)\b"
    r"([^\[]*?)(?=^[ \t]*[a-z]{4}|\[|\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_SIDE_PATTERN = re.compile(r"left|(?<!b)right", re.IGNORECASE)


class _CameraInfo(NamedTuple):
    path: Path
    name: str
    model: CameraModel
    projection: np.ndarray


def read_camera_info(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    cameras = []
    for entries in map(CalibrationEntries.from_document, files):
        header = entries.get_section("header") if entries.has_key("header") else entries
        name = entries.get_text("camera_name") or header.get_text("frame_id")
        model = entries.get_text("distortion_model") or "plumb_bob"
        cameras.append(_read_camera(entries, name, model))
    return _pair_cameras(cameras)


def read_ini(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    """Read one file for each camera, or the calibrator's ost.txt, which holds both."""
    cameras = []
    for file in files:
        for text in re.split(r"(?i)\[image\]", re.sub("#.*", "", file.text))[1:]:
            entries = CalibrationEntries(file.path, tuple(_INI_KEYS.findall(text)))
            name = " ".join(re.findall(r"(?m)^[ \t]*\[.*", text))
            cameras.append(_read_camera(entries, name, options.lens or ""))
    return _pair_cameras(cameras)


def _read_camera(entries: CalibrationEntries, name: str, model: str) -> _CameraInfo:
    pixel_transform, size = _read_pixel_transform(entries)
    rotation = entries.get_array((3, 3), "rectification_matrix", "rectification", "R")
    camera = make_camera_model(
        entries.path,
        pixel_transform @ entries.get_array((3, 3), "camera_matrix", "K"),
        model,
        entries.get_array((-1,), "distortion_coefficients", "distortion", "D"),
        size,
        rotation if rotation.any() else None,  # Drivers of rectified streams may leave it unset.
    )
    projection = entries.get_array((3, 4), "projection_matrix", "projection", "P")
    return _CameraInfo(entries.path, name, camera, pixel_transform @ projection)


def _read_pixel_transform(entries: CalibrationEntries) -> tuple[np.ndarray, ImageSize | None]:
    """Return the 3 x 3 transform from calibrated to published pixels, and the published size.

    As in image_geometry, the region of interest is in unbinned pixels and is applied first.
    """
    if not entries.has_key("image_width", "width", "roi", "binning_x", "binning_y"):
        return np.eye(3), None
    full_size = entries.get_size()
    offset, size = np.zeros(2), np.array(full_size)
    if entries.has_key("roi"):
        section = entries.get_section("roi")
        keys = "x_offset", "y_offset", "width", "height"
        if (roi := np.array([section.get_number(key, default=0) for key in keys])).any():
            offset, size = roi[:2], roi[2:]
    binning = np.array([entries.get_number(f"binning_{axis}", default=0) or 1 for axis in "xy"])
    if ((offset < 0) | (offset + size > full_size) | (binning < 1) | (size < binning)).any():
        raise entries.make_error(
            f"roi and binning do not fit its image of {full_size[0]} x {full_size[1]}; correct them"
        )
    width, height = map(int, size // binning)
    return make_camera_matrix(*(1 / binning), *(-offset / binning)), (width, height)


def _pair_cameras(cameras: list[_CameraInfo]) -> StereoGeometry:
    if len(cameras) != 2:
        raise InputError(
            f"{cameras[0].path}: a ROS calibration needs two cameras, got {len(cameras)}; "
            "give two files, the left camera's and the right one's"
        )
    # Tx is -fx times the camera's x position, so it orders cameras that have no names.
    cameras = sorted(cameras, key=lambda camera: -camera.projection[0, 3])
    left, right = cameras[::-1] if _infer_camera_sides(cameras) == ["right", "left"] else cameras
    if left.model.size != right.model.size:
        raise InputError(f"{left.path} and {right.path} differ in image size; give one stereo pair")
    if left.projection[0, 3] < 0 == right.projection[0, 3]:
        # depthai-ros writes the right camera's Tx into the left camera's projection.
        left = left._replace(projection=left.projection * [1, 1, 1, -1])
    path = left.path if left.projection[0, 3] else right.path
    geometry = StereoGeometry(path, left.projection, right.projection, left.model.size)
    return attach_cameras(geometry, left.model, right.model)


def _infer_camera_sides(cameras: list[_CameraInfo]) -> list[str]:
    """Return "left" and "right" in the order of `cameras`, from the first names that contain both."""
    candidates = ((camera.name, camera.path.name, camera.path.parent.name) for camera in cameras)
    for names in zip(*candidates, strict=True):
        sides = [side.lower() for name in names for side in _SIDE_PATTERN.findall(name)[-1:]]
        if len(set(sides)) == 2:
            return sides
    return []
