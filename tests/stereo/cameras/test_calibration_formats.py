"""Each calibration layout reconstructs a plane that was rendered with the true camera model."""

import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import pytest
import yaml

from pc3d import InputError
from pc3d.stereo import Rig, calibrate, lift_map, reconstruct

BASELINE, DISTANCE = 0.075, 1.2
ROTATION_VECTOR = np.array([0.01, -0.015, 0.008])
ROTATION, TRANSLATION = cv2.Rodrigues(ROTATION_VECTOR)[0], np.array([-BASELINE, 0.002, -0.003])
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(1024, 1024)), (0, 0), 1.5)
TEXTURE = (110 + 35 * TEXTURE / TEXTURE.std()).clip(0, 230).astype(np.uint8)
PLUMB_BOB = (-0.15, 0.03, 0.001, -0.001, 0.002)
RATIONAL = (0.42, 0.06, 0.001, -0.001, 0.002, 0.65, 0.09, 0.004)
TILTED = (*RATIONAL, 0.004, -0.002, 0.003, 0.001, 0.02, -0.015)
FISHEYE = (-0.04, 0.03, -0.02, 0.01)
RATIONAL_KEYS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")


@dataclass
class Camera:
    """`rotation` and `translation` map points from the left camera's frame."""

    size: tuple
    matrix: np.ndarray
    distortion: tuple = (0.0,) * 5
    rotation: np.ndarray = field(default_factory=lambda: np.eye(3))
    translation: np.ndarray = field(default_factory=lambda: np.zeros(3))

    def render_plane(self):
        pixels = np.indices(self.size[::-1], float)[::-1].reshape(2, -1).T[:, None]
        model = cv2.fisheye if self.distortion == FISHEYE else cv2
        xy = model.undistortPoints(pixels, self.matrix, np.array(self.distortion), criteria=(3, 20, 1e-5))
        rays = np.c_[xy[:, 0], np.ones(len(xy))] @ self.rotation
        origin = -self.translation @ self.rotation
        points = origin + rays * (DISTANCE - origin[2]) / rays[:, 2:]
        texels = np.float32(200 * points[:, :2] + 512).reshape(*self.size[::-1], 2)
        return cv2.remap(TEXTURE, texels, None, cv2.INTER_CUBIC)

    def transform_pixels(self, size, scale=(1, 1), offset=(0, 0)):
        transform = np.diag([*scale, 1.0]) @ [[1, 0, -offset[0]], [0, 1, -offset[1]], [0, 0, 1]]
        return replace(self, size=size, matrix=transform @ self.matrix)


def make_cameras(distortion, size=(320, 240)):
    left = np.array([[0.8, 0, 0.51], [0, 0.81, 0.49 * size[1] / size[0]], [0, 0, 1 / size[0]]])
    left *= size[0]
    right = left + np.array([[-6, 0, -7], [0, -5, 5], [0, 0, 0]])
    left[2, 2] = right[2, 2] = 1
    return Camera(size, left, distortion), Camera(size, right, distortion, ROTATION, TRANSLATION)


def assert_plane(cloud):
    """The rectified frame is rotated, so the plane is fitted and its distance compared."""
    normal = np.linalg.lstsq(cloud.xyz, np.ones(len(cloud)))[0]
    assert len(cloud) > 0.5 * np.prod(cloud.size)
    assert 1 / np.linalg.norm(normal) == pytest.approx(DISTANCE, rel=0.005)
    assert np.percentile(abs(cloud.xyz @ normal - 1), 90) < 0.015


def assert_reconstruction(paths, cameras, rectified=None, **options):
    images = [camera.render_plane() for camera in cameras]
    assert_plane(reconstruct(*images, Rig.load(*paths, **options), rectified=rectified))


def compute_rectification(cameras):
    left, right = (camera.matrix for camera in cameras)
    arguments = left, np.zeros(5), right, np.zeros(5), cameras[0].size, ROTATION
    return cv2.stereoRectify(*arguments, TRANSLATION[:, None])[:2]


