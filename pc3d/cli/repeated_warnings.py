"""A limit on warnings that a command would otherwise print for each of thousands of clouds."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_REPEAT_COUNT = 3


@contextmanager
def limit_repeated_warnings() -> Iterator[None]:
    """Log the first few warnings of each message template, and on success the number of the others."""
    log, counts = logging.getLogger("pc3d"), Counter[object]()

    def filter_record(record: logging.LogRecord) -> bool:
        counts[record.msg] += record.levelno == logging.WARNING
        return counts[record.msg] <= _MAX_REPEAT_COUNT

    log.addFilter(filter_record)
    try:
        yield
    finally:
        log.removeFilter(filter_record)
    if omitted_count := sum(max(count - _MAX_REPEAT_COUNT, 0) for count in counts.values()):
        log.warning("Similar warnings omitted: %d.", omitted_count)
