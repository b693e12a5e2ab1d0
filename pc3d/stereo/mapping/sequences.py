"""Discovery of the stereo pairs in directories."""

import re
from pathlib import Path

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp")
_SIDE_MARKER = re.compile(
    r"(?i:left|(?<![bfpw])right|(?<![a-z])(?:l|r|cam[01]|im[01])(?![a-z]))|(?<=[a-z])[LR](?![a-zA-Z])"
)
_LEFT_MARKERS = ("left", "l", "cam0", "im0")


def find_pairs(left: AnyPath, right: AnyPath | None = None) -> list[tuple[Path, Path | None]]:
    """Return the pairs in natural order: from two directories by name, or from one by "left" and "right".

    One directory without such names holds side-by-side images, whose right path is None.
    """
    left_paths = _list_images(Path(left))
    if right is None or Path(left).resolve() == Path(right).resolve():
        sides = {path: _SIDE_MARKER.search(path.stem) for path in left_paths}
        if not any(sides.values()):
            return [(path, None) for path in left_paths]
        left_paths = [path for path, side in sides.items() if side and side[0].lower() in _LEFT_MARKERS]
        right_paths = [path for path, side in sides.items() if side and side[0].lower() not in _LEFT_MARKERS]
    else:
        right_paths = _list_images(Path(right))
    left_by_name, right_by_name = (
        {_SIDE_MARKER.sub("", path.stem).lower(): path for path in paths} for paths in (left_paths, right_paths)
    )
    if len(left_by_name) < len(left_paths) or len(right_by_name) < len(right_paths):
        raise InputError(f"{left}: two images of one camera have the same name; remove one")
    if unpaired := sorted(left_by_name.keys() ^ right_by_name.keys()):
        path = (left_by_name | right_by_name)[unpaired[0]]
        raise InputError(f"{path}: the other camera has no image of this name; add it, or remove this image")
    return [(left_by_name[name], right_by_name[name]) for name in left_by_name]


def _list_images(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory; give two images or two image directories")
    paths = [path for path in directory.iterdir() if path.suffix.lower() in _IMAGE_SUFFIXES and path.name[0] != "."]
    if not paths:
        raise InputError(f"{directory}: no images in this directory; check the path")
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(24), path.name))
