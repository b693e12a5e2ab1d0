"""Conversion of a coordinate reference system (CRS) to the scale factors that give metres with z up."""

import hashlib
import re
import warnings
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError

from pc3d.core.errors import InputError

MAX_UNIT_SIZE = 1e9  # metres; a time axis may count years in seconds
_MAX_TEXT_LENGTH = 65_535
# National and continental projections stay below this, so their map coordinates are preserved.
_MAX_DISTORTION = 1.05
# Scale factors are rounded to powers of this, so that adjacent tiles get the same factor.
_SCALE_STEP = 1.005
_LOCAL_COORDINATE_LIMIT = 50_000
_EARTH_RADIUS_RANGE = 6.3e6, 6.4e6
_REPROJECT_HINT = "reproject it to a projected CRS in metres, such as its UTM zone (pdal translate, las2las)"
# PROJ matches any other text against the names in its database: "foo" would be "Amersfoort".
_DEFINITION = re.compile(r"\w+\s*[\[(]|(urn:|epsg:|esri:|\+proj=|\{)", re.IGNORECASE)
_HORIZONTAL_NODE = re.compile(r"\b(PROJCS|GEOGCS|GEOCCS|LOCAL_CS)\s*\[")
_VERTICAL_NODE = re.compile(r"\bVERT_?CS\s*\[")


@dataclass(frozen=True)
class DeclaredCrs:
    """The CRS and the units that a file declares. An omitted value is None.

    Attributes:
        horizontal_unit: metres per stored unit of x and y.
        vertical_unit: metres per stored unit of z; negative for a depth axis.
        angular_unit: radians per stored unit, if x and y are longitude and latitude.
        identifier: of a projection that `horizontal_crs` does not describe exactly.
        error: why the declaration cannot be parsed.
    """

    horizontal_crs: CRS | None = None
    vertical_crs: CRS | None = None
    horizontal_unit: float | None = None
    vertical_unit: float | None = None
    angular_unit: float | None = None
    is_geocentric: bool = False
    identifier: str = ""
    error: str = ""

    @property
    def has_horizontal_axes(self) -> bool:
        return bool(self.horizontal_unit or self.angular_unit)


@dataclass(frozen=True)
class ResolvedUnits:
    """The factors from stored x, y and z to metres.

    Attributes:
        source: the value for `CloudReader.unit_source`.
        projection_scale: the part of the x and y factors that corrects the projection's distortion.
    """

    metres_per_unit: tuple[float, float, float]
    source: str | None
    crs: DeclaredCrs
    projection_scale: tuple[float, float] = (1.0, 1.0)

    def format_system(self) -> str:
        """Return a name that equivalent systems share, or "" if the file declares no projected CRS."""
        crs, vertical_crs = self.crs, self.crs.vertical_crs
        name = crs.identifier or (_identify_crs(crs.horizontal_crs) if crs.horizontal_crs else "")
        if name and vertical_crs and vertical_crs.datum:
            datum_name = vertical_crs.datum.name
            name += "" if datum_name.lower().startswith("unknown") else f" + {datum_name}"
        if name and self.projection_scale != (1, 1):
            name += f", {_format_scale(self.projection_scale)}"
        return name


