"""The coordinate reference system that a LAS file declares, in WKT or in GeoTIFF keys."""

from dataclasses import replace
from functools import cache

import numpy as np
from pyproj.database import get_units_map

from pc3d.io.formats.las.crs import MAX_UNIT_SIZE, DeclaredCrs, format_custom_system, parse_crs
from pc3d.io.formats.las.header import PROJECTION_USER_ID, WKT_BIT, LasFileHeader

_WKT_KEYS = (PROJECTION_USER_ID, 2112), (PROJECTION_USER_ID, 4224), (b"liblas", 2112)  # 4224 is PDAL's WKT2
_KEY_DIRECTORY, _DOUBLE_PARAMETERS = 34735, 34736
_MODEL_TYPE, _GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL = 1024, 2, 3
_GEODETIC_CRS, _DATUM, _PROJECTED_CRS, _PROJECTION, _METHOD = 2048, 2050, 3072, 3074, 3075
_LINEAR_UNIT, _LINEAR_UNIT_SIZE, _VERTICAL_CRS, _VERTICAL_UNIT = 3076, 3077, 4096, 4099
_USER_DEFINED = 32767
_UTM_PROJECTIONS = range(16001, 16161)
# PROJ's names for the methods and parameters of a user-defined projection, by GeoTIFF code.
_METHODS = {1: "tmerc", 7: "merc", 8: "lcc", 10: "laea", 11: "aea", 17: "eqc", 20: "mill"}
_METHODS |= {24: "sinu", 28: "cea"}
_PARAMETERS = {3078: "lat_1", 3079: "lat_2", 3092: "k_0"}
_PARAMETERS |= dict.fromkeys([3080, 3084, 3088], "lon_0") | dict.fromkeys([3082, 3086], "x_0")
_PARAMETERS |= dict.fromkeys([3081, 3085, 3089], "lat_0") | dict.fromkeys([3083, 3087], "y_0")

type GeoKeys = dict[int, float]


def read_crs(header: LasFileHeader) -> tuple[DeclaredCrs, str]:
    """Return the CRS and the record that declares it. The WKT bit selects the record with priority."""
    payloads = [data for key in _WKT_KEYS for data in reversed(header.find_payloads(*key))]
    texts = (data.partition(b"\0")[0].decode(errors="backslashreplace") for data in payloads)
    candidates = [(parse_crs(text), "the WKT record") for text in texts]
    index = len(candidates) if header.get_integer("global_encoding") & WKT_BIT else 0
    candidates.insert(index, (_interpret_keys(_parse_keys(header)), "the GeoTIFF keys"))
    valid_candidates = [candidate for candidate in candidates if not candidate[0].error]
    invalid_candidates = [candidate for candidate in candidates if candidate[0].error]
    complete_candidates = [candidate for candidate in valid_candidates if candidate[0].has_horizontal_axes]
    crs, source = (complete_candidates or invalid_candidates or valid_candidates)[0]
    # The other record may add the vertical unit, unless it describes another system.
    for other_crs, other_source in valid_candidates:
        is_compatible = np.isclose(other_crs.horizontal_unit or 0, crs.horizontal_unit or 0)
        if other_crs.vertical_unit and not crs.vertical_unit and (is_compatible or not other_crs.has_horizontal_axes):
            crs = replace(crs, vertical_crs=other_crs.vertical_crs, vertical_unit=other_crs.vertical_unit)
            source = f"{source} and {other_source}" if complete_candidates else other_source
    return crs, source


def _parse_keys(header: LasFileHeader) -> GeoKeys:
    """Return the keys with a numeric value. Codes of 0 mean "undefined" and are omitted."""
    directory, doubles = (
        (header.find_payloads(PROJECTION_USER_ID, record_id) or [b""])[-1]
        for record_id in (_KEY_DIRECTORY, _DOUBLE_PARAMETERS)
    )
    entries = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)
    parameters, keys = np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist(), {}
    for key, location, _, value in entries[1:].tolist():
        if location == 0 and value:
            keys[key] = value
        elif location == _DOUBLE_PARAMETERS and value < len(parameters):
            keys[key] = parameters[value]
    return keys


@cache
def _load_linear_units() -> dict[float, float]:
    units = get_units_map("EPSG", "linear", allow_deprecated=True).values()
    return {int(unit.code): unit.conv_factor for unit in units}


