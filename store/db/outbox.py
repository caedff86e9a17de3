"""The outbox makes sure that a workflow hears of every committed change.

`Transaction.signal` writes an entry in the same transaction as the change. A scheduler claims the
entries that are due and signals each one's workflow, starting it if necessary. Claiming an entry
only postpones it, so it is delivered again if the signal is lost, the workflow is terminated or
Temporal is wiped. Each step of the workflow calls `begin_step` and `end_step`, and only the last
step removes the entry.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ...schemas import names
from ...schemas.tables.control import OutboxEntry
from .transaction import Transaction

# A workflow is signalled again if it runs no step this long after a signal or its own timer.
REDELIVERY = 8.0
CLAIM_LIMIT = 100
_AFTER_THE_RUN = 0.2


@dataclass(frozen=True)
class Due:
    kind: str
    key: str
    # For a job: its entitlement's shard and epoch. For a rollout: its workflow's id.
    shard: str | None
    shard_epoch: int | None
    workflow_id: str | None
    # The rollout is over. Its workflow is signalled if it runs, but is not started.
    over: bool
    # It was signalled before, and no step has run since.
    unanswered: bool


def claim_due(tx: Transaction, shard: str) -> list[Due]:
    """The entries for this shard's jobs, and those of every other kind."""
    tx.skip_flush_to_disk()
    return tx.select(
        Due,
        f"""WITH claimed AS (
            SELECT w.kind, w.key, e.shard, e.shard_epoch, r.workflow_id,
                w.kind = 'rollout' AND (r.id IS NULL OR r.ended_at IS NOT NULL) AS over,
                w.signalled AS unanswered
            FROM outbox w
            LEFT JOIN jobs j ON w.kind = 'job' AND j.name = w.key
            LEFT JOIN entitlements e ON e.name = j.entitlement
            LEFT JOIN rollouts r ON r.id = CASE WHEN w.kind = 'rollout' THEN w.key::bigint END
            WHERE w.due <= %(now)s AND (w.kind != 'job' OR e.shard = %(shard)s)
                AND w.kind NOT IN ('{names.HOST_REPORT}', '{names.RELAY}')
            ORDER BY w.due LIMIT %(limit)s FOR UPDATE OF w SKIP LOCKED)
        UPDATE outbox w SET due = %(now)s + %(redelivery)s, signalled = true FROM claimed c
        WHERE w.kind = c.kind AND w.key = c.key RETURNING c.*""",
        now=tx.now,
        shard=shard,
        limit=CLAIM_LIMIT,
        redelivery=REDELIVERY,
    )


def claim_kind(tx: Transaction, kind: str, most: int) -> dict[str, int]:
    """The stamps of entries that no workflow answers. Unless finished, they are soon due again."""
    tx.skip_flush_to_disk()
    rows = tx.tuples(
        """UPDATE outbox SET due = %(now)s + 1 WHERE kind = %(kind)s AND key IN (
            SELECT key FROM outbox WHERE kind = %(kind)s AND due <= %(now)s
            ORDER BY due LIMIT %(most)s FOR UPDATE SKIP LOCKED) RETURNING key, stamp""",
        now=tx.now,
        kind=kind,
        most=most,
    )
    return dict(rows)


def finish_kind(tx: Transaction, kind: str, stamps: Mapping[str, int]) -> None:
    """Removes those of the claimed entries that have not been signalled again since."""
    tx.flush()
    tx.execute(
        """DELETE FROM outbox WHERE kind = %(kind)s AND key IN (
            SELECT key FROM outbox JOIN unnest(%(keys)s::text[], %(stamps)s::bigint[])
                claimed(key, stamp) USING (key, stamp)
            WHERE kind = %(kind)s FOR UPDATE OF outbox SKIP LOCKED)""",
        kind=kind,
        keys=list(stamps),
        stamps=list(stamps.values()),
    )


def release_claim(tx: Transaction, kind: str, key: str, after: float) -> None:
    """Makes the entry due again in `after` seconds."""
    tx.execute(
        "UPDATE outbox SET signalled = false, due = %(due)s "
        "WHERE (kind, key) = (%(kind)s, %(key)s)",
        kind=kind,
        key=key,
        due=tx.now + after,
    )


def drop(tx: Transaction, kind: str, key: str) -> None:
    tx.execute("DELETE FROM outbox WHERE (kind, key) = (%(kind)s, %(key)s)", kind=kind, key=key)


def begin_step(tx: Transaction, kind: str, key: str) -> int:
    """Commit this before the step reads anything. Each later change then causes a new signal."""
    tx.skip_flush_to_disk()
    stamp: int = tx.value(
        """INSERT INTO outbox (kind, key, due, stamp) VALUES (%(kind)s, %(key)s, %(due)s, %(stamp)s)
        ON CONFLICT (kind, key) DO UPDATE SET signalled = false, due = EXCLUDED.due, fault = '',
            reported = CASE WHEN outbox.bookmark IS NULL THEN '{}' ELSE outbox.reported END
        RETURNING stamp""",
        kind=kind,
        key=key,
        due=tx.now + REDELIVERY,
        stamp=tx.first_stamp,
    )
    return stamp


def end_step(tx: Transaction, kind: str, key: str, stamp: int, again: float | None) -> None:
    """Call this last in a step. `again` is the seconds until the next step, or None for none."""
    tx.flush()
    entry = {"kind": kind, "key": key, "stamp": stamp}
    unchanged = "(kind, key, stamp) = (%(kind)s, %(key)s, %(stamp)s)"
    if again is not None:
        tx.execute(
            f"UPDATE outbox SET due = %(due)s, signalled = false WHERE {unchanged}",
            due=tx.now + again + REDELIVERY,
            **entry,
        )
    elif not tx.execute(f"DELETE FROM outbox WHERE {unchanged}", **entry) and kind != names.JOB:
        # Something changed during the last step, and its signal may reach the run that is ending.
        release_claim(tx, kind, key, _AFTER_THE_RUN)


def note_fault(tx: Transaction, kind: str, key: str, fault: str) -> None:
    """Keeps the error that a step has raised, until the workflow's next step begins."""
    tx.update(OutboxEntry, [{"kind": kind, "key": key, "fault": fault}])
