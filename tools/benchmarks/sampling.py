"""Time and memory of six samplers that keep a tenth of 10^3 to 10^6 points, as a table and a plot.

    python -m tools.benchmarks.sampling -o docs/sampling.png

Each measurement has a process of its own. The learned samplers are untrained, which costs the same.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from pc3d import PointCloud, ops
from pc3d.datasets import street
from pc3d.models import samplers
from tools.benchmarks.timing import track_peak_memory
from tools.data import large_clouds

SIZES, RATIO = (10**3, 10**4, 10**5, 10**6), 10
SAMPLER_NAMES = ("random", "farthest", "inverse density", "generator", "relaxation", "policy gradient")
_MAX_BYTES = 2e9


def build_job(name: str, xyz: np.ndarray) -> Callable[[], object]:
    points, sample_count = torch.from_numpy(xyz), len(xyz) // RATIO
    if name == "generator":
        generator = samplers.GeneratorSampler(3, sample_count)
        return lambda: generator.select_indices(generator(points, points), points)
    if name in ("relaxation", "policy gradient"):
        sampler_class = samplers.RelaxedSampler if name == "relaxation" else samplers.PolicySampler
        module = sampler_class(3, sample_count)
        return lambda: module(points, points)
    return {
        "random": lambda: ops.random_sample(len(xyz), RATIO),
        "farthest": lambda: ops.farthest_point_sample(xyz, RATIO),
        "inverse density": lambda: ops.inverse_density_sample(xyz, RATIO),
    }[name]


@torch.no_grad()
def measure_sampler(name: str, xyz: np.ndarray) -> tuple[float, float]:
    build_job(name, xyz[:500])()
    job = build_job(name, xyz)
    with track_peak_memory() as get_peak_growth:
        start_time = time.perf_counter()
        job()
        seconds = time.perf_counter() - start_time
    return seconds, max(get_peak_growth() / 1e6, 0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--out", type=Path)
    output_path, rng = parser.parse_args().out, np.random.default_rng(0)
    cloud = PointCloud.concatenate(list(large_clouds.iterate_shifted_copies(street.generate(1).scan, SIZES[-1])))
    xyz = rng.permutation(cloud.xyz - cloud.xyz.mean(axis=0)).astype(np.float32)
    figure = Figure((9, 3.4), layout="constrained")
    axes, context = figure.subplots(1, 2), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pc3d.models.samplers"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name in SAMPLER_NAMES:
            sizes = [n for n in SIZES if name != "relaxation" or 12 * n * n / RATIO < _MAX_BYTES]
            measurements = np.array([pool.apply(measure_sampler, (name, xyz[:size])) for size in sizes])
            print(f"{name:16}" + "".join(f"{1e3 * s:9,.1f} ms{m:5,.0f} MB" for s, m in measurements))
            for axis, values in zip(axes, measurements.T, strict=True):
                axis.loglog(sizes, values, "o-", label=name)
    for axis, title in zip(axes, ("seconds", "megabytes"), strict=True):
        axis.set(xlabel="points", ylabel=title)
    figure.legend(handles=axes[0].lines, loc="outside right center")
    if output_path:
        figure.savefig(output_path, dpi=90)


if __name__ == "__main__":
    main()
