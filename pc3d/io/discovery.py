"""Finding the point cloud files below a directory."""

import logging
import mimetypes
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pc3d.core.errors import InputError, NoCloudError, Pc3dError
from pc3d.core.files import build_access_error, get_file_signature
from pc3d.io.formats.registry import READABLE_EXTENSIONS, open_reader

log = logging.getLogger("pc3d")

type ErrorHandler = Callable[[Path, InputError], None]

_GENERIC_EXTENSIONS = (".txt", ".csv", ".asc", ".npy")  # such a file may also be a document or a log
_LABELLED_EXTENSIONS = (".bin", ".las", ".laz", ".ply")  # missing labels are reported as an error
_KITTI_TABLES = ("poses.txt", "calib.txt", "times.txt")
_TRAINING_CACHE = re.compile(r"[0-9a-f]{24}\.\w+\.npy")  # a run directory may be inside the data directory
_SYSTEM_DIRECTORIES = ("lost+found", "System Volume Information", "$RECYCLE.BIN")


def raise_error(path: Path, error: InputError) -> None:
    raise error


def find_clouds(
    directory: Path,
    labelled: bool = False,
    excluded_directory: Path | None = None,
    *,
    columns: str | None = None,
    on_error: ErrorHandler = raise_error,
) -> list[Path]:
    """Return the sorted cloud files below `directory`, except hidden files and non-point tables.

    Symbolic links are followed, and a file with several paths is listed once.

    Args:
        labelled: also exclude files without labels, unless their format is expected to have them.
        excluded_directory: a subdirectory to exclude.
        columns: the column names of text tables.
        on_error: called for each unreadable directory and broken link; by default it raises.
    """
    error_paths = []

    def handle_error(path: Path, error: InputError) -> None:
        error_paths.append(path)
        on_error(path, error)

    candidates = (
        path
        for _, file_paths in walk_directories(directory, excluded_directory, handle_error)
        for path in file_paths
        if path.suffix.lower() in READABLE_EXTENSIONS
        and path.name not in _KITTI_TABLES
        and not _TRAINING_CACHE.fullmatch(path.name)
    )
    cloud_paths, rejected_paths = [], []
    for path in remove_duplicates(candidates):
        extension = path.suffix.lower()
        needs_probe = extension not in _LABELLED_EXTENSIONS if labelled else extension in _GENERIC_EXTENSIONS
        if needs_probe and not _has_points(path, labelled, columns):
            log.info("%s contains no %spoints, and is skipped.", path, "labelled " * labelled)
            rejected_paths.append(path)
        else:
            cloud_paths.append(path)
    if labelled and rejected_paths and not cloud_paths:
        raise InputError(
            f"{rejected_paths[0]}: no labels are found in it, or elsewhere in {directory}; add to each "
            "file a column named label, with an integer code for each class"
        )
    if not cloud_paths and not error_paths:
        raise InputError(f"{directory}: it contains no cloud file ({', '.join(READABLE_EXTENSIONS)}); check the path")
    return cloud_paths


def walk_directories(
    root: Path, excluded_directory: Path | None, on_error: ErrorHandler
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each visible directory from `root` down, once, with its visible files.

    Links are visited last, so that a directory with several paths keeps its real one. A link to an
    ancestor is a loop, and is not followed.
    """
    visited: dict[Path, Path] = {}
    queue, real_excluded = deque([root]), excluded_directory and excluded_directory.resolve()
    while queue:
        directory = queue.popleft()
        real_path = directory.resolve()
        if directory != root:
            if real_path in visited:
                log.info("%s is the same directory as %s.", directory, visited[real_path])
                continue
            if any(real_path in path.resolve().parents for path in (root, directory.parent)):
                log.info("%s links to a parent directory, and is not followed.", directory)
                continue
            if real_path == real_excluded:
                if directory.is_symlink():
                    log.info("%s links to the output directory, and is not followed.", directory)
                continue
        visited[real_path] = directory
        subdirectories, file_paths = list_directory(directory, on_error)
        yield directory, file_paths
        queue.extendleft(path for path in reversed(subdirectories) if not path.is_symlink())
        queue.extend(path for path in subdirectories if path.is_symlink())


def list_directory(
    directory: Path, on_error: ErrorHandler, is_selected: Callable[[str], bool] = lambda name: not name.startswith(".")
) -> tuple[list[Path], list[Path]]:
    """Return the sorted subdirectories and other entries whose names are selected."""
    try:
        with os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
    except OSError as error:
        on_error(directory, build_access_error(directory, error))
        return [], []
    subdirectories: list[Path] = []
    file_paths: list[Path] = []
    for entry in entries:
        if not is_selected(entry.name) or entry.name in _SYSTEM_DIRECTORIES:
            continue
        path = directory / entry.name
        try:
            if entry.is_symlink():
                entry.stat()
            (subdirectories if entry.is_dir() else file_paths).append(path)
        except OSError as error:
            # A broken link may point to a directory, unless its name is that of a document.
            if path.suffix.lower() in READABLE_EXTENSIONS or not mimetypes.guess_file_type(path)[0]:
                on_error(path, build_access_error(path, error))
    return subdirectories, file_paths


def remove_duplicates(paths: Iterable[Path]) -> list[Path]:
    """Return the sorted `paths` with one path for each file, preferring one that is not a link."""
    unique_paths: dict[Path, Path] = {}
    for path in sorted(paths, key=lambda path: (path.is_symlink(), path)):
        if (first_path := unique_paths.setdefault(path.resolve(), path)) != path:
            log.info("%s is the same file as %s.", path, first_path)
    return sorted(unique_paths.values())


def _has_points(path: Path, labelled: bool, columns: str | None) -> bool:
    """Return whether `path` is a cloud. An unreadable file counts as a cloud, so that its error is reported."""
    try:
        reader = open_reader(path, columns=columns)
        return not labelled or "labels" in reader.get_attributes(reader.peek_records())
    except Pc3dError as error:
        is_empty = (signature := get_file_signature(path)) is not None and signature[0] == 0
        return not is_empty and not isinstance(error, NoCloudError)
