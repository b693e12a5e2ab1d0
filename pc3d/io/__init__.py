"""Reading and writing point clouds. The file's extension, in any letter case, selects the format."""

from pc3d.io import kitti
from pc3d.io.discovery import find_clouds
from pc3d.io.formats.common.sidecars import find_label_sidecar
from pc3d.io.formats.registry import READABLE_EXTENSIONS, WRITABLE_EXTENSIONS, check_writable
from pc3d.io.in_memory import read, read_truth, write

__all__ = [
    "READABLE_EXTENSIONS",
    "WRITABLE_EXTENSIONS",
    "check_writable",
    "find_clouds",
    "find_label_sidecar",
    "kitti",
    "read",
    "read_truth",
    "write",
]
