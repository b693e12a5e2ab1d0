"""Random clouds and results, and file round trips."""

import numpy as np
import pytest

import pc3d
from pc3d import InputError, PointCloud, Segmentation
from pc3d.core.classes import SEMANTICKITTI

HEADER_FORMATS = [".ply", ".las", ".laz", ".pcd"]
TABLE_FORMATS = [".npy", ".csv", ".xyz", ".pts"]  # they have no header comments
UTM_OFFSET = (600_000.123, 4_800_000.456, 250.0)


def make_cloud(point_count=200, seed=0, offset=(0, 0, 0)):
    rng = np.random.default_rng(seed)
    xyz = rng.normal(0, 20, (point_count, 3)) + offset
    return PointCloud(xyz, rng.integers(1, 256, (point_count, 3)), rng.uniform(0.01, 1, point_count))


def make_result(cloud, seed=0, class_set=SEMANTICKITTI):
    rng = np.random.default_rng(seed)
    is_finite = np.isfinite(cloud.xyz).all(axis=1)
    labels = np.where(is_finite, rng.integers(len(class_set), size=len(cloud)), -1)
    confidence = rng.random(len(cloud)) * is_finite
    return Segmentation(labels.astype(np.int32), confidence.astype(np.float32), class_set)


def write_and_read(path, cloud, result=None):
    pc3d.write(path, cloud, result)
    return pc3d.read(path)


def assert_read_fails(path, cause):
    with pytest.raises(InputError, match=cause) as error_info:
        pc3d.read(path)
    assert path.name in str(error_info.value)
    assert "\n" not in str(error_info.value)
