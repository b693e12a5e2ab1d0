"""Time neighbour search, the pyramid and grid subsampling beside pykdtree and Open3D-ML.

python -m tools.benchmarks.operators CLOUD...
"""

import argparse
from pathlib import Path

import numpy as np
from pykdtree.kdtree import KDTree

import pc3d
from pc3d import ops
from tools.benchmarks import open3d_ml
from tools.benchmarks.timing import print_timings
from tools.data import large_clouds


def build_pykdtree_pyramid(xyz: np.ndarray) -> None:
    """Run a pyramid's searches level by level, building each tree once."""
    tree = KDTree(xyz)
    for _ in range(4):
        tree.query(xyz, 16)
        subsampled = xyz[: len(xyz) // 4]
        tree = KDTree(subsampled)
        tree.query(xyz, 1)
        xyz = subsampled


def time_cloud(path: Path, rounds: int, point_count: int | None) -> None:
    cloud = pc3d.read(path)
    repeated_xyz = np.vstack(
        [copy.xyz for copy in large_clouds.iterate_shifted_copies(cloud, point_count or len(cloud))]
    )
    xyz = np.random.default_rng(0).permutation(repeated_xyz - repeated_xyz.mean(axis=0)).astype(np.float32)
    reference = open3d_ml.DataProcessing
    print(f"{path.name}, {len(xyz):,} points")
    searches = {
        "pc3d": lambda: ops.knn(xyz, xyz, 16),
        "pykdtree": lambda: KDTree(xyz).query(xyz, 16),
        "Open3D-ML": lambda: reference.knn_search(xyz, xyz, 16),
    }
    print_timings("16 neighbours", searches, rounds)
    pyramids = {
        "pc3d": lambda: ops.build_pyramid(xyz),
        "pykdtree": lambda: build_pykdtree_pyramid(xyz),
        "Open3D-ML": lambda: open3d_ml.build_native_inputs(xyz),
    }
    print_timings("Pyramid", pyramids, rounds)
    grids = {
        "pc3d": lambda: ops.grid_subsample(xyz, 0.06),
        "Open3D-ML": lambda: reference.grid_subsampling(xyz, grid_size=0.06),
    }
    print_timings("Grid of 6 cm", grids, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--points", type=int, help="Repeat each cloud up to this point count.")
    args = parser.parse_args()
    for path in args.clouds:
        time_cloud(path, args.rounds, args.points)


if __name__ == "__main__":
    main()
