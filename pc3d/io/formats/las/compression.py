"""LASzip compression through lazrs, which receives only validated sizes."""

import multiprocessing
import os
import struct
from typing import Any, BinaryIO

import laspy
import lazrs

from pc3d.io.formats.las.header import LasFileHeader, Vlr

LASZIP_KEY = b"laszip encoded", 22204
# The codec allocates probability models of several kilobytes for each byte of a record.
MAX_RECORD_SIZE = 4096
_MAX_COMPRESSION_RATIO = 50_000  # identical points reach about 10,000
_POINTWISE_COMPRESSOR = 1  # that of LASzip 1, which has no chunks
_LAYERED_COMPRESSOR = 3
_ITEMS_OFFSET = 34
_ITEM = struct.Struct("<HHH")  # type, size, version
_WAVE_PACKET_13 = 9

# lazrs keeps a global thread pool. A forked child inherits it without its threads, and would wait
# forever. laspy may have started that pool in a parent that never imported this module.
_is_forked = multiprocessing.parent_process() is not None and (
    multiprocessing.get_start_method(allow_none=True) == "fork"
)


def _mark_forked() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)


def create_laszip_vlr(header: LasFileHeader) -> Vlr:
    """Return the VLR that describes the compression of the point records of `header`."""
    format_id = header.point_format_id
    extra_size = header.get_integer("record_size") - laspy.PointFormat(format_id).size
    payload = lazrs.LazVlr.new_for_compression(format_id, extra_size).record_data()
    # lazrs declares version 2 of this item, but LASzip defines and accepts only version 1.
    items = (
        _ITEM.pack(item_type, size, 1 if item_type == _WAVE_PACKET_13 else version)
        for item_type, size, version in _ITEM.iter_unpack(payload[_ITEMS_OFFSET:])
    )
    return Vlr(*LASZIP_KEY, payload[:_ITEMS_OFFSET] + b"".join(items), b"http://laszip.org")


def create_compressor(stream: BinaryIO, laszip_vlr: Vlr) -> Any:
    """Return a lazrs compressor that writes to `stream`, which must be at the offset of the points."""
    compressor_type = lazrs.LasZipCompressor if _is_forked else lazrs.ParLasZipCompressor
    return compressor_type(stream, lazrs.LazVlr(laszip_vlr.data))


def create_decompressor(stream: BinaryIO, header: LasFileHeader) -> Any:
    """Return a lazrs decompressor. Raise ValueError or LazrsError if the VLR or the chunk table is invalid."""
    payload, start = _get_laszip_payload(header), header.get_integer("point_offset")
    byte_count = header.trailer_range.start - start
    if header.point_count * header.get_integer("record_size") > byte_count * _MAX_COMPRESSION_RATIO:
        raise ValueError(f"the header declares {header.point_count:,} points in {byte_count:,} bytes")
    is_chunked = payload[0] != _POINTWISE_COMPRESSOR
    is_parallel = is_chunked and _validate_chunk_table(stream, header, payload) and not _is_forked
    stream.seek(start)
    decompressor_type = lazrs.ParLasZipDecompressor if is_parallel else lazrs.LasZipDecompressor
    return decompressor_type(stream, payload)


def _get_laszip_payload(header: LasFileHeader) -> bytes:
    if not (payloads := header.find_payloads(*LASZIP_KEY)):
        raise ValueError("the points are compressed, but there is no LASzip VLR")
    if (record_size := header.get_integer("record_size")) > MAX_RECORD_SIZE:
        raise ValueError(f"compressed record length {record_size:,}, limit {MAX_RECORD_SIZE:,}")
    payload = lazrs.LazVlr(payloads[-1]).record_data()
    actual_items, expected_items = (
        [item[:2] for item in _ITEM.iter_unpack(data[_ITEMS_OFFSET:])]
        for data in (payload, create_laszip_vlr(header).data)
    )
    if actual_items != expected_items:
        raise ValueError(
            f"the LASzip VLR does not describe point format {header.point_format_id} with record length {record_size}"
        )
    return payload


def _validate_chunk_table(stream: BinaryIO, header: LasFileHeader, payload: bytes) -> bool:
    """Return whether a chunk table locates every chunk, which parallel decompression needs."""
    start, file_size = header.get_integer("point_offset"), header.trailer_range.stop
    # A writer that cannot seek puts the table's offset at the end of the file.
    for pointer_offset in (start, file_size - 8):
        stream.seek(pointer_offset)
        if (table_offset := int.from_bytes(stream.read(8), "little", signed=True)) > start:
            break
    if table_offset <= start or table_offset + 8 > file_size:
        if pointer_offset == start:
            raise ValueError(f"chunk table offset {table_offset:,} in {file_size:,} bytes")
        return False
    stream.seek(table_offset + 4)
    chunk_count, byte_count = int.from_bytes(stream.read(4), "little"), table_offset - start - 8
    # Each chunk starts with one uncompressed point, except that the last may be empty.
    if chunk_count > byte_count // header.get_integer("record_size") + 1:
        raise ValueError(f"the chunk table declares {chunk_count:,} chunks in {byte_count:,} bytes")
    stream.seek(start)
    chunks = lazrs.read_chunk_table(stream, lazrs.LazVlr(payload))
    is_consistent = sum(size for _, size in chunks) == byte_count
    capacity = sum(point_count for point_count, _ in chunks)
    if is_consistent and chunks and chunks[-1][1] and payload[0] == _LAYERED_COMPRESSOR:
        # The table rounds the last chunk up, but that chunk stores its point count after its first point.
        stream.seek(table_offset - chunks[-1][1] + header.get_integer("record_size"))
        capacity += int.from_bytes(stream.read(4), "little") - chunks[-1][0]
    if capacity < header.point_count:
        raise ValueError(f"the header declares {header.point_count:,} points, found {capacity:,}")
    return is_consistent
