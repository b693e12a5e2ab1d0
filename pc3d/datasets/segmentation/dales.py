"""DALES as downloaded: `<release>/{train,test}/<tile>`, in the LAS, PLY, text or DALES Objects release."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pc3d import io
from pc3d.core.classes import ClassSet, PointClass
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.core.files import check_input_file
from pc3d.datasets.base import Dataset, Sample, find_dataset_root, require_file
from pc3d.io.formats.ply_header import MAX_HEADER_BYTES
from pc3d.io.streaming.truth_chunks import read_truth_chunks

DALES = ClassSet(
    tuple(
        PointClass(name, colour, {"dales": (code,), "asprs": (asprs,)})
        for name, colour, code, asprs in [
            ("ground", (190, 160, 110), 1, 2),
            ("vegetation", (0, 175, 0), 2, 5),
            ("cars", (100, 150, 245), 3, 1),
            ("trucks", (80, 30, 180), 4, 1),
            ("power lines", (255, 30, 30), 5, 14),
            ("fences", (255, 120, 50), 6, 1),
            ("poles", (255, 240, 150), 7, 1),
            ("buildings", (255, 200, 0), 8, 6),
        ]
    )
)

_SPLIT_SIZES = {"train": 29, "test": 11}
_SPLIT_ALIASES = dict.fromkeys(("valid", "val", "validation"), "test")
_RELEASES = ("dales_las", "DALESObjects", "dales_ply", "dales_txt")
_SUBDIRECTORIES = [f"{parent}/{name}" for parent in (".", "dales", "DALES", "DALES/raw") for name in (".", *_RELEASES)]
_SUFFIXES = (".las", ".laz", ".ply", ".txt")  # by priority, if a tile exists in several formats
_OBJECTS_LABEL = "sem_class"
_MAX_INTENSITY = 65535


def _resolve_split(directory: Path, split: str) -> str:
    return _SPLIT_ALIASES.get(split, split)


def _find_samples(directory: Path, split: str) -> list[Sample]:
    if (split := _resolve_split(directory, split)) not in _SPLIT_SIZES:
        raise InputError(f"DALES has no split {split!r}; use {' or '.join(_SPLIT_SIZES)}")
    expected = f"the tiles in {split}/, such as {split}/5080_54400.las"
    root = find_dataset_root(directory, f"{split}/[0-9]*_[0-9]*.*", _SUBDIRECTORIES, expected)
    paths = {path.stem: path for suffix in reversed(_SUFFIXES) for path in root.glob(f"{split}/[0-9]*{suffix}")}
    samples = []
    for name, path in sorted(paths.items()):
        files = (
            (path, require_file(path.with_suffix(".labels"), "the label file")) if path.suffix == ".txt" else (path,)
        )
        samples.append(Sample(name, files, partial(_read_tile, path), read_chunks=partial(_read_tile_chunks, path)))
    return samples


def _is_objects_tile(path: Path) -> bool:
    if path.suffix != ".ply":
        return False
    with check_input_file(path).open("rb") as stream:
        return _OBJECTS_LABEL.encode() in stream.read(MAX_HEADER_BYTES).partition(b"end_header")[0]


def _read_tile(path: Path) -> PointCloud:
    return _read_objects_tile(path) if _is_objects_tile(path) else _clear_noise_flags(io.read_truth(path))


def _read_tile_chunks(path: Path) -> Iterator[PointCloud]:
    if _is_objects_tile(path):
        return iter([_read_objects_tile(path)])
    return map(_clear_noise_flags, read_truth_chunks(path))


def _clear_noise_flags(cloud: PointCloud) -> PointCloud:
    """The LAS reader flags code 7 as noise and gives code 0 the label -1, but DALES's codes are not ASPRS classes."""
    return replace(cloud, labels=None if cloud.labels is None else cloud.labels.clip(0), noise=None, source=None)


def _read_objects_tile(path: Path) -> PointCloud:
    """Read a tile of DALES Objects, whose points are in an element named "testing" instead of "vertex"."""
    from plyfile import PlyData, PlyParseError

    try:
        rows = PlyData.read(path).elements[0].data
        xyz = np.column_stack([rows[axis] for axis in "xyz"])
        intensity = (rows["intensity"] / _MAX_INTENSITY).clip(0, 1)
        return PointCloud(xyz, intensity=intensity, labels=np.array(rows[_OBJECTS_LABEL]))
    except (PlyParseError, ValueError) as error:
        raise InputError(f"{path}: invalid DALES Objects tile ({error}); unpack it again") from error


TILES = Dataset(
    _find_samples,
    "dales",
    DALES,
    frozenset({0}),
    default_splits=("train", "test"),
    resolve_split=_resolve_split,
    split_sizes=_SPLIT_SIZES,
)
