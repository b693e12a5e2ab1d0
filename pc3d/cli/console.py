"""Console output. Results go to standard output; warnings, errors and progress go to standard error.

Nothing here interprets markup, so file names and class names are printed verbatim.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from pc3d.core.errors import OutOfDomainError
from pc3d.core.progress import ProgressCallback

if TYPE_CHECKING:
    from pathlib import Path

    from pc3d.core.cloud import NoiseCode, Segmentation

_NOISE_DESCRIPTIONS = {"LOW": "low", "HIGH": "high", "WITHHELD": "withheld", "ZERO_POSITION": "at 0,0,0"}


def print_result(*lines: str) -> None:
    typer.echo("\n".join(map(_escape_control_characters, lines)))


def print_warning(text: str) -> None:
    typer.echo(_escape_control_characters(text), err=True)


def print_error(error: BaseException) -> None:
    print_warning(f"pc3d: {format_error(error)}")


def format_error(error: BaseException) -> str:
    if isinstance(error, OutOfDomainError):
        return f"{error}, or pass --force"
    if isinstance(error, MemoryError):
        return "out of memory; free memory, or set a lower --memory"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}; check the path and its permissions"
    return str(error)


def print_table(rows: Sequence[Sequence[str]], left_aligned_columns: Container[int] = ()) -> None:
    """Print `rows` unwrapped. The first column and `left_aligned_columns` are left-aligned, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(widths[index]) if index == 0 or index in left_aligned_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        )
        print_result("  ".join(["", *cells]).rstrip())


def format_percent(fraction: float | None) -> str:
    return "absent" if fraction is None else f"{100 * fraction:.1f}"


def print_summary(path: Path, result: Segmentation) -> None:
    print_class_counts(path, result.counts(), result.unusable, result.count_noise())


def print_class_counts(
    path: Path, counts: Mapping[str, int], unusable_count: int, noise_counts: Mapping[NoiseCode, int]
) -> None:
    """Print a written cloud's most frequent classes, and its noise points by kind."""
    labelled_count, noise_count = sum(counts.values()), sum(noise_counts.values())
    row_count = labelled_count + noise_count + unusable_count
    summary = ", ".join(f"{name} {count / row_count:.0%}" for name, count in Counter(counts).most_common(5) if count)
    suffix = f"; {unusable_count:,} rows with NaN or infinity have no label" if unusable_count else ""
    print_result(f"{path}: {labelled_count:,} points labelled{f' ({summary})' if summary else ''}{suffix}")
    if noise_count:
        kinds = ", ".join(
            f"{count:,} {_NOISE_DESCRIPTIONS[code.name]}" for code, count in sorted(noise_counts.items()) if count
        )
        print_result(f"  noise: {noise_count:,} point{'s' * (noise_count != 1)} excluded ({kinds})")


@contextmanager
def show_progress_bar(enabled: bool = True) -> Iterator[ProgressCallback]:
    """Yield a progress callback. Its bar shows the remaining time, and is drawn only on a terminal."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        disable=not (enabled and console.is_terminal),
        redirect_stdout=Console().is_terminal,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda title, done, total: bar.update(task, description=title, completed=done, total=total)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage())


@contextmanager
def redirect_log_messages() -> Iterator[None]:
    """Print the library's log messages and warnings as plain lines."""
    handler, loggers = _ConsoleHandler(), [logging.getLogger(name) for name in ("pc3d", "pc3d_kernels")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *args, **kwargs: print_warning(f"warning: {message}")
            yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def _escape_control_characters(text: str) -> str:
    """Escape control characters, so that a name cannot inject a newline or a terminal escape sequence."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
