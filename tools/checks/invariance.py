"""The fraction of a scan's labels that is unchanged under transformations that should have no effect.

python -m tools.checks.invariance SCANS
"""

import argparse
from pathlib import Path

import numpy as np

import pc3d


def measure_label_agreement(segmenter: pc3d.Segmenter, points: np.ndarray) -> dict[str, float]:
    """Return the label agreement after each transformation. `points` is (N, 4): x, y, z and intensity."""
    rng = np.random.default_rng(0)
    expected, order = segmenter(points).labels, rng.permutation(len(points))
    offset = [*rng.uniform([2e5, 1e6, 0], [8e5, 9e6, 3e3]), 0]
    labels_by_transform = {
        "rows shuffled": segmenter(points[order]).labels[order.argsort()],
        "rows doubled": segmenter(points.repeat(2, axis=0)).labels[::2],
        "moved to UTM": segmenter(points + offset).labels,
        "an outlier": segmenter(np.vstack([points, [-3e5, 2e4, -500, 0.3]])).labels[:-1],
        "rounded to cm": segmenter(points.round(2)).labels,
        "no intensity": segmenter(points[:, :3]).labels,
    }
    return {transform: float(np.mean(labels == expected)) for transform, labels in labels_by_transform.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, help="a directory")
    parser.add_argument("--model", default="lidar-street")
    args = parser.parse_args()
    segmenter = pc3d.Segmenter.load(args.model)
    clouds = map(pc3d.read, pc3d.io.find_clouds(args.scans))
    agreements = [measure_label_agreement(segmenter, np.c_[cloud.xyz, np.asarray(cloud.intensity)]) for cloud in clouds]
    for transform in agreements[0]:
        print(f"{transform:<14} {min(agreement[transform] for agreement in agreements):.2%} kept, on the worst scan")


if __name__ == "__main__":
    main()
