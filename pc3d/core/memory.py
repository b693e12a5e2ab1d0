"""Memory budgets, byte sizes, and splitting work into chunks."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from pc3d.core.errors import InputError, TooLargeError

_UNIT_BYTES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNIT_BYTES |= {f"{unit}i": 2 ** (10 * power) for power, unit in enumerate(_UNIT_BYTES, 1)}
BUDGET_FRACTION = 0.8  # of the available memory, since other processes may allocate more
_CGROUPS, _PROC_CGROUP_PATH = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def split_range(count: int, chunk_size: int) -> list[slice]:
    """Return slices of at most `chunk_size` that cover `range(count)`."""
    return [slice(start, min(start + chunk_size, count)) for start in range(0, count, max(chunk_size, 1))]


def parse_size(size: int | float | str) -> int:
    """Return the byte count of a number, or of a string such as "8GB" or "1.5 GiB"."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?)b?\s*", size.lower())
        byte_count = float(match[1]) * _UNIT_BYTES[match[2]] if match else 0
    else:
        byte_count = size
    if not 1 <= byte_count < float("inf"):
        raise InputError(f"{size!r} is not a memory size; pass a positive number with a unit, such as 8GB")
    return int(byte_count)


def format_size(size: float) -> str:
    """Return `size` bytes in MB or GB."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def get_default_budget() -> int:
    """Return `BUDGET_FRACTION` of the bytes available to the machine, the container and the process."""
    return int(BUDGET_FRACTION * max(0, min([psutil.virtual_memory().available, *_iterate_rlimit_available_bytes()])))


def check_memory(
    name: object, required_bytes: float, budget: int, qualifier: str = "about", kind: str = "memory"
) -> None:
    """Raise if labelling the cloud called `name` requires more than `budget` bytes."""
    if required_bytes > budget:
        raise TooLargeError(
            f"{name}: labelling it takes {qualifier} {format_size(required_bytes)} of {kind}, and the budget "
            f"is {format_size(budget)}; increase it (--memory), free memory, or split the cloud"
        )


def _iterate_rlimit_available_bytes() -> Iterator[int]:
    process = psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        yield limit - process.memory_info().vms
    # A limit may apply to this process's cgroup or to any ancestor.
    for line in _PROC_CGROUP_PATH.read_text().splitlines() if _PROC_CGROUP_PATH.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            for ancestor in (Path(group), *Path(group).parents):
                yield from _iterate_cgroup_available_bytes(_CGROUPS / controllers / ancestor.relative_to("/"))


def _iterate_cgroup_available_bytes(directory: Path) -> Iterator[int]:
    # Version 2, then version 1. The page cache is reclaimable, so only anonymous memory counts as used.
    for limit_file, usage_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        try:
            limit, statistics = ((directory / name).read_text() for name in (limit_file, "memory.stat"))
        except OSError:
            continue
        usage = re.search(rf"^{usage_key} (\d+)", statistics, re.MULTILINE)
        if limit.strip().isdigit():
            yield int(limit) - (int(usage[1]) if usage else 0)
