"""The class set of a user's files, derived from their codes and from the headers of pc3d results.

Models of the standard class sets have no codes for the data set `folder`. Their PLY and PCD results
hold class indices, which must not be confused with the codes of other files.
"""

import colorsys
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from pc3d.core.classes import ClassSet, PointClass
from pc3d.core.errors import InputError
from pc3d.datasets.base import remove_noise
from pc3d.datasets.segmentation import label_metadata
from pc3d.datasets.segmentation.label_metadata import LabelMetadata

log = logging.getLogger("pc3d")

_ASPRS_CLASSES = {
    0: ("never classified", (200, 200, 200)),
    1: ("unclassified", (100, 150, 245)),
    2: ("ground", (170, 130, 90)),
    3: ("low vegetation", (190, 240, 120)),
    4: ("medium vegetation", (90, 200, 60)),
    5: ("high vegetation", (0, 125, 40)),
    6: ("building", (230, 70, 50)),
    7: ("low noise", (255, 0, 255)),
    9: ("water", (0, 90, 255)),
    10: ("rail", (120, 60, 160)),
    11: ("road surface", (70, 70, 70)),
    13: ("wire guard", (255, 200, 120)),
    14: ("wire conductor", (255, 230, 0)),
    15: ("transmission tower", (255, 140, 0)),
    16: ("wire connector", (255, 170, 200)),
    17: ("bridge deck", (0, 200, 200)),
    18: ("high noise", (160, 0, 90)),
}


def get_default_names(codes: Collection[int], is_asprs: bool) -> dict[int, str]:
    """Return a name for each of `codes`: the ASPRS name if `is_asprs` and there is one, else "class N"."""
    standard_classes = _ASPRS_CLASSES if is_asprs else {}
    return {code: standard_classes[code][0] if code in standard_classes else f"class {code}" for code in sorted(codes)}


def build_class_set(names: Mapping[int, str], is_asprs: bool) -> ClassSet:
    """Return a class set with one class for each distinct name. Codes that share a name are merged."""
    members = []
    for index, name in enumerate(dict.fromkeys(names[code] for code in sorted(names))):
        codes = tuple(code for code in sorted(names) if names[code] == name)
        members.append(build_point_class(name, index, codes, is_asprs))
    return ClassSet(tuple(members))


def build_point_class(name: str, index: int, codes: tuple[int, ...], is_asprs: bool) -> PointClass:
    # Hues a golden angle apart stay distinct however many classes there are.
    """Return a class with `codes`, and with the ASPRS colour of its first code or a colour derived from `index`."""
    red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(index * 0.382, 0.75, 0.95))
    colour = _ASPRS_CLASSES[codes[0]][1] if is_asprs and codes and codes[0] in _ASPRS_CLASSES else (red, green, blue)
    return PointClass(name, colour, {"own": codes} | ({"asprs": codes} if is_asprs else {}))


def collect_code_names(files: list[LabelMetadata], ignore: Collection[int]) -> dict[int, str]:
    """Return a name for each code in `files`, except noise and `ignore`.

    It is the name in a result's header, else the ASPRS name for LAS, else "class N".
    """
    codes = set[int]()
    for file in files:
        for cloud in file.sample.read_finite_chunks():
            codes.update(np.unique(np.asarray(remove_noise(cloud).labels)).tolist())
    is_las = label_metadata.is_all_las(files)
    names = get_default_names(codes - {-1, *ignore}, is_las)
    if is_las:
        _warn_about_merged_classes(files, names)
    for code in names:
        paths_by_name = {file.names[code]: file.path for file in files if code in file.names}
        if len(paths_by_name) == 1:
            (names[code],) = paths_by_name
        elif paths_by_name and not is_las:  # LAS files that disagree keep the standard name
            (name, path), (other_name, other_path), *_ = paths_by_name.items()
            raise InputError(
                f"{other_path}: its code {code} is {other_name!r}, but {name!r} in {path}; "
                "label all files with one model"
            )
    return names


def collect_classes(files: list[LabelMetadata], ignore: Collection[int]) -> ClassSet:
    """Return a class set with one class for each code in `files`, except noise and `ignore`."""
    return build_named_classes(files, collect_code_names(files, ignore))


