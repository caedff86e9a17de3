"""Pools of connections to the region's database, and to those that shards have of their own."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import psycopg
import sqlalchemy
import sqlalchemy.exc
from pydantic_core import from_json

from ...schemas.errors import Unavailable
from .address import connection_parameters
from .hangs import HangDetector
from .transaction import REGION, Group, Transaction

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# A frozen process must not hold a job's lock for long. JIT only slows these short queries down.
# They are set after connecting, since PgBouncer refuses them as options. The URL's options win.
_SESSION_SETTINGS = """
    SELECT set_config(name, wanted, false) FROM pg_settings
    JOIN (VALUES ('idle_in_transaction_session_timeout', '30s'), ('jit', 'off')) ours (name, wanted)
    USING (name) WHERE source != 'client'"""
_RETRIES = 4
# A shard's database that has not answered is not tried again for this long, so that lists which
# leave it out do not each wait for it.
_DOWN_FOR = 2.0


class Database:
    """One store. `stores` has the region's and every shard's, by name."""

    def __init__(
        self,
        url: str,
        connections: int = 16,
        shards: Mapping[str, str] | None = None,
        store: str = REGION,
    ) -> None:
        self.store, self.stores, self._down_until = store, {store: self}, 0.0
        for name, its_url in (shards or {}).items():
            self.stores[name] = Database(its_url, connections, store=name)
            self.stores[name].stores = self.stores
        self._parameters = connection_parameters(url)
        self._threads = ThreadPoolExecutor(connections, "database")
        self.engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            pool_size=connections,
            # Work that holds a connection to one store must not wait for one to another.
            max_overflow=-1 if shards or store else 0,
            pool_timeout=15,
            pool_use_lifo=True,
            pool_pre_ping=True,
            json_deserializer=from_json,
            # No prepared statements: a plan made for a small table would scan it once it is large.
            connect_args={**self._parameters, "prepare_threshold": None},
        )
        sqlalchemy.event.listen(self.engine, "connect", _set_up_session)
        self._detector = HangDetector(self._parameters)
        if store != REGION:
            sqlalchemy.event.listen(self.engine, "do_connect", self._connect_to_shard)

    def _connect_to_shard(self, *arguments: Any) -> psycopg.Connection[Any]:
        *_, parameters = arguments
        return self._detector.connect(**parameters)

    def of_shard(self, shard: str) -> "Database":
        return self.stores.get(shard) or self.stores[REGION]

    def connect(self) -> sqlalchemy.Connection:
        if time.monotonic() < self._down_until or self._detector.hangs:
            raise Unavailable(f"{title_of(self.store)} is unavailable")
        try:
            return self.engine.connect()
        except sqlalchemy.exc.OperationalError as error:
            self._down_until = time.monotonic() + _DOWN_FOR * (self.store != REGION)
            cause = _first_line(error.orig)
            raise Unavailable(f"{title_of(self.store)} is unavailable: {cause}") from error

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        def begin(store: str) -> sqlalchemy.Connection:
            if store not in self.stores:
                raise Unavailable(f"TW_SHARD_DATABASES lacks {title_of(store)}")
            connection = opened.enter_context(self.stores[store].connect())
            connection.begin()
            return connection

        group = Group(list(self.stores), begin)
        try:
            with ExitStack() as opened:
                yield group.at(self.store)
                group.commit()
        except sqlalchemy.exc.TimeoutError as error:
            raise Unavailable("every connection to the database is busy") from error
        except (sqlalchemy.exc.DBAPIError, psycopg.Error) as error:
            cause = getattr(error, "orig", error)
            if isinstance(cause, psycopg.errors.ReadOnlySqlTransaction):
                # The server is no longer the primary. New connections look for the one that is.
                for store in group.members:
                    self.stores[store].engine.dispose()
            elif not isinstance(cause, psycopg.OperationalError):
                raise
            if isinstance(cause, psycopg.errors.DeadlockDetected | psycopg.errors.LockNotAvailable):
                raise Contention("the database is busy; try again") from error
            raise Unavailable(f"the database is unavailable: {_first_line(cause)}") from error

    def run(
        self,
        work: Callable[Concatenate[Transaction, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Runs `work` in a transaction, again after a deadlock or other `Contention`."""
        for _ in range(_RETRIES):
            try:
                with self.transaction() as transaction:
                    return work(transaction, *arguments, **keywords)
            except Contention:
                time.sleep(random.uniform(0.01, 0.1))
        with self.transaction() as transaction:
            return work(transaction, *arguments, **keywords)

    async def call(
        self,
        work: Callable[Concatenate[Transaction, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Like `run`, but in a thread, so that it does not block the event loop."""
        call = partial(self.run, work, *arguments, **keywords)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def listen(self, channels: Iterable[str]) -> psycopg.AsyncConnection[Any]:
        connection = await psycopg.AsyncConnection.connect(autocommit=True, **self._parameters)
        for channel in channels:
            await connection.execute(f"LISTEN {channel}".encode())
        return connection

    def close(self) -> None:
        for each in self.stores.values():
            each._detector.is_closed = True
            each.engine.dispose()


class Contention(Unavailable):
    """Another transaction has got in the way, and a second try will probably succeed."""


def _set_up_session(connection: psycopg.Connection[Any], _: object) -> None:
    connection.execute(_SESSION_SETTINGS)
    connection.commit()


def title_of(store: str) -> str:
    return f"the database of {store}" if store else "the database"


def _first_line(error: object) -> str:
    return next(iter(str(error).splitlines()), "no answer")
