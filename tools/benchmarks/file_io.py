"""Check `pc3d.read` against laspy, Open3D and pye57, and time it beside them on large files.

python -m tools.benchmarks.file_io FORMATS_DIR [--points N]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import laspy
import numpy as np
import open3d as o3d
import pye57

import pc3d
from pc3d.io.formats.registry import open_reader
from tools.benchmarks.timing import print_timings
from tools.data import large_clouds


def read_with_reference(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Read the stored positions with the reference library, and colours in 0-1 where it returns them."""
    if path.suffix in (".las", ".laz"):
        return laspy.read(path).xyz, None
    if path.suffix == ".e57":
        with pye57.E57(str(path)) as file:
            options = {"intensity": True, "colors": True, "ignore_missing_fields": True}
            scans = [file.read_scan(scan_index, **options) for scan_index in range(file.scan_count)]
        return np.hstack([[scan[f"cartesian{axis}"] for axis in "XYZ"] for scan in scans]).T, None
    cloud = o3d.io.read_point_cloud(str(path))
    return np.asarray(cloud.points), np.asarray(cloud.colors) if cloud.has_colors() else None


def matches_reference(path: Path, metres_per_unit: np.ndarray | float, cloud: pc3d.PointCloud) -> bool:
    xyz, colours = read_with_reference(path)
    # Open3D reads text as doubles, even where the header says float.
    positions_match = np.allclose(xyz * metres_per_unit, cloud.xyz, rtol=1e-7, atol=1e-9, equal_nan=True)
    return positions_match and (colours is None or cloud.rgb is None or np.allclose(colours * 255, cloud.rgb))


def check_formats(directory: Path, temporary_directory: Path) -> None:
    for path in sorted(candidate for candidate in directory.rglob("*.*") if candidate.suffix != ".bin"):
        cloud, metres_per_unit = pc3d.read(path), open_reader(path).metres_per_unit
        message = f"{path.name}: read {'as' if matches_reference(path, metres_per_unit, cloud) else 'UNLIKE'} the peer"
        if path.suffix in pc3d.io.WRITABLE_EXTENSIONS:
            result = pc3d.Segmenter.load()(cloud, force=True)
            pc3d.write(copy := temporary_directory / path.name, cloud, result)
            message += f"; labelled copy {'too' if matches_reference(copy, metres_per_unit, cloud) else 'UNLIKE it'}"
        print(message)


def write_large_files(source: Path, point_count: int, temporary_directory: Path) -> list[Path]:
    cloud = large_clouds.make_rounded_cloud(pc3d.read(source), point_count)
    cloud.xyz = (cloud.xyz - cloud.xyz[0]).round(3)
    assert cloud.rgb is not None
    for name in ("a.las", "a.laz", "a.ply", "a.pts"):
        pc3d.write(temporary_directory / name, cloud)
    pc3d.write(temporary_directory / "a.xyz", pc3d.PointCloud(cloud.xyz))
    open3d_cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(cloud.xyz))
    open3d_cloud.colors = o3d.utility.Vector3dVector(cloud.rgb / 255)
    for name in ("ascii.ply", "ascii.pcd", "binary.pcd", "compressed.pcd"):
        options = {"write_ascii": "ascii" in name, "compressed": "compressed" in name}
        o3d.io.write_point_cloud(str(temporary_directory / name), open3d_cloud, **options)
    fields = {f"cartesian{axis}": values for axis, values in zip("XYZ", cloud.xyz.T, strict=True)}
    fields |= dict(zip(["colorRed", "colorGreen", "colorBlue"], cloud.rgb.T, strict=True))
    with pye57.E57(str(temporary_directory / "a.e57"), "w") as file:
        file.write_scan_raw(fields, rotation=np.r_[0.6, 0, 0, 0.8], translation=np.r_[1.0, 2, 3])
    return sorted(temporary_directory.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", type=Path)
    parser.add_argument("--points", type=int, default=5_000_000)
    args = parser.parse_args()
    o3d.utility.set_verbosity_level(o3d.utility.VerbosityLevel.Error)
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_formats(args.formats, Path(temporary_directory))
    with tempfile.TemporaryDirectory() as temporary_directory:
        for path in write_large_files(args.formats / "las/autzen_trim.laz", args.points, Path(temporary_directory)):
            pc3d_job, reference_job = partial(pc3d.read, path), partial(read_with_reference, path)
            print_timings(path.name, {"pc3d": pc3d_job, "peer": reference_job}, rounds=3)


if __name__ == "__main__":
    main()
