"""`tw capacity`. Only `survey` reads the database, so the slow part holds no transaction."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ...planning import capacity
from ...planning.accounts import EntitlementAccount
from ...planning.allocator import Demand, Host
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.messages.live import JobUsage
from ...schemas.views.capacity import Capacity, HostType, WhatIf
from ..broker.fleet_cache import read_hosts
from ..db import Transaction
from ..directory import homes
from ..shard import workload

COST_LABEL = "cost"
_ENOUGH_DISK = 2**55


@dataclass(frozen=True)
class Survey:
    # The entitlements to report on.
    entitlements: dict[str, EntitlementAccount]
    hosts: list[Host]
    # The hosts as they would be with every loan recalled.
    recalled: list[Host]
    jobs: dict[str, Demand]
    # Idle and peak watts of each host in use.
    watts: dict[str, tuple[float | None, float | None]]
    cpu_measured: dict[str, int]
    # (lender or None, borrower) to the number of hosts.
    loans: dict[tuple[str | None, str], int]


def survey(
    tx: Transaction, caller: Caller, usage: Mapping[str, JobUsage], entitlement: str | None = None
) -> Survey:
    """Reads the whole region, or one entitlement's jobs, its hosts and the free pool."""
    caller.require_reader(entitlement)
    only = entitlement or caller.entitlement
    accounts = workload.entitlements(tx)
    if only and only not in accounts:
        raise NotFound(f"there is no entitlement {only}")
    hosts = read_hosts(tx, "h.state != 'retired'")
    loans = tx.tuples("SELECT name, owner, lent_to FROM hosts WHERE lent_to IS NOT NULL")
    lenders = {name: owner for name, owner, _ in loans}
    recalled = [capacity.vacated(h, lenders[h.name]) if h.name in lenders else h for h in hosts]
    if only:
        pool = accounts[only].pool
        hosts = [host for host in hosts if (host.user or host.lender) in (pool, None)]
        recalled = [host for host in recalled if (host.user or host.lender) in (pool, None)]
    places: dict[str, Counter[str]] = {}
    placed = (
        "SELECT p.job, p.host, count(*) FROM placements p JOIN tasks t USING (job, index, host) "
        "WHERE p.tenant AND p.shape != '' GROUP BY 1, 2"
    )
    for job, host, tasks in (row for each in tx.each_store() for row in each.tuples(placed)):
        places.setdefault(job, Counter())[host] = tasks
    jobs = {
        name: job.demand(places[name])
        for name, job in workload.placed_jobs(tx, accounts).items()
        if name in places and only in (None, job.spec.entitlement)
    }
    watts = tx.tuples("SELECT name, idle_watts, peak_watts FROM hosts WHERE tenants > 0")
    measured: Counter[str] = Counter()
    query = "SELECT name, entitlement FROM jobs WHERE name = ANY(%(jobs)s)"
    for home, its_jobs in homes.of_reachable_jobs(tx, usage):
        for job, owner in home.tuples(query, jobs=its_jobs):
            measured[owner] += usage[job].cpu_milli
    return Survey(
        entitlements={name: e for name, e in accounts.items() if only in (None, name)},
        hosts=hosts,
        recalled=recalled,
        jobs=jobs,
        watts={name: (idle, peak) for name, idle, peak in watts},
        cpu_measured=dict(measured),
        loans=Counter((lender, borrower) for _, lender, borrower in loans),
    )


def report(found: Survey) -> Capacity:
    usage = capacity.pool_usage(found.hosts, found.jobs.values())
    offered = Counter(host.lender for host in found.hosts)
    members: dict[str | None, list[Host]] = {}
    for host in found.recalled:
        members.setdefault(host.user or host.lender, []).append(host)

    def of_pool(name: str | None) -> dict[str, Any]:
        lent = sum(count for (lender, _), count in found.loans.items() if lender == name)
        return (asdict(usage[name]) if name in usage else {}) | {"lent": lent}

    def of_entitlement(name: str, account: EntitlementAccount) -> dict[str, Any]:
        quota, loss = account.spec.quota, capacity.worst_domain_loss(members.get(name, []), {})
        cores = None if quota.cpu is None else round(quota.cpu * 1000)
        return of_pool(name) | {
            "name": name,
            "shares": account.spec.share,
            "quota": {"hosts": quota.hosts, "cpu": cores, "memory": quota.memory},
            "used": {
                "hosts": account.hosts_used,
                "cpu": account.cpu_used,
                "memory": account.memory_used,
            },
            "cpu_measured": found.cpu_measured.get(name, 0),
            "borrowed": sum(count for (_, to), count in found.loans.items() if to == name),
            "offered": offered[name],
            "spare_after_loss": loss and asdict(loss.spare),
        }

    owners_jobs = {name: job for name, job in found.jobs.items() if not job.opportunistic}
    worst = capacity.worst_domain_loss(found.recalled, owners_jobs)
    return Capacity.model_validate(
        {
            "entitlements": [of_entitlement(*item) for item in found.entitlements.items()],
            "free": of_pool(None),
            "worst_loss": worst and asdict(worst),
        }
    )


def what_if(found: Survey, kind: HostType) -> WhatIf:
    ratings = {
        host.name: capacity.Rating(*found.watts[host.name], _cost(host, kind.cost_today))
        for host in found.hosts
        if host.name in found.watts
    }
    idle = kind.peak_watts if kind.idle_watts is None else kind.idle_watts
    proposed = capacity.HostType(
        cpu=round(kind.cores * 1000),
        memory=kind.memory,
        disk=_ENOUGH_DISK if kind.disk is None else kind.disk,
        gpus=kind.gpus,
        gpu_model=kind.gpu_model,
        rating=capacity.Rating(idle, kind.peak_watts, kind.cost),
        core_speed=kind.core_speed,
    )
    answer = capacity.what_if(found.hosts, ratings, found.jobs, proposed)
    return WhatIf.model_validate(asdict(answer))


def _cost(host: Host, otherwise: float | None) -> float | None:
    try:
        cost = float(host.labels.get(COST_LABEL, ""))
    except ValueError:
        return otherwise
    return cost if 0 <= cost < math.inf else otherwise
