"""Fallback cache directories for compilers whose default directories are not writable."""

import os
import stat
import tempfile
from pathlib import Path


def get_fallback_directory(name: str) -> Path | None:
    """Return this user's subdirectory `name` of the temporary directory, or None if it has none."""
    # Cached code is executed, so the directory must be private. On Windows, all of %TEMP% is.
    user_id = os.getuid() if hasattr(os, "getuid") else None
    try:
        directory = Path(tempfile.gettempdir()) / f"pc3d-cache-{user_id or 0}"
        directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
    except OSError:
        return None
    is_private = status.st_uid == user_id and status.st_mode & 0o077 == 0
    is_usable = stat.S_ISDIR(status.st_mode) and (user_id is None or is_private)
    return directory / name if is_usable else None


def redirect_unwritable_cache(variable: str, default_directory: str | Path) -> None:
    """Set the environment `variable` to a fallback if the directory it selects is not writable."""
    # Unlike Path.expanduser, this does not raise for a user without a home directory.
    directory = Path(os.getenv(variable) or os.path.expanduser(default_directory))  # noqa: PTH111
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        if fallback_directory := get_fallback_directory(variable.lower()):
            os.environ[variable] = str(fallback_directory)
