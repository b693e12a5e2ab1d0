"""A recipe: every setting of a training run, read from YAML."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import yaml

from pc3d.core.errors import InputError, escape_surrogates
from pc3d.core.files import AnyPath, check_input_file
from pc3d.core.settings import Settings
from pc3d.core.yaml_loading import MAX_YAML_DEPTH, MAX_YAML_SIZE, load_yaml
from pc3d.models import Architecture
from pc3d.stereo.nets.model import AnyNetworkConfig
from pc3d.training.recipes.segmentation import (
    PartialPreprocessing,
    SegmentationAugmentation,
    SegmentationData,
    SegmentationTraining,
)
from pc3d.training.recipes.stereo import StereoAugmentation, StereoData, StereoTraining

VERSION = 1
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# A wheel has the recipes inside the package, and a checkout beside it.
_BUNDLED_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


class BaseRecipe(Settings):
    version: Literal[1] = 1

    @staticmethod
    def load(recipe: AnyPath, overrides: Iterable[str] = ()) -> Any:
        """Load a bundled recipe by name or a YAML file by path, and apply `group.key=value` overrides.

        `NAME:VARIANT` applies a variant first. A recipe with a `network` key is a `StereoRecipe`.
        """
        name, variant = recipe, ""
        if isinstance(recipe, str) and ":" in recipe and not Path(recipe).exists():
            recipe, variant = recipe.rsplit(":", 1)
        is_bundled = recipe in list_bundled_recipes()
        path = next(_BUNDLED_DIRECTORY.glob(f"*/{recipe}.yaml")) if is_bundled else Path(recipe)
        if not path.exists():
            raise InputError(
                f"{recipe}: no such recipe; give a YAML file, or one of {', '.join(list_bundled_recipes())}"
            )
        values = load_yaml(_read_recipe_file(path), path)
        if not isinstance(values, dict):
            raise InputError(f"{path}: not a recipe; start from a copy of one in {_BUNDLED_DIRECTORY}")
        if isinstance(values.get("version"), int) and values["version"] > VERSION:
            raise InputError(f"{path}: version {values['version']} is from a newer pc3d; upgrade")
        for override in [*_get_variant_overrides(values.pop("variants", {}), variant, recipe), *overrides]:
            _apply_override(override, values)
        return (StereoRecipe if "network" in values else Recipe).from_values(values, name)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(), sort_keys=False, default_flow_style=None, allow_unicode=True)


class Recipe(BaseRecipe):
    """The recipe of a segmentation model. docs/training.md explains the keys."""

    data: SegmentationData
    start_from: str | None = None
    architecture: Architecture = Architecture()
    preprocessing: PartialPreprocessing = PartialPreprocessing()
    augmentation: SegmentationAugmentation = SegmentationAugmentation()
    training: SegmentationTraining


class StereoRecipe(BaseRecipe):
    """The recipe of a stereo network. docs/learned-stereo.md explains the keys."""

    network: AnyNetworkConfig
    data: StereoData
    start_from: str | None = None
    augmentation: StereoAugmentation = StereoAugmentation()
    training: StereoTraining


def list_bundled_recipes() -> list[str]:
    """Return the sorted names of the bundled recipes."""
    return sorted(path.stem for path in _BUNDLED_DIRECTORY.glob("*/*.yaml"))


def _read_recipe_file(path: Path) -> bytes:
    with check_input_file(path).open("rb") as stream:
        return stream.read(MAX_YAML_SIZE + 1)  # enough to reject a point cloud passed by mistake


def _get_variant_overrides(variants: Any, name: str, recipe: AnyPath) -> list[str]:
    """Return the overrides of the variant `name`, or none if `name` is empty."""
    if not name:
        return []
    if not isinstance(variants, dict) or not isinstance(variants.get(name), list):
        variant_names = ", ".join(map(str, variants)) if isinstance(variants, dict) else ""
        raise InputError(f"{recipe}: it has no variant {name!r}; use {variant_names or 'none'}")
    return list(map(str, variants[name]))


def _apply_override(override: str, values: dict[str, Any]) -> None:
    key, separator, text = override.partition("=")
    if not separator:
        raise InputError(f"{override}: not an override; write it like training.steps=2000")
    *groups, name = key.strip().split(".")
    if len(groups) > MAX_YAML_DEPTH:
        raise InputError(f"{override}: the key has over {MAX_YAML_DEPTH} levels; use group.key")
    for group in groups:
        values = values.setdefault(group, {})
        if not isinstance(values, dict):
            raise InputError(f"{override}: {group} has no keys inside it; set it as a whole")
    if groups == ["training"] and name in ("steps", "epochs"):  # mutually exclusive
        values.pop("epochs" if name == "steps" else "steps", None)
    # A path that is not valid UTF-8 cannot be written in YAML.
    values[name] = load_yaml(text, override) if escape_surrogates(text) == text else text
