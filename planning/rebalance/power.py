"""Brings racks and power domains under their limits, by moving tasks or else swapping hosts."""

import numpy as np

from .board import CPU, FREE, LEVELS, TINY, Board, Floats, Mask
from .destinations import allowed, coolest, keeps_spread, watts_saved
from .model import Swap

# A swap is checked task by task, so only the most promising partners of a host are tried.
PARTNERS_TRIED = 8


def overloaded(board: Board) -> list[tuple[int, int]]:
    """(level, domain) of whatever passes its limit: power domains first, the worst first."""
    return [
        (level, int(domain))
        for level, over in board.over.items()
        for domain in np.argsort(-over, kind="stable")
        if over[domain] > TINY
    ]


def describe(board: Board, level: int, domain: int) -> str:
    name = board.name(level, int(np.argmax(board.place[level] == domain)))
    watts = np.ceil(board.over[level][domain])
    return f"{LEVELS[level].replace('_', ' ')} {name} draws {watts:,.0f} W over its limit"


def shed_tasks(board: Board, *, keep_spread: bool) -> None:
    for level, domain in overloaded(board):
        inside = board.place[level] == domain
        takers = board.open & ~inside & (board.over[level][board.place[level]] < 0)
        owners = set(board.owner[takers].tolist())
        # The tasks of a pool with no host to turn to need not be tried one by one.
        hopeful = [
            pool in owners or (FREE in owners and board.claimable[pool] > 0)
            for pool in board.pool_of
        ]
        tasks = np.flatnonzero(
            board.movable & inside[board.at] & np.array(hopeful, bool)[board.job]
        )
        saved = watts_saved(board, tasks)
        for task in tasks[np.argsort(-saved, kind="stable")].tolist():
            if not board.budget or board.over[level][domain] <= TINY:
                break
            # Less than a watt is not worth a restart.
            if watts_saved(board, np.array([task]))[0] < min(1.0, board.over[level][domain]):
                continue
            mask = allowed(board, task, claim=True) & ~inside
            if keep_spread and mask.any():
                mask &= keeps_spread(board, task)
            if (to := coolest(board, task, mask)) is not None:
                board.move(task, to, "power", describe(board, level, domain))


def swap_hosts(board: Board) -> list[Swap]:
    """Trades busy hosts of overloaded domains for quieter ones of other owners."""
    swaps = []
    for level, domain in overloaded(board):
        inside = board.place[level] == domain
        busy = np.flatnonzero(inside & (board.owner != FREE) & (board.population > 0))
        draw = board.use[CPU, busy] * board.watts_range[busy]
        for host in busy[np.argsort(-draw, kind="stable")].tolist():
            if board.over[level][domain] <= TINY or not board.budget:
                break
            if not (board.swappable[host] and board.vacatable(host)):
                continue
            load = _own_cpu(board)
            partners = np.flatnonzero(
                ~inside
                & board.open
                & ~board.pinned
                & board.swappable
                & (board.owner != board.owner[host])
                & (load < load[host])
                & (board.population + board.population[host] <= board.budget)
                & _can_power(board, host, load)
                & _suits(board, host)
            )
            for other in partners[np.argsort(load[partners], kind="stable")][:PARTNERS_TRIED]:
                if swap := _swap(board, host, int(other), describe(board, level, domain)):
                    swaps.append(swap)
                    break
    return swaps


def _own_cpu(board: Board) -> Floats:
    """Each host's CPU load that would go with its owner."""
    return np.bincount(board.at, board.load[CPU] * ~board.system, len(board.hosts)).astype(float)


def _can_power(board: Board, host: int, load: Floats) -> Mask:
    rise = (load[host] - load) * board.per_unit[CPU] * board.watts_range
    mask = np.ones(len(board.hosts), bool)
    for level, over in board.over.items():
        place = board.place[level]
        mask &= (place == place[host]) | (over[place] + rise <= 0)
    return mask


def _suits(board: Board, host: int) -> Mask:
    tasks = board.movable_on(host)
    mask: Mask = (board.size >= board.request[:, tasks].sum(axis=1, keepdims=True)).all(axis=0)
    for job in np.unique(board.job[tasks]).tolist():
        mask &= board.eligible(job)
    return mask


def _swap(board: Board, host: int, other: int, reason: str) -> Swap | None:
    if not board.vacatable(other):
        return None
    trial = board.trial()
    trial.owner[[host, other]] = board.owner[[other, host]]
    trips = [(task, other) for task in board.movable_on(host).tolist()]
    trips += [(task, host) for task in board.movable_on(other).tolist()]
    # Both hosts are drained first, so their room is free, and heat is judged only at the end.
    for task, _ in trips:
        trial.room[:, board.at[task]] += board.request[:, task]
    limits, trial.pool_limit = trial.pool_limit, np.full_like(trial.pool_limit, np.inf)
    for task, to in trips:
        if not allowed(trial, task, claim=False, within_power=False)[to]:
            return None
        trial.move(task, to, "power", reason)
    trial.pool_limit = limits
    if (
        trial.watts_over() > board.watts_over() - min(1.0, board.watts_over() / 2)
        or trial.excess().sum() > board.excess().sum() + TINY
        or any((trial.over[n] > np.maximum(over, 0) + TINY).any() for n, over in board.over.items())
    ):
        return None
    pool, other_pool = board.owner[[host, other]].tolist()
    moves, trial.moves = tuple(trial.moves[len(board.moves) :]), board.moves
    # No other move of this plan may count on either host.
    trial.pinned[[host, other]] = True
    trial.room[:, [host, other]] = -1
    board.adopt(trial)
    return Swap(
        host=board.hosts[host].name,
        pool=board.pools[pool],
        other_host=board.hosts[other].name,
        other_pool=None if other_pool == FREE else board.pools[other_pool],
        moves=moves,
        reason=reason,
    )
