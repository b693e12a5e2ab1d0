"""Reading, writing and rendering of disparity maps and depth maps."""

import re
from pathlib import Path
from tokenize import TokenError

import cv2
import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, build_access_error, check_input_file, check_output_path, open_atomic_stream
from pc3d.stereo.io.images import check_image_size, get_image_name, read_input_bytes, read_raw_image

# The scale of a stored unit, in pixels of disparity or in metres of depth.
DISPARITY_ENCODINGS = {"disparity": 1.0, "kitti": 1 / 256, "opencv": 1 / 16}
DEPTH_ENCODINGS = {"depth-m": 1.0, "depth-mm": 0.001, "depth-kitti": 1 / 256}
DISPARITY_EXTENSIONS = (".pfm", ".png", ".npy")
_PFM_HEADER = re.compile(rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?)[\d.eE+-]+[ \t\r]*\n")


def is_depth(encoding: str | None, depth_scale: float | None) -> bool:
    """Return whether these arguments of `read_map` describe depths and not disparities."""
    return encoding in DEPTH_ENCODINGS or depth_scale is not None


def read_map(source: AnyPath | np.ndarray, encoding: str | None = None, depth_scale: float | None = None) -> np.ndarray:
    """Return an (H, W) float32 image in pixels of disparity or metres of depth; NaN where unknown.

    Args:
        encoding: a key of `DISPARITY_ENCODINGS` or `DEPTH_ENCODINGS`. Only a PFM file, a disparity, needs none.
        depth_scale: for a depth image in any unit. From 1 up it is the stored units per metre
            (TUM's 5000); below 1, the metres per stored unit (a RealSense's 0.001).
    """
    name = get_image_name(source)
    scales, suffix = DISPARITY_ENCODINGS | DEPTH_ENCODINGS, Path(name).suffix.lower()
    if depth_scale is not None:
        if not 1e-12 < depth_scale < 1e12:
            raise InputError(f"depth_scale is {depth_scale}; give a positive number, such as 5000")
        if encoding not in (None, "depth", *DEPTH_ENCODINGS):
            raise InputError(f"--depth-scale is for depth images; omit --encoding {encoding}")
        encoding, scales = "depth", {"depth": min(depth_scale, 1 / depth_scale)}
    if (encoding := encoding or ("disparity" if suffix == ".pfm" else None)) not in scales:
        raise InputError(
            f"{name}: its values may be pixels, metres or fractions of either; "
            f"specify --depth-scale or --encoding: {', '.join(scales)}"
        )
    raw_values = source if isinstance(source, np.ndarray) else _read_stored_values(check_input_file(source))
    if raw_values.ndim >= 2:
        check_image_size(name, raw_values.shape[1], raw_values.shape[0])
    raw_values = (
        raw_values[..., 0]
        if raw_values.ndim == 3 and raw_values.size and (raw_values == raw_values[..., :1]).all()
        else raw_values
    )
    if raw_values.ndim != 2 or raw_values.dtype.kind not in "fiu" or not raw_values.size:
        raise InputError(f"{name}: a colour image or not a 2D numeric array; give one value per pixel")
    if raw_values.dtype == np.uint8 and encoding not in ("disparity", "depth"):
        raise InputError(f"{name}: eight bits cannot hold {encoding}; give the 16-bit original")
    with np.errstate(over="ignore", invalid="ignore"):
        values = raw_values.astype(np.float32) * np.float32(scales[encoding])
    # Only float disparities mark invalid pixels with NaN or infinity alone, so zero and negatives are valid.
    is_float_disparity = encoding == "disparity" and raw_values.dtype.kind == "f"
    is_zero_valid = is_float_disparity or encoding == "opencv"
    invalid_mask = ~np.isfinite(values) | (not is_float_disparity) & (values < 0) | (not is_zero_valid) & (values == 0)
    return np.where(invalid_mask, np.float32(np.nan), values)


def write_disparity(path: AnyPath, disparity: np.ndarray) -> None:
    """Write (H, W) disparities in pixels as PFM (invalid is infinity), NumPy (NaN) or KITTI's 16-bit PNG (0)."""
    path, values = check_disparity_path(path), np.asarray(disparity, np.float32)
    suffix, valid_mask = path.suffix.lower(), np.isfinite(values)
    if suffix == ".png" and ((values[valid_mask] < 0) | (values[valid_mask] >= 256)).any():
        raise InputError(f"{path}: KITTI's PNG holds disparities from 0 to 256 only; write .pfm")
    with open_atomic_stream(path) as stream:
        if suffix == ".npy":
            np.save(stream, values)
        elif suffix == ".pfm":
            stream.write(b"Pf\n%d %d\n-1\n" % values.shape[::-1])
            stream.write(np.where(valid_mask, values, np.inf)[::-1].astype("<f4").tobytes())
        else:
            fixed_point = np.where(valid_mask, np.maximum(256 * values, 1), 0).astype(np.uint16)
            stream.write(cv2.imencode(".png", fixed_point)[1].tobytes())


def check_disparity_path(path: AnyPath) -> Path:
    """Return `path` if `write_disparity` can write to it."""
    if Path(path).suffix.lower() not in DISPARITY_EXTENSIONS:
        raise InputError(f"{path}: a disparity is written as {', '.join(DISPARITY_EXTENSIONS)}; choose one")
    return check_output_path(path)


def render_disparity(disparity: np.ndarray) -> np.ndarray:
    """Return an (H, W, 3) uint8 RGB preview, in which red is near, blue is far and black is invalid."""
    valid_mask = np.isfinite(disparity)
    low, high = np.percentile(disparity[valid_mask], [0.5, 99.5]) if valid_mask.any() else (0, 1)
    normalized = np.where(valid_mask, (disparity - low) / max(high - low, 1e-6), 0).clip(0, 1)
    bgr = cv2.applyColorMap(np.rint(20 + 235 * normalized).astype(np.uint8), cv2.COLORMAP_TURBO)
    return bgr[..., ::-1] * valid_mask[..., None]


def _read_stored_values(path: Path) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix != ".npy":
        return _parse_pfm(path, read_input_bytes(path)) if suffix == ".pfm" else read_raw_image(path)
    try:
        with np.errstate(over="ignore"):
            return np.squeeze(np.lib.format.open_memmap(path, "r"))
    except OSError as error:
        raise build_access_error(path, error) from error
    except (ValueError, TypeError, OverflowError, EOFError, SyntaxError, TokenError) as error:
        raise InputError(f"{path}: truncated or not an array; save it again") from error


def _parse_pfm(path: Path, content: bytes) -> np.ndarray:
    """OpenCV's decoder applies the magnitude of the scale, of which only the sign counts."""
    if not (header := _PFM_HEADER.match(content)):
        raise InputError(f"{path}: not a PFM file; check its type")
    check_image_size(path, int(header[2]), int(header[3]))
    shape = int(header[3]), int(header[2]), 1 if header[1] == b"f" else 3
    if len(content) - header.end() < 4 * (count := shape[0] * shape[1] * shape[2]):
        raise InputError(f"{path}: truncated image; copy or export it again")
    values = np.frombuffer(content, "<f4" if header[4] == b"-" else ">f4", count, header.end())
    return values.reshape(shape)[::-1, :, 0]
