"""Semantic segmentation of large point clouds, from laser scans or stereo pairs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pc3d.core.cloud import NoiseCode, PointCloud, Segmentation
    from pc3d.core.errors import InputError, OutOfDomainError, Pc3dError, TooLargeError
    from pc3d.inference import Segmenter
    from pc3d.io import read, write
    from pc3d.pipeline.batch import segment_file, segment_files
    from pc3d.pipeline.pseudo_label import pseudo_label_files
    from pc3d.stereo.mapping.fusion import StereoMap

__version__ = "0.9.0"

# Names are imported on first use: torch and Numba take seconds to import, and many jobs need neither.
_EXPORTS = {
    "core.cloud": ("NoiseCode", "PointCloud", "Segmentation"),
    "core.errors": ("InputError", "OutOfDomainError", "Pc3dError", "TooLargeError"),
    "inference": ("Segmenter",),
    "io": ("read", "write"),
    "pipeline.batch": ("segment_file", "segment_files"),
    "pipeline.pseudo_label": ("pseudo_label_files",),
    "stereo.mapping.fusion": ("StereoMap",),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
_SUBPACKAGES = ("datasets", "evaluation", "io", "metrics", "models", "ops", "stereo", "training", "view")
# A literal, because type checkers read it.
__all__ = [
    "InputError",
    "NoiseCode",
    "OutOfDomainError",
    "Pc3dError",
    "PointCloud",
    "Segmentation",
    "Segmenter",
    "StereoMap",
    "TooLargeError",
    "pseudo_label_files",
    "read",
    "segment_file",
    "segment_files",
    "write",
]


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"pc3d.{_MODULE_BY_NAME[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"pc3d.{name}")
    raise AttributeError(f"module 'pc3d' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBPACKAGES, "__version__"])
