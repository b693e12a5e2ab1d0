"""The correspondence between the classes of a model and those of a benchmark."""

from pc3d.core.classes import MODEL_SPECIFIC_SCHEMES, UNLABELLED, ClassSet

_AMBIGUOUS_SCHEMES = MODEL_SPECIFIC_SCHEMES | {"asprs"}  # unrelated classes share an ASPRS code


def translate_class_codes(model_classes: ClassSet, classes: ClassSet, scheme: str) -> list[int]:
    """Return the code under `scheme` of each of `model_classes`, or -1 where `classes` has no such class.

    A model class with no code under `scheme` is matched through another scheme that both class sets use.
    """
    codes_by_foreign_code = {
        (foreign_scheme, code): member.codes[scheme][0]
        for member in classes.members
        if member.codes.get(scheme)
        for foreign_scheme in member.codes.keys() - _AMBIGUOUS_SCHEMES
        for code in member.codes[foreign_scheme]
    }
    codes = []
    for member in (classes if classes.names == model_classes.names else model_classes).members:
        keys = ((name, *scheme_codes[:1]) for name, scheme_codes in member.codes.items())
        matches = [codes_by_foreign_code[key] for key in keys if key in codes_by_foreign_code]
        codes.append((member.codes.get(scheme) or matches or [UNLABELLED])[0])
    return codes
