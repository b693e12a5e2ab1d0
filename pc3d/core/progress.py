"""Progress reporting for long jobs."""

from collections.abc import Callable

# Its arguments are the title of the stage, the completed amount and the total amount.
ProgressCallback = Callable[[str, float, float], None]


def ignore_progress(title: str, done: float, total: float) -> None:
    """A `ProgressCallback` that does nothing."""
