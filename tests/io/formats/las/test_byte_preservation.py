"""LAS files built and parsed at byte level, independently of pc3d and laspy."""

import copy
import multiprocessing
import pickle
import struct

import laspy
import numpy as np
import pytest

import pc3d
from tests.helpers.clouds import assert_read_fails, make_cloud, make_result

POINT_COUNT = 40
RECORD_SIZES = 20, 28, 26, 34, 57, 63, 30, 36, 38, 59, 67
GBK_TEXT = "测绘".encode("gbk")


def pack_vlr(user_id, record_id, payload, extended=False):
    layout = "<H16sHQ32s" if extended else "<H16sHH32s"
    return struct.pack(layout, 0xAABB, user_id, record_id, len(payload), GBK_TEXT) + payload


def pack_descriptor(name, data_type, options=0x1F):
    no_data_min_max = struct.pack("<q16xq16xq16x", -9999, 1, 2)
    scale_offset = struct.pack("<6d32s", *[0.5] * 3, *[7] * 3, b"H\xf6he")
    return struct.pack("<2xBB32s4x", data_type, options, name) + no_data_min_max + scale_offset


def write_las(path, minor=4, point_format=6, extra_size=0, vlrs=(), evlrs=(), encoding=0):
    """Write random records, and return them. An EVLR of record id 65535 is the waveform data."""
    size = RECORD_SIZES[point_format] + extra_size
    records = np.random.default_rng(0).integers(0, 256, (POINT_COUNT, size), np.uint8)
    records[:, 15] = 2 if point_format < 6 else 0
    if point_format >= 6:
        records[:, 16] = 2
    header = bytearray({3: 235, 4: 375, 5: 393}.get(minor, 227)) + b"user bytes"
    body = b"".join(vlrs) + b"\xdd\xcc"
    point_offset = len(header) + len(body)
    identity = b"LASF", 77, encoding, b"0123456789abcdef", 1, minor, GBK_TEXT, b"\xe9\0x", 366, 0
    layout = len(header), point_offset, len(vlrs), point_format, size
    struct.pack_into("<4sHH16sBB32s32sHHHIIBH", header, 0, *identity, *layout)
    struct.pack_into("<I20x6d", header, 107, POINT_COUNT * (point_format < 6), *[0.01] * 3, 1, 2, 3)
    offset = evlr_offset = point_offset + records.nbytes
    for evlr in evlrs:
        if evlr[18:20] == b"\xff\xff":
            struct.pack_into("<Q", header, 227, offset)
        offset += len(evlr)
    if minor >= 4:
        struct.pack_into("<QIQ", header, 235, evlr_offset, len(evlrs), POINT_COUNT)
    path.write_bytes(header + body + records.tobytes() + b"".join(evlrs))
    return records


def write_labelled_copy(source_path, output_path):
    cloud = pc3d.read(source_path)
    pc3d.write(output_path, cloud, result := make_result(cloud))
    assert np.array_equal(pc3d.read(output_path).labels, result.labels)
    return output_path.read_bytes()


def read_records(path):
    if path.suffix == ".laz":
        pc3d.write(path.with_suffix(".las"), pc3d.read(path))
    content = path.with_suffix(".las").read_bytes()
    offset, _, _, size = struct.unpack_from("<IIBH", content, 96)
    return np.frombuffer(content, np.uint8, POINT_COUNT * size, offset).reshape(-1, size)


@pytest.mark.parametrize("extension", [".las", ".laz"])
@pytest.mark.parametrize(
    ("minor", "point_format"), [(0, 1), (1, 0), (2, 2), (2, 3), (3, 4), (3, 5), (4, 1), (4, 6), (4, 8), (4, 9), (5, 10)]
)
def test_labelled_copy_preserves_every_byte(tmp_path, extension, minor, point_format):
    descriptors = [
        pack_descriptor(GBK_TEXT, 4),
        pack_descriptor(b"pair", 13),
        pack_descriptor(b"pair", 1),
        pack_descriptor(b"intensity", 10),
        pack_descriptor(b"", 0, options=24),
    ]
    vlr = pack_vlr(GBK_TEXT, 1, b"\xff\0payload")
    vlrs = [vlr, pack_vlr(b"LASF_Spec", 4, b"".join(descriptors[:2]))]
    evlrs = [pack_vlr(b"LASF_Spec", 65535, b"waveform" * 9, extended=True)] * (minor >= 3)
    last_descriptors = pack_vlr(b"LASF_Spec", 4, b"".join(descriptors[2:]), extended=minor >= 4)
    if minor >= 4:
        evlrs = [last_descriptors, pack_vlr(b"Vendor", 2, b"data", extended=True), *evlrs]
    else:
        vlrs.append(last_descriptors)
    source_path, output_path = tmp_path / "a.las", tmp_path / f"b{extension}"
    records = write_las(source_path, minor, point_format, 39 + 9, vlrs, evlrs, 2 * (minor >= 3))

    content = write_labelled_copy(source_path, output_path)
    assert content[:96] == source_path.read_bytes()[:96]
    assert content[131:179] == source_path.read_bytes()[131:179]
    header_size, point_offset = struct.unpack_from("<HI", content, 94)
    assert content[header_size - 10 :].startswith(b"user bytes" + vlr)
    assert content[:point_offset].endswith(b"\xdd\xcc")
    assert b"".join(descriptors) in content[:point_offset]
    if minor >= 3:
        assert content[struct.unpack_from("<Q", content, 227)[0] :] == evlrs[-1]
    if minor >= 4:
        evlr_offset, evlr_count = struct.unpack_from("<QI", content, 235)
        assert (content[evlr_offset:], evlr_count) == (b"".join(evlrs[1:]), 2)
    assert np.array_equal(read_records(output_path)[:, : records.shape[1]], records)


