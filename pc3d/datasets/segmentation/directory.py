"""The data set `directory`: a user's labelled files, in any format that pc3d reads."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pc3d import io
from pc3d.core.errors import InputError
from pc3d.datasets.base import Dataset, Sample

_SPLIT_DIRECTORY_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}


def _find_samples(
    directory: Path, split: str, labelled: bool = True, units: str | None = None, columns: str | None = None
) -> list[Sample]:
    """List a single file, the subdirectory of `split` if there is one, or else every cloud below `directory`."""

    def create_sample(name: str, files: tuple[Path, ...]) -> Sample:
        read_cloud = partial(io.read_truth, files[0], units, columns)
        return Sample(name, files, read_cloud, units=units, columns=columns)

    if not directory.exists():
        raise InputError(f"{directory}: no such directory; pass one that contains labelled clouds")
    if directory.is_file():
        return [create_sample(directory.name, (directory,))]
    subdirectories = {path.name.lower(): path for path in directory.iterdir() if path.is_dir()}
    if names := [name for name in _SPLIT_DIRECTORY_NAMES.get(split, (split.lower(),)) if name in subdirectories]:
        directory = subdirectories[names[0]]
    elif split not in (*_SPLIT_DIRECTORY_NAMES, "all") or (split != "all" and _has_splits(directory)):
        raise InputError(
            f"{directory}: it has no subdirectory {split}; move that split's files into one, or name "
            "another split (--split, or data.split in training)"
        )
    samples = []
    for path in io.find_clouds(directory, labelled, columns=columns):
        files = (path, label_path) if (label_path := io.find_label_sidecar(path)) else (path,)
        samples.append(create_sample(path.relative_to(directory).as_posix(), files))
    return samples


def _has_splits(directory: Path) -> bool:
    names = {name for aliases in _SPLIT_DIRECTORY_NAMES.values() for name in aliases}
    return directory.is_dir() and any(path.name.lower() in names for path in directory.glob("*/"))


DIRECTORY_DATASET = Dataset(
    _find_samples,
    "own",
    None,
    find_inputs=partial(_find_samples, labelled=False),
    resolve_split=lambda directory, split: (
        split if _has_splits(directory) or split not in _SPLIT_DIRECTORY_NAMES else "all"
    ),
)


def apply_read_options(dataset: Dataset, units: str | None, columns: str | None) -> Dataset:
    """Return the data set `folder` with the options `units` and `columns` of `pc3d.read`."""
    if units is None and columns is None:
        return dataset
    if dataset is not DIRECTORY_DATASET:
        raise InputError(
            "units and columns apply only to the data set folder, since a benchmark's format is fixed; omit them"
        )
    find_samples = partial(_find_samples, units=units, columns=columns)
    return replace(DIRECTORY_DATASET, find_samples=find_samples, find_inputs=partial(find_samples, labelled=False))
