"""Scans of headerless float32 rows (.bin), and SemanticKITTI labels (.label: uint32).

KITTI's rows are x y z remission. nuScenes adds a fifth value, the laser's ring.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pc3d.core.errors import InputError
from pc3d.io.formats.common import sidecars
from pc3d.io.formats.common.base import WriteRequest
from pc3d.io.formats.common.columns import LABEL, TableReader, split_fields
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.kitti import read_labels

_FIELD_NAMES = ("x", "y", "z", "intensity", "ring")
_KITTI_WIDTH, _NUSCENES_WIDTH = 4, 5
_SAMPLE_BYTES = 48_000
_MAX_ROUNDING_METRES = 0.001
_SIGNATURES = {b"ply\n": ".ply", b"ply\r": ".ply", b"LASF": ".las", b"\x93NUMPY": ".npy"}
_CONVERSION_HINT = "convert it to .ply, .las or rows of float32 x y z intensity"


class KittiReader(TableReader):
    """Also reads the scan's ground truth, if it is in SemanticKITTI's directory layout."""

    def __init__(self, path: Path, metres_per_unit: float | None) -> None:
        super().__init__(path, metres_per_unit)
        with path.open("rb") as stream:
            sample, file_size = stream.read(_SAMPLE_BYTES), path.stat().st_size
        values = np.frombuffer(sample, "<f4", len(sample) // 4)
        values = np.where(np.isfinite(values), values, np.nan)  # NaN passes every check
        self.width = _infer_row_width(values, file_size, _has_nuscenes_name(path))
        if cause := _find_content_error(sample, values) or _find_layout_error(values, file_size, self.width):
            raise InputError(f"{path}: not a KITTI or nuScenes scan: {cause}")
        self.point_count = file_size // (4 * self.width)

    def read_records(self, row_count: int) -> Iterator[Columns]:
        sidecar_path = sidecars.find_label_sidecar(self.path)
        label_reader = sidecar_path and sidecars.SidecarLabelReader(
            sidecar_path, iter([read_labels(sidecar_path)]), self.path
        )
        dtype = np.dtype([(name, "<f4") for name in _FIELD_NAMES[: self.width]])
        for table in self.read_binary_rows(0, dtype, row_count):
            yield split_fields(table) | ({LABEL: label_reader.read_labels(len(table))} if label_reader else {})
        if label_reader:
            label_reader.check_label_count()


def write_kitti(request: WriteRequest, stream: BinaryIO) -> None:
    """Write the labels if the extension is .label, and otherwise the points in the source's row layout."""
    path, source = request.path, request.source
    if path.suffix.lower() == ".label":
        stream.writelines(sidecars.get_output_codes(path, chunk).astype("<u4").data for chunk in request.chunks)
        return
    if request.point_count == 0:
        raise InputError(f"{path}: with no points a .bin file would be empty; write .ply or .laz")
    if "xyz" in request.modified_attributes and (error := request.extent.float32_error) > _MAX_ROUNDING_METRES:
        raise InputError(
            f"{path}: a .bin file holds float32, which would move these points by up to "
            f"{error:.2g} m; write .ply or .laz, or subtract an origin first"
        )
    width = _NUSCENES_WIDTH if _has_nuscenes_name(path) else source.width if source else _KITTI_WIDTH
    for cloud, _, records in request.chunks:
        table = np.zeros((len(cloud), width), "<f4")
        for column, name in enumerate(_FIELD_NAMES[: source.width if source else 0]):
            table[:, column] = records[name]
        if "xyz" in request.modified_attributes:
            table[:, :3] = cloud.xyz / (source.metres_per_unit if source else 1)
        if "intensity" in request.modified_attributes:
            full_scale = 255 if width == _NUSCENES_WIDTH else 1
            table[:, 3] = 0 if cloud.intensity is None else cloud.intensity * full_scale
        stream.write(table.data)


def _has_nuscenes_name(path: Path) -> bool:
    return path.name.lower().endswith(".pcd.bin")


def _find_content_error(sample: bytes, values: np.ndarray) -> str | None:
    """Return the cause and remedy if `sample` is not float32 data. There is no header to check."""
    for signature, extension in _SIGNATURES.items():
        if sample.startswith(signature):
            return f"it is a {extension} file; rename it to that extension"
    if re.fullmatch(rb"[\s -~]+", sample[:4096]):
        return f"it contains text; {_CONVERSION_HINT}"
    magnitudes = np.abs(values)
    if np.count_nonzero((magnitudes > 1e15) | ((magnitudes > 0) & (magnitudes < 1e-30))) > max(1, magnitudes.size / 20):
        return f"its values are not float32 coordinates; {_CONVERSION_HINT}"
    return None


def _find_layout_error(values: np.ndarray, file_size: int, width: int) -> str | None:
    if width not in (_KITTI_WIDTH, _NUSCENES_WIDTH):
        return f"it has {width} values per point, not 4 or 5; {_CONVERSION_HINT}"
    if file_size % (4 * width):
        return f"truncated file ({file_size:,} bytes, at {4 * width} per point); copy it again"
    intensity = values[3::width]
    if np.count_nonzero((intensity < 0) | (intensity > 65535)) > intensity.size / 20:
        return f"its fourth column is not intensity; {_CONVERSION_HINT}"
    return None


def _infer_row_width(values: np.ndarray, file_size: int, has_nuscenes_name: bool) -> int:
    """Return the number of values per row: the lag at which values differ least."""

    def compute_lag_difference(width: int) -> float:
        differences = np.abs(values[width:].astype(np.float64) - values[:-width])
        differences = differences[np.isfinite(differences)]
        # The logarithm limits the weight of outliers. With too few differences, NaN fails every comparison.
        return float(np.log1p(differences).mean()) if differences.size >= 64 else np.nan

    # Even in a short or shuffled sweep, every fifth value is a small integer and x is not.
    rings, x = values[4::_NUSCENES_WIDTH], values[::_NUSCENES_WIDTH]
    if rings.size > 3 and np.isin(rings, np.arange(256)).all() and (x % 1 > 0).mean() > 0.5:
        return _NUSCENES_WIDTH
    default_width = (
        _NUSCENES_WIDTH
        if has_nuscenes_name and not _find_layout_error(values, file_size, _NUSCENES_WIDTH)
        else _KITTI_WIDTH
    )
    candidates = [
        width for width in range(3, 8) if compute_lag_difference(width) < 0.6 * compute_lag_difference(default_width)
    ]
    return min(candidates, key=lambda width: compute_lag_difference(width) * (1 + width / 20), default=default_width)
