"""SemanticKITTI's .label files: one uint32 for each point of a scan."""

import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_input_file


def read_labels(path: AnyPath) -> np.ndarray:
    """Return the (N,) int32 raw SemanticKITTI ids, without the instance in the high bits."""
    content = check_input_file(path).read_bytes()
    if len(content) % 4:
        raise InputError(f"{path}: truncated file, or not a .label file (4 bytes per point); copy it again")
    return (np.frombuffer(content, "<u4") & 0xFFFF).astype(np.int32)
