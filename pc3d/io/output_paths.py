"""Mapping input files, directories and glob patterns to output paths."""

import glob
import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_output_path, get_file_identity
from pc3d.io.discovery import ErrorHandler, find_clouds, list_directory, remove_duplicates, walk_directories
from pc3d.io.formats.common.sidecars import find_label_sidecar
from pc3d.io.formats.registry import READABLE_EXTENSIONS, check_writable

_FALLBACK_EXTENSIONS = {".bin": ".ply", ".e57": ".laz"}  # for the formats that cannot store labels


class OutputPlan(NamedTuple):
    """The output path of each input, and the error of each unreadable directory or broken link."""

    outputs: dict[Path, Path]
    errors: dict[Path, InputError]


def map_output_paths(
    inputs: Iterable[AnyPath], output_directory: Path, extension: str | None = None, columns: str | None = None
) -> OutputPlan:
    """Plan a file in `output_directory` for each input file. Subdirectories are mirrored.

    Raises if an output would replace an input, or if two inputs would get the same output.
    """
    errors: dict[Path, InputError] = {}
    relative_paths: dict[Path, Path] = {}
    for input_path in map(Path, inputs):
        root, paths = _expand_input(input_path, output_directory, columns, errors)
        relative_paths |= {path: path.relative_to(root) for path in paths}
    sources: dict[Path, Path] = {}
    for path, relative_path in relative_paths.items():
        suffix = extension or _FALLBACK_EXTENSIONS.get(path.suffix.lower(), path.suffix or ".ply")
        output = output_directory / relative_path.parent / f"{path.stem}.{suffix.lstrip('.')}"
        if sources.setdefault(output, path) != path:
            raise InputError(
                f"{output}: both {sources[output]} and {path} would be written here; "
                "label them into different directories"
            )
    inputs_by_identity = {
        get_file_identity(path): path
        for source in relative_paths
        for path in (source, find_label_sidecar(source))
        if path
    }
    for output in sources:
        conflicting_input = inputs_by_identity.get(identity) if (identity := get_file_identity(output)) else None
        check_output_path(output, [conflicting_input] if conflicting_input else [])
        if extension:
            check_writable(output)
    return OutputPlan({path: output for output, path in sources.items()}, errors)


def is_single_input_file(input_path: AnyPath) -> bool:
    """Return whether `input_path` names a file, rather than a directory or a pattern."""
    path = Path(input_path)
    return not path.is_dir() and not glob.has_magic("".join(_split_pattern(path)[1]))


def _split_pattern(path: Path) -> tuple[Path, tuple[str, ...]]:
    """Return the longest prefix that exists, and is thus literal, and the remaining components."""
    prefixes = (path, *path.parents)
    root = next(prefix for prefix in prefixes if os.path.lexists(prefix) or not glob.has_magic(str(prefix)))
    return root, path.relative_to(root).parts


def _expand_input(
    input_path: Path, output_directory: Path, columns: str | None, errors: dict[Path, InputError]
) -> tuple[Path, list[Path]]:
    """Return the directory that `output_directory` mirrors, and the input files below it."""
    if is_single_input_file(input_path):
        return input_path.parent, [input_path]
    on_error = errors.__setitem__
    if input_path.is_dir():
        paths = find_clouds(input_path, excluded_directory=output_directory, columns=columns, on_error=on_error)
        return input_path, paths
    root, components = _split_pattern(input_path)
    paths = list(_match_pattern(root, components, output_directory, on_error))
    paths = [path for path in paths if path.suffix.lower() in READABLE_EXTENSIONS] or paths
    if not paths and not any(path.is_relative_to(root) for path in errors):
        raise InputError(f"{input_path}: no file matches; check the pattern")
    return root, remove_duplicates(paths)


def _match_pattern(
    directory: Path, components: tuple[str, ...], excluded_directory: Path, on_error: ErrorHandler
) -> Iterator[Path]:
    """Yield the matching files. Unlike `Path.glob`, this reports unreadable directories.

    A component that is the name of an entry is literal. Wildcards do not match hidden entries.
    """
    component, remaining = components[0], components[1:]
    if component == "**":
        for subdirectory, _ in walk_directories(directory, excluded_directory, on_error):
            yield from _match_pattern(subdirectory, remaining or ("*",), excluded_directory, on_error)
        return
    is_literal = os.path.lexists(directory / component)

    def is_match(name: str) -> bool:
        is_hidden = name.startswith(".") and not component.startswith(".")
        return name == component if is_literal else not is_hidden and fnmatch(name, component)

    subdirectories, file_paths = list_directory(directory, on_error, is_match)
    if not remaining:
        yield from file_paths
        return
    for subdirectory in [directory / ".."] if component == ".." else subdirectories:
        if subdirectory.resolve() != excluded_directory.resolve():
            yield from _match_pattern(subdirectory, remaining, excluded_directory, on_error)
