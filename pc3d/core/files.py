"""Path validation and atomic file output."""

import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from pc3d.core.errors import InputError, OutputError

AnyPath = str | PathLike[str]

_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")
type RenameHook = Callable[[Path, Path], None]
_rename_hook: ContextVar[RenameHook | None] = ContextVar("rename_hook", default=None)


def check_input_file(path: AnyPath) -> Path:
    """Return `path` if it names a non-empty file."""
    path = Path(path)
    try:
        status = path.stat()
    except OSError as error:
        raise build_access_error(path, error) from error
    if stat.S_ISDIR(status.st_mode):
        raise InputError(f"{path}: this is a directory; specify a file in it")
    if status.st_size == 0:
        raise InputError(f"{path}: the file is empty; copy or export it again")
    return path


def build_access_error(path: Path, error: OSError) -> InputError:
    """Return the error for an input `path` on which `stat` or a directory listing failed."""
    if isinstance(error, PermissionError):
        return InputError(f"{path}: cannot be read ({error.strerror}); check its permissions")
    if path.is_symlink():
        return InputError(f"{path}: broken symbolic link to {path.readlink()}; restore its target, or remove it")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return InputError(f"{path}: no such file; check the path")
    return InputError(f"{path}: cannot be read ({error.strerror or error}); check the path")


def get_file_signature(path: Path) -> tuple[int, int] | None:
    """Return the size and modification time in nanoseconds, or None if `path` is inaccessible."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def get_file_identity(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers, or None if `path` does not exist."""
    return ((status := path.stat()).st_dev, status.st_ino) if path.exists() else None


def check_output_path(path: AnyPath, inputs: Iterable[AnyPath] = ()) -> Path:
    """Return `path` if writing it would replace no directory and none of `inputs`."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: this is a directory; specify the file to write")
    if path.exists() and get_file_identity(path) in map(get_file_identity, map(Path, inputs)):
        raise InputError(f"{path}: this is an input and is never overwritten; choose another name")
    return path


@contextmanager
def create_atomic_path(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block finishes."""
    with _rename_on_success(path) as temporary_path:
        yield temporary_path
        _call_rename_hook(path, temporary_path)


@contextmanager
def _rename_on_success(path: AnyPath) -> Iterator[Path]:
    path = check_output_path(path)
    temporary_path = path.with_name(f".pc3d-{secrets.token_hex(6)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise make_write_error(path, error) from error


@contextmanager
def intercept_rename(before_rename: RenameHook) -> Iterator[None]:
    """Call `before_rename(path, temporary_path)` for each file that the block has fully written.

    It applies to `create_atomic_path` and `open_atomic_stream` in this thread. If it raises, `path` is kept.
    """
    with _rename_hook.set(before_rename):
        yield


def _call_rename_hook(path: AnyPath, temporary_path: Path) -> None:
    if before_rename := _rename_hook.get():
        with _rename_hook.set(None):  # the hook writes files itself
            before_rename(Path(path), temporary_path)


@contextmanager
def open_atomic_stream(path: AnyPath) -> Iterator[BinaryIO]:
    """Yield a stream whose content becomes `path` only if the block finishes.

    Where possible the file is anonymous until then, so that a killed process leaves no temporary file.
    """
    with _rename_on_success(path) as temporary_path:
        descriptor = _open_anonymous_file(temporary_path.parent)
        with temporary_path.open("wb+") if descriptor is None else os.fdopen(descriptor, "wb+") as stream:
            yield stream
            stream.flush()
            written_path = temporary_path if descriptor is None else _DESCRIPTOR_DIRECTORY / str(descriptor)
            _call_rename_hook(path, written_path)
            if descriptor is not None:
                # Passing any `src_dir_fd` makes Python follow the link to the open file.
                os.link(written_path, temporary_path, src_dir_fd=descriptor)


def _open_anonymous_file(directory: Path) -> int | None:
    """Return the descriptor of an O_TMPFILE file, or None where that is unsupported."""
    try:
        return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666) if _DESCRIPTOR_DIRECTORY.is_dir() else None
    except AttributeError, OSError:
        return None


def make_write_error(path: AnyPath, error: OSError) -> OutputError:
    return OutputError(
        f"{path}: cannot be written ({error.strerror or error}); free disk space, or choose another path"
    )
