"""A ZED camera's factory file, SN<serial>.conf, which has a calibration for each resolution."""

import configparser
from dataclasses import replace

import cv2
import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.cameras.camera_model import CameraModel
from pc3d.stereo.cameras.formats.entries import CalibrationEntries, TextFile, check_file_count
from pc3d.stereo.cameras.geometry import (
    LoadOptions,
    StereoGeometry,
    make_camera_matrix,
    make_camera_model,
    rectify_cameras,
)

_SIZES = {
    "HD": (1280, 720),
    "FHD": (1920, 1080),
    "2K": (2208, 1242),
    "VGA": (672, 376),
    "FHD1200": (1920, 1200),
    "SVGA": (960, 600),
    "QHDPLUS": (3200, 1800),
    "4K": (3840, 2160),
}
_PINHOLE_KEYS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4")
_FISHEYE_KEYS = ("k1", "k2", "k3", "k4")
_MIN_BASELINE, _MAX_BASELINE = 15, 5000  # mm; the upper range is for pairs of single cameras


def read_calibration(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    check_file_count(files, 1)
    sections = _parse_sections(files[0])
    modes = [mode for mode in _SIZES if sections.has_key(f"LEFT_CAM_{mode}")]
    if not modes:
        raise sections.make_error(f"there is no [LEFT_CAM_*] section for {', '.join(_SIZES)}; download the file again")
    stereo = sections.get_section("[STEREO]")
    modes = [mode for mode in modes if stereo.has_key(f"CV_{mode}")] or modes
    first, *other_modes = (_read_mode(sections, stereo, mode) for mode in modes)
    return replace(first, other_modes=tuple(other_modes))


def _parse_sections(file: TextFile) -> CalibrationEntries:
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), allow_unnamed_section=True
    )
    # Only headers and assignments count, so titles and indentation are ignored.
    lines = (line.strip() for line in file.text.splitlines())
    try:
        parser.read_file(line if "=" in line[1:] or line[:1] == "[" else "" for line in lines)
    except configparser.Error as error:
        cause = " ".join(str(error).split())[:120]
        raise InputError(f"{file.path}: invalid INI syntax ({cause}); download it again") from error
    return CalibrationEntries(file.path, {name: dict(parser[name]) for name in parser.sections()})


def _read_mode(sections: CalibrationEntries, stereo: CalibrationEntries, mode: str) -> StereoGeometry:
    baseline = stereo.get_number("Baseline")
    if not _MIN_BASELINE <= baseline <= _MAX_BASELINE:
        raise stereo.make_error(
            f"has an implausible baseline of {baseline:.4g} mm; "
            f"expected {_MIN_BASELINE} to {_MAX_BASELINE:,} millimetres"
        )
    rotation = np.array([stereo.get_number(f"{key}_{mode}") for key in ("RX", "CV", "RZ")])
    # Stereolabs stores OpenCV's translation T with only its x negated.
    ty, tz = (stereo.get_number(f"{key}_{mode}", key, default=0) for key in ("TY", "TZ"))
    transform = np.c_[cv2.Rodrigues(rotation)[0], np.array([-baseline, ty, tz]) / 1000]
    left, right = (_read_camera(sections, side, mode) for side in ("LEFT", "RIGHT"))
    return rectify_cameras(sections.path, left, right, transform)


def _read_camera(sections: CalibrationEntries, side: str, mode: str) -> CameraModel:
    camera = coefficients = sections.get_section(f"[{side}_CAM_{mode}]")
    matrix = make_camera_matrix(*(camera.get_number(key) for key in ("fx", "fy", "cx", "cy")))
    # The SDK applies [*_DISTO]. Coefficients beside it in a camera section are an approximation.
    if sections.has_key(f"{side}_DISTO"):
        shared = sections.get_section(f"[{side}_DISTO]")
        if not camera.has_key("k1") or _read_coefficients(shared, _PINHOLE_KEYS).any():
            coefficients = shared
    coefficients.get_value("k1")  # The others default to 0.
    # The fisheye model has no tangential terms, and only the rational model has k5 and k6.
    is_fisheye = (
        coefficients.has_key("k4")
        and not coefficients.has_key("k5", "k6")
        and not _read_coefficients(coefficients, ("p1", "p2")).any()
        and (coefficients.get_number("k4") != 0 or not coefficients.has_key("p1"))
    )
    model, keys = ("fisheye", _FISHEYE_KEYS) if is_fisheye else ("pinhole", _PINHOLE_KEYS)
    distortion = _read_coefficients(coefficients, keys)
    return make_camera_model(sections.path, matrix, model, distortion, _SIZES[mode])


def _read_coefficients(section: CalibrationEntries, keys: tuple[str, ...]) -> np.ndarray:
    return np.array([section.get_number(key, default=0) for key in keys], np.float64)
