"""Which tiles are neighbours, according to their headers."""

from datetime import date
from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest

import pc3d
from pc3d.io.formats.common.base import Footprint
from pc3d.pipeline.tile_neighbours import TileHeader, find_neighbours, read_tile_header


def create_header(x, y=0, fields=(0,), size=50, crs="utm"):
    corners = np.array([[x, y], [x + size, y + size]], float)
    return TileHeader(Footprint(corners, crs, 9), fields)


def find_pairs(headers):
    neighbours = find_neighbours({Path(name): header for name, header in headers.items()}, 10)
    return {(str(path), str(neighbour)) for path in neighbours for neighbour in neighbours[path]}


@pytest.mark.parametrize("shift", [(0, 0), (25, 25), (12, 0), (31, 7)])
@pytest.mark.parametrize("seed", range(3))
def test_overlapping_surveys_equal_separate_runs(shift, seed):
    rng = np.random.default_rng(seed)
    names = map(str, rng.permutation(32))
    surveys = [
        {
            # The second field is unique to each file, as some programs' project IDs are.
            next(names): create_header(50 * column + x, 50 * row + y, (year, rng.random()))
            for row, column in np.ndindex(4, 4)
        }
        for year, (x, y) in {2019: (0, 0), 2023: shift}.items()
    ]
    expected = find_pairs(surveys[0]) | find_pairs(surveys[1])
    assert len(expected) == 2 * 84
    assert find_pairs(surveys[0] | surveys[1]) == expected


@pytest.mark.parametrize(("pattern", "pair_count"), [("{}_{}.las", 0), ("{}/{}.las", 8)])
def test_equal_headers_are_separated_by_directory_but_not_name(pattern, pair_count):
    pairs = find_pairs({pattern.format(year, x): create_header(x) for year in (2019, 2023) for x in (0, 50, 100)})
    assert len(pairs) == pair_count
    assert all(first[:4] == second[:4] for first, second in pairs)


def test_header_takes_precedence_over_directory():
    tiles = {"a/0": (0, 2019), "b/0": (0, 2023), "a/1": (50, 2023), "b/1": (50, 2019)}
    pairs = find_pairs({name: create_header(x, 0, (year,)) for name, (x, year) in tiles.items()})
    assert {tuple(sorted(map(Path, pair))) for pair in pairs} == {
        (Path("a/0"), Path("b/1")),
        (Path("a/1"), Path("b/0")),
    }


def test_buffered_tiles_beside_a_merged_copy_are_neighbours():
    headers = {
        "a": create_header(0, size=60),
        "b": create_header(50, size=60, fields=(1,)),
        "merged": create_header(0, size=110, fields=(2,)),
        "other_crs": create_header(110, crs="lambert"),
    }
    assert find_pairs(headers) == {("a", "b"), ("b", "a")}


def test_creation_date_in_las_headers_separates_surveys(tmp_path):
    tiles = {"a_1": (0, 2019), "b_1": (0, 2023), "a_2": (50, 2023), "b_2": (50, 2019)}
    headers = {}
    for name, (x, year) in tiles.items():
        xyz = np.array([[0, 0, 0], [50, 50, 1]]) + np.array([5e5 + x, 5e6, 0])
        pc3d.write(path := tmp_path / f"{name}.las", pc3d.PointCloud(xyz))
        las = laspy.read(path)
        las.header.creation_date = date(year, 5, 1)
        las.write(path)
        headers[name] = read_tile_header(path, None)
    assert find_pairs(headers) == {("a_1", "b_2"), ("b_2", "a_1"), ("b_1", "a_2"), ("a_2", "b_1")}


def test_real_tiles_with_different_dates_are_neighbours(data):
    paths = data.glob("formats/las/test_data_77055*")
    assert len(find_pairs({path: read_tile_header(path, None) for path in paths})) == 2


@pytest.mark.parametrize("extra_rows", [np.zeros((50, 3)), [[9e5, 5e6, 0]], [[1e5, 1e6, 0], [0, 0, 0]]])
@pytest.mark.parametrize("has_crs", [False, True])
def test_zero_rows_and_outliers_do_not_inflate_footprint(tmp_path, extra_rows, has_crs):
    xyz = np.random.default_rng(0).uniform(0, 50, (3000, 3)) + np.array([5e5, 5e6, 0])
    las = laspy.create(point_format=6, file_version="1.4")
    if has_crs:
        las.header.add_crs(pyproj.CRS.from_epsg(32631))
    las.x, las.y, las.z = np.vstack([extra_rows, xyz]).T
    las.write(tmp_path / "a.las")
    footprint = read_tile_header(tmp_path / "a.las", None).footprint
    np.testing.assert_allclose(footprint.bounds, [xyz.min(axis=0)[:2], xyz.max(axis=0)[:2]], rtol=0, atol=0.01)
    assert bool(footprint.crs_name) == has_crs
