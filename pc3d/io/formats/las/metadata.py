"""pc3d's VLR in a LAS file, and the label fields interpreted by it."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from pc3d.core.classes import UNLABELLED
from pc3d.core.label_schema import NEVER_CLASSIFIED, NOISE_CLASSES, LabelSchema, compute_noise_codes
from pc3d.io.formats.common.columns import CLASSIFICATION, CONFIDENCE, LABEL
from pc3d.io.formats.common.label_decoder import StoredLabels
from pc3d.io.formats.common.normalization import AttributeNormalizer, Columns
from pc3d.io.formats.las.header import PC3D_USER_ID, LasFileHeader, Vlr

NO_POSITION = "no_position"


@dataclass
class LasMetadata:
    """The content of pc3d's VLR, which is JSON with these keys.

    Attributes:
        classes: the class names of a result.
        has_label: whether pc3d wrote the `label` dimension.
        filled_codes: the code of each class, if they were written to `classification`.
        intensity_top: the stored value of full intensity, if pc3d wrote the intensity.
        class_codes: the code of each class, written or not.
        kept_codes: the codes that were not replaced where `kept_dimension` has them.
        checksums: `LabelChecksums` in Base64.
    """

    classes: list[str] = field(default_factory=list)
    has_label: bool = False
    filled_codes: list[int] = field(default_factory=list)
    intensity_top: int | None = None
    class_codes: list[int] = field(default_factory=list)
    kept_codes: list[int] = field(default_factory=list)
    kept_dimension: str = ""
    checksums: str = ""

    @classmethod
    def from_header(cls, header: LasFileHeader, dimension_names: Collection[str]) -> LasMetadata:
        """Parse pc3d's VLR, if `header` has one. `dimension_names` are those of the extra dimensions."""
        payloads = header.find_user_payloads(PC3D_USER_ID)
        stored = dict(json.loads(payloads[0])) if payloads else {}
        metadata = cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})
        metadata._validate_fields()
        # Other programs copy unknown VLRs, yet may drop the dimension.
        metadata.has_label &= LABEL in dimension_names
        metadata.class_codes = metadata.class_codes or metadata.filled_codes
        return metadata

    def _validate_fields(self) -> None:
        """Raise ValueError if a field that was parsed from JSON has the wrong type or range."""
        is_valid = {
            "classes": _is_list_of(self.classes, str),
            "has_label": isinstance(self.has_label, bool),
            "filled_codes": _is_code_list(self.filled_codes, range(256)),
            "intensity_top": isinstance(self.intensity_top, int | None),
            "class_codes": _is_code_list(self.class_codes, range(-(2**31), 2**31)),
            "kept_codes": _is_code_list(self.kept_codes, range(256)),
            "kept_dimension": isinstance(self.kept_dimension, str),
            "checksums": isinstance(self.checksums, str),
        }
        if invalid_names := [name for name in is_valid if not is_valid[name]]:
            raise ValueError(f"pc3d's VLR has an invalid {invalid_names[0]}")

    def to_vlrs(self) -> list[Vlr]:
        """Return pc3d's VLR, or an empty list if every field has its default."""
        return [] if self == LasMetadata() else [Vlr(PC3D_USER_ID, 1, json.dumps(asdict(self)).encode(), b"Labels")]

    @property
    def has_result(self) -> bool:
        return self.has_label and bool(self.classes)

    def build_schema(self) -> LabelSchema:
        names = tuple(self.classes) if self.has_label or self.filled_codes else ()
        return LabelSchema(
            "asprs",
            label_field=LABEL if self.has_label else CLASSIFICATION,
            code_field=CLASSIFICATION if self.has_result else None,
            class_names=names,
            class_codes=tuple(self.class_codes),
            is_result=bool(self.filled_codes),
        )

    def get_noise_codes(self, points: Any, extra_columns: Columns) -> np.ndarray:
        """Return the (N,) uint8 `NoiseCode` of laspy's `points`, whose extra dimensions are `extra_columns`."""
        classification = np.asarray(points[CLASSIFICATION])
        if not set(NOISE_CLASSES).isdisjoint(self.filled_codes):
            classification = np.where(self._is_model_class(classification, extra_columns), 0, classification)
        noise = compute_noise_codes(classification, np.asarray(points["withheld"], bool))
        if NO_POSITION in extra_columns:
            noise[extra_columns[NO_POSITION] > 0] = 0
        return noise

    def extract_labels(self, points: Any, extra_columns: Columns) -> StoredLabels:
        """Return the label fields of `points`. `code` is the classification, with -1 for "never classified"."""
        classification = np.asarray(points[CLASSIFICATION])
        is_unlabelled = classification == NEVER_CLASSIFIED
        if self.has_class_zero:
            is_unlabelled &= ~self._is_model_class(classification, extra_columns)
        code = np.where(is_unlabelled, np.int16(UNLABELLED), classification.astype(np.int16))
        is_kept = np.zeros(len(code), bool)
        if self.kept_dimension in extra_columns:
            is_kept = np.isin(extra_columns[self.kept_dimension], self.kept_codes)
        label = AttributeNormalizer.convert_labels(extra_columns[LABEL]) if self.has_label else code.astype(np.int32)
        return StoredLabels(label, code, self.get_noise_codes(points, extra_columns), is_kept)

    @property
    def has_class_zero(self) -> bool:
        """Whether code 0 is a class of the model, and not ASPRS's class of that number."""
        names = dict(zip(self.filled_codes, self.classes, strict=False))
        return names.get(NEVER_CLASSIFIED, "never classified") != "never classified"

    def _is_model_class(self, classification: np.ndarray, extra_columns: Columns) -> np.ndarray:
        """Return where the code is a prediction. Rows excluded from inference have label -1 and confidence 0."""
        is_predicted: Any = True
        if self.has_label:
            is_predicted = extra_columns[LABEL] != UNLABELLED
        elif CONFIDENCE in extra_columns:
            is_predicted = extra_columns[CONFIDENCE] > 0
        return np.isin(classification, self.filled_codes) & is_predicted


def _is_list_of(values: object, element_type: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, element_type) for value in values)


def _is_code_list(codes: list[int], valid_codes: range) -> bool:
    return _is_list_of(codes, int) and all(code in valid_codes for code in codes)
