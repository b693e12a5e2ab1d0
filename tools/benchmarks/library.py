"""Time the public functions on a small and a large input, to find the one that scales worst.

    python -m tools.benchmarks.library --data DIR     (DIR holds semantickitti and kitti2015)

The small inputs are a KITTI scan and a KITTI pair. The large ones are 16 such scans side by side,
and the pair at twice its width and height, which is 8 times the work for a matcher.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import pc3d
from pc3d import ops, stereo, view
from pc3d.metrics import Confusion
from pc3d.metrics.disparity import DisparityScore
from pc3d.models import Model, onnx_inputs
from pc3d.stereo.io.images import load_image
from tools.benchmarks.timing import measure_median_times
from tools.data import large_clouds

Jobs = dict[str, Callable[[], object]]


def build_cloud_jobs(cloud: pc3d.PointCloud, directory: Path) -> Jobs:
    segmenter, xyz = pc3d.Segmenter.load(), cloud.xyz
    result, jobs = segmenter(cloud, force=True), Jobs()
    display = view.Display.of(cloud, result)
    for suffix in ("ply", "pcd", "las", "laz", "npy", "csv"):
        path = directory / f"{len(cloud)}.{suffix}"
        jobs[f"write .{suffix}"] = partial(pc3d.write, path, cloud, result)
        jobs[f"read .{suffix}"] = partial(pc3d.read, path)
    source = directory / f"{len(cloud)}.ply"
    return jobs | {
        "Segmenter": partial(segmenter, cloud, force=True),
        "segment_file": partial(pc3d.segment_file, segmenter, source, directory / "a.ply", force=True),
        "onnx_inputs": partial(onnx_inputs, Model.load("lidar-street"), cloud),
        "knn": partial(ops.knn, xyz, xyz, 16),
        "grid_subsample": partial(ops.grid_subsample, xyz, 0.06),
        "build_pyramid": partial(ops.build_pyramid, xyz),
        "Confusion.add": partial(Confusion.empty(result.classes).add, result.labels, result.labels),
        "view.render": partial(view.render, cloud, result),
        "view.save_page": partial(view.save_page, directory / "a.html", display),
    }


def build_stereo_jobs(left: np.ndarray, right: np.ndarray, rig: stereo.Rig, directory: Path) -> Jobs:
    match, cloud = stereo.match(left, right), stereo.reconstruct(left, right, rig)
    matchers = (*stereo.MATCHERS, "accurate")
    path = directory / f"{len(left)}.pfm"

    def fuse_frames() -> object:
        stereo_map = pc3d.StereoMap()
        for _ in range(2):
            stereo_map.add(cloud)
        return stereo_map.finish()

    return {
        **{f"match, {name}": partial(stereo.match, left, right, name) for name in matchers},
        "match, Pipeline()": partial(stereo.match, left, right, stereo.classic.Pipeline()),
        "match with laf-net": partial(stereo.match, left, right, confidence="laf-net"),
        "reconstruct": partial(stereo.reconstruct, left, right, rig),
        "lift": partial(stereo.lift, match, left, rig),
        "lift, up=ground": partial(stereo.lift, match, left, rig, up="ground"),
        "write_disparity": partial(stereo.write_disparity, path, match.disparity),
        "lift_map": partial(stereo.lift_map, path, left, rig),
        "preview": partial(stereo.render_disparity, match.disparity),
        "DisparityScore.of": partial(DisparityScore.of, match.disparity, match.disparity),
        "StereoMap, two frames": fuse_frames,
    }


def print_scaling(title: str, small: Jobs, large: Jobs) -> None:
    print(f"{title:<24}{'small':>10}{'large':>13}{'growth':>11}")
    for name in small:
        small_seconds, large_seconds = measure_median_times({"small": small[name], "large": large[name]}, 1).values()
        growth = large_seconds / small_seconds
        print(f"  {name:<22}{1000 * small_seconds:10.1f} ms{1000 * large_seconds:10.1f} ms{growth:7.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    scan = pc3d.read(data / "semantickitti/sequences/08/velodyne/001500.bin")[:]
    large_cloud = pc3d.PointCloud.concatenate(list(large_clouds.iterate_shifted_copies(scan, 16 * len(scan))))
    kitti_directory = data / "kitti2015/training"
    images = [load_image(kitti_directory / f"image_{camera}/000035_10.png") for camera in (2, 3)]
    large_images = [cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC) for image in images]
    rig = stereo.Rig.load(kitti_directory / "calib_cam_to_cam/000035.txt")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        print_scaling(
            "16 times the points", build_cloud_jobs(scan, directory), build_cloud_jobs(large_cloud, directory)
        )
        print_scaling(
            "4 times the pixels",
            build_stereo_jobs(images[0], images[1], rig, directory),
            build_stereo_jobs(large_images[0], large_images[1], rig.resized(*large_images[0].shape[1::-1]), directory),
        )


if __name__ == "__main__":
    main()