def make_camera_infos(cameras, tx_factors=(0, -1), matrices=None):
    """Return the fields of both CameraInfo messages. Tx is a factor times fx times the baseline."""
    messages = []
    for camera, rotation, factor, matrix in zip(
        cameras, compute_rectification(cameras), tx_factors, matrices or [cameras[0].matrix] * 2, strict=True
    ):
        models = {4: "equidistant", 5: "plumb_bob"}
        tx = factor * matrix[0, 0] * np.linalg.norm(TRANSLATION)
        arrays = np.array([camera.distortion]), camera.matrix, rotation, np.c_[matrix, [tx, 0, 0]]
        messages.append(
            dict(zip(("width", "height"), camera.size, strict=True))
            | {"distortion_model": models.get(len(camera.distortion), "rational_polynomial")}
            | dict(zip("DKRP", arrays, strict=True))
        )
    return messages


def format_ros(message, layout):
    names = {"width": "image_width", "height": "image_height", "K": "camera_matrix"}
    names |= {"D": "distortion_coefficients", "R": "rectification_matrix", "P": "projection_matrix"}
    flat = {key: np.ravel(message[key]).tolist() for key in "DKRP"}
    if layout.startswith("storage"):
        flags = cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY
        storage = cv2.FileStorage(layout, flags | cv2.FILE_STORAGE_BASE64 * ("base64" in layout))
        for key, value in message.items():
            storage.write(names.get(key, key), value)
        return storage.releaseAndGetString()
    if layout == "ini":
        keys = {"camera matrix": "K", "distortion": "D", "rectification": "R", "projection": "P"}
        text = "# oST version 5.0 parameters\n[image]\n\nwidth\n{width}\n\nheight\n{height}\n[a]\n"
        return text.format(**message) + "".join(
            f"\n{name}\n" + "".join(" ".join(map(str, row)) + "\n" for row in message[key])
            for name, key in keys.items()
        )
    if layout == "yaml":
        matrices = {key: {"data": values} for key, values in flat.items()}
        return yaml.safe_dump({names.get(k, k): v for k, v in (message | matrices).items()})
    if layout == "json":
        return json.dumps(message | flat, indent="\t")
    if layout == "ros1":
        return 2 * (yaml.safe_dump(message | flat, default_flow_style=None) + "---\n")
    if layout == "ros2-arrays":
        flat = {key: f"array('d', {values})" for key, values in flat.items()}
    return yaml.safe_dump({key.lower(): value for key, value in (message | flat).items()}) + "---\n"


def write_ros(directory, messages, layout="yaml", names=("left", "right")):
    paths = [directory / f"{name}.txt" for name in names]
    for path, message in zip(paths, messages, strict=True):
        path.write_text(format_ros(message, layout))
    return paths


def write_zed(directory, cameras, coefficients, disto=None, mode="VGA", baseline=1000 * BASELINE):
    sections = {}
    for side, camera in zip(("LEFT", "RIGHT"), cameras, strict=True):
        (fx, _, cx), (_, fy, cy), _ = camera.matrix
        sections[f"{side}_CAM_{mode}"] = {"fx": fx, "fy": fy, "cx": cx, "cy": cy} | coefficients
        sections |= {f"{side}_DISTO": disto} if disto else {}
    keys = [f"{key}_{mode}" for key in ("RX", "CV", "RZ")]
    sections["STEREO"] = dict(zip(keys, ROTATION_VECTOR, strict=True))
    sections["STEREO"] |= {"Baseline": baseline, "TY": 2, "TZ": -3}
    path = directory / "SN1.conf"
    path.write_text(
        "".join(
            f"[{name}]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items())
            for name, entries in sections.items()
        )
    )
    return path


