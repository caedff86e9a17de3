"""What a pool's profile and loans add to the allocator's question, and to its answer."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...planning import lending
from ...planning.allocator import Allocation, Demand, Host, allocate, explain
from ...schemas.messages.pool_steps import HANDOFF_WAKE
from ..broker.fleet_cache import FleetCache
from ..db.database import Transaction
from ..gate.ledger import Ledger
from . import loans, profile_failures, switches

# Lent hosts that are weighed for one recall, beyond one for each task.
_MOST_WEIGHED = 2000
_MOST_AVOIDED = 5000


def narrowed(tx: Transaction, demand: Demand) -> tuple[Demand, str]:
    """The demand without hosts that cannot be set up for it; and why its profile is halted."""
    refused, failing, halted = dict(demand.refused), demand.failing, ""
    if demand.opportunistic:
        refused["recalled a moment ago"] = tx.values(
            "SELECT name FROM hosts WHERE kept_until > %(now)s AND owner IS NULL "
            "AND lent_to IS NULL",
            now=tx.now,
        )
    if demand.profile and demand.only is None:
        failures = profile_failures.failures_of(tx, demand.profile)
        target, halted = switches.target_of(tx, demand.pool), failures.halted
        if failures.hosts:
            latest = next(reversed(failures.hosts.values()))
            refused[f"profile {demand.profile} failed: {latest}"] = failures.hosts
        if halted:
            refused[halted] = _without_profile(tx, target, "(tenants = 0 OR NOT ready)")
        elif tx.value(
            "SELECT true FROM holds WHERE owner = %(owner)s AND phase = 'draining' LIMIT 1",
            owner=target.owner,
        ):
            # Their turn to be emptied is still to come.
            failing = {*failing, *_without_profile(tx, target, "ready")}
    claimable = 0 if halted else demand.claimable
    return replace(demand, refused=refused, failing=failing, claimable=claimable), halted


def _without_profile(tx: Transaction, target: switches.Target, condition: str) -> list[str]:
    return tx.values(
        f"SELECT name FROM hosts h WHERE {switches.KEPT_BY} AND {switches.MISMATCH} "
        f"AND {condition} LIMIT %(most)s",
        most=_MOST_AVOIDED,
        **target.parameters,
    )


class Shortage:
    """Some of a job's tasks found no room. Takes back what would give them some."""

    def __init__(self, tx: Transaction, ledger: Ledger, cache: FleetCache, job: str) -> None:
        self._tx, self._ledger, self._cache, self._job = tx, ledger, cache, job

    def relieve(self, demand: Demand, allocation: Allocation) -> str:
        """Returns what the tasks wait for."""
        why = explain(allocation, demand)
        if demand.opportunistic:
            return f"it runs only on lent hosts, and {why}"
        if demand.only is not None:
            return self._why_with_failures(demand, why)
        lent = self._lent_hosts(demand)
        if not lent and not allocation.hosts_over_quota:
            return self._why_with_failures(demand, why)
        placed, tasks = self._weigh(demand, allocation, lent)
        if not tasks:
            self._trade_in(demand.pool, allocation.hosts_over_quota, placed)
            return self._why_with_failures(demand, why)
        self._recall(demand, tasks, {row.name: row for row in lent})
        names = sorted(tasks)
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"waits for {', '.join(names[:3])}{more} to come back from a loan"

    def _why_with_failures(self, demand: Demand, why: str) -> str:
        failed = profile_failures.failures_of(self._tx, demand.profile).hosts
        if not demand.profile or not failed:
            return why
        host, detail = next(reversed(failed.items()))
        return (
            why if detail in why else f"{why}; profile {demand.profile} failed on {host}: {detail}"
        )

    def _lent_hosts(self, demand: Demand) -> list[Any]:
        """Those that the pool has lent or is getting back, and some of the free pool's."""
        return self._tx.rows(
            """SELECT h.name, h.owner, l.id AS loan, l.hold IS NOT NULL AS coming, l.promised,
                (SELECT ARRAY[sum(cpu), sum(memory), sum(disk)]::bigint[] FROM placements
                    WHERE host = h.name AND NOT tenant AND NOT charged) AS stays
            FROM loans l JOIN hosts h ON h.name = l.host
            WHERE (l.ended_at IS NULL OR l.hold IS NOT NULL) AND h.closed IN ('', 'recalled')
                AND (h.owner = %(pool)s OR (h.owner IS NULL AND l.hold IS NULL AND %(may_claim)s))
            ORDER BY l.hold IS NULL, h.owner IS NULL, h.cpu_used LIMIT %(most)s""",
            pool=demand.pool,
            may_claim=demand.claimable != 0,
            most=_MOST_WEIGHED + demand.count,
        )

    def _weigh(
        self, demand: Demand, allocation: Allocation, lent: list[Any]
    ) -> tuple[Counter[str], Counter[str]]:
        """Tasks by host: those that fit now, and those that would fit on lent hosts."""
        with self._cache.current(self._tx, uncommitted=self._ledger.hosts) as fleet:
            if demand.gang:
                allocation = allocate(fleet, replace(demand, gang=False))
            placed = Counter(choice.host for choice in allocation.choices)
            known = [name for name in {*placed, *demand.staying, *demand.leaving} if name in fleet]
            around = [fleet.host(name) for name in known]
            emptied = [(row, self._emptied(fleet.host(row.name), row)) for row in lent]
        claims = sum(h.name in placed and h.user is None and h.lender is None for h in around)
        rest = replace(
            demand,
            count=demand.count - placed.total(),
            staying=Counter(demand.staying) + placed,
            claimable=None if demand.claimable is None else max(0, demand.claimable - claims),
        )
        return placed, lending.choose_recalls(
            rest,
            coming=[host for row, host in emptied if row.coming],
            own=[host for row, host in emptied if row.owner and not row.coming],
            free=[host for row, host in emptied if not row.owner],
            around=around,
        )

    def _emptied(self, host: Host, row: Any) -> Host:
        taken = [room for job, room in row.promised.items() if job != self._job]
        cpu, memory, disk = (
            sum(filter(None, each)) for each in zip(row.stays, *taken, strict=True)
        )
        return replace(
            host,
            cpu_used=cpu,
            memory_used=memory,
            disk_used=disk,
            gpus_used=[0] * len(host.gpus_used),
            closed="",
        )

    def _recall(self, demand: Demand, tasks: Counter[str], lent: dict[str, Any]) -> None:
        tx, ledger, shape = self._tx, self._ledger, demand.shape
        # One that another transaction has locked is left to the job's next try.
        ledger.lock_hosts(tasks, ports=True, wait=False)
        wanted = []
        for name in tasks.keys() & ledger.hosts.keys():
            host = ledger.hosts[name].ownership
            if host.owner is None and host.lent_to and not ledger.hosts[name].closed:
                if ledger.entitlement(demand.pool).claimable == 0:
                    continue
                ledger.owners.claim(host, demand.pool)
            if host.owner == demand.pool:
                wanted.append(name)
        within = loans.recall_deadline(ledger.entitlement(demand.pool).spec)
        # The borrower reads the reason too, so it does not name the job.
        loans.recall_hosts(tx, ledger, wanted, f"{demand.pool} needs room", within=within)
        promises = []
        for name in wanted:
            room = [tasks[name] * each for each in (shape.cpu, shape.memory, shape.disk)]
            if lent[name].promised.get(self._job) != room:
                promised = lent[name].promised | {self._job: room}
                promises.append({"id": lent[name].loan, "promised": promised})
        tx.update("loans", ["id"], promises)

    def _trade_in(self, pool: str, wanted: int, needed: Collection[str]) -> None:
        """Spare hosts that are no use to the job must not keep it from claiming some that are."""
        spare = self._tx.values(
            "SELECT name FROM hosts WHERE owner = %(pool)s AND name != ALL(%(needed)s::text[]) "
            "AND (tenants = 0 OR lent_to IS NOT NULL) AND closed != 'recalled' "
            "ORDER BY closed = '', kept_until, name LIMIT %(wanted)s",
            pool=pool,
            needed=list(needed),
            wanted=wanted,
        )
        self._ledger.lock_hosts(spare, ports=True, wait=False)
        for name in spare:
            if locked := self._ledger.hosts.get(name):
                self._ledger.owners.disown(locked.ownership)
                self._tx.wake(HANDOFF_WAKE, pool)