def resolve_units(
    path: Path, crs: DeclaredCrs, source: str, bounds: np.ndarray, override: float | None = None
) -> ResolvedUnits:
    """Return the factors to metres, or raise InputError if there are none.

    Args:
        source: the part of the file that declares `crs`, as a noun phrase.
        bounds: (2, 3) minimum and maximum of the stored coordinates.
        override: metres per stored unit according to the units option.
    """
    # Points at 0, 0, 0 may extend the bounds, but only towards the origin.
    location = np.where(np.abs(bounds[0]) > np.abs(bounds[1]), bounds[0], bounds[1])
    if crs.is_geocentric:
        radius = np.hypot.reduce(location) * (override or 1)
        if not override or _EARTH_RADIUS_RANGE[0] < radius < _EARTH_RADIUS_RANGE[1]:
            raise InputError(f"{path}: the CRS is geocentric (ECEF), so z is not vertical; {_REPROJECT_HINT}")
    if override:
        return ResolvedUnits((override, override, override), "the units option", crs)
    if crs.error:
        raise InputError(
            f"{path}: the CRS in {source} cannot be parsed ({crs.error}), so the unit is unknown; "
            "pass --units, or assign a valid CRS"
        )
    # Some exporters declare a geographic CRS for coordinates in metres, which exceed the range of angles.
    if crs.angular_unit and np.abs(location[:2]).max() * crs.angular_unit <= 2.0001 * np.pi:
        raise InputError(f"{path}: x and y are degrees of longitude and latitude; {_REPROJECT_HINT}")
    unit, scale = crs.horizontal_unit or 1.0, _compute_projection_scale(path, crs, location[:2])
    factors = unit * scale[0], unit * scale[1], crs.vertical_unit or unit
    if scale != (1, 1):
        source += f", {_format_scale(scale)} for the projection's distortion"
    if crs.horizontal_unit:
        return ResolvedUnits(factors, source, crs, scale)
    return ResolvedUnits(factors, f"{source} (z only)" if crs.vertical_unit else None, crs)


@lru_cache(maxsize=64)
def parse_crs(text: str) -> DeclaredCrs:
    """Parse WKT of any dialect, PROJJSON, a PROJ string or "EPSG:code". Blank text is no CRS."""
    if not (text := text.strip("\0\ufeff \t\r\n'\"")):
        return DeclaredCrs()
    if len(text) > _MAX_TEXT_LENGTH:
        return DeclaredCrs(error=f"{len(text):,} characters, limit {_MAX_TEXT_LENGTH:,}")
    crs = _parse_definition(text)
    # Exporters misplace the brackets of a compound WKT1 CRS. PROJ then fails, or drops z's unit.
    vertical_node = _extract_node(text, _VERTICAL_NODE)
    if vertical_node and not crs.vertical_unit:
        vertical = _parse_definition(vertical_node)
        horizontal_node = _extract_node(text, _HORIZONTAL_NODE).replace(vertical_node, "")
        crs = _parse_definition(re.sub(r",\s*(?=[,\]])", "", horizontal_node))
        return replace(
            crs,
            vertical_crs=vertical.vertical_crs,
            vertical_unit=vertical.vertical_unit,
            error=crs.error or vertical.error,
        )
    return crs


def _parse_definition(text: str) -> DeclaredCrs:
    try:
        if _DEFINITION.match(text):
            return _read_axes(CRS.from_user_input(text))
    except ProjError, ValueError, RecursionError:
        pass
    return DeclaredCrs(error=f"invalid definition {text[:40]!r}")


def _extract_node(text: str, keyword: re.Pattern[str]) -> str:
    """Return the first WKT node that starts with `keyword`, or "" if there is none."""
    if not (match := keyword.search(text)):
        return ""
    node, depth = text[match.start() :], 0
    for token in re.finditer(r'"[^"]*"|[\[\]]', node):
        depth += {"[": 1, "]": -1}.get(token[0], 0)
        if depth == 0:
            return node[: token.end()]
    return node


def _list_components(crs: CRS) -> list[CRS]:
    if crs.is_bound and crs.source_crs:
        return _list_components(crs.source_crs)
    return [leaf for sub_crs in crs.sub_crs_list for leaf in _list_components(sub_crs)] or [crs]


def _read_axes(crs: CRS) -> DeclaredCrs:
    declared = DeclaredCrs()
    for component in _list_components(crs):
        for index, axis in enumerate(component.axis_info):
            if not 0 < (unit := axis.unit_conversion_factor) < MAX_UNIT_SIZE:
                raise ValueError(f"unit size {unit}")
            if axis.direction in ("up", "down"):
                declared = replace(
                    declared,
                    vertical_crs=component if component.is_vertical else None,
                    vertical_unit=unit if axis.direction == "up" else -unit,
                )
            elif index == 0 and component.is_geographic:
                declared = replace(declared, angular_unit=unit)
            elif index == 0 and len(component.axis_info) > 1:  # a time axis is alone in its CRS
                declared = replace(
                    declared,
                    horizontal_crs=component.to_2d() if component.is_projected else None,
                    horizontal_unit=unit,
                    is_geocentric=component.is_geocentric,
                )
    return declared


