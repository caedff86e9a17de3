"""The history of each entitlement's hosts: held, lent and borrowed."""

from collections.abc import Collection

from ...schemas.access import Caller
from ...schemas.views.fleet import HostsAt
from ..db.database import Transaction
from ..db.paging import select

_KEPT_MINUTES = 31 * 24 * 60
_POINTS = 120
_SHORTEST_SPAN = 300.0


def note(tx: Transaction, entitlements: Collection[str]) -> None:
    """After `host_time` has changed for these. The caller has locked them."""
    if not entitlements:
        return
    tx.execute(
        """WITH noted AS (INSERT INTO host_counts (entitlement, minute, hosts, at)
            SELECT entitlement, %(minute)s, hosts, %(now)s FROM host_time
            WHERE entitlement = ANY(%(names)s) ON CONFLICT (entitlement, minute)
            DO UPDATE SET hosts = EXCLUDED.hosts, at = EXCLUDED.at)
        -- The last of the old rows stays: it tells how the kept stretch began.
        DELETE FROM host_counts c USING (SELECT entitlement, max(minute) AS last FROM host_counts
            WHERE entitlement = ANY(%(names)s) AND minute < %(minute)s - %(kept)s GROUP BY 1) old
        WHERE c.entitlement = old.entitlement AND c.minute < old.last""",
        names=list(entitlements),
        minute=int(tx.now // 60),
        now=tx.now,
        kept=_KEPT_MINUTES,
    )


def history(tx: Transaction, caller: Caller, name: str, span: float) -> list[HostsAt]:
    """At even steps over the last `span` seconds, or since it first had a host."""
    caller.require_reader(name)
    first = tx.value("SELECT min(at) FROM host_counts WHERE entitlement = %(name)s", name=name)
    if first is None:
        return []
    span = min(span, max(1.1 * (tx.now - first), _SHORTEST_SPAN))
    return select(
        tx,
        HostsAt,
        """WITH recent AS MATERIALIZED (SELECT lender, borrower, started_at, ended_at FROM loans
            WHERE (lender = %(name)s OR borrower = %(name)s)
            AND coalesce(ended_at, %(now)s) >= %(now)s - %(span)s)
        SELECT t.at, on_loan.*, coalesce((SELECT hosts FROM host_counts c
            WHERE entitlement = %(name)s AND minute <= floor(t.at / 60)::bigint AND c.at <= t.at
            ORDER BY minute DESC LIMIT 1), 0) AS held
        FROM (SELECT %(now)s - %(span)s * step / %(points)s AS at
            FROM generate_series(0, %(points)s::int) step) t,
        LATERAL (SELECT count(*) FILTER (WHERE lender = %(name)s) AS lent,
            count(*) FILTER (WHERE borrower = %(name)s) AS borrowed FROM recent
            WHERE started_at <= t.at AND (ended_at IS NULL OR ended_at > t.at)) on_loan
        ORDER BY t.at""",
        name=name,
        now=tx.now,
        span=float(span),
        points=_POINTS,
    )
