"""The text of calibration files, parsed into entries that are validated on access."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, build_access_error, check_input_file
from pc3d.core.yaml_loading import load_yaml
from pc3d.stereo.cameras.camera_model import ImageSize
from pc3d.stereo.io.images import check_image_size

MAX_CALIBRATION_BYTES = 1_000_000
_CONFLICT = object()
_BASE64_PREFIX, _BASE64_HEADER_BYTES = "$base64$", 24
# What OpenCV's FileStorage writes or accepts, and the standard YAML for it. JSON is YAML too.
_YAML_SUBSTITUTIONS = {
    r"^(%YAML|[ ]*//).*": "",
    r"^\.\.\.\n---": "\n",  # precedes appended entries
    r"!!binary \|": _BASE64_PREFIX,
    r"!![\w/-]+": "",
    r"^([ ]*[A-Za-z][\w.]*):(?=\S)": r"\1: ",
    r"\\'": "'",
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    text: str

    @classmethod
    def from_path(cls, path: AnyPath, max_bytes: int = MAX_CALIBRATION_BYTES) -> Self:
        path = check_input_file(path)
        if path.stat().st_size > max_bytes:
            raise InputError(
                f"{path}: larger than the limit of {max_bytes:,} bytes; check that this is the intended file"
            )
        try:
            return cls(path, path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: not UTF-8 text; check the path, or save it as UTF-8") from error
        except OSError as error:
            raise build_access_error(path, error) from error


class CalibrationEntries:
    """Values by key, ignoring letter case and punctuation. Accessors take alternative keys."""

    def __init__(self, path: Path, items: Any, section: str = "") -> None:
        """`items` is a mapping, or a tuple of (key, value) pairs in which keys may repeat."""
        if not isinstance(items, Mapping | tuple):
            raise InputError(f"{path}: {section or 'the document'} has no keys; copy the complete file again")
        self.path, self._prefix = path, f"{section} " if section else ""
        self.values: dict[str, Any] = {}
        for key, value in items.items() if isinstance(items, Mapping) else items:
            if self.values.setdefault(key := _normalize_key(key), value) != value:
                self.values[key] = _CONFLICT

    @classmethod
    def from_document(cls, file: TextFile) -> Self:
        """Parse YAML, JSON or XML. OpenCV's own parser can crash on a malformed file."""
        if file.text.lstrip().startswith("<"):
            return cls(file.path, _parse_xml(file))
        text = file.text.expandtabs(4)
        for pattern, replacement in _YAML_SUBSTITUTIONS.items():
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        return cls(file.path, load_yaml(text, file.path))

    def has_key(self, *keys: str) -> bool:
        return any(_normalize_key(key) in self.values for key in keys)

    def get_value(self, *keys: str) -> Any:
        """Return the value of the first of `keys` that is present."""
        key = next(filter(self.has_key, keys), None)
        if key is None:
            name = f"{keys[0]} (or {keys[1]})" if len(keys) > 1 else keys[0]
            raise self.make_error(f"{name} is missing; give the complete calibration")
        if (value := self.values[_normalize_key(key)]) is _CONFLICT:
            raise self.make_error(f"{key} is given twice, with different values; keep one")
        return value

    def get_text(self, *keys: str) -> str:
        """Return a string value, or "" if it is missing or null."""
        return str(self.get_value(*keys) or "") if self.has_key(*keys) else ""

    def get_section(self, key: str) -> CalibrationEntries:
        return CalibrationEntries(self.path, self.get_value(key), f"{self._prefix}{key}")

    def get_array(self, shape: tuple[int, ...], *keys: str) -> np.ndarray:
        """Return a finite float64 array of `shape`, in which -1 stands for any length."""
        value = self.get_value(*keys)
        try:
            return np.asarray_chkfinite(_unwrap_numbers(value), np.float64).reshape(shape)
        except (ValueError, TypeError) as error:
            count = "a list of" if -1 in shape else int(np.prod(shape))
            expected = "a finite number" if count == 1 else f"{count} finite numbers"
            raise self.make_error(
                f"{next(filter(self.has_key, keys))} is not {expected} with decimal points; "
                "correct it or copy the file again"
            ) from error

    def find_array(self, shape: tuple[int, ...], *keys: str) -> np.ndarray | None:
        return self.get_array(shape, *keys) if self.has_key(*keys) else None

    def get_number(self, *keys: str, default: float | None = None) -> float:
        if default is not None and not self.has_key(*keys):
            return default
        return float(self.get_array((), *keys))

    def find_size(self, *keys: str) -> ImageSize | None:
        """Return the (width, height) under one of `keys`, or else in two entries."""
        if self.has_key(*keys):
            width, height = map(int, self.get_array((2,), *keys))
        elif self.has_key("image_width", "width"):
            width = int(self.get_number("image_width", "width"))
            height = int(self.get_number("image_height", "height"))
        else:
            return None
        check_image_size(self.path, width, height)
        return width, height

    def get_size(self, *keys: str) -> ImageSize:
        if (size := self.find_size(*keys)) is None:
            raise self.make_error("image size is missing; give the complete calibration")
        return size

    def make_error(self, message: str) -> InputError:
        return InputError(f"{self.path}: {self._prefix}{message}")


def check_file_count(files: list[TextFile], count: int, expected: str = "one file") -> None:
    if len(files) != count:
        raise InputError(f"{files[0].path}: got {len(files)} file(s) of this calibration format; give {expected}")


def _normalize_key(key: object) -> str:
    return re.sub(r"[\W_]", "", str(key)).lower()


def _unwrap_numbers(value: Any) -> Any:
    """Return the numbers of a matrix node, of FileStorage's Base64, or of a printed array."""
    value = value.get("data") if isinstance(value, Mapping) else value
    if not isinstance(value, str):
        return value
    if value.startswith(_BASE64_PREFIX):
        content = base64.b64decode(value.removeprefix(_BASE64_PREFIX))
        header = content[:_BASE64_HEADER_BYTES].strip(b"1 \0")
        dtypes = {b"d": "<f8", b"f": "<f4", b"i": "<i4"}
        return np.frombuffer(content[_BASE64_HEADER_BYTES:], dtypes.get(header, "V1"))
    return re.sub(r"array\(('d',)?|,\s|[\[\]()]", " ", value).split()


def _parse_xml(file: TextFile) -> tuple[tuple[str, Any], ...]:
    """Return the top two levels of the document. Text below them is concatenated."""

    def get_text(element: ElementTree.Element) -> str:
        prefix = _BASE64_PREFIX if element.get("type_id") == "binary" else ""
        return prefix + " ".join(element.itertext()).strip().strip('"')

    def get_value(element: ElementTree.Element) -> Any:
        fields = {child.tag: get_text(child) for child in element if child.tag != "_"}
        return fields or get_text(element)

    if "<!DOCTYPE" in file.text:
        raise InputError(f"{file.path}: XML with a DOCTYPE is not supported; remove it")
    try:
        root = ElementTree.fromstring(file.text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{file.path}: not valid XML ({error}); correct it") from error
    return tuple((element.tag, get_value(element)) for element in root)
