"""Turns many concurrent requests into few transactions."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ...schemas.errors import Unavailable

Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCH = 2000


class _Waiting(NamedTuple, Generic[Item, Result]):
    item: Item
    result: asyncio.Future[Result]
    since: float


class Batcher(Generic[Item, Result]):
    """`write` returns a result or an exception for each item. Batches are `pause` seconds apart."""

    def __init__(
        self,
        write: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]],
        pause: float = 0,
    ) -> None:
        self._write, self._pause = write, pause
        self._waiting: deque[_Waiting[Item, Result]] = deque()
        self._arrived = asyncio.Event()

    async def submit(self, item: Item) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(item, result, time.monotonic()))
        self._arrived.set()
        return await result

    @property
    def delay(self) -> float:
        """How long the oldest item that is not yet written has waited."""
        return time.monotonic() - self._waiting[0].since if self._waiting else 0

    async def run(self) -> None:
        while True:
            while not self._waiting:
                self._arrived.clear()
                await self._arrived.wait()
            batch = list(self._waiting)[:_BATCH]
            await self._settle([each for each in batch if not each.result.done()])
            for _ in batch:
                self._waiting.popleft()
            await asyncio.sleep(self._pause if len(batch) < _BATCH else 0)

    async def _settle(self, batch: list[_Waiting[Item, Result]]) -> None:
        try:
            results = await self._write([each.item for each in batch]) if batch else []
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):
                # Retry one by one, so that one host's bad report does not fail the others.
                for one in batch:
                    await self._settle([one])
                return
            results = [error] * len(batch)
        for each, result in zip(batch, results, strict=True):
            if each.result.done():
                continue
            if isinstance(result, Exception):
                each.result.set_exception(result)
            else:
                each.result.set_result(result)
