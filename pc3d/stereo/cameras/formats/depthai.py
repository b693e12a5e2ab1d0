"""The JSON dump of an OAK camera's EEPROM, as depthai-core's CalibrationHandler writes it."""

import re
from dataclasses import replace

import numpy as np

from pc3d.stereo.cameras.camera_model import CameraModel, ImageSize, is_rotation, make_transform
from pc3d.stereo.cameras.formats.entries import CalibrationEntries, TextFile, check_file_count
from pc3d.stereo.cameras.geometry import (
    LoadOptions,
    StereoGeometry,
    make_camera_matrix,
    make_camera_model,
    rectify_cameras,
)

_LENS_MODELS = {0: "pinhole", 1: "fisheye", 2: "Equirectangular", 3: "RadialDivision"}
_METRES_PER_UNIT = {0: 1.0, 1: 0.01, 2: 0.001, 3: 0.0254, 4: 0.3048}  # by LengthUnit
_CENTIMETRE = 1
_SENSOR_MODES = ((1920, 1200), (1280, 800), (1280, 720), (640, 480), (640, 400))
_MIN_BASELINE, _MAX_BASELINE = 0.01, 5.0  # m
_MAX_SPEC_DEVIATION = 0.5  # of the board's design translation


def read_calibration(files: list[TextFile], options: LoadOptions) -> StereoGeometry:
    """Read the file's stereo pair, or the two sockets that `options.cameras` numbers."""
    check_file_count(files, 1)
    eeprom = CalibrationEntries.from_document(files[0])
    try:
        cameras = {
            int(socket): CalibrationEntries(eeprom.path, camera, f"socket {socket}")
            for socket, camera in eeprom.get_value("cameraData")
        }
    except (TypeError, ValueError, OverflowError) as error:
        raise eeprom.make_error("cameraData is not a list of [socket, camera] pairs; export it again") from error
    if options.cameras:
        sockets = [int(digits) for digits in re.findall(r"\d{1,2}", options.cameras)]
    else:
        pair = eeprom.get_section("stereoRectificationData")
        sockets = [int(pair.get_number(f"{side}CameraSocket")) for side in ("left", "right")]
    if len(sockets) != 2 or not cameras.keys() >= set(sockets):
        raise eeprom.make_error(
            f"sockets {sockets} are not two of its cameras {sorted(cameras)}; "
            "choose the left and the right one with --cameras, as in 1,2"
        )
    transform = _find_transform(cameras, sockets[0], sockets[1])
    if not _MIN_BASELINE <= (baseline := np.linalg.norm(transform[:3, 3])) <= _MAX_BASELINE:
        raise eeprom.make_error(f"a baseline of {baseline:.4g} m is implausible; give translations in centimetres")
    left, right = (cameras[socket] for socket in sockets)
    size = min(left.get_size(), right.get_size())
    sizes = [mode for mode in _SENSOR_MODES if mode != size and mode[0] <= size[0]]
    first, *other_modes = (_read_mode(left, right, transform, mode) for mode in (size, *sizes))
    return replace(first, other_modes=tuple(other_modes))


def _read_mode(
    left: CalibrationEntries, right: CalibrationEntries, transform: np.ndarray, size: ImageSize
) -> StereoGeometry:
    right_camera = _read_camera(right, size)
    geometry = rectify_cameras(left.path, _read_camera(left, size), right_camera, transform)
    # The device rectifies both views to the right camera's intrinsics.
    geometry = geometry.replace_camera_matrix(right_camera.matrix)
    return replace(
        geometry, camera_pair=geometry.camera_pair and replace(geometry.camera_pair, has_stored_rectification=True)
    )


def _read_camera(camera: CalibrationEntries, size: ImageSize) -> CameraModel:
    """As getCameraIntrinsics does, scale the calibrated image to cover `size` and crop evenly."""
    calibrated_size = np.array(camera.get_size())
    scale = (size / calibrated_size).max()
    pixel_transform = make_camera_matrix(scale, scale, *(size - scale * calibrated_size) / 2)
    camera_type = int(camera.get_number("cameraType", default=0))
    model = _LENS_MODELS.get(camera_type, f"cameraType {camera_type}")
    distortion = camera.get_array((-1,), "distortionCoeff")[: 4 if model == "fisheye" else None]
    matrix = pixel_transform @ camera.get_array((3, 3), "intrinsicMatrix")
    return make_camera_model(camera.path, matrix, model, distortion, size)


def _find_transform(cameras: dict[int, CalibrationEntries], source: int, target: int) -> np.ndarray:
    """Return the 4 x 4 transform between two sockets, through the first socket both link to."""
    chains = [_list_linked_sockets(cameras, socket) for socket in (source, target)]
    common_socket = next((socket for socket in chains[0] if socket in chains[1]), None)
    if common_socket is None:
        raise cameras[source].make_error(f"has no extrinsics to socket {target}; calibrate both")
    transforms: list[np.ndarray] = [np.eye(4), np.eye(4)]
    for index, chain in enumerate(chains):
        for socket in chain[: chain.index(common_socket)]:
            extrinsics = cameras[socket].get_section("extrinsics")
            if not is_rotation(rotation := extrinsics.get_array((3, 3), "rotationMatrix")):
                raise extrinsics.make_error("rotationMatrix is not a rotation; calibrate again")
            transforms[index] = make_transform(rotation, _read_translation(extrinsics)) @ transforms[index]
    return np.linalg.inv(transforms[1]) @ transforms[0]


def _list_linked_sockets(cameras: dict[int, CalibrationEntries], socket: int) -> list[int]:
    """Return `socket`, the socket that its extrinsics lead to, and so on."""
    chain: list[int] = []
    while socket in cameras and socket not in chain:
        chain.append(socket)
        socket = int(cameras[socket].get_section("extrinsics").get_number("toCameraSocket"))
    return chain


def _read_translation(extrinsics: CalibrationEntries) -> np.ndarray:
    """Return the measured translation in metres, checked against the board's design value."""
    measured, design = (
        np.array([extrinsics.get_section(key).get_number(axis) for axis in "xyz"])
        if extrinsics.has_key(key)
        else np.zeros(3)
        for key in ("translation", "specTranslation")
    )
    length, design_length = np.linalg.norm(measured), np.linalg.norm(design)
    if design_length and abs(length / design_length - 1) > _MAX_SPEC_DEVIATION:
        raise extrinsics.make_error(
            f"has a baseline of {length:.4g}, but {design_length:.4g} in specTranslation; "
            "calibrate again with the correct square size"
        )
    unit = int(extrinsics.get_number("lengthUnit", default=_CENTIMETRE))
    if unit not in _METRES_PER_UNIT:
        raise extrinsics.make_error(f"has the unknown lengthUnit {unit}; export it in centimetres")
    return measured * _METRES_PER_UNIT[unit]
