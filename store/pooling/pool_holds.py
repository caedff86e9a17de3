"""The holds that profile switches and recalls put on hosts, which the caller has locked."""

from collections.abc import Collection
from typing import Any

from ..broker import hosts
from ..db.database import Transaction


def place(tx: Transaction, names: Collection[str], **columns: Any) -> dict[str, int]:
    """Returns each host's new hold."""
    if not names:
        return {}
    tx.insert("holds", [{"host": name, **columns} for name in names])
    _announce(tx, names)
    return dict(
        tx.tuples(
            "SELECT host, id FROM holds WHERE host = ANY(%(names)s) AND owner = %(owner)s "
            "AND phase != 'ended'",
            names=list(names),
            owner=columns["owner"],
        )
    )


def end(tx: Transaction, names: Collection[str], owner: str, note: str | None = None) -> None:
    if names:
        ended = tx.values(
            "UPDATE holds SET phase = 'ended', ends_at = %(now)s, note = coalesce(%(note)s, note) "
            "WHERE host = ANY(%(names)s) AND owner = %(owner)s AND phase != 'ended' RETURNING host",
            note=note,
            now=tx.now,
            names=list(names),
            owner=owner,
        )
        _announce(tx, ended)


def _announce(tx: Transaction, names: Collection[str]) -> None:
    if names:
        hosts.refresh_closed(tx, names)
        hosts.wake_jobs_on(tx, names)
        hosts.wake_system_jobs(tx)
