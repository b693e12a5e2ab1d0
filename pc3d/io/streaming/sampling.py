"""A random sample of a file of any size, with counts over all of it."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from pc3d.core.cloud import CloudSource, PointCloud
from pc3d.core.files import AnyPath
from pc3d.core.label_schema import CurrentLabels
from pc3d.io.formats import registry
from pc3d.io.formats.common.base import CloudReader
from pc3d.io.formats.common.label_decoder import StoredLabels

log = logging.getLogger("pc3d")

_CHUNK_ROWS = 1_000_000


@dataclass(frozen=True, eq=False)
class FileSample:
    """A subset of a file's rows, and statistics of all rows.

    Attributes:
        point_indices: the sorted (N,) indices of the sampled rows.
        confidence: their (N,) confidence, if the file is a result.
        point_count: the row count of the file.
        labels: the current labels of the sampled rows, with corrections applied.
        distinct_labels, label_counts: each combination of labels in the file, and its row count.
        corrected_fields: the fields of a result that were edited after pc3d wrote it.
        min_xyz, max_xyz: the (3,) bounds of all finite coordinates, in metres.
    """

    reader: CloudReader
    cloud: PointCloud
    point_indices: np.ndarray
    confidence: np.ndarray | None
    point_count: int
    labels: CurrentLabels
    distinct_labels: CurrentLabels
    label_counts: np.ndarray
    corrected_fields: tuple[str, ...]
    min_xyz: np.ndarray
    max_xyz: np.ndarray


def read_sample(
    path: AnyPath, selection: int | np.ndarray, units: str | None = None, columns: str | None = None
) -> FileSample:
    """Return the rows of `selection`, which is an approximate count of random rows, or sorted row indices."""
    reader, rng = registry.open_reader(path, units, columns), np.random.default_rng(0)
    normalizer, sampled_chunks, key_counts, row_count = reader.create_normalizer(), [], Counter[int](), 0
    decoder = reader.create_label_decoder()
    min_xyz, max_xyz = np.full(3, np.nan), np.full(3, np.nan)
    for records in reader.read_chunks(_CHUNK_ROWS):
        xyz, channels = reader.get_xyz(records), reader.get_attributes(records)
        normalizer.merge_ranges(normalizer.measure_ranges(channels))
        keys = decoder.extract_labels(records, channels, len(xyz)).pack_keys()
        key_counts.update(dict(zip(*(values.tolist() for values in np.unique_counts(keys)), strict=True)))
        if isinstance(selection, int):
            sample_count = min(len(xyz), -(-selection * len(xyz) // max(reader.point_count, 1)))
            indices = np.sort(rng.choice(len(xyz), sample_count, replace=False))
        else:
            indices = selection[slice(*selection.searchsorted([row_count, row_count + len(xyz)]))] - row_count
        if (confidence := reader.get_confidence(records)) is not None:
            channels["confidence"] = confidence
        chunk = channels | {"xyz": xyz, "label_keys": keys}
        sampled_chunks.append(
            {name: values[indices] for name, values in chunk.items()} | {"indices": indices + row_count}
        )
        xyz[np.isinf(xyz)], row_count = np.nan, row_count + len(xyz)
        min_xyz = np.fmin(min_xyz, [np.fmin.reduce(axis, initial=np.nan) for axis in xyz.T])
        max_xyz = np.fmax(max_xyz, [np.fmax.reduce(axis, initial=np.nan) for axis in xyz.T])

    sample = {name: np.concatenate([chunk[name] for chunk in sampled_chunks]) for name in sampled_chunks[0]}
    distinct_keys = np.array(sorted(key_counts), np.int64)
    distinct_labels = decoder.decode_labels(StoredLabels.unpack_keys(distinct_keys))
    key_indices = distinct_keys.searchsorted(sample["label_keys"])
    labels: Any = [None if values is None else values[key_indices] for values in distinct_labels]
    if ambiguity := reader.label_schema.ambiguity:
        log.warning("%s. The column %s is shown.", ambiguity, reader.label_schema.label_field)
    return FileSample(
        reader=reader,
        cloud=normalizer.build_cloud(sample, CloudSource(reader.path)),
        point_indices=sample["indices"],
        confidence=sample.get("confidence"),
        point_count=row_count,
        labels=CurrentLabels(*labels),
        distinct_labels=distinct_labels,
        label_counts=np.array([key_counts[key] for key in distinct_keys.tolist()], np.int64),
        corrected_fields=decoder.corrected_fields,
        min_xyz=min_xyz,
        max_xyz=max_xyz,
    )
