"""Timing utilities for the benchmarks. Jobs are interleaved, so that drift in CPU speed affects all equally."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


def measure_seconds[Result](job: Callable[[], Result]) -> tuple[Result, tuple[float, float]]:
    """Run `job` once, and return its result with its wall-clock and CPU seconds."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    return job(), (time.perf_counter() - wall_start, time.process_time() - cpu_start)


def measure_median_times(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return the median seconds of each job, after one warm-up run."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            time.sleep(0.05)  # the previous job's threads spin before they sleep
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def print_timings(title: str, jobs: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Print each job's time, and how many times faster the first one is."""
    times = measure_median_times(jobs, rounds)
    baseline_seconds = next(iter(times.values()))
    print(title)
    for index, (name, seconds) in enumerate(times.items()):
        ratio = f"{seconds / baseline_seconds:7.1f}x" if index else ""
        print(f"  {name:<28}{1000 * seconds:10.1f} ms{ratio}", flush=True)


@contextmanager
def track_peak_memory() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the peak growth of this process's resident bytes. Linux only."""

    def read_kilobytes(key: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")
    initial_kilobytes = read_kilobytes("VmRSS")
    yield lambda: 1024 * (read_kilobytes("VmHWM") - initial_kilobytes)
