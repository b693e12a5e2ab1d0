"""Semantic3D as downloaded: `<scan>.txt` of rows x y z intensity r g b, and `<scan>.labels`."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from pc3d.core.attributes import COLOUR_COLUMNS
from pc3d.core.classes import SEMANTIC3D
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.core.files import check_input_file
from pc3d.core.memory import check_memory, get_default_budget
from pc3d.datasets.base import Dataset, Sample, find_dataset_root
from pc3d.io.formats.text.table import LEICA_INTENSITY_RANGE, TextReader

_VALIDATION_SCANS = {"bildstein3", "sg27_2"}
_TEST_SCANS = {
    *("birdfountain1", "castleblatten1", "castleblatten5"),
    *(f"marketsquarefeldkirch{station}" for station in (1, 4, 7)),
    *(f"sg27_{station}" for station in (3, 6, 8, 10)),
    *("sg28_2", "sg28_5"),
    *(f"stgallencathedral{station}" for station in (1, 3, 6)),
}
_SPLITS = ("train", "valid", "test", "reduced")
_TEXT_BYTES_PER_ROW = 35  # approximate
_MEMORY_BYTES_PER_ROW = 100  # while a complete scan is labelled
_COLUMNS = "x", "y", "z", "intensity", *COLOUR_COLUMNS
_CHUNK_BYTES = 1 << 25


def parse_scan_name(path: Path) -> str | None:
    """Return the benchmark's short name for `path`, such as "sg27_10-reduced", or None for any other file."""
    # One archive unpacks without the name of its site.
    if not (match := re.match(r"(?:([a-z0-9]+)_)?station(\d+)", stem := path.stem.lower())):
        return None
    site = (match[1] or "neugasse").replace("marketplace", "marketsquare")
    name = f"{site}_{match[2]}" if site[-1].isdigit() else f"{site}{match[2]}"
    return f"{name}-reduced" if stem.endswith("reduced") else name


def _get_split(name: str) -> str:
    if name.endswith("-reduced"):
        return "reduced"
    return "test" if name in _TEST_SCANS else "valid" if name in _VALIDATION_SCANS else "train"


def _index_scan_files(root: Path, suffix: str) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for path in sorted([*root.glob(f"*{suffix}"), *root.glob(f"*/*{suffix}")]):
        # Prediction files have short names without "station", so they do not match.
        if (name := parse_scan_name(path)) and paths.setdefault(name, path) != path:
            raise InputError(f"{path}: {paths[name]} is the same scan; remove one of them")
    return paths


def _find_samples(directory: Path, split: str) -> list[Sample]:
    if split not in _SPLITS:
        raise InputError(f"Semantic3D has no split {split!r}; use {', '.join(_SPLITS)}")
    root = find_dataset_root(directory, "**/*[sS]tation*.txt", (), "<site>_station<n>_*.txt and .labels")
    label_paths, samples = _index_scan_files(root, ".labels"), []
    for name, scan_path in _index_scan_files(root, ".txt").items():
        if _get_split(name) != split:
            continue
        label_path = None if split in ("test", "reduced") else label_paths.get(name)
        if label_path is None and split in ("train", "valid"):
            raise InputError(
                f"{scan_path.with_suffix('.labels')}: the label file is missing; "
                "unpack sem8_labels_training beside the scans"
            )
        files = (scan_path,) if label_path is None else (scan_path, label_path)
        read_cloud, read_chunks = (
            partial(_read_scan, scan_path, label_path),
            partial(_read_scan_chunks, scan_path, label_path),
        )
        samples.append(Sample(name, files, read_cloud, label_path is not None, read_chunks=read_chunks))
    return samples


def _read_scan_chunks(scan_path: Path, label_path: Path | None) -> Iterator[PointCloud]:
    """Yield the scan in one pass, since the benchmark fixes the value ranges that `pc3d.read` has to measure."""
    reader = TextReader(check_input_file(scan_path), 1.0, ",".join(_COLUMNS))
    if (column_count := len(reader.dialect.names)) != len(_COLUMNS):
        raise InputError(f"{scan_path}: {column_count} columns, expected {len(_COLUMNS)}; unpack it again")
    reader.label_path = label_path  # its name and directory may differ from those of the scan
    min_intensity, max_intensity = LEICA_INTENSITY_RANGE
    for records in reader.read_chunks(_CHUNK_BYTES // reader.dialect.row_bytes):
        xyz = np.column_stack([records[axis] for axis in "xyz"])
        rgb = np.column_stack([np.nan_to_num(records[name]).clip(0, 255).astype(np.uint8) for name in COLOUR_COLUMNS])
        intensity = ((records["intensity"] - min_intensity) / (max_intensity - min_intensity)).clip(0, 1)
        yield PointCloud(xyz, rgb, intensity, records.sidecar_labels)


def _read_scan(scan_path: Path, label_path: Path | None) -> PointCloud:
    check_memory(
        scan_path, scan_path.stat().st_size // _TEXT_BYTES_PER_ROW * _MEMORY_BYTES_PER_ROW, get_default_budget()
    )
    return PointCloud.concatenate(list(_read_scan_chunks(scan_path, label_path)))


SCANS = Dataset(
    _find_samples,
    "semantic3d",
    SEMANTIC3D,
    frozenset({0}),
    has_sensor_origin=True,
    split_sizes={"valid": len(_VALIDATION_SCANS), "test": len(_TEST_SCANS), "reduced": 4},
)
