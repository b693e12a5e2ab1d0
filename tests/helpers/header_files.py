"""PLY and PCD files with editable headers."""

import numpy as np

XYZ = np.float32([[1, 2, 3], [4, 5, 6]])
XYZ.view(np.uint8)[0, 0] = ord("\n")  # so that the binary data starts with a line feed
PLY_HEADER = b"""ply
format ENCODING 1.0
comment TEXT
element vertex 2
property float x
property float y
property float z
end_header
"""
PCD_HEADER = b"""# TEXT
VERSION .7
FIELDS x y z
SIZE 4 4 4
TYPE F F F
COUNT 1 1 1
WIDTH 2
HEIGHT 1
POINTS 2
DATA ENCODING
"""


def write_file(path, edit=bytes, is_ascii=False, comment=b"scan", xyz=XYZ):
    is_ply = path.suffix == ".ply"
    encoding = b"ascii" if is_ascii else b"binary_little_endian" if is_ply else b"binary"
    header = (PLY_HEADER if is_ply else PCD_HEADER).replace(b"ENCODING", encoding)
    header = header.replace(b"TEXT", comment)
    if is_ascii:
        path.write_bytes(edit(header + b"".join(b"%r %r %r\n" % (*row,) for row in xyz.tolist())))
    else:
        path.write_bytes(edit(header) + np.float32(xyz).tobytes())
    return path
