"""The fleet and its measured load at one moment, as the rebalancer takes them."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ...planning.allocator import Host, Shape
from ...planning.rebalance import HostLoad, JobRules, PowerLimit, TaskLoad
from ...schemas.settings import Settings
from ...schemas.units import share_of
from ..broker.fleet_cache import read_hosts
from ..db.database import Transaction
from . import power, workload
from .workload import PlacedJob

# The host label that gives the speed of its link, where that is not the usual one.
LINK_LABEL = "network_gbps"
_BYTES_PER_GIGABIT = 1e9 / 8
# Inventory has no load and runs no task. It matters only for what it draws.
_HOSTS = f"h.state != 'retired' AND (h.kind = 'real' OR {power.IS_LIMITED})"

# SQL that is true of a task `t` of the job `j` that runs and has nothing else ahead of it.
IS_SETTLED = """t.role = 'regular' AND t.serving AND t.request IS NULL
    AND t.generation >= j.restart_before AND NOT EXISTS (
        SELECT FROM operations WHERE job = t.job AND index = t.index AND outcome IS NULL)"""


@dataclass(frozen=True)
class Loads:
    hosts: list[HostLoad]
    jobs: list[JobRules]
    tasks: list[TaskLoad]
    claimable: dict[str, int | None]
    power_limits: list[PowerLimit]
    # Moves that were asked for earlier and are not over.
    moving: int


def read_loads(tx: Transaction, settings: Settings, least_age: float) -> Loads:
    """A task that has run for less than `least_age` seconds stays where it is."""
    accounts = workload.entitlements(tx)
    jobs = workload.placed_jobs(tx, accounts)
    hosts = read_hosts(tx, _HOSTS)
    facts = {
        row.name: row
        for row in tx.rows(
            "SELECT h.name, h.kind, h.idle_watts, h.peak_watts, r.watts, b.usage, "
            "EXISTS (SELECT FROM holds WHERE host = h.name AND phase != 'ended') AS held "
            "FROM hosts h LEFT JOIN beats b ON b.host = h.name AND b.seen_at > %(heard)s "
            "LEFT JOIN power_readings r ON r.host = h.name AND r.measured_at > %(read)s "
            f"WHERE {_HOSTS}",
            heard=tx.now - settings.suspect_after,
            read=tx.now - power.READING_LIFE,
        )
    }
    placements = tx.rows(
        f"""SELECT p.job, p.index, p.host, p.cpu, p.memory, p.disk, p.gpu_shares, p.volume_id,
            p.host = t.host AND p.shape != '' AS occupied, t.role,
            CASE WHEN t.request ->> 'cause' = 'rebalance' THEN t.request ->> 'to' END AS bound_for,
            {IS_SETTLED} AND a.healthy AND a.started_at <= %(started)s AS settled
        FROM placements p JOIN tasks t USING (job, index) JOIN jobs j ON j.name = p.job
        LEFT JOIN attempts a ON (a.job, a.index, a.generation) = (t.job, t.index, t.generation)
        WHERE p.host = ANY(%(hosts)s) ORDER BY p.job, p.index, p.host""",
        hosts=list(facts),
        started=tx.now - least_age,
    )
    use = _task_use(facts)
    tasks = [
        TaskLoad(
            p.job,
            p.index,
            p.bound_for if p.bound_for in facts else p.host,
            Shape(p.cpu, p.memory, p.disk, sum(p.gpu_shares)),
            *use.get((p.job, p.index, p.host), (math.nan, 0.0)),
            movable=bool(p.settled) and jobs[p.job].at_rest and not p.volume_id,
        )
        for p in placements
        # A task on the move counts once, where it is going. Else its move would be made twice.
        if p.occupied and (p.role == "regular" or not p.bound_for)
    ]
    pinned = {p.host for p in placements if p.volume_id or not p.occupied}
    pinned.update(host for p in placements if p.bound_for for host in (p.host, p.bound_for))
    too_many_down = _cannot_drain_at_once(tasks, jobs)
    lending = {name for name, e in accounts.items() if e.spec.lend or e.spec.opportunistic}
    loads = []
    for host in hosts:
        row = facts[host.name]
        unfit = "not in service" if row.kind != "real" or row.held or row.usage is None else ""
        loads.append(
            HostLoad(
                replace(host, closed=host.closed or unfit),
                network=_link_speed(host, settings) * _BYTES_PER_GIGABIT,
                idle_watts=row.idle_watts or 0.0,
                peak_watts=row.peak_watts or 0.0,
                watts=row.watts,
                pinned=host.name in pinned,
                swappable=host.name not in too_many_down
                and (host.user or host.lender) not in lending,
            )
        )
    return Loads(
        hosts=loads,
        jobs=_rules({task.job: jobs[task.job] for task in tasks}, hosts),
        tasks=tasks,
        claimable={name: account.claimable for name, account in accounts.items()},
        power_limits=power.limits(tx),
        moving=sum(bool(p.occupied and p.bound_for and p.role == "regular") for p in placements),
    )


def _task_use(facts: dict[str, Any]) -> dict[tuple[str, int, str], tuple[float, float]]:
    """CPU and network. Tasks share the host's network stack, so its traffic is split by CPU."""
    use = {}
    for host, row in facts.items():
        tasks = (row.usage or {}).get("tasks", ())
        total = max(1, sum(task["cpu_milli"] for task in tasks))
        for task in tasks:
            traffic = row.usage["network_bytes_per_second"] * task["cpu_milli"] / total
            use[task["job"], task["index"], host] = (float(task["cpu_milli"]), traffic)
    return use


def _link_speed(host: Host, settings: Settings) -> float:
    try:
        speed = float(host.labels.get(LINK_LABEL, ""))
    except ValueError:
        return settings.network_gbps
    return speed if 0 < speed < math.inf else settings.network_gbps


def _cannot_drain_at_once(tasks: list[TaskLoad], jobs: dict[str, PlacedJob]) -> set[str]:
    """Hosts with more of one job's tasks than its budget lets go down together."""
    return {
        host
        for (host, name), count in Counter((task.host, task.job) for task in tasks).items()
        if jobs[name].spec.type != "system"
        and count > share_of(jobs[name].spec.update.max_unavailable, jobs[name].count)
    }


def _rules(jobs: dict[str, PlacedJob], hosts: list[Host]) -> list[JobRules]:
    eligible: dict[object, frozenset[str] | None] = {}
    rules = []
    for name, job in jobs.items():
        spec, placement = job.spec, job.spec.placement
        needs = (spec.driver, tuple(sorted(job.require.items())))
        if needs not in eligible:
            names = frozenset(h.name for h in hosts if _suits(h, spec.driver, needs[1]))
            eligible[needs] = None if len(names) == len(hosts) else names
        rules.append(
            JobRules(
                name,
                job.pool.spec.name,
                placement.spread,
                placement.max_per_host,
                placement.max_per_rack,
                eligible[needs],
                job.fixed_ports,
                system=spec.type == "system",
            )
        )
    return rules


def _suits(host: Host, driver: str, require: tuple[tuple[str, str], ...]) -> bool:
    place = {"datacenter": host.datacenter, "power_domain": host.power_domain, "rack": host.rack}
    return driver in host.drivers and all(
        place.get(label, host.labels.get(label)) == value for label, value in require
    )
