"""Checksums of the labels that pc3d wrote to a LAS file, which show the field that was edited later.

Each checksum is a sum over points, weighted by a hash of the point's confidence, so it does not
depend on their order. If points were removed or added, a sample of the points is compared instead.
"""

import base64
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pc3d.io.formats.common.label_decoder import StoredLabels

SAMPLE_SIZE = 1024
SAMPLE_DTYPE = np.dtype([("key", "<u8"), ("label", "<i2"), ("code", "<i2")])
_CHECKSUM_STRUCT = struct.Struct("<4Q")


@dataclass
class LabelChecksums:
    """Weighted sums modulo 2**64, and a sample of the points.

    Attributes:
        sums: (4,) uint64 sums of the weights, and weighted sums of `label`, `code` and the kept rows' `label`.
        sample: up to `SAMPLE_SIZE` records of `SAMPLE_DTYPE`.
    """

    sums: np.ndarray = field(default_factory=lambda: np.zeros(4, np.uint64))
    sample: np.ndarray = field(default_factory=lambda: np.zeros(0, SAMPLE_DTYPE))

    def add_rows(self, weights: np.ndarray, stored: StoredLabels) -> None:
        label, code = stored.label.astype(np.uint64), stored.code.astype(np.uint64)
        is_kept = stored.is_kept
        sums = [weights.sum(), weights @ label, weights @ code, weights[is_kept] @ label[is_kept]]
        self.sums += np.array(sums, np.uint64)

    def to_base64(self) -> str:
        return base64.b64encode(_CHECKSUM_STRUCT.pack(*self.sums.tolist()) + self.sample.tobytes()).decode()

    @classmethod
    def from_base64(cls, text: str) -> LabelChecksums:
        data = base64.b64decode(text)
        sample = np.frombuffer(data, SAMPLE_DTYPE, offset=_CHECKSUM_STRUCT.size)
        return cls(np.array(_CHECKSUM_STRUCT.unpack_from(data), np.uint64), np.sort(sample, order="key"))


def compute_weights(confidence: np.ndarray) -> np.ndarray:
    """Return an odd uint64 hash of each point's confidence, with shape (N,)."""
    bits = np.ascontiguousarray(confidence, np.float32).view(np.uint32)
    return _mix_bits(bits.astype(np.uint64) + np.uint64(1)) | np.uint64(1)


def compute_point_keys(points: Any, weights: np.ndarray) -> np.ndarray:
    """Return (N,) uint64 hashes that identify points by their stored coordinates and `weights`."""
    keys = weights
    for axis in "XYZ":
        keys = _mix_bits(keys + points[axis].astype(np.uint64))
    return keys


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Multiply and xor-shift `values` in place, with the constants of SplitMix64."""
    for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        values *= np.uint64(multiplier)
        values ^= values >> np.uint64(31)
    return values
