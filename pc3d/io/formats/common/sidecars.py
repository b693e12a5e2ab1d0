"""Sidecar files with the labels of a scan: SemanticKITTI's .label, Semantic3D's .labels."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pc3d.core.classes import ClassSet
from pc3d.core.errors import InputError
from pc3d.core.label_schema import Scheme
from pc3d.io.formats.common.base import WriteChunk

# By extension: the extension of its scans, its data set, and the schemes that it accepts, by priority.
_FORMATS = {
    ".label": (".bin", "SemanticKITTI", ("semantickitti",)),
    ".labels": (".txt", "Semantic3D", ("semantic3d", "own", "s3dis", "semantickitti")),
}
EXTENSIONS = tuple(_FORMATS)


def find_label_sidecar(scan_path: Path) -> Path | None:
    """Return the existing `labels/N.label` of the scan `velodyne/N.bin`, or `N.labels` of `N.txt`."""
    if scan_path.suffix.lower() == ".txt":
        return sidecar_path if (sidecar_path := scan_path.with_suffix(".labels")).is_file() else None
    directory = Path(os.path.normpath(scan_path.absolute())).parent
    sidecar_path = directory.parent / "labels" / f"{scan_path.stem}.label"
    is_kitti_layout = directory.name == "velodyne" and scan_path.suffix.lower() == ".bin"
    return sidecar_path if is_kitti_layout and sidecar_path.is_file() else None


def get_code_scheme(path: Path) -> Scheme:
    """Return the scheme of the ids in the label file `path`."""
    return "semantickitti" if path.suffix.lower() == ".label" else "semantic3d"


def select_code_scheme(path: Path, class_set: ClassSet) -> str:
    """Return the scheme of `class_set` in which the label file `path` is written."""
    _, dataset, schemes = _FORMATS[path.suffix.lower()]
    if usable_schemes := [scheme for scheme in schemes if class_set.get_output_codes(scheme)]:
        return usable_schemes[0]
    raise InputError(f"{path}: the model's classes have no {dataset} ids; write a .ply file instead")


def get_output_codes(path: Path, chunk: WriteChunk) -> np.ndarray:
    """Return the (N,) codes of the chunk's result, or else its labels if they come from such a file."""
    if chunk.result is not None:
        class_set = chunk.result.class_set
        return class_set.to_codes(chunk.result.labels, select_code_scheme(path, class_set))
    # Labels from other files follow other schemes, and would be misread as these ids.
    scan_extension, dataset, _ = _FORMATS[path.suffix.lower()]
    source = chunk.cloud.source
    if chunk.cloud.labels is None or (source and source.path.suffix.lower() != scan_extension):
        raise InputError(f"{path}: the cloud has no {dataset} ids; pass a result to write")
    return chunk.cloud.labels.clip(min=0)


class SidecarLabelReader:
    """Reads a label file's codes in the chunk sizes of its scan."""

    def __init__(self, path: Path, chunks: Iterator[np.ndarray], scan_path: Path) -> None:
        self._path, self._chunks, self._scan_path = path, chunks, scan_path
        self._buffer, self._label_count, self._point_count = np.empty(0, np.int32), 0, 0

    def read_labels(self, count: int) -> np.ndarray:
        """Return the next `count` codes, padded with -1 past the end, which `check_label_count` reports."""
        while len(self._buffer) < count:
            chunk = next(self._chunks, None)
            self._label_count += 0 if chunk is None else len(chunk)
            self._buffer = np.concatenate([self._buffer, np.full(count, -1, np.int32) if chunk is None else chunk])
        self._point_count += count
        labels, self._buffer = self._buffer[:count], self._buffer[count:]
        return labels

    def check_label_count(self) -> None:
        if (label_count := self._label_count + sum(map(len, self._chunks))) != self._point_count:
            raise InputError(
                f"{self._path}: {label_count:,} labels for the {self._point_count:,} points of {self._scan_path}; "
                "copy both files again, or remove the label file"
            )
