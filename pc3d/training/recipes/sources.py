"""The settings of one entry of `data.sources` in a segmentation recipe."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, field_validator

from pc3d.core.errors import InputError
from pc3d.core.settings import MAX_CLASS_COUNT, ClassCode, Settings, Text
from pc3d.training.recipes.common import SourceWeight


class SourceSettings(Settings):
    """A source of training clouds. docs/training.md explains the keys."""

    weight: SourceWeight = 1
    dataset: str | None = None
    directory: str | None = None
    split: str | None = None
    mapping: dict[ClassCode | Text, tuple[Text, ...]] = Field(default_factory=dict, max_length=MAX_CLASS_COUNT)
    hold_out: tuple[str, ...] = ()
    model_labelled: bool = False
    paste: bool | None = None
    units: Text | None = None
    columns: Text | None = None

    @field_validator("mapping", mode="before")
    @classmethod
    def _normalize_mapping(cls, mapping: Any) -> Any:
        """Convert each value to a list of class names, and numeric keys, which an override gives as text, to codes."""
        if not isinstance(mapping, dict):
            return mapping
        normalized = {}
        for key, value in mapping.items():
            if type(key) not in (int, str):
                raise ValueError(f"the key {key!r} is neither a class name nor an integer code; quote it")
            names = [] if value is None else value if isinstance(value, list | tuple) else [value]
            if not all(isinstance(name, str) for name in names):
                raise ValueError(f"{key} maps to {value!r}; give a class name of the model, a list of them, or null")
            normalized[int(key) if re.fullmatch(r"-?\d{1,10}", str(key)) else key] = names
        return normalized


def _validate_source(value: Any) -> Any:
    """Validate `value` as one member of the union, so that the error does not describe both."""
    if isinstance(value, SourceSettings):
        return value
    try:
        if isinstance(value, dict):
            return SourceSettings.from_values(value, "")
        return TypeAdapter(SourceWeight).validate_python(value)
    except InputError as error:
        raise ValueError(str(error).removeprefix(": ")) from error
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from error


SourceEntry = Annotated[int | SourceSettings, BeforeValidator(_validate_source)]
