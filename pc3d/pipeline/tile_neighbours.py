"""Which georeferenced tiles are neighbours, according to their LAS headers."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pc3d.core.errors import InputError
from pc3d.io.formats.common.base import CloudReader, Footprint
from pc3d.io.formats.registry import open_reader

# A fraction of the tile's extent in both x and y. Buffered tiles of one survey overlap less along one axis.
_MAX_OVERLAP_FRACTION = 0.4
_MIN_MAP_COORDINATE = 5000  # metres; coordinates and extents beyond it do not come from a single scanner position
_MAX_POINT_SPACING = 10  # metres; header bounds that imply sparser points are checked against the points
_MIN_OUTLIER_DISTANCE = 1000  # metres
_CHUNK_ROWS = 1 << 16


class TileHeader(NamedTuple):
    """A tile's footprint, and the header fields that tend to be constant within a survey."""

    footprint: Footprint
    survey_fields: tuple[object, ...]


def read_tile_header(path: Path, units: str | None) -> TileHeader | None:
    """Return None unless `path` is a readable, georeferenced LAS or LAZ file."""
    if path.suffix.lower() not in (".las", ".laz"):
        return None
    from pc3d.io.formats.las import reader as las

    try:
        reader = open_reader(path, units)
        footprint = reader.get_footprint()
        if _has_inflated_bounds(reader, footprint):
            footprint = _measure_footprint(reader, footprint.crs_name if footprint else "")
    except InputError:  # reported when that file is labelled
        return None
    if footprint is None:
        return None
    assert isinstance(reader, las.LasReader)
    return TileHeader(footprint, reader.get_survey_fields())


def _has_inflated_bounds(reader: CloudReader, footprint: Footprint | None) -> bool:
    """Return whether rows at 0,0,0 or distant outliers may have inflated the header's bounds."""
    if footprint is None:  # without a CRS, bounds that reach the origin look like scanner coordinates
        return bool((np.abs(next(_iterate_nonzero_xy(reader))) > _MIN_MAP_COORDINATE).any())
    extent = np.ptp(footprint.bounds, axis=0).max()
    reaches_origin = (np.abs(footprint.bounds) < 1).all(axis=1).any()
    is_too_sparse = extent > _MAX_POINT_SPACING * footprint.point_count**0.5
    return bool(extent > _MIN_MAP_COORDINATE and (reaches_origin or is_too_sparse))


def _measure_footprint(reader: CloudReader, crs_name: str) -> Footprint | None:
    """Return the footprint of the points without zero rows and distant outliers. It reads the file twice."""
    sample = np.concatenate([xy[:: len(xy) // 1000 + 1].copy() for xy in _iterate_nonzero_xy(reader)])
    if not len(sample):
        return None
    lower, upper = np.percentile(sample, [1, 99], axis=0, method="nearest")
    margin = max((upper - lower).max(), _MIN_OUTLIER_DISTANCE)
    bounds = np.array([lower, upper])
    for xy in _iterate_nonzero_xy(reader):
        inliers = np.vstack([bounds, xy[((xy > lower - margin) & (xy < upper + margin)).all(axis=1)]])
        bounds = np.array([inliers.min(axis=0), inliers.max(axis=0)])
    is_georeferenced = crs_name or np.abs(bounds).max(axis=1).min() > _MIN_MAP_COORDINATE
    return Footprint(bounds, crs_name, reader.point_count) if is_georeferenced else None


def _iterate_nonzero_xy(reader: CloudReader) -> Iterator[np.ndarray]:
    """Yield (N, 2) chunks of positions in metres, without those within 1 m of the origin."""
    for records in reader.read_chunks(_CHUNK_ROWS):
        xy = reader.get_xyz(records)[:, :2]
        yield xy[(np.abs(xy) >= 1).any(axis=1)]


def find_neighbours(headers: dict[Path, TileHeader], radius: float) -> dict[Path, list[Path]]:
    """Return, for each tile, the tiles of its CRS and survey within `radius` metres.

    Survey fields also vary within real surveys, so they are only compared where tiles overlap,
    which shows that an area was surveyed more than once.
    """
    paths = list(headers)
    adjacent, covering = _compare_bounds([tile.footprint for tile in headers.values()], radius)
    # The directory comes last: it decides only if no header field does.
    keys = [(*tile.survey_fields, path.parent) for path, tile in headers.items()]
    key_ids = {key: key_id for key_id, key in enumerate(keys)}
    survey_ids = [key_ids[key] for key in keys]
    distinct_surveys = {
        frozenset((survey_ids[index], survey_ids[covering_index]))
        for index, covering_indices in enumerate(covering)
        for covering_index in covering_indices
        if survey_ids[index] != survey_ids[covering_index]
    }

    def is_best_match(index: int, candidate: int) -> bool:
        """Return whether tile `index` matches `candidate` better than each tile that covers it."""
        return all(
            _is_better_match(keys[index], keys[candidate], keys[alternative])
            for alternative in covering[candidate]
            if alternative not in covering[index]  # such as a merged copy of both
        )

    return {
        path: [
            paths[candidate]
            for candidate in adjacent[index]
            if frozenset((survey_ids[index], survey_ids[candidate])) not in distinct_surveys
            and is_best_match(index, candidate)
            and is_best_match(candidate, index)
        ]
        for index, path in enumerate(paths)
    }


def _compare_bounds(footprints: list[Footprint], radius: float) -> tuple[list[list[int]], list[set[int]]]:
    """Return the indices of the tiles adjacent to each tile, and of the tiles that cover it."""
    corners = np.array([footprint.bounds for footprint in footprints]).reshape(-1, 2, 2)
    crs_ids = np.unique([footprint.crs_name for footprint in footprints], return_inverse=True)[1]
    min_corners, max_corners = corners[:, 0], corners[:, 1]
    min_x, max_x = min_corners[:, 0].copy(), max_corners[:, 0].copy()
    max_overlaps = _MAX_OVERLAP_FRACTION * (max_corners - min_corners)
    adjacent, covering = [], []
    for index, (min_corner, max_corner) in enumerate(corners):
        candidates = np.flatnonzero((min_x < max_corner[0] + radius) & (max_x > min_corner[0] - radius))
        candidates = candidates[(crs_ids[candidates] == crs_ids[index]) & (candidates != index)]
        overlaps = np.minimum(max_corner, max_corners[candidates]) - np.maximum(min_corner, min_corners[candidates])
        is_near = (overlaps > -radius).all(axis=1)
        is_covering = (overlaps > max_overlaps[index]).all(axis=1)
        is_covered = (overlaps > max_overlaps[candidates]).all(axis=1)
        adjacent.append(candidates[is_near & ~is_covering & ~is_covered].tolist())
        covering.append(set(candidates[is_covering].tolist()))
    return adjacent, covering


def _is_better_match(key: tuple[object, ...], candidate: tuple[object, ...], alternative: tuple[object, ...]) -> bool:
    """Return whether some field favours `candidate` over `alternative`, and none the reverse."""
    *header_votes, directory_vote = (
        (value == candidate_value) - (value == alternative_value)
        for value, candidate_value, alternative_value in zip(key, candidate, alternative, strict=True)
    )
    return min(header_votes) >= 0 if any(header_votes) else directory_vote > 0
