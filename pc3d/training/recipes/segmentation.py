"""The settings groups of a segmentation recipe."""

from typing import Annotated, Literal

from pydantic import Field

from pc3d.core.settings import MAX_CLASS_COUNT, ClassCode, Factor, GridSize, IntensityMean, Settings, Text
from pc3d.models import Preprocessing
from pc3d.models.features.definitions import FeatureName
from pc3d.training.recipes.common import DataSources, Schedule
from pc3d.training.recipes.sources import SourceEntry, SourceSettings

_SMALL_STEP_POINT_COUNT = 20_000
CropCount = Annotated[int, Field(ge=1, le=4096)]
Angle = Annotated[float, Field(ge=0, le=360)]  # degrees
Strength = Annotated[float, Field(ge=0, le=10)]


class SegmentationData(DataSources):
    sources: dict[str, SourceEntry] = Field(min_length=1)  # type: ignore[assignment]
    split: str | None = None
    hold_out: tuple[str, ...] | None = None
    ignore: tuple[ClassCode, ...] = ()
    names: dict[ClassCode, Text] = Field(default_factory=dict, max_length=MAX_CLASS_COUNT)
    kind: Text = "its own data"
    units: Text | None = None
    columns: Text | None = None

    def get_source(self, name: str) -> SourceSettings:
        """Return the settings of the source `name`, of which the recipe may give only the weight."""
        entry = self.sources[name]
        return entry if isinstance(entry, SourceSettings) else SourceSettings(weight=entry)


class PartialPreprocessing(Preprocessing):
    """`Preprocessing` whose unset values are inferred from the data or the model to fine-tune."""

    grid_size: GridSize | None = None  # type: ignore[assignment]
    intensity_mean: IntensityMean | None = None  # type: ignore[assignment]
    features: tuple[FeatureName, ...] | None = Field(default=None, min_length=1, max_length=64)  # type: ignore[assignment]


class SegmentationAugmentation(Settings):
    rotate: bool = False
    flip: bool = False
    scale: float = Field(default=0, ge=0, lt=1)
    stretch: float = Field(default=0, ge=0, lt=1)
    keep_heights: bool = False
    tilt: Angle = 0
    hillside: float = Field(default=0, ge=0, le=1)
    jitter: Strength = 0
    thin: float = Field(default=0, ge=0, le=1)
    intensity: Strength = 0
    drop_intensity: float = Field(default=0, ge=0, le=1)
    drop_returns: float = Field(default=0, ge=0, le=1)
    colour: Strength = 0
    drop_colour: float = Field(default=0, ge=0, le=1)
    mix: float = Field(default=0, ge=0, le=1)
    paste: int = Field(default=0, ge=0, le=1000)
    paste_classes: tuple[str, ...] = ()


class SegmentationTraining(Schedule):
    crops: CropCount = 4
    crop_points: int = Field(default=8192, ge=1, lt=2**31)
    optimizer: Literal["adamw", "muon"] = "muon"
    schedule: Literal["cosine", "exponential"] = "cosine"
    weight_decay: Factor = 0.05
    class_weights: Literal["none", "root", "inverse"] = "root"
    density_weight: Strength = 1
    lovasz: Factor = 1.0

    @property
    def has_small_steps(self) -> bool:
        return self.crops * self.crop_points < _SMALL_STEP_POINT_COUNT

    def compute_learning_rate(self, progress: float) -> float:
        if self.schedule == "exponential":  # the paper's: a decay of 5% after each of 100 epochs
            return self.learning_rate * 0.95 ** int(100 * progress)
        return super().compute_learning_rate(progress)
