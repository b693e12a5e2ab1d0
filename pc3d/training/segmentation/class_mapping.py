"""Resolves a source's `mapping` to the label of each of its codes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from pc3d.core.classes import UNLABELLED, UNLABELLED_COLOUR, ClassSet, PointClass
from pc3d.core.errors import InputError
from pc3d.datasets import Sample
from pc3d.datasets.base import remove_noise
from pc3d.datasets.segmentation import custom_classes, label_metadata
from pc3d.training.segmentation.label_sets import LabelSet, LabelSpace
from pc3d.training.segmentation.sources import Source


@dataclass(frozen=True)
class ClassMapping:
    """How the codes of one source become labels. It does not depend on other sources, so neither does the cache.

    Attributes:
        labels: the model's classes and then one member for each of `label_sets`, with the source's codes.
        ignore: the codes that become label -1, besides those that the data set ignores.
        is_resolved: False if the source's codes are the model's own, and `labels` is the model's class set.
    """

    labels: ClassSet
    ignore: tuple[int, ...]
    label_sets: tuple[LabelSet, ...] = ()
    is_resolved: bool = False


def resolve_mapping(source: Source, first_source: Source, classes: ClassSet, ignore: tuple[int, ...]) -> ClassMapping:
    """Return the mapping of `source` to the model's `classes`, which `first_source` defines.

    A code takes the first of: its entry in the mapping; the entry of its class name; none, if it is in `ignore`;
    the model's class of that name; the model's class with that code. `ignore` holds codes of `first_source`'s
    scheme, so it does not apply to a source of another scheme.
    """
    scheme, mapping = source.dataset.scheme, source.settings.mapping
    if scheme != first_source.dataset.scheme:
        ignore = ()
    model_codes = {
        code: (index,) for index, member in enumerate(classes.members) for code in member.codes.get(scheme, ())
    }
    if not mapping and model_codes and (source is first_source or source.dataset.classes or not source.has_settings):
        return ClassMapping(classes, ignore)

    code_names = _get_code_names(source)
    is_las = bool(source.label_files) and label_metadata.is_all_las(source.label_files)
    if source is not first_source and source.has_class_indices:
        model_codes, ignore = {}, ()
    elif source is not first_source and source.label_files and first_source.has_class_indices:
        model_codes = {}
    label_sets: dict[int, LabelSet] = dict(model_codes)
    label_sets |= {code: (classes.names.index(name),) for code, name in code_names.items() if name in classes.names}
    label_sets |= dict.fromkeys(ignore, ())
    key_names = (custom_classes.get_default_names(range(256), is_asprs=True) if is_las else {}) | code_names
    for key in sorted(mapping, key=lambda key: isinstance(key, int)):  # codes last, since they take precedence
        label_set = _resolve_class_names(source, key, classes)
        label_sets |= dict.fromkeys(_resolve_key(source, key, key_names), label_set)
    if source.dataset.classes:  # the codes of a user's files are checked by `check_file_codes`
        unmapped_codes = code_names.keys() - label_sets.keys() - source.dataset.ignored_codes
        if unmapped_names := dict.fromkeys(name for code, name in code_names.items() if code in unmapped_codes):
            raise _make_unmapped_error(source, f"its classes {', '.join(unmapped_names)}", classes.names)
    return _build_mapping(label_sets, classes, scheme)


def check_file_codes(source: Source, mapping: ClassMapping, samples: Iterable[Sample]) -> None:
    """Read `samples`, which are a user's files, and raise if one has a code that `mapping` lacks."""
    scheme, code_names = source.dataset.scheme, _get_code_names(source)
    mapped_codes = {code for member in mapping.labels.members for code in member.codes[scheme]}
    mapped_codes |= {UNLABELLED, *mapping.ignore, *source.dataset.ignored_codes}
    paths_by_code: dict[int, object] = {}
    for sample in samples:
        for cloud in sample.read_finite_chunks():
            for code in set(np.unique(np.asarray(remove_noise(cloud).labels)).tolist()) - mapped_codes:
                paths_by_code.setdefault(code, sample.label_source)
    if codes := sorted(paths_by_code):
        listing = ", ".join(f"{code} ({code_names[code]})" if code in code_names else str(code) for code in codes[:32])
        class_names = mapping.labels.names[: len(mapping.labels) - len(mapping.label_sets)]
        raise _make_unmapped_error(source, f"its codes {listing}, as in {paths_by_code[codes[0]]}", class_names)


