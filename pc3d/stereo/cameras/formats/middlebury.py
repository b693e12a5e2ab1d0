"""The calib.txt of Middlebury and ETH3D: lines of `key=value`, with the baseline in millimetres."""

import re

import numpy as np

from pc3d.stereo.cameras.formats.entries import CalibrationEntries, TextFile, check_file_count
from pc3d.stereo.cameras.geometry import LoadOptions, StereoGeometry


def read_calibration(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    check_file_count(files, 1)
    lines = (line.partition("#")[0].partition("=") for line in files[0].text.splitlines())
    entries = CalibrationEntries(
        files[0].path, tuple((key, re.findall(r"[^\s\[\];,]+", value)) for key, _, value in lines)
    )
    left, right = (np.c_[entries.get_array((3, 3), key), np.zeros(3)] for key in ("cam0", "cam1"))
    right[0, 3] = -right[0, 0] * entries.get_number("baseline") / 1000
    if entries.has_key("doffs"):
        right[0, 2] = left[0, 2] + entries.get_number("doffs")
    return StereoGeometry(entries.path, left, right, entries.find_size())
