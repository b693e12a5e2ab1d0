"""Decoding the label fields that a file stores into its current labels."""

from typing import Any, NamedTuple

import numpy as np

from pc3d.core.classes import UNLABELLED
from pc3d.core.label_schema import NEVER_CLASSIFIED, CurrentLabels, LabelSchema
from pc3d.io.formats.common.normalization import AttributeNormalizer, Columns


class StoredLabels(NamedTuple):
    """The (N,) label fields of a selection of rows.

    Attributes:
        label: int32, from `LabelSchema.label_field`.
        code: int16, from `LabelSchema.code_field`; -1 where it is unlabelled or absent.
        noise: uint8 `NoiseCode`.
        is_kept: where `keep_classes` preserved `code`, which is thus independent of `label`.
    """

    label: np.ndarray
    code: np.ndarray
    noise: np.ndarray
    is_kept: np.ndarray

    def pack_keys(self) -> np.ndarray:
        """Return one int64 per row, so that distinct combinations can be counted."""
        keys = self.label.astype(np.int64) << 32
        keys |= (self.code.astype(np.int32) + 1) << 16 | self.noise.astype(np.int32) << 8
        return keys | self.is_kept

    @classmethod
    def unpack_keys(cls, keys: np.ndarray) -> StoredLabels:
        return cls(
            (keys >> 32).astype(np.int32),
            ((keys >> 16 & 0xFFFF) - 1).astype(np.int16),
            (keys >> 8 & 0xFF).astype(np.uint8),
            (keys & 1).astype(bool),
        )


class LabelDecoder:
    """For one pass over a file: `extract_labels` from every chunk, then `decode_labels`.

    Attributes:
        corrected_fields: the fields of a result that `decode_labels` found edited.
    """

    def __init__(self, schema: LabelSchema) -> None:
        self.schema = schema
        self.corrected_fields: tuple[str, ...] = ()

    def extract_labels(self, records: Any, channels: Columns, row_count: int) -> StoredLabels:
        schema = self.schema
        stored = records[schema.code_field] if schema.code_field else channels.get("labels")
        return StoredLabels(
            np.full(row_count, UNLABELLED, np.int32) if stored is None else AttributeNormalizer.convert_labels(stored),
            np.full(row_count, UNLABELLED, np.int16),
            channels.get("noise", np.zeros(row_count, np.uint8)),
            np.zeros(row_count, bool),
        )

    def decode_labels(self, stored: StoredLabels) -> CurrentLabels:
        """Decode each row independently, so `stored` may be any selection of the extracted rows."""
        schema, codes = self.schema, stored.label
        if schema.scheme == "asprs":
            codes = np.where(codes == NEVER_CLASSIFIED, UNLABELLED, codes)
        if not schema.class_names:
            return CurrentLabels(None, codes, stored.noise)
        is_class = (stored.label >= 0) & (stored.label < len(schema.class_names))
        indices = np.where(is_class, stored.label, UNLABELLED)
        if schema.class_codes:
            # Without a code for it, an index past the last class has no meaning.
            is_valid = is_class | (stored.label == UNLABELLED)
            class_codes = lookup_codes(schema.class_codes, indices) if is_valid.all() else None
            return CurrentLabels(indices, class_codes, stored.noise)
        return CurrentLabels(indices, codes, stored.noise)


def lookup_codes(class_codes: tuple[int, ...] | list[int], indices: np.ndarray) -> np.ndarray:
    """Return the int32 code of each class index, and -1 for -1."""
    return np.array([*class_codes, UNLABELLED], np.int32).take(indices, mode="wrap")
