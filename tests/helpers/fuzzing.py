"""Random corruption of file contents."""

import os
import re

FUZZ_ROUNDS = int(os.environ.get("PC3D_FUZZ", 60))
TOKENS = [b"", b"0", b"-1", b"nan", b"inf", b"1e308", b"9" * 20, b"x", b"[]", b"{}", b'"', b"\n", b"\xff"]


def generate_corrupted_copies(content, rng):
    """Return `content` truncated, or with one byte, line or token replaced."""
    offset, mutation_type = int(rng.integers(len(content))), rng.integers(5)
    if mutation_type == 0:
        return content[:offset]
    if mutation_type == 1:
        return content[:offset] + rng.bytes(1) + content[offset + 1 :]
    spans = [match.span() for match in re.finditer(rb".*\n" if mutation_type == 2 else rb"[-\w.]+", content)]
    start, stop = spans[rng.integers(len(spans))] if spans else (offset, offset)
    return content[:start] + TOKENS[rng.integers(len(TOKENS))] + content[stop:]
