"""OpenCV's YAML, XML and JSON storage, under the names that its samples and most tutorials use."""

import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from pc3d.core.files import create_atomic_path
from pc3d.io.formats.common.normalization import get_metres_per_unit
from pc3d.stereo.cameras.camera_model import CameraModel
from pc3d.stereo.cameras.formats.entries import CalibrationEntries, TextFile
from pc3d.stereo.cameras.geometry import (
    LoadOptions,
    StereoGeometry,
    attach_cameras,
    make_camera_matrix,
    make_camera_model,
    order_cameras,
    rectify_cameras,
)

_KEY_STEMS = {
    "M": ("M", "K", "cameraMatrix", "mtx", "intrinsic", "intrinsics"),
    "D": ("D", "distCoeffs", "dist", "distortion", "distortionCoefficients"),
    "R": ("R", "rect"),
    "P": ("P", "proj", "projMatrix"),
}
_SIDES = {1: ("1", "l", "left"), 2: ("2", "r", "right")}
_SIZE_KEYS = ("imageSize", "size", "resolution")
_TRANSLATION_KEYS, _ROTATION_KEYS = ("T", "trans", "translation"), ("R", "rot", "rotation")
_METRE_RANGE, _MILLIMETRE_RANGE = (0, 2), (20, 2000)  # baselines whose unit is unambiguous


def read_calibration(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    documents = [CalibrationEntries.from_document(file) for file in files]
    path = next((entries.path for entries in documents if entries.has_key("T", "P2")), files[0].path)
    entries = CalibrationEntries(path, tuple(item for document in documents for item in document.values.items()))

    has_intrinsics, has_projections = (entries.has_key(*_get_keys("M", 1)), entries.has_key(*_get_keys("P", 2)))
    rectification = entries.find_array((3, 3), *_get_keys("R", 2))
    if has_intrinsics and not (has_projections and rectification is not None):
        translation = entries.get_array((3,), *_TRANSLATION_KEYS)
        rotation = entries.get_array((-1,), *_ROTATION_KEYS)
        transform = np.c_[
            cv2.Rodrigues(rotation)[0] if len(rotation) == 3 else entries.get_array((3, 3), *_ROTATION_KEYS),
            translation * _find_metres_per_unit(entries, options, float(np.linalg.norm(translation))),
        ]
        first, second = (_read_camera(entries, options, side) for side in _SIDES)
        return rectify_cameras(path, first, second, transform)

    if has_projections:
        left, right = (entries.get_array((3, 4), *_get_keys("P", side)) for side in _SIDES)
    elif entries.has_key("Q"):
        left, right = _convert_reprojection(entries.get_array((4, 4), "Q"))
    else:
        raise entries.make_error("M1 is missing; give the file of intrinsics too, or P1 and P2")
    scale = [1, 1, 1, _find_metres_per_unit(entries, options, abs(StereoGeometry(path, left, right).baseline))]
    geometry = StereoGeometry(path, left * scale, right * scale, entries.find_size(*_SIZE_KEYS))
    if has_intrinsics:
        first, second = (
            _read_camera(entries, options, side, entries.get_array((3, 3), *_get_keys("R", side))) for side in _SIDES
        )
        return order_cameras(attach_cameras(geometry, first, second))
    if rectification is not None and not np.allclose(rectification, np.eye(3)):
        warnings.warn(f"{path}: M1 is missing, so images must be rectified already", stacklevel=2)
    return geometry


def write_calibration(path: Path, values: dict[str, Any]) -> None:
    """Write XML if the suffix says so, and otherwise YAML."""
    suffix = ".xml" if path.suffix.lower() == ".xml" else ".yml"
    storage = cv2.FileStorage(suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    for key, value in values.items():
        storage.write(key, value)
    with create_atomic_path(path) as temporary_path:
        temporary_path.write_text(storage.releaseAndGetString(), encoding="utf-8")


def _get_keys(stem: str, side: int) -> list[str]:
    parts = [(name, affix) for name in _KEY_STEMS[stem] for affix in _SIDES[side]]
    return [name + affix for name, affix in parts] + [affix + name for name, affix in parts if len(affix) > 1]


def _read_camera(
    entries: CalibrationEntries, options: LoadOptions, side: int, rotation: np.ndarray | None = None
) -> CameraModel:
    keys, model = _get_keys("D", side), entries.get_text("distortionModel", "model")
    if entries.has_key(fisheye_key := f"D_{_SIDES[side][2]}_FE"):  # of Stereolabs' calibration tool
        keys, model = [fisheye_key], "fisheye"
    return make_camera_model(
        entries.path,
        entries.get_array((3, 3), *_get_keys("M", side)),
        options.lens or model,
        entries.get_array((-1,), *keys),
        entries.find_size(*_SIZE_KEYS),
        rotation,
    )


def _find_metres_per_unit(entries: CalibrationEntries, options: LoadOptions, baseline: float) -> float:
    """Return the metres per unit. The unit is that of the chessboard, and is seldom stated."""
    if units := options.units or entries.get_text("units"):
        return get_metres_per_unit(units)
    if baseline <= _METRE_RANGE[1]:
        return 1.0
    if _MILLIMETRE_RANGE[0] <= baseline <= _MILLIMETRE_RANGE[1]:
        warnings.warn(
            f"{entries.path} states no unit, so its baseline of {baseline:.4g} is taken as "
            "millimetres; --calib-units overrides that",
            stacklevel=2,
        )
        return 0.001
    raise entries.make_error(
        f"its baseline of {baseline:.4g} has no unit and is implausible in metres; "
        "give --calib-units (m, cm, mm or in), or calibrate with the correct square size"
    )


def _convert_reprojection(q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both projections, given the 4 x 4 matrix of `reprojectImageTo3D` at any scale."""
    q = q / (q[0, 0] or 1)
    fx, aspect, baseline = q[2, 3], 1 / q[1, 1], 1 / q[3, 2] if q[3, 2] else 0
    left = np.c_[make_camera_matrix(fx, fx * aspect, -q[0, 3], -q[1, 3] * aspect), np.zeros(3)]
    right = left.copy()
    right[0, 2:] += q[3, 3] * baseline, -fx * baseline
    return left, right