def write_depthai(directory, cameras, scale=100, via_colour_camera=False, **changes):
    def make_entry(camera, target, rotation, translation):
        extrinsics = {"rotationMatrix": np.asarray(rotation).tolist(), "toCameraSocket": target}
        extrinsics["translation"] = dict(zip("xyz", scale * translation, strict=True))
        extrinsics["specTranslation"] = dict(zip("xyz", 100 * translation.round(2), strict=True))
        return {
            "cameraType": int(camera.distortion == FISHEYE),
            "distortionCoeff": [*camera.distortion, *[0] * 14][:14],
            "extrinsics": extrinsics,
            "intrinsicMatrix": camera.matrix.tolist(),
            "width": camera.size[0],
            "height": camera.size[1],
        } | changes

    left, right = cameras
    entries = {2: make_entry(right, -1, [], np.zeros(3)), 1: make_entry(left, 2, ROTATION, TRANSLATION)}
    if via_colour_camera:
        entries[1] = make_entry(left, 0, ROTATION, TRANSLATION / 2)
        entries[0] = make_entry(left, -1, [], np.zeros(3))
        entries[2] = make_entry(right, 0, np.eye(3), -TRANSLATION / 2)
    pair = {"leftCameraSocket": 1, "rightCameraSocket": 2}
    path = directory / "calib.json"
    path.write_text(json.dumps({"cameraData": list(entries.items()), "stereoRectificationData": pair}, indent=4))
    return path


@pytest.mark.parametrize("distortion", [PLUMB_BOB, RATIONAL, TILTED[:12], TILTED, FISHEYE])
def test_ros_lens_models_reconstruct_plane(tmp_path, distortion):
    cameras = make_cameras(distortion)
    assert_reconstruction(write_ros(tmp_path, make_camera_infos(cameras)), cameras)


@pytest.mark.parametrize(
    "layout",
    ["ros1", "ros2", "ros2-arrays", "json", "ini"]
    + [f"storage{variant}.{suffix}" for variant in ("", "-base64") for suffix in ("yml", "xml")]
    + ["storage.json"],
)
def test_ros_layouts_give_the_same_rig(tmp_path, layout):
    messages = make_camera_infos(make_cameras(RATIONAL))
    expected = Rig.load(*write_ros(tmp_path, messages))
    rig = Rig.load(*write_ros(tmp_path, messages, layout)[::-1])
    assert rig == expected
    for name in ("matrix", "distortion", "rotation"):
        actual_value, expected_value = (getattr(loaded.camera_pair.right, name) for loaded in (rig, expected))
        np.testing.assert_allclose(actual_value, expected_value)


def test_ros_ini_with_both_cameras_needs_the_lens_model(tmp_path):
    cameras, path = make_cameras(FISHEYE), tmp_path / "ost.txt"
    path.write_text("".join(format_ros(message, "ini") for message in make_camera_infos(cameras)))
    with pytest.raises(InputError, match="--lens"):
        Rig.load(path)
    assert_reconstruction([path], cameras, lens="fisheye")


@pytest.mark.parametrize("binning", [(0, 0), (2, 2), (1, 2)])
def test_ros_binning_and_roi_are_applied(tmp_path, binning):
    cameras, offsets = make_cameras(PLUMB_BOB, (640, 480)), [(120, 60), (100, 64)]
    messages = make_camera_infos(cameras)
    for message, (x, y) in zip(messages, offsets, strict=True):
        message["roi"] = {"x_offset": x, "y_offset": y, "width": 440, "height": 360}
        message["binning_x"], message["binning_y"] = binning
    scale = 1 / np.maximum(binning, 1)
    size = tuple(int(side) for side in scale * (440, 360))
    published = [camera.transform_pixels(size, scale, offset) for camera, offset in zip(cameras, offsets, strict=True)]
    assert_reconstruction(write_ros(tmp_path, messages, "ros2"), published)
    messages[0]["roi"]["width"] = 600
    with pytest.raises(InputError, match="roi and binning do not fit"):
        Rig.load(*write_ros(tmp_path, messages, "ros2"))


