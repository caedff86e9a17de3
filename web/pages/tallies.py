"""Counts over a whole fleet, kept for a moment and refreshed behind the request that wants them."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...schemas.errors import Refusal

log = logging.getLogger(__name__)
Value = TypeVar("Value")

# A slow count rests this many times as long as it took, which bounds its share of the database.
_REST = 10
_MOST_KEPT = 256
_AT_ONCE = 3


@dataclass(frozen=True)
class Counted(Generic[Value]):
    # None while the first count is still being made.
    value: Value | None
    # Seconds since the count ended.
    age: float = 0.0


@dataclass
class _Entry:
    value: Any = None
    made_at: float = 0.0
    took: float = 0.0
    error: Exception | None = None
    refresh: asyncio.Task[None] | None = None


class Tallies:
    """A count that last took less than `quick` seconds is made afresh for each request, so that
    a small fleet's pages never lag. No request waits longer than `patience`."""

    def __init__(self, *, quick: float, patience: float) -> None:
        self._quick, self._patience = quick, patience
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def get(self, key: Hashable, count: Callable[[], Awaitable[Value]]) -> Counted[Value]:
        """The key must hold all that the result depends on, who may see it included."""
        entry = self._entries.setdefault(key, _Entry())
        self._entries.move_to_end(key)
        if len(self._entries) > _MOST_KEPT:
            _, dropped = self._entries.popitem(last=False)
            if dropped.refresh:
                dropped.refresh.cancel()
        quick = entry.took < self._quick
        rested = time.monotonic() - entry.made_at > _REST * entry.took
        if entry.refresh is None and (quick or rested):
            entry.refresh = asyncio.create_task(self._refresh(entry, count))
        if entry.refresh and quick:
            await asyncio.wait([entry.refresh], timeout=self._patience)
        if entry.error:
            raise entry.error.with_traceback(None)
        return Counted(entry.value, time.monotonic() - entry.made_at if entry.made_at else 0.0)

    async def _refresh(self, entry: _Entry, count: Callable[[], Awaitable[Any]]) -> None:
        try:
            async with self._turns:
                began = time.monotonic()
                entry.value, entry.error = await count(), None
                entry.made_at = time.monotonic()
                entry.took = entry.made_at - began
        except Exception as error:
            # What is gone or forbidden by now must not go on being shown.
            entry.value, entry.error, entry.took = None, error, 0
            if not isinstance(error, Refusal):
                log.exception("a count for the pages failed")
        finally:
            entry.refresh = None
