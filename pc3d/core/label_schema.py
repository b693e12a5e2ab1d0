"""What the labels of a file mean, and which field holds the current ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from pc3d.core.cloud import NoiseCode
from pc3d.core.errors import InputError

type Scheme = Literal["asprs", "semantickitti", "semantic3d", "own", "index"]

NEVER_CLASSIFIED, UNCLASSIFIED = 0, 1  # ASPRS codes
NOISE_CLASSES = (NoiseCode.LOW, NoiseCode.HIGH)
EXPECTED_CODES = "expected ASPRS codes from 0 to 255, such as 2,9,17"


class Teacher(NamedTuple):
    """A model that made the labels of a pseudo-labelled file."""

    name: str
    licence: str


@dataclass(frozen=True)
class LabelSchema:
    """Returned by every reader, as `Reader.label_schema`.

    Attributes:
        scheme: the code system of `read_truth`: ASPRS classes, a benchmark's ids, "own" for
            custom codes, or "index" for the class indices of a result that names no classes.
        label_field: the field that `PointCloud.labels` is read from; None if there is none.
        code_field: the field that holds a result's codes besides its indices, if there is one.
            A correction to either field makes it the current one.
        class_names: the classes of a pc3d result. If there are any, `label_field` holds indices into them.
        class_codes: the code of each of those classes, if the file records them.
        is_result: whether the codes began as predictions of pc3d.
        ambiguity: why the current field cannot be determined, as an error message.
        teachers: the models that made the labels, if `pc3d pseudo-label` wrote the file.
    """

    scheme: Scheme = "own"
    label_field: str | None = None
    code_field: str | None = None
    class_names: tuple[str, ...] = ()
    class_codes: tuple[int, ...] = ()
    is_result: bool = False
    ambiguity: str | None = None
    teachers: tuple[Teacher, ...] = ()

    @property
    def code_names(self) -> dict[int, str]:
        """The file's name for each code. Empty if classes share an ASPRS code."""
        if not self.is_result:
            return {}
        names = dict(zip(self.class_codes or count(), self.class_names, strict=False))
        return names if self.scheme != "asprs" or len(names) == len(self.class_names) else {}

    def describe_labels(self) -> str:
        """Return a noun phrase for `pc3d info`."""
        if self.teachers:
            return f"class indices, model-labelled by {', '.join(teacher.name for teacher in self.teachers)}"
        if self.class_names:
            return "class indices of a pc3d result"
        return {
            "asprs": "ASPRS codes",
            "semantickitti": "SemanticKITTI ids",
            "semantic3d": "Semantic3D ids",
            "own": "the file's own codes",
            "index": "class indices of a result that names no classes",
        }[self.scheme]


class CurrentLabels(NamedTuple):
    """The (N,) labels of a selection of rows, with corrections applied.

    Attributes:
        indices: into `LabelSchema.class_names`; -1 where no single class applies.
        codes: in `LabelSchema.scheme`; -1 where a row is unlabelled. None if there are no codes.
        noise: the `NoiseCode` of each row.
    """

    indices: np.ndarray | None
    codes: np.ndarray | None
    noise: np.ndarray


def compute_noise_codes(classification: np.ndarray, withheld: np.ndarray) -> np.ndarray:
    """Return the (N,) uint8 `NoiseCode` of each row, from ASPRS codes and the withheld flags."""
    is_noise_class = (classification == NoiseCode.LOW) | (classification == NoiseCode.HIGH)
    noise = np.zeros(len(classification), np.uint8)
    noise[is_noise_class] = classification[is_noise_class]
    noise[withheld] = NoiseCode.WITHHELD
    return noise


def check_keep_classes(codes: Sequence[object], reclassify: bool) -> None:
    """Raise if `codes` are not ASPRS codes, or are passed without `reclassify`."""
    for code in codes:
        if not isinstance(code, Integral) or not 0 <= int(code) <= 255:
            raise InputError(f"--keep-classes contains {code!r}; {EXPECTED_CODES}")
    if codes and not reclassify:
        raise InputError(
            "--keep-classes needs --reclassify, without which an existing classification is kept "
            "unchanged; add --reclassify, or omit --keep-classes"
        )
