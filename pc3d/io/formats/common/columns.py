"""Shared by the formats with named columns: mapping columns to attributes, and adding result columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from pc3d.core.attributes import ATTRIBUTES
from pc3d.core.classes import UNLABELLED
from pc3d.core.cloud import NoiseCode, Segmentation
from pc3d.core.label_schema import NEVER_CLASSIFIED, UNCLASSIFIED, LabelSchema, Teacher, compute_noise_codes
from pc3d.io.formats.common import sidecars
from pc3d.io.formats.common.base import CloudReader, WriteChunk, WriteRequest
from pc3d.io.formats.common.normalization import AttributeNormalizer, Columns

LABEL, CONFIDENCE, CLASSIFICATION = "label", "confidence", "classification"
NOISE_CODE = "noise_code"
COLUMN_ALIASES = {name: attribute.column_aliases for name, attribute in ATTRIBUTES.items() if attribute.column_aliases}
_CLASS_COMMENT = b"pc3d class "
_CODES_COMMENT = b"pc3d codes"
_COLOUR_COMMENT = b"pc3d colours show the classes"
_TEACHER_COMMENT, _LICENCE_SEPARATOR = b"pc3d model-labelled by ", b"; licence: "
_CHUNK_ROWS = 400_000
# As PDAL, LAStools, laspy and CloudCompare name them, in lower case and without separators.
_LAS_FIELDS = frozenset(
    {"returnnumber", "numberofreturns", "scanangle", "scananglerank", "scandirectionflag"}
    | {"edgeofflightline", "userdata", "pointsourceid", "gpstime", "withheld", "withheldflag"}
)


class TableReader(CloudReader):
    """A reader whose records are `Columns`.

    Attributes:
        comments: the comments in the header.
        skipped_columns: the names of the file's columns that the records do not hold.
    """

    comments: Sequence[bytes] = ()
    skipped_columns: Sequence[str] = ()

    def get_stored_axes(self, records: Columns) -> list[np.ndarray]:
        return [records[name] for name in find_columns(_list_numeric_columns(records), "xyz")]

    def get_attributes(self, records: Columns) -> Columns:
        attribute_names = [name for name in COLUMN_ALIASES if name not in ("xyz", "rgb")]
        channels = _select_channels(records, attribute_names) | self._get_noise_channel(records)
        # Class colours are not measurements, and must not become the input of a model.
        return channels if _COLOUR_COMMENT in self.comments else channels | self.get_colour_columns(records)

    def get_colour_columns(self, records: Columns) -> Columns:
        return _select_channels(records, ["rgb"])

    def get_confidence(self, records: Columns) -> np.ndarray | None:
        name = map_normalized_names(_list_numeric_columns(records)).get(CONFIDENCE)
        return None if name is None else records[name]

    @cached_property
    def label_schema(self) -> LabelSchema:
        if sidecar_path := sidecars.find_label_sidecar(self.path):
            return LabelSchema(sidecars.get_code_scheme(sidecar_path), sidecar_path.name)
        names = _list_numeric_columns(self.peek_records())
        label_field = next(iter(find_columns(names, "labels")), None)
        code_field, _ = find_las_columns(names, self.skipped_columns)
        matches = (re.fullmatch(_CLASS_COMMENT + rb"\d+ (.*)", comment) for comment in self.comments)
        class_names = [match[1].decode("unicode_escape", "backslashreplace") for match in matches if match]
        if class_names:
            codes = next((comment for comment in self.comments if comment.startswith(_CODES_COMMENT)), b"")
            class_codes = tuple(map(int, re.findall(rb" (-?\d{1,9})", codes)))
            teachers = _parse_teachers(self.comments)
            return LabelSchema("own", label_field, None, tuple(class_names), class_codes, True, teachers=teachers)
        if {LABEL, CONFIDENCE} <= map_normalized_names(names).keys():
            schema = LabelSchema("index", label_field, is_result=True)
            return self._compare_label_columns(schema, code_field) if code_field else schema
        is_asprs = code_field is not None and label_field == code_field
        return LabelSchema("asprs" if is_asprs else "own", label_field)

    def _compare_label_columns(self, schema: LabelSchema, code_field: str) -> LabelSchema:
        """Return the schema of a table that another program converted from a LAS result."""
        pairs = collect_label_pairs(self, str(schema.label_field), code_field)
        if all(code == UNCLASSIFIED for _, code in pairs):
            return schema
        if len(dict(pairs)) == len(pairs):
            return replace(schema, scheme="asprs", code_field=code_field)
        return replace(
            schema,
            ambiguity=f"{self.path}: its columns {schema.label_field} and {code_field} disagree, "
            "and a table does not record which is current; remove the other column, or correct "
            "the LAS file",
        )

    def _get_noise_channel(self, records: Columns) -> Columns:
        names = _list_numeric_columns(records)
        if NOISE_CODE in names:
            return {
                "noise": np.where(np.isin(records[NOISE_CODE], list(NoiseCode)), records[NOISE_CODE], 0).astype(
                    np.uint8
                )
            }
        fields = find_las_columns(names, self.skipped_columns)
        if not (field := fields[0] or fields[1]):
            return {}
        zeros = np.zeros(len(records[field]), np.uint8)
        codes, withheld = (records[name] if name else zeros for name in fields)
        return {"noise": compute_noise_codes(codes, withheld > 0)}


def collect_label_pairs(reader: CloudReader, label_field: str, code_field: str) -> set[tuple[int, int]]:
    """Return the distinct (label, code) pairs of a LAS result that has lost pc3d's VLR, except at noise points.

    The two fields agree if every label has a single code.
    """
    pairs = set[tuple[int, int]]()
    for records in reader.read_chunks(_CHUNK_ROWS):
        labels, codes = (
            AttributeNormalizer.convert_labels(np.asarray(records[name])) for name in (label_field, code_field)
        )
        has_class = (reader.get_attributes(records)["noise"] == 0) & (codes > NEVER_CLASSIFIED) & (labels != UNLABELLED)
        keys = np.unique(labels[has_class].astype(np.int64) << 32 | codes[has_class])
        pairs.update(divmod(key, 2**32) for key in keys.tolist())
    return pairs


def _parse_teachers(comments: Iterable[bytes]) -> tuple[Teacher, ...]:
    matches = (re.fullmatch(_TEACHER_COMMENT + rb"(.*?)%b(.*)" % _LICENCE_SEPARATOR, comment) for comment in comments)
    return tuple(
        Teacher(*(text.decode("unicode_escape", "backslashreplace") for text in match.groups()))
        for match in matches
        if match
    )


def has_class_comments(reader: CloudReader | None) -> bool:
    """Return whether the header comments of `reader` name the classes of a pc3d result."""
    return any(comment.startswith(_CLASS_COMMENT) for comment in getattr(reader, "comments", ()))


def find_las_columns(names: Iterable[str], skipped_columns: Iterable[str] = ()) -> tuple[str | None, str | None]:
    """Return the columns of ASPRS codes and withheld flags, if other LAS fields indicate a LAS export."""
    original_names = map_normalized_names(names)
    all_names = (*original_names, *map_normalized_names(skipped_columns))
    if not any(name.replace("_", "") in _LAS_FIELDS for name in all_names):
        return None, None
    return original_names.get(CLASSIFICATION), original_names.get("withheld") or original_names.get("withheld_flag")


def find_columns(names: Iterable[str], attribute: str) -> list[str]:
    """Return those of `names` that hold `attribute`, in channel order, or []."""
    original_names = map_normalized_names(names)
    for alias in map(str.split, COLUMN_ALIASES[attribute]):
        if all(name in original_names for name in alias):
            return [original_names[name] for name in alias]
    return []


def map_channel_columns(names: Sequence[str], attribute_names: Iterable[str]) -> dict[str, str]:
    """Return the column of each channel of the attributes that the columns `names` hold."""
    return {
        channel: column
        for attribute in attribute_names
        for channel, column in zip(ATTRIBUTES[attribute].channel_names, find_columns(names, attribute), strict=False)
    }


def _select_channels(records: Columns, attribute_names: Iterable[str]) -> Columns:
    return {
        channel: records[name]
        for channel, name in map_channel_columns(_list_numeric_columns(records), attribute_names).items()
    }


def map_normalized_names(names: Iterable[str]) -> dict[str, str]:
    """Return `names` keyed by their snake case form, with and without CloudCompare's prefix "scalar_"."""
    original_names = {name.lower().replace(" ", "_"): name for name in names}
    return {normalized.removeprefix("scalar_"): name for normalized, name in original_names.items()} | original_names


