"""Writers of E57 files with arbitrary prototypes, limits and XML."""

import struct

import numpy as np
from pye57 import libe57

XYZ = np.array([[1.0, 2, 3], [4, 5, 6], [7, 8, 9]])
COLOUR_FIELDS = ("colorRed", "colorGreen", "colorBlue")


def write_e57(path, *scans, crs=None):
    """Each scan is (fields, structures). `fields` maps a name to (values, minimum, maximum)."""
    file = libe57.ImageFile(str(path), "w")

    def create_node(value, *bounds):
        if isinstance(value, dict):
            structure = libe57.StructureNode(file)
            for name, child in value.items():
                structure.set(name, create_node(child))
            return structure
        if isinstance(value, int):
            return libe57.IntegerNode(file, value, *bounds)
        return libe57.FloatNode(file, value, libe57.E57_DOUBLE, *bounds)

    if crs is not None:
        file.root().set("coordinateMetadata", libe57.StringNode(file, crs))
    file.root().set("data3D", scan_nodes := libe57.VectorNode(file, True))
    for fields, structures in scans:
        if "sphericalRange" not in fields:
            axes = zip("XYZ", XYZ.T, strict=True)
            fields = {f"cartesian{axis}": (values, -1e8, 1e8) for axis, values in axes} | fields
        scan, prototype = create_node(structures), create_node({})
        for name, (_, minimum, maximum) in fields.items():
            prototype.set(name, create_node(minimum, minimum, maximum))
        points = libe57.CompressedVectorNode(file, prototype, libe57.VectorNode(file, True))
        scan.set("points", points)
        scan_nodes.append(scan)
        arrays = {name: np.array(field[0], np.float64) for name, field in fields.items()}
        buffers = libe57.VectorSourceDestBuffer()
        for name, array in arrays.items():
            buffers.append(libe57.SourceDestBuffer(file, name, array, len(array), True, True))
        writer = points.writer(buffers)
        writer.write(len(array))
        writer.close()
    file.close()
    return path


def remove_checksums(content):
    return b"".join(content[start : start + 1020] for start in range(0, len(content), 1024))


def _compute_crc_table():
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * 0x82F63B78
    return table.tolist()


_CRC32C_TABLE = _compute_crc_table()


def add_checksums(content):
    pages = []
    for start in range(0, len(content), 1020):
        page, checksum = content[start : start + 1020].ljust(1020, b"\0"), 0xFFFFFFFF
        for byte in page:
            checksum = _CRC32C_TABLE[(checksum ^ byte) & 255] ^ (checksum >> 8)
        pages.append(page + struct.pack(">I", checksum ^ 0xFFFFFFFF))
    return b"".join(pages)


def edit_xml(content, edit):
    """Return a file with valid lengths and checksums, whose XML section is `edit(xml)`."""
    offset, length = struct.unpack_from("<QQ", content, 24)
    logical, start = remove_checksums(content), offset - offset // 1024 * 4
    xml = edit(logical[start : start + length])
    file_size = -(-(start + len(xml)) // 1020) * 1024
    lengths = struct.pack("<QQQ", file_size, offset, len(xml))
    return add_checksums(logical[:16] + lengths + logical[40:start] + xml)


def make_colour_scan(values, bounds, limits=None, **fields):
    structures = {}
    if limits:
        named_limits = list(zip(("Minimum", "Maximum"), limits, strict=True))
        structures["colorLimits"] = {field + suffix: value for field in COLOUR_FIELDS for suffix, value in named_limits}
    return dict.fromkeys(COLOUR_FIELDS, (values, *bounds)) | fields, structures
