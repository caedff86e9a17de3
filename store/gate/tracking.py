"""Reads rows into the gate's records, and writes back only those that changed."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, Generic, TypeVar

from ..db.database import Transaction

Record = TypeVar("Record")


class Tracked(Generic[Record]):
    """The rows of one table that belong to one job."""

    def __init__(self, record: type[Record], table: str, key: Sequence[str], job: str) -> None:
        self._record, self._table, self._job = record, table, job
        self._names = [each.name for each in fields(record)]  # type: ignore[arg-type]
        self._key = list(key)
        self._key_of = attrgetter(*key, key[0])
        self._values_of = attrgetter(*self._names)
        self._stored: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def load(self, tx: Transaction) -> list[Record]:
        sql = f"SELECT {', '.join(self._names)} FROM {self._table} WHERE job = %(job)s"
        rows = tx.tuples(sql, job=self._job)
        records = [self._record(*row) for row in rows]
        self._stored = dict(zip(map(self._key_of, records), rows, strict=True))
        return records

    def changes(self, records: Iterable[Record]) -> list[tuple[Record | None, Record | None]]:
        """Pairs of what was stored and what is now, for each row that differs."""
        found: list[tuple[Record | None, Record | None]] = []
        missing = dict(self._stored)
        for record in records:
            before = missing.pop(self._key_of(record), None)
            if before != self._values_of(record):
                found.append((self._record(*before) if before else None, record))
        return found + [(self._record(*before), None) for before in missing.values()]

    def write(self, tx: Transaction, changes: list[tuple[Record | None, Record | None]]) -> None:
        gone = [before for before, after in changes if after is None]
        tx.delete(self._table, self._rows(gone, self._key))
        new = [after for before, after in changes if before is None]
        tx.insert(self._table, self._rows(new, self._names))
        pairs = [pair for pair in changes if pair[0] is not None and pair[1] is not None]
        if pairs:
            # Only the columns that differ somewhere: most rounds touch few of them.
            was, now = (
                zip(*map(self._values_of, side), strict=True) for side in zip(*pairs, strict=True)
            )
            differing = [name for name, a, b in zip(self._names, was, now, strict=True) if a != b]
            rows = self._rows([after for _, after in pairs], self._key + differing)
            tx.update(self._table, ["job", *self._key], rows)

    def _rows(self, records: Sequence[Record | None], names: list[str]) -> list[dict[str, Any]]:
        # Named twice, so that even one column comes as a tuple.
        values_of = attrgetter(*names, names[0])
        columns, job = ["job", *names], self._job
        return [dict(zip(columns, (job, *values_of(each)), strict=False)) for each in records]


def column_list(record: type, prefix: str = "") -> str:
    return ", ".join(prefix + each.name for each in fields(record))


def as_row(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}