def split_fields(table: np.ndarray) -> Columns:
    """Return the fields of a structured array."""
    return {name: table[name] for name in table.dtype.names or ()}


def pack_fields(columns: Columns) -> np.ndarray:
    """Return `columns` as a packed, little-endian structured array."""
    fields = [(name, values.dtype.newbyteorder("<"), values.shape[1:]) for name, values in columns.items()]
    table = np.empty(len(next(iter(columns.values()))), fields)
    for name, values in columns.items():
        table[name] = values
    return table


def build_output_columns(
    request: WriteRequest, chunk: WriteChunk, columns: Columns | None, add_class_colours: bool = False
) -> Columns:
    """Return the source's columns with the cloud's edits and the result.

    With `add_class_colours`, a cloud that has no colour gets that of its classes.
    """
    columns = dict(columns or {})
    for attribute in COLUMN_ALIASES:
        if attribute in request.modified_attributes:
            values = getattr(chunk.cloud, attribute)
            if attribute == "xyz" and request.source and (request.source.metres_per_unit != 1).any():
                values = values / request.source.metres_per_unit
            elif attribute == "xyz" and request.extent.float32_error == 0:
                values = values.astype(np.float32)
            set_attribute_columns(columns, attribute, values)
    if "noise" in request.modified_attributes:
        columns.pop(NOISE_CODE, None)
        if chunk.cloud.noise is not None and chunk.result is None:  # a result marks noise with label -1
            columns[NOISE_CODE] = chunk.cloud.noise
    if chunk.result is not None:
        add_result_columns(columns, chunk.result, replace=has_class_comments(request.source))
        if add_class_colours and chunk.cloud.rgb is None:
            set_attribute_columns(columns, "rgb", chunk.result.class_set.get_colours(chunk.result.labels))
    return columns


