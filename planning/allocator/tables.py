"""Growable arrays, and small integer codes for values that many hosts share."""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

Value = TypeVar("Value", bound=Hashable)


class Codes(Generic[Value]):
    """Numbers values in the order in which they are first seen."""

    def __init__(self, *first: Value) -> None:
        self.values: list[Value] = []
        self._codes: dict[Value, int] = {}
        self.encode(first)

    def __len__(self) -> int:
        return len(self.values)

    def find(self, value: Value) -> int:
        """The value's code, or -1, which no host has."""
        return self._codes.get(value, -1)

    def code(self, value: Value) -> int:
        code = self._codes.get(value)
        if code is None:
            code = self._codes[value] = len(self.values)
            self.values.append(value)
        return code

    def encode(self, values: Iterable[Value]) -> list[int]:
        known = self._codes
        return [known[value] if value in known else self.code(value) for value in values]


def grown(table: Ints, rows: int) -> Ints:
    """The table, or a zero-padded copy, with at least so many rows."""
    if rows <= len(table):
        return table
    # A quarter more, not double: at a million hosts the slack is tens of megabytes.
    larger = np.zeros((rows + rows // 4 + 16, *table.shape[1:]), table.dtype)
    larger[: len(table)] = table
    return larger


def run_starts(ordered: Ints) -> Mask:
    """True where a run of equal values begins."""
    starts = np.ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts


def sum_before(amounts: Ints, starts: Mask) -> Ints:
    """For each entry, the sum of the earlier ones in its run. No amount may be negative."""
    before: Ints = np.cumsum(amounts) - amounts
    return before - np.maximum.accumulate(before * starts)