def build_named_classes(files: list[LabelMetadata], names: Mapping[int, str]) -> ClassSet:
    """Return the class set for `names`. If `files` use a standard set's indices, its colours and codes are kept."""
    class_set = build_class_set(names, label_metadata.is_all_las(files))
    if all(file.has_unnamed_indices for file in files):
        return ClassSet(
            tuple(replace(member, codes={**member.codes, "index": member.codes["own"]}) for member in class_set.members)
        )
    if (standard_set := label_metadata.find_standard_class_set(files)) is None:
        return class_set
    standard_classes, members = dict(enumerate(standard_set.members)), []
    for member in class_set.members:
        standard_class = standard_classes.get(member.codes["own"][0], replace(member, codes={"asprs": (1,)}))
        members.append(PointClass(member.name, standard_class.colour, {**standard_class.codes, **member.codes}))
    return ClassSet(tuple(members))


def match_model_classes(files: list[LabelMetadata], model_classes: ClassSet) -> tuple[ClassSet, list[int]]:
    """Return the class set in which a model is scored on `files`, and the code in it of each model class.

    The list of codes is empty if the model has no codes for such files.
    """
    model_codes, asprs_codes = model_classes.get_output_codes("own"), model_classes.get_output_codes("asprs")
    # A model writes its ASPRS codes to LAS, so it is scored by those.
    if asprs_codes and asprs_codes != model_codes and label_metadata.is_all_las(files):
        return build_class_set(get_default_names(asprs_codes, is_asprs=True), is_asprs=True), asprs_codes
    if model_codes:
        _check_code_compatibility(files, model_classes)
        return model_classes, model_codes
    codes_by_name = {name: code for file in files for code, name in file.names.items()}
    if not codes_by_name.keys() >= set(model_classes.names):
        return model_classes, []
    members = (replace(member, codes={"own": (codes_by_name[member.name],)}) for member in model_classes.members)
    return ClassSet(tuple(members)), [codes_by_name[name] for name in model_classes.names]


def _check_code_compatibility(files: list[LabelMetadata], model_classes: ClassSet) -> None:
    """Raise if the codes of `files` evidently denote other classes than the same codes of the model."""

    def describe_codes(standard_set: ClassSet | None, is_las: bool) -> str | None:
        if is_las:
            return "are ASPRS classes"
        return f"index the classes {', '.join(standard_set.names[:3])}..." if standard_set else None

    codes, hint = model_classes.get_output_codes("own"), "score it on files like those it was trained on"
    standard_set = label_metadata.match_standard_class_set(dict(zip(codes, model_classes.names, strict=True)))
    model_description = describe_codes(standard_set, codes == model_classes.get_output_codes("asprs"))
    file_description = describe_codes(label_metadata.find_standard_class_set(files), label_metadata.is_all_las(files))
    if model_description and file_description and model_description != file_description:
        raise InputError(f"{files[0].path}: its codes {file_description}, but the model's {model_description}; {hint}")
    is_indexed = standard_set or model_classes.get_output_codes("index") or codes == list(range(len(codes)))
    codes_by_name = {member.name: member.codes["own"] for member in model_classes.members}
    for file in files:
        if file.has_unnamed_indices and not is_indexed:
            raise file.make_class_index_error("the model")
        for code, name in file.names.items():
            if code not in codes_by_name.get(name, (code,)):
                raise InputError(
                    f"{file.path}: its code for {name} is {code}, but the model's is {codes_by_name[name][0]}; {hint}"
                )


def _warn_about_merged_classes(files: list[LabelMetadata], default_names: Mapping[int, str]) -> None:
    """Warn if a LAS result renames an ASPRS class and lacks another, which it may have merged into the first."""
    for file in files:
        file_names = file.names
        renamed_codes = [
            code for code in file_names.keys() & _ASPRS_CLASSES.keys() if file_names[code] != _ASPRS_CLASSES[code][0]
        ]
        if renamed_codes and (missing_codes := default_names.keys() - file_names.keys()):
            log.warning(
                "%s calls code %d %r, and has no %s. If it merges classes, set data.names.",
                *(file.path, renamed_codes[0], file_names[renamed_codes[0]], default_names[min(missing_codes)]),
            )
            return
