"""The queue of notifications. It is filled from the event log, apart from any other work."""

from dataclasses import dataclass

from ...schemas.tables.notifications import Delivery, Destination
from ..db import Transaction

# An event is written as its transaction ends, so it is committed well within this time.
_COMMIT_SECONDS = 60.0
# A claimed message is tried again after this long, in case its server has died.
_CLAIM_SECONDS = 120.0
_LONGEST_PAUSE = 300.0
GIVE_UP_AFTER = 86_400.0


@dataclass(frozen=True)
class Claimed:
    event: int
    destination: str
    tries: int
    created_at: float
    kind: str
    message: str
    job: str | None


def queue_new_events(tx: Transaction) -> None:
    """A team is sent its own events, and those that belong to no team."""
    tx.execute(
        """INSERT INTO deliveries (event, destination, due)
        SELECT DISTINCT e.id, s.destination, %(now)s FROM subscriptions s,
            LATERAL (SELECT id, kind, entitlement FROM events WHERE id > s.read_up_to OFFSET 0) e
        WHERE e.kind = ANY(s.events) AND coalesce(e.entitlement = s.entitlement, true)
        ORDER BY 1, 2 ON CONFLICT DO NOTHING""",
        now=tx.now,
    )
    tx.execute(
        """UPDATE subscriptions SET read_up_to = newest, newest = log.id, marked_at = %(now)s
        FROM (SELECT max(id) AS id FROM events) log
        WHERE marked_at < %(before)s AND read_up_to < log.id""",
        now=tx.now,
        before=tx.now - _COMMIT_SECONDS,
    )


def claim(tx: Transaction, busy: list[str]) -> list[Claimed]:
    """The next message of each destination, other than those that the caller is sending to."""
    return tx.select(
        Claimed,
        """UPDATE deliveries d SET due = %(now)s + %(claim)s, tries = d.tries + 1
        FROM destinations t, LATERAL (SELECT event FROM deliveries WHERE destination = t.name
            AND due <= %(now)s ORDER BY due, tries, event LIMIT 1 FOR UPDATE SKIP LOCKED) next
            LEFT JOIN events e ON e.id = next.event
        WHERE (d.event, d.destination) = (next.event, t.name) AND t.name != ALL(%(busy)s::text[])
        RETURNING d.event, d.destination, d.tries, d.created_at, coalesce(e.kind, '') AS kind,
            coalesce(e.message, 'The event has been deleted.') AS message, e.job""",
        now=tx.now,
        claim=_CLAIM_SECONDS,
        busy=busy,
    )


def record_try(tx: Transaction, sent: Claimed, error: str) -> None:
    is_too_old = tx.now - sent.created_at > GIVE_UP_AFTER
    retry_at = tx.now + min(2.0 ** min(sent.tries, 16), _LONGEST_PAUSE)
    due = retry_at if error and not is_too_old else None
    tx.update(Destination, [{"name": sent.destination, "error": error}])
    tx.update(Delivery, [{"event": sent.event, "destination": sent.destination, "due": due}])
    if error and is_too_old:
        what = f"gave up sending event {sent.event} to {sent.destination}"
        tx.record("notification.dropped", f"{what}: {error}")
