"""Detection of a spreadsheet's total row, which would otherwise be read as a distant point."""

from collections.abc import Sequence

import numpy as np

MAX_SPREADSHEET_ROWS = 1 << 20
_MIN_SUMMED_ROWS = 5
_TOLERANCE = 1e-4  # spreadsheets export the displayed digits


def has_total_row(chunks: Sequence[Sequence[np.ndarray]]) -> bool:
    """Return whether the last x, y and z are the sums of all previous ones.

    Args:
        chunks: the (N,) x, y and z columns of each chunk of a table.
    """
    is_outlier = False
    for axis_chunks in zip(*chunks, strict=True):
        if len(values := np.concatenate(axis_chunks)) <= _MIN_SUMMED_ROWS:
            return False
        previous, last = values[:-1][np.isfinite(values[:-1])], values[-1]
        with np.errstate(all="ignore"):  # any finite value may occur
            if not (np.isfinite(last) and np.isclose(last, previous.sum(), rtol=_TOLERANCE, atol=0)):
                return False
            # A repeated point among zeros, or a repeated no-data value, also equals the sum.
            is_outlier |= bool(abs(last) > 1.5 * np.abs(previous).max(initial=0) > 0)
    return is_outlier
