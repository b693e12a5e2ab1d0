"""Compare pc3d's matchers with OpenCV's SGBM, and time each stage from images to labels.

    python -m tools.benchmarks.stereo --data DIR [--matchers sgm sgm-fast]

NUMBA_NUM_THREADS sets the threads of both.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

import cv2
import numba
import numpy as np

import pc3d
from pc3d.datasets.stereo.benchmarks import STEREO_DATASETS
from pc3d.metrics.disparity import DisparityScore
from pc3d.stereo.disparity import round_up
from pc3d.stereo.io.images import StereoPair
from tools.benchmarks.timing import measure_median_times

REFERENCE = "OpenCV SGBM"


def match_with_opencv(left: np.ndarray, right: np.ndarray, disparity_count: int) -> np.ndarray:
    """Run OpenCV's SGBM. Without the padding, the leftmost columns would be invalid."""
    matcher = cv2.StereoSGBM.create(0, disparity_count, 5, 200, 800, 1, 63, 10, 100, 2, cv2.STEREO_SGBM_MODE_SGBM_3WAY)
    left, right = (np.pad(image, ((0, 0), (disparity_count, 0)), "edge") for image in (left, right))
    fixed_point_disparity = matcher.compute(left, right)[:, disparity_count:]
    return np.where(fixed_point_disparity < 0, np.nan, fixed_point_disparity / np.float32(16))


def match_with_pc3d(left: np.ndarray, right: np.ndarray, matcher: str) -> np.ndarray:
    """Match with default arguments, so the time includes validation and the range estimate."""
    return pc3d.stereo.match(left, right, matcher).disparity


def compare_matchers(data: Path, name: str, matchers: list[str]) -> None:
    """Score grey images on pooled non-occluded pixels, with holes filled. OpenCV is given the range."""
    scores = defaultdict[str, DisparityScore](DisparityScore)
    seconds = defaultdict[str, list[float]](list)
    samples = STEREO_DATASETS[name].list_samples(data, None)[1]
    for sample in samples:
        assert sample.read_ground_truth
        images, ground_truth = sample.read_pair().grey, sample.read_ground_truth()
        jobs = {REFERENCE: partial(match_with_opencv, *images, round_up(int(ground_truth.max_disparity or 128), 16))}
        jobs |= {matcher: partial(match_with_pc3d, *images, matcher) for matcher in matchers}
        for matcher, job in jobs.items():
            scores[matcher] += DisparityScore.of(job(), ground_truth.regions["non-occluded"])
        if len(seconds[REFERENCE]) < 5:
            for matcher, time in measure_median_times(jobs, rounds=3).items():
                seconds[matcher].append(time)

    print(f"{name}, {len(samples)} pairs; D1 %, bad-1 %, density %, ms, and each over OpenCV's")
    rows = {
        matcher: np.array([100 * score.d1, 100 * score.bad, 100 * score.density, 1e3 * fmean(seconds[matcher])])
        for matcher, score in scores.items()
    }
    for matcher, row in rows.items():
        print(f"  {matcher:14}" + "".join(f"{x:9.2f}" for x in (*row, *(row / rows[REFERENCE]))))


def compare_with_laser(sequence: Path) -> None:
    """Print the distance to the laser scan of points within 20 m and inside its field of view."""
    rig, distances = pc3d.stereo.Rig.load(sequence / "calib.txt"), []
    for left in sorted(sequence.glob("image_2/*.png")):
        cloud = pc3d.stereo.reconstruct(left, sequence / "image_3" / left.name, rig)
        scan = pc3d.read(sequence / "velodyne" / f"{left.stem}.bin").xyz
        xyz = rig.to_velodyne(cloud.xyz)
        slope = xyz[:, 2] / np.hypot(xyz[:, 0], xyz[:, 1])
        visible_mask = (np.linalg.norm(cloud.xyz, axis=1) < 20) & (slope < np.tan(np.radians(2)))
        distances.append(pc3d.ops.knn(scan, xyz[visible_mask], 1).distances)
    pooled = np.concatenate(distances)
    print(
        f"Distance to the laser scan, {len(distances)} pairs: median {np.median(pooled):.3f} m, "
        f"{np.mean(pooled > 1):.2%} over 1 m"
    )


def time_stages(root: Path, frame: str = "000031") -> None:
    files = [root / f"image_{n}" / f"{frame}_10.png" for n in (2, 3)]
    rig = pc3d.stereo.Rig.load(root / "calib_cam_to_cam" / f"{frame}.txt")
    pair, segmenter = StereoPair.from_images(*files), pc3d.Segmenter.load("stereo-street", "cpu")
    cloud = pc3d.stereo.reconstruct(pair.left, pair.right, rig)
    match = pc3d.stereo.match(pair, None)
    times = measure_median_times(
        {
            "read": lambda: StereoPair.from_images(*files),
            "match": lambda: pc3d.stereo.match(pair.left, pair.right),
            "lift": lambda: pc3d.stereo.lift(match, pair.left, rig),
            "label": lambda: segmenter(cloud),
            "whole": lambda: segmenter(pc3d.stereo.reconstruct(files[0], files[1], rig)),
        },
        rounds=5,
    )
    print("Files to labels: " + ", ".join(f"{stage} {1e3 * seconds:.0f} ms" for stage, seconds in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the data sets")
    parser.add_argument("--matchers", nargs="+", default=list(pc3d.stereo.MATCHERS))
    options = parser.parse_args()
    cv2.setNumThreads(numba.config.NUMBA_NUM_THREADS)
    for name in ("kitti2015", "middlebury"):
        compare_matchers(options.data, name, options.matchers)
    compare_with_laser(options.data / "semantickitti/sequences/08")
    time_stages(options.data / "kitti2015/training")


if __name__ == "__main__":
    main()
