"""Compilation of kernels, and distribution of their work over threads.

Kernels release the GIL and run on an ordinary thread pool. Numba's own `prange` compiles several
times more slowly, and its pools either abort after a fork or cannot be entered from two threads.
"""

import ctypes
import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching, event

from pc3d_kernels.caching import get_fallback_directory

log = logging.getLogger("pc3d_kernels")

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_CHUNKS_PER_THREAD = 4  # several, so that a thread on a busy core does not delay the others
_MAX_ACCUMULATORS = 8  # beyond this, zeroing and summing them costs more than the threads save
_OMP_PAUSE_SOFT = 1


class _FallbackLocator(caching.InTreeCacheLocator):
    """Uses precompiled kernels or a temporary directory if installation and home are read-only."""

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> Any:
        locator = cls(py_func, py_file)
        pattern = f"{Path(py_file).stem}.{py_func.__qualname__}-*.nbi"
        is_precompiled = any(Path(locator._cache_path).glob(pattern))
        if not is_precompiled and (directory := get_fallback_directory("numba")):
            locator._cache_path = str(directory / cls.get_suitable_cache_subpath(py_file))
        return locator


class _KernelCache(caching.FunctionCache):
    """Treats a corrupt entry or a full disk as a cache miss, where Numba would raise."""

    class _impl_class(caching.CompileResultCacheImpl):
        _locator_classes = [*caching.CacheImpl._locator_classes, _FallbackLocator]  # noqa: RUF012

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except OSError, EOFError, pickle.UnpicklingError:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(sig, data)


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, and keep the machine code on disk."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)  # what `cache=True` does, with another class
    return cast(Callable[..., Any], dispatcher)


def jit_subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call. It is cached as a part of them."""
    return cast(Callable[..., Any], numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def jit_inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function for inlining in inner loops, where the call overhead would dominate."""
    compiled = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
    return cast(Callable[..., Any], compiled)


def get_thread_count() -> int:
    """Return the core count, limited by `NUMBA_NUM_THREADS` and by torch's thread setting."""
    numba_threads = int(numba.config.NUMBA_NUM_THREADS)
    get_torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return min(numba_threads, get_torch_threads()) if get_torch_threads else numba_threads


def run_in_parallel(function: Callable[..., Any], item_count: int, *args: Any, grain_size: int = 1) -> None:
    """Call `function(*args, start, stop)` on chunks of `range(item_count)`, using every thread.

    Each chunk starts at a multiple of the grain size, the minimum item count per thread.
    """
    grain_count = -(-item_count // grain_size)
    worker_count = min(get_thread_count(), grain_count)
    if worker_count <= 1:
        function(*args, 0, item_count)
        return
    chunk_size = grain_size * -(-grain_count // (worker_count * _CHUNKS_PER_THREAD))
    chunk_starts = iter(list(range(0, item_count, chunk_size)))

    def process_chunks() -> None:
        for start in chunk_starts:
            function(*args, start, min(start + chunk_size, item_count))

    futures = [_get_thread_pool(os.getpid()).submit(process_chunks) for _ in range(worker_count - 1)]
    try:
        process_chunks()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


def sum_in_parallel(
    function: Callable[..., Any], item_count: int, *args: Any, shapes: Sequence[tuple[int, ...]], grain_size: int = 1
) -> list[np.ndarray]:
    """Call `function(*args, *accumulators, start, stop)` in parallel, and return the sums.

    Each chunk has separate float32 accumulators of the given `shapes`, so the sums do not depend on
    thread scheduling.
    """
    chunk_count = max(1, min(get_thread_count(), item_count // grain_size, _MAX_ACCUMULATORS))
    accumulators = [np.zeros((chunk_count, *shape), np.float32) for shape in shapes]

    def process_chunks(first_chunk: int, stop_chunk: int) -> None:
        for chunk_index in range(first_chunk, stop_chunk):
            start = item_count * chunk_index // chunk_count
            stop = item_count * (chunk_index + 1) // chunk_count
            function(*args, *(accumulator[chunk_index] for accumulator in accumulators), start, stop)

    run_in_parallel(process_chunks, chunk_count)
    return [accumulator.sum(axis=0) if chunk_count > 1 else accumulator[0] for accumulator in accumulators]


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of `process_id`, because threads do not survive a fork."""
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, f"pc3d-{process_id}")


def _release_openmp_threads() -> None:
    """End torch's OpenMP threads, which start again on demand.

    GNU OpenMP in a forked child otherwise waits forever for the threads of its parent.
    """
    if extension := sys.modules.get("torch._C"):
        with suppress(OSError, AttributeError):  # a torch build without OpenMP
            ctypes.CDLL(extension.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


if sys.platform == "linux":
    os.register_at_fork(before=_release_openmp_threads)


class _CompilationLogger(event.Listener):
    """Logs the first compilation, which would otherwise be an unexplained delay."""

    has_logged = False

    def on_start(self, compilation: Any) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if module.startswith("pc3d_kernels") and not self.has_logged:
            self.has_logged = True
            log.info("Compiling kernels for this processor. This happens once, within a minute.")

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationLogger())
