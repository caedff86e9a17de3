"""What waits and what is under way, across the region. Nothing here counts tasks."""

from ...planning.maintenance.model import OVER
from ...schemas.access import Caller
from ...schemas.views.work import Work
from ..db import Transaction
from ..directory.shards import ALIVE
from . import jobs, maintenance

_OWN = "j.entitlement = coalesce(%(team)s, j.entitlement) AND NOT j.gone"

_WAITS = f"""SELECT 'job' AS kind, name, {jobs.WAITING} AS reason,
        {jobs.WAITING_SINCE} AS since,
        CASE WHEN controller_fault != '' THEN 'failed' ELSE 'waiting' END AS state
    FROM jobs j WHERE {jobs.WAITS} AND {_OWN}
    -- A maintenance's reason may name any team's jobs.
    UNION ALL SELECT 'maintenance', name, reason, greatest(progress_at, starts_at), state
    FROM maintenances m WHERE {maintenance.WAITS} AND %(team)s::text IS NULL"""

_UNDER_WAY = f"""SELECT 'job' AS kind, j.name, r.started_at AS since, r.updated AS done,
        j.count AS total, 'revision ' || r.revision || ', by ' || r.author AS reason,
        {jobs.ROLLOUT_STATE} AS state
    FROM rollouts r JOIN jobs j ON j.name = r.job WHERE r.ended_at IS NULL AND {_OWN}
    UNION ALL SELECT 'maintenance', name, coalesce(began_at, starts_at),
        {maintenance.DONE}, {maintenance.TOTAL}, 'by ' || author, state
    FROM maintenances m WHERE ended_at IS NULL AND state != 'scheduled'
    UNION ALL SELECT 'loan', borrower, min(started_at), 0, 0,
        count(*) || CASE count(*) WHEN 1 THEN ' host' ELSE ' hosts' END || ' of ' ||
            coalesce(lender, 'the free pool'),
        CASE WHEN drain IS NULL THEN 'lent' ELSE 'recalled' END
    FROM loans WHERE ended_at IS NULL AND coalesce(%(team)s, borrower) IN (lender, borrower)
    GROUP BY lender, borrower, drain IS NULL"""


def _oldest(tx: Transaction, caller: Caller, query: str, limit: int) -> list[Work]:
    caller.require_reader()
    oldest = f"SELECT *, count(*) OVER () AS of FROM ({query}) work ORDER BY since LIMIT %(limit)s"
    parts = [
        each.select(Work, oldest, team=caller.entitlement, limit=limit) for each in tx.each_store()
    ]
    total = sum(part[0].of for part in parts if part)
    found = sorted((work for part in parts for work in part), key=lambda work: work.since)
    return [work.model_copy(update={"of": total}) for work in found[:limit]]


def longest_waits(tx: Transaction, caller: Caller, limit: int) -> list[Work]:
    return _oldest(tx, caller, _WAITS, limit)


def under_way(tx: Transaction, caller: Caller, limit: int) -> list[Work]:
    return _oldest(tx, caller, _UNDER_WAY, limit)


def silent_shards(tx: Transaction, caller: Caller) -> list[str]:
    """The shards that have no live scheduler and serve an entitlement that the caller may read."""
    caller.require_reader()
    return tx.values(
        """SELECT name FROM shards s WHERE seen_at <= %(since)s AND EXISTS (SELECT FROM entitlements
            WHERE shard = s.name AND name = coalesce(%(team)s, name)) ORDER BY name""",
        since=tx.now - ALIVE,
        team=caller.entitlement,
    )


def failing_workflows(tx: Transaction, caller: Caller, limit: int) -> dict[str, str]:
    """Each one's error, by its id. They may be any team's, so a team's token gets none."""
    caller.require_reader()
    query = "SELECT kind || '/' || key, fault FROM outbox WHERE fault != '' ORDER BY 1 LIMIT %(n)s"
    stores = [] if caller.entitlement else tx.each_store()
    return dict(row for each in stores for row in each.tuples(query, n=limit))


def is_drained(tx: Transaction, caller: Caller, host: str) -> bool:
    """Whether `tw host drain` has this host, and it has not been undrained."""
    caller.require_reader()
    return bool(
        tx.value(
            """SELECT true FROM maintenance_hosts t JOIN maintenances m ON m.name = t.maintenance
            WHERE t.host = %(host)s AND m.drain AND m.ended_at IS NULL AND NOT t.worked
            AND t.state != ALL(%(over)s) LIMIT 1""",
            host=host,
            over=list(OVER),
        )
    )
