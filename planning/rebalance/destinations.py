"""Where a task may go, judged for all hosts at once."""

import numpy as np

from .board import CPU, FREE, HOST, RACK, TINY, Board, Floats, Ints, Mask


def use_after(board: Board, task: int) -> Floats:
    """Each host's use if the task joined it."""
    added: Floats = board.load[:, task, None] * board.per_unit
    return board.use + added


def allowed(board: Board, task: int, *, claim: bool, within_power: bool = True) -> Mask:
    """The hosts where the task breaks no rule and heats nothing past its limit."""
    job = int(board.job[task])
    rules, pool = board.jobs[job], board.pool_of[job]
    mask: Mask = board.owner == pool
    if claim and board.claimable[pool] > 0:
        mask |= board.owner == FREE
    mask &= board.eligible(job)
    mask &= (board.room >= board.request[:, task, None]).all(axis=0)
    after = use_after(board, task)
    mask &= ((after <= board.pool_limit[:, pool, None]) | (after == board.use)).all(axis=0)
    source = board.at[task]
    mask[source] = False
    if not mask.any():
        return mask
    for level, most in ((HOST, rules.max_per_host), (RACK, rules.max_per_rack)):
        if most is not None:
            mask &= board.neighbours(_held_by(board, job), level) < most
    for port in rules.ports:
        for user in board.port_users[port]:
            mask[_held_by(board, user)] = False
    if within_power and board.over:
        added = (np.minimum(after[CPU], 1) - np.minimum(board.use[CPU], 1)) * board.watts_range
        saved = watts_saved(board, np.array([task]))[0]
        for level, over in board.over.items():
            place = board.place[level]
            rise = added - saved * (place == place[source])
            mask &= (rise <= TINY) | (over[place] + rise <= 0)
    return mask


def _held_by(board: Board, job: int) -> Ints:
    """A host for each of the job's places: a task on the move holds two."""
    tasks = board.tasks_of[job]
    now, before = board.at[tasks], board.origin[tasks]
    return np.concatenate([now, before[before != now]])


def watts_saved(board: Board, tasks: Ints) -> Floats:
    """For each task, how much less its host would draw without it."""
    hosts = board.at[tasks]
    use = board.use[CPU, hosts]
    without = use - board.load[CPU, tasks] * board.per_unit[CPU, hosts]
    freed: Floats = np.minimum(use, 1) - np.minimum(without, 1)
    freed *= board.watts_range[hosts]
    return freed


def crowding_changes(board: Board, task: int) -> list[Ints]:
    """For each level that its job spreads over, the change in crowding at each destination."""
    job, source = int(board.job[task]), board.at[task]
    changes = []
    for level in board.spread_levels(job):
        others = board.neighbours(board.at[board.tasks_of[job]], level)
        others -= board.place[level] == board.place[level, source]
        changes.append(others - others[source])
    return changes


def deciding_change(changes: list[Ints], hosts: int) -> Ints:
    """The change at the widest level that changes at all. Below 0, spread improves."""
    deciding = np.zeros(hosts, np.int64)
    for change in changes:
        deciding = np.where(deciding == 0, change, deciding)
    return deciding


def keeps_spread(board: Board, task: int) -> Mask:
    return deciding_change(crowding_changes(board, task), len(board.hosts)) <= 0


def best(mask: Mask, *costs: Floats | Ints | Mask) -> int | None:
    """The host of the mask with the lowest first cost. Later costs break ties."""
    hosts = np.flatnonzero(mask)
    if not len(hosts):
        return None
    for cost in costs:
        values = cost[hosts]
        hosts = hosts[values == values.min()]
    return int(hosts[0])


def coolest(board: Board, task: int, mask: Mask, *first: Ints) -> int | None:
    """After the costs in `first`: a host in use, then an owned one, then the least loaded."""
    limit = board.pool_limit[:, board.pool_of[board.job[task]], None]
    fullness = (use_after(board, task) / np.maximum(limit, TINY)).max(axis=0)
    return best(mask, *first, board.population == 0, board.owner == FREE, fullness)