def test_header_statistics_are_recomputed(tmp_path):
    write_las(tmp_path / "a.las", point_format=1, extra_size=8)
    write_labelled_copy(tmp_path / "a.las", tmp_path / "b.las")
    las, content = laspy.read(tmp_path / "b.las"), (tmp_path / "b.las").read_bytes()
    assert np.array_equal([las.header.mins, las.header.maxs], [las.xyz.min(0), las.xyz.max(0)])
    expected_counts = np.bincount(las.return_number, minlength=16)[1:]
    assert np.array_equal(las.header.number_of_points_by_return, expected_counts)
    assert struct.unpack_from("<6I", content, 107) == (POINT_COUNT, *expected_counts[:5])


def test_renamed_dimensions_keep_their_descriptors(tmp_path):
    descriptors = pack_descriptor(b"label", 4) + pack_descriptor(b"label", 11)
    records = write_las(tmp_path / "a.las", 4, 6, 4, [pack_vlr(b"LASF_Spec", 4, descriptors)])
    content = write_labelled_copy(tmp_path / "a.las", tmp_path / "b.las")
    assert pack_descriptor(b"input_label", 4) + pack_descriptor(b"input_label_2", 11) in content
    assert np.array_equal(read_records(tmp_path / "b.las")[:, :34], records)


@pytest.mark.parametrize("data_types", [[10], [99], [3, 3]])
def test_mismatched_or_repeated_descriptors_preserve_extra_bytes(tmp_path, data_types):
    vlrs = [pack_vlr(b"LASF_Spec", 4, pack_descriptor(b"a", code)) for code in data_types]
    records = write_las(tmp_path / "a.las", extra_size=2, vlrs=vlrs)
    content = write_labelled_copy(tmp_path / "a.las", tmp_path / "b.las")
    assert pack_descriptor(b"a", data_types[0]) in content
    assert np.array_equal(read_records(tmp_path / "b.las")[:, :32], records)


def test_external_waveforms_are_copied_without_overwriting(tmp_path):
    write_las(tmp_path / "a.las", 3, 4, encoding=4)
    (tmp_path / "a.wdp").write_bytes(b"packets")
    (tmp_path / "c.wdp").write_bytes(b"another")
    write_labelled_copy(tmp_path / "a.las", tmp_path / "a.laz")
    assert write_labelled_copy(tmp_path / "a.las", tmp_path / "b.las")[6] == 4
    assert (tmp_path / "b.wdp").read_bytes() == b"packets"
    with pytest.raises(pc3d.InputError, match="other waveforms"):
        write_labelled_copy(tmp_path / "a.las", tmp_path / "c.las")
    assert (tmp_path / "c.wdp").read_bytes() == b"another"


def test_wave_packet_item_has_the_version_that_laszip_defines(tmp_path):
    write_las(tmp_path / "a.las", 3, 4)
    assert struct.pack("<3H", 9, 29, 1) in write_labelled_copy(tmp_path / "a.las", tmp_path / "b.laz")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cloud: pickle.loads(pickle.dumps(cloud))])
@pytest.mark.parametrize("extension", [".las", ".laz"])
def test_cloned_cloud_writes_the_same_file_without_its_source(tmp_path, clone, extension):
    write_las(tmp_path / "a.las", extra_size=3, evlrs=[pack_vlr(b"Vendor", 1, b"x", extended=True)])
    expected = write_labelled_copy(tmp_path / "a.las", path := tmp_path / f"b{extension}")
    cloud = clone(pc3d.read(path))
    path.unlink()
    pc3d.write(tmp_path / f"c{extension}", cloud)
    assert (tmp_path / f"c{extension}").read_bytes() == expected