@lru_cache(maxsize=64)
def _create_inverse_projection(crs: CRS) -> Transformer:
    return Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)


def _compute_projection_scale(path: Path, crs: DeclaredCrs, xy: np.ndarray) -> tuple[float, float]:
    """Return ground length per map length along x and y at `xy`; 1 where distortion is small."""
    projected = crs.horizontal_crs
    if not (projected and projected.geodetic_crs and crs.horizontal_unit):
        return 1.0, 1.0
    try:
        with np.errstate(all="ignore"):
            probe_points = xy * crs.horizontal_unit + [[0, 0], [1, 0], [0, 1]]
            probe_points /= projected.axis_info[0].unit_conversion_factor
        angles = np.array(_create_inverse_projection(projected).transform(*probe_points.T))
    except ProjError:  # PROJ lacks the method, so it is not one of the global projections
        return 1.0, 1.0
    angles = np.degrees(angles * projected.geodetic_crs.axis_info[0].unit_conversion_factor)
    if not (np.isfinite(angles).all() and (geod := projected.get_geod())):
        return 1.0, 1.0
    azimuths, _, lengths = geod.inv(*angles[:, [0, 0]], *angles[:, 1:])
    directions = np.array([np.sin(np.radians(azimuths)), np.cos(np.radians(azimuths))])
    if not (lengths > 0).all() or _is_nearly_isometric(directions * lengths):
        return 1.0, 1.0
    # A cloud that was shifted to a local origin often retains the record of its former CRS.
    if np.abs(xy).max() < _LOCAL_COORDINATE_LIMIT and _find_registered_name(projected):
        return 1.0, 1.0
    if not _is_nearly_isometric(directions):
        raise InputError(
            f"{path}: the projection {projected.name!r} shears x and y at this location; {_REPROJECT_HINT}"
        )
    x_scale, y_scale = _SCALE_STEP ** np.rint(np.log(lengths) / np.log(_SCALE_STEP))
    return float(x_scale), float(y_scale)


def _is_nearly_isometric(jacobian: np.ndarray) -> bool:
    largest, smallest = np.linalg.svdvals(jacobian)
    return bool(largest <= _MAX_DISTORTION and smallest >= 1 / _MAX_DISTORTION)


def _format_scale(scale: tuple[float, float]) -> str:
    return f"x and y scaled by {scale[0]:.4g} and {scale[1]:.4g}"


def _identify_crs(crs: CRS) -> str:
    method = crs.coordinate_operation.method_name if crs.coordinate_operation else "projection"
    return _find_registered_name(crs) or format_custom_system(_compute_signature(crs), method)


@lru_cache(maxsize=64)
def _find_registered_name(crs: CRS) -> str | None:
    """Return the name of the equivalent EPSG or ESRI entry."""
    signature = _compute_signature(crs)
    for authority in ("EPSG", "ESRI"):
        # A low confidence admits entries that differ in name or axis order, which LAS ignores.
        for match in crs.list_authority(authority, min_confidence=25):
            if _compute_signature(candidate := CRS.from_authority(authority, match.code)) == signature:
                return candidate.name
    return None


def format_custom_system(definition: str, method: str = "projection") -> str:
    """Return a name for an unregistered projection, made from `method` and a hash of `definition`."""
    return f"custom {method} {hashlib.sha256(definition.encode()).hexdigest()[:8]}"


def _compute_signature(crs: CRS) -> str:
    """Return the datum and the projection's parameters, independent of the WKT dialect."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            definition = crs.to_proj4() or crs.to_wkt()
    except ProjError:
        definition = crs.to_wkt()
    definition = re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.9g}", definition)
    datum_name = crs.datum.name.lower().removesuffix(" ensemble") if crs.datum else ""
    return f"{re.sub(r'[^a-z0-9]', '', datum_name)} {definition}"
