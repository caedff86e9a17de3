"""PostgreSQL's LISTEN, shared by a process. Notifications can be lost, so waiters also poll."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

from .database import Database, title_of

log = logging.getLogger(__name__)

_PRIMARY_CHECK_PERIOD = 5.0


class Notifications:
    def __init__(self, database: Database, channels: Iterable[str]) -> None:
        self._database = database
        self._channels = list(channels)
        self._handlers: dict[str, list[Callable[[str], None]]] = defaultdict(list)
        self._on_reconnect: list[Callable[[], None]] = []
        self._waiters: dict[tuple[str, str], set[asyncio.Event]] = defaultdict(set)

    def on(self, channel: str, handler: Callable[[str], None]) -> None:
        self._handlers[channel].append(handler)

    def on_reconnect(self, handler: Callable[[], None]) -> None:
        """Calls it whenever listening begins, since notifications may have been missed."""
        self._on_reconnect.append(handler)

    @contextmanager
    def watch(self, channel: str, payloads: Iterable[str]) -> Iterator["Watch"]:
        """Enter before reading, so that a change between the read and the wait is not missed."""
        event, keys = asyncio.Event(), {(channel, payload) for payload in payloads}
        for key in keys:
            self._waiters[key].add(event)
        try:
            yield Watch(event)
        finally:
            for key in keys:
                self._waiters[key].discard(event)
                if not self._waiters[key]:
                    del self._waiters[key]

    async def run(self, stores: Iterable[Database] | None = None) -> None:
        """Listens to these databases, or to all."""
        await asyncio.gather(*map(self._listen, stores or self._database.stores.values()))

    async def _listen(self, database: Database) -> None:
        complaint = ""
        while True:
            try:
                async with await database.listen(self._channels) as connection:
                    complaint = ""
                    for waiters in self._waiters.values():
                        _notify(waiters)
                    for catch_up in self._on_reconnect:
                        catch_up()
                    await self._receive(connection)
            except psycopg.Error as error:
                if complaint != str(error):
                    complaint = str(error)
                    log.warning("cannot listen to %s: %s", title_of(database.store), complaint)
            await asyncio.sleep(0.5)

    async def _receive(self, connection: psycopg.AsyncConnection[Any]) -> None:
        """Returns once the server takes no more writes, since it then has nothing to announce."""
        while await (await connection.execute("SHOW transaction_read_only")).fetchone() == ("off",):
            async for notice in connection.notifies(timeout=_PRIMARY_CHECK_PERIOD):
                _notify(self._waiters.get((notice.channel, notice.payload), ()))
                for handler in self._handlers[notice.channel]:
                    handler(notice.payload)


class Watch:
    def __init__(self, event: asyncio.Event) -> None:
        self._event = event

    async def wait(self, timeout: float) -> bool:
        """False if the time ran out first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()
        notified = self._event.is_set()
        self._event.clear()
        return notified


def _notify(waiters: Iterable[asyncio.Event]) -> None:
    for event in waiters:
        event.set()
