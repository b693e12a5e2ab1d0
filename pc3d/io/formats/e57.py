"""E57 files, through pye57: every scan in turn, transformed by its pose."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pc3d.core.errors import InputError, require_extra
from pc3d.io.formats.common.columns import TableReader
from pc3d.io.formats.common.normalization import AttributeNormalizer, Columns, ValueRange, convert_to_bytes
from pc3d.io.formats.declared_crs import apply_crs, find_crs_definition
from pc3d.io.formats.e57_xml import validate_xml_section

with require_extra("e57"):
    from pye57 import libe57
    from pye57.utils import convert_spherical_to_cartesian
    from pyquaternion import Quaternion

_AXES = {"cartesian": ("X", "Y", "Z"), "spherical": ("Range", "Azimuth", "Elevation")}
_COLOUR_FIELDS = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_COLUMN_NAMES = {"intensity": "intensity", **_COLOUR_FIELDS}
_INVALID_FLAGS = {"intensity": "isIntensityInvalid"} | dict.fromkeys(_COLOUR_FIELDS, "isColorInvalid")
# Wider prototype bounds are those of a storage type, not of a sensor.
_MAX_PROTOTYPE_SPAN = 65535
# Constant fields take no space, so the data alone does not bound the point count.
_MAX_POINTS_PER_BYTE = 8

type Limits = tuple[float, float]


class E57Reader(TableReader):
    """A cloud has the attributes that all of its scans have."""

    def __init__(self, path: Path, metres_per_unit: float | None) -> None:
        super().__init__(path, metres_per_unit)
        with path.open("rb") as stream:
            if stream.read(8) != b"ASTM-E57":
                raise InputError(f'{path}: not an E57 file (no "ASTM-E57" signature); check its type')
        try:
            validate_xml_section(path)
        except ValueError as error:
            raise self.make_corruption_error(error) from error
        with self._open_scans() as (root, scans):
            self.point_count = sum(scan.point_count for scan in scans)
            if self.point_count > _MAX_POINTS_PER_BYTE * path.stat().st_size:
                raise self.make_truncation_error(self.point_count)
            self._limits: list[dict[str, Limits | None]] = [{} for _ in scans]
            for fields in (["intensity"], list(_COLOUR_FIELDS)):
                if all(scan.prototype.isDefined(field) for scan in scans for field in fields):
                    self._add_limits(scans, fields)
            node = _get_child(root, "coordinateMetadata", libe57.StringNode)
            definition = node and find_crs_definition(node.value())
        if definition:
            self._apply_crs(definition)

    def _apply_crs(self, definition: str) -> None:
        """E57 prescribes metres, which only some writers convert to if the CRS has another unit."""
        has_override = self.unit_source is not None
        unit = apply_crs(self, definition, "the E57 coordinateMetadata")
        if not has_override and (unit not in (None, 1) or self.metres_per_unit[2] != 1):
            raise InputError(
                f"{self.path}: E57 coordinates are metres, but the CRS in coordinateMetadata has "
                "another unit; pass --units with the stored unit, such as m, ft or us-ft"
            )

    def _add_limits(self, scans: list[_Scan], fields: list[str]) -> None:
        """Store each scan's limits of `fields`, or None if the whole file's values decide."""
        declared = [{field: scan.get_limits(field) for field in fields} for scan in scans]
        has_any_limits = any(any(limits.values()) for limits in declared)
        for scan, scan_limits, limits in zip(scans, self._limits, declared, strict=True):
            if has_any_limits and not all(limits.values()):
                limits = dict.fromkeys(fields, scan.measure_limits(fields))
            scan_limits.update(limits)

    def create_normalizer(self) -> AttributeNormalizer:
        return AttributeNormalizer(absent_if_zero=("rgb",))

    def read_records(self, row_count: int) -> Iterator[Columns]:
        if not self.point_count:
            yield dict.fromkeys("xyz", np.empty(0))
        point_count = 0
        with self._open_scans() as (_, scans):
            for scan, limits in zip(scans, self._limits, strict=True):
                for columns in scan.read_points(limits, row_count):
                    point_count += len(columns["x"])
                    yield columns
        if point_count < self.point_count:
            raise self.make_truncation_error(self.point_count)

    @contextmanager
    def _open_scans(self) -> Iterator[tuple[Any, list[_Scan]]]:
        """Yield the root node, and the scans that have points."""
        try:
            file = libe57.ImageFile(os.fsencode(self.path), "r")
            try:
                root = file.root()
                nodes = _get_child(root, "data3D", libe57.VectorNode) or ()
                scans = [_Scan(file, node) for node in nodes]
                yield root, [scan for scan in scans if scan.point_count]
            finally:
                file.close()
        except InputError:
            raise
        except (libe57.E57Exception, ValueError) as error:
            raise self.make_corruption_error(" ".join(str(error).split())[:100]) from error


class _Scan:
    """One child of data3D, valid while `file` is open."""

    def __init__(self, file: Any, node: Any) -> None:
        self._file, self._node = file, node
        self._points = _get_child(node, "points", libe57.CompressedVectorNode)
        if self._points is None or self._points.childCount() < 0:
            raise ValueError("a scan has no valid points element")
        self.point_count: int = self._points.childCount()
        self.prototype = libe57.StructureNode(self._points.prototype())

    def get_limits(self, field: str) -> Limits | None:
        """Return the declared limits of `field`, else its prototype's bounds, if they are valid."""
        parent = "colorLimits" if field in _COLOUR_FIELDS else "intensityLimits"
        limits = self._get_numbers(parent, (f"{field}Minimum", f"{field}Maximum"))
        if limits and 0 < limits[1] - limits[0] < float(np.finfo(np.float32).max):
            low, high = limits
        else:
            low, high = _get_bounds(self.prototype[field])
            if not 0 < high - low <= _MAX_PROTOTYPE_SPAN:
                return None
        # Writers often store the extremes of already normalised values as the limits.
        return (0, 1) if low >= 0 and high <= 1 else (low, high)

    def measure_limits(self, fields: list[str]) -> Limits:
        """Return the limits that the values of `fields` appear to use."""
        value_range = ValueRange()
        for arrays in self._read_fields(dict.fromkeys(fields, np.float32), 1 << 20):
            for field in fields:
                value_range.merge_range(ValueRange.from_values(arrays[field]))
        return (value_range.low, value_range.high) if value_range.is_signed else (0, value_range.full_scale)

    def read_points(self, limits: dict[str, Limits | None], row_count: int) -> Iterator[Columns]:
        """Yield transformed positions, and the fields in `limits`. Invalid values become 0."""
        system = "cartesian" if self.prototype.isDefined("cartesianX") else "spherical"
        axes, state = [system + axis for axis in _AXES[system]], f"{system}InvalidState"
        dtypes: dict[str, type] = dict.fromkeys(axes, np.float64)
        dtypes |= {field: self._choose_dtype(field, limits[field]) for field in limits}
        flags = [state, *(_INVALID_FLAGS[field] for field in limits)]
        dtypes |= {flag: np.int8 for flag in flags if self.prototype.isDefined(flag)}
        rotation, translation = self._get_pose()
        for arrays in self._read_fields(dtypes, row_count):
            xyz = np.stack([arrays[axis] for axis in axes])
            with np.errstate(invalid="ignore", over="ignore"):
                xyz = convert_spherical_to_cartesian(xyz.T).T if system == "spherical" else xyz
                xyz = xyz if rotation is None else rotation @ xyz
                xyz += translation
            if state in arrays:
                xyz[:, arrays[state] != 0] = np.nan
            columns = dict(zip("xyz", xyz, strict=True))
            for field in limits:
                values = _normalize_values(field, arrays[field], limits[field])
                if (is_invalid := arrays.get(_INVALID_FLAGS[field])) is not None:
                    values[is_invalid != 0] = 0
                columns[_COLUMN_NAMES[field]] = values
            yield columns

    def _choose_dtype(self, field: str, limits: Limits | None) -> type:
        """Colours are nearly always bytes, which need no conversion."""
        node = self.prototype[field]
        is_byte = isinstance(node, libe57.IntegerNode) and _get_bounds(node) == limits == (0, 255)
        return np.uint8 if is_byte and field in _COLOUR_FIELDS else np.float32

    def _read_fields(self, dtypes: dict[str, type], row_count: int) -> Iterator[Columns]:
        """Yield views of buffers that the next chunk overwrites."""
        row_count = min(row_count, self.point_count)
        arrays: Columns = {field: np.empty(row_count, dtype) for field, dtype in dtypes.items()}
        buffers = libe57.VectorSourceDestBuffer()
        for field, array in arrays.items():
            buffers.append(libe57.SourceDestBuffer(self._file, field, array, row_count, True, True))
        reader = self._points.reader(buffers)
        try:
            while count := reader.read():
                yield {field: array[:count] for field, array in arrays.items()}
        finally:
            reader.close()

    def _get_pose(self) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the rotation matrix, or None for the identity, and the (3, 1) translation."""
        quaternion = self._get_numbers("pose/rotation", "wxyz", required=True) or [1, 0, 0, 0]
        translation = self._get_numbers("pose/translation", "xyz", required=True) or [0, 0, 0]
        if not np.isfinite([*quaternion, *translation]).all():
            raise ValueError("a scan's pose is not finite")
        rotation = None
        if any(quaternion[1:]):
            rotation = Quaternion(quaternion / np.abs(quaternion).max()).rotation_matrix
        return rotation, np.array(translation)[:, None]

    def _get_numbers(self, path: str, names: Iterable[str], required: bool = False) -> list[float]:
        """Return the children `names` of the structure at `path`, or [] if any is absent.

        With `required`, a structure that exists must have all of them.
        """
        parent = self._node
        for name in path.split("/"):
            if (parent := _get_child(parent, name, libe57.StructureNode)) is None:
                return []
        numeric_types = libe57.FloatNode, libe57.IntegerNode, libe57.ScaledIntegerNode
        nodes = [_get_child(parent, name, numeric_types) for name in names]
        if all(node is not None for node in nodes):
            scaled_type = libe57.ScaledIntegerNode
            return [float(node.scaledValue() if isinstance(node, scaled_type) else node.value()) for node in nodes]
        if required and parent.childCount():
            raise ValueError(f"a scan's {path} is incomplete")
        return []


def _get_child(parent: Any, name: str, node_type: type | tuple[type, ...]) -> Any:
    """Return the child `name` of a structure, or None if it is absent."""
    if not isinstance(parent, libe57.StructureNode):
        raise ValueError(f"the parent of element {name} is not a Structure")
    if not parent.isDefined(name):
        return None
    if not isinstance(child := parent[name], node_type):
        raise ValueError(f"element {name} has the unexpected type {type(child).__name__}")
    return child


def _get_bounds(node: Any) -> Limits:
    if isinstance(node, libe57.ScaledIntegerNode):
        low, high = (raw * node.scale() + node.offset() for raw in (node.minimum(), node.maximum()))
        return low, high
    if isinstance(node, libe57.IntegerNode | libe57.FloatNode):
        return node.minimum(), node.maximum()
    raise ValueError(f"point field {node.elementName()} is not numeric")


def _normalize_values(field: str, values: np.ndarray, limits: Limits | None) -> np.ndarray:
    """Return a copy of `values`: colour as bytes and intensity as 0-1, if there are `limits`."""
    if limits is None or values.dtype == np.uint8:
        return values.copy()
    low, high = limits
    if field in _COLOUR_FIELDS:
        return convert_to_bytes(values - low, high - low).astype(np.uint8)
    # Limits of 0-1 are also the default of writers that store larger values.
    return values.copy() if limits == (0, 1) else ((values - low) / (high - low)).clip(0, 1)