@pytest.mark.parametrize("tx_factors", [(0, -1), (1, 0), (-1, 0)])
def test_ros_projections_with_unequal_intrinsics_are_resampled(tmp_path, tx_factors):
    cameras = make_cameras(RATIONAL)
    messages = make_camera_infos(cameras, tx_factors, [camera.matrix for camera in cameras])
    paths = write_ros(tmp_path, messages)[::-1]
    assert_reconstruction(paths, cameras)
    rectified_cameras = [
        Camera(
            camera.size,
            camera.matrix,
            rotation=message["R"] @ camera.rotation,
            translation=message["R"] @ camera.translation,
        )
        for camera, message in zip(cameras, messages, strict=True)
    ]
    assert_reconstruction(paths, rectified_cameras)
    assert_reconstruction(paths, rectified_cameras, rectified=True)


def test_unequal_fx_and_fy_scale_the_axes_separately(tmp_path):
    matrix = np.array([[400.0, 0, 160], [0, 300, 120], [0, 0, 1]])
    messages = make_camera_infos(make_cameras(PLUMB_BOB), matrices=[matrix] * 2)
    rig = Rig.load(*write_ros(tmp_path, messages))
    cloud = lift_map(np.full((240, 320), 6.0), None, rig, "depth-m")
    np.testing.assert_allclose(cloud.xyz[0], [6, 2.4, 2.4])
    np.testing.assert_allclose(rig.project(cloud.xyz), cloud.pixels, atol=1e-6)
    assert rig.resized(160, 120).aspect == 0.75


@pytest.mark.parametrize(
    ("distortion", "coefficients", "disto"),
    [
        (PLUMB_BOB, dict(zip(RATIONAL_KEYS, PLUMB_BOB, strict=False)), None),
        (FISHEYE, dict(zip(("k1", "k2", "k3", "k4"), FISHEYE, strict=True)), None),
        (FISHEYE, {}, dict(zip(("k1", "k2", "k3", "k4"), FISHEYE, strict=True))),
        (RATIONAL, {"k1": -0.05, "k2": 0}, dict(zip(RATIONAL_KEYS, RATIONAL, strict=True))),
    ],
)
def test_zed_lens_models_reconstruct_plane(tmp_path, distortion, coefficients, disto):
    cameras = make_cameras(distortion, (672, 376))
    assert_reconstruction([write_zed(tmp_path, cameras, coefficients, disto)], cameras)


@pytest.mark.parametrize(("mode", "size"), [("4k", (3840, 2160)), ("QHDPLUS", (3200, 1800))])
def test_zed_section_name_sets_image_size(tmp_path, mode, size):
    path = write_zed(tmp_path, make_cameras(PLUMB_BOB, size), {"k1": -0.1}, mode=mode)
    assert Rig.load(path).size == size


def test_stereolabs_fisheye_keys_select_fisheye_model(tmp_path):
    cameras, path = make_cameras(FISHEYE), tmp_path / "zed_calibration.yml"
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for side, camera in zip(("LEFT", "RIGHT"), cameras, strict=True):
        storage.write(f"K_{side}", camera.matrix)
        storage.write(f"D_{side}_FE", np.array(FISHEYE))
    storage.write("R", ROTATION_VECTOR)
    storage.write("T", 1000 * TRANSLATION)
    storage.release()
    path.write_text(path.read_text() + "Size: [ 320, 240 ]\n")
    assert_reconstruction([path], cameras, units="mm")


@pytest.mark.parametrize(("distortion", "via_colour_camera"), [(TILTED, False), (FISHEYE, True)])
def test_depthai_lens_models_and_chained_extrinsics_reconstruct_plane(tmp_path, distortion, via_colour_camera):
    cameras = make_cameras(distortion)
    assert_reconstruction([write_depthai(tmp_path, cameras, 100, via_colour_camera)], cameras)


