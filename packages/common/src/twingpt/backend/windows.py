"""Which keys each block of queries meets, in both backends' blocked attention."""

from typing import NamedTuple

QUERY_BLOCK, MAX_QUERY_BLOCKS = 128, 8


class Span(NamedTuple):
    """The queries from `start` to `end` see no key before `first`, and none from `end` on."""

    first: int
    start: int
    end: int


def spans(time: int, window: int = 0, most: int = MAX_QUERY_BLOCKS, begin: int = 0) -> list[Span]:
    """`most` bounds their number, since each adds its own kernels to a compiled program."""
    size = QUERY_BLOCK * -(-time // (QUERY_BLOCK * most))
    return [
        Span(max(start - window, 0) if window else 0, start, min(start + size, time))
        for start in range(begin, time, size)
    ]
