"""Time whole commands, from an empty kernel cache and from a full one.

python -m tools.benchmarks.commands --data DIR     (DIR holds semantickitti, kitti2015 and rigs)
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import pc3d
from pc3d.stereo.nets.model import StereoModel, StereoModelMetadata
from tools.benchmarks import open3d_ml
from tools.benchmarks.timing import measure_median_times
from tools.data import large_clouds


def run_command(*arguments: object, cache_directory: Path) -> str:
    """Run the command, and return its standard error."""
    command = [sys.executable, "-m", "pc3d", *map(str, arguments)]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr


def build_other_commands(
    data: Path, directory: Path, scan: Path, stereo_arguments: list[object]
) -> dict[str, list[object]]:
    """Return the arguments of the remaining commands. `stereo_arguments` holds those of `pc3d stereo`."""
    large_cloud, output = directory / "large.laz", directory / "out"
    large_clouds.write_laz(large_cloud, pc3d.read(scan), 5_000_000)
    torch.save({"model_state_dict": open3d_ml.build_network().state_dict()}, directory / "open3d.pth")
    card = StereoModelMetadata.from_values({"network": {"name": "passrnet", "scale": 2}}, "PASSRnet")
    StereoModel(card, card.build_network()).save(directory / "upscaler.safetensors")
    ground_truth = data / "kitti2015/training/disp_noc_0/000031_10.png"
    evaluation_arguments: list[object] = ["semantickitti", "--data", data, "--model", "lidar-street"]
    frames = [data / f"semantickitti/sequences/08/image_{camera}" for camera in (2, 3)]
    calib = frames[0].with_name("calib.txt")
    return {
        "segment, 5 million points": [large_cloud, "-o", f"{output}.laz", "--force"],
        "stereo --no-labels": [*stereo_arguments, "--no-labels"],
        "stereo --matcher accurate": [*stereo_arguments, "--matcher", "accurate"],
        "stereo, a map of 10 pairs": [*frames, "--calib", calib, "-o", f"{output}.ply"],
        "lift --no-labels": [ground_truth, *stereo_arguments[2:], "--encoding", "kitti", "--no-labels"],
        "calibrate": [data / "rigs/opencv_samples", "--square", 0.025, "-o", f"{output}.yml"],
        "upscale": [*stereo_arguments[:2], "--model", directory / "upscaler.safetensors", "-o", f"{output}.png"],
        "view, an image": [scan, "-o", f"{output}.png"],
        "view, HTML": [scan, "-o", f"{output}.html"],
        "view, HTML of 5 million": [large_cloud, "-o", f"{output}.html"],
        "info": [scan],
        "info, 5 million points": [large_cloud],
        "evaluate, 12 scans": evaluation_arguments,
        "evaluate, 40 pairs": ["kitti2015", "--data", data],
        "predict, 12 scans": [*evaluation_arguments, "-o", f"{output}.zip"],
        "train, resuming with 105 scans": [
            *("semantickitti", "--data", data, "-o", directory / "run", "--resume"),
            *("training.steps=1", "training.crops=1"),
        ],
        "import": [directory / "open3d.pth", "-o", f"{output}.safetensors"],
        "export": ["lidar-street", "-o", f"{output}.onnx"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    scan, kitti_directory = (data / "semantickitti/sequences/08/velodyne/000720.bin", data / "kitti2015/training")
    images = [kitti_directory / f"image_{camera}/000031_10.png" for camera in (2, 3)]
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "out.ply")
        commands: dict[str, list[object]] = {
            "--help": [],
            "segment": [scan, "-o", output],
            "stereo": [*images, "--calib", kitti_directory / "calib_cam_to_cam/000031.txt", "-o", output],
            "demo": ["-o", directory],
        }
        for name, arguments in commands.items():
            job = partial(run_command, name, *arguments, cache_directory=Path(directory, f"cache{name}"))
            start = time.perf_counter()
            has_notice = "compiling" in job().lower()
            cold_seconds = time.perf_counter() - start
            warm_seconds = measure_median_times({name: job}, 3)[name]
            print(f"pc3d {name:<8} {warm_seconds:5.2f} s; first run {cold_seconds:5.1f} s, notice: {has_notice}")
        cache_directory = Path(directory, "cachedemo")
        for title, arguments in build_other_commands(data, Path(directory), scan, commands["stereo"]).items():
            job = partial(run_command, title.split()[0].strip(","), *arguments, cache_directory=cache_directory)
            print(f"pc3d {title:<32} {measure_median_times({title: job}, 1)[title]:5.2f} s", flush=True)


if __name__ == "__main__":
    main()
