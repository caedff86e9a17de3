"""Shows an unexpected error in a step to those who wait for it. Temporal then tries it again."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..schemas import names
from ..schemas.errors import Refusal
from ..store.db import Database, Transaction, outbox
from ..store.shard import jobs

_LONGEST = 300


def describe(error: Exception) -> str:
    """Only the first line, since a database error goes on to quote the statement's values."""
    words = "".join(filter(str.isprintable, str(error).partition("\n")[0]))[:_LONGEST]
    return f"the scheduler fails on it, and keeps trying: {type(error).__name__}: {words}"


@contextmanager
def shown(database: Database, kind: str | None, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if kind and not isinstance(error, Refusal):
            database.run(_record, kind, key, describe(error))
        raise


def _record(tx: Transaction, kind: str, key: str, fault: str) -> None:
    if kind == names.JOB:
        jobs.set_waiting(tx, key, fault)
    outbox.note_fault(tx, kind, key, fault)
