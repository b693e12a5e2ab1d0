"""`pc3d view` and `pc3d info`. The HTML file is opened in Chromium, and the window under Xvfb."""

import os
import shutil
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest

import pc3d
from pc3d.core.classes import SEMANTICKITTI, ClassSet, PointClass
from pc3d.io.streaming import sampling
from pc3d.view import Display

MARKUP_NAME = "<script>document.title='run'</script>@CONTENT@"


@pytest.fixture(scope="module")
def labelled_scan(scene):
    """A scan, and a result that equals its ground truth except at every tenth point."""
    scan = scene.scan[::3]
    labels = SEMANTICKITTI.from_codes(scan.labels, "semantickitti")
    labels[::10] = labels[labels == 6] = 7  # a bicyclist is nearly the colour of the road
    return scan, pc3d.Segmentation(labels, np.linspace(0, 1, len(scan), dtype="f4"), SEMANTICKITTI)


@pytest.fixture
def input_paths(labelled_scan, tmp_path):
    pc3d.write(tmp_path / "a.laz", pc3d.PointCloud(labelled_scan[0].xyz + 5e5), labelled_scan[1])
    pc3d.write(tmp_path / "truth.label", labelled_scan[0])
    return tmp_path / "a.laz", tmp_path / "truth.label"


@pytest.mark.parametrize("name", ["a.laz", "a.ply", "a.pcd"])
def test_sampled_display_keeps_full_class_counts(labelled_scan, input_paths, tmp_path, monkeypatch, name):
    monkeypatch.setattr(sampling, "_CHUNK_ROWS", 7000)
    pc3d.write(tmp_path / "b" / name, *labelled_scan)
    display = Display.read(tmp_path / "b" / name, input_paths[1], max_points=3000)
    assert len(display.cloud) == pytest.approx(3000, abs=10)
    assert (display.point_count, display.counts) == (len(labelled_scan[0]), labelled_scan[1].counts())
    assert display.errors.counts()["wrong"] == pytest.approx(300, abs=60)
    assert (np.diff(display.result.confidence) > 0).all()
    assert {"error", "label", "height", "confidence"} <= display.compute_colour_modes().keys()


def test_results_are_compared_by_class_name(labelled_scan, input_paths, tmp_path):
    for name in ("a.ply", "a.txt"):
        pc3d.write(tmp_path / name, *labelled_scan)
    assert Display.read(input_paths[0], tmp_path / "a.ply").errors.counts()["wrong"] == 0
    edited = (tmp_path / "a.txt").read_text().replace("confidence", "scalar_Confidence")
    (tmp_path / "b.txt").write_text(edited)
    for name in ("a.txt", "b.txt"):
        assert "confidence" in Display.read(tmp_path / name).compute_colour_modes()
        with pytest.raises(pc3d.InputError, match="stores no class names"):
            Display.read(tmp_path / name, input_paths[1])


def test_view_writes_error_image_and_rejects_invalid_options(command, input_paths, tmp_path):
    cloud_path, ground_truth_path = input_paths
    assert command("view", cloud_path, "--truth", ground_truth_path, "-o", tmp_path / "a.png").status == 0
    _, green, red = cv2.imread(str(tmp_path / "a.png")).astype(int).T
    assert 0.002 < np.mean(red > 2 * green + 20) < np.mean(green > red + 30)
    ground_truth_path.write_bytes(ground_truth_path.read_bytes()[:-4])
    for arguments, cause in [
        (("--colour", "rgb", "-o", tmp_path / "b.png"), "cannot be coloured by 'rgb'"),
        (("-o", tmp_path / "b.jpg"), ".png or .html"),
        (("--truth", ground_truth_path, "-o", tmp_path / "b.png"), "pass the ground truth of that cloud"),
    ]:
        assert cause in command("view", cloud_path, *arguments).errors[0]


