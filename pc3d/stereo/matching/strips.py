"""Overlapping horizontal strips, which bound the memory needed to process an image."""

from typing import NamedTuple

from pc3d.core.memory import split_range


class Strip(NamedTuple):
    """The image rows that a strip produces (`rows`), and those that it reads (`rows_with_halo`)."""

    rows: slice
    rows_with_halo: slice

    @property
    def core_slice(self) -> slice:
        """The position of `rows` within `rows_with_halo`."""
        return slice(self.rows.start - self.rows_with_halo.start, self.rows.stop - self.rows_with_halo.start)


def split_into_strips(row_count: int, strip_height: int, halo: int) -> list[Strip]:
    """Split `row_count` rows into strips of at most `strip_height`, with up to `halo` more rows on each side."""
    return [
        Strip(rows, slice(max(rows.start - halo, 0), min(rows.stop + halo, row_count)))
        for rows in split_range(row_count, strip_height)
    ]
