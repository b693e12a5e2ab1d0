"""Data echoing (Choi et al., 2019): reuse each batch when the GPU is faster than data preparation.

The batch of a step depends only on the step's index.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator

_ECHO_SPACING = 4  # new batches between two echoes of one, so that the optimiser's momentum decays


def echo_batches[T](load_from: Callable[[int], Iterator[T]], step: int, echo_count: int) -> Iterator[tuple[T, int]]:
    """Yield the batch and the echo index of every step from `step` on.

    Args:
        load_from: returns an iterator over the batches from a batch index on.
    """
    first_index, first_echo = divmod(step, echo_count)
    batches, span = load_from(first_index), _ECHO_SPACING * (echo_count - 1)
    buffer = deque(itertools.islice(batches, span), maxlen=span + 1)
    for batch in batches:
        buffer.append(batch)
        for echo in range(first_echo, echo_count):
            yield buffer[_ECHO_SPACING * echo], echo
        first_echo = 0
