"""The history of each entitlement's hosts: held, lent and borrowed."""

from ...schemas.access import Caller
from ...schemas.views.fleet import HostsAt
from ..db import Transaction

_POINTS = 120
_SHORTEST_SPAN = 300.0


def history(tx: Transaction, caller: Caller, name: str, span: float) -> list[HostsAt]:
    """At even steps over the last `span` seconds, or since it first had a host."""
    caller.require_reader(name)
    first = tx.value("SELECT min(at) FROM host_counts WHERE entitlement = %(name)s", name=name)
    if first is None:
        return []
    span = min(span, max(1.1 * (tx.now - first), _SHORTEST_SPAN))
    return tx.select(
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
