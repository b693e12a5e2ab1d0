"""Which classes of two models denote the same thing, so that their predictions can be compared."""

import re
from itertools import product

import numpy as np

from pc3d.core.classes import MODEL_SPECIFIC_SCHEMES, ClassSet, PointClass
from pc3d.core.label_schema import NEVER_CLASSIFIED, UNCLASSIFIED

_SYNONYMS = {"pedestrian": "person"}
_ASPRS_GROUND, _ASPRS_ROAD_SURFACE = 2, 11


def match_classes(classes: ClassSet, other_classes: ClassSet, use_asprs: bool = True) -> np.ndarray:
    """Return the (len(classes), len(other_classes)) mask of the pairs that count as agreement.

    Classes match by name. A class whose name the other set lacks matches a synonym, and those that share one
    of its codes in a data set. If the sets have no data set in common and `use_asprs` is true, the ASPRS code is used.
    """
    names, other_names = ([_normalize_name(name) for name in each.names] for each in (classes, other_classes))
    name_mask = np.equal.outer(names, other_names)
    schemes = (_list_schemes(classes) & _list_schemes(other_classes)) - MODEL_SPECIFIC_SCHEMES
    fallback_mask = np.equal.outer(*([_SYNONYMS.get(name, name) for name in each] for each in (names, other_names)))
    for scheme in schemes - {"asprs"} or (schemes if use_asprs else ()):
        for (row, member), (column, other) in product(enumerate(classes.members), enumerate(other_classes.members)):
            fallback_mask[row, column] |= bool(_normalize_codes(member, scheme) & _normalize_codes(other, scheme))
    return name_mask | (fallback_mask & ~np.outer(name_mask.any(axis=1), name_mask.any(axis=0)))


def _normalize_codes(member: PointClass, scheme: str) -> set[int]:
    """Return the codes to compare. Road surface becomes ground, since class sets divide the two differently."""
    codes = set(member.codes.get(scheme, ()))
    if scheme != "asprs":
        return codes
    return {_ASPRS_GROUND if code == _ASPRS_ROAD_SURFACE else code for code in codes - {NEVER_CLASSIFIED, UNCLASSIFIED}}


def _list_schemes(classes: ClassSet) -> set[str]:
    return {scheme for member in classes.members for scheme in member.codes}


def _normalize_name(name: str) -> str:
    """Return `name` without letter case, separators and a plural s."""
    return re.sub(r"[\s_-]", "", name.casefold()).removesuffix("s")
