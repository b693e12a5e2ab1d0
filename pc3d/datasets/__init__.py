"""Labelled data sets, by the names that recipes and `pc3d evaluate` use."""

from importlib import import_module
from typing import TYPE_CHECKING

from pc3d.core.errors import InputError
from pc3d.datasets.base import Dataset, Sample

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

__all__ = ["DATASET_NAMES", "Dataset", "Sample", "get_dataset", "list_dataset_names", "register_dataset"]

ENTRY_POINT_GROUP = "pc3d.datasets"

# The module and attribute of each. Modules are imported lazily, since some import the stereo matcher.
_DATASET_LOCATIONS = {
    "semantickitti": ("semantickitti", "SCANS"),
    "semantickitti-maps": ("semantickitti", "MAPS"),
    "semantickitti-stereo": ("kitti_stereo_semantics", "ODOMETRY"),
    "semantickitti-stereo-extended": ("kitti_stereo_semantics", "ODOMETRY_EXTENDED"),
    "kitti2015-semantics": ("kitti_stereo_semantics", "KITTI2015"),
    "s3dis": ("s3dis", "ROOMS"),
    "semantic3d": ("semantic3d", "SCANS"),
    "nuscenes": ("nuscenes", "SCANS"),
    "nuscenes-groups": ("nuscenes", "GROUPS"),
    "toronto3d": ("toronto3d", "TILES"),
    "dales": ("dales", "TILES"),
    "folder": ("directory", "DIRECTORY_DATASET"),
    "model-labelled-laser": ("model_labelled", "LASER"),
    "model-labelled-stereo": ("model_labelled", "STEREO"),
    "generated-scans": ("generated", "SCANS"),
    "generated-maps": ("generated", "MAPS"),
    "generated-pairs": ("generated", "PAIRS"),
}
DATASET_NAMES = tuple(_DATASET_LOCATIONS)
_registered_datasets: dict[str, Dataset] = {}


def get_dataset(name: str) -> Dataset:
    """Return the data set `name`: a built-in one, a registered one, or an installed package's entry point."""
    if name in _DATASET_LOCATIONS:
        module, attribute = _DATASET_LOCATIONS[name]
        dataset: Dataset = getattr(import_module(f"pc3d.datasets.segmentation.{module}"), attribute)
        return dataset
    if name not in _registered_datasets:
        _registered_datasets[name] = _load_entry_point(name)
    return _registered_datasets[name]


def list_dataset_names() -> list[str]:
    """Return every name that `get_dataset` accepts, without importing any data set."""
    return list(dict.fromkeys([*DATASET_NAMES, *_registered_datasets, *sorted(_find_entry_points().names)]))


def register_dataset(name: str, dataset: Dataset) -> None:
    """Make `dataset` available as `name` in this process, replacing an earlier registration of that name.

    For the command to find it, declare it in the entry point group "pc3d.datasets" instead.
    """
    if name in _DATASET_LOCATIONS:
        raise InputError(f"{name!r} is a built-in data set; register yours under another name")
    _registered_datasets[name] = _validate_dataset(dataset, f"data set {name!r}")


def _find_entry_points() -> EntryPoints:
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)


def _load_entry_point(name: str) -> Dataset:
    entry_points = {entry_point.value: entry_point for entry_point in _find_entry_points().select(name=name)}
    if not entry_points:
        raise InputError(f"there is no data set {name!r}; use one of {', '.join(list_dataset_names())}")
    description = f"data set {name!r} (entry point {' and '.join(entry_points)})"
    if len(entry_points) > 1:
        raise InputError(f"{description}: several packages declare that name; uninstall all but one")
    try:
        dataset = entry_points.popitem()[1].load()
    except Exception as error:  # another package's import may raise anything
        raise InputError(f"{description}: loading raised {error!r}; repair or reinstall its package") from error
    return _validate_dataset(dataset, description)


def _validate_dataset(dataset: object, description: str) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise InputError(f"{description}: expected a pc3d.datasets.Dataset, got {type(dataset).__name__}")
    if dataset.classes is not None and not dataset.classes.get_output_codes(dataset.scheme):
        raise InputError(f"{description}: a class has no code under its scheme {dataset.scheme!r}; add it to `codes`")
    return dataset
