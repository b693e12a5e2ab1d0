"""Large inputs for the benchmarks: copies of a real cloud, laid side by side."""

import math
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np

import pc3d
from pc3d import PointCloud


def iterate_shifted_copies(cloud: PointCloud, point_count: int) -> Iterator[PointCloud]:
    """Yield copies of `cloud` with `point_count` points in total, on a grid with random offsets."""
    copy_count = math.ceil(point_count / len(cloud))
    column_count, rng = math.ceil(copy_count**0.5), np.random.default_rng(0)
    spacing = np.ptp(np.percentile(cloud.xyz, [0.5, 99.5], axis=0), axis=0) * [1, 1, 0]
    for copy_index in range(copy_count):
        copy = cloud[: point_count - copy_index * len(cloud)]
        copy.xyz = copy.xyz + spacing * [copy_index % column_count, copy_index // column_count, 0] + rng.random(3) / 10
        yield copy


def write_laz(path: Path, cloud: PointCloud, point_count: int) -> None:
    """Write the copies one at a time, with millimetre resolution and GPS times."""
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.scales, header.offsets = np.full(3, 0.001), np.rint(cloud.xyz[0])
    with laspy.open(path, "w", header=header) as writer:
        for copy_index, copy in enumerate(iterate_shifted_copies(cloud, point_count)):
            records = laspy.ScaleAwarePointRecord.zeros(len(copy), header=header)
            records.x, records.y, records.z = copy.xyz.T
            records.gps_time = copy_index + np.arange(len(copy)) * 1e-6
            if copy.intensity is not None:
                records.intensity = np.rint(copy.intensity * 65535)
            returns = np.ones((len(copy), 2), np.uint8) if copy.returns is None else copy.returns
            records.return_number, records.number_of_returns = returns.T
            writer.write_points(records)


def make_rounded_cloud(cloud: PointCloud, point_count: int) -> PointCloud:
    """Return concatenated copies, rounded to the precision that text files usually have."""
    merged = PointCloud.concatenate(list(iterate_shifted_copies(cloud, point_count)))
    intensity = None if merged.intensity is None else merged.intensity.round(2)
    return pc3d.PointCloud(merged.xyz.round(3), merged.rgb, intensity)
