"""Check and time the network beside Open3D-ML's: logits, inference, a training step, a whole scan.

python -m tools.benchmarks.network SCAN.bin
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import pc3d
from pc3d import ops
from pc3d.models import RandLANet, import_checkpoint
from tools.benchmarks import open3d_ml
from tools.benchmarks.timing import print_timings


def check_logits(xyz: torch.Tensor, dataset: str, directory: Path) -> None:
    """Import a checkpoint that Open3D-ML saves, and compare both networks' logits on one pyramid."""
    reference = open3d_ml.build_network(dataset)
    pipeline = open3d_ml.build_pipeline(reference, directory)
    pipeline.optimizer, pipeline.scheduler = reference.get_optimizer(pipeline.cfg)
    pipeline.save_ckpt(0)
    network = import_checkpoint(next(directory.rglob("ckpt_00000.pth")), dataset).network

    pyramid = ops.build_pyramid(xyz, network.ratios)
    rgb = torch.rand(len(xyz), network.in_channels - 3)
    reference_rgb = rgb * 255 if dataset == "s3dis" else rgb
    with torch.no_grad():
        expected = reference(open3d_ml.convert_pyramid(pyramid, torch.cat([xyz, reference_rgb], 1)))[0]
        fused = network(xyz, torch.cat([xyz, rgb], 1), pyramid)[pyramid.order]
        with ops.plain():
            plain = network(xyz, torch.cat([xyz, rgb], 1), pyramid)[pyramid.order]
    errors = [(a - b).abs().max() for a, b in ((fused, plain), (fused, expected), (plain, expected))]
    print(
        f"{dataset}: logits up to {expected.abs().max():.1f} differ by: fused to plain "
        f"{errors[0]:.1e}, fused to Open3D-ML {errors[1]:.1e}, plain to Open3D-ML {errors[2]:.1e}"
    )


def time_inference(xyz: torch.Tensor, rounds: int) -> None:
    network, reference = RandLANet().eval(), open3d_ml.build_network()
    with torch.no_grad():
        jobs = {
            "pc3d": lambda: network(xyz, xyz),
            "Open3D-ML": lambda: reference(open3d_ml.build_native_inputs(xyz.numpy())),
        }
        print_timings(f"Pyramid and forward pass, {len(xyz):,} points", jobs, rounds)


def time_training(xyz: torch.Tensor, rounds: int) -> None:
    network, reference = RandLANet().train(), open3d_ml.build_network().train()
    optimizers = [torch.optim.Adam(module.parameters()) for module in (network, reference)]
    labels = torch.randint(19, (len(xyz),))

    def run_step(logits: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    jobs = {
        "pc3d": lambda: run_step(network(xyz, xyz), optimizers[0]),
        "Open3D-ML": lambda: run_step(reference(open3d_ml.build_native_inputs(xyz.numpy()))[0], optimizers[1]),
    }
    print_timings(f"Training step with neighbour search, {len(xyz):,} points", jobs, rounds)


def time_scan(scan: Path, directory: Path) -> None:
    segmenter = pc3d.Segmenter.load("lidar-street", "cpu")
    pipeline = open3d_ml.build_pipeline(open3d_ml.build_network(), directory)
    jobs = {
        "pc3d": lambda: segmenter(pc3d.read(scan)),
        "Open3D-ML run_inference": lambda: open3d_ml.run_inference(pipeline, scan),
    }
    print_timings("File to labels, warm", jobs, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, help="a KITTI .bin file")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--check-only", action="store_true", help="compare logits, and time nothing")
    args = parser.parse_args()
    xyz = torch.from_numpy(np.random.default_rng(0).permutation(pc3d.read(args.scan).xyz)).float()
    with tempfile.TemporaryDirectory() as directory:
        for dataset, point_count in ("semantickitti", 81920), ("s3dis", 16384), ("semantic3d", 16384):
            check_logits(xyz[:point_count], dataset, Path(directory, dataset))
        if not args.check_only:
            time_inference(xyz[:81920], args.rounds)
            time_training(xyz[:45056], args.rounds)
            time_scan(args.scan, Path(directory))


if __name__ == "__main__":
    main()
