"""Training batches from worker processes, under any multiprocessing start method."""

import multiprocessing
import multiprocessing.connection
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from pc3d.core.errors import Pc3dError, require_extra

with require_extra("train"):
    from accelerate.utils import recursively_apply
    from threadpoolctl import threadpool_limits

_ALIGNMENT = 64  # bytes, as torch aligns its tensors
# Python's default would import torch again in each worker, and run an unguarded script again.
_START_METHOD = "fork" if sys.platform == "linux" else None
_WORKER_EXIT_TIMEOUT = 1  # seconds
_USER_ERRORS = (Pc3dError, OSError, MemoryError)


def load_batches(dataset: Any, batch_indices: Iterable[int], worker_count: int, device: torch.device) -> Iterator[Any]:
    """Yield `dataset[index]` on `device`, for each of `batch_indices`."""
    loader = torch.utils.data.DataLoader(
        _WorkerDataset(dataset) if worker_count else dataset, None, sampler=batch_indices,
        num_workers=worker_count, pin_memory=device.type == "cuda", worker_init_fn=_limit_threads,
        multiprocessing_context=_START_METHOD if worker_count else None,
    )  # fmt: skip
    with warnings.catch_warnings():
        # The threads are idle pools and the log's writer. A worker uses none of them.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        batches = _translate_connection_errors(iter(loader)) if worker_count else iter(loader)
        return map(partial(_receive_batch, device), batches)


def limit_worker_count(worker_count: int, cpu_count: int) -> int:
    """Return at most 4 workers per CPU, or 0 in a daemon process, which cannot have children."""
    return 0 if multiprocessing.current_process().daemon else min(worker_count, 4 * cpu_count)


class _WorkerDataset(torch.utils.data.Dataset[Any]):
    """Returns errors as values, since `DataLoader` would put a traceback in their message."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        try:
            return _pack_tensors(self.dataset[index])
        except _USER_ERRORS as error:
            return error


def _translate_connection_errors(batches: Iterator[Any]) -> Iterator[Any]:
    """Raise torch's error for a dead worker also if it is killed while it sends a batch's file descriptor."""
    try:
        yield from batches
    except (ConnectionError, EOFError) as error:
        # Reap the worker now, or torch's SIGCHLD handler would raise a second error later.
        children = {child.sentinel: child for child in multiprocessing.active_children()}
        ready_sentinels = multiprocessing.connection.wait(list(children), _WORKER_EXIT_TIMEOUT)
        for sentinel, child in children.items():
            if sentinel in ready_sentinels:
                child.join()
        raise RuntimeError("DataLoader worker closed its connection") from error


def _receive_batch(device: torch.device, batch: Any) -> Any:
    if isinstance(batch, _USER_ERRORS):
        raise batch
    return recursively_apply(partial(torch.Tensor.to, device=device), batch)


def _limit_threads(worker_id: int) -> None:
    """torch limits only its own threads in a worker, and NumPy's would oversubscribe the CPU."""
    threadpool_limits(1)


def _pack_tensors(batch: Any) -> Any:
    """Copy into one shared storage: sending each takes a millisecond and a file descriptor."""
    sizes: list[int] = []
    recursively_apply(lambda tensor: sizes.append(-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT), batch)
    try:
        # A failure in the queue's feeder thread, which would do this otherwise, stalls training.
        storage = torch.empty(sum(sizes), dtype=torch.uint8).share_memory_()
    except RuntimeError as error:
        raise Pc3dError(
            f"a batch of {sum(sizes):,} bytes does not fit in shared memory; enlarge /dev/shm "
            "(docker run --shm-size), or pass --workers 0"
        ) from error
    buffers = iter(storage.split(sizes))

    def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
        strides = torch.empty_like(tensor).stride()  # images keep their channels last
        return next(buffers).view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    return recursively_apply(copy_tensor, batch)
