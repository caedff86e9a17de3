"""The jobs that wait for room. Each is marked in its entry in the outbox."""

from ...schemas import names
from ...schemas.tables.control import OutboxEntry
from ..db import Transaction

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0


def mark(tx: Transaction, job: str, refused_at: float, retry_after: float) -> None:
    _set(tx, job, refused_at, tx.now + retry_after)


def unmark(tx: Transaction, job: str) -> None:
    _set(tx, job, None, None)


def _set(tx: Transaction, job: str, refused_at: float | None, retry_at: float | None) -> None:
    entry = {"kind": names.JOB, "key": job, "refused_at": refused_at, "retry_at": retry_at}
    tx.update(OutboxEntry, [entry])


def claim_next(tx: Transaction, shard: str, fleet_changed_at: float) -> tuple[str, int] | None:
    """The job of this shard that is to be tried next, and its shard's epoch.

    A job is tried after each change to the fleet. Time alone can also free a host, such as one that
    was recalled a moment ago, so the job is tried at doubling intervals too.
    """
    tx.skip_flush_to_disk()
    found = tx.tuples(
        """WITH claimed AS (
            SELECT w.kind, w.key, e.shard_epoch FROM outbox w JOIN jobs j ON j.name = w.key
            JOIN entitlements e ON e.name = j.entitlement
            WHERE coalesce(e.shard, %(shard)s) = %(shard)s
                AND w.refused_at <= %(now)s - %(shortest)s
                AND (w.refused_at < %(changed_at)s OR w.retry_at <= %(now)s)
            ORDER BY w.refused_at LIMIT 1 FOR UPDATE OF w SKIP LOCKED)
        UPDATE outbox w SET refused_at = %(now)s,
            retry_at = %(now)s + least(2 * (w.retry_at - w.refused_at), %(longest)s)
        FROM claimed c WHERE (w.kind, w.key) = (c.kind, c.key) RETURNING c.key, c.shard_epoch""",
        now=tx.now,
        shard=shard,
        changed_at=fleet_changed_at,
        shortest=_SHORTEST_PAUSE,
        longest=_LONGEST_PAUSE,
    )
    return (found[0][0], found[0][1]) if found else None
