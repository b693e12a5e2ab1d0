"""Class sets: names, colours, and the codes that files and data sets use for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pc3d.core.errors import InputError

UNLABELLED = -1
UNLABELLED_COLOUR = (128, 128, 128)
MODEL_SPECIFIC_SCHEMES = frozenset({"own", "index"})  # equal codes in these need not denote the same class


@dataclass(frozen=True)
class PointClass:
    """One class. `codes` lists its ids under each scheme; the first is the one written."""

    name: str
    colour: tuple[int, int, int]
    codes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class ClassSet:
    """Classes in label order.

    A scheme is a data set's name, "asprs", "own" for custom codes, or "index" for the labels of
    results that have no class names.
    """

    members: tuple[PointClass, ...]

    def __len__(self) -> int:
        return len(self.members)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.members)

    def get_colours(self, labels: np.ndarray) -> np.ndarray:
        """Return the (N, 3) uint8 colours of (N,) `labels`, grey for -1."""
        table = [*(member.colour for member in self.members), UNLABELLED_COLOUR]
        return np.array(table, np.uint8)[labels]

    def get_output_codes(self, scheme: str) -> list[int]:
        """Return each class's id under `scheme`, or [] if any class has none."""
        codes = [member.codes.get(scheme, ())[:1] for member in self.members]
        return [code for (code,) in codes] if all(codes) else []

    def to_codes(self, labels: np.ndarray, scheme: str, unlabelled: int = 0) -> np.ndarray:
        """Return each label's id under `scheme`; -1 becomes `unlabelled`."""
        if not (codes := self.get_output_codes(scheme)):
            name = next(member.name for member in self.members if not member.codes.get(scheme))
            raise InputError(f"class {name!r} has no {scheme} id; write a .ply file instead")
        return np.array([*codes, unlabelled])[labels]

    def from_codes(self, codes: np.ndarray, scheme: str) -> np.ndarray:
        """Return the int32 label of each id under `scheme`, or -1 where no class has that id."""
        labels = np.full(np.shape(codes), UNLABELLED, np.int32)
        for label, member in enumerate(self.members):
            labels[np.isin(codes, member.codes.get(scheme, ()))] = label
        return labels


def _build_class(name: str, colour: str, **codes: tuple[int, ...]) -> PointClass:
    red, green, blue = bytes.fromhex(colour)
    return PointClass(name, (red, green, blue), codes)


SEMANTICKITTI = ClassSet(
    tuple(
        _build_class(name, colour, semantickitti=raw_ids, asprs=(asprs,))
        for name, colour, raw_ids, asprs in [
            ("car", "6496F5", (10, 252), 1),
            ("bicycle", "64E6F5", (11,), 1),
            ("motorcycle", "1E3C96", (15,), 1),
            ("truck", "501EB4", (18, 258), 1),
            ("other-vehicle", "0000FF", (20, 13, 16, 256, 257, 259), 1),
            ("person", "FF1E1E", (30, 254), 1),
            ("bicyclist", "FF28C8", (31, 253), 1),
            ("motorcyclist", "961E5A", (32, 255), 1),
            ("road", "FF00FF", (40, 60), 11),
            ("parking", "FF96FF", (44,), 11),
            ("sidewalk", "4B004B", (48,), 2),
            ("other-ground", "AF004B", (49,), 2),
            ("building", "FFC800", (50,), 6),
            ("fence", "FF7832", (51,), 1),
            ("vegetation", "00AF00", (70,), 5),
            ("trunk", "873C00", (71,), 5),
            ("terrain", "96F050", (72,), 2),
            ("pole", "FFF096", (80,), 1),
            ("traffic-sign", "FF0000", (81,), 1),
        ]
    )
)

_VEHICLE_IDS = (10, 11, 13, 15, 16, 18, 20, 252, 256, 257, 258, 259)
STEREO_STREET = ClassSet(
    tuple(
        _build_class(name, colour, cityscapes=cityscapes, semantickitti=raw_ids, asprs=(asprs,))
        for name, colour, cityscapes, raw_ids, asprs in [
            ("road", "FF00FF", (7, 9), (40, 44, 60), 11),
            ("sidewalk", "4B004B", (8,), (48,), 2),
            ("terrain", "96F050", (22,), (72,), 2),
            ("vegetation", "00AF00", (21,), (70, 71), 5),
            ("building", "FFC800", (11,), (50,), 6),
            ("fence", "FF7832", (13, 12, 14), (51,), 1),
            ("pole", "FFF096", (17, 18), (80,), 1),
            ("traffic-sign", "FF0000", (20,), (81,), 1),
            ("vehicle", "6496F5", tuple(range(26, 34)), _VEHICLE_IDS, 1),
            ("person", "FF1E1E", (24, 25), (30, 31, 32, 253, 254, 255), 1),
        ]
    )
)


def _build_numbered_class_set(scheme: str, first_code: int, rows: list[tuple[str, str, int]]) -> ClassSet:
    return ClassSet(
        tuple(
            _build_class(name, colour, **{scheme: (code,), "asprs": (asprs,)})
            for code, (name, colour, asprs) in enumerate(rows, first_code)
        )
    )


S3DIS = _build_numbered_class_set(
    "s3dis",
    0,
    [
        ("ceiling", "E9E56B", 6),
        ("floor", "5F9CC4", 6),
        ("wall", "B37451", 6),
        ("beam", "F19583", 6),
        ("column", "51A394", 6),
        ("window", "4DAE54", 6),
        ("door", "6C874B", 6),
        ("table", "7A7A9C", 1),
        ("chair", "DF3434", 1),
        ("sofa", "9B4FA5", 1),
        ("bookcase", "3A55B0", 1),
        ("board", "F0A030", 1),
        ("clutter", "C8C8C8", 1),
    ],
)

SEMANTIC3D = _build_numbered_class_set(
    "semantic3d",
    1,
    [
        ("man-made terrain", "FF00FF", 11),
        ("natural terrain", "96F050", 2),
        ("high vegetation", "00AF00", 5),
        ("low vegetation", "50D2A0", 3),
        ("buildings", "FFC800", 6),
        ("hard scape", "FF7832", 1),
        ("scanning artefacts", "FF1E1E", 7),
        ("cars", "6496F5", 1),
    ],
)

TORONTO3D = _build_numbered_class_set(
    "toronto3d",
    1,
    [
        ("road", "FF00FF", 11),
        ("road marking", "64E6F5", 11),
        ("natural", "00AF00", 5),
        ("building", "FFC800", 6),
        ("utility line", "FF1E1E", 14),
        ("pole", "FFF096", 1),
        ("car", "6496F5", 1),
        ("fence", "FF7832", 1),
    ],
)

PARISLILLE3D = _build_numbered_class_set(
    "parislille3d",
    1,
    [
        ("ground", "FF00FF", 2),
        ("building", "FFC800", 6),
        ("pole", "FFF096", 1),
        ("bollard", "873C00", 1),
        ("trash can", "64E6F5", 1),
        ("barrier", "FF7832", 1),
        ("pedestrian", "FF1E1E", 1),
        ("car", "6496F5", 1),
        ("natural", "00AF00", 5),
    ],
)

STANDARD_CLASS_SETS = (SEMANTICKITTI, STEREO_STREET, S3DIS, SEMANTIC3D, TORONTO3D, PARISLILLE3D)
