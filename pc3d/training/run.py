"""A run's directory, and the state from which it resumes. Every file is replaced atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import Field
from torch import nn

from pc3d.core import serialization
from pc3d.core.errors import InputError
from pc3d.core.files import create_atomic_path
from pc3d.core.settings import Settings
from pc3d.training.optimizer import get_state_keys
from pc3d.training.recipes.recipe import BaseRecipe

_FILE_KIND = "training state"


@dataclass
class TrainingState:
    """The progress of a run. The field names are keys of the state file."""

    data: str  # digest of the training data
    step: int = 0
    seconds: float = 0.0
    progress: float = 0.0  # 0 to 1, by steps or by the time budget, whichever is larger
    best: float = -1.0  # highest selection score on the held-out samples, such as mIoU


class _StoredState(Settings):
    """Validates a `TrainingState` read from a file."""

    data: str
    step: int = Field(ge=0, le=10**12)
    seconds: float = Field(ge=0, le=1e12)
    progress: float = Field(ge=0, le=1)
    best: float = Field(allow_inf_nan=True)


@dataclass(frozen=True)
class RunDirectory:
    """The files of a run. `best` and `last` are the paths of its models."""

    directory: Path

    @property
    def recipe_path(self) -> Path:
        return self.directory / "recipe.yaml"

    @property
    def state_path(self) -> Path:
        return self.directory / "state.safetensors"

    @property
    def best(self) -> Path:
        return self.directory / "best.safetensors"

    @property
    def last(self) -> Path:
        return self.directory / "last.safetensors"

    @property
    def is_started(self) -> bool:
        return self.state_path.exists()

    @property
    def _resume_hint(self) -> str:
        fine_tuning_hint = f" (with start_from={self.last} to train further)" if self.last.exists() else ""
        return f"resume with {self.recipe_path} as the recipe, or name another directory{fine_tuning_hint}"

    def check_writable(self, resume: bool) -> None:
        """Raise `InputError` if the run would overwrite an existing file."""
        if self.directory.exists() and not self.directory.is_dir():
            raise InputError(f"{self.directory}: this is a file; name a directory for the run")
        if self.recipe_path.exists() and not resume:
            raise InputError(
                f"{self.directory}: it already contains a run; continue it with --resume, or name another directory"
            )
        for path in (self.best, self.last, self.state_path):
            if path.exists() and not (resume and self.is_started and self.recipe_path.exists()):
                raise InputError(f"{path}: it would be overwritten; name another directory for the run")

    @contextmanager
    def acquire_lock(self, resume: bool) -> Iterator[None]:
        """Lock the directory. The operating system releases the lock if this process is killed."""
        try:
            with FileLock(self.directory / ".lock", blocking=False):
                self.check_writable(resume)
                yield
        except Timeout as error:
            raise InputError(
                f"{self.directory}: another process is training here; stop it, or name another directory"
            ) from error

    def check_recipe_type(self, recipe: BaseRecipe) -> None:
        if self.recipe_path.exists() and type(self.load_recipe()) is not type(recipe):
            raise InputError(f"{self.directory}: the run trains another kind of model; {self._resume_hint}")

    def check_recipe(self, recipe: BaseRecipe) -> None:
        """Raise `InputError` if `recipe` differs from the stored recipe."""
        if not self.recipe_path.exists():
            return
        stored, requested = _flatten_keys(self.load_recipe().model_dump()), _flatten_keys(recipe.model_dump())
        for key in sorted(stored.keys() | requested.keys()):
            if stored.get(key) != requested.get(key):
                raise InputError(
                    f"{self.directory}: the run has {key} {stored.get(key)}, not {requested.get(key)}; "
                    f"{self._resume_hint}"
                )

    def load_recipe(self) -> Any:
        return BaseRecipe.load(self.recipe_path)

    def write_recipe(self, recipe: BaseRecipe) -> None:
        if not self.recipe_path.exists():
            with create_atomic_path(self.recipe_path) as temporary_path:
                temporary_path.write_text(recipe.to_yaml(), encoding="utf-8")

    def save_state(self, state: TrainingState, modules: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        tensors = {f"modules.{name}": tensor for name, tensor in modules.state_dict().items()}
        for index, parameter_state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in parameter_state.items()}
        serialization.save_model_file(self.state_path, _FILE_KIND, asdict(state), tensors)

    def restore_state(self, data_digest: str, modules: nn.Module, optimizer: torch.optim.Optimizer) -> TrainingState:
        """Load the saved tensors into `modules` and `optimizer`, and return the saved or an initial state."""
        if not self.is_started:
            return TrainingState(data_digest)
        metadata, tensors = serialization.load_model_file(self.state_path, _FILE_KIND)
        state = TrainingState(**dict(_StoredState.from_values(metadata, self.state_path)))
        if state.data != data_digest:
            fine_tuning_hint = f" with start_from={self.last}" if self.last.exists() else ""
            raise InputError(
                f"{self.directory}: the run was started on other data, or from another model; use the "
                f"same files, or train in a new directory{fine_tuning_hint}"
            )
        weights = _pop_prefixed(tensors, "modules.")
        states, is_consistent = {}, True
        # Fused optimizer kernels do not check shapes, and would write out of bounds.
        parameters = [(p, group) for group in optimizer.param_groups for p in group["params"]]
        for index, (parameter, group) in enumerate(parameters):
            if parameter_state := _pop_prefixed(tensors, f"optimizer.{index}."):
                states[index] = {name: tensor.float() for name, tensor in parameter_state.items()}
                is_consistent &= {name: tensor.shape for name, tensor in parameter_state.items()} == {
                    name: () if name == "step" else parameter.shape for name in get_state_keys(optimizer, group)
                }
        mismatch = InputError(
            f"{self.state_path}: its tensors do not match {self.recipe_path}; undo any edit to that file"
        )
        if tensors or not is_consistent:
            raise mismatch
        try:
            modules.load_state_dict(weights)
        except RuntimeError as error:
            raise mismatch from error
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        return state


def _pop_prefixed(tensors: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _flatten_keys(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        flattened |= _flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flattened
