"""How well LAF-Net and the classic measures rank `sgm`'s errors, and what LAF-Net does to a cloud.

python -m tools.benchmarks.confidence --data DIR     (DIR holds kitti2015)
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

import pc3d
from pc3d.core.classes import STEREO_STREET
from pc3d.datasets.stereo.benchmarks import get_stereo_dataset
from pc3d.metrics.disparity import DisparityScore, compute_sparsification_auc
from pc3d.stereo import Match
from pc3d.stereo.classic.confidence import CONFIDENCE_MEASURES, CostCurves
from pc3d.stereo.io.images import StereoPair, read_raw_image
from pc3d.stereo.matching import sgm

DISPARITY_RANGE = range(-4, 188)


def compute_classic_measures(pair: StereoPair, match: Match) -> dict[str, np.ndarray]:
    """Compute the classic confidence measures on `sgm`'s aggregated costs. Invalid pixels are NaN."""
    aggregated_costs = np.concatenate(
        [strip.copy() for _, strip in sgm.iterate_aggregated_costs(*pair.grey, DISPARITY_RANGE)]
    )
    volume = np.moveaxis(aggregated_costs[..., : len(DISPARITY_RANGE)], -1, 0).repeat(2, axis=2) / np.float32(127)
    curves, (width, height) = CostCurves.from_volume(volume, DISPARITY_RANGE.start), pair.size
    return {
        name: measure(curves).repeat(2, axis=0)[:height, :width] + 0 * match.disparity
        for name, measure in CONFIDENCE_MEASURES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--confidence", default="laf-net")
    args, segmenter = parser.parse_args(), pc3d.Segmenter.load("stereo-street")
    areas, cloud_counts = defaultdict[str, list[float]](list), np.zeros((2, 6))
    for sample in get_stereo_dataset("kitti2015").list_samples(args.data, None)[1]:
        assert sample.read_ground_truth
        pair, ground_truth = sample.read_pair(), sample.read_ground_truth().non_occluded
        match = pc3d.stereo.match(pair, None, confidence=args.confidence)
        valid_mask, error_mask = (
            np.isfinite(ground_truth),
            DisparityScore.compute_errors(match.disparity, ground_truth) > 3,
        )
        measures = {"LAF-Net": match.ranking_score, "sgm's own": match.confidence}
        for name, values in (measures | compute_classic_measures(pair, match)).items():
            area, optimum = compute_sparsification_auc(values[valid_mask], error_mask)
            areas[name].append(area)
        areas["optimum"].append(optimum)

        root, frame = sample.files[0].parents[1], sample.name[:6]
        if int(frame) > 30:  # stereo-street was not trained on these
            rig = pc3d.stereo.Rig.load(root / f"calib_cam_to_cam/{frame}.txt")
            ids = read_raw_image(root / "semantic" / sample.files[0].name)
            for row, min_probability in enumerate((0, 0.8)):
                cloud = pc3d.stereo.lift(match, pair.left, rig, min_probability=min_probability)
                x, y = np.asarray(cloud.pixels).T
                errors = np.abs(match.disparity - ground_truth)[y, x]
                labels = STEREO_STREET.from_codes(ids[y, x], "cityscapes")
                masks = errors > 3, errors >= 0, segmenter(cloud).labels == labels, labels >= 0
                cloud_counts[row] += [len(cloud), ground_truth.size, *map(np.sum, masks)]
    print(f"AUC over {len(areas['optimum'])} pairs, best first")
    ranked = sorted((np.mean(values), name) for name, values in areas.items())
    for start in range(0, len(ranked), 5):
        print("  " + ", ".join(f"{name} {area:.4f}" for area, name in ranked[start : start + 5]))
    for title, counts in zip(("without", "with"), cloud_counts, strict=True):
        density, error_rate, accuracy = counts[::2] / counts[1::2]
        print(
            f"Clouds of frames 31-40 {title} it: {density:.1%} of pixels, {error_rate:.2%} of them over "
            f"3 px off, {accuracy:.1%} labelled correctly"
        )


if __name__ == "__main__":
    main()
