"""Limits the events that a host's own messages cause, so that it cannot fill the event log."""

from ..db import Transaction

MOST_PER_HOUR = 1000


def limit(tx: Transaction) -> None:
    """Drops the transaction's events about each host that has had too many in the last hour."""
    if hosts := {event.host for event in tx.pending_events() if event.host}:
        noisy = tx.region.values(
            """SELECT name FROM unnest(%(hosts)s::text[]) name WHERE %(since)s < (SELECT at
            FROM events WHERE host = name ORDER BY id DESC OFFSET %(most)s - 1 LIMIT 1)""",
            hosts=list(hosts),
            since=tx.now - 3600,
            most=MOST_PER_HOUR,
        )
        tx.drop_events_about(noisy)
