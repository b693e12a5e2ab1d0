"""The summaries that `pc3d stereo` and `pc3d lift` print."""

from pathlib import Path
from typing import TYPE_CHECKING

from pc3d.cli.console import print_result, print_summary

if TYPE_CHECKING:
    from pc3d.pipeline.stereo_sequence import MapOutcome, PairOutcome


def print_pair_outcome(outcome: PairOutcome | None) -> None:
    from pc3d.pipeline.stereo_sequence import format_dropped_pixels

    if outcome is None:
        return
    _print_cloud_summary(outcome.path, outcome)
    cloud = outcome.cloud
    depth = cloud.xyz @ cloud.rotation[:, 0]
    baseline = f"baseline {cloud.rig.baseline:.4g} m, " if cloud.match else ""
    print_result(f"  {baseline}depth {depth.min():.3g}-{depth.max():.3g} m")
    print_result(f"  {format_dropped_pixels(cloud)}")


def print_map_outcome(path: Path, outcome: MapOutcome, pose_source: object) -> None:
    _print_cloud_summary(path, outcome)
    stereo_map = outcome.stereo_map
    print_result(
        f"  {len(stereo_map.poses):,} pairs, poses from {pose_source}, voxels of {stereo_map.voxel_size:.3g} m"
    )
    print_result(f"  {stereo_map.rejected_count:,} of {stereo_map.point_count:,} points exceeded the depth error limit")


def _print_cloud_summary(path: Path, outcome: PairOutcome | MapOutcome) -> None:
    if outcome.result is None:
        print_result(f"{path}: {len(outcome.cloud):,} points, unlabelled")
    else:
        print_summary(path, outcome.result)
