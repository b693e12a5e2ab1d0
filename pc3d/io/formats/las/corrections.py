"""The current labels of a LAS result, whose `label` or `classification` may have been edited."""

import logging
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pc3d.core.classes import UNLABELLED
from pc3d.core.errors import InputError
from pc3d.core.label_schema import NEVER_CLASSIFIED, NOISE_CLASSES, UNCLASSIFIED, CurrentLabels
from pc3d.io.formats.common.columns import CLASSIFICATION, CONFIDENCE, LABEL, split_fields
from pc3d.io.formats.common.label_decoder import LabelDecoder, StoredLabels, lookup_codes
from pc3d.io.formats.common.normalization import Columns
from pc3d.io.formats.las.checksums import LabelChecksums, compute_point_keys, compute_weights
from pc3d.io.formats.las.metadata import LasMetadata

log = logging.getLogger("pc3d")

_MAX_MISMATCH_GROUPS = 20  # every subset of the groups is tried
_FILTER_BITS = 20


def mask_noise(stored: StoredLabels) -> StoredLabels:
    """Return `stored` with code -1 at noise points, so that their code agrees with label -1."""
    return stored._replace(code=np.where(stored.noise, np.int16(UNLABELLED), stored.code))


def compute_label_codes(metadata: LasMetadata, labels: np.ndarray) -> np.ndarray:
    """Return the int32 classification code of each class index in `labels`, and -1 for -1."""
    codes = metadata.class_codes
    if metadata.filled_codes and not metadata.has_class_zero:
        codes = [UNLABELLED if code == NEVER_CLASSIFIED else code for code in codes]
    return lookup_codes(codes, labels)


class LasLabelDecoder(LabelDecoder):
    """Decodes the labels of a LAS file that has a single label field."""

    def __init__(self, path: Path, metadata: LasMetadata) -> None:
        super().__init__(metadata.build_schema())
        self.path, self.metadata = path, metadata

    def extract_labels(self, records: Any, channels: Columns, row_count: int) -> StoredLabels:
        return self.metadata.extract_labels(records, split_fields(records.array))

    def decode_labels(self, stored: StoredLabels) -> CurrentLabels:
        if self.metadata.has_label:
            return super().decode_labels(stored)
        return self._decode_classification(stored)

    def _decode_classification(self, stored: StoredLabels) -> CurrentLabels:
        """Map codes to class indices. A code that several classes share gets index -1."""
        codes, indices = stored.code.astype(np.int32), np.full(257, UNLABELLED, np.int32)
        class_codes = self.metadata.filled_codes
        for index, code in enumerate(class_codes):
            if class_codes.count(code) == 1:
                indices[code] = index
        if not set(NOISE_CLASSES).isdisjoint(class_codes):
            # Noise is not the model's class of the same code.
            codes[stored.noise > 0] = UNLABELLED
        return CurrentLabels(indices[codes], codes, stored.noise)


