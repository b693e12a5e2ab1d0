"""The exception types. Each message is one line: the file or parameter, the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class Pc3dError(Exception):
    """An error that the user can correct."""


class InputError(Pc3dError, ValueError):
    """An invalid file, array or setting."""


class NoCloudError(InputError):
    """A text or NumPy file that is not a point table, such as a log."""


class OutOfDomainError(InputError):
    """A cloud outside the domain that a model was trained on."""


class OutputError(InputError):
    """An output path that cannot be written."""


class TooLargeError(InputError):
    """A job that exceeds its memory budget."""


def escape_surrogates(text: str) -> str:
    """Make `text` encodable. A file name that is not valid UTF-8 contains lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode()


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert an ImportError in the block into a `Pc3dError` with the command that installs `extra`."""
    try:
        yield
    except ImportError as error:
        raise Pc3dError(
            f"this needs pc3d's {extra} extra ({error}); in the pc3d directory, run: pip install '.[{extra}]'"
        ) from error
