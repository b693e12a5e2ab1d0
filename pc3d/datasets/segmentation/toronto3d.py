"""Toronto-3D as downloaded: the tiles `L001.ply` to `L004.ply`, in UTM coordinates."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pc3d import io
from pc3d.core.classes import TORONTO3D
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.datasets.base import Dataset, Sample, find_dataset_root, require_file
from pc3d.io.streaming.truth_chunks import read_truth_chunks

UTM_OFFSET = (627285.0, 4841948.0, 0.0)  # metres; subtracted so that float32 resolves the coordinates

_SPLITS = {"train": ("L001", "L003", "L004"), "test": ("L002",), "all": ("L001", "L002", "L003", "L004")}
_SPLIT_ALIASES = dict.fromkeys(("valid", "val", "validation", "L002"), "test")
_SUBDIRECTORIES = ("Toronto_3D", "Toronto-3D", "Toronto3D", "Toronto3D/raw", "toronto3d", "toronto3d/Toronto_3D", "raw")


def _resolve_split(directory: Path, split: str) -> str:
    return _SPLIT_ALIASES.get(split, split)


def _find_samples(directory: Path, split: str) -> list[Sample]:
    names = _SPLITS.get(_resolve_split(directory, split)) or tuple(dict.fromkeys(split.split(",")))
    if not set(names) <= set(_SPLITS["all"]):
        raise InputError(f"Toronto-3D has no split {split!r}; use {', '.join(_SPLITS)} or tiles like L001,L003")
    root = find_dataset_root(directory, "L00[1-4].ply", _SUBDIRECTORIES, "L001.ply to L004.ply")
    paths = (require_file(root / f"{name}.ply", "the tile") for name in names)
    return [
        Sample(path.stem, (path,), partial(_read_tile, path), read_chunks=partial(_read_tile_chunks, path))
        for path in paths
    ]


def _read_tile(path: Path) -> PointCloud:
    return _subtract_offset(io.read_truth(path))


def _read_tile_chunks(path: Path) -> Iterator[PointCloud]:
    return map(_subtract_offset, read_truth_chunks(path))


def _subtract_offset(cloud: PointCloud) -> PointCloud:
    return replace(cloud, xyz=cloud.xyz - UTM_OFFSET, source=None)


TILES = Dataset(
    _find_samples,
    "toronto3d",
    TORONTO3D,
    frozenset({0}),
    default_splits=("train", "test"),
    resolve_split=_resolve_split,
    split_sizes={split: len(names) for split, names in _SPLITS.items()},
)
