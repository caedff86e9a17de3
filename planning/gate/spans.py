"""Sets of task indexes as spans, whose size does not grow with a run of consecutive indexes."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

# Each is a first index, and the index after the last. They are in order and do not touch.
Spans = list[tuple[int, int]]


def of(indexes: Iterable[int], others: Iterable[tuple[int, int]] = ()) -> Spans:
    """`others` are more spans, in any order, that share no index with the rest."""
    joined: Spans = []
    for start, stop in sorted([*((index, index + 1) for index in indexes), *others]):
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], stop)
        else:
            joined.append((start, stop))
    return joined


def members(spans: Iterable[tuple[int, int]]) -> Iterator[int]:
    return (index for start, stop in spans for index in range(start, stop))


def size(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def without(spans: Spans, indexes: Collection[int]) -> Spans:
    holes = sorted(indexes)
    left: Spans = []
    for start, stop in spans:
        inside = holes[bisect_left(holes, start) : bisect_left(holes, stop)]
        left += zip([start, *(hole + 1 for hole in inside)], [*inside, stop], strict=True)
    return [(start, stop) for start, stop in left if start < stop]


def split(spans: Spans, count: int) -> tuple[list[int], Spans]:
    """The lowest `count` indexes, and the rest."""
    first = list(islice(members(spans), count))
    return first, without(spans, first)
