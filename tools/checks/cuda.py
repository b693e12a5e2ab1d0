"""Check every GPU operator, then time it and the whole job beside plain torch.

python -m tools.checks.cuda [SCAN] [--device cuda]

With no GPU, `--device cpu` runs all of it on tiny inputs. Those timings are not meaningful.
"""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pc3d
from pc3d import PointCloud, ops
from pc3d.datasets import street
from pc3d.ops.backend import select_device
from tools.benchmarks.timing import print_timings
from tools.checks import cuda_operators as checks
from tools.data import large_clouds

Job = Callable[[], object]


class CudaCheckSuite:
    def __init__(self, scan: PointCloud, device: torch.device) -> None:
        self.has_gpu, self.device = device.type == "cuda", device
        self.scan = scan if self.has_gpu else scan[::800]
        self.xyz = checks.to_centred_tensor(self.scan, device)
        self.street = street.generate(1)
        stereo_cloud = pc3d.stereo.reconstruct(self.street.left, self.street.right, self.street.rig)
        self.clouds = {
            "lidar-street": self.scan,
            "stereo-street": stereo_cloud if self.has_gpu else stereo_cloud[::2400],
        }
        self.cpu_labels = {
            model: pc3d.Segmenter.load(model, device="cpu")(cloud).labels for model, cloud in self.clouds.items()
        }

    def build_checks(self) -> dict[str, Job]:
        xyz, third = self.xyz, len(self.xyz) // 3
        duplicates = xyz[:: len(xyz) // 5].repeat(len(xyz) // 5, 1)
        lengths = [third, 7, len(xyz) - third - 7]
        with_outlier, check_neighbours = (
            torch.cat([xyz[:1] + 1e12, xyz]),
            partial(checks.check_neighbours, backend="auto"),
        )
        window = np.s_[:, :] if self.has_gpu else np.s_[240:256, 600:680]
        cube = torch.rand(2100, 3, generator=torch.Generator().manual_seed(0)).to(self.device)
        backend_checks: dict[str, Job] = {
            "neighbours": partial(check_neighbours, xyz, xyz),
            "neighbours of other points": partial(check_neighbours, xyz, xyz[::3] + 0.5, 1),
            "neighbours of doubles": partial(check_neighbours, xyz.double() + 1e6, xyz[:9].double() + 1e6),
            "neighbours in a corner": partial(check_neighbours, cube, cube[:60] / 9, 5),
            "neighbours among identical points": partial(check_neighbours, duplicates, duplicates),
            "neighbours with an outlier": partial(check_neighbours, with_outlier, xyz[::5], 6),
            "neighbours in a ragged batch": partial(check_neighbours, xyz, xyz, 16, lengths),
            "pyramid": partial(checks.check_pyramid, xyz, "auto"),
            "grid": partial(checks.check_voxel_grid, self.scan, self.device),
            "covariance features": partial(checks.check_covariance_features, xyz),
            **{f"labels of {model}": partial(self._check_labels, model) for model in self.clouds},
        }
        return {
            **{name: checks.set_triton_enabled(False)(job) for name, job in backend_checks.items()},
            **{f"{name} with Triton": checks.set_triton_enabled()(job) for name, job in backend_checks.items()},
            "Triton layers": partial(checks.check_layers, self.device, 5003 if self.has_gpu else 70),
            "Triton pooling": partial(checks.check_pooling, self.device, 5003 if self.has_gpu else 19),
            "stereo": partial(checks.check_stereo, self.street, self.device, window, fused=False),
            "stereo with Triton": partial(checks.check_stereo, self.street, self.device, window, True),
        }

    def build_timings(self) -> dict[str, Job]:
        return {"operators": self._time_operators, "jobs": self._time_end_to_end, "one pass": self._time_single_pass}

    def _check_labels(self, model: str) -> None:
        segmenter, cloud = pc3d.Segmenter.load(model, device=self.device), self.clouds[model]
        print(f"{checks.check_label_agreement(segmenter, cloud, self.cpu_labels[model]):.3%} match the CPU's")

    def _time_jobs(self, title: str, jobs: dict[str, Job]) -> None:
        def run_synchronized(job: Job) -> None:
            job()
            if self.has_gpu:
                torch.cuda.synchronize(self.device)

        jobs = {name: partial(run_synchronized, job) for name, job in jobs.items()}
        print_timings(title, jobs, rounds=9 if self.has_gpu else 1)

    def _time_fused_and_plain(self, title: str, job: Job) -> None:
        self._time_jobs(
            title, {"Triton": checks.set_triton_enabled()(job), "plain torch": checks.set_triton_enabled(False)(job)}
        )

    def _time_operators(self) -> None:
        xyz = self.xyz
        searches: dict[str, Job] = {
            "Triton": checks.set_triton_enabled()(lambda: ops.knn(xyz, xyz, 16)),
            "KeOps": lambda: ops.knn(xyz, xyz, 16, "keops"),
            "plain torch": lambda: [torch.cdist(q, xyz).topk(16, 1, False) for q in xyz.split(4096)],
            "kd-tree on the CPU": lambda: ops.knn(xyz, xyz, 16, "kdtree"),
        }
        self._time_jobs(f"16 neighbours of {len(xyz):,} points", searches)
        grids: dict[str, Job] = {
            "device": lambda: ops.grid_subsample(xyz, 0.12),
            "CPU": lambda: ops.grid_subsample(self.scan.xyz, 0.12),
        }
        self._time_jobs("Grid", grids)
        for half_width, dtype in [(8, torch.float32), (32, torch.float32), (32, torch.bfloat16)]:
            inputs = checks.make_pooling_inputs(self.device, 100_000 if self.has_gpu else 19, half_width, 4, 2)
            title = f"Pooling {2 * half_width} channels of {dtype}, with gradients"
            self._time_fused_and_plain(title, partial(checks.run_pooling, *inputs, dtype))

    def _time_end_to_end(self) -> None:
        segmenter = pc3d.Segmenter.load(device=self.device)
        scan = self.scan if self.has_gpu else self.scan[:16]
        self._time_fused_and_plain("A scan, from the host to labels", partial(segmenter, scan))
        network, xyz = pc3d.models.RandLANet().to(self.device), self.xyz[: 45_056 if self.has_gpu else 16]
        self._time_fused_and_plain("A training step", lambda: network(xyz, xyz).square().mean().backward())
        if self.has_gpu:
            match = partial(pc3d.stereo.match, self.street.left, self.street.right)
            self._time_fused_and_plain("Matching a pair", partial(match, device=str(self.device)))
            self._time_jobs("The same on the CPU", {"kernels": match})

    def _time_single_pass(self) -> None:
        grid = ops.grid_subsample(self.scan.xyz, 0.2)  # coarser than the model's, so few merge
        voxels, point_count = PointCloud(grid.xyz), 55_000_000 if self.has_gpu else 3000
        large_cloud = PointCloud.concatenate(list(large_clouds.iterate_shifted_copies(voxels, point_count)))
        segmenter = pc3d.Segmenter.load(device=self.device)
        voxel_count = len(ops.grid_subsample(torch.from_numpy(large_cloud.xyz).to(self.device), 0.12))
        is_single_pass = segmenter.create_budget().compute_max_tile_voxels(voxel_count) >= voxel_count
        title = f"{voxel_count:,} voxels in {'one pass' if is_single_pass else 'tiles'}"
        print_timings(title, {"default": lambda: segmenter(large_cloud, force=True)}, rounds=1)
        if self.has_gpu:
            print(f"  {torch.cuda.max_memory_allocated(self.device) / 1e9:.1f} GB peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, nargs="?", help="By default a generated one.")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    try:
        device = select_device(args.device)
    except pc3d.Pc3dError as error:
        sys.exit(str(error))
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        from pc3d_kernels.cuda.network import layers
        from pc3d_kernels.cuda.points import morton_tree

        morton_tree.QUERIES = layers.ROWS = 256  # the interpreter's time is proportional to the program count
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU: a dry run")
    suite, failed = (CudaCheckSuite(pc3d.read(args.scan) if args.scan else street.generate(1).scan, device), [])
    with checks.emulate_accelerator() if device.type == "cpu" else nullcontext():
        for name, job in (suite.build_checks() | suite.build_timings()).items():
            try:
                job()
            except Exception:  # the remaining checks still run
                traceback.print_exc()
                failed.append(name)
            print(f"{name}: {'FAILED' if name in failed else 'ok'}", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
