"""Where an operator runs: on which device, and as a fused kernel or its plain definition."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError, TooLargeError
from pc3d.core.memory import BUDGET_FRACTION, get_default_budget
from pc3d_kernels.cpu.network.matrices import MIN_LANES

log = logging.getLogger("pc3d")

_use_plain_torch = ContextVar("use_plain_torch", default=False)


@contextmanager
def plain() -> Iterator[None]:
    """Run the network's operators as their plain torch definitions within this block."""
    with _use_plain_torch.set(True):
        yield


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def is_on_accelerator(tensor: Tensor) -> bool:
    return is_accelerator(tensor.device)


def can_use_triton(tensor: Tensor) -> bool:
    """Return whether the Triton kernels take `tensor`. `PC3D_TRITON=0` turns them off."""
    if not is_on_accelerator(tensor) or _use_plain_torch.get() or torch.compiler.is_compiling():
        return False
    is_enabled = os.environ.get("PC3D_TRITON", "1" if tensor.is_cuda else "0") != "0"
    return is_enabled and _is_triton_usable(tensor.device)


@cache
def _is_triton_usable(device: torch.device) -> bool:
    def run_kernel() -> None:
        from pc3d_kernels.cuda.network.layers import apply_max_pool

        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise RuntimeError("this GPU is older than Ampere")
        apply_max_pool(torch.ones(1, 32, device=device), torch.zeros(1, 1, device=device).int())

    if message := capture_error_message(run_kernel):
        log.warning("Triton cannot be used (%s), so the GPU runs slower operators.", message)
    return not message


def capture_error_message(function: Callable[[], object]) -> str | None:
    """Return what `function` raises, on one line. Run-time compilers fail in many ways."""
    try:
        function()
    except (Exception, SystemExit) as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return None


def count_gpus() -> int:
    """Return the number of usable GPUs. torch also counts those whose driver is too old."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16. torch's emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


@contextmanager
def translate_gpu_memory_error(name: object) -> Iterator[None]:
    """Raise `TooLargeError` if the GPU runs out of memory, since a budget is only an estimate."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TooLargeError(
            f"{name}: the GPU ran out of memory; free some, ask for less (--memory, or fewer "
            "crops in training), or use --device cpu"
        ) from error


def select_device(device: str | torch.device) -> torch.device:
    """Return a usable device. "auto" is CUDA if there is a GPU, and otherwise the CPU."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9][0-9]?))?", str(device)):
        raise InputError(f"there is no device {str(device)!r}; use auto, cpu, cuda or cuda:N")
    selected = torch.device(device)
    if selected.type == "cuda" and (selected.index or 0) >= count_gpus():
        raise InputError(f"torch finds no GPU for device {str(device)!r}; use cpu or auto")
    return selected


def get_device_budget(device: torch.device) -> int:
    """Return most of a GPU's free bytes, including those that torch has cached."""
    if device.type != "cuda":
        return get_default_budget()
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(BUDGET_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes))


def can_use_cpu_kernels(x: Tensor, width: int = MIN_LANES) -> bool:
    """Return whether the CPU kernels take a tensor like `x`, and rows of `width` channels."""
    return (
        not is_on_accelerator(x)
        and x.dtype == torch.float32
        and width % MIN_LANES == 0
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and not _use_plain_torch.get()
    )


def to_kernel_array(tensor: Tensor, dtype: type = np.float32) -> np.ndarray:
    """Return `tensor` as a contiguous array of `dtype`, sharing its memory if possible."""
    return np.ascontiguousarray(tensor.detach().numpy(), dtype)


def allocate_matrix(template: Tensor, row_count: int) -> Tensor:
    """Allocate rows like those of `template`. NumPy's huge pages fill faster than torch's pages."""
    if can_use_cpu_kernels(template):
        return torch.from_numpy(np.empty((row_count, template.shape[1]), np.float32))
    return template.new_empty(row_count, template.shape[1])


def check_indices(indices: np.ndarray, point_count: int) -> np.ndarray:
    """Return int32 `indices` if they are in range. The kernels do not check bounds."""
    if indices.size and indices.view(np.uint32).max() >= point_count:
        raise IndexError(f"an index is out of range for {point_count} points")
    return indices
