"""Local search. Each step lowers the score, and never worsens a higher-priority part of it.

The order is power, heat, spread, hosts in use. So a fleet whose loads are steady reaches a plan
with no moves, and stays there.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from . import power
from .destinations import (
    allowed,
    best,
    coolest,
    crowding_changes,
    deciding_change,
    keeps_spread,
    use_after,
)
from .fleet import FREE, LEVELS, METRICS, POWER_DOMAIN, TINY, FleetModel, Floats, Ints, Mask
from .model import HostLoad, JobRules, Plan, PowerLimit, Settings, TaskLoad

# A move must take this share off a host, or all of its excess, to be worth a restart.
LEAST_RELIEF = 0.001


def rebalance(
    hosts: Sequence[HostLoad],
    jobs: Sequence[JobRules],
    tasks: Sequence[TaskLoad],
    *,
    claimable: Mapping[str, int | None] | None = None,
    power_limits: Sequence[PowerLimit] = (),
    settings: Settings | None = None,
) -> Plan:
    """Proposes moves, most urgent first. The same input gives the same plan.

    Pass every host and every placed task, movable or not: all count towards load and power.
    `claimable` says how many free hosts each pool may still take. None means any number, and a
    pool that is left out takes none.
    """
    fleet = FleetModel(hosts, jobs, tasks, claimable or {}, power_limits, settings or Settings())
    before = fleet.score()
    power.shed_tasks(fleet, keep_spread=True)
    # A tripped breaker takes more tasks down than uneven spread does.
    power.shed_tasks(fleet, keep_spread=False)
    swaps = power.swap_hosts(fleet)
    _cool_hosts(fleet)
    for job in range(len(jobs)):
        _repair_spread(fleet, job)
    _empty_hosts(fleet)

    left = [power.describe(fleet, *domain) for domain in power.overloaded(fleet)]
    left += [_describe_heat(fleet, host) for host in _hot_hosts(fleet)]
    why = "no allowed move helps" if fleet.budget else "the move budget is spent"
    unresolved = tuple(f"{problem}, and {why}" for problem in left)
    return Plan(tuple(fleet.moves), tuple(swaps), before, fleet.score(), unresolved)


def _hot_hosts(fleet: FleetModel) -> list[int]:
    heat = fleet.excess().sum(axis=0)
    return [int(host) for host in np.argsort(-heat, kind="stable")[: np.count_nonzero(heat)]]


def _excess(fleet: FleetModel, host: int) -> Floats:
    over: Floats = fleet.use[:, host] - fleet.pool_limit[:, fleet.owner[host]]
    return over


def _describe_heat(fleet: FleetModel, host: int) -> str:
    metric = int(_excess(fleet, host).argmax())
    use, limit = fleet.use[metric, host], fleet.pool_limit[metric, fleet.owner[host]]
    name = fleet.hosts[host].name
    return f"{name} uses {use:.1%} of its {METRICS[metric]}, over the limit of {limit:.1%}"


def _cool_hosts(fleet: FleetModel) -> None:
    # Repeat, because a host that loses a large task may then have room for another host's task.
    budget = None
    while fleet.budget not in (0, budget):
        budget = fleet.budget
        for host in _hot_hosts(fleet):
            while fleet.budget and _excess(fleet, host).max() > TINY and _shed_one(fleet, host):
                pass


def _shed_one(fleet: FleetModel, host: int) -> bool:
    """Moves the task that leaves the least excess. Of those that leave none, the lightest."""
    tasks = fleet.movable_on(host)
    excess = np.maximum(_excess(fleet, host), 0.0)[:, None]
    shares = fleet.load[:, tasks] * fleet.per_unit[:, host, None]
    left = np.maximum(excess - shares, 0.0)
    worthwhile = (excess - left).sum(axis=0) >= min(LEAST_RELIEF, excess.sum()) - TINY / 2
    order = np.lexsort((shares.sum(axis=0), (left**2).sum(axis=0)))
    # Claim a free host only to relieve a saturated host, not just to even out load.
    claim = bool(fleet.use[:, host].max() > fleet.settings.saturated)
    for task in tasks[order[worthwhile[order]]].tolist():
        mask = allowed(fleet, task, claim=claim)
        if not claim:
            mask &= fleet.population > 0
        if (
            mask.any()
            and (to := coolest(fleet, task, mask & keeps_spread(fleet, task))) is not None
        ):
            fleet.move(task, to, "heat", _describe_heat(fleet, host))
            return True
    return False


def _repair_spread(fleet: FleetModel, job: int) -> None:
    stuck = np.zeros(len(fleet.tasks_of[job]), bool)
    while fleet.budget:
        for position in _crowded(fleet, job, stuck).tolist():
            if _spread_one(fleet, int(fleet.tasks_of[job][position])):
                break
            stuck[position] = True
        else:
            return


def _crowded(fleet: FleetModel, job: int, stuck: Mask) -> Ints:
    """The job's tasks that have at least two more neighbours than they need to, worst first."""
    tasks, levels, pool = fleet.tasks_of[job], fleet.spread_levels(job), fleet.pool_of[job]
    candidates = fleet.movable[tasks] & ~stuck
    if len(tasks) < 2 or not levels or not candidates.any():
        return np.zeros(0, np.int64)
    hosts = fleet.at[tasks]
    roomy = (fleet.room >= fleet.request[:, tasks].min(axis=1, keepdims=True)).all(axis=0)
    roomy &= fleet.eligible(job)
    owned = roomy & (fleet.owner == pool)
    free = roomy & (fleet.owner == FREE) & (fleet.claimable[pool] > 0)
    uneven, counts = np.zeros(len(tasks), bool), []
    for level in levels:
        neighbours = fleet.neighbours(hosts, level)
        available = owned | free if level <= POWER_DOMAIN else owned & (fleet.population > 0)
        uneven |= neighbours[hosts] >= neighbours[available].min(initial=len(tasks)) + 2
        counts.append(-neighbours[hosts])
    order = np.lexsort(counts[::-1])
    return np.compress((candidates & uneven)[order], order)


