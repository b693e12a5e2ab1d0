"""Conversion of stored values to attributes. Few formats declare the range of colour or intensity."""

from dataclasses import dataclass, field

import numpy as np

from pc3d.core.attributes import ATTRIBUTES, MAX_BYTE, RETURN_COLUMNS
from pc3d.core.cloud import CloudSource, PointCloud
from pc3d.core.errors import InputError

Columns = dict[str, np.ndarray]
SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us-ft": 1200 / 3937, "in": 0.0254}

# The fraction of float values that may exceed a range, so that corrupt rows do not rescale all others.
_OUTLIER_FRACTION = 0.001
_ATTRIBUTE_BY_CHANNEL = {channel: name for name, attribute in ATTRIBUTES.items() for channel in attribute.channel_names}


def get_metres_per_unit(units: str) -> float:
    if units.lower() not in METRES_PER_UNIT:
        raise InputError(f"unknown unit {units!r}; use one of {', '.join(METRES_PER_UNIT)}")
    return METRES_PER_UNIT[units.lower()]


def compute_float32_error(xyz: np.ndarray) -> float:
    """Return the largest rounding error of `xyz` in float32, which preserves NaN and infinity."""
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.fmax.reduce(np.abs(xyz.astype(np.float32) - xyz), axis=None, initial=0))


@dataclass
class ValueRange:
    """Running statistics of the finite values of a column.

    Attributes:
        outlier_counts: The numbers of values below 0, above 1 and above 255, for signed dtypes.
    """

    dtype: np.dtype | None = None
    low: float = 0
    high: float = 0
    count: int = 0
    outlier_counts: np.ndarray = field(default_factory=lambda: np.zeros(3, int))

    def merge_range(self, other: ValueRange) -> None:
        self.dtype = other.dtype if self.dtype is None else self.dtype
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.count, self.outlier_counts = self.count + other.count, self.outlier_counts + other.outlier_counts

    @classmethod
    def from_values(cls, values: np.ndarray) -> ValueRange:
        if values.dtype.kind == "u":
            return cls(values.dtype, 0, values.max(initial=0).item(), len(values))
        is_finite = np.isfinite(values)
        values = values if is_finite.all() else values[is_finite]
        outlier_counts = np.array([np.count_nonzero(mask) for mask in (values < 0, values > 1, values > 255)])
        low, high = values.min(initial=0).item(), values.max(initial=0).item()
        return cls(values.dtype, low, high, len(values), outlier_counts)

    @property
    def is_signed(self) -> bool:
        return bool(self.outlier_counts[0] > _OUTLIER_FRACTION * self.count)

    @property
    def full_scale(self) -> int:
        """The maximum of the range that the values appear to use: 1 (floats only), 255 or 65,535."""
        if self.dtype is None or self.dtype.kind != "f":
            return 255 if self.high <= 255 else 65535
        is_within_one, is_within_byte = self.outlier_counts[1:] <= _OUTLIER_FRACTION * self.count
        return 1 if is_within_one else 255 if is_within_byte else 65535


