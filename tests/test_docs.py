"""The docs' examples run, on a generated street, and their links resolve."""

import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest

import pc3d
from pc3d.datasets import street

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These set up, or need a download. Their commands have tests of their own.
SKIPPED_COMMANDS = re.compile(r"^(python|pip|OMP_|torchrun|pc3d (import|evaluate|predict|train))")


@pytest.fixture
def example_directory(scene, tmp_path, monkeypatch):
    """A working directory with the files that the examples use."""
    monkeypatch.chdir(tmp_path)
    scan, pair = scene.scan[::8], street.generate(1, size=(420, 128))
    for name in ("velodyne/0.bin", "scan.bin", "truth.label"):
        pc3d.write(name, scan)
    airborne = np.random.default_rng(0).uniform(0, [40, 40, 0.3], (20_000, 3))
    pc3d.write("tiles/a.laz", pc3d.PointCloud(airborne, labels=2 + 4 * (airborne[:, 0] > 20)))
    images = {"left.png": pair.left, "right.png": pair.right}
    images |= {"both.png": np.hstack([pair.left, pair.right])}
    images |= {"lefts/0.png": pair.left, "rights/0.png": pair.right}
    for name, image in images.items():
        Path(name).parent.mkdir(exist_ok=True)
        cv2.imwrite(name, image[..., ::-1])
    Path("poses.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n")
    rig, line_template = pair.rig, "P{}: {f} 0 {cx} {} 0 {f} {cy} 0 0 0 1 0\n"
    shifts = {2: 0, 3: -rig.focal * rig.baseline}
    lines = (line_template.format(*camera_shift, f=rig.focal, cx=rig.cx, cy=rig.cy) for camera_shift in shifts.items())
    Path("calib.txt").write_text("".join(lines))
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, example_directory, command):
    namespace = {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.S):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.splitlines():
            if "run/best" not in line and not SKIPPED_COMMANDS.match(line):
                result = command(*shlex.split(line, comments=True)[1:])
                assert result.status == 0, (line, result.errors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
