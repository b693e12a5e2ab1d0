"""The training loop, on accelerate: one process or many, on the CPU or with CUDA."""

import copy
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from pc3d.core.errors import InputError, Pc3dError, TooLargeError, escape_surrogates, require_extra
from pc3d.core.files import AnyPath
from pc3d.core.memory import format_size, get_default_budget
from pc3d.core.serialization import ParameterLimit
from pc3d.ops.backend import has_bfloat16, select_device, translate_gpu_memory_error
from pc3d.training.data_echoing import echo_batches
from pc3d.training.data_loading import limit_worker_count, load_batches
from pc3d.training.optimizer import build_optimizer
from pc3d.training.recipes.recipe import Recipe, StereoRecipe
from pc3d.training.registry import build_task
from pc3d.training.run import RunDirectory, TrainingState
from pc3d.training.task import CacheOptions, Task

with require_extra("train"):
    from accelerate import Accelerator
    from accelerate.utils import InitProcessGroupKwargs, broadcast
    from joblib import cpu_count
    from torch.utils.tensorboard import SummaryWriter

log = logging.getLogger("pc3d")

_SAVE_INTERVAL_SECONDS = 60
_LOG_INTERVAL_STEPS = 10
_MAX_DEFAULT_WORKERS = 16
_BYTES_PER_PARAMETER = 20  # weight, average, gradient and two optimizer moments


class Observer:
    """Receives the events of a run, in the main process only. Override the methods that you need."""

    def preparing(self, title: str, done: float, total: float) -> None:
        """Called while the data is read or cached."""

    def planned(self, task: Any, state: TrainingState) -> None:
        """Called when training starts, or resumes from `state`."""

    def stepped(self, state: TrainingState, loss: float) -> None:
        """Called after each optimiser step."""

    def validated(self, state: TrainingState, score: Any, is_best: bool) -> None:
        """Called after each validation. `score` is a `Confusion` or a `StereoScore`."""


def train(
    recipe: Recipe | StereoRecipe,
    data: AnyPath,
    out: AnyPath,
    *,
    resume: bool = False,
    device: str = "auto",
    workers: int | None = 0,
    cache: AnyPath | None = None,
    observer: Observer | None = None,
) -> RunDirectory:
    """Train on the directory `data`, and store the run in the directory `out`.

    Args:
        workers: the number of processes that build the cache and prepare batches; None uses the idle
            cores. The result does not depend on it.
        cache: the directory of the voxelized clouds; by default `out`/cache.
    """
    run, torch_device = RunDirectory(Path(out)), select_device(device)
    if workers is not None and workers < 0:
        raise InputError(f"workers must be 0 or more, got {workers}")
    run.check_writable(resume)
    run.check_recipe_type(recipe)
    accelerator = _create_accelerator(torch_device)
    observer = observer if observer and accelerator.is_main_process else Observer()
    reserved_thread_count = int(
        torch_device.type == "cpu" and torch.get_num_threads() > 1 and recipe.training.has_small_steps
    )
    workers = _count_idle_cores(torch_device) + reserved_thread_count if workers is None else workers
    workers = limit_worker_count(workers, cpu_count())
    # The main process builds the cache, which the others then read.
    with accelerator.local_main_process_first(), _translate_worker_exit(run):
        task = build_task(recipe, Path(data), run, CacheOptions(cache, workers, observer.preparing))
    lock = run.acquire_lock(resume) if accelerator.is_main_process else nullcontext()
    with (
        lock,
        _reserve_threads(reserved_thread_count),
        translate_gpu_memory_error(run.directory),
        _translate_worker_exit(run),
        torch.random.fork_rng(devices=[]),
    ):
        run.check_recipe(task.recipe)
        if resume and accelerator.is_main_process and not run.is_started:
            log.warning("%s has no run to resume, so a new one starts.", run.directory)
        _Trainer(task, run, accelerator, observer).run_training(workers)
    return run


def _create_accelerator(device: torch.device) -> Accelerator:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    precision = "no" if device.type == "cpu" else "bf16" if has_bfloat16(device) else "fp16"
    # The other processes wait while one builds the cache, which can take hours.
    process_group_timeout = InitProcessGroupKwargs(timeout=timedelta(days=1))
    return Accelerator(cpu=device.type == "cpu", mixed_precision=precision, kwargs_handlers=[process_group_timeout])


@contextmanager
def _reserve_threads(reserved_thread_count: int) -> Iterator[None]:
    """Reduce torch's thread count even without a worker, since floating-point sums depend on it."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count - reserved_thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _count_idle_cores(device: torch.device) -> int:
    core_count = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else min(max(core_count - 1, 0), _MAX_DEFAULT_WORKERS)


@contextmanager
def _translate_worker_exit(run: RunDirectory) -> Iterator[None]:
    """Turn a worker's exit into `Pc3dError`. torch raises it from a SIGCHLD handler, at any point."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, BrokenExecutor) or str(error).startswith("DataLoader worker")):
            raise
        raise Pc3dError(
            f"{run.directory}: a worker process was terminated, probably out of memory; continue with "
            "--resume and fewer --workers"
        ) from error


@contextmanager
def _open_summary_writer(directory: Path, purge_step: int) -> Iterator[SummaryWriter]:
    with ExitStack() as stack:
        if escape_surrogates(str(directory)) != str(directory):  # TensorBoard needs a UTF-8 path
            directory.mkdir(exist_ok=True)
            link = Path(stack.enter_context(TemporaryDirectory())) / "log"
            link.symlink_to(directory.absolute())
            directory = link
        yield stack.enter_context(SummaryWriter(directory, purge_step=purge_step))


