"""Training a segmentation model or a stereo network from a recipe, and data for a loop of the user's own.

Only `train` and `Observer` need the `train` extra, so names are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pc3d.training.recipes.recipe import Recipe
    from pc3d.training.segmentation.torch_dataset import CloudBatch, PointCloudDataset, collate_clouds
    from pc3d.training.trainer import Observer, train

_EXPORTS = {
    "recipes.recipe": ("Recipe",),
    "segmentation.torch_dataset": ("CloudBatch", "PointCloudDataset", "collate_clouds"),
    "trainer": ("Observer", "train"),
}
__all__ = ["CloudBatch", "Observer", "PointCloudDataset", "Recipe", "collate_clouds", "train"]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
