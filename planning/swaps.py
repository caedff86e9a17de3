"""Two hosts trading owners and tasks."""

from collections.abc import Mapping, Sequence

from ..schemas.errors import Conflict
from ..schemas.units import format_duration
from .booking import Reservations
from .gate.changes import JobChanges
from .gate.lifecycle import vacate
from .gate.state import JobState
from .jobs.commands import still_possible
from .rebalance import Swap
from .records import DrainRequest, Host, Placement

# Tasks that have stopped stay down while others wait for their controllers, so this is short.
TIMEOUT = 180.0


def hosts_are_as_planned(swap: Swap, hosts: Mapping[str, Host]) -> bool:
    sources = [move.source for move in swap.moves]
    return all(
        (hosts[name].pool, hosts[name].closed, hosts[name].tenants)
        == (pool, "", sources.count(name))
        for name, pool in ((swap.host, swap.pool), (swap.other_host, swap.other_pool))
    )


def tasks_are_as_planned(swap: Swap, jobs: Sequence[JobState]) -> bool:
    by_name = {state.job.name: state for state in jobs}
    return all(
        move.job in by_name and still_possible(by_name[move.job], move) for move in swap.moves
    )


def request(owner: str, swap: Swap, now: float) -> DrainRequest:
    # The rebalancer swaps only hosts whose tasks can all be down within their budgets.
    return DrainRequest(
        0,
        "rebalance",
        owner=owner,
        action="stop_in_place",
        starts_at=now,
        ends_at=now + TIMEOUT,
        note=swap.reason,
        workflow=owner,
    )


def are_drained(
    owner: str, hosts: Mapping[str, Host], jobs: Sequence[JobState], now: float
) -> bool:
    """Raises `Conflict` if the swap must be called off."""
    for host in hosts.values():
        if host.state != "healthy" or [each.owner for each in host.drains] != [owner]:
            raise Conflict(f"{host.name} has become unavailable")
    placed = [(s, p) for s in jobs for p in s.placements.values() if p.host in hosts and p.tenant]
    if any(placement.volume_id for _, placement in placed):
        raise Conflict("a volume has been made on one of them")
    if all(_has_stopped(state, placement) for state, placement in placed):
        return True
    if any(now > (each.ends_at or now) for host in hosts.values() for each in host.drains):
        raise Conflict(f"their tasks were not let go within {format_duration(TIMEOUT)}")
    return False


def _has_stopped(state: JobState, placement: Placement) -> bool:
    task = state.tasks[placement.index]
    is_idle = not state.is_live(task) and task.index not in state.operations
    return is_idle and (task.host, task.role) == (placement.host, "regular")


def destinations(state: JobState, pair: Sequence[str]) -> dict[int, str]:
    other = dict(zip(pair, reversed(pair), strict=True))
    tasks = state.tasks.values() if state.spec.type != "system" else ()
    return {task.index: other[task.host] for task in tasks if task.host in other}


def leave(before: JobState, moves: Mapping[int, str]) -> JobChanges:
    state = before.draft()
    for index in moves:
        vacate(state, state.tasks[index], keep_volume=False)
    return JobChanges(before, state)


def arrive(before: JobState, moves: Mapping[int, str], reservations: Reservations) -> JobChanges:
    state = before.draft()
    for index, host in moves.items():
        task = state.tasks[index]
        revision = state.revisions[task.revision]
        blank = Placement(index, host, revision.spec.entitlement)
        state.placements[index, host] = reservations.reserve(revision, blank, is_new=True)
        task.host, task.replacement = host, True
        start = state.operations[index] = state.new_operation(
            task, "start", "rebalance", task.revision
        )
        start.gated, start.only_host, start.to_host = False, host, host
    return JobChanges(before, state)
