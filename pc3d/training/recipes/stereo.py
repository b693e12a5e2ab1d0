"""The settings of a run that trains a stereo network."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pc3d.core.settings import Factor, PositiveFactor, Settings
from pc3d.training.recipes.common import DataSources, LearningRate, Schedule, StepCount
from pc3d.training.recipes.segmentation import Angle, CropCount, Strength

_Scale = Annotated[float, Field(ge=0.01, le=100)]
_CropSide = Annotated[int, Field(ge=1, le=16384)]


class StereoData(DataSources):
    split: str = "train"
    hold_out: float = Field(default=0.1, ge=0, lt=1)
    most_held: PositiveInt = 20
    matchers: tuple[str, ...] = Field(default=("sgm",), min_length=1)


class StereoAugmentation(Settings):
    scale: tuple[_Scale, _Scale] = (1, 1)
    flip: bool = False
    rotate: Angle = 0
    slant: Strength = 0
    offset: Factor = 0
    colour: Strength = 0
    unlike: Strength = 0
    blur: float = Field(default=0, ge=0, le=100)
    noise: Strength = 0
    drop_colour: float = Field(default=0, ge=0, le=1)


class StereoTraining(Schedule):
    steps: StepCount | None = None  # type: ignore[assignment]
    epochs: PositiveFactor | None = None
    crops: CropCount = 4
    crop: tuple[_CropSide, _CropSide] = (512, 256)
    optimizer: Literal["adamw", "muon", "adam", "sgd", "rmsprop", "adagrad"] = "adam"
    learning_rate: LearningRate = 0.001
    schedule: Literal["cosine", "steps"] = "steps"
    drops: dict[float, PositiveFactor] = Field(default_factory=dict)
    weight_decay: Factor = 0
    bfloat16: bool = False

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        if self.crop[0] < 64 or self.crop[1] < 16:
            raise ValueError("give a crop of at least 64 x 16")
        if not all(0 <= fraction < 1 for fraction in self.drops):
            raise ValueError("give the keys of drops as fractions of the run, 0 to 1")
        return self

    def compute_learning_rate(self, progress: float) -> float:
        if self.schedule == "cosine":
            return super().compute_learning_rate(progress)
        past_drops = [fraction for fraction in self.drops if fraction <= progress]
        return self.learning_rate * (self.drops[max(past_drops)] if past_drops else 1)
