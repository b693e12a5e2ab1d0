"""Launching of Triton kernels."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pc3d_kernels.caching import redirect_unwritable_cache

redirect_unwritable_cache("TRITON_CACHE_DIR", Path(os.getenv("TRITON_HOME", "~"), ".triton/cache"))


def launch_kernel(kernel: Any, program_count: int, first_tensor: Tensor, *arguments: Any, **constants: Any) -> None:
    """Launch `kernel` on the device of `first_tensor`, which need not be the current device."""
    if program_count:
        with torch.cuda.device_of(first_tensor):
            # Triton is changing this default, and warns unless it is stated.
            kernel[(program_count,)](first_tensor, *arguments, **constants, enable_fp_fusion=True)
