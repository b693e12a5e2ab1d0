"""The key frames of a nuScenes split, from the official JSON tables or from the index `scans.tsv`."""

import csv
import json
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pc3d.core.errors import InputError
from pc3d.core.files import check_input_file
from pc3d.datasets.base import find_dataset_root, require_file

INDEX_NAME = "scans.tsv"

_INDEX_COLUMNS = ("scan", "labels", "scene", "split")
_SUBDIRECTORIES = ("nuscenes", "nuScenes", "sets/nuscenes", "v1.0-mini", "v1.0-trainval")
_TRAINVAL, _TEST, _MINI = "v1.0-trainval", "v1.0-test", "v1.0-mini"
_SPLIT_ALIASES = {"valid": "val", "validation": "val", "mini_valid": "mini_val"}
# The versions whose tables contain each split, by priority.
_SPLIT_VERSIONS = {
    "train": (_TRAINVAL,),
    "val": (_TRAINVAL,),
    "test": (_TEST,),
    "mini_train": (_MINI, _TRAINVAL),
    "mini_val": (_MINI, _TRAINVAL),
}
# The scene numbers of nuscenes-devkit's splits. `train` is the remainder of v1.0-trainval.
_SCENE_RANGES = {
    "val": "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771 "
    "775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073",
    "mini_train": "61 553 655 757 796 1077 1094 1100",
    "mini_val": "103 916",
}
_KEY_FRAME_PATTERN = re.compile(rb"samples\\?/LIDAR_TOP")


class KeyFrame(NamedTuple):
    """A scan's scene, its `sample_data` token, and its files relative to the root. `labels` is None in `test`."""

    scene: str
    token: str
    scan: str
    labels: str | None


def find_root(directory: Path) -> Path:
    expected = f"samples/LIDAR_TOP, lidarseg and the tables in v1.0-* (or {INDEX_NAME})"
    return find_dataset_root(directory, "samples/LIDAR_TOP", _SUBDIRECTORIES, expected)


def resolve_split(directory: Path, split: str) -> str:
    """Return the devkit's name for `split`. With only v1.0-mini, `train` and `val` are its mini splits."""
    name = _normalize_split(split)
    if name not in _SPLIT_VERSIONS:
        raise InputError(f"nuScenes has no split {split!r}; use {', '.join(_SPLIT_VERSIONS)}")
    root = find_root(directory)
    is_mini = _has_tables(root, _MINI) and not _has_tables(root, _TRAINVAL)
    return f"mini_{name}" if is_mini and name in ("train", "val") else name


def list_key_frames(root: Path, split: str) -> list[KeyFrame]:
    """Return the key frames of the resolved `split`, whether or not their files exist."""
    versions = _SPLIT_VERSIONS[split]
    if version := next((version for version in versions if _has_tables(root, version)), None):
        try:
            return _read_tables(root / version, split)
        except (KeyError, TypeError) as error:
            raise InputError(f"{root / version}: invalid table record ({error!r}); unpack the tables again") from error
    if (root / INDEX_NAME).exists():
        return _read_index(root / INDEX_NAME, split)
    raise InputError(f"{root / versions[0]}: the tables of split {split} are missing; unpack that version's metadata")


def list_scene_names(split: str) -> set[str]:
    """Return the names of the scenes of `val`, `mini_train` or `mini_val`."""
    bounds = (text.split("-") for text in _SCENE_RANGES[split].split())
    return {f"scene-{number:04}" for bound in bounds for number in range(int(bound[0]), int(bound[-1]) + 1)}


def _normalize_split(split: str) -> str:
    name = split.lower().replace("-", "_")
    return _SPLIT_ALIASES.get(name, name)


def _has_tables(root: Path, version: str) -> bool:
    # The lidarseg archive creates a directory for every version, with only its own two tables.
    return (root / version / "scene.json").exists()


def _read_tables(directory: Path, split: str) -> list[KeyFrame]:
    scenes = {record["token"]: record["name"] for record in _read_table(directory / "scene.json")}
    names = list_scene_names(split) if split in _SCENE_RANGES else set(scenes.values())
    names -= list_scene_names("val") if split == "train" else set()
    label_files = {}
    if split != "test":
        if not (path := directory / "lidarseg.json").exists():
            raise InputError(f"{path}: the label table is missing; unpack nuScenes-lidarseg into {directory.parent}")
        label_files = {record["sample_data_token"]: record["filename"] for record in _read_table(path)}
    scans = {record["sample_token"]: record for record in _read_scan_records(directory / "sample_data.json")}
    key_frames = []
    for sample in _read_table(directory / "sample.json"):
        if (scene := scenes[sample["scene_token"]]) not in names:
            continue
        if (scan := scans.get(sample["token"])) is None:
            raise InputError(
                f"{directory / 'sample_data.json'}: sample {sample['token']} has no LIDAR_TOP record; unpack it again"
            )
        labels = None if split == "test" else label_files[scan["token"]]
        key_frames.append(KeyFrame(scene, scan["token"], scan["filename"], labels))
    return key_frames


def _parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(f"{path}: invalid JSON ({error}); unpack it again") from error


def _read_table(path: Path) -> Any:
    return _parse_json(check_input_file(require_file(path, "the table")).read_bytes(), path)


def _read_scan_records(path: Path) -> Iterator[Any]:
    """Yield the LIDAR_TOP key frames of `sample_data.json`.

    They are about 1% of a table of over 1 GB. Its records are flat objects, so only those are parsed.
    """
    with (
        check_input_file(require_file(path, "the table")).open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        offsets = [match.start() for match in _KEY_FRAME_PATTERN.finditer(content)]
        for offset in offsets:
            yield _parse_json(content[content.rfind(b"{", 0, offset) : content.find(b"}", offset) + 1], path)


def _read_index(path: Path, split: str) -> list[KeyFrame]:
    content = check_input_file(path).read_bytes()
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    reader, splits, key_frames = csv.DictReader(text.splitlines(), delimiter="\t"), set(), []
    reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
    for row in reader:
        scan, labels, scene, row_split = values = [(row.get(name) or "").strip() for name in _INDEX_COLUMNS]
        if not any(isinstance(value, str) and value.strip() for value in row.values()):
            continue
        if not all(values):
            raise InputError(
                f"{path}, line {reader.line_num}: expected tab-separated values under the header "
                f"{', '.join(_INDEX_COLUMNS)}; correct the index"
            )
        splits.add(row_split := _normalize_split(row_split))
        if row_split == split:  # a label file is named after its scan's token
            key_frames.append(KeyFrame(scene, Path(labels).stem.removesuffix("_lidarseg"), scan, labels))
    if not key_frames:
        raise InputError(f"{path}: it lists no scan of split {split}; use {', '.join(sorted(splits)) or 'the tables'}")
    return key_frames
