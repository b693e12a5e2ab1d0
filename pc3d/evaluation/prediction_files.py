"""Prediction files in each benchmark's layout and codes, and submission archives."""

import json
import logging
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from pc3d.core.classes import ClassSet
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError, escape_surrogates
from pc3d.core.files import check_input_file
from pc3d.datasets import Dataset, Sample
from pc3d.datasets.segmentation import nuscenes
from pc3d.io.formats.text.table import read_all_codes
from pc3d.io.kitti import read_labels

log = logging.getLogger("pc3d")

_NUSCENES_INPUTS = {"use_camera": False, "use_lidar": True, "use_radar": False, "use_map": False, "use_external": False}


@dataclass(frozen=True)
class PredictionFormat:
    """SemanticKITTI's `.label` files, nuScenes' `_lidarseg.bin` files, or else text with one code per line."""

    dataset: Dataset
    classes: ClassSet

    def get_relative_path(self, sample: Sample) -> PurePosixPath:
        """Return the path of a sample's predictions within a directory or an archive."""
        if self._is_nuscenes:
            split, *_, token = sample.name.split("/")
            return PurePosixPath("lidarseg", split, f"{token}_lidarseg.bin")
        if not self._is_binary:
            return PurePosixPath(f"{sample.name}.labels")
        sequence, _, frame = sample.name.rpartition("/")
        return PurePosixPath("sequences", sequence, "predictions", f"{frame}.label")

    def build_metadata_files(self, samples: list[Sample]) -> dict[PurePosixPath, bytes]:
        """Return the content of the files that a submission has besides the predictions, by relative path."""
        if not self._is_nuscenes:
            return {}
        split = self.get_relative_path(samples[0]).parent.name
        return {PurePosixPath(split, "submission.json"): json.dumps({"meta": _NUSCENES_INPUTS}, indent=2).encode()}

    def encode_labels(self, labels: np.ndarray) -> bytes:
        """Return the file content for (N,) class indices, in which -1 is unlabelled."""
        is_zero_a_class = self.classes.from_codes(np.zeros(1), self.dataset.scheme)[0] >= 0
        codes = self.classes.to_codes(labels, self.dataset.scheme, -1 if is_zero_a_class else 0)
        if self._is_nuscenes:
            return _encode_nuscenes_indices(codes, fill_unlabelled=self.classes == nuscenes.NUSCENES)
        if self._is_binary:
            return codes.astype("<u4").tobytes()
        unique_codes, inverse = np.unique(codes, return_inverse=True)
        lines = np.array([b"%d\n" % code for code in unique_codes])
        return lines[inverse].tobytes().replace(b"\0", b"")

    def read_codes(self, path: Path) -> np.ndarray:
        """Return the (N,) class codes in a prediction file."""
        if self._is_nuscenes:
            return _read_nuscenes_codes(path)
        return read_labels(path) if self._is_binary else read_all_codes(path)

    @property
    def _is_nuscenes(self) -> bool:
        return self.dataset.find_samples is nuscenes.SCANS.find_samples

    @property
    def _is_binary(self) -> bool:
        return self.dataset.scheme == "semantickitti"


def _encode_nuscenes_indices(codes: np.ndarray, fill_unlabelled: bool) -> bytes:
    """Return the uint8 challenge indices of (N,) raw ids.

    The devkit rejects the index 0, so `fill_unlabelled` replaces it with the scan's most frequent index.
    """
    indices = nuscenes.NUSCENES.from_codes(codes, nuscenes.SCHEME) + 1
    if fill_unlabelled:
        indices[indices == 0] = np.bincount(indices, minlength=2)[1:].argmax() + 1
    return indices.astype(np.uint8).tobytes()


def _read_nuscenes_codes(path: Path) -> np.ndarray:
    """Return the (N,) raw ids of a file of challenge indices, with -1 for the index 0."""
    indices, classes = np.fromfile(check_input_file(path), np.uint8), nuscenes.NUSCENES
    if (max_index := indices.max(initial=0)) > len(classes):
        raise InputError(f"{path}: it contains {max_index}; write uint8 challenge indices 1-16, not raw lidarseg ids")
    return classes.to_codes(indices.astype(np.int32) - 1, nuscenes.SCHEME, -1)


class FilePredictor:
    """A predictor that reads a directory. It checks that every file exists before any is scored."""

    def __init__(self, directory: Path, file_format: PredictionFormat, samples: list[Sample]) -> None:
        self.directory, self.file_format, self.has_warned = directory, file_format, False
        if directory.is_file():
            raise InputError(f"{directory}: expected a directory, got a file; unpack an archive first")
        for sample in samples:
            if not (path := directory / file_format.get_relative_path(sample)).is_file():
                raise InputError(f"{path}: the prediction is missing; check the directory and split")

    def __call__(self, sample: Sample, cloud: PointCloud) -> np.ndarray:
        path = self.directory / self.file_format.get_relative_path(sample)
        codes = self.file_format.read_codes(path)
        if len(codes) != len(cloud):
            raise InputError(f"{path}: {len(codes):,} labels for {len(cloud):,} points; write one for each row")
        return self.map_codes_to_labels(codes, path)

    def map_codes_to_labels(self, codes: np.ndarray, path: Path) -> np.ndarray:
        """Return the class indices of (N,) `codes` from the file `path`, and warn once about an unknown code."""
        dataset = self.file_format.dataset
        labels = self.file_format.classes.from_codes(codes, dataset.scheme)
        unknown_codes = set(np.unique(codes[labels < 0]).tolist()) - dataset.ignored_codes - {-1}
        # The classes of a custom data set come from its ground truth, so another code is an ordinary error.
        if unknown_codes and dataset.classes and not self.has_warned:
            self.has_warned = True
            log.warning(
                "%s: %s is not a class code of this data set and counts as unlabelled. "
                "If these are training ids, write the raw ids instead.",
                *(path, min(unknown_codes)),
            )
        return labels


def add_to_archive(archive: zipfile.ZipFile, name: PurePosixPath, content: bytes | Iterator[bytes]) -> None:
    """Add a file, and the entries for its parent directories that SemanticKITTI's server requires."""
    if escape_surrogates(str(name)) != str(name):
        raise InputError(f"{name}: a zip entry's name must be valid UTF-8; rename the input, or write to a directory")
    for parent in reversed(name.parents[:-1]):
        if f"{parent}/" not in archive.NameToInfo:
            archive.mkdir(str(parent))
    if isinstance(content, bytes):
        archive.writestr(str(name), content)
    else:
        with archive.open(str(name), "w", force_zip64=True) as stream:
            stream.writelines(content)
