"""Inference of the columns of a table or array without a header, from a sample of its rows.

The first three columns are the coordinates unless their values are those of an id, a time or an
attribute, or three later columns fit better. Such a table is refused, never reordered.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pc3d.core.attributes import COLOUR_COLUMNS
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.io.formats.text.column_option import COLUMNS_HINT, apply_columns
from pc3d.io.formats.text.header_names import get_default_name, normalize_names

MAX_UNNAMED_COLUMNS = 64
_MIN_ROWS = 10  # fewer rows give no reliable extent or order
_SAMPLE_ROWS = 1000
_MAX_DECIMALS = 6
_MAX_ELEVATION = 3e4  # in feet
_MIN_TIMESTAMP = 1e5  # seconds of the GPS week, or since an epoch
_COST_MARGIN = 0.5
_MAX_DECIBELS = 50
_MAX_MEDIAN_DECIBELS = -3  # the z of the ground is rarely this far below a scanner


class _ColumnStatistics(NamedTuple):
    decimals: int  # 0 for integers
    extent: float
    magnitude: float
    is_monotonic: bool
    is_attribute: bool  # whether the values fit 8 bits, 0 to 1, a unit normal or a colour


def infer_column_names(path: Path, sample: np.ndarray, columns: str | None = None) -> list[str]:
    """Return x, y, z, then intensity and colour where the values fit; or apply `columns`.

    Args:
        sample: (N, C) float rows from all parts of the file, in the file's order.
        columns: the value of the `columns` option, which replaces inference.
    """
    column_count = sample.shape[1]
    if columns is not None:
        return normalize_names(apply_columns(path, columns, None, column_count))
    rows = sample[np.isfinite(sample[:, :3]).all(axis=1)]
    with np.errstate(all="ignore"):  # any finite value may occur
        if reason := _find_rejection_reason(sample, rows):
            raise InputError(f"{path}: it has no header, and {reason}; {COLUMNS_HINT}")
        names = ["x", "y", "z", *map(get_default_name, range(3, column_count))]
        starts = [start for start in (4, 3, 6, 7) if _is_colour(rows[:, start : start + 3])]
        if starts[:2] == [4, 3] and _has_lower_channel_range(rows[:, 3:6], rows[:, 4:7]):
            starts.pop(0)
        if starts:
            names[starts[0] : starts[0] + 3] = COLOUR_COLUMNS
        if column_count > 3 and names[3] != "red" and not _is_normal(rows[:, 3:6]):
            names[3] = "intensity" if np.isfinite(rows[:, 3]).any() or not len(rows) else names[3]
    return names


def can_omit_names(cloud: PointCloud, names: list[str]) -> bool:
    """Return whether a headerless table of `cloud` would be read back with the columns `names`."""
    attributes = [values for values in (cloud.xyz, cloud.intensity, cloud.rgb) if values is not None]
    # Readers sample both consecutive rows and rows from all parts of a file.
    for indices in slice(_SAMPLE_ROWS), slice(None, None, len(cloud) // _SAMPLE_ROWS + 1):
        sample = np.column_stack([values[indices] for values in attributes])
        try:
            if infer_column_names(Path(), sample) != names:
                return False
        except InputError:
            return False
    return True


def _find_rejection_reason(sample: np.ndarray, rows: np.ndarray) -> str | None:
    """Return why the first three columns may not be x, y and z. `rows` are finite in them."""
    column_count = sample.shape[1]
    if column_count > MAX_UNNAMED_COLUMNS:
        return f"its {column_count} columns exceed the limit of {MAX_UNNAMED_COLUMNS}"
    is_numeric = np.isfinite(sample).any(axis=0)
    if column_count > 3 and is_numeric.sum() >= 3 and not is_numeric[:3].all():
        return f"its {('first', 'second', 'third')[is_numeric.argmin()]} column holds no numbers"
    rows = rows[rows[:, :3].any(axis=1)]  # 0,0,0 encodes a missing return
    if not len(rows):
        return None
    statistics = [_compute_statistics(column) for column in rows.T]
    for start in range(3, column_count - 2):
        if _is_normal(triple := rows[:, start : start + 3]) or _is_16_bit_colour(triple):
            for index in range(start, start + 3):
                statistics[index] = statistics[index]._replace(is_attribute=True)
    x, y, z = statistics[:3]
    if column_count == 3:
        has_id = not x.decimals and z.decimals and _has_offset_map_coordinates(statistics)
        return "its columns look like an id, x and y" if has_id else None
    if _is_identifier(rows, statistics):
        return "its first column holds row numbers or ids"
    if _is_time(rows, statistics):
        return "its first column looks like a timestamp"
    for index, other_axis in (1, x), (0, y):
        # A grid has few distinct fractions, and float32 rounds a large northing to an integer.
        is_integer = not other_axis.decimals and other_axis.extent and (index or other_axis.magnitude < 1e5)
        if is_integer and len(np.unique(rows[:, index] % 1)) > _MIN_ROWS:
            return "one of its first two columns holds integers and the other fractions"
    if _has_offset_map_coordinates(statistics):
        return f"its third column, at {z.magnitude:,.0f}, is too large for z"
    start = _find_alternative_xyz_index(rows, statistics)
    return f"columns {start + 1} to {start + 3} fit x, y and z better" if start else None


def _compute_statistics(column: np.ndarray) -> _ColumnStatistics:
    values = column[np.isfinite(column)]
    if not len(values):
        return _ColumnStatistics(0, 0, 0, is_monotonic=False, is_attribute=True)
    scaled = values * 10.0 ** np.arange(_MAX_DECIMALS)[:, None]
    is_exact = (np.abs(scaled - np.rint(scaled)) <= 1e-14 * np.abs(scaled)).all(axis=1)
    decimals = int(is_exact.argmax()) if is_exact.any() else _MAX_DECIMALS
    sorted_values, trim_count = np.sort(values), len(values) // 50
    low, high = sorted_values[trim_count], sorted_values[-1 - trim_count]
    steps = np.diff(values)
    return _ColumnStatistics(
        decimals,
        extent=high - low,
        magnitude=abs(sorted_values[len(values) // 2]),
        is_monotonic=bool(high > low and min(np.mean(steps < 0), np.mean(steps > 0)) < 0.002),
        is_attribute=sorted_values[0] >= 0 and sorted_values[-1] <= (1 if decimals else 255),
    )


def _is_identifier(rows: np.ndarray, statistics: list[_ColumnStatistics]) -> bool:
    """Return whether the first column holds row numbers or ids, as opposed to the x of a grid."""
    first, second = statistics[:2]
    if first.decimals:
        return False
    steps = np.diff(rows[:, :2], axis=0)
    is_grid = len(rows) > 1 and np.mean(steps[:, 1] != 0) <= 0.5
    if is_grid and not (first.is_monotonic and second.extent):
        return False
    if len(rows) > 2 and np.mean(steps[:, 0] == 1) > 0.9 and not is_grid:
        return True
    # Integer coordinates that are dense enough to be consecutive also repeat.
    gaps = np.diff(np.sort(rows[:, 0]))
    has_description = rows.shape[1] == 5 and np.isnan(rows[:, 4]).all() and first.extent > 0
    is_surveyed = has_description and np.isfinite(rows[:, 3]).all()  # P,N,E,Z,D
    return bool(gaps.all() and (is_surveyed or np.count_nonzero(gaps == 1) >= 16))


def _is_time(rows: np.ndarray, statistics: list[_ColumnStatistics]) -> bool:
    """Return whether the first column is a timestamp, or increases uniformly while the second does not."""
    first, second, third, fourth = statistics[:4]
    other_magnitude = max(column.magnitude + column.extent for column in (second, third))
    if first.magnitude > max(_MIN_TIMESTAMP, 1000 * other_magnitude):
        return True
    if len(rows) < _MIN_ROWS or not first.is_monotonic or second.is_monotonic:
        return False
    steps = np.diff(rows[:, :2], axis=0)
    is_uniform = np.abs(steps[:, 0] / np.median(steps[:, 0]) - 1) < 0.01
    may_be_z = bool(fourth.decimals) == bool(third.decimals)
    return bool(may_be_z and is_uniform.mean() > 0.9 and np.mean(steps[:, 1] != 0) > 0.5)


def _has_offset_map_coordinates(statistics: list[_ColumnStatistics]) -> bool:
    """Return whether the second and third columns look like an easting and a northing."""
    first, second, third = statistics[:3]
    if third.magnitude < max(_MAX_ELEVATION, 10 * third.extent, 0.02 * second.magnitude):
        return False
    # In millimetres z is large too, but then x is as far from the origin as y.
    is_site_grid = third.magnitude < min(first.magnitude, second.magnitude) and _compute_xyz_cost(statistics[:3]) < 0
    has_z = all(column.magnitude < 0.05 * third.magnitude for column in statistics[3:4])
    return second.magnitude > _MAX_ELEVATION and has_z and not is_site_grid


def _find_alternative_xyz_index(rows: np.ndarray, statistics: list[_ColumnStatistics]) -> int:
    """Return the index of three later columns that fit coordinates better than the first, or 0."""
    first, second = statistics[:2]
    max_cost = _compute_xyz_cost(statistics[:3]) - _COST_MARGIN
    if len(rows) >= _MIN_ROWS and first.is_monotonic and not second.is_monotonic:
        # In acquisition order consecutive points are adjacent; sorted by x, they are not.
        steps = np.abs(np.diff(rows[:, 1]))
        max_cost += 1.5 if 0 < np.median(steps) < 0.02 * second.extent else 0.7
    for start in range(1, len(statistics) - 2):
        x, y, z = window = statistics[start : start + 3]
        # Values from 0 to 1 are an intensity or a colour, or else the z of flat ground.
        has_distinct_precision = not first.decimals or first.decimals != x.decimals == z.decimals
        may_be_flat = not y.is_attribute if start > 1 else has_distinct_precision
        if z.is_attribute and not (z.decimals and may_be_flat and len(rows) >= _MIN_ROWS):
            continue
        if _is_reflectance(rows[:, start + 2], statistics):
            continue
        if all(column.decimals for column in window):
            if not (first.decimals and second.decimals):
                return start
        elif x.decimals or y.decimals or z.decimals or (first.decimals and second.decimals):
            continue
        if len(rows) >= _MIN_ROWS and _compute_xyz_cost(window) < max_cost:
            return start
    return 0


def _is_reflectance(values: np.ndarray, statistics: list[_ColumnStatistics]) -> bool:
    """Return whether a later column holds decibels, while the first has no sign of being a time or an intensity."""
    first, second, third = statistics[:3]
    if first.is_monotonic or first.is_attribute or not first.decimals == second.decimals == third.decimals > 0:
        return False
    values = values[np.isfinite(values)]
    return bool(len(values) and np.median(values) < _MAX_MEDIAN_DECIBELS and np.abs(values).max() < _MAX_DECIBELS)


def _compute_xyz_cost(window: list[_ColumnStatistics]) -> float:
    """Return a cost that is low if x and y match in extent and precision, and z spans less."""
    x, y, z = window
    x_extent, y_extent, z_extent = (max(column.extent, 1e-9) for column in window)
    relative_height = max(z_extent / min(x_extent, y_extent), 0.4)
    precision_cost = (x.decimals != y.decimals) + 0.3 * (y.decimals != z.decimals)
    return float(np.log(relative_height) + abs(np.log(x_extent / y_extent)) / 2 + precision_cost)


def _is_colour(values: np.ndarray) -> bool:
    if values.shape[1] < 3 or _is_normal(values):
        return False
    is_integer = (values == np.rint(values)).all() and (values <= 65535).all()
    # Integers that stay this small are classes, rings or returns, next to one intensity column.
    is_bright = values.max(axis=0, initial=0) > 31
    has_range = (is_integer and is_bright.all() == is_bright.any()) or (values <= 1).all()
    return bool((values >= 0).all() and has_range)


def _is_16_bit_colour(values: np.ndarray) -> bool:
    """Return whether three columns each reach the top quarter of 16 bits, as coordinates rarely do."""
    return bool((values.max(axis=0) > 49152).all()) and _is_colour(values)


def _has_lower_channel_range(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two (N, 3) windows: colour channels differ less from each other than from an intensity or class."""
    return bool(2 * np.ptp(first, axis=1).sum() < np.ptp(second, axis=1).sum())


def _is_normal(values: np.ndarray) -> bool:
    is_unit = values.shape[1] == 3 and np.abs(np.linalg.norm(values, axis=1) - 1) < 0.01
    return bool(len(values) and np.mean(is_unit) > 0.9)
