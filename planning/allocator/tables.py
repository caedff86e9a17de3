"""The layout of the allocator's arrays, and the few tools that work on all of them."""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

WHOLE_GPU = 1000
# Columns of a table of room: free CPU, memory and disk; the most free room on any one GPU; and the
# number of unused GPUs.
CPU, MEMORY, DISK, GPU_PART, GPUS = range(5)
# Columns of a table of traits, all codes.
OWNER, KIND, PROFILE, CLOSED, DOMAIN, RACK = range(6)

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
    """The table, or a zero-padded copy, with at least `rows` rows."""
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


def magnitude(amounts: Ints) -> Ints:
    """Equal for amounts within the same power of two."""
    exponents: Ints = np.frexp(np.maximum(amounts, 0))[1]
    return exponents


def noise(keys: Ints, seed: int) -> Ints:
    """Sixteen bits for each key, which look random and differ from seed to seed."""
    mixed = (keys.astype(np.int64) + (seed * 0x9E3779B1 + 1) % 2**32) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D >> 47) & 0xFFFF


class Tally:
    """Sums of counts by key, looked up for many keys at once."""

    def __init__(self, keys: Ints, counts: Ints) -> None:
        self._keys, self._sums = keys, counts
        if len(keys):
            self._keys, position = np.unique(keys, return_inverse=True)
            self._sums = np.bincount(position, counts).astype(np.int64)

    def of(self, keys: Ints) -> Ints:
        if not len(self._keys):
            return np.zeros(len(keys), np.int64)
        position = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        sums: Ints = self._sums[position] * (self._keys[position] == keys)
        return sums