def _spread_one(fleet: FleetModel, task: int) -> bool:
    job, source, size = int(fleet.job[task]), int(fleet.at[task]), len(fleet.hosts)
    levels, changes = fleet.spread_levels(job), crowding_changes(fleet, task)
    wide = [change for level, change in zip(levels, changes, strict=True) if level <= POWER_DOMAIN]
    # As in first placement, only data centers and power domains are worth one more host.
    better = (deciding_change(wide, size) < 0) | (
        (deciding_change(changes, size) < 0) & (fleet.owner != FREE) & (fleet.population > 0)
    )
    if not better.any():
        return False
    to = coolest(fleet, task, better & allowed(fleet, task, claim=True), *changes)
    if to is None:
        return False
    level = next(level for level, change in zip(levels, changes, strict=True) if change[to])
    counts = fleet.neighbours(fleet.at[fleet.tasks_of[job]], level)
    reason = (
        f"{LEVELS[level].replace('_', ' ')} {fleet.name(level, source)} holds {counts[source]} of "
        f"the job's tasks and {fleet.name(level, to)} holds {counts[to]}"
    )
    fleet.move(task, to, "spread", reason)
    return True


def _reserved(fleet: FleetModel) -> Floats:
    """Each host's largest reserved share."""
    share: Floats = ((fleet.size - fleet.room) / np.maximum(fleet.size, 1)).max(axis=0)
    return share


def _empty_hosts(fleet: FleetModel) -> None:
    reserved = _reserved(fleet)
    hosts = np.flatnonzero((reserved <= fleet.settings.fragmented) & (fleet.population > 0))
    for host in hosts[np.lexsort((reserved[hosts], fleet.population[hosts]))].tolist():
        if fleet.population[host] > fleet.budget or not fleet.vacatable(host):
            continue
        tasks = fleet.movable_on(host)
        reason = f"empties {fleet.hosts[host].name}, of which {reserved[host]:.0%} is reserved"
        trial = fleet.trial()
        for task in tasks[np.argsort(-fleet.request[0, tasks], kind="stable")].tolist():
            mask = allowed(trial, task, claim=False) & (trial.population > 0)
            mask &= (use_after(trial, task) <= fleet.settings.calm).all(axis=0)
            to = best(mask & keeps_spread(trial, task), -_reserved(trial))
            if to is None:
                break
            trial.move(task, to, "fragmentation", reason)
        else:
            fleet.adopt(trial)
