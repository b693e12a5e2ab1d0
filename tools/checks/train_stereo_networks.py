"""Train each stereo network briefly on KITTI 2012's frames 0-149, and score it on the others.

    python -m tools.checks.train_stereo_networks --data DIR -o RUNS [NAME ...]

Prints the table in docs/learned-stereo.md. Existing runs are resumed.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from pc3d.datasets.stereo.benchmarks import StereoSample, get_stereo_dataset
from pc3d.evaluation.stereo_networks import compute_psnr, predict_raw_disparity
from pc3d.metrics.disparity import DisparityScore
from pc3d.stereo.nets import StereoModel
from pc3d.stereo.nets.architectures.passrnet import PassrNet
from pc3d.training import Recipe, train

NETWORK_NAMES = [
    *("mc-cnn-fast", "mc-cnn-accurate", "luo", "gc-net", "psmnet", "mcua", "emcua"),
    *("stereonet", "iresnet", "pasmnet", "passrnet"),
]


def evaluate_model(model: StereoModel, samples: list[StereoSample], trained: bool) -> str:
    if isinstance(model.network, PassrNet):
        mean = np.mean([compute_psnr(model, sample.read_pair(), bicubic=not trained) for sample in samples])
        return f"{mean:.2f} dB{' (bicubic)' * (not trained)}"
    total = DisparityScore()
    for sample in samples:
        assert sample.read_ground_truth
        ground_truth = sample.read_ground_truth().non_occluded
        total += DisparityScore.of(predict_raw_disparity(model, sample.read_pair(), ground_truth), ground_truth)
    return f"{total.d1:.1%}, {total.epe:.1f} px"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NETWORK_NAMES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--split", default="150-159", help="the frames to score")
    args = parser.parse_args()
    samples = get_stereo_dataset("kitti2012").list_samples(args.data, args.split)[1]
    print("| network | parameters | steps | core-minutes | untrained | trained | core-s a pair |")
    for name in args.names:
        recipe, start_time = Recipe.load(f"{name}:short"), time.process_time()
        model = StereoModel.load(train(recipe, args.data, args.out / name, resume=True).last)
        minutes, start_time = (time.process_time() - start_time) / 60, time.process_time()
        trained_score = evaluate_model(model, samples, trained=True)
        seconds = (time.process_time() - start_time) / len(samples)
        torch.manual_seed(recipe.training.seed)
        untrained_score = evaluate_model(
            StereoModel(model.card, model.card.build_network().eval()), samples, trained=False
        )
        parameter_count = sum(parameter.numel() for parameter in model.network.parameters())
        print(
            f"| `{name}` | {parameter_count:,} | {recipe.training.steps:,} | {minutes:.1f} "
            f"| {untrained_score} | {trained_score} | {seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
