"""The base of every typed group of settings that is stored in a file."""

from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from pc3d.core.errors import InputError, escape_surrogates

# The upper limits are far above any useful value. They keep a small file from causing an overflow,
# an endless loop or a huge allocation.
MAX_WIDTH, MAX_LAYER_COUNT, MAX_CLASS_COUNT = 4096, 256, 4096
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]
LayerCount = Annotated[int, Field(ge=1, le=MAX_LAYER_COUNT)]
ClassCode = Annotated[int, Field(ge=-(2**31), lt=2**32)]
GridSize = Annotated[float, Field(ge=1e-6, le=1e6)]
IntensityMean = Annotated[float, Field(ge=1e-12, le=1e12)]
Factor = Annotated[float, Field(ge=0, le=1e6)]
PositiveFactor = Annotated[float, Field(gt=0, le=1e6)]
Text = Annotated[str, AfterValidator(escape_surrogates)]


class Settings(BaseModel):
    """Immutable, and strict about unknown keys, so that a misspelt one is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def from_values(cls, values: Any, source: object) -> Self:
        """Validate `values`, and raise an `InputError` that names `source` and the first invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"])) or "the top-level value"
            if first_error["type"] == "extra_forbidden":
                valid_keys = ", ".join(cls._list_sibling_keys(first_error["loc"]))
                raise InputError(f"{source}: unknown key {key}; use one of {valid_keys}") from error
            cause = (
                first_error["msg"]
                .removeprefix("Value error, ")
                .replace("valid tuple", "list, like [1, 2]")
                .replace("a valid string", "text, which for a number takes quotes")
            )
            raise InputError(f"{source}: {key} is invalid: {cause}") from error

    @classmethod
    def _list_sibling_keys(cls, location: tuple[int | str, ...]) -> list[str]:
        model: Any = cls
        for name in location[:-1]:
            field = model.model_fields.get(name)
            field_type = getattr(field, "annotation", None)
            if key := getattr(field, "discriminator", None):  # `location` then has the tag of a union member
                field_type = next(
                    member for member in get_args(field_type) if member.model_fields[key].default in location
                )
            model = field_type if hasattr(field_type, "model_fields") else model
        return list(model.model_fields)
