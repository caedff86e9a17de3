"""What lets a job's next round be partial. It is kept in the job's entry in the outbox.

Whatever changes a job, or one of its hosts, signals the job, and each signal raises the entry's
stamp. A report on attempts also appends their slots to the entry, and raises the stamp by one for
each. So if the stamp has risen by just the number of those slots, nothing else has changed. Any
other signal, and the loss of the entry, lead to a whole round.
"""

from dataclasses import dataclass

from pydantic import TypeAdapter

from ...planning.gate.partial import Bookmark
from ...schemas import names
from ..db import Transaction

_JSON = TypeAdapter(Bookmark)
_ENTRY = "(kind, key) = (%(kind)s, %(job)s)"


@dataclass(frozen=True)
class Signals:
    """What has happened to a job since its last round."""

    stamp: int
    reported: list[int]
    # None if more has changed than the attempts of the reported slots.
    bookmark: Bookmark | None


def read(tx: Transaction, job: str) -> Signals | None:
    """Call this after locking the job, and before reading its slots."""
    query = f"SELECT stamp, reported, bookmark, bookmark_stamp FROM outbox WHERE {_ENTRY}"
    row = tx.row(query, kind=names.JOB, job=job)
    if row is None:
        return None
    holds = row.bookmark and row.stamp == row.bookmark_stamp + len(row.reported)
    return Signals(row.stamp, row.reported, _JSON.validate_json(row.bookmark) if holds else None)


def write(tx: Transaction, job: str, seen: Signals, bookmark: Bookmark | None) -> None:
    """Keeps the reports that have come since `seen` was read. Call it after `outbox.end_step`."""
    tx.execute(
        "UPDATE outbox SET bookmark = %(bookmark)s, bookmark_stamp = %(stamp)s, "
        f"reported = reported[%(unseen)s:] WHERE {_ENTRY}",
        bookmark=bookmark and _JSON.dump_json(bookmark).decode(),
        stamp=seen.stamp,
        unseen=len(seen.reported) + 1,
        kind=names.JOB,
        job=job,
    )
