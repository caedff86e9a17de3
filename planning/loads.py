"""The fleet and its measured load at one moment, as the rebalancer takes them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..schemas.job import JobSpec
from ..schemas.units import share_of
from .accounts import EntitlementAccount
from .allocator import Demand, Host, Shape
from .gate.room import shape_of
from .gate.state import JobState
from .jobs.commands import may_rebalance
from .rebalance import HostLoad, JobRules, TaskLoad

# The host label that gives the speed of its link, where that is not the usual one.
LINK_LABEL = "network_gbps"
_BYTES_PER_GIGABIT = 1e9 / 8


@dataclass(frozen=True)
class PlacedJob:
    spec: JobSpec
    count: int
    # The entitlement whose hosts it runs on.
    pool: EntitlementAccount

    @property
    def require(self) -> dict[str, str]:
        return self.pool.spec.require | self.spec.placement.require

    def demand(self, places: Counter[str]) -> Demand:
        """For as many tasks as it has on these hosts."""
        rules = self.spec.placement
        return Demand(
            shape=shape_of(self.spec),
            count=places.total(),
            pool=self.pool.spec.name,
            claimable=self.pool.claimable,
            opportunistic=self.pool.spec.opportunistic,
            driver=self.spec.driver,
            features=self.spec.features,
            require=self.require,
            spread=rules.spread,
            max_per_host=1 if self.spec.fixed_ports else rules.max_per_host,
            max_per_rack=rules.max_per_rack,
            staying=places,
        )


@dataclass(frozen=True)
class Measured:
    """What is known of a host's load."""

    name: str
    # The agent's latest report of it. None for a host that is silent or has no agent.
    usage: dict[str, Any] | None
    has_drain_request: bool = False
    idle_watts: float | None = None
    peak_watts: float | None = None
    watts: float | None = None


@dataclass(frozen=True)
class Loads:
    hosts: list[HostLoad]
    jobs: list[JobRules]
    tasks: list[TaskLoad]
    claimable: dict[str, int | None]
    # Moves that were asked for earlier and are not over.
    moving: int


def loads_of(
    hosts: Sequence[Host],
    facts: Mapping[str, Measured],
    states: Sequence[JobState],
    accounts: Mapping[str, EntitlementAccount],
    *,
    least_age: float,
    network_gbps: float,
) -> Loads:
    """A task that has run for less than `least_age` seconds stays where it is."""
    use, tasks, pinned, moving = _task_use(facts), [], set[str](), 0
    jobs = {
        s.job.name: PlacedJob(s.spec, s.job.count, accounts[accounts[s.job.entitlement].pool])
        for s in states
    }
    for state in states:
        for (index, name), p in sorted(state.placements.items()):
            task, attempt = state.tasks[index], state.attempts.get(index)
            request = task.request or {}
            moving_to = (request.get("to") or "") if request.get("cause") == "rebalance" else ""
            occupied = task.host == name and bool(p.shape)
            if moving_to or p.volume_id or not occupied:
                pinned |= {name, moving_to}
            # A task that is moving counts once, where it is going, or its move would be made twice.
            if name not in facts or not occupied or (moving_to and task.role != "regular"):
                continue
            moving += bool(moving_to)
            is_settled = (
                attempt
                and attempt.healthy
                and (attempt.started_at or state.now) <= state.now - least_age
            )
            tasks.append(
                TaskLoad(
                    state.job.name,
                    index,
                    moving_to if moving_to in facts else name,
                    Shape(p.cpu, p.memory, p.disk, sum(p.gpu_shares)),
                    *use.get((state.job.name, index, name), (math.nan, 0.0)),
                    movable=bool(is_settled) and may_rebalance(state, task) and not p.volume_id,
                )
            )
    too_many_down = _cannot_drain_at_once(tasks, jobs)
    lending = {name for name, e in accounts.items() if e.spec.lend or e.spec.opportunistic}
    loads = []
    for host in hosts:
        row = facts[host.name]
        unfit = "not in service" if row.has_drain_request or row.usage is None else ""
        loads.append(
            HostLoad(
                replace(host, closed=host.closed or unfit),
                network=_link_speed(host, network_gbps) * _BYTES_PER_GIGABIT,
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
        moving=moving,
    )


def _task_use(facts: Mapping[str, Measured]) -> dict[tuple[str, int, str], tuple[float, float]]:
    """CPU and network. Tasks share the host's network stack, so its traffic is split by CPU."""
    use = {}
    for host, row in facts.items():
        usage = row.usage or {}
        tasks = usage.get("tasks", ())
        total = max(1, sum(task["cpu_milli"] for task in tasks))
        for task in tasks:
            traffic = usage["network_bytes_per_second"] * task["cpu_milli"] / total
            use[task["job"], task["index"], host] = (float(task["cpu_milli"]), traffic)
    return use


def _link_speed(host: Host, usual: float) -> float:
    try:
        speed = float(host.labels.get(LINK_LABEL, ""))
    except ValueError:
        return usual
    return speed if 0 < speed < math.inf else usual


def _cannot_drain_at_once(tasks: list[TaskLoad], jobs: dict[str, PlacedJob]) -> set[str]:
    """Hosts with more of one job's tasks than its budget lets go down together."""
    return {
        host
        for (host, name), count in Counter((task.host, task.job) for task in tasks).items()
        if jobs[name].spec.type != "system"
        and count > share_of(jobs[name].spec.update.max_unavailable, jobs[name].count)
    }


def _rules(jobs: dict[str, PlacedJob], hosts: Sequence[Host]) -> list[JobRules]:
    eligible: dict[object, frozenset[str] | None] = {}
    rules = []
    for name, job in jobs.items():
        spec, placement = job.spec, job.spec.placement
        needs = (spec.driver, spec.features, tuple(sorted(job.require.items())))
        if needs not in eligible:
            names = frozenset(h.name for h in hosts if _suits(h, *needs))
            eligible[needs] = None if len(names) == len(hosts) else names
        rules.append(
            JobRules(
                name,
                job.pool.spec.name,
                placement.spread,
                placement.max_per_host,
                placement.max_per_rack,
                eligible[needs],
                spec.fixed_ports,
                system=spec.type == "system",
            )
        )
    return rules


def _suits(
    host: Host, driver: str, features: frozenset[str], require: tuple[tuple[str, str], ...]
) -> bool:
    place = {"datacenter": host.datacenter, "power_domain": host.power_domain, "rack": host.rack}
    return (
        driver in host.drivers
        and features.issubset(host.features)
        and all(place.get(label, host.labels.get(label)) == value for label, value in require)
    )
