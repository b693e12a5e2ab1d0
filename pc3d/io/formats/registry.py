"""The reader and writer of each extension. Their modules are imported on first use."""

from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_input_file, check_output_path, open_atomic_stream
from pc3d.io.formats.common import sidecars
from pc3d.io.formats.common.base import ClassificationStatus, CloudReader, WriteRequest, make_read_error
from pc3d.io.formats.common.normalization import get_metres_per_unit


class _FileFormat(NamedTuple):
    """The `module:name` of a format's reader class and write function, within this package."""

    reader: str
    writer: str | None
    accepts_columns: bool = False


_LAS = _FileFormat("las.reader:LasReader", "las.writer:write_las")
_TEXT = _FileFormat("text.table:TextReader", "text.table:write_text", accepts_columns=True)
_KITTI = _FileFormat("kitti:KittiReader", "kitti:write_kitti")
_FORMATS = {
    **dict.fromkeys([".las", ".laz"], _LAS),
    ".ply": _FileFormat("ply:PlyReader", "ply:write_ply"),
    ".pcd": _FileFormat("pcd:PcdReader", "pcd:write_pcd"),
    ".e57": _FileFormat("e57:E57Reader", None),
    ".npy": _FileFormat("npy:NpyReader", "npy:write_npy", accepts_columns=True),
    **dict.fromkeys([".xyz", ".pts", ".csv", ".txt", ".asc", ".labels"], _TEXT),
    **dict.fromkeys([".bin", ".label"], _KITTI),
}
READABLE_EXTENSIONS = tuple(extension for extension in _FORMATS if extension not in sidecars.EXTENSIONS)
WRITABLE_EXTENSIONS = tuple(extension for extension, file_format in _FORMATS.items() if file_format.writer)


def open_reader(path: AnyPath, units: str | None = None, columns: str | None = None) -> CloudReader:
    """Read a file's header.

    Args:
        units: overrides the unit that the file declares.
        columns: names the columns of a text table or an unnamed array. Other formats ignore it,
            so that one value can apply to a directory of mixed formats.
    """
    path, metres_per_unit = check_input_file(path), None if units is None else get_metres_per_unit(units)
    if path.suffix.lower() in sidecars.EXTENSIONS:
        raise InputError(f"{path}: a {path.suffix} file has no points; read its scan instead")
    try:
        reader_class = import_reader(path)
        if _FORMATS[path.suffix.lower()].accepts_columns:
            return reader_class(path, metres_per_unit, columns)
        return reader_class(path, metres_per_unit)
    except OSError as error:
        raise make_read_error(path, error) from error


def check_writable(path: AnyPath, inputs: Iterable[AnyPath] = (), labelled: bool = True) -> None:
    """Raise the errors that `write` would raise about `path`, before any computation.

    Args:
        inputs: files that must not be replaced. This includes their label sidecars.
        labelled: whether there will be labels to write.
    """
    input_paths = list(map(Path, inputs))
    sidecar_paths = filter(None, map(sidecars.find_label_sidecar, input_paths))
    path = check_output_path(path, [*input_paths, *sidecar_paths])
    if (extension := path.suffix.lower()) in _FORMATS and extension not in WRITABLE_EXTENSIONS:
        raise InputError(f"{path}: {extension[1:].upper()} is read but not written; choose .laz or .ply")
    _check_extension(path, WRITABLE_EXTENSIONS)
    if path.suffix.lower() in sidecars.EXTENSIONS and not labelled:
        raise InputError(f"{path}: there are no labels to write; choose .ply, .las, .laz or .bin")
    if path.suffix.lower() == ".bin" and labelled:
        raise InputError(f"{path}: a .bin file cannot hold labels; choose .label, .ply or .laz")


def import_reader(path: Path) -> Any:
    """Return the `CloudReader` subclass for the extension of `path`."""
    _check_extension(path, READABLE_EXTENSIONS)
    return resolve_name(f"{__package__}.{_FORMATS[path.suffix.lower()].reader}")


def write_file(request: WriteRequest) -> ClassificationStatus | None:
    """Write `request.path` atomically, in the format of its extension."""
    _check_extension(request.path, WRITABLE_EXTENSIONS)
    write_stream = resolve_name(f"{__package__}.{_FORMATS[request.path.suffix.lower()].writer}")
    with open_atomic_stream(request.path) as stream:
        return write_stream(request, stream)


def is_same_format(source: Path, output: Path) -> bool:
    """Return whether `output` is written from the raw records of `source`."""
    extension = output.suffix.lower()
    return extension not in sidecars.EXTENSIONS and _FORMATS[source.suffix.lower()] == _FORMATS[extension]


def _check_extension(path: Path, extensions: tuple[str, ...]) -> None:
    if (extension := path.suffix.lower()) not in extensions:
        cause = f"unknown file type {extension}" if extension else "the name has no extension"
        raise InputError(f"{path}: {cause}; use one of {', '.join(extensions)}")