def build_output_comments(request: WriteRequest, has_class_colours: bool) -> list[bytes]:
    """Return the source's comments, with those that pc3d writes updated."""
    comments = list(getattr(request.source, "comments", ()))
    if "rgb" in request.modified_attributes:
        comments = [comment for comment in comments if comment != _COLOUR_COMMENT]
    if request.class_set is None:
        return comments
    prefixes = _CLASS_COMMENT, _CODES_COMMENT, _COLOUR_COMMENT, _TEACHER_COMMENT
    comments = [comment for comment in comments if not comment.startswith(prefixes)]
    for label, name in enumerate(request.class_set.names):
        comments.append(b"%b%d %b" % (_CLASS_COMMENT, label, name.encode("unicode_escape")))
    if codes := request.class_set.get_output_codes("own"):
        comments.append(b" ".join([_CODES_COMMENT, *(b"%d" % code for code in codes)]))
    for teacher in request.teachers:
        comments.append(_TEACHER_COMMENT + _LICENCE_SEPARATOR.join(text.encode("unicode_escape") for text in teacher))
    return comments + [_COLOUR_COMMENT] * has_class_colours


def add_result_columns(columns: Columns, result: Segmentation, replace: bool) -> None:
    """Add the label and confidence. Existing ones are overwritten with `replace`, and otherwise renamed."""
    for name, values in (
        (LABEL, np.asarray(result.labels, np.int32)),
        (CONFIDENCE, np.asarray(result.confidence, np.float32)),
    ):
        if not replace:
            rename_input_column(columns, name)
        columns[name] = values


def set_attribute_columns(columns: Columns, attribute: str, values: np.ndarray | None) -> None:
    """Store an attribute in the columns that held it; None removes them."""
    names = find_columns(columns, attribute)
    if values is None:
        for name in names:
            del columns[name]
        return
    names = names or COLUMN_ALIASES[attribute][0].split()
    columns.update(zip(names, values.reshape(len(values), len(names)).T, strict=True))


def rename_input_column(columns: dict[str, Any], name: str) -> None:
    """Rename the input's column `name`, in any letter case, to `input_<name>`, keeping its index."""
    candidates = (f"input_{name}" + (f"_{index}" if index > 1 else "") for index in count(1))
    existing_names = set(columns)
    for old_name in list(columns):
        new_name = (
            next(candidate for candidate in candidates if candidate not in existing_names)
            if old_name.lower() == name
            else old_name
        )
        columns[new_name] = columns.pop(old_name)


def _list_numeric_columns(columns: Columns) -> list[str]:
    """Return the names of the columns with one number per row."""
    return [name for name, values in columns.items() if values.dtype.kind in "fiub" and values.ndim == 1]
