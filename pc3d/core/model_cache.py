"""The directory of downloaded and converted models."""

import os
import tempfile
from pathlib import Path

from pc3d_kernels.caching import get_fallback_directory


def get_cache_directory() -> Path:
    """Return `PC3D_CACHE`, or else `pc3d` in the user's cache directory. It may not exist."""
    directory = os.getenv("PC3D_CACHE") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "pc3d")
    # Unlike Path.expanduser, this does not raise for a user without a home directory.
    return Path(os.path.expanduser(directory)).absolute()  # noqa: PTH111


def get_writable_cache_path(relative_path: Path) -> Path:
    """Return `relative_path` in the cache or, if that is not writable, in a private temporary directory."""
    path = get_cache_directory() / relative_path
    try:
        tempfile.TemporaryFile(dir=next(parent for parent in path.parents if parent.exists())).close()
    except OSError:
        if fallback_directory := get_fallback_directory("models"):
            return fallback_directory / relative_path
    return path


def find_cached_file(relative_path: Path) -> Path | None:
    """Return the file at `relative_path` in the cache or in its temporary fallback, or None."""
    if (path := get_cache_directory() / relative_path).is_file():
        return path
    return path if (path := get_writable_cache_path(relative_path)).is_file() else None
