"""Where a task may go, judged for all hosts at once."""

import numpy as np

from .fleet import CPU, FREE, HOST, RACK, TINY, FleetModel, Floats, Ints, Mask


def use_after(fleet: FleetModel, task: int) -> Floats:
    """Each host's use if the task joined it."""
    added: Floats = fleet.load[:, task, None] * fleet.per_unit
    return fleet.use + added


def allowed(fleet: FleetModel, task: int, *, claim: bool, within_power: bool = True) -> Mask:
    """The hosts where the task would break no rule and exceed no load or power limit."""
    job = int(fleet.job[task])
    rules, pool = fleet.jobs[job], fleet.pool_of[job]
    mask: Mask = fleet.owner == pool
    if claim and fleet.claimable[pool] > 0:
        mask |= fleet.owner == FREE
    mask &= fleet.eligible(job)
    mask &= (fleet.room >= fleet.request[:, task, None]).all(axis=0)
    after = use_after(fleet, task)
    mask &= ((after <= fleet.pool_limit[:, pool, None]) | (after == fleet.use)).all(axis=0)
    source = fleet.at[task]
    mask[source] = False
    if not mask.any():
        return mask
    for level, most in ((HOST, rules.max_per_host), (RACK, rules.max_per_rack)):
        if most is not None:
            mask &= fleet.neighbours(_reserved_hosts(fleet, job), level) < most
    for port in rules.ports:
        for user in fleet.port_users[port]:
            mask[_reserved_hosts(fleet, user)] = False
    if within_power and fleet.over:
        added = (np.minimum(after[CPU], 1) - np.minimum(fleet.use[CPU], 1)) * fleet.watts_range
        saved = watts_saved(fleet, np.array([task]))[0]
        for level, over in fleet.over.items():
            place = fleet.place[level]
            rise = added - saved * (place == place[source])
            mask &= (rise <= TINY) | (over[place] + rise <= 0)
    return mask


def _reserved_hosts(fleet: FleetModel, job: int) -> Ints:
    """The hosts on which the job has a reservation. A moving task has one on two hosts."""
    tasks = fleet.tasks_of[job]
    now, before = fleet.at[tasks], fleet.origin[tasks]
    return np.concatenate([now, before[before != now]])


def watts_saved(fleet: FleetModel, tasks: Ints) -> Floats:
    """For each task, how much less its host would draw without it."""
    hosts = fleet.at[tasks]
    use = fleet.use[CPU, hosts]
    without = use - fleet.load[CPU, tasks] * fleet.per_unit[CPU, hosts]
    freed: Floats = np.minimum(use, 1) - np.minimum(without, 1)
    freed *= fleet.watts_range[hosts]
    return freed


def crowding_changes(fleet: FleetModel, task: int) -> list[Ints]:
    """For each level that its job spreads over, the change in crowding at each destination."""
    job, source = int(fleet.job[task]), fleet.at[task]
    changes = []
    for level in fleet.spread_levels(job):
        others = fleet.neighbours(fleet.at[fleet.tasks_of[job]], level)
        others -= fleet.place[level] == fleet.place[level, source]
        changes.append(others - others[source])
    return changes


def deciding_change(changes: list[Ints], hosts: int) -> Ints:
    """The change at the widest level that changes at all. Below 0, spread improves."""
    deciding = np.zeros(hosts, np.int64)
    for change in changes:
        deciding = np.where(deciding == 0, change, deciding)
    return deciding


def keeps_spread(fleet: FleetModel, task: int) -> Mask:
    return deciding_change(crowding_changes(fleet, task), len(fleet.hosts)) <= 0


def best(mask: Mask, *costs: Floats | Ints | Mask) -> int | None:
    """The host of the mask with the lowest first cost. Later costs break ties."""
    hosts = np.flatnonzero(mask)
    if not len(hosts):
        return None
    for cost in costs:
        values = cost[hosts]
        hosts = hosts[values == values.min()]
    return int(hosts[0])


def coolest(fleet: FleetModel, task: int, mask: Mask, *first: Ints) -> int | None:
    """Picks by the costs in `first`, then prefers hosts in use, owned hosts, and low load."""
    limit = fleet.pool_limit[:, fleet.pool_of[fleet.job[task]], None]
    fullness = (use_after(fleet, task) / np.maximum(limit, TINY)).max(axis=0)
    return best(mask, *first, fleet.population == 0, fleet.owner == FREE, fullness)
