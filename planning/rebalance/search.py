"""Local search. Each step lowers the score, and no step undoes one that outranks it.

The order is power, heat, spread, hosts in use. So a fleet whose loads are steady reaches a plan
with no moves, and stays there.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from . import power
from .board import FREE, LEVELS, METRICS, POWER_DOMAIN, TINY, Board, Floats, Ints, Mask
from .destinations import (
    allowed,
    best,
    coolest,
    crowding_changes,
    deciding_change,
    keeps_spread,
    use_after,
)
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
    board = Board(hosts, jobs, tasks, claimable or {}, power_limits, settings or Settings())
    before = board.score()
    power.shed_tasks(board, keep_spread=True)
    # A tripped breaker takes more tasks down than uneven spread does.
    power.shed_tasks(board, keep_spread=False)
    swaps = power.swap_hosts(board)
    _cool_hosts(board)
    for job in range(len(jobs)):
        _repair_spread(board, job)
    _empty_hosts(board)

    left = [power.describe(board, *domain) for domain in power.overloaded(board)]
    left += [_describe_heat(board, host) for host in _hot_hosts(board)]
    why = "no allowed move helps" if board.budget else "the move budget is spent"
    unresolved = tuple(f"{problem}, and {why}" for problem in left)
    return Plan(tuple(board.moves), tuple(swaps), before, board.score(), unresolved)


def _hot_hosts(board: Board) -> list[int]:
    heat = board.excess().sum(axis=0)
    return [int(host) for host in np.argsort(-heat, kind="stable")[: np.count_nonzero(heat)]]


def _excess(board: Board, host: int) -> Floats:
    over: Floats = board.use[:, host] - board.pool_limit[:, board.owner[host]]
    return over


def _describe_heat(board: Board, host: int) -> str:
    metric = int(_excess(board, host).argmax())
    use, limit = board.use[metric, host], board.pool_limit[metric, board.owner[host]]
    name = board.hosts[host].name
    return f"{name} uses {use:.1%} of its {METRICS[metric]}, over the limit of {limit:.1%}"


def _cool_hosts(board: Board) -> None:
    # A host that sheds a large task may end up with room for another host's, so go round again.
    budget = None
    while board.budget not in (0, budget):
        budget = board.budget
        for host in _hot_hosts(board):
            while board.budget and _excess(board, host).max() > TINY and _shed_one(board, host):
                pass


def _shed_one(board: Board, host: int) -> bool:
    """Moves the task that leaves the least excess. Of those that leave none, the lightest."""
    tasks = board.movable_on(host)
    excess = np.maximum(_excess(board, host), 0.0)[:, None]
    shares = board.load[:, tasks] * board.per_unit[:, host, None]
    left = np.maximum(excess - shares, 0.0)
    worthwhile = (excess - left).sum(axis=0) >= min(LEAST_RELIEF, excess.sum()) - TINY / 2
    order = np.lexsort((shares.sum(axis=0), (left**2).sum(axis=0)))
    # Mere unevenness is no reason to take one more host.
    claim = bool(board.use[:, host].max() > board.settings.saturated)
    for task in tasks[order[worthwhile[order]]].tolist():
        mask = allowed(board, task, claim=claim)
        if not claim:
            mask &= board.population > 0
        if (
            mask.any()
            and (to := coolest(board, task, mask & keeps_spread(board, task))) is not None
        ):
            board.move(task, to, "heat", _describe_heat(board, host))
            return True
    return False


def _repair_spread(board: Board, job: int) -> None:
    stuck = np.zeros(len(board.tasks_of[job]), bool)
    while board.budget:
        for position in _crowded(board, job, stuck).tolist():
            if _spread_one(board, int(board.tasks_of[job][position])):
                break
            stuck[position] = True
        else:
            return


def _crowded(board: Board, job: int, stuck: Mask) -> Ints:
    """Which of the job's tasks have two more neighbours than a host on offer: the worst first."""
    tasks, levels, pool = board.tasks_of[job], board.spread_levels(job), board.pool_of[job]
    candidates = board.movable[tasks] & ~stuck
    if len(tasks) < 2 or not levels or not candidates.any():
        return np.zeros(0, np.int64)
    hosts = board.at[tasks]
    roomy = (board.room >= board.request[:, tasks].min(axis=1, keepdims=True)).all(axis=0)
    roomy &= board.eligible(job)
    owned = roomy & (board.owner == pool)
    free = roomy & (board.owner == FREE) & (board.claimable[pool] > 0)
    uneven, counts = np.zeros(len(tasks), bool), []
    for level in levels:
        neighbours = board.neighbours(hosts, level)
        offered = owned | free if level <= POWER_DOMAIN else owned & (board.population > 0)
        uneven |= neighbours[hosts] >= neighbours[offered].min(initial=len(tasks)) + 2
        counts.append(-neighbours[hosts])
    order = np.lexsort(counts[::-1])
    return np.compress((candidates & uneven)[order], order)


def _spread_one(board: Board, task: int) -> bool:
    job, source, size = int(board.job[task]), int(board.at[task]), len(board.hosts)
    levels, changes = board.spread_levels(job), crowding_changes(board, task)
    wide = [change for level, change in zip(levels, changes, strict=True) if level <= POWER_DOMAIN]
    # As in first placement, only data centers and power domains are worth one more host.
    better = (deciding_change(wide, size) < 0) | (
        (deciding_change(changes, size) < 0) & (board.owner != FREE) & (board.population > 0)
    )
    if not better.any():
        return False
    to = coolest(board, task, better & allowed(board, task, claim=True), *changes)
    if to is None:
        return False
    level = next(level for level, change in zip(levels, changes, strict=True) if change[to])
    counts = board.neighbours(board.at[board.tasks_of[job]], level)
    reason = (
        f"{LEVELS[level].replace('_', ' ')} {board.name(level, source)} holds {counts[source]} of "
        f"the job's tasks and {board.name(level, to)} holds {counts[to]}"
    )
    board.move(task, to, "spread", reason)
    return True


def _reserved(board: Board) -> Floats:
    """Each host's largest reserved share."""
    share: Floats = ((board.size - board.room) / np.maximum(board.size, 1)).max(axis=0)
    return share


def _empty_hosts(board: Board) -> None:
    reserved = _reserved(board)
    hosts = np.flatnonzero((reserved <= board.settings.fragmented) & (board.population > 0))
    for host in hosts[np.lexsort((reserved[hosts], board.population[hosts]))].tolist():
        if board.population[host] > board.budget or not board.vacatable(host):
            continue
        tasks = board.movable_on(host)
        reason = f"empties {board.hosts[host].name}, of which {reserved[host]:.0%} is reserved"
        trial = board.trial()
        for task in tasks[np.argsort(-board.request[0, tasks], kind="stable")].tolist():
            mask = allowed(trial, task, claim=False) & (trial.population > 0)
            mask &= (use_after(trial, task) <= board.settings.calm).all(axis=0)
            to = best(mask & keeps_spread(trial, task), -_reserved(trial))
            if to is None:
                break
            trial.move(task, to, "fragmentation", reason)
        else:
            board.adopt(trial)