def _lookup_crs(code: float) -> DeclaredCrs:
    if code == _USER_DEFINED:
        return DeclaredCrs()
    return parse_crs(f"{'ESRI' if code > _USER_DEFINED else 'EPSG'}:{code}")


def _interpret_keys(keys: GeoKeys) -> DeclaredCrs:
    crs = _interpret_horizontal_keys(keys)
    # GeoTIFF 1.0 defines vertical codes that EPSG omits or has assigned to projections.
    vertical = _lookup_crs(keys.get(_VERTICAL_CRS, _USER_DEFINED))
    unit = vertical.vertical_unit or crs.vertical_unit
    if (unit_code := keys.get(_VERTICAL_UNIT, _USER_DEFINED)) != _USER_DEFINED:
        if unit_code not in _load_linear_units():
            return replace(crs, error=f"unknown vertical unit code {unit_code}")
        unit = float(np.copysign(_load_linear_units()[unit_code], unit or 1))
    return replace(crs, vertical_crs=vertical.vertical_crs, vertical_unit=unit)


def _interpret_horizontal_keys(keys: GeoKeys) -> DeclaredCrs:
    model_type, unit_code = keys.get(_MODEL_TYPE), keys.get(_LINEAR_UNIT, _USER_DEFINED)
    if model_type == _GEOCENTRIC_MODEL:
        return DeclaredCrs(horizontal_unit=1, is_geocentric=True)
    crs = _lookup_crs(keys.get(_PROJECTED_CRS, _USER_DEFINED))
    if unit_code != _USER_DEFINED:
        unit = _load_linear_units().get(unit_code, 0)
    else:
        is_utm = keys.get(_PROJECTION) in _UTM_PROJECTIONS
        unit = keys.get(_LINEAR_UNIT_SIZE, crs.horizontal_unit or float(is_utm))
    has_projection = _METHOD in keys or keys.get(_PROJECTION, _USER_DEFINED) != _USER_DEFINED
    if 0 < unit < MAX_UNIT_SIZE:
        if has_projection and not crs.horizontal_crs:
            crs = _build_custom_projection(keys, unit)
        elif crs.error:
            crs = DeclaredCrs(identifier=f"GeoTIFF code {keys[_PROJECTED_CRS]}")
        crs = replace(crs, horizontal_unit=unit)
    elif unit_code != _USER_DEFINED or _LINEAR_UNIT_SIZE in keys:
        return DeclaredCrs(error=f"invalid linear unit with code {unit_code}")
    elif has_projection:
        return DeclaredCrs(error="a user-defined projection with no linear unit")
    has_projected_keys = _PROJECTED_CRS in keys or has_projection
    if model_type == _GEOGRAPHIC_MODEL or (_GEODETIC_CRS in keys and not has_projected_keys):
        geodetic = _lookup_crs(keys.get(_GEODETIC_CRS, _USER_DEFINED))
        if geodetic.is_geocentric or (geodetic.horizontal_crs and not crs.horizontal_unit):
            return geodetic
        if model_type == _GEOGRAPHIC_MODEL or not (model_type or crs.horizontal_unit):
            return replace(crs, angular_unit=geodetic.angular_unit or np.pi / 180)
    return crs


def _build_custom_projection(keys: GeoKeys, unit: float) -> DeclaredCrs:
    """Return a user-defined projection. It only measures distortion, for which the ellipsoid is irrelevant."""
    defining_keys = {key: value for key, value in keys.items() if _PROJECTION <= key < _VERTICAL_CRS}
    definition = keys.get(_GEODETIC_CRS), keys.get(_DATUM), sorted(defining_keys.items())
    crs = DeclaredCrs(identifier=format_custom_system(repr(definition)))
    if not (method := _METHODS.get(int(np.nan_to_num(keys.get(_METHOD, 0))))):
        return crs
    parameters = {name: keys[key] for key, name in _PARAMETERS.items() if key in keys}
    parameters |= {name: parameters[name] * unit for name in ("x_0", "y_0") if name in parameters}
    if "lat_1" in parameters and method in ("merc", "eqc", "cea"):
        parameters["lat_ts"] = parameters.pop("lat_1")
    options = " ".join(f"+{name}={value}" for name, value in parameters.items())
    projection = parse_crs(f"+proj={method} {options} +ellps=GRS80")
    return replace(crs, horizontal_crs=projection.horizontal_crs)
