"""From a model's name, address or directory to its file. This module does not import torch."""

import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_input_file
from pc3d.core.hub import HubFile
from pc3d.core.model_cache import get_cache_directory
from pc3d.core.model_header import SUFFIX

MODEL_SUFFIXES = (SUFFIX, ".pth", ".pt", ".tar", ".ckpt")
_WEIGHTS_DIRECTORY = Path(str(files("pc3d") / "weights"))
# In order of preference: a run's two models, and that of a cloned repository.
_DIRECTORY_MODEL_NAMES = ("best", "last", "model")


def list_bundled_models() -> list[str]:
    """Return the sorted names of the bundled models."""
    return sorted(path.stem for path in _WEIGHTS_DIRECTORY.glob(f"*{SUFFIX}"))


def list_installed_models() -> list[str]:
    """Return the sorted names of the models that the user saved at `get_installed_path`."""
    paths = (get_cache_directory() / "models").glob(f"*{SUFFIX}")
    return sorted(path.stem for path in paths if _is_model_name(path.stem))


def get_installed_path(name: str) -> Path:
    """Return the path at which a user can save a model file, to load it as `name`."""
    return get_cache_directory() / "models" / f"{name}{SUFFIX}"


def _is_model_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*", text)) and not text.endswith(MODEL_SUFFIXES)


def resolve_model_path(model: AnyPath, other_names: Iterable[str] = ()) -> Path:
    """Return the file of `model`: a bundled or installed name, an `hf://` address, a run directory or a file.

    Args:
        other_names: Names that the caller resolves itself, for the error message.
    """
    if model in list_bundled_models():
        return _WEIGHTS_DIRECTORY / f"{model}{SUFFIX}"
    if hub_file := HubFile.parse_address(model):
        return hub_file.fetch_file()
    if str(model) and (path := Path(model)).exists():
        if (file_path := find_directory_model(path) if path.is_dir() else path) is None:
            raise InputError(
                f"{path}: this directory has no best{SUFFIX}; pass a model file, or a run that has saved a model"
            )
        return check_input_file(file_path)
    if model in list_installed_models():
        return check_input_file(get_installed_path(str(model)))
    names = ", ".join(dict.fromkeys([*list_bundled_models(), *other_names, *list_installed_models()]))
    is_name = isinstance(model, str) and _is_model_name(model)
    raise InputError(
        f"{model}: no such model; pass a file, a run directory, hf://owner/repository, or one of {names}"
        + (f"; or save its file as {get_installed_path(str(model))}" if is_name else "")
    )


def find_directory_model(directory: Path) -> Path | None:
    """Return the model file that a directory stands for, or None."""
    return next(filter(Path.exists, (directory / f"{name}{SUFFIX}" for name in _DIRECTORY_MODEL_NAMES)), None)
