"""Brings racks and power domains under their limits, by moving tasks or else swapping hosts."""

import numpy as np

from .destinations import allowed, coolest, keeps_spread, watts_saved
from .fleet import CPU, FREE, LEVELS, TINY, FleetModel, Floats, Mask
from .model import Swap

# A swap is checked task by task, so only the most promising partners of a host are tried.
PARTNERS_TRIED = 8


def overloaded(fleet: FleetModel) -> list[tuple[int, int]]:
    """Each (level, domain) over its power limit: power domains first, then the worst first."""
    return [
        (level, int(domain))
        for level, over in fleet.over.items()
        for domain in np.argsort(-over, kind="stable")
        if over[domain] > TINY
    ]


def describe(fleet: FleetModel, level: int, domain: int) -> str:
    name = fleet.name(level, int(np.argmax(fleet.place[level] == domain)))
    watts = np.ceil(fleet.over[level][domain])
    return f"{LEVELS[level].replace('_', ' ')} {name} draws {watts:,.0f} W over its limit"


def shed_tasks(fleet: FleetModel, *, keep_spread: bool) -> None:
    for level, domain in overloaded(fleet):
        inside = fleet.place[level] == domain
        destinations = fleet.open & ~inside & (fleet.over[level][fleet.place[level]] < 0)
        owners = set(fleet.owner[destinations].tolist())
        # Skip the tasks of pools that have no possible destination.
        has_destination = [
            pool in owners or (FREE in owners and fleet.claimable[pool] > 0)
            for pool in fleet.pool_of
        ]
        tasks = np.flatnonzero(
            fleet.movable & inside[fleet.at] & np.array(has_destination, bool)[fleet.job]
        )
        saved = watts_saved(fleet, tasks)
        for task in tasks[np.argsort(-saved, kind="stable")].tolist():
            if not fleet.budget or fleet.over[level][domain] <= TINY:
                break
            # Less than a watt is not worth a restart.
            if watts_saved(fleet, np.array([task]))[0] < min(1.0, fleet.over[level][domain]):
                continue
            mask = allowed(fleet, task, claim=True) & ~inside
            if keep_spread and mask.any():
                mask &= keeps_spread(fleet, task)
            if (to := coolest(fleet, task, mask)) is not None:
                fleet.move(task, to, "power", describe(fleet, level, domain))


def swap_hosts(fleet: FleetModel) -> list[Swap]:
    """Trades busy hosts of overloaded domains for quieter ones of other owners."""
    swaps = []
    for level, domain in overloaded(fleet):
        inside = fleet.place[level] == domain
        busy = np.flatnonzero(inside & (fleet.owner != FREE) & (fleet.population > 0))
        draw = fleet.use[CPU, busy] * fleet.watts_range[busy]
        for host in busy[np.argsort(-draw, kind="stable")].tolist():
            if fleet.over[level][domain] <= TINY or not fleet.budget:
                break
            if not (fleet.swappable[host] and fleet.vacatable(host)):
                continue
            load = _own_cpu(fleet)
            partners = np.flatnonzero(
                ~inside
                & fleet.open
                & ~fleet.pinned
                & fleet.swappable
                & (fleet.owner != fleet.owner[host])
                & (load < load[host])
                & (fleet.population + fleet.population[host] <= fleet.budget)
                & _can_power(fleet, host, load)
                & _suits(fleet, host)
            )
            for other in partners[np.argsort(load[partners], kind="stable")][:PARTNERS_TRIED]:
                if swap := _swap(fleet, host, int(other), describe(fleet, level, domain)):
                    swaps.append(swap)
                    break
    return swaps


def _own_cpu(fleet: FleetModel) -> Floats:
    """Each host's CPU load without system tasks, which stay in a swap."""
    return np.bincount(fleet.at, fleet.load[CPU] * ~fleet.system, len(fleet.hosts)).astype(float)


def _can_power(fleet: FleetModel, host: int, load: Floats) -> Mask:
    rise = (load[host] - load) * fleet.per_unit[CPU] * fleet.watts_range
    mask = np.ones(len(fleet.hosts), bool)
    for level, over in fleet.over.items():
        place = fleet.place[level]
        mask &= (place == place[host]) | (over[place] + rise <= 0)
    return mask


def _suits(fleet: FleetModel, host: int) -> Mask:
    tasks = fleet.movable_on(host)
    mask: Mask = (fleet.size >= fleet.request[:, tasks].sum(axis=1, keepdims=True)).all(axis=0)
    for job in np.unique(fleet.job[tasks]).tolist():
        mask &= fleet.eligible(job)
    return mask


def _swap(fleet: FleetModel, host: int, other: int, reason: str) -> Swap | None:
    if not fleet.vacatable(other):
        return None
    trial = fleet.trial()
    trial.owner[[host, other]] = fleet.owner[[other, host]]
    trips = [(task, other) for task in fleet.movable_on(host).tolist()]
    trips += [(task, host) for task in fleet.movable_on(other).tolist()]
    # Both hosts are drained first, so their room is free, and heat is judged only at the end.
    for task, _ in trips:
        trial.room[:, fleet.at[task]] += fleet.request[:, task]
    limits, trial.pool_limit = trial.pool_limit, np.full_like(trial.pool_limit, np.inf)
    for task, to in trips:
        if not allowed(trial, task, claim=False, within_power=False)[to]:
            return None
        trial.move(task, to, "power", reason)
    trial.pool_limit = limits
    if (
        trial.watts_over() > fleet.watts_over() - min(1.0, fleet.watts_over() / 2)
        or trial.excess().sum() > fleet.excess().sum() + TINY
        or any((trial.over[n] > np.maximum(over, 0) + TINY).any() for n, over in fleet.over.items())
    ):
        return None
    pool, other_pool = fleet.owner[[host, other]].tolist()
    moves, trial.moves = tuple(trial.moves[len(fleet.moves) :]), fleet.moves
    # No other move of this plan may count on either host.
    trial.pinned[[host, other]] = True
    trial.room[:, [host, other]] = -1
    fleet.adopt(trial)
    return Swap(
        host=fleet.hosts[host].name,
        pool=fleet.pools[pool],
        other_host=fleet.hosts[other].name,
        other_pool=None if other_pool == FREE else fleet.pools[other_pool],
        moves=moves,
        reason=reason,
    )