@pytest.fixture
def browser(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless enable-unsafe-swiftshader disable-background-networking window-size=1100,700"
    flags = [*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def wait_until(capture_image, predicate):
    deadline = time.monotonic() + 60
    while not predicate(image := capture_image()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return image


def compute_road_fraction(image):
    blue, green, red = image[:, 300:].astype(int).T
    return np.mean((red > 200) & (blue > 200) & (green < 90))


def test_html_viewer_renders_and_responds_to_input(browser, labelled_scan, tmp_path):
    from selenium.webdriver import ActionChains
    from selenium.webdriver.support.select import Select

    def capture_image():
        return cv2.imdecode(np.frombuffer(browser.get_screenshot_as_png(), np.uint8), 1)

    cloud, result = labelled_scan
    members = (PointClass(MARKUP_NAME, (0, 0, 255)), *SEMANTICKITTI.members[1:])
    result = pc3d.Segmentation(result.labels, result.confidence, ClassSet(members))
    pc3d.view.save_page(tmp_path / "a.html", Display.of(cloud, result, None, MARKUP_NAME, 20_000))
    browser.get((tmp_path / "a.html").as_uri())
    initial_image = wait_until(capture_image, lambda image: compute_road_fraction(image) > 0.005)
    text = browser.find_element("css selector", "aside").text
    assert browser.title == MARKUP_NAME
    assert text.count(MARKUP_NAME) == 2
    assert f"20,000 of {len(cloud):,}" in text
    assert f"road\n{result.counts()['road']:,}" in text

    canvas = browser.find_element("css selector", "canvas")
    drag = ActionChains(browser).click_and_hold(canvas)
    for _ in range(3):
        drag.move_by_offset(50, 10)
    drag.release().perform()
    wait_until(capture_image, lambda image: np.mean(image != initial_image) > 0.01 and compute_road_fraction(image) > 0)
    road_checkbox = browser.find_element("xpath", "//label[span='road']/input")
    road_checkbox.click()
    wait_until(capture_image, lambda image: compute_road_fraction(image) == 0)
    road_checkbox.click()
    wait_until(capture_image, lambda image: compute_road_fraction(image) > 0)
    Select(browser.find_element("id", "colour")).select_by_visible_text("height")
    wait_until(capture_image, lambda image: compute_road_fraction(image) == 0 and image[:, 300:].std() > 8)
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_open3d_conversion_round_trips(labelled_scan):
    open3d = pytest.importorskip("open3d", exc_type=ImportError)
    cloud, result = labelled_scan
    legacy_cloud = pc3d.view.to_open3d(cloud, result)
    for open3d_cloud in (legacy_cloud, open3d.t.geometry.PointCloud.from_legacy(legacy_cloud)):
        restored = pc3d.view.from_open3d(open3d_cloud)
        np.testing.assert_allclose(restored.xyz, cloud.xyz, atol=1e-5)
        np.testing.assert_array_equal(restored.rgb, SEMANTICKITTI.get_colours(result.labels))


@pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="needs Xvfb")
def test_window_cycles_colours_and_closes_on_key_press(input_paths, tmp_path):
    pytest.importorskip("open3d", exc_type=ImportError)

    def capture_image():
        pixels = np.fromfile(tmp_path / "Xvfb_screen0", np.uint8)[-1280 * 720 * 4 :]
        return pixels.reshape(720, 1280, 4)[..., :3]

    arguments = ["Xvfb", "-displayfd", "1", "-screen", "0", "1280x720x24", "-fbdir", tmp_path]
    with subprocess.Popen([*arguments, "-noreset"], stdout=subprocess.PIPE, text=True) as server:
        environment = os.environ | {"DISPLAY": f":{server.stdout.readline().strip()}"}
        window = subprocess.Popen([sys.executable, "-m", "pc3d", "view", input_paths[0]], env=environment)
        try:
            cv2.imwrite(
                str(tmp_path / "window.png"),
                wait_until(capture_image, lambda image: compute_road_fraction(image) > 0.005),
            )
            subprocess.run(["xdotool", "key", "c"], env=environment, check=True)
            wait_until(capture_image, lambda image: compute_road_fraction(image) == 0)
            subprocess.run(["xdotool", "key", "q"], env=environment, check=True)
            assert window.wait(60) == 0
        finally:
            window.kill()
            server.terminate()


@pytest.mark.skipif(sys.platform != "linux", reason="others always have a display")
def test_missing_display_suggests_html_output(command, input_paths, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert "-o cloud.html" in command("view", input_paths[0]).errors[0]


def test_info_describes_clouds_models_and_calibrations(command, input_paths, labelled_scan, tmp_path):
    assert f"road: {labelled_scan[1].counts()['road']:,}" in command("info", input_paths[0]).out
    assert "lidar-aerial" in command("info").out
    assert "traffic-sign" in command("info", "stereo-street").out
    assert "stereo matcher" in command("info", "accurate").out
    (tmp_path / "calib.txt").write_text("P2: 700 0 600 0 0 700 180 0 0 0 1 0\nP3: 700 0 600 -350 0 700 180 0 0 0 1 0\n")
    assert " 0.5 m" in command("info", tmp_path / "calib.txt").out
    (tmp_path / "note.txt").write_text("Hello")
    assert "no cloud, calibration or model" in command("info", tmp_path / "note.txt").errors[0]