def test_depthai_sensor_modes_are_scaled_and_cropped(tmp_path):
    cameras = make_cameras(RATIONAL, (1280, 800))
    path = write_depthai(tmp_path, cameras)
    assert_reconstruction([path], [camera.transform_pixels((640, 400), (0.5, 0.5)) for camera in cameras])
    assert Rig.load(path).select_mode(1280, 720).cy == pytest.approx(cameras[1].matrix[1, 2] - 40)
    with pytest.raises(InputError, match="RadialDivision"):
        Rig.load(write_depthai(tmp_path, cameras, cameraType=3))


def test_implausible_baselines_are_refused(tmp_path):
    cameras = make_cameras(PLUMB_BOB)
    for factor in (1 / 256, 100, 1000):
        paths = write_ros(tmp_path, make_camera_infos(cameras, (0, -factor)))
        with pytest.raises(InputError, match=r"baseline of .* implausible"):
            Rig.load(*paths)
    assert Rig.load(*paths, units="mm").baseline == pytest.approx(BASELINE, abs=1e-3)
    for baseline in (0.12, 12, 120_000, -120):
        with pytest.raises(InputError, match="implausible baseline"):
            Rig.load(write_zed(tmp_path, cameras, {"k1": 0}, baseline=baseline))
    for scale in (1, 1000):
        with pytest.raises(InputError, match="baseline"):
            Rig.load(write_depthai(tmp_path, cameras, scale))
    path = tmp_path / "calib.txt"
    path.write_text("cam0=[9 0 4; 0 9 3; 0 0 1]\ncam1=[9 0 5; 0 9 3; 0 0 1]\nbaseline=0.193\n")
    with pytest.raises(InputError, match=r"baseline of .* implausible"):
        Rig.load(path)


@pytest.mark.parametrize(
    "text",
    [
        "%YAML:1.0\nM1: !!opencv-matrix\n  data: " + "[" * 200_000,
        "<opencv_storage>" + "<a>" * 50_000 + "</a>" * 50_000 + "</opencv_storage>",
        '<!DOCTYPE a [<!ENTITY b "c">]><opencv_storage>&b;</opencv_storage>',
        '{"cameraData": ' + "[" * 200_000,
        "cam0: &a [*a]",
        "\n" * 200_000,
        "P2: 1\n" * 200_000,
        "P2: 9 0 4 0 0 9 3 0 0 0 1 0\nP3: 9 0 4 -1 0 9 3 0 0 0 1 0\nS_rect_02: 30000 30000",
    ],
    ids=["yaml", "xml", "entity", "json", "alias", "blank", "bytes", "size"],
)
def test_oversized_input_is_refused(tmp_path, text):
    (tmp_path / "calib").write_text(text)
    with pytest.raises(InputError, match="calib: "):
        Rig.load(tmp_path / "calib")


@pytest.mark.parametrize("layout", ["depthai", "zed", "ini", "ros2", "storage.xml"])
def test_corrupt_values_load_or_raise_input_error(tmp_path, layout):
    cameras, rng = make_cameras(RATIONAL), np.random.default_rng(0)
    if layout == "depthai":
        paths = [write_depthai(tmp_path, cameras)]
    elif layout == "zed":
        paths = [write_zed(tmp_path, cameras, {"k1": -0.1})]
    else:
        paths = write_ros(tmp_path, make_camera_infos(cameras), layout)
    text = paths[-1].read_text()
    spans = [match.span() for match in re.finditer(r"[-\w.]+", text)]
    for start, stop in rng.choice(spans, 30):
        token = rng.choice(["", "0", "-1", "1e308", "1e-308", "9" * 20, "x", "[]", "{}", "null"])
        paths[-1].write_text(text[:start] + token + text[stop:])
        with warnings.catch_warnings(action="ignore"), suppress(InputError):
            assert 0.002 <= Rig.load(*paths).baseline <= 20


@pytest.mark.parametrize("board", [(2, 6), (10**20, 10**20)])
def test_board_size_is_bounded(board):
    with pytest.raises(InputError, match="3 to 200 inner corners"):
        calibrate([(TEXTURE, TEXTURE)], 0.02, board)
