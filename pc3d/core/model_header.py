"""The header of a safetensors file, read without importing torch."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

SUFFIX = ".safetensors"
METADATA_KEY = "pc3d"
PARSE_ERRORS = (
    SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError,
    RuntimeError,
)  # fmt: skip
# The pickled magic number that starts a file of torch's format before 1.6. Later ones are zip archives.
LEGACY_TORCH_SIGNATURE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"
_TORCH_SIGNATURES = (b"PK\x03\x04", LEGACY_TORCH_SIGNATURE)


def read_safetensors_metadata(path: Path) -> dict[str, str] | None:
    """Return the metadata of a complete safetensors file, or None for any other file."""
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            return file.metadata() or {}
    except PARSE_ERRORS:
        return None


def read_description(path: Path) -> dict[str, Any] | None:
    """Return the unvalidated description in a pc3d file, or None for any other file."""
    try:
        return {**json.loads((read_safetensors_metadata(path) or {})[METADATA_KEY])}
    except PARSE_ERRORS:
        return None


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a torch file, or a safetensors file that pc3d did not write."""
    if (metadata := read_safetensors_metadata(path)) is not None:
        return METADATA_KEY not in metadata
    try:
        with path.open("rb") as stream:
            return stream.read(8).startswith(_TORCH_SIGNATURES)
    except OSError:
        return False
