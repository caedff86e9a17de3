"""The one way to reach the database.

Read with SQL that has `%(name)s` parameters. Write rows with `insert`, `update`, `upsert` and
`delete`, which take the table's name and key from its class in `schemas/tables`. A row is a
mapping, a planner's record or an instance of that class.

Locks are taken in one order everywhere: jobs, entitlements, hosts, the outbox. Within a table they
are taken by name.

A transaction runs in one store, which is the region's database or a shard's own. `region`, `at` and
`each_store` give a transaction in another store. In a region with one database they all give the
transaction itself. See `Group` for how such transactions commit.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, TypeVar

import psycopg
import sqlalchemy
from psycopg.rows import dict_row, namedtuple_row
from pydantic_core import to_json
from sqlmodel import SQLModel

from ...planning.records import Event
from ...schemas.errors import Unavailable
from ...schemas.tables import control
from ...schemas.tables.columns import NOW

Model = TypeVar("Model", bound=SQLModel)
Record = TypeVar("Record")
Table = type[SQLModel]

OUTBOX_CHANNEL = "opentwine_outbox"
# The name of the region's store. A shard's own store has the shard's name.
REGION = ""

_ROWS_FOR_HASH_JOIN = 32
# A notification holds 8,000 bytes, and a name up to 63.
_NAMES_PER_NOTIFICATION = 100
# Slots beyond these are dropped from an outbox entry, and its next round is then a whole one.
_MOST_REPORTED = 5000


class Group:
    """The transactions that one piece of work has begun, at most one in each store.

    They commit one after another, the region's first. So a failure can leave the region's part
    committed without a shard's, and work that writes to both must be safe when that happens.
    """

    def __init__(self, stores: list[str], begin: Callable[[str], sqlalchemy.Connection]) -> None:
        self.stores, self._begin = stores, begin
        self.members: dict[str, Transaction] = {}
        # The statements that each new member runs first.
        self.preamble: list[str] = []
        # The stores that `each_store` has left out.
        self.missing: set[str] = set()

    def at(self, store: str) -> "Transaction":
        if store not in self.members:
            member = self.members[store] = Transaction(self._begin(store), store, self)
            for statement in self.preamble:
                member.execute(statement)
            if len(self.members) > 1:
                # No PostgreSQL can see a deadlock that spans databases, so a timeout ends it.
                for each in self.members.values():
                    each.execute("SET LOCAL lock_timeout = '5s'")
        return self.members[store]

    def run_everywhere(self, statement: str) -> None:
        for member in self.members.values():
            member.execute(statement)

    def commit(self) -> None:
        for member in self.members.values():
            member.flush()
        for store in sorted(self.members):
            self.members[store].connection.commit()


class Transaction:
    def __init__(self, connection: sqlalchemy.Connection, store: str, group: Group) -> None:
        self.connection, self.store, self.group = connection, store, group
        driver = connection.connection.driver_connection
        assert isinstance(driver, psycopg.Connection)
        self.driver: psycopg.Connection[Any] = driver
        self._signals: dict[tuple[str, str], float] = {}
        # For the signals that concern only some of a job's slots.
        self._slots: dict[tuple[str, str], list[int]] = {}
        self._events: list[Event] = []

    @property
    def region(self) -> "Transaction":
        return self.group.at(REGION)

    @property
    def has_other_stores(self) -> bool:
        return len(self.group.stores) > 1

    def at(self, store: str) -> "Transaction":
        """Raises `Unavailable` if that store is down."""
        return self.group.at(store)

    def each_store(self, stores: Iterable[str] | None = None) -> Iterator["Transaction"]:
        """Leaves out the stores that are down, and notes them in `group.missing`."""
        for store in self.group.stores if stores is None else stores:
            try:
                yield self.at(store)
            except Unavailable:
                self.group.missing.add(store)

    @cached_property
    def now(self) -> float:
        return float(self.value(f"SELECT {NOW}"))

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

    def select(self, model: type[Record], sql: str, /, **parameters: Any) -> list[Record]:
        """One `model` for each row. The columns have the names of its fields."""
        cursor = self.driver.cursor(row_factory=dict_row)
        return [model(**row) for row in cursor.execute(sql.encode(), parameters)]

    def get(self, table: type[Model], key: Any, *, lock: bool = False) -> Model | None:
        """The row with this primary key."""
        values = dict(zip(_key(table), key if isinstance(key, tuple) else [key], strict=True))
        where = " AND ".join(f"{name} = %({name})s" for name in values)
        sql = f"SELECT * FROM {table.__tablename__} WHERE {where}{' FOR UPDATE' * lock}"
        return next(iter(self.select(table, sql, **values)), None)

    def insert(self, table: Table, rows: Sequence[Any], then: str = "") -> list[Any]:
        """The rows must have the same columns. `then` is an ON CONFLICT or RETURNING clause."""
        if not rows:
            return []
        rows, name = [as_row(row) for row in rows], table.__tablename__
        names = ", ".join(rows[0])
        cursor = self.driver.cursor(row_factory=namedtuple_row).execute(
            f"INSERT INTO {name} ({names}) SELECT {names} "
            f"FROM json_populate_recordset(NULL::{name}, %(rows)s::json) {then}".encode(),
            {"rows": to_json(rows).decode()},
        )
        return cursor.fetchall() if cursor.description else []

    def upsert(self, table: Table, rows: Sequence[Any]) -> None:
        if rows:
            changes = _assignments(table, as_row(rows[0]), "EXCLUDED")
            self.insert(table, rows, f"ON CONFLICT ({', '.join(_key(table))}) DO UPDATE {changes}")

    def update(self, table: Table, rows: Sequence[Any]) -> None:
        if rows:
            changes = _assignments(table, as_row(rows[0]), "new")
            self._join(f"UPDATE {table.__tablename__} old {changes} FROM", table, rows)

    def delete(self, table: Table, rows: Sequence[Any]) -> None:
        if rows:
            self._join(f"DELETE FROM {table.__tablename__} old USING", table, rows)

    def write(self, table: Table, changes: Sequence[tuple[Any, Any]], **shared: Any) -> None:
        """Writes a planner's pairs of records, before and after. None stands for no row.

        `shared` has the columns that the records lack, such as the name of their job.
        """

        def rows(records: Iterable[Any], names: Sequence[str]) -> list[dict[str, Any]]:
            return [{name: getattr(record, name) for name in names} | shared for record in records]

        key = [name for name in _key(table) if name not in shared]
        self.delete(table, rows((before for before, after in changes if after is None), key))
        self.insert(table, [as_row(after) | shared for before, after in changes if before is None])
        if pairs := [pair for pair in changes if pair[0] is not None and pair[1] is not None]:
            # Most rounds change few columns, so only those are sent.
            old, new = zip(*pairs, strict=True)
            names = _field_names(pairs[0][0].__class__)
            before, after = (
                zip(*map(attrgetter(*names), each), strict=True) for each in (old, new)
            )
            changed = [name for name, a, b in zip(names, before, after, strict=True) if a != b]
            self.update(table, rows(new, [*key, *changed]))

    def _join(self, verb: str, table: Table, rows: Sequence[Any]) -> None:
        rows, key = [as_row(row) for row in rows], _key(table)
        same_key = " AND ".join(f"old.{name} = new.{name}" for name in key)
        # PostgreSQL cannot estimate how many rows the JSON has. The conditions on the key's columns
        # make it use the index, and ruling out nested loops avoids a quadratic plan.
        many = len(rows) > _ROWS_FOR_HASH_JOIN
        listed = {f"any_{n}": list({row[n] for row in rows}) for n in (key[:1] if many else key)}
        among = " AND ".join(f"old.{n} = ANY(%(any_{n})s)" for n in key if f"any_{n}" in listed)
        if many:
            self.execute("SET LOCAL enable_nestloop = off")
        self.execute(
            f"{verb} json_populate_recordset(NULL::{table.__tablename__}, %(rows)s::json) new "
            f"WHERE {same_key} AND {among}",
            rows=to_json(rows).decode(),
            **listed,
        )
        if many:
            self.execute("SET LOCAL enable_nestloop = on")

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Locks something that has no row, until the transaction ends."""
        function = "pg_advisory_xact_lock" + "_shared" * shared
        self.execute(f"SELECT {function}(hashtextextended(%(name)s, 0))", name=name)

    def try_lock(self, name: str) -> bool:
        """Like `lock`, but returns False if another transaction has it."""
        query = "SELECT pg_try_advisory_xact_lock(hashtextextended(%(name)s, 0))"
        return bool(self.value(query, name=name))

    def skip_flush_to_disk(self) -> None:
        """For writes whose loss in a crash of PostgreSQL would cost nothing."""
        self.execute("SET LOCAL synchronous_commit = off")

    def signal(self, kind: str, keys: str | Iterable[str], *, after: float = 0) -> None:
        """Signals these workflows once the transaction has committed. See `outbox.py`."""
        for key in [keys] if isinstance(keys, str) else keys:
            self._signals[kind, key] = min(after, self._signals.get((kind, key), after))
            self._slots.pop((kind, key), None)

    def signal_slot(self, kind: str, key: str, index: int) -> None:
        """Like `signal`, when only this slot's attempt has changed. See `shard/bookmarks.py`."""
        if (kind, key) not in self._signals or (kind, key) in self._slots:
            self._slots.setdefault((kind, key), []).append(index)
        self._signals[kind, key] = 0

    def notify(self, channel: str, payloads: Iterable[str]) -> None:
        self.execute(
            "SELECT pg_notify(%(channel)s, payload) FROM unnest(%(payloads)s::text[]) payload",
            channel=channel,
            payloads=list(payloads),
        )

    def notify_names(self, channel: str, heading: str, names: Iterable[str]) -> None:
        """Each payload is the heading and then some of the names, with spaces between them."""
        names, size = list(names), _NAMES_PER_NOTIFICATION
        if parts := [names[start : start + size] for start in range(0, len(names), size)]:
            self.notify(channel, [" ".join([heading, *part]) for part in parts])

    def record(self, kind: str, message: str, **details: Any) -> None:
        """Adds to the event log. `details` are the other fields of `Event`."""
        self._events.append(Event(kind, message, **details))

    def record_all(self, events: Iterable[Event]) -> None:
        self._events += events

    def pending_events(self) -> list[Event]:
        """Those that are not written yet, in any store."""
        return [event for tx in self.group.members.values() for event in tx._events]

    def drop_events_about(self, hosts: Collection[str]) -> None:
        for tx in self.group.members.values():
            tx._events = [event for event in tx._events if event.host not in hosts]

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Rolls back whatever is done inside, signals and events included."""
        group = self.group
        kept = {store: (dict(tx._signals), list(tx._events)) for store, tx in group.members.items()}
        group.preamble.append("SAVEPOINT dry_run")
        group.run_everywhere("SAVEPOINT dry_run")
        yield
        group.preamble.pop()
        group.run_everywhere("ROLLBACK TO SAVEPOINT dry_run")
        # Otherwise an enclosing dry run would roll back to this savepoint, and not to its own.
        group.run_everywhere("RELEASE SAVEPOINT dry_run")
        for store, tx in group.members.items():
            tx._signals, tx._events = kept.get(store, ({}, []))

    @property
    def first_stamp(self) -> int:
        """The stamp of a new outbox entry. It is the time, so it differs from the stamps of earlier
        entries. Otherwise a step that had read an earlier entry could remove this one as unchanged.
        """
        return int(self.now * 1e6)

    def flush(self) -> None:
        """Writes the events and signals gathered so far. No other lock may be taken after it."""
        self.insert(control.Event, self._events)
        if self._signals:
            rows = [
                {"kind": kind, "key": key, "due": self.now + after, "stamp": self.first_stamp}
                | {"reported": self._slots.get((kind, key), [])}
                for (kind, key), after in sorted(self._signals.items())
            ]
            self.insert(
                control.OutboxEntry,
                rows,
                f"""ON CONFLICT (kind, key) DO UPDATE SET
                stamp = outbox.stamp + greatest(cardinality(EXCLUDED.reported), 1),
                reported = (outbox.reported || EXCLUDED.reported)[:{_MOST_REPORTED}], due = CASE
                WHEN outbox.signalled THEN outbox.due ELSE least(outbox.due, EXCLUDED.due) END""",
            )
            self.execute(f"NOTIFY {OUTBOX_CHANNEL}")
        self._events, self._signals, self._slots = [], {}, {}


def columns(record: type, prefix: str = "") -> str:
    """The columns to select for a planner's record, in the order of its fields."""
    return ", ".join(prefix + name for name in _field_names(record))


def as_row(row: Any) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return row if isinstance(row, dict) else dict(row)
    if isinstance(row, SQLModel):
        # The database fills in a required column that has no value yet, such as a serial key.
        return {
            column.name: getattr(row, column.name)
            for column in _table(type(row)).columns
            if column.nullable or getattr(row, column.name) is not None
        }
    names = _field_names(row.__class__)
    return dict(zip(names, attrgetter(*names)(row), strict=True))


def _table(table: Table) -> sqlalchemy.Table:
    return SQLModel.metadata.tables[str(table.__tablename__)]


@cache
def _key(table: Table) -> list[str]:
    return [column.name for column in _table(table).primary_key]


@cache
def _field_names(record: Any) -> list[str]:
    return [each.name for each in fields(record)]


def _assignments(table: Table, row: Mapping[str, Any], source: str) -> str:
    return "SET " + ", ".join(
        f"{name} = {source}.{name}" for name in row if name not in _key(table)
    )
