"""KITTI's calibration files: lines of `key: numbers`."""

import re
from dataclasses import replace

import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.cameras.camera_model import CameraModel, is_rotation
from pc3d.stereo.cameras.formats.entries import CalibrationEntries, TextFile
from pc3d.stereo.cameras.geometry import LoadOptions, StereoGeometry, attach_cameras, make_camera_model

CAMERA_PAIRS = {"colour": (2, 3), "grey": (0, 1)}
_SEPARATORS = re.compile(r"[\s:=,;\"']+")


def parse_entries(file: TextFile) -> CalibrationEntries:
    """Parse lines of `key: numbers`, allowing comments and any common separator."""
    rows = (_SEPARATORS.sub(" ", line.partition("#")[0]).split() for line in file.text.splitlines())
    return CalibrationEntries(file.path, tuple((row[0], row[1:]) for row in rows if row))


def find_velodyne_to_camera(entries: CalibrationEntries) -> np.ndarray | None:
    """Return the 4 x 4 transform from the laser scanner to camera 0, if the file has it."""
    transform = entries.find_array((3, 4), "Tr", "Tr_velo_to_cam", "Tr_velo_cam")
    if transform is None and entries.has_key("R") and entries.has_key("T"):
        transform = np.c_[entries.get_array((3, 3), "R"), entries.get_array((3,), "T")]
        # calib_imu_to_velo.txt has the same two keys, but does not rotate x, forward, into z.
        transform = transform if transform[2, 0] > 0.5 else None
    if transform is None:
        return None
    if not is_rotation(transform[:, :3]):
        raise entries.make_error("the laser's pose (Tr) is not a rigid transform; correct it")
    return np.vstack([transform, [0, 0, 0, 1]])


def read_calibration(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    """Read one pair from a camera file and its companions, given in any order."""
    if (cameras := options.cameras) is not None and cameras not in CAMERA_PAIRS:
        raise InputError(f"there are no {cameras!r} cameras; choose from {', '.join(CAMERA_PAIRS)}")
    file_entries = [parse_entries(file) for file in files]
    entries = _select_camera_file(file_entries)
    pair = CAMERA_PAIRS[cameras or ("colour" if _has_cameras(entries, 2, 3) else "grey")]
    left, right = (entries.get_array((3, 4), *_get_projection_keys(camera)) for camera in pair)
    geometry = StereoGeometry(entries.path, left, right, entries.find_size(f"S_rect_0{pair[0]}"))
    left_camera, right_camera = (_find_raw_camera(entries, camera) for camera in pair)
    if left_camera and right_camera:
        geometry = attach_cameras(geometry, left_camera, right_camera)

    # Poses and the laser's mounting are those of camera 0, rectified.
    reference_to_left = np.vstack([np.linalg.solve(left[:, :3], left), [0, 0, 0, 1]])
    transforms = map(find_velodyne_to_camera, file_entries)
    transform = next((transform for transform in transforms if transform is not None), None)
    rectification = entries.find_array((3, 3), "R_rect_00", "R0_rect", "R_rect")
    # The odometry files' Tr is rectified already.
    if transform is not None and rectification is not None and not entries.has_key("Tr"):
        transform[:3] = rectification @ transform[:3]
    return replace(geometry, reference_to_left=reference_to_left, velodyne_to_reference=transform)


def _get_projection_keys(camera: int) -> tuple[str, str]:
    return f"P{camera}", f"P_rect_0{camera}"


def _has_cameras(entries: CalibrationEntries, *cameras: int) -> bool:
    return any(entries.has_key(*_get_projection_keys(camera)) for camera in cameras)


def _find_raw_camera(entries: CalibrationEntries, camera: int) -> CameraModel | None:
    """Return the unrectified camera, which the files of raw recordings describe."""
    if not all(entries.has_key(f"{key}_0{camera}") for key in ("K", "D", "S", "R_rect")):
        return None
    return make_camera_model(
        entries.path,
        entries.get_array((3, 3), f"K_0{camera}"),
        "pinhole",
        entries.get_array((5,), f"D_0{camera}"),
        entries.get_size(f"S_0{camera}"),
        entries.get_array((3, 3), f"R_rect_0{camera}"),
    )


def _select_camera_file(file_entries: list[CalibrationEntries]) -> CalibrationEntries:
    """Return the one file that describes the cameras. The others must describe sensor mounts."""
    camera_files = [entries for entries in file_entries if _has_cameras(entries, 0, 1, 2, 3)]
    for entries in file_entries:
        is_mount = entries.has_key("R") or find_velodyne_to_camera(entries) is not None
        if not camera_files or not (entries in camera_files or is_mount):
            raise entries.make_error(
                "there is no camera matrix (P2 or P_rect_02); give a calibration of KITTI, "
                "Middlebury, OpenCV, ROS, Kalibr, EuRoC, DepthAI or a ZED"
            )
        if entries in camera_files and entries.values != camera_files[0].values:
            raise InputError(f"{camera_files[0].path} and {entries.path} both describe the cameras; give one")
    return camera_files[0]
