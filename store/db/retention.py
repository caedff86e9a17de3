"""Deletes old records, a little at a time."""

from ...schemas.settings import Settings
from .transaction import Transaction

BATCH = 5000
_DAY = 86_400.0

# Which rows `r` to delete from each table.
_EXPIRED = {
    # Ids grow with time, so only the lowest ids have to be read.
    "events": "id IN (SELECT id FROM events ORDER BY id LIMIT %(batch)s) AND at < %(events)s",
    "attempts": """state = 'exited' AND changed_at < %(history)s AND created_at < %(history)s
        AND NOT EXISTS (SELECT FROM tasks
            WHERE (job, index, generation) = (r.job, r.index, r.generation))""",
    "deliveries": "due IS NULL AND created_at < %(yesterday)s",
    "tokens": "subject IS NOT NULL AND expires_at < %(history)s",
    # A backup stays for as long as its repository has it.
    "volume_work": "ended_at < %(history)s AND (kind != 'backup' OR snapshot = '')",
    "submissions": "created_at < %(history)s",
    "drain_requests": "phase = 'ended' AND greatest(starts_at, ends_at) < %(history)s",
    "global_rollouts": """ended_at < %(history)s
        AND EXISTS (SELECT FROM global_rollouts WHERE job = r.job AND id > r.id)""",
    "schedulers": "seen_at < %(yesterday)s",
    "shards": """seen_at < %(yesterday)s
        AND NOT EXISTS (SELECT FROM entitlements WHERE shard = r.name)""",
}


def prune(tx: Transaction, settings: Settings) -> bool:
    """Returns True if more may be left. Does nothing while another server is pruning."""
    if not tx.try_lock("retention"):
        return False
    tx.skip_flush_to_disk()
    deleted = [
        tx.execute(
            f"DELETE FROM {table} WHERE ctid = ANY(ARRAY("
            f"SELECT ctid FROM {table} r WHERE {expired} LIMIT %(batch)s))",
            batch=BATCH,
            events=tx.now - settings.keep_events,
            history=tx.now - settings.keep_history,
            yesterday=tx.now - _DAY,
        )
        for table, expired in _EXPIRED.items()
    ]
    return BATCH in (*deleted, _prune_loans(tx, settings))


def _prune_loans(tx: Transaction, settings: Settings) -> int:
    """Deletes old loans, and adds their hours to the entitlements' totals."""
    return int(
        tx.value(
            """WITH gone AS (DELETE FROM loans WHERE id IN (SELECT id FROM loans
                WHERE ended_at < %(before)s AND drain IS NULL LIMIT %(batch)s)
                RETURNING lender, borrower, ended_at - started_at AS seconds),
            totals AS (SELECT party, sum(lent) AS lent, sum(borrowed) AS borrowed FROM gone,
                LATERAL (VALUES (lender, seconds, 0), (borrower, 0, seconds))
                    sides(party, lent, borrowed) GROUP BY party),
            kept AS (UPDATE host_time h SET lent = h.lent + t.lent,
                borrowed = h.borrowed + t.borrowed FROM totals t WHERE h.entitlement = t.party)
            SELECT count(*) FROM gone""",
            before=tx.now - settings.keep_events,
            batch=BATCH,
        )
    )
