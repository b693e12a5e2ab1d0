"""The settings groups that segmentation and stereo recipes share."""

import math
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, PositiveFloat

from pc3d.core.errors import InputError
from pc3d.core.settings import Settings

UNSPECIFIED_LICENCE = "unspecified"
_WARM_UP_FRACTION = 0.03  # of the run
SourceWeight = Annotated[int, Field(ge=0, le=10**6)]
StepCount = Annotated[int, Field(ge=1, le=10**12)]
LearningRate = Annotated[float, Field(gt=0, le=1e30)]


class DataSources(Settings):
    """The `data` settings of every recipe. `sources` maps data set names to sampling weights."""

    sources: dict[str, SourceWeight] = Field(min_length=1)
    splits: dict[str, str] = Field(default_factory=dict)
    licence: str = UNSPECIFIED_LICENCE

    def resolve_sources[T](self, get_dataset: Callable[[str], T]) -> dict[str, T]:
        """Return the data sets with a positive weight. `get_dataset` also validates the names in `splits`."""
        for name in self.splits:
            get_dataset(name)
        if not any(self.sources.values()):
            raise InputError("every weight in data.sources is 0; give one data set a positive weight")
        return {name: get_dataset(name) for name, weight in self.sources.items() if weight}


class Schedule(Settings):
    """The `training` settings of every recipe."""

    steps: StepCount
    minutes: PositiveFloat | None = None
    learning_rate: LearningRate = 0.012
    averaging: float = Field(default=0.1, ge=0, le=1)
    echoes: int = Field(default=1, ge=1, le=4)
    validations: StepCount = 10
    seed: int = Field(default=0, ge=0, lt=2**63)

    @property
    def has_small_steps(self) -> bool:
        """Whether a CPU step gains less from its last thread than a loader worker does."""
        return False

    def compute_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress` (0 to 1): a linear warm-up times a cosine decay."""
        warm_up_factor = min(1, 0.1 + progress / _WARM_UP_FRACTION)
        return self.learning_rate * warm_up_factor * (1 + math.cos(math.pi * progress)) / 2
