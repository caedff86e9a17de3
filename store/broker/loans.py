"""Loans, and the hosts that a pool could lend or take back."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from ...planning import lending
from ...planning.allocator import Demand
from ...planning.lending import Idle, Loan, Recall
from ...planning.placement import LentHost
from ...planning.records import DrainRequest
from ...schemas import names
from ...schemas.tables import pools
from ..db import Transaction, columns
from . import drain_requests, host_state
from .reservations import StoredReservations, batch_key

# A loan is over once its borrower has gone and its recall, if it had one, is complete.
_OPEN = "(l.ended_at IS NULL OR l.drain IS NOT NULL)"
# How many lent hosts one recall considers, besides one for each task.
_MOST_CONSIDERED = 2000


def _select(tx: Transaction, condition: str, **parameters: object) -> list[Loan]:
    query = f"SELECT {columns(Loan)} FROM loans l WHERE {condition} ORDER BY host"
    return tx.select(Loan, query, **parameters)


def of_handoff(tx: Transaction, handoff: str) -> list[Loan]:
    return _select(tx, f"handoff = %(handoff)s AND {_OPEN}", handoff=handoff)


def on_hosts(tx: Transaction, hosts: Collection[str]) -> list[Loan]:
    return _select(tx, "host = ANY(%(hosts)s) AND ended_at IS NULL", hosts=list(hosts))


def recall(reservations: StoredReservations, loans: Sequence[Loan], how: Recall) -> list[str]:
    """The caller has locked the hosts. Returns those that were not recalled already."""
    tx = reservations.tx
    stored = {loan.host: loan for loan in on_hosts(tx, [loan.host for loan in loans])}
    tx.update(pools.Loan, [{"id": loan.id, "promised": loan.promised} for loan in loans])
    handoffs = [loan.handoff for loan in stored.values()]
    plan = lending.plan_recall(
        reservations,
        list(stored.values()),
        how,
        requests=_recall_requests(tx, loans),
        batches=_select(tx, f"handoff = ANY(%(handoffs)s) AND {_OPEN}", handoffs=handoffs),
        new_key=partial(batch_key, tx),
    )
    for owner, requests in plan.requests.items():
        ids = drain_requests.put(tx, owner, requests)
        changes = [(stored[host], replace(plan.loans[host], drain=ids[host])) for host in requests]
        tx.write(pools.Loan, [(old, new) for old, new in changes if old != new])
    tx.signal(names.ELASTIC_HANDOFF, plan.handoffs)
    return plan.newly_recalled


def _recall_requests(tx: Transaction, loans: Sequence[Loan]) -> dict[str, DrainRequest]:
    found = host_state.open_requests(tx, [loan.host for loan in loans])
    return {host: request for host, request in found if request.cause == "recall"}


def complete_recalls(tx: Transaction, loans: Sequence[Loan]) -> None:
    tx.update(pools.Loan, [{"id": loan.id, "drain": None} for loan in loans])
    by_owner: dict[str, list[str]] = {}
    for host, request in _recall_requests(tx, loans).items():
        by_owner.setdefault(request.owner, []).append(host)
    for owner, hosts in by_owner.items():
        drain_requests.end(tx, owner, hosts)


def signal_handoffs_of(tx: Transaction, lender: str) -> None:
    hosts = "SELECT name FROM hosts WHERE owner = %(pool)s AND lent_to IS NOT NULL"
    host_state.signal_handoffs(tx, tx.values(hosts, pool=lender))


def idle_hosts(tx: Transaction, pool: str, failed: Collection[str]) -> list[Idle]:
    """`failed` are the hosts that cannot take the pool's profile."""
    rows = tx.tuples(
        "SELECT name, offered, kept_until, state IN ('lost', 'retired') FROM hosts h "
        "WHERE owner = %(pool)s AND tenants = 0 AND lent_to IS NULL "
        "AND NOT EXISTS (SELECT FROM loans WHERE host = h.name AND drain IS NOT NULL)",
        pool=pool,
    )
    return [
        Idle(name, offered, until, lost or name in failed) for name, offered, until, lost in rows
    ]


def owners_of(tx: Transaction, hosts: Collection[str]) -> list[str]:
    query = "SELECT DISTINCT owner FROM hosts WHERE name = ANY(%(hosts)s) AND owner IS NOT NULL"
    return tx.values(query, hosts=list(hosts))


def unused_hosts(tx: Transaction, pool: str, *, recalled: bool = True) -> list[str]:
    """The hosts that the pool owns and does not use, the least useful first."""
    return tx.values(
        "SELECT name FROM hosts WHERE owner = %(pool)s AND (tenants = 0 OR lent_to IS NOT NULL) "
        "AND (%(recalled)s OR closed != 'recalled') "
        "ORDER BY closed = 'recalled', closed = '', lent_to IS NULL, NOT offered, kept_until, name",
        recalled=recalled,
        pool=pool,
    )


def usable_unused_hosts(tx: Transaction, pool: str) -> list[str]:
    """The unused hosts on which the pool could start tasks, the soonest available first."""
    return tx.values(
        """SELECT name FROM hosts WHERE owner = %(pool)s AND (tenants = 0 OR lent_to IS NOT NULL)
        AND closed IN ('', 'recalled')
        ORDER BY lent_to IS NOT NULL, closed = '', offered, cpu_used, name""",
        pool=pool,
    )


def borrowed_hosts(tx: Transaction, pool: str) -> list[str]:
    return tx.values("SELECT name FROM hosts WHERE lent_to = %(pool)s", pool=pool)


def lent_hosts(tx: Transaction, demand: Demand) -> list[LentHost]:
    rows = tx.tuples(
        f"""SELECT h.owner, (SELECT ARRAY[sum(cpu), sum(memory), sum(disk)]::bigint[]
                FROM placements WHERE host = h.name AND NOT tenant AND NOT charged),
            {columns(Loan, "l.")}
        FROM loans l JOIN hosts h ON h.name = l.host WHERE {_OPEN} AND h.closed IN ('', 'recalled')
            AND (h.owner = %(pool)s OR (h.owner IS NULL AND l.drain IS NULL AND %(may_claim)s))
        ORDER BY l.drain IS NULL, h.owner IS NULL, h.cpu_used LIMIT %(most)s""",
        pool=demand.pool,
        may_claim=demand.claimable != 0,
        most=_MOST_CONSIDERED + demand.count,
    )
    return [LentHost(Loan(*loan), owner, stays) for owner, stays, *loan in rows]


def recently_recalled(tx: Transaction) -> list[str]:
    """Hosts of the free pool that may not be lent again yet."""
    query = (
        "SELECT name FROM hosts WHERE kept_until > %(now)s AND owner IS NULL AND lent_to IS NULL"
    )
    return tx.values(query, now=tx.now)
