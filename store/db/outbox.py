"""How a commit reaches its workflow, whatever fails in between.

`Transaction.wake` writes a row in the same transaction as the change. A scheduler claims rows that
are due and signals each one's workflow, starting it if need be. A claim only postpones the row, so
a lost signal, a terminated workflow and a wiped Temporal all end in another signal. The workflow's
activity brackets its work with `begin_look` and `end_look`; only that removes the row.
"""

from dataclasses import dataclass

from ..recovery import holding
from .database import Transaction

# How long a signal, or a workflow's own timer, gets before the wake is delivered again.
PATIENCE = 8.0
CLAIM_LIMIT = 100
_STARVED_PER_SWEEP = 20


@dataclass(frozen=True)
class Due:
    kind: str
    key: str
    # For a job: its entitlement's shard and epoch. For a rollout: its workflow's id.
    shard: str | None
    shard_epoch: int | None
    workflow_id: str | None
    # A rollout that is over: its workflow is told so, but not started for that.
    over: bool
    # It was signalled before, and no workflow has looked since.
    unanswered: bool


def claim_due(tx: Transaction, shard: str) -> list[Due]:
    """This shard's jobs, and wakes of any other kind."""
    tx.skip_flush_to_disk()
    rows = tx.tuples(
        """WITH claimed AS (
            SELECT w.kind, w.key, e.shard, e.shard_epoch, r.workflow_id,
                w.kind = 'rollout' AND (r.id IS NULL OR r.ended_at IS NOT NULL) AS over,
                w.signalled
            FROM wakes w
            LEFT JOIN jobs j ON w.kind = 'job' AND j.name = w.key
            LEFT JOIN entitlements e ON e.name = j.entitlement
            LEFT JOIN rollouts r ON r.id = CASE WHEN w.kind = 'rollout' THEN w.key::bigint END
            WHERE w.due <= %(now)s AND (w.kind != 'job' OR e.shard = %(shard)s)
            ORDER BY w.due LIMIT %(limit)s FOR UPDATE OF w SKIP LOCKED)
        UPDATE wakes w SET due = %(now)s + %(patience)s, signalled = true FROM claimed c
        WHERE w.kind = c.kind AND w.key = c.key RETURNING c.*""",
        now=tx.now,
        shard=shard,
        limit=CLAIM_LIMIT,
        patience=PATIENCE,
    )
    return [Due(*row) for row in rows]


def release_claim(tx: Transaction, kind: str, key: str, after: float) -> None:
    """For a signal that could not be sent."""
    tx.execute(
        "UPDATE wakes SET signalled = false, due = %(due)s WHERE kind = %(kind)s AND key = %(key)s",
        kind=kind,
        key=key,
        due=tx.now + after,
    )


def drop(tx: Transaction, kind: str, key: str) -> None:
    tx.execute("DELETE FROM wakes WHERE kind = %(kind)s AND key = %(key)s", kind=kind, key=key)


def begin_look(tx: Transaction, kind: str, key: str) -> int:
    """Commit this before reading anything: from then on, each change causes a new signal."""
    if kind not in ("job", "rollout"):
        holding.require_known_fleet(tx)
    tx.skip_flush_to_disk()
    stamp: int = tx.value(
        """INSERT INTO wakes (kind, key, due) VALUES (%(kind)s, %(key)s, %(due)s)
        ON CONFLICT (kind, key) DO UPDATE SET signalled = false, due = EXCLUDED.due
        RETURNING stamp""",
        kind=kind,
        key=key,
        due=tx.now + PATIENCE,
    )
    return stamp


def end_look(
    tx: Transaction, kind: str, key: str, stamp: int, again: float | None, starved: bool = False
) -> None:
    """The last thing in a look's transaction. `again`: when the workflow's own timer will fire."""
    tx.flush()
    unchanged = "kind = %(kind)s AND key = %(key)s AND stamp = %(stamp)s"
    if again is None:
        tx.execute(f"DELETE FROM wakes WHERE {unchanged}", kind=kind, key=key, stamp=stamp)
    else:
        tx.execute(
            f"UPDATE wakes SET due = %(due)s, signalled = false, starved = %(starved)s "
            f"WHERE {unchanged}",
            kind=kind,
            key=key,
            stamp=stamp,
            due=tx.now + again + PATIENCE,
            starved=starved,
        )


def wake_starved(tx: Transaction) -> bool:
    """After capacity has changed: wakes some jobs that wait for room. True if more remain."""
    woken = tx.execute(
        """UPDATE wakes SET due = %(now)s, starved = false WHERE (kind, key) IN (
            SELECT kind, key FROM wakes WHERE starved AND NOT signalled
            ORDER BY due LIMIT %(limit)s FOR UPDATE SKIP LOCKED)""",
        now=tx.now,
        limit=_STARVED_PER_SWEEP,
    )
    return woken == _STARVED_PER_SWEEP