class _LossModule(nn.Module):
    """Maps a batch to its loss, as one module for accelerate to wrap."""

    def __init__(self, task: Task, network: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.task, self.network, self.device = task, network, device

    def forward(self, batch: Any) -> torch.Tensor:
        return self.task.compute_loss(self.network, batch, self.device)


class _Trainer:
    def __init__(self, task: Task, run: RunDirectory, accelerator: Accelerator, observer: Observer) -> None:
        self.task, self.run, self.accelerator, self.observer = task, run, accelerator, observer
        self.settings, self.device = task.recipe.training, accelerator.device
        torch.manual_seed(self.settings.seed)
        budget = get_default_budget()
        size_error = TooLargeError(
            f"{run.directory}: training this network takes more than the {format_size(budget)} of "
            "memory available; reduce its widths or its layers"
        )
        with ParameterLimit(budget // _BYTES_PER_PARAMETER, size_error):
            self.network = task.build_network()
        self.network.to(self.device)
        self.averaged_network = copy.deepcopy(self.network).requires_grad_(False).eval()
        self.modules = nn.ModuleDict({"network": self.network, "averaged": self.averaged_network})
        optimizer = build_optimizer(self.network, self.settings.optimizer, self.settings.weight_decay)
        self.state = run.restore_state(task.digest, self.modules, optimizer)
        loss_module = _LossModule(task, self.network, self.device)
        self.loss_module, self.optimizer = accelerator.prepare(loss_module, optimizer)
        self.current_tensors, self.averaged_tensors = (
            [tensor.detach() for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
            for network in self.modules.values()
        )
        self.summary_writer: SummaryWriter | None = None

    def run_training(self, worker_count: int) -> None:
        accelerator, state = self.accelerator, self.state
        self.observer.planned(self.task, state)
        if accelerator.is_main_process:
            self.run.write_recipe(self.task.recipe)
            self._save_state()
        batches = echo_batches(partial(self._load_batches, worker_count), state.step, self.settings.echoes)

        start_time, last_save_seconds = time.monotonic() - state.seconds, state.seconds
        writer_context = _open_summary_writer(self.run.directory / "log", state.step + 1)
        with writer_context if accelerator.is_main_process else nullcontext() as self.summary_writer:
            while state.progress < 1:
                loss = self._run_step(self.task.echo_batch(*next(batches)))
                is_validation_due = self._advance_state(time.monotonic() - start_time)
                self.observer.stepped(state, loss)
                if is_validation_due:
                    self._run_validation()
                if accelerator.is_main_process and (
                    is_validation_due or state.seconds > last_save_seconds + _SAVE_INTERVAL_SECONDS
                ):
                    self._save_state()
                    last_save_seconds = state.seconds
        accelerator.wait_for_everyone()

    def _load_batches(self, worker_count: int, first_index: int) -> Iterator[Any]:
        """Return an iterator over this process's batches, from `first_index` on."""
        process_count = self.accelerator.num_processes
        batch_indices = itertools.count(first_index * process_count + self.accelerator.process_index, process_count)
        return load_batches(self.task.build_dataset(), batch_indices, worker_count, self.device)

    def _run_step(self, batch: Any) -> float:
        step, learning_rate = self.state.step, self.settings.compute_learning_rate(self.state.progress)
        # Dropout must not depend on where a run was resumed.
        torch.manual_seed(hash((self.settings.seed, step, self.accelerator.process_index)))
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        loss = self.loss_module(batch)
        if not math.isfinite(value := loss.item()):
            raise Pc3dError(
                f"{self.run.directory}: the loss is {value} at step {step + 1}; "
                "start a new run with a lower training.learning_rate"
            )
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

        # The moving average spans a fixed fraction of the steps so far.
        update_weight = 1 / max(1, self.settings.averaging * (step + 1))
        torch._foreach_lerp_(self.averaged_tensors, self.current_tensors, update_weight)
        if self.summary_writer and step % _LOG_INTERVAL_STEPS == 0:
            self.summary_writer.add_scalar("train/loss", value, step + 1)
            self.summary_writer.add_scalar("train/learning_rate", learning_rate, step + 1)
        return value

    def _advance_state(self, seconds: float) -> bool:
        """Count a step, and return whether a validation is due."""
        settings, state = self.settings, self.state
        previous_progress = state.progress
        state.step, state.seconds = state.step + 1, seconds
        state.progress = state.step / settings.steps
        if settings.minutes is not None:
            time_progress = torch.tensor(seconds / 60 / settings.minutes, device=self.device)
            # Processes must agree on when to stop, so all use the main process's clock.
            state.progress = min(1, max(state.progress, broadcast(time_progress).item()))
        return int(state.progress * settings.validations) > int(previous_progress * settings.validations)

    def _run_validation(self) -> None:
        """Score the averaged weights, with the held-out samples split among the processes, and save the models."""
        task, accelerator, state = self.task, self.accelerator, self.state
        score, is_best = None, True
        if task.held_out:
            broadcast(list(self.averaged_network.buffers()))  # batch norm statistics differ between processes
            samples = task.held_out[accelerator.process_index :: accelerator.num_processes]
            totals = torch.tensor(task.accumulate_metrics(self.averaged_network, samples, self.device)).to(self.device)
            score, selection_score, metrics = task.compute_metrics(accelerator.reduce(totals, "sum").cpu().numpy())
            is_best, state.best = selection_score >= state.best, max(selection_score, state.best)
            self.observer.validated(state, score, is_best)
            for name, value in metrics.items():
                if self.summary_writer:
                    self.summary_writer.add_scalar(f"held_out/{name}", value, state.step)
        if accelerator.is_main_process:
            for path in [self.run.last, self.run.best] if is_best else [self.run.last]:
                task.save_model(self.averaged_network, score, path)

    def _save_state(self) -> None:
        self.run.save_state(self.state, self.modules, self.optimizer)
