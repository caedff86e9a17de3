"""Connections and transactions.

Locks are taken in one order everywhere: jobs, entitlements, hosts, wakes; within a table, by name.
"""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import psycopg
import sqlalchemy
import sqlalchemy.exc
from psycopg.rows import namedtuple_row
from pydantic_core import from_json, to_json
from sqlmodel import Session, SQLModel

from ...schemas.errors import BadInput, Unavailable
from ...schemas.tables.columns import NOW

Row = TypeVar("Row", bound=SQLModel)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

WAKE_CHANNEL = "opentwine_wake"
# A frozen process must not hold a job's lock for long. JIT only slows these short queries down.
_SESSION_OPTIONS = "-c idle_in_transaction_session_timeout=30s -c jit=off"
_CONNECT_OPTIONS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
_DEADLOCK_RETRIES = 4
_ROWS_FOR_HASH_JOIN = 32


class Transaction:
    """Plain SQL with `%(name)s` parameters for sets of rows; SQLModel for single ones."""

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self.connection = connection
        driver = connection.connection.driver_connection
        assert isinstance(driver, psycopg.Connection)
        self.driver: psycopg.Connection[Any] = driver
        self._wakes: dict[tuple[str, str], float] = {}
        self._events: list[dict[str, Any]] = []

    @cached_property
    def now(self) -> float:
        return float(self.value(f"SELECT {NOW}"))

    def skip_flush_to_disk(self) -> None:
        """For writes whose loss in a crash of PostgreSQL would cost nothing."""
        self.execute("SET LOCAL synchronous_commit = off")

    def execute(self, sql: str, /, **parameters: Any) -> int:
        """Returns the number of rows affected."""
        return self.driver.execute(sql.encode(), parameters).rowcount

    def tuples(self, sql: str, /, **parameters: Any) -> list[tuple[Any, ...]]:
        return self.driver.execute(sql.encode(), parameters).fetchall()

    def rows(self, sql: str, /, **parameters: Any) -> list[Any]:
        """Named tuples."""
        cursor = self.driver.cursor(row_factory=namedtuple_row)
        return cursor.execute(sql.encode(), parameters).fetchall()

    def row(self, sql: str, /, **parameters: Any) -> Any:
        """The first row, or None."""
        return next(iter(self.rows(sql, **parameters)), None)

    def values(self, sql: str, /, **parameters: Any) -> list[Any]:
        return [row[0] for row in self.tuples(sql, **parameters)]

    def value(self, sql: str, /, **parameters: Any) -> Any:
        return next(iter(self.values(sql, **parameters)), None)

    def insert(self, table: str, rows: Sequence[Mapping[str, Any]], then: str = "") -> None:
        """Inserts rows that have the same keys. `then` is SQL to append, such as ON CONFLICT."""
        if rows:
            columns = ", ".join(rows[0])
            self.execute(
                f"INSERT INTO {table} ({columns}) SELECT {columns} "
                f"FROM json_populate_recordset(NULL::{table}, %(rows)s::json) {then}",
                rows=to_json(rows).decode(),
            )

    def upsert(self, table: str, key: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            changes = ", ".join(f"{name} = EXCLUDED.{name}" for name in rows[0] if name not in key)
            self.insert(table, rows, f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}")

    def update(self, table: str, key: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            changes = ", ".join(f"{name} = new.{name}" for name in rows[0] if name not in key)
            self._join(f"UPDATE {table} old SET {changes} FROM", table, key, rows)

    def delete(self, table: str, keys: Sequence[Mapping[str, Any]]) -> None:
        if keys:
            self._join(f"DELETE FROM {table} old USING", table, list(keys[0]), keys)

    def _join(
        self, verb: str, table: str, key: Sequence[str], rows: Sequence[Mapping[str, Any]]
    ) -> None:
        same_key = " AND ".join(f"old.{name} = new.{name}" for name in key)
        # The planner cannot see into the JSON, and knows nothing of rows written since its last
        # statistics. Naming the leading key keeps it on the index, and a hash keeps it linear.
        many = len(rows) > _ROWS_FOR_HASH_JOIN
        if many:
            self.execute("SET LOCAL enable_nestloop = off")
        self.execute(
            f"{verb} json_populate_recordset(NULL::{table}, %(rows)s::json) new "
            f"WHERE {same_key} AND old.{key[0]} = ANY(%(leading)s)",
            rows=to_json(rows).decode(),
            leading=list({row[key[0]] for row in rows}),
        )
        if many:
            self.execute("SET LOCAL enable_nestloop = on")

    @cached_property
    def _session(self) -> Session:
        return Session(self.connection, expire_on_commit=False)

    def get(self, table: type[Row], key: Any, *, lock: bool = False) -> Row | None:
        return self._session.get(table, key, populate_existing=True, with_for_update=lock or None)

    def save(self, row: Row) -> Row:
        """Inserts a new row, or writes the changed fields of one that `get` returned."""
        self._session.add(row)
        self._session.flush()
        return row

    def wake(self, kind: str, keys: str | Iterable[str], *, after: float = 0) -> None:
        """Once this commits, the workflows of `kind` for these keys run and look again."""
        for key in [keys] if isinstance(keys, str) else keys:
            self._wakes[kind, key] = min(after, self._wakes.get((kind, key), after))

    def notify(self, channel: str, payloads: Iterable[str]) -> None:
        self.execute(
            "SELECT pg_notify(%(channel)s, payload) FROM unnest(%(payloads)s::text[]) payload",
            channel=channel,
            payloads=list(payloads),
        )

    def record(
        self,
        kind: str,
        message: str,
        *,
        author: str = "opentwine",
        entitlement: str | None = None,
        job: str | None = None,
        host: str | None = None,
        data: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds to the event log. One with an entitlement is hidden from other teams."""
        self._events.append(
            {
                "kind": kind,
                "message": message,
                "author": author,
                "entitlement": entitlement,
                "job": job,
                "host": host,
                "data": data or {},
            }
        )

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Whatever is done inside is rolled back, wakes and events included."""
        wakes, events = dict(self._wakes), list(self._events)
        self.execute("SAVEPOINT rehearsal")
        yield
        self.execute("ROLLBACK TO SAVEPOINT rehearsal")
        # Left standing, it would hide the savepoint of an enclosing rehearsal.
        self.execute("RELEASE SAVEPOINT rehearsal")
        self._session.expunge_all()
        self._wakes, self._events = wakes, events

    def flush(self) -> None:
        """Writes the events and wakes gathered so far. No other lock may be taken after it."""
        self.insert("events", self._events)
        if self._wakes:
            rows = [
                {"kind": kind, "key": key, "due": self.now + after}
                for (kind, key), after in sorted(self._wakes.items())
            ]
            self.insert(
                "wakes",
                rows,
                "ON CONFLICT (kind, key) DO UPDATE SET stamp = wakes.stamp + 1, due = CASE "
                "WHEN wakes.signalled THEN wakes.due ELSE least(wakes.due, EXCLUDED.due) END",
            )
            self.execute(f"NOTIFY {WAKE_CHANNEL}")
        self._events, self._wakes = [], {}


class Database:
    def __init__(self, url: str, connections: int = 16) -> None:
        try:
            parsed = sqlalchemy.make_url(url).set(drivername="postgresql+psycopg")
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise BadInput(
                "the database's URL must look like postgresql://USER@HOST/NAME"
            ) from None
        self._conninfo = parsed.set(drivername="postgresql").render_as_string(hide_password=False)
        # The URL's own options come last, and so win.
        options = " ".join([_SESSION_OPTIONS, *parsed.normalized_query.get("options", ())])
        defaults = {key: each for key, each in _CONNECT_OPTIONS.items() if key not in parsed.query}
        self._connect_options = {**defaults, "options": options}
        self._threads = ThreadPoolExecutor(connections, "database")
        self.engine = sqlalchemy.create_engine(
            parsed,
            pool_size=connections,
            max_overflow=0,
            pool_timeout=15,
            pool_use_lifo=True,
            pool_pre_ping=True,
            json_deserializer=from_json,
            # A plan that is kept from when a table was small would scan it once it is large.
            connect_args={**self._connect_options, "prepare_threshold": None},
        )

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        try:
            with self.engine.begin() as connection:
                transaction = Transaction(connection)
                yield transaction
                transaction.flush()
        except sqlalchemy.exc.TimeoutError as error:
            raise Unavailable("every connection to the database is busy") from error
        except (sqlalchemy.exc.OperationalError, psycopg.OperationalError) as error:
            cause = getattr(error, "orig", error)
            if isinstance(cause, psycopg.errors.DeadlockDetected):
                raise Deadlock("the database is busy; try again") from error
            raise Unavailable(f"the database is unavailable: {_first_line(cause)}") from error

    def run(
        self,
        work: Callable[Concatenate[Transaction, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Runs `work` in a transaction, again if PostgreSQL ends it to break a deadlock."""
        for _ in range(_DEADLOCK_RETRIES):
            try:
                with self.transaction() as transaction:
                    return work(transaction, *arguments, **keywords)
            except Deadlock:
                time.sleep(random.uniform(0.01, 0.1))
        with self.transaction() as transaction:
            return work(transaction, *arguments, **keywords)

    async def call(
        self,
        work: Callable[Concatenate[Transaction, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """`run`, off the event loop."""
        call = partial(self.run, work, *arguments, **keywords)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def listen(self, channels: Iterable[str]) -> psycopg.AsyncConnection[Any]:
        connection = await psycopg.AsyncConnection.connect(
            self._conninfo, autocommit=True, **self._connect_options
        )
        for channel in channels:
            await connection.execute(f"LISTEN {channel}".encode())
        return connection

    def close(self) -> None:
        self.engine.dispose()


class Deadlock(Unavailable):
    pass


def _first_line(error: object) -> str:
    return next(iter(str(error).splitlines()), "no answer")
