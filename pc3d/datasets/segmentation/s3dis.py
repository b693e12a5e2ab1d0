"""S3DIS as downloaded: `Area_N/<room>/Annotations/<class>_<n>.txt`, rows of x y z r g b."""

import logging
import re
from codecs import BOM_UTF8
from functools import partial
from pathlib import Path

import numpy as np

from pc3d.core.classes import S3DIS
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError
from pc3d.core.files import check_input_file
from pc3d.datasets.base import Dataset, Sample, find_dataset_root
from pc3d.io.formats.text.parser import RowParser, format_bytes, read_line_blocks

log = logging.getLogger("pc3d")

_ROOM_COUNTS = {1: 44, 2: 40, 3: 23, 4: 49, 5: 68, 6: 48}
_SPLIT_ALIASES = {"train": "not-area-5", "valid": "area-5"}
_SUBDIRECTORIES = ("Stanford3dDataset_v1.2_Aligned_Version", "Stanford3dDataset_v1.2", "s3dis", "S3DIS")

_COLUMN_COUNT = 6
_ROW_PARSER = RowParser(_COLUMN_COUNT, dict.fromkeys(range(_COLUMN_COUNT), np.float64))
_BLOCK_BYTES = 1 << 25
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_DELIMITERS_TO_SPACE = bytes.maketrans(b",;", b"  ")


def _parse_areas(split: str) -> list[int]:
    if split == "6-fold":
        return list(_ROOM_COUNTS)
    if not (match := re.fullmatch(r"(not-)?area[-_]?([1-6])", _SPLIT_ALIASES.get(split, split).lower())):
        raise InputError(f"S3DIS has no split {split!r}; use train, valid, area-N, not-area-N or 6-fold")
    return [area for area in _ROOM_COUNTS if (area == int(match[2])) != bool(match[1])]


def _find_samples(directory: Path, split: str) -> list[Sample]:
    root = find_dataset_root(directory, "Area_*/*/Annotations", _SUBDIRECTORIES, "Area_N/<room>/Annotations")
    samples = []
    for area in _parse_areas(split):
        for room in sorted(path for path in root.glob(f"Area_{area}/[!.]*") if path.is_dir()):
            files = tuple(sorted(room.glob("Annotations/[!.]*.txt")))
            if not files:
                raise InputError(f"{room}: it has no Annotations/*.txt; unpack the data set again")
            samples.append(Sample(f"Area_{area}/{room.name}", files, partial(_read_room, files)))
    return samples


def _read_room(files: tuple[Path, ...]) -> PointCloud:
    """Return the concatenated rows of the object `files`, labelled by their file names."""
    objects = [read_object_rows(file) for file in files]
    names = [file.stem.rpartition("_")[0].lower() for file in files]
    # Stairs are not a class of the benchmark, and count as clutter.
    codes = [S3DIS.names.index(name if name in S3DIS.names else "clutter") for name in names]
    rows = np.concatenate(objects)
    rgb = np.nan_to_num(rows[:, 3:]).clip(0, 255).astype(np.uint8)
    return PointCloud(rows[:, :3], rgb, labels=np.repeat(codes, [len(object_rows) for object_rows in objects]))


def read_object_rows(path: Path) -> np.ndarray:
    """Return the (N, 6) float64 rows of an annotation file. The download has a few corrupt bytes."""
    chunks, first_line = [], 1
    with check_input_file(path).open("rb") as stream:
        for block in read_line_blocks(stream, _BLOCK_BYTES):
            block = block.removeprefix(BOM_UTF8).translate(_DELIMITERS_TO_SPACE)
            columns = _ROW_PARSER.parse_columns(block) or _ROW_PARSER.parse_columns(
                _repair_block(path, block, first_line)
            )
            if columns is None:
                raise InputError(f"{path}: expected {_COLUMN_COUNT} numbers per line; unpack it again")
            chunks.append(np.column_stack(columns))
            first_line += block.count(b"\n")
    return np.concatenate(chunks)


def _repair_block(path: Path, block: bytes, first_line: int) -> bytes:
    """Repair or drop each line of `block` that has a control byte, and raise for any other malformed line."""
    lines = []
    for line_number, line in enumerate(block.splitlines(), first_line):
        if _CONTROL_BYTE.search(line):
            # If the byte replaced a delimiter the row is recoverable; if it replaced a digit it is not.
            line = _CONTROL_BYTE.sub(b" ", line)
            line = line if _is_valid_row(line) else b""
            outcome = "read as a space" if line else "the row is dropped"
            log.warning("%s, line %d: stray control byte; %s.", path, line_number, outcome)
        if line.strip() and not _is_valid_row(line):
            raise InputError(
                f"{path}, line {line_number}: {format_bytes(line)} is not {_COLUMN_COUNT} "
                "numbers with decimal points; correct or remove that line"
            )
        lines.append(line)
    return b"\n".join([*lines, b""])


def _is_valid_row(line: bytes) -> bool:
    try:
        return len([float(field) for field in line.split()]) == _COLUMN_COUNT
    except ValueError:
        return False


ROOMS = Dataset(
    _find_samples,
    "s3dis",
    S3DIS,
    default_splits=("not-area-5", "area-5"),
    folds={"6-fold": tuple(f"area-{area}" for area in _ROOM_COUNTS)},
    split_sizes={f"area-{area}": room_count for area, room_count in _ROOM_COUNTS.items()}
    | {"valid": 68, "6-fold": 272},
)
