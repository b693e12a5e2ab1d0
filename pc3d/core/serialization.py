"""The stored form of every network: one safetensors file, described by JSON in its metadata.

Loading parses tensors and JSON, and never runs code. Runs store their state the same way.
"""

import json
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_input_file, create_atomic_path
from pc3d.core.model_header import (
    LEGACY_TORCH_SIGNATURE,
    METADATA_KEY,
    PARSE_ERRORS,
    read_description,
    read_safetensors_metadata,
)
from pc3d.core.model_paths import list_bundled_models as list_bundled_models
from pc3d.core.model_paths import resolve_model_path as resolve_model_path

FORMAT_VERSION = 1
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)
_MAX_COMPRESSION_RATIO = 20


def save_model_file(
    path: AnyPath, kind: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor], half: bool = False
) -> None:
    """Write a model file atomically.

    With `half`, matrices and filters are stored in 16 bits. Batch norm requires the range of float32.
    """
    metadata = {METADATA_KEY: json.dumps({"version": FORMAT_VERSION, "kind": kind, **description})}
    # Copies, since layers may share a tensor.
    stored_tensors = {
        name: tensor.detach().to("cpu", torch.half if half and tensor.ndim > 1 else None, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    with create_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(stored_tensors, metadata))


def _open_file(path: Path) -> Any:
    # Unlike the default memory map, this accepts any file name and copies the tensors.
    return safe_open(path, "pt", backend="pread")


def read_file_kind(path: Path) -> str | None:
    """Return the `kind` in the file's metadata, or None if it is not a pc3d file."""
    kind = (read_description(path) or {}).get("kind")
    return None if kind is None else str(kind)


def load_model_file(path: AnyPath, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the description and tensors of a file, and raise if it is not of this `kind`."""
    path = check_input_file(path)
    try:
        with _open_file(path) as file:
            description = json.loads((file.metadata() or {})[METADATA_KEY])
            version, stored_kind = int(description.pop("version")), description.pop("kind")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except PARSE_ERRORS as error:
        raise InputError(
            f"{path}: truncated file, or not a pc3d {kind}; copy it again, or convert another "
            "program's checkpoint with `pc3d import`"
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: format version {version} is from a newer pc3d; upgrade pc3d")
    if stored_kind != kind:
        raise InputError(f"{path}: this is a {stored_kind}, not a {kind}; specify another file")
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise InputError(f"{path}: {name} has type {tensor.dtype}; store it as float32")
    return description, tensors


class ParameterLimit(TorchFunctionMode):
    """Raises `error` before the layers built in this context exceed `max_count` elements.

    Building on the meta device would also give the size, but imports torch's Python kernels.
    """

    def __init__(self, max_count: int, error: InputError) -> None:
        super().__init__()
        self.remaining_count, self.error = max_count, error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            self.remaining_count -= func(*args, **kwargs | {"device": "meta"}).numel()
            if self.remaining_count < 0:
                raise self.error
        return func(*args, **kwargs)


def build_bounded_network[AnyNetwork: nn.Module](
    build: Callable[[], AnyNetwork], tensors: Mapping[str, Tensor], path: object
) -> AnyNetwork:
    """Call `build`, unless its network is far larger than the `tensors` that will be loaded into it."""
    stored_count = sum(tensor.numel() for tensor in tensors.values())
    error = InputError(
        f"{path}: state dict mismatch: {stored_count:,} weights stored, too few for its architecture; copy it again"
    )
    # The initial weights are discarded, so they must not advance the caller's random state.
    with torch.random.fork_rng(devices=[]), ParameterLimit(2 * stored_count + 10**6, error):
        return build()


def restore_network[AnyNetwork: nn.Module](
    build: Callable[[], AnyNetwork], tensors: Mapping[str, Tensor], path: object
) -> AnyNetwork:
    """Return a new network in evaluation mode with the state dict `tensors`, read from `path`."""
    network = build_bounded_network(build, tensors, path)
    state = network.state_dict()
    for name in sorted(state.keys() | tensors.keys()):
        actual, expected = (
            tuple(state_dict[name].shape) if name in state_dict else "none" for state_dict in (tensors, state)
        )
        if actual != expected:
            raise InputError(
                f"{path}: state dict mismatch: {name} has shape {actual}, expected {expected}; copy it again"
            )
    network.load_state_dict(tensors)
    for name, tensor in state.items():  # after the cast to float32, which can overflow
        if not tensor.isfinite().all() or (name.endswith("running_var") and tensor.min() < 0):
            raise InputError(f"{path}: {name} contains NaN or infinity, or a negative variance; copy or train it again")
    return network.eval()


def read_checkpoint(path: AnyPath) -> dict[str, Tensor]:
    """Return the state dict in another program's torch or safetensors file."""
    path = check_input_file(path)
    max_bytes = _MAX_COMPRESSION_RATIO * path.stat().st_size
    with path.open("rb") as stream:
        try:
            state = _load_state(path, stream, max_bytes)
        except Exception as error:  # the unpickler raises any type on corrupt input
            stream.seek(0)
            if stream.read(len(LEGACY_TORCH_SIGNATURE)) == LEGACY_TORCH_SIGNATURE:
                raise InputError(
                    f"{path}: torch cannot read this file, in its format before 1.6, without running pickled code; "
                    "if you trust it, load it with torch.load(weights_only=False) and save it again"
                ) from error
            raise InputError(
                f"{path}: truncated file, not a torch checkpoint, or one with pickled code, which pc3d "
                "never runs; download it again, or save its state dict alone"
            ) from error
    if isinstance(state, Mapping):
        state = state.get("model_state_dict", state.get("state_dict", state))
    tensors = {
        name.removeprefix("module."): tensor
        for name, tensor in (state.items() if isinstance(state, Mapping) else ())
        if isinstance(name, str) and isinstance(tensor, Tensor) and _is_supported_tensor(tensor)
    }
    # A view with stride 0 declares any shape over a single stored element.
    if (byte_count := sum(tensor.nbytes for tensor in tensors.values())) > max_bytes:
        raise InputError(
            f"{path}: its tensors declare {byte_count:,} bytes, far more than the file holds; download it again"
        )
    return tensors


def _load_state(path: Path, stream: BinaryIO, max_bytes: int) -> object:
    if read_safetensors_metadata(path) is not None:
        with _open_file(path) as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    _check_archive_size(stream, max_bytes)
    with warnings.catch_warnings(action="ignore"):
        return torch.load(stream, "cpu", weights_only=True)


@contextmanager
def report_unsupported_checkpoint(path: Path, kind: str) -> Iterator[None]:
    """Add to an importer's error that `path`, which was passed as a model of this `kind`, is none."""
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise InputError(f"{path}: not a pc3d {kind}, and `pc3d import` with no options fails: {cause}") from error


def _check_archive_size(stream: BinaryIO, max_bytes: int) -> None:
    if zipfile.is_zipfile(stream):
        with zipfile.ZipFile(stream) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise ValueError(f"the archive expands to over {max_bytes:,} bytes")
    stream.seek(0)


def _is_supported_tensor(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype in _DTYPES