def copy_cloud(source_path, output_path):
    pc3d.write(output_path, pc3d.read(source_path))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_worker_reads_and_writes_laz(tmp_path):
    paths = tmp_path / "a.laz", tmp_path / "b.laz"
    pc3d.write(paths[0], make_cloud(110_000))
    expected = pc3d.read(paths[0])
    worker = multiprocessing.get_context("fork").Process(target=copy_cloud, args=paths)
    worker.start()
    worker.join(timeout=60)
    exit_code = worker.exitcode
    worker.kill()
    assert exit_code == 0
    assert np.array_equal(pc3d.read(paths[1]).xyz, expected.xyz)


def test_pointwise_compressor_is_read(tmp_path):
    """A single chunk, without the chunk table and its offset, is a pointwise stream."""
    write_las(tmp_path / "a.las", 2, 1)
    copy_cloud(tmp_path / "a.las", path := tmp_path / "b.laz")
    content = bytearray(path.read_bytes())
    content[content.index(b"laszip encoded") + 52] = 1
    (point_offset,) = struct.unpack_from("<I", content, 96)
    path.write_bytes(content[:point_offset] + content[point_offset + 8 :])
    assert np.array_equal(pc3d.read(path).xyz, pc3d.read(tmp_path / "a.las").xyz)


@pytest.mark.parametrize("extension", [".las", ".laz"])
@pytest.mark.parametrize(
    ("offset", "layout", "value", "cause"),
    [
        (25, "B", 9, "version 1.9"),
        (96, "<I", 2**32 - 1, "point offset"),
        (100, "<I", 2**32 - 1, "VLRs, limit"),
        (100, "<I", 1000, "VLRs, found"),
        (104, "B", 11, "point format 11"),
        (105, "<H", 0, "record length"),
        (131, "<d", np.nan, "scales"),
        (131, "<d", 0, "scales"),
        (235, "<Q", 2**63, "EVLR offset"),
        (243, "<I", 2**32 - 1, "EVLRs, limit"),
        (247, "<Q", 2**40, "points"),
        (-41, "<Q", 2**62, "EVLR 0 declares"),
    ],
)
def test_invalid_header_values_are_rejected(tmp_path, extension, offset, layout, value, cause):
    write_las(tmp_path / "a.las", evlrs=[pack_vlr(b"Vendor", 1, b"x", extended=True)])
    content = bytearray(write_labelled_copy(tmp_path / "a.las", path := tmp_path / f"b{extension}"))
    struct.pack_into(layout, content, offset, value)
    path.write_bytes(content)
    assert_read_fails(path, cause)


@pytest.mark.parametrize("point_format", [3, 10])
@pytest.mark.parametrize("extension", [".las", ".laz"])
def test_corrupted_files_are_read_or_refused(tmp_path, capfd, extension, point_format):
    vlrs = [pack_vlr(b"LASF_Spec", 4, pack_descriptor(b"a", 4))]
    write_las(tmp_path / "a.las", 4, point_format, 2, vlrs, [pack_vlr(b"b", 1, b"", extended=True)])
    copy_cloud(tmp_path / "a.las", path := tmp_path / f"b{extension}")
    content, generator, refusal_count = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(40):
        corrupted = np.frombuffer(content, np.uint8).copy()
        indices = generator.integers(-100, 900, 3)
        corrupted[indices] = generator.choice([0, 1, 127, 128, 255], 3)
        path.write_bytes(corrupted)
        try:
            copy_cloud(path, tmp_path / "c.las")
        except pc3d.InputError as error:
            assert "\n" not in str(error)
            refusal_count += 1
    assert 0 < refusal_count < 40
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("point_count", POINT_COUNT + 1, "41 points, found 40"),
        ("table_offset", 2**31, "chunk table offset"),
        ("chunk_count", 2**32 - 1, "chunks in"),
        ("chunk_count", 0, "found 0"),
    ],
)
def test_invalid_chunk_table_is_refused(tmp_path, field, value, cause):
    write_las(tmp_path / "a.las")
    copy_cloud(tmp_path / "a.las", path := tmp_path / "b.laz")
    content = bytearray(path.read_bytes())
    (point_offset,) = struct.unpack_from("<I", content, 96)
    (table_offset,) = struct.unpack_from("<Q", content, point_offset)
    offsets = {"point_count": 247, "table_offset": point_offset, "chunk_count": table_offset + 4}
    struct.pack_into("<I", content, offsets[field], value)
    path.write_bytes(content)
    assert_read_fails(path, cause)


def test_chunk_table_offset_may_be_at_the_end_of_the_file(tmp_path):
    write_las(tmp_path / "a.las")
    copy_cloud(tmp_path / "a.las", path := tmp_path / "b.laz")
    content = path.read_bytes()
    (start,) = struct.unpack_from("<I", content, 96)
    path.write_bytes(content[:start] + b"\xff" * 8 + content[start + 8 :] + content[start:][:8])
    assert np.array_equal(pc3d.read(path).xyz, pc3d.read(tmp_path / "a.las").xyz)
