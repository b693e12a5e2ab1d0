"""The progress display of downloads, which the command sets at start-up."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from pc3d.core.progress import ProgressCallback, ignore_progress

# Opens the progress display of one download. Any call that loads a model may download, so it is not a parameter.
download_progress: ContextVar[Callable[[], AbstractContextManager[ProgressCallback]]] = ContextVar(
    "download_progress", default=lambda: nullcontext(ignore_progress)
)