def _get_code_names(source: Source) -> dict[int, str]:
    """Return the class name of each code, from the data set's classes or else from the files' headers."""
    if classes := source.dataset.classes:
        return {code: member.name for member in classes.members for code in member.codes.get(source.dataset.scheme, ())}
    code_names: dict[int, str] = {}
    for file in source.label_files:
        for code, name in file.names.items():
            if code_names.setdefault(code, name) != name:
                raise InputError(
                    f"{file.path}: its code {code} is {name!r}, but {code_names[code]!r} in another file of "
                    f"{source.recipe_key}; give the files of each model a source of their own"
                )
    return code_names


def _resolve_key(source: Source, key: int | str, code_names: dict[int, str]) -> list[int]:
    """Return the codes that the mapping's `key` denotes."""
    prefix = f"{source.recipe_key}.mapping"
    if isinstance(key, str):
        if codes := [code for code, name in code_names.items() if name == key]:
            return codes
        names = [name for code, name in code_names.items() if name != f"class {code}"]
        hint = f"{_suggest_names(key, names)}, or a code" if names else "use a code, since its files name no classes"
        raise InputError(f"{prefix}: the source has no class {key!r}; {hint}")
    if key == UNLABELLED:
        raise InputError(f"{prefix}: code {key} always means unlabelled; remove it")
    if source.dataset.classes and key not in code_names and key not in source.dataset.ignored_codes:
        raise InputError(
            f"{prefix}: {source.dataset_name} has no code {key}; {_suggest_names('', code_names.values())}"
        )
    return [key]


def _resolve_class_names(source: Source, key: int | str, classes: ClassSet) -> LabelSet:
    names = source.settings.mapping[key]
    for name in names:
        if name not in classes.names:
            raise InputError(
                f"{source.recipe_key}.mapping: {key} maps to {name!r}, which is not a class of the model; "
                f"{_suggest_names(name, classes.names)}, or null for none"
            )
    label_set = tuple(sorted({classes.names.index(name) for name in names}))
    return () if 1 < len(label_set) == len(classes) else label_set  # the set of all classes has no information


def _build_mapping(label_sets: dict[int, LabelSet], classes: ClassSet, scheme: str) -> ClassMapping:
    def get_codes(label_set: LabelSet) -> tuple[int, ...]:
        return tuple(sorted(code for code in label_sets if label_sets[code] == label_set))

    space = LabelSpace(classes.names, tuple(sorted({indices for indices in label_sets.values() if len(indices) > 1})))
    all_sets = (*((index,) for index in range(len(classes))), *space.label_sets)
    members = (
        PointClass(name, UNLABELLED_COLOUR, {scheme: get_codes(label_set)})
        for name, label_set in zip(space.names, all_sets, strict=True)
    )
    return ClassMapping(ClassSet(tuple(members)), get_codes(()), space.label_sets, is_resolved=True)


def _suggest_names(name: str, valid_names: Collection[str]) -> str:
    if matches := get_close_matches(name, valid_names, n=1, cutoff=0.8):
        return f"use {matches[0]!r}"
    return f"use one of {', '.join(dict.fromkeys(valid_names))}"


def _make_unmapped_error(source: Source, subject: str, class_names: tuple[str, ...]) -> InputError:
    return InputError(
        f"{source.recipe_key}: the model has no class for {subject}; in the source's mapping, give each a class "
        f"({', '.join(class_names)}), a list of them, or null for none"
    )
