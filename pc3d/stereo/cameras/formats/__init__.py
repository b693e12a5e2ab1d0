"""Calibration files, whose layout is detected from their content."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.io.formats.common.normalization import get_metres_per_unit
from pc3d.stereo.cameras.formats import depthai, kalibr, kitti, middlebury, opencv, ros, zed
from pc3d.stereo.cameras.formats.entries import TextFile
from pc3d.stereo.cameras.geometry import LoadOptions, StereoGeometry

Reader = Callable[[list[TextFile], LoadOptions], StereoGeometry]


def _make_key_pattern(keys: str) -> str:
    """Return a pattern that matches one of `keys` in YAML, JSON or XML."""
    return rf'^[ \t]*({keys})[ \t]*:|"({keys})"[ \t]*:|<({keys})[ >]'


# The first pattern that matches selects the reader.
_READERS: dict[str, Reader] = {
    r"\[[ \t]*(left|right)_cam_": zed.read_calibration,
    r"^[ \t]*cam0[ \t]*=": middlebury.read_calibration,
    r"^[ \t]*\[image\]": ros.read_ini,
    _make_key_pattern("cameraData"): depthai.read_calibration,
    _make_key_pattern("T_BS"): kalibr.read_euroc,
    _make_key_pattern(r"cam\d+"): kalibr.read_camera_chain,
    _make_key_pattern("projection_matrix|P"): ros.read_camera_info,
    r"opencv[-_](matrix|storage)": opencv.read_calibration,
    _make_key_pattern("camera_matrix|distortion_model"): ros.read_camera_info,
    _make_key_pattern(r"P\d|P_rect_\d+|Tr\w*|calib_time"): kitti.read_calibration,
}
_READERS_BY_OPTION: dict[str, tuple[Reader, ...]] = {
    "cameras": (kitti.read_calibration, kalibr.read_camera_chain, depthai.read_calibration),
    "units": (opencv.read_calibration,),
    "lens": (opencv.read_calibration, ros.read_ini),
}
# These state metres, but hold whatever unit the calibration target was measured in.
_TARGET_UNIT_READERS = (ros.read_camera_info, ros.read_ini, kalibr.read_camera_chain, kalibr.read_euroc)
_MAX_BASELINE_WITHOUT_UNITS = 5.0  # m


def is_calibration_file(path: Path) -> bool:
    """Return whether a file has the layout of a calibration. It may still fail to load."""
    try:
        return _detect_reader(TextFile.from_path(path)) is not None
    except InputError:
        return False


def load_geometry(paths: Sequence[AnyPath], options: LoadOptions) -> StereoGeometry:
    """Read one calibration from `paths`, with the reader that their content selects."""
    files = [TextFile.from_path(path) for path in paths]
    # KITTI's reader accepts the most spellings, and its error lists the supported layouts.
    reader, *other_readers = (_detect_reader(file) or kitti.read_calibration for file in files)
    for file, other_reader in zip(files[1:], other_readers, strict=True):
        if other_reader is not reader:
            raise InputError(
                f"{files[0].path} and {file.path} have different calibration formats; give the files of one calibration"
            )
    with np.errstate(all="ignore"):  # Rig refuses what overflows.
        geometry = reader(files, options)
        if reader in _TARGET_UNIT_READERS and geometry.baseline > _MAX_BASELINE_WITHOUT_UNITS:
            geometry, options = _convert_units(geometry, options.units), replace(options, units=None)
    for name, value in vars(options).items():
        if value is not None and reader not in _READERS_BY_OPTION[name]:
            raise InputError(f"{files[0].path}: the option {name} does not apply to this format; omit it")
    return geometry


def _detect_reader(file: TextFile) -> Reader | None:
    patterns = (pattern for pattern in _READERS if re.search(pattern, file.text, re.I | re.M))
    return _READERS.get(next(patterns, ""))


def _convert_units(geometry: StereoGeometry, units: str | None) -> StereoGeometry:
    if units is None:
        raise InputError(
            f"{geometry.source}: a baseline of {geometry.baseline:.4g} m is implausible; "
            "state its unit with --calib-units (m, cm, mm or in)"
        )
    scale = [1, 1, 1, get_metres_per_unit(units)]
    return replace(geometry, left=geometry.left * scale, right=geometry.right * scale)