@dataclass
class AttributeNormalizer:
    """Converts a file's channels to the attributes of a cloud, after measuring all of them.

    Channels are (N,) arrays of stored values, keyed by `Attribute.channel_names`.

    Attributes:
        absent_if_zero: The attributes that the format cannot omit, and so fills with zeros.
        max_intensity: The full scale of intensity, if the file declares it.
        signed_intensity: The format's conventional limits for intensity with negative values.
        ranges: The range of each attribute so far.
    """

    absent_if_zero: tuple[str, ...] = ()
    max_intensity: int | None = None
    signed_intensity: tuple[int, int] | None = None
    ranges: dict[str, ValueRange] = field(default_factory=dict)

    @staticmethod
    def measure_ranges(channels: Columns) -> dict[str, ValueRange]:
        """Return the range of each channel. That of "returns" is of the number of returns alone."""
        return {name: ValueRange.from_values(values) for name, values in channels.items() if name != RETURN_COLUMNS[0]}

    def merge_ranges(self, channel_ranges: dict[str, ValueRange]) -> None:
        for channel, value_range in channel_ranges.items():
            self.ranges.setdefault(_ATTRIBUTE_BY_CHANNEL[channel], ValueRange()).merge_range(value_range)

    @property
    def attribute_names(self) -> list[str]:
        """The attributes that the file has, except those that contain only a default value."""
        return [name for name in self.ranges if not self._is_placeholder(name)]

    def _is_placeholder(self, name: str) -> bool:
        value_range = self.ranges[name]
        if name == "returns":
            return value_range.high <= 1
        is_absent_if_zero = ATTRIBUTES[name].is_absent_if_zero or name in self.absent_if_zero
        return is_absent_if_zero and value_range.low == value_range.high == 0

    def allocate_attributes(self, point_count: int) -> Columns:
        """Return an uninitialized array for each of `attribute_names`."""
        attributes = (ATTRIBUTES[name] for name in self.attribute_names)
        return {attribute.name: np.empty((point_count, *attribute.shape), attribute.dtype) for attribute in attributes}

    def build_cloud(self, channels: Columns, source: CloudSource) -> PointCloud:
        """Return the cloud of `channels`, which also contain (N, 3) "xyz"."""
        arrays = self.allocate_attributes(len(channels["xyz"]))
        self.normalize_attributes(channels, arrays)
        return PointCloud.from_arrays(arrays | {"xyz": channels["xyz"]}, source)

    @np.errstate(over="ignore", invalid="ignore")  # a float64 beyond the range of float32 becomes infinite
    def normalize_attributes(self, channels: Columns, out: Columns) -> None:
        """Convert `channels` into `out`, which are rows of the arrays of `allocate_attributes`."""
        for name, values in out.items():
            attribute = ATTRIBUTES[name]
            columns = [channels[channel] for channel in attribute.channel_names]
            if name == "intensity":
                low, high = self._get_intensity_limits()
                values[:] = columns[0]
                values -= low
                values /= high - low
                values.clip(0, attribute.max_value, out=values)
            elif name == "labels":
                values[:] = self.convert_labels(columns[0])
            elif name == "texture":
                stored = np.column_stack(columns)
                if stored.dtype.kind == "f":
                    stored[np.isnan(stored).any(axis=1)] = 0
                values[:] = convert_to_bytes(stored, MAX_BYTE)
            else:
                full_scale = self.ranges[name].full_scale if name == "rgb" else MAX_BYTE
                for target, column in zip(np.atleast_2d(values.T), columns, strict=True):
                    target[:] = convert_to_bytes(column, full_scale) if attribute.max_value == MAX_BYTE else column

    @staticmethod
    def convert_labels(stored: np.ndarray) -> np.ndarray:
        """Return `stored` as int32, with -1 for a float that is not an integer in that range."""
        if stored.dtype.kind == "f":
            stored = np.where((np.abs(stored) < 2**31) & (stored == np.rint(stored)), stored, -1)
        return stored.astype(np.int32, copy=False)

    def _get_intensity_limits(self) -> tuple[float, float]:
        measured, limits = self.ranges["intensity"], self.signed_intensity
        if not measured.is_signed:
            return 0, self.max_intensity or measured.full_scale
        # Decibels are signed too, but span far less than the format's limits.
        if limits and limits[0] <= measured.low < -100 and measured.high <= limits[1]:
            return limits
        return measured.low, measured.high


def convert_to_bytes(values: np.ndarray, maximum: float) -> np.ndarray:
    """Return `values` scaled from 0-`maximum` to integers 0-255, in any dtype.

    A 16-bit value gives its high byte, which inverts a multiplication by 256 as well as by 257.
    """
    if values.dtype.kind == "u" and maximum == 255:
        return np.minimum(values, 255)
    if values.dtype.kind == "u" and maximum == 65535:
        return (values if values.itemsize == 2 else np.minimum(values, np.uint16(65535))) >> 8
    with np.errstate(over="ignore"):
        scaled = values.astype(np.float32) * (1 / 256 if maximum == 65535 else 255 / maximum)
    scaled = np.nan_to_num(scaled, copy=False).clip(0, 255)
    return np.floor(scaled) if maximum == 65535 else np.rint(scaled)
