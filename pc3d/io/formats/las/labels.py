"""Reading and writing labels in LAS: `classification`, the `label` dimension and noise flags."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import laspy
import numpy as np

from pc3d.core.classes import UNLABELLED
from pc3d.core.cloud import NoiseCode, PointCloud, Segmentation
from pc3d.core.errors import InputError, Pc3dError
from pc3d.core.label_schema import NEVER_CLASSIFIED, NOISE_CLASSES, UNCLASSIFIED, LabelSchema
from pc3d.io.formats import registry
from pc3d.io.formats.common.base import ClassificationStatus, CloudReader, WriteChunk, WriteRequest
from pc3d.io.formats.common.columns import (
    CLASSIFICATION,
    CONFIDENCE,
    LABEL,
    add_result_columns,
    collect_label_pairs,
    rename_input_column,
    split_fields,
)
from pc3d.io.formats.common.label_decoder import LabelDecoder
from pc3d.io.formats.common.normalization import AttributeNormalizer, Columns
from pc3d.io.formats.las.checksums import SAMPLE_DTYPE, SAMPLE_SIZE, LabelChecksums, compute_point_keys, compute_weights
from pc3d.io.formats.las.corrections import LasLabelDecoder, LasResultDecoder, compute_label_codes, mask_noise
from pc3d.io.formats.las.header import LasFileHeader
from pc3d.io.formats.las.metadata import NO_POSITION, LasMetadata

INTENSITY_MAX = 65535


class LabelReader(CloudReader):
    """The label handling of the LAS reader. The attributes are final once all rows are read.

    Attributes:
        is_classified: some point that is not noise has a code above 1, "unclassified".
        has_predicted_codes: pc3d wrote `classification`, and neither field was corrected.
        has_edited_labels: the `label` of a result may differ from what pc3d wrote.
    """

    def parse_label_metadata(self, header: LasFileHeader, dimension_names: Collection[str]) -> None:
        self.metadata = metadata = LasMetadata.from_header(header, dimension_names)
        self._checksums = LabelChecksums.from_base64(metadata.checksums) if metadata.checksums else None
        has_metadata = metadata.classes or metadata.has_label
        self._has_lost_metadata = not has_metadata and LABEL in dimension_names and CONFIDENCE in dimension_names
        self.is_classified = self.has_edited_labels = False
        self.has_predicted_codes = metadata.has_result and bool(metadata.filled_codes)

    @cached_property
    def label_schema(self) -> LabelSchema:
        schema = self.metadata.build_schema()
        # Some programs copy the extra dimensions of a result but not pc3d's VLR.
        pairs = collect_label_pairs(self, LABEL, CLASSIFICATION) if self._has_lost_metadata else set()
        if len(dict(pairs)) == len(pairs):
            return schema
        return replace(
            schema,
            ambiguity=f"{self.path}: its label and classification disagree, and it has no pc3d VLR to show which is "
            "current; remove the label dimension, or convert it with the VLRs (PDAL: --writers.las.forward=all)",
        )

    def create_label_decoder(self) -> LabelDecoder:
        decoder_type = LasResultDecoder if self.metadata.has_result else LasLabelDecoder
        return decoder_type(self.path, self.metadata)

    def inspect_labels(self, chunks: Iterable[laspy.PackedPointRecord]) -> Iterator[laspy.PackedPointRecord]:
        """Yield `chunks` unchanged, and update the attributes from each."""
        label_sum = 0
        for records in chunks:
            extra_columns = split_fields(records.array)
            if self.has_predicted_codes:
                label, code, noise, _ = self.metadata.extract_labels(records, extra_columns)
                is_predicted = compute_label_codes(self.metadata, label.clip(-1, 2**15)) == code
                self.has_predicted_codes = bool((is_predicted | (noise > 0)).all())
            if not self.is_classified:
                has_class = np.asarray(records[CLASSIFICATION]) > UNCLASSIFIED
                self.is_classified = bool(
                    has_class.any() and (has_class & (self.metadata.get_noise_codes(records, extra_columns) == 0)).any()
                )
            if self._checksums and self.metadata.has_result:
                weights = compute_weights(extra_columns.get(CONFIDENCE, np.zeros(len(records))))
                label_sum += int(weights @ AttributeNormalizer.convert_labels(extra_columns[LABEL]).astype(np.uint64))
            yield records
        if self._checksums:
            self.has_edited_labels = label_sum % 2**64 != int(self._checksums.sums[1])
        else:
            self.has_edited_labels = bool(self.metadata.filled_codes) and not self.has_predicted_codes

    def get_label_attributes(self, records: laspy.PackedPointRecord) -> Columns:
        labels = np.ascontiguousarray(records[LABEL if self.metadata.has_label else CLASSIFICATION])
        noise = self.metadata.get_noise_codes(records, split_fields(records.array))
        return {"labels": labels, "noise": noise}

    def create_normalizer(self) -> AttributeNormalizer:
        absent_if_zero = ("rgb",) if self.metadata.has_label else ("rgb", "labels")
        return AttributeNormalizer(absent_if_zero, self.metadata.intensity_top)

    def get_confidence(self, records: laspy.PackedPointRecord) -> np.ndarray | None:
        return records.array[CONFIDENCE] if CONFIDENCE in records.array.dtype.names else None


class LabelWriter:
    """The label handling of the LAS writer, for all chunks of an output file.

    Attributes:
        status: whether `classification` was written or kept; None if there is no result.
        metadata: for pc3d's VLR. Each chunk updates its checksums, which does not change its length.
    """

    def __init__(self, request: WriteRequest) -> None:
        self.request = request
        self.status: ClassificationStatus | None = None
        self.metadata = LasMetadata()
        self._row_count, self._checksums = 0, LabelChecksums()
        sample_size = min(SAMPLE_SIZE, request.point_count)
        self._sample_indices = np.arange(sample_size) * request.point_count // max(sample_size, 1)
        self._checksums.sample = np.zeros(sample_size, SAMPLE_DTYPE)

    def write_labels(self, points: laspy.PackedPointRecord, extra_columns: Columns, chunk: WriteChunk) -> None:
        """Update `metadata`, the standard fields of `points` and their extra dimensions `extra_columns`."""
        source, modified_attributes = self.request.source, self.request.modified_attributes
        self._points, self._extra_columns = points, extra_columns
        self.metadata = replace(source.metadata) if source else LasMetadata()
        self._max_code = points.point_format.dimension_by_name(CLASSIFICATION).max
        self._is_writable = source is None or not source.is_classified or source.has_predicted_codes
        if "intensity" in modified_attributes:
            self.metadata.intensity_top = INTENSITY_MAX
        if "labels" in modified_attributes:
            has_asprs_labels = chunk.result is None and getattr(chunk.cloud.source, "has_asprs_labels", False)
            self._write_cloud_labels(chunk.cloud.labels, has_asprs_labels)
        if chunk.cloud.noise is not None and (source is None or "noise" in modified_attributes):
            self._write_noise(chunk.cloud.noise)
        if chunk.result is not None:
            self._write_result(chunk.result, chunk.cloud)
            self._update_checksums()

    def _write_cloud_labels(self, labels: np.ndarray | None, has_asprs_labels: bool) -> None:
        """Store `PointCloud.labels` in the field that they were read from."""
        metadata, source = self.metadata, self.request.source
        min_label, max_label = self.request.extent.label_range
        self._is_writable = source is None or not source.is_classified
        # ASPRS codes store an unlabelled point as "never classified".
        fits_classification = min_label >= (UNLABELLED if has_asprs_labels else 0) and max_label <= self._max_code
        if labels is None and metadata.has_label:
            del self._extra_columns[LABEL]
            metadata.has_label = False
        elif labels is None or ((source or has_asprs_labels) and not metadata.has_label and fits_classification):
            self._points[CLASSIFICATION][:] = NEVER_CLASSIFIED if labels is None else labels.clip(min=NEVER_CLASSIFIED)
            metadata.filled_codes, self._is_writable = [], max_label <= UNCLASSIFIED
        else:
            if not metadata.has_label:
                rename_input_column(self._extra_columns, LABEL)
            self._extra_columns[LABEL], metadata.has_label = labels, True

    def _write_noise(self, noise: np.ndarray) -> None:
        """Store the (N,) `noise` codes. Withheld points and points of a noise class keep their code."""
        points, row_indices = self._points, np.flatnonzero(noise)
        codes, withheld = np.array(points.classification), np.array(points.withheld, bool)
        withheld[row_indices[noise[row_indices] == NoiseCode.WITHHELD]] = True
        row_indices = row_indices[~withheld[row_indices] & ~np.isin(codes[row_indices], NOISE_CLASSES)]
        # Code 18 is reserved in point formats 0-5, where 7 stands for all noise.
        is_high = (noise[row_indices] == NoiseCode.HIGH) & (points.point_format.id > 5)
        codes[row_indices] = np.where(is_high, NoiseCode.HIGH, NoiseCode.LOW)
        points[CLASSIFICATION], points["withheld"] = codes, withheld

    def _write_result(self, result: Segmentation, cloud: PointCloud) -> None:
        request, extra_columns, metadata = self.request, self._extra_columns, self.metadata
        codes = result.class_set.get_output_codes("asprs") or result.class_set.get_output_codes("own")
        are_codes_valid = codes and all(0 <= code <= self._max_code for code in codes)
        if request.reclassify and not are_codes_valid:
            raise InputError(
                f"{request.path}: its classification holds codes 0 to {self._max_code}, but the "
                "model's class codes are missing or outside that range; omit --reclassify"
            )
        # A previous result is replaced, unless its `label` holds corrections.
        add_result_columns(
            extra_columns, result, replace=bool(metadata.classes) and not request.source.has_edited_labels
        )
        if NO_POSITION in extra_columns:
            extra_columns[LABEL] = np.where(extra_columns[NO_POSITION], UNLABELLED, extra_columns[LABEL])
        is_written = are_codes_valid and (self._is_writable or request.reclassify)
        self.status = "written" if is_written else "kept"
        metadata.classes, metadata.has_label = list(result.classes), True
        metadata.class_codes, metadata.filled_codes = codes, codes if is_written else []
        metadata.kept_codes, metadata.kept_dimension = [], ""
        if is_written:
            self._write_classification(result, cloud)

    def _write_classification(self, result: Segmentation, cloud: PointCloud) -> None:
        points, extra_columns, metadata, request = self._points, self._extra_columns, self.metadata, self.request
        old_codes = np.array(points.classification, np.uint8)
        keep_classes = list(request.keep_classes) if request.reclassify else []
        if keep_classes and request.source is None and _has_code_labels(cloud):
            # There are no LAS records to copy, so the codes to keep are among the cloud's labels.
            labels = np.asarray(cloud.labels)
            old_codes = np.where(np.isin(labels, keep_classes), labels, old_codes)
            old_codes = old_codes.astype(np.uint8)
        if request.reclassify and (keep_classes or not self._is_writable):
            extra_columns[CLASSIFICATION] = old_codes
            rename_input_column(extra_columns, CLASSIFICATION)
        is_kept = np.array(points.withheld, bool)
        if cloud.noise is not None:
            is_kept |= (cloud.noise > 0) & np.isin(old_codes, NOISE_CLASSES)
        if keep_classes:
            metadata.kept_codes = keep_classes
            metadata.kept_dimension = next(name for name in extra_columns if extra_columns[name] is old_codes)
            is_kept |= np.isin(old_codes, keep_classes)
        new_codes = np.array([*metadata.filled_codes, NEVER_CLASSIFIED], np.uint8)[extra_columns[LABEL]]
        points[CLASSIFICATION] = np.where(is_kept, old_codes, new_codes)
        if result.noise is not None:
            self._write_noise(np.where(is_kept, np.uint8(0), result.noise))

    def _update_checksums(self) -> None:
        points, checksums = self._points, self._checksums
        stored = mask_noise(self.metadata.extract_labels(points, self._extra_columns))
        weights = compute_weights(self._extra_columns[CONFIDENCE])
        checksums.add_rows(weights, stored)
        first_row, self._row_count = self._row_count, self._row_count + len(weights)
        selection = slice(*self._sample_indices.searchsorted([first_row, self._row_count]))
        row_indices, sample = self._sample_indices[selection] - first_row, checksums.sample[selection]
        sample["key"] = compute_point_keys(points.array[row_indices], weights[row_indices])
        sample["label"], sample["code"] = stored.label[row_indices], stored.code[row_indices]
        self.metadata.checksums = checksums.to_base64()


def _has_code_labels(cloud: PointCloud) -> bool:
    """Return whether `cloud.labels` are class codes, as opposed to class indices or a benchmark's ids."""
    if cloud.labels is None or cloud.source is None:
        return cloud.labels is not None
    try:
        schema = registry.open_reader(cloud.source.path).label_schema
    except Pc3dError:  # the file was removed, or needs options to be read
        return True
    is_result = schema.is_result or bool(schema.class_names)
    return schema.scheme in ("asprs", "own") and not is_result
