"""Time and memory of huge clouds, and how well tiles agree with one pass. Linux only.

python -m tools.benchmarks.scale CLOUD [--model M] [--only pass|tiles|laz|text] [--scratch DIR]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import pc3d
from pc3d import PointCloud, ops
from tools.benchmarks.timing import track_peak_memory
from tools.data import large_clouds

_PEAK_MEMORY_SCRIPT = (
    "import atexit, pc3d.cli; atexit.register(lambda: print(*[line for line in "
    "open('/proc/self/status') if 'VmHWM' in line], end='')); pc3d.cli.main()"
)


def make_voxelized_cloud(cloud: PointCloud, voxel_size: float, voxel_count: int) -> PointCloud:
    """Return a cloud with one point in each of `voxel_count` voxels."""
    large_cloud = PointCloud.concatenate(list(large_clouds.iterate_shifted_copies(cloud, 4 * voxel_count)))
    grid = ops.grid_subsample(large_cloud.xyz, voxel_size)
    return large_cloud[np.sort(np.unique(grid.cell_of_row, return_index=True)[1][:voxel_count])]


def time_single_pass(cloud: PointCloud, model: str) -> None:
    segmenter = pc3d.Segmenter.load(model, "cpu", memory="1TB")
    voxel_size = segmenter.card.preprocessing.grid_size
    segmenter(cloud, force=True)
    for target_count in (10**6, 10**7):
        large_cloud = make_voxelized_cloud(
            cloud, voxel_size, target_count * 4 // 3
        )  # the segmenter's voxelization merges some points
        voxel_count = len(ops.grid_subsample(large_cloud.xyz, voxel_size))
        with track_peak_memory() as get_peak_growth:
            initial_bytes, start = psutil.Process().memory_info().rss, time.perf_counter()
            segmenter(large_cloud, force=True)
            seconds, peak = time.perf_counter() - start, initial_bytes + get_peak_growth()
        print(
            f"One pass over {voxel_count:,} voxels: {seconds:.1f} s, {1e6 * seconds / voxel_count:.2f} us and "
            f"{(peak - initial_bytes) / voxel_count:.0f} bytes a voxel ({peak / voxel_count:.0f} for the process)"
        )


def time_tiles(cloud: PointCloud, model: str) -> None:
    large_cloud = PointCloud.concatenate(list(large_clouds.iterate_shifted_copies(cloud, 2_000_000)))
    single_pass_labels = pc3d.Segmenter.load(model, "cpu", memory="1TB")(large_cloud, force=True).labels
    for memory in ("400MB", "250MB", "180MB"):
        start = time.perf_counter()
        try:
            labels = pc3d.Segmenter.load(model, "cpu", memory)(large_cloud, force=True).labels
        except pc3d.TooLargeError as error:
            print(error)
            continue
        print(
            f"Within {memory}: {np.mean(labels == single_pass_labels):.3%} of labels are those of one pass; "
            f"{time.perf_counter() - start:.1f} s"
        )


def time_command(source: Path, model: str) -> None:
    output = source.with_stem("labelled")
    print(f"{source.name}, {source.stat().st_size / 1e9:.2f} GB", flush=True)
    arguments = "segment", source, "-o", output, "--model", model, "--force", "--timings"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *map(str, arguments)], check=True)
    print(f"  {time.perf_counter() - start:.1f} s in all", flush=True)
    output.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", type=Path, help="It is repeated to make the large inputs.")
    parser.add_argument("--model", default="lidar-street")
    parser.add_argument("--only", choices=["pass", "tiles", "laz", "text"])
    parser.add_argument("--scratch", type=Path, help="Needs 8 GB.")
    args = parser.parse_args()
    cloud = pc3d.read(args.cloud)
    if args.only in (None, "pass"):
        time_single_pass(cloud, args.model)
    if args.only in (None, "tiles"):
        time_tiles(cloud, args.model)
    with tempfile.TemporaryDirectory(dir=args.scratch) as temporary_directory:
        if args.only in (None, "laz"):
            large_clouds.write_laz(path := Path(temporary_directory, "100M.laz"), cloud, 100_000_000)
            time_command(path, args.model)
        if args.only in (None, "text"):
            pc3d.write(path := Path(temporary_directory, "20M.xyz"), large_clouds.make_rounded_cloud(cloud, 20_000_000))
            time_command(path, args.model)


if __name__ == "__main__":
    main()
