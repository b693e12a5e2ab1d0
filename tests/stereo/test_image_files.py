"""Depth scales, and image files with invalid headers."""

import struct
import zlib

import cv2
import numpy as np
import pytest

import pc3d
from pc3d import InputError
from pc3d.stereo import read_map
from pc3d.stereo.io.images import load_image

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)


def encode_image(suffix):
    return cv2.imencode(suffix, IMAGE)[1].tobytes()


def make_file_with_declared_size(suffix, side):
    """Return a small file whose header declares `side` x `side` pixels."""
    if suffix in (".pgm", ".pfm"):
        return {".pgm": b"P5\n%d %d\n255\n", ".pfm": b"Pf\n%d %d\n-1\n"}[suffix] % (side, side)
    content = bytearray(encode_image(suffix))
    if suffix == ".png":
        struct.pack_into(">II", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    elif suffix == ".jpg":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
    else:
        struct.pack_into("<ii", content, 18, side, side)
    return content


@pytest.mark.parametrize(("value", "depth_scale"), [(10_000, 5000), (8000, 0.00025), (200, 100), (2, 1)])
def test_depth_scale_converts_to_metres(value, depth_scale):
    depths = read_map(np.array([[value, 0]], np.uint16), depth_scale=depth_scale)
    np.testing.assert_allclose(depths, [[2, np.nan]], rtol=1e-6)


@pytest.mark.parametrize(("encoding", "depth_scale"), [(None, 0), (None, -1), (None, np.nan), ("kitti", 256)])
def test_invalid_depth_scale_is_refused(encoding, depth_scale):
    with pytest.raises(InputError, match=r"depth.scale"):
        read_map(np.ones((2, 2)), encoding, depth_scale)


def test_lift_command_takes_depth_scale(command, tmp_path):
    source, output = tmp_path / "depth[0].png", tmp_path / "a.ply"
    cv2.imwrite(str(source), np.full((24, 32), 10_000, np.uint16))
    options = "--depth-scale", 5000, "--focal", 40, "--no-labels"
    assert command("lift", source, *options, "-o", output).status == 0
    np.testing.assert_allclose(pc3d.read(output).xyz[:, 0], 2, rtol=1e-6)


@pytest.mark.parametrize("side", [8000, 30_000])
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".pgm", ".pfm"])
def test_oversized_header_is_refused_before_decoding(tmp_path, capfd, suffix, side):
    (path := tmp_path / f"a{suffix}").write_bytes(make_file_with_declared_size(suffix, side))
    with pytest.raises(InputError, match="50,000,000 pixels"):
        read_map(path, "disparity")
    assert capfd.readouterr() == ("", "")


def test_truncated_jpeg_with_a_thumbnail_is_refused(tmp_path):
    content = encode_image(".jpg")
    thumbnail = b"\xff\xe5\x00\x06\xff\xd8\xff\xd9"
    (path := tmp_path / "a.jpg").write_bytes(content[:2] + thumbnail + content[2:])
    assert load_image(path).shape == IMAGE.shape
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="truncated"):
        load_image(path)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4", "f8"])
def test_colour_tiff_of_any_sample_type_is_rgb(tmp_path, dtype):
    bgr = np.dstack([IMAGE, IMAGE // 2, IMAGE // 4])
    cv2.imwrite(path := str(tmp_path / "a.tif"), bgr.astype(dtype), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    np.testing.assert_array_equal(load_image(path), bgr[..., ::-1])


@pytest.mark.parametrize("shape", [(10**6, 10**6), (2**62, 2**62), (10**30, 1), (-1, 2)])
def test_npy_with_invalid_shape_is_rejected(tmp_path, shape):
    with (path := tmp_path / "a.npy").open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
    with pytest.raises(InputError, match=r"a\.npy"):
        read_map(path, "depth-m")
