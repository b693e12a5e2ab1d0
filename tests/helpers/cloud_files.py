"""Small PLY and PCD files, as other programs write them."""

import struct

import numpy as np
from imagecodecs import lzf_encode
from plyfile import PlyData, PlyElement

ROWS = np.array(
    [(1, 2, 3, 0, 0xFF102030, (4, 5), 2**60 + 1), (np.nan, 0, 0.5, 0, 0x405060, (6, 7), 9)] * 2,
    [*((axis, "f4") for axis in "xyz"), ("_", "u1"), ("rgb", "u4"), ("h", "i2", 2), ("t", "u8")],
)
HEADER = """# .PCD v0.7
# by Zoë
VERSION 0.7
FIELDS x y z _ rgb h t
SIZE 4 4 4 1 4 2 8
TYPE F F F U U I U
COUNT 1 1 1 1 1 2 1
WIDTH 2
HEIGHT 2
VIEWPOINT 1 2 3 1 0 0 0
POINTS 4
"""


def make_pcd_bytes(encoding):
    body = ROWS.tobytes()
    if encoding == "ascii":
        rows = ([*row[:5], *row[5], row[6]] for row in ROWS.tolist())
        body = "".join(" ".join(map(str, row)) + " \r\n" for row in rows).encode()
    elif encoding == "binary_compressed":
        fields = b"".join(ROWS[name].tobytes() for name in ROWS.dtype.names if name != "_")
        compressed = lzf_encode(fields, out=1000)
        body = struct.pack("<II", len(compressed), len(fields)) + compressed
    return f"{HEADER}DATA {encoding}\n".encode() + body


MESH = """ply
format ascii 1.0
comment by a scanner
obj_info station 4
element vertex 4
property double X
property double Y
property double Z
property uchar Label
property list uchar float views
element face 2
property list uchar int vertex_indices
end_header
0 0 0 7 1 0.5
1 0 0 7 0
1 1 0.1 9 2 0.25 0.75
0 1 nan 9 0
3 0 1 2
4 0 1 2 3
"""


def write_ply_file(path, text=False, byte_order="<", **columns):
    columns = {axis: np.float32([1, 2]) for axis in "xyz"} | columns
    table = np.rec.fromarrays(list(columns.values()), names=list(columns))
    PlyData([PlyElement.describe(table, "vertex")], text, byte_order).write(path)
    return path
