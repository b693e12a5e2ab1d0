"""Loading of images from files or arrays, and their conversion to uint8."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, build_access_error, check_input_file

if TYPE_CHECKING:
    import torch

AnyImage = AnyPath | np.ndarray

MAX_PIXELS = 50_000_000
MAX_SIDE = 32_766  # px; the limit of OpenCV's remap
_PNG_SIGNATURE, _JPEG_END = b"\x89PNG", b"\xff\xd9"


@dataclass(frozen=True, eq=False)
class StereoPair:
    """Two uint8 images of one size, each (H, W) grey or (H, W, 3) RGB, and a name for messages.

    `device` is the torch device on which to match them, or None for the CPU kernels.
    """

    left: np.ndarray
    right: np.ndarray
    name: str
    device: torch.device | None = None

    @classmethod
    def from_images(cls, left: AnyImage | StereoPair, right: AnyImage | None) -> StereoPair:
        """Read and check both views. With no `right`, `left` holds them side by side."""
        if isinstance(left, StereoPair):
            return left
        if right is None:
            side_by_side = _load_pixels(left, name := get_image_name(left))
            if side_by_side.shape[1] % 2:
                raise InputError(f"{name} has an odd width, so it is not a side-by-side pair; give the right image")
            halves = map(np.ascontiguousarray, np.hsplit(_convert_to_uint8(side_by_side)[0], 2))
            return cls(next(halves), next(halves), f"the halves of {name}")
        names = get_image_name(left, "the left image"), get_image_name(right, "the right image")
        first, second = _load_pixels(left, names[0]), _load_pixels(right, names[1])
        if first.shape[:2] != second.shape[:2]:
            raise InputError(
                f"{names[0]} is {first.shape[1]} x {first.shape[0]} but {names[1]} is "
                f"{second.shape[1]} x {second.shape[0]}; give both views of one rectified pair"
            )
        if first.dtype == second.dtype:
            first, second = _convert_to_uint8(first, second)
        else:
            (first,), (second,) = _convert_to_uint8(first), _convert_to_uint8(second)
        return cls(first, second, " and ".join(names))

    @property
    def size(self) -> tuple[int, int]:
        return self.left.shape[1], self.left.shape[0]

    @cached_property
    def grey(self) -> tuple[np.ndarray, np.ndarray]:
        return to_grey(self.left), to_grey(self.right)

    def to_device(self, device: str) -> StereoPair:
        """Return the pair for matching on `device`. Any value but "cpu" imports torch."""
        if str(device) == "cpu":
            return self
        from pc3d.ops.backend import is_accelerator, select_device

        torch_device = select_device(device)
        return replace(self, device=torch_device) if is_accelerator(torch_device) else self


def load_image(image: AnyImage) -> np.ndarray:
    """Return a file or an array as uint8, (H, W) grey or (H, W, 3) RGB."""
    return _convert_to_uint8(_load_pixels(image, get_image_name(image)))[0]


def check_image_size(source: object, width: int, height: int) -> None:
    """Raise `InputError`, naming `source`, if the size exceeds `MAX_SIDE` or `MAX_PIXELS`."""
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE or width * height > MAX_PIXELS:
        raise InputError(
            f"{source}: an image size of {width:.6g} x {height:.6g} is outside the limits of 1 to "
            f"{MAX_SIDE:,} a side and {MAX_PIXELS:,} pixels; correct it, or downscale the images"
        )


def to_grey(image: np.ndarray) -> np.ndarray:
    """Convert a uint8 grey or RGB image to (H, W)."""
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Convert a uint8 grey or RGB image to (H, W, 3)."""
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


def get_image_name(image: AnyImage, default: str = "the image") -> str:
    """Return the path of a file, or `default` for an array."""
    return str(image) if isinstance(image, str | PathLike) else default


def _load_pixels(image: AnyImage, name: str) -> np.ndarray:
    pixels = read_raw_image(image) if isinstance(image, str | PathLike) else np.asarray(image)
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim not in (2, 3) or channels > 4 or not pixels.size or pixels.dtype.kind not in "uif":
        raise InputError(
            f"{name} has shape {pixels.shape} and type {pixels.dtype}; give numbers as (H, W) grey or (H, W, 3) RGB"
        )
    check_image_size(name, pixels.shape[1], pixels.shape[0])
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if channels >= 3 else pixels[..., 0]
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise InputError(f"{name} holds NaN or infinity; replace those pixels, with 0 for example")
    return np.ascontiguousarray(pixels)


def read_input_bytes(path: AnyPath) -> bytes:
    """Return the content of a non-empty file, or raise `InputError`."""
    try:
        return check_input_file(path).read_bytes()
    except OSError as error:
        raise build_access_error(Path(path), error) from error


def read_raw_image(path: AnyPath) -> np.ndarray:
    """Return the (H, W) or (H, W, C) samples in their stored dtype, with colours in RGB order."""
    _check_header(path, content := read_input_bytes(path))
    log_level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pixels = None
    finally:
        cv2.utils.logging.setLogLevel(log_level)
    if pixels is None:
        raise InputError(f"{path}: not an image, or a corrupt one; give a PNG, JPEG or TIFF file")
    if pixels.ndim == 2 or pixels.shape[2] < 3:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if pixels.dtype == "u1" else pixels[..., 2::-1]


def _check_header(path: AnyPath, content: bytes) -> None:
    """Refuse an oversized or truncated image before decoding it.

    OpenCV allocates whatever size a header declares, and its decoders print to the terminal or
    fill in the missing rows.
    """
    stream = BytesIO(content)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(stream) as image:
            size = image.size
            # The search starts after the header, whose thumbnail has an end marker too.
            is_intact = image.format != "JPEG" or content.find(_JPEG_END, stream.tell()) >= 0
            image.verify()
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: its header declares over {MAX_PIXELS:,} pixels; downscale the image") from error
    except Exception:  # Pillow raises many types, also for sample formats that OpenCV reads.
        size, is_intact = (1, 1), not content.startswith(_PNG_SIGNATURE)
    check_image_size(path, *size)
    if not is_intact:
        raise InputError(f"{path}: the image is truncated or corrupt; copy or export it again")


def _convert_to_uint8(*images: np.ndarray) -> list[np.ndarray]:
    """Scale images of one dtype equally. White is 1, or the maximum of the smallest bit depth that fits."""
    if images[0].dtype == np.uint8:
        return list(images)
    # A few hot or dead pixels must not set the range.
    sample = np.concatenate([image[::3, ::3].ravel() for image in images])
    black, white = np.percentile(sample, [0.1, 99.9]).tolist()
    is_narrow_band = white > 255 and white > black > white / 2  # as a thermal camera's values are
    if black >= 0 and not is_narrow_band:
        black = 0
        # Resampling leaves floats a little above 1.
        is_unit_range = images[0].dtype.kind == "f" and white < 2
        white = 1 if is_unit_range else 2 ** max(int(white).bit_length(), 8) - 1
    scale = 255 / (white - black or 1)
    scaled = ((image.astype(np.float32) - black) * scale for image in images)
    return [np.rint(image).clip(0, 255).astype(np.uint8) for image in scaled]
