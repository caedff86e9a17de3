"""A cache for slow queries, such as counts over the whole fleet. It refreshes in the background."""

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

# A slow query is not repeated for this many times its duration, to limit its database load.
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
    """A query that last took under `quick` seconds runs again for each request.

    So a small fleet's pages are never stale. No request waits longer than `timeout` seconds.
    """

    def __init__(self, *, quick: float, timeout: float) -> None:
        self._quick, self._timeout = quick, timeout
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._at_once = asyncio.Semaphore(_AT_ONCE)

    async def get(self, key: Hashable, count: Callable[[], Awaitable[Value]]) -> Counted[Value]:
        """The key must include everything that the result depends on, including who may see it."""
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
            await asyncio.wait([entry.refresh], timeout=self._timeout)
        if entry.error:
            raise entry.error.with_traceback(None)
        return Counted(entry.value, time.monotonic() - entry.made_at if entry.made_at else 0.0)

    async def _refresh(self, entry: _Entry, count: Callable[[], Awaitable[Any]]) -> None:
        try:
            async with self._at_once:
                began = time.monotonic()
                entry.value, entry.error = await count(), None
                entry.made_at = time.monotonic()
                entry.took = entry.made_at - began
        except Exception as error:
            # Drop the cached value: it may have been deleted, or the caller may have lost access.
            entry.value, entry.error, entry.took = None, error, 0
            if not isinstance(error, Refusal):
                log.exception("a count for the pages failed")
        finally:
            entry.refresh = None
