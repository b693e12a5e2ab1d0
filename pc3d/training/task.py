"""The interface between the training loop and a type of model."""

import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pc3d.core.files import AnyPath
from pc3d.core.progress import ProgressCallback

log = logging.getLogger("pc3d")

type Table = Sequence[Sequence[str]]  # the first row is the header


class CacheOptions(NamedTuple):
    """How a task builds its data cache, if it has one. The default directory is inside the run."""

    directory: AnyPath | None
    worker_count: int
    progress: ProgressCallback


class Validation(NamedTuple):
    score: Any  # for the observer and the model file
    selection_score: float  # above -1; the highest selects the best model
    metrics: dict[str, float]  # for TensorBoard


class Task(Protocol):
    """A recipe applied to a data directory. An implementation is listed in `registry.py`."""

    @property
    def recipe(self) -> Any:
        """The recipe, with all defaults resolved."""

    @property
    def card(self) -> Any:
        """The metadata of the model that is trained."""

    @property
    def held_out(self) -> list[Any]:
        """The samples that select the best model."""

    @property
    def digest(self) -> str:
        """A hash that changes with the data, but not when the data is copied or moved."""

    def build_network(self) -> nn.Module:
        """Return the network with its initial weights."""

    def build_dataset(self) -> Any:
        """Return a picklable object that maps each batch index to a deterministic batch."""

    def echo_batch(self, batch: Any, echo_index: int) -> Any:
        """Return `batch`, with any cheap augmentation that distinguishes its echoes."""

    def compute_loss(self, network: Any, batch: Any, device: torch.device) -> Tensor: ...

    def accumulate_metrics(self, network: Any, samples: list[Any], device: torch.device) -> np.ndarray:
        """Return totals over some held-out `samples`, which the trainer sums over its processes."""

    def compute_metrics(self, totals: np.ndarray) -> Validation: ...

    def format_score(self, score: Any) -> str: ...

    def iterate_summary(self) -> Iterator[str | Table]:
        """Yield the lines and tables that describe the task to the user."""

    def save_model(self, network: Any, score: Any, path: Path) -> None:
        """Write a model file. `score` is None if no sample is held out."""


def warn_if_trained_on(model_name: str | None, fingerprints: Collection[str], held_out: list[Any]) -> None:
    if any(sample.compute_fingerprint() in fingerprints for sample in held_out):
        log.warning("%s was trained on held-out samples, so their scores are optimistic.", model_name)
