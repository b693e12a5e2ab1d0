"""The task that implements each type of recipe."""

from collections.abc import Callable
from pathlib import Path

from pc3d.training.recipes.recipe import BaseRecipe, Recipe, StereoRecipe
from pc3d.training.run import RunDirectory
from pc3d.training.segmentation.task import SegmentationTask
from pc3d.training.stereo.task import StereoTask
from pc3d.training.task import CacheOptions, Task

_TASK_FACTORIES: dict[type[BaseRecipe], Callable[..., Task]] = {
    Recipe: SegmentationTask.from_recipe,
    StereoRecipe: StereoTask.from_recipe,
}


def build_task(recipe: BaseRecipe, data: Path, run: RunDirectory, cache: CacheOptions) -> Task:
    """Apply `recipe` to the directory `data`. Raise `InputError` if either is invalid."""
    factory = next(factory for base, factory in _TASK_FACTORIES.items() if isinstance(recipe, base))
    return factory(recipe, data, run, cache)
