"""A segmentation network with its metadata, and its serialization."""

from dataclasses import dataclass
from importlib import import_module
from typing import Self

from pydantic import Field, field_validator, model_validator

from pc3d.core import serialization
from pc3d.core.classes import ClassSet, PointClass
from pc3d.core.files import AnyPath
from pc3d.core.model_header import is_checkpoint
from pc3d.core.settings import MAX_CLASS_COUNT, ClassCode, Settings, Text
from pc3d.metrics.segmentation import AbsentClassPolicy, Confusion
from pc3d.models.config import ModelConfig
from pc3d.models.domain import TrainingDomain
from pc3d.models.randlanet import RandLANet
from pc3d.models.registry import PRETRAINED_MODELS

_KIND = "segmentation model"
_CHECKPOINT_LOADER = "pc3d.models.pretrained"  # imported on use, since it builds `Model`s


class SegmentationScore(Settings):
    """An evaluation result. Metrics are fractions; a class without ground truth points has no IoU."""

    protocol: str
    accuracy: float
    miou: float
    iou: dict[str, float | None]

    @classmethod
    def from_confusion(
        cls, confusion: Confusion, protocol: str, absent: AbsentClassPolicy = "skip"
    ) -> SegmentationScore:
        miou = confusion.miou(absent)
        return cls(protocol=protocol, accuracy=confusion.accuracy, miou=miou, iou=confusion.iou)


class ModelMetadata(ModelConfig):
    """The metadata in a model file. Without a `domain`, no cloud is rejected."""

    classes: tuple[PointClass, ...] = Field(min_length=1, max_length=MAX_CLASS_COUNT)
    ignored: tuple[ClassCode, ...] = ()  # codes in its training data that it was not trained to predict
    domain: TrainingDomain | None = None
    trained_on: Text = ""
    seen: tuple[str, ...] = ()  # fingerprints of the clouds that it was trained on
    licence: Text = "unspecified"
    scores: tuple[SegmentationScore, ...] = ()

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, classes: tuple[PointClass, ...]) -> tuple[PointClass, ...]:
        for member in classes:
            if not all(0 <= channel <= 255 for channel in member.colour):
                raise ValueError(f"the colour of {member.name!r} must be in the range 0-255")
            if not all(-(2**31) <= code < 2**32 for codes in member.codes.values() for code in codes):
                raise ValueError(f"the codes of {member.name!r} must fit in 32 bits")
        return classes

    @model_validator(mode="after")
    def _check_encodable(self) -> Self:
        try:
            self.model_dump_json()
        except ValueError as error:
            raise ValueError("a name contains a lone surrogate; use valid Unicode") from error
        return self

    @property
    def class_set(self) -> ClassSet:
        return ClassSet(self.classes)


@dataclass(frozen=True, eq=False)
class Model:
    """A network, and in `card` the metadata needed to run it."""

    card: ModelMetadata
    network: RandLANet

    @classmethod
    def load(cls, model: AnyPath) -> Model:
        """Load a model in evaluation mode.

        Args:
            model: A name from `list_models`, `hf://owner/repository[@revision][/file]`, a model file, a supported
                checkpoint, or a run directory. Only a hub model that is not cached causes network access.
        """
        if isinstance(model, str) and model in PRETRAINED_MODELS:
            return import_module(_CHECKPOINT_LOADER).load_pretrained_model(PRETRAINED_MODELS[model])
        path = serialization.resolve_model_path(model, PRETRAINED_MODELS)
        if is_checkpoint(path):
            return import_module(_CHECKPOINT_LOADER).load_checkpoint(path)
        metadata, tensors = serialization.load_model_file(path, _KIND)
        card = ModelMetadata.from_values(metadata, path)
        return cls(card, serialization.restore_network(lambda: card.build_network(len(card.classes)), tensors, path))

    def save(self, path: AnyPath, half: bool = False) -> None:
        """Write a model file. With `half`, matrices are stored as float16."""
        metadata = self.card.model_dump(mode="json")
        serialization.save_model_file(path, _KIND, metadata, self.network.state_dict(), half)
