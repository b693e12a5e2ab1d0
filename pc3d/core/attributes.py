"""The table of per-point attributes, from which clouds, readers, writers and voxelization work.

To add an attribute, add a row to `ATTRIBUTES` and a field of the same name to `PointCloud`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pc3d.core.errors import InputError

COLOUR_COLUMNS = ("red", "green", "blue")
RETURN_COLUMNS = ("return_number", "number_of_returns")
TEXTURE_COLUMNS = (
    "texture_edges",  # gradient magnitude
    "texture_upright",  # vertical against horizontal edges
    "texture_aligned",  # coherence of the edge orientations
    "texture_square",  # axis-aligned against diagonal edges
    "texture_fine",  # the fraction of detail that is one pixel wide
    "texture_specks",  # bright against dark spots
)
MAX_BYTE = 255
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue

type Converter = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class VoxelMean:
    """How a voxel averages an attribute.

    Attributes:
        encode: Converts the attribute to the float32 values that are averaged, NaN where unknown.
        is_required: Whether a cloud without the attribute lacks the values, instead of having NaN.
        variance_name: The name of a further channel that holds a variance within the voxel.
    """

    encode: Converter = np.asarray
    is_required: bool = False
    variance_name: str | None = None


@dataclass(frozen=True)
class Attribute:
    """One row of the table.

    Attributes:
        name: The field of `PointCloud`.
        shape: The shape of one point's value.
        max_value: Readers scale or clip values to 0-`max_value`. None if there is no such range.
        column_aliases: The sets of columns that may hold it in a file, by priority, each separated
            by spaces. The first set is written. Empty if no column stores it.
        is_absent_if_zero: Whether a file in which all values are 0 is read as not having it.
        convert_input: Validates and converts an array that is passed to `PointCloud`.
        voxel_mean: None if no model uses it.
    """

    name: str
    dtype: type
    shape: tuple[int, ...] = ()
    max_value: int | None = None
    column_aliases: tuple[str, ...] = ()
    is_absent_if_zero: bool = False
    convert_input: Converter | None = None
    voxel_mean: VoxelMean | None = None

    @property
    def channel_names(self) -> list[str]:
        """The keys of its (N,) arrays in the result of `CloudReader.get_attributes`."""
        return self.column_aliases[0].split() if self.shape and self.column_aliases else [self.name]


def _is_in_byte_range(values: np.ndarray) -> bool:
    return values.dtype == np.uint8 or bool(((values >= 0) & (values <= MAX_BYTE)).all())


def _convert_rgb(rgb: np.ndarray) -> np.ndarray:
    scaled = np.rint(np.nan_to_num(rgb) * MAX_BYTE) if rgb.dtype.kind == "f" else rgb
    if not _is_in_byte_range(scaled):
        raise InputError("rgb is out of range; pass integers 0-255 or floats 0-1")
    return scaled


def _validate_texture(texture: np.ndarray) -> np.ndarray:
    is_normalized = texture.dtype.kind == "f" and 0 < texture.max(initial=0) <= 1
    if is_normalized or not _is_in_byte_range(texture):
        raise InputError("texture is out of range; pass values 0-255, and rows of 0 where unknown")
    return texture


def _encode_rgb(rgb: np.ndarray) -> np.ndarray:
    return rgb * np.float32(1 / MAX_BYTE)


def _encode_returns(returns: np.ndarray) -> np.ndarray:
    """Return whether each pulse had an earlier return, and whether it had a later one."""
    return_number, return_count = returns.T
    flags = np.empty(returns.shape, np.float32)
    flags[:, 0], flags[:, 1] = return_number > 1, return_number < return_count
    flags[(return_number == 0) | (return_count == 0)] = np.nan
    return flags


def _encode_texture(texture: np.ndarray) -> np.ndarray:
    values = texture.astype(np.float32, order="C")
    values[values[:, 0] == 0] = np.nan  # even a uniform surface has a gradient magnitude above 0
    return values


_XYZ_ALIASES = (
    "x y z",
    "easting northing elevation",
    "easting northing height",
    "e n z",
    "e n h",
    "east north elev",
    "east north elevation",
    "east north height",
    "east north up",
    "easting northing z",
)
# Writers add columns in this order.
_TABLE = (
    Attribute("xyz", np.float64, (3,), column_aliases=_XYZ_ALIASES),
    Attribute(
        "intensity",
        np.float32,
        max_value=1,
        column_aliases=("intensity", "reflectance", "reflectivity", "remission", "i"),
        is_absent_if_zero=True,
        voxel_mean=VoxelMean(),
    ),
    Attribute(
        "rgb",
        np.uint8,
        (3,),
        max_value=MAX_BYTE,
        column_aliases=(" ".join(COLOUR_COLUMNS), "r g b", "diffuse_red diffuse_green diffuse_blue", "rf gf bf"),
        convert_input=_convert_rgb,
        voxel_mean=VoxelMean(_encode_rgb, is_required=True, variance_name="variance"),
    ),
    Attribute(
        "labels", np.int32, column_aliases=("label", "labels", "class", "classification", "semantic", "semantic_label")
    ),
    Attribute(
        "returns",
        np.uint8,
        (2,),
        max_value=MAX_BYTE,
        column_aliases=(" ".join(RETURN_COLUMNS), "returnnumber numberofreturns"),
        voxel_mean=VoxelMean(_encode_returns),
    ),
    Attribute("depth_error", np.float32, column_aliases=("depth_error",)),
    Attribute(
        "texture",
        np.uint8,
        (len(TEXTURE_COLUMNS),),
        max_value=MAX_BYTE,
        column_aliases=(" ".join(TEXTURE_COLUMNS),),
        convert_input=_validate_texture,
        voxel_mean=VoxelMean(_encode_texture),
    ),
    Attribute("pixels", np.int32, (2,)),
    Attribute("noise", np.uint8, is_absent_if_zero=True),
)
ATTRIBUTES = {attribute.name: attribute for attribute in _TABLE}
