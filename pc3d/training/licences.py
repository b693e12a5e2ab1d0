"""Licence inheritance: a fine-tuned model is under the licences of its data and of its parent model."""

from typing import Any

from pc3d.training.recipes.common import UNSPECIFIED_LICENCE
from pc3d.training.recipes.recipe import Recipe, StereoRecipe
from pc3d.training.run import RunDirectory

_SEPARATOR = "; and "


def inherit_licence[R: (Recipe, StereoRecipe)](recipe: R, parent: Any, run: RunDirectory | None) -> tuple[R, str]:
    """Return `recipe` with the inherited licences added, and the licence of the model that it trains.

    A started run inherits from its stored recipe, since `start_from` may have been replaced. The model's
    licence always includes that of `parent`, which the stereo recipes stored by 0.8.1 lack.

    Args:
        parent: the metadata of the model to fine-tune, or None.
    """
    if parent is None:
        return recipe, recipe.data.licence
    inherited = run.load_recipe().data.licence if run and run.is_started else parent.licence
    data = recipe.data.model_copy(update={"licence": combine_licences(recipe.data.licence, inherited)})
    return recipe.model_copy(update={"data": data}), combine_licences(data.licence, parent.licence)


def combine_licences(licence: str, inherited: str) -> str:
    """Return the union of two lists of licences, which ends with `inherited`."""
    names, inherited_names = (
        [name for name in text.split(_SEPARATOR) if name != UNSPECIFIED_LICENCE] for text in (licence, inherited)
    )
    new_names = [name for name in names if name not in inherited_names]
    return _SEPARATOR.join(new_names + inherited_names) or UNSPECIFIED_LICENCE