class LasResultDecoder(LasLabelDecoder):
    """Decodes a pc3d result, and determines by its checksums which label field was corrected.

    A mismatch group is the set of rows that share a label and a code other than that label's code.
    """

    def __init__(self, path: Path, metadata: LasMetadata) -> None:
        super().__init__(path, metadata)
        self._original = LabelChecksums.from_base64(metadata.checksums) if metadata.checksums else None
        self._current = LabelChecksums()
        self._group_weights, self._group_sizes = Counter[int](), Counter[int]()
        self._sample_edits = np.zeros(3, bool)  # of `label`, `code` and kept rows' `label`
        self._max_code = UNLABELLED

    def extract_labels(self, records: Any, channels: Columns, row_count: int) -> StoredLabels:
        stored = super().extract_labels(records, channels, row_count)
        masked, class_count = mask_noise(stored), len(self.metadata.classes)
        if len(invalid_labels := stored.label[(stored.label < UNLABELLED) | (stored.label >= class_count)]):
            raise InputError(
                f"{self.path}: label {invalid_labels[0]} is not an index of its {class_count} classes; "
                f"use -1 to {class_count - 1} in label, or put the code in classification"
            )
        self._max_code = max(self._max_code, masked.code.max(initial=UNLABELLED))
        has_confidence = CONFIDENCE in records.array.dtype.names
        confidence = records.array[CONFIDENCE] if has_confidence else np.zeros(row_count)
        weights = compute_weights(confidence)
        self._current.add_rows(weights, masked)
        self._compare_sample(records, weights, masked)
        row_indices = np.flatnonzero(self._find_mismatches(masked))
        groups, inverse, sizes = np.unique(
            _compute_group_ids(masked)[row_indices], return_inverse=True, return_counts=True
        )
        sums = np.zeros(len(groups), np.uint64)
        np.add.at(sums, inverse, weights[row_indices])
        self._group_weights.update(dict(zip(groups.tolist(), sums.tolist(), strict=True)))
        self._group_sizes.update(dict(zip(groups.tolist(), sizes.tolist(), strict=True)))
        return stored

    def decode_labels(self, stored: StoredLabels) -> CurrentLabels:
        if not self.metadata.filled_codes:
            return self._decode_kept_classification(stored)
        masked = mask_noise(stored)
        uses_label = np.isin(_compute_group_ids(masked), self._label_groups) & ~stored.is_kept
        label_codes = compute_label_codes(self.metadata, stored.label)
        uses_label |= label_codes == masked.code
        # Noise keeps its code unless a correction assigned it a class.
        uses_label &= (label_codes != UNLABELLED) | (stored.noise == 0)
        indices, codes, noise = self._decode_classification(stored)
        assert indices is not None and codes is not None
        return CurrentLabels(
            np.where(uses_label, stored.label, indices),
            np.where(uses_label, label_codes, codes),
            np.where(uses_label, np.uint8(0), noise),
        )

    def _decode_kept_classification(self, stored: StoredLabels) -> CurrentLabels:
        """Decode independent fields. If neither is edited, `label` is displayed and the codes are ground truth."""
        is_label_edited, is_code_edited, _ = self._edit_flags
        self.corrected_fields = (LABEL,) * is_label_edited + (CLASSIFICATION,) * is_code_edited
        class_codes, codes = self.metadata.class_codes, stored.code.astype(np.int32)
        if is_label_edited and is_code_edited and (self._group_sizes or not class_codes):
            raise self._make_conflict_error()
        if is_code_edited and not is_label_edited:
            return CurrentLabels(None, codes, stored.noise)
        noise = np.where(stored.label == UNLABELLED, stored.noise, np.uint8(0))
        if not is_label_edited and self._max_code > UNCLASSIFIED:
            if self._original is None:
                log.warning(
                    "%s: no checksum shows whether label was corrected, so its classification is the ground truth.",
                    self.path,
                )
            return CurrentLabels(stored.label, codes, stored.noise)
        if not class_codes:
            return CurrentLabels(stored.label, None, noise)
        label_codes = compute_label_codes(self.metadata, stored.label)
        return CurrentLabels(stored.label, label_codes, noise if is_label_edited else stored.noise)

    @cached_property
    def _has_same_points(self) -> bool:
        return self._original is not None and self._original.sums[0] == self._current.sums[0]

    @cached_property
    def _edit_flags(self) -> list[bool]:
        """Whether `label`, `classification` and the kept rows' `label` each have a detected edit."""
        if self._original is not None and self._has_same_points:
            return (self._original.sums != self._current.sums)[1:].tolist()
        return self._sample_edits.tolist()

    @cached_property
    def _label_groups(self) -> list[int]:
        """The mismatch groups in which `label` was corrected; in the others, `classification` was."""
        is_label_edited, is_code_edited, is_kept_label_edited = self._edit_flags
        groups, known_codes = list(self._group_sizes), {*self.metadata.class_codes, UNLABELLED}
        if not self._has_same_points:
            is_code_edited |= any(_split_group_id(group)[1] not in known_codes for group in groups)
            if groups and not (is_label_edited or is_code_edited):
                log.warning(
                    "%s: label and classification differ at %d points, and no checksum shows "
                    "which was corrected, so classification is used.",
                    *(self.path, self._group_sizes.total()),
                )
        self.corrected_fields = (LABEL,) * is_label_edited + (CLASSIFICATION,) * is_code_edited
        if is_label_edited and is_kept_label_edited:
            raise InputError(
                f"{self.path}: label was edited at points whose classification --keep-classes "
                "preserved; make those corrections in classification, and remove label"
            )
        if not (groups and is_label_edited):
            return []
        return self._separate_groups(groups) if is_code_edited else groups

    def _separate_groups(self, groups: list[int]) -> list[int]:
        """Both fields were edited: find the groups whose reversal restores the code checksum."""
        if not (self._original and self._has_same_points) or len(groups) > _MAX_MISMATCH_GROUPS:
            raise self._make_conflict_error()
        checksums = self._current.sums[2:3]
        for group in groups:
            label, code = _split_group_id(group)
            label_code = int(compute_label_codes(self.metadata, np.array(label)))
            delta = self._group_weights[group] * (label_code - code) % 2**64
            checksums = np.concatenate([checksums, checksums + np.uint64(delta)])
        if len(subsets := np.flatnonzero(checksums == self._original.sums[2])) != 1:
            raise self._make_conflict_error()
        return [group for bit, group in enumerate(groups) if not subsets[0] >> bit & 1]

    def _find_mismatches(self, masked: StoredLabels) -> np.ndarray:
        return (compute_label_codes(self.metadata, masked.label) != masked.code) & ~masked.is_kept

    def _compare_sample(self, records: Any, weights: np.ndarray, masked: StoredLabels) -> None:
        if self._original is None or not len(sample := self._original.sample):
            return
        keys, shift = compute_point_keys(records.array, weights), np.uint64(64 - _FILTER_BITS)
        is_candidate = np.zeros(2**_FILTER_BITS, bool)  # a lookup is faster than a search
        is_candidate[sample["key"] >> shift] = True
        row_indices = np.flatnonzero(is_candidate[(keys >> shift).view(np.int64)])
        original = sample[sample["key"].searchsorted(keys[row_indices]).clip(max=len(sample) - 1)]
        # Coincident points share a key, yet a surveyor may have classified them differently.
        is_match = original["key"] == keys[row_indices]
        row_indices, original = row_indices[is_match], original[is_match]
        is_label_edited = original["label"] != masked.label[row_indices]
        is_code_edited = original["code"] != masked.code[row_indices]
        is_code_edited &= ~np.isin(original["key"], original["key"][~is_code_edited])
        edits = is_label_edited, is_code_edited, is_label_edited & masked.is_kept[row_indices]
        self._sample_edits |= [is_edited.any() for is_edited in edits]

    def _make_conflict_error(self) -> InputError:
        return InputError(
            f"{self.path}: label and classification were both corrected, and conflict at "
            f"{self._group_sizes.total():,} points; make them agree, or remove the label dimension "
            "to use classification"
        )


def _compute_group_ids(masked: StoredLabels) -> np.ndarray:
    return (masked.label + 1) * 257 + (masked.code + 1)


def _split_group_id(group: int) -> tuple[int, int]:
    label, code = divmod(group, 257)
    return label - 1, code - 1
