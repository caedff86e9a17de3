"""The one rule for drains.

A drain may stop tasks in place only while the whole host can be emptied within every job's budget.
Otherwise those tasks would stay down for a drain that cannot finish. A deadline overrides this.

The owner of a drain request, such as a maintenance or a profile switch, applies the rule with
`check`. Until the request has `stops_allowed`, the gate only moves tasks off the host. A drain
that cannot finish goes back to giving notice, which uncordons the host, and says why.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..schemas.units import format_duration
from .gate.needs import action_for, overfull_hosts, stuck_volume
from .gate.state import JobState, name_tasks
from .records import DrainRequest, Host, Placement, Task

# A controller can delay a drain for ever. After this long, a drain that keeps tasks down or other
# hosts waiting is given up. The time doubles with each try, so a slow controller still finishes.
TIMEOUT = 900.0
_MOST_DOUBLINGS = 4
# A drain that was given up waits this many times as long as it had lasted before it tries again.
_BACKOFF_FACTOR, _LEAST_BACKOFF = 4, 30.0


def begin(request: DrainRequest, now: float) -> DrainRequest:
    return replace(request, phase="draining", stops_allowed=False, began_at=now, note="")


def why_not_begin(host: str, request: DrainRequest, jobs: Sequence[JobState], now: float) -> str:
    """Why the drain must go on giving notice. Empty if it may begin."""
    if _is_overdue(request, now):
        return ""
    return _too_many_stay(host, request, jobs) or (request.note if now < request.retry_at else "")


def check(
    host: str,
    request: DrainRequest,
    jobs: Sequence[JobState],
    now: float,
    *,
    others_wait: bool = False,
) -> DrainRequest:
    """Returns the request as it should now be. Its `note` says what the rule waits for.

    If `needs_whole_jobs`, `jobs` must have all their tasks, and not only those on this host.
    `others_wait` says that other hosts are queued behind this one.
    """
    if _is_overdue(request, now):
        return replace(request, note="")
    if reason := _too_many_stay(host, request, jobs):
        return _give_up(request, reason, now)
    timeout = TIMEOUT * 2 ** min(request.retries, _MOST_DOUBLINGS)
    if (request.stops_allowed or others_wait) and now > request.began_at + timeout:
        return _give_up(request, f"it was not empty after {format_duration(timeout)}", now)
    reason = next(filter(None, (_too_many_here(host, state) for state in jobs)), "")
    if request.stops_allowed and reason:
        # Tasks have recovered, or a budget has shrunk, since the stops were allowed.
        return _give_up(request, reason, now)
    if not needs_whole_jobs(host, request, jobs):
        return replace(request, note="")
    reason = next(filter(None, (_budget_is_short(host, state) for state in jobs)), "")
    if reason and any(_is_kept_down(state, host) for state in jobs):
        return _give_up(request, reason, now)
    return replace(request, stops_allowed=not reason, note=reason)


def needs_whole_jobs(host: str, request: DrainRequest, jobs: Sequence[JobState]) -> bool:
    """Whether a task waits for permission to stop in place, which depends on its whole job."""
    if request.stops_allowed or request.evicts:
        return False
    return any(staying(state, host, request) or _lacks_room(state, host) for state in jobs)


def staying(state: JobState, host: str, request: DrainRequest) -> list[Task]:
    """The job's tasks that would stop in place, or be left running, rather than move."""
    overfull = host in overfull_hosts(state)
    return [
        task
        for task in _service_tasks(state, host)
        if action_for(state, task, request, overfull=overfull) != "move"
        and not task.discards_volume
    ]


def _service_tasks(state: JobState, host: str) -> list[Task]:
    if state.spec.type != "service":
        return []
    return [task for task in state.regular() if task.host == host and state.is_member(task)]


def _lacks_room(state: JobState, host: str) -> bool:
    return any(op.from_host == host and op.no_room and not op.to_host for op in state.pending())


def _is_kept_down(state: JobState, host: str) -> bool:
    tasks = _service_tasks(state, host)
    agreed = bool(tasks) and _stops_allowed_on(state, host)
    return not agreed and any(not task.serving and state.holds_volume(task) for task in tasks)


def _stops_allowed_on(state: JobState, host: str | None) -> bool:
    return any(
        d.stops_allowed and not d.evicts for d in state.drains_of(state.hosts.get(host or ""))
    )


def _too_many_stay(host: str, request: DrainRequest, jobs: Sequence[JobState]) -> str:
    for state in jobs:
        tasks = staying(state, host, request)
        # Stopping a task that is down already costs no budget.
        if len(tasks) > state.max_unavailable and any(map(state.is_up, tasks)):
            movable = any(map(state.may_move, tasks))
            why = "as chosen" if movable else "as their volumes are not movable"
            return (
                f"{len(tasks)} task(s) of job {state.job.name} would be down at once, {why}, and "
                f"that job's max_unavailable is {state.max_unavailable}. "
                "It goes on once that is raised"
            )
    return ""


def _too_many_here(host: str, state: JobState) -> str:
    """Tasks that have yet to move count too, since any of them may find no room."""
    here, budget = _service_tasks(state, host), state.max_unavailable
    if len(here) <= budget or not any(map(state.is_up, here)):
        return ""
    return (
        f"job {state.job.name} has {len(here)} task(s) here and its max_unavailable is {budget}, "
        "so some must move first"
    )


def _budget_is_short(host: str, state: JobState) -> str:
    here = _service_tasks(state, host)
    if (reason := _too_many_here(host, state)) or not any(map(state.is_up, here)):
        return reason
    under_way = {
        op.index for op in state.operations.values() if op.state in ("starting", "stopping")
    }
    elsewhere = (set(state.down()) - under_way) | {
        task.index for task in state.regular() if _stops_allowed_on(state, task.host)
    }
    elsewhere -= {task.index for task in here}
    if len(here) + len(elsewhere) > state.max_unavailable:
        others = name_tasks(sorted(elsewhere))
        limit = f"max_unavailable is {state.max_unavailable}"
        return f"job {state.job.name}: the budget is used up by {others}, and {limit}"
    return ""


def _is_overdue(request: DrainRequest, now: float) -> bool:
    return request.deadline is not None and now >= request.deadline


def _give_up(request: DrainRequest, reason: str, now: float) -> DrainRequest:
    lasted = min(now - request.began_at, TIMEOUT * 2**_MOST_DOUBLINGS)
    backoff = max(_LEAST_BACKOFF, _BACKOFF_FACTOR * lasted)
    return replace(
        request,
        phase="notice",
        stops_allowed=False,
        note=reason,
        retries=request.retries + 1,
        retry_at=now + backoff,
    )


def needs_new_id(before: DrainRequest, after: DrainRequest) -> bool:
    """Placements remember the ids that they have cleared, so a later drain needs a new id."""
    return before.is_active and not after.is_active


@dataclass(frozen=True, order=True)
class Obstacle:
    """Something that is still on a host. The lowest rank is likeliest to need a person."""

    rank: int
    reason: str
    # Only a person can remove it.
    permanent: bool = False


def obstacles(
    host: Host, request: DrainRequest, jobs: Sequence[JobState], *, system_tasks: bool = True
) -> list[Obstacle]:
    found = [Obstacle(0, why, permanent=True)] if (why := why_strays_block(host)) else []
    for state, placement in _placements(host.name, jobs):
        in_use = placement.shape and request.id not in placement.cleared_for
        would_be_wiped = request.destroys_state and placement.volume_id and placement.tenant
        if would_be_wiped and (advice := why_volume_stays(state, placement)):
            found.append(Obstacle(0, advice, permanent=True))
        elif (in_use and (placement.tenant or system_tasks)) or would_be_wiped:
            found.append(_why_still_there(state, placement, request))
    for state in jobs:
        for each in state.cleanups:
            # Once the host is wiped or retired, nobody could confirm that these are gone.
            unconfirmed = request.destroys_state and not host.silent
            if each.host == host.name and ((each.may_run and not host.fenced) or unconfirmed):
                slot = f"{state.job.name}/{each.index}"
                found.append(Obstacle(4, f"{slot}: waits for the host to clean up after it"))
    return sorted(found)


def why_strays_block(host: Host) -> str:
    """No budget or controller has agreed to stop a stray, so no work may disturb its host."""
    if not host.has_strays or host.fenced:
        return ""
    return "it runs tasks that the database has no record of; see `tw recovery status`"


def immovable_volumes(host: str, jobs: Sequence[JobState]) -> list[str]:
    """For each volume that keeps the host from being wiped, what a person can do about it."""
    return list(filter(None, (why_volume_stays(*each) for each in _placements(host, jobs))))


def why_volume_stays(state: JobState, placement: Placement) -> str:
    """A system task's volume belongs to its host, so it is never in the way."""
    task = state.tasks[placement.index]
    is_free = state.may_move(task) or task.discards_volume
    if task.host != placement.host or not placement.tenant or is_free:
        return ""
    return f"{state.job.name}/{task.index}: {stuck_volume(state, task)}"


def by_host(jobs: Sequence[JobState]) -> Mapping[str, list[JobState]]:
    """The jobs that have anything on each host."""
    found: dict[str, list[JobState]] = {}
    for state in jobs:
        for host in {host for _, host in state.placements} | {each.host for each in state.cleanups}:
            found.setdefault(host, []).append(state)
    return found


def _placements(host: str, jobs: Sequence[JobState]) -> Iterator[tuple[JobState, Placement]]:
    return ((state, p) for state in jobs for p in state.placements.values() if p.host == host)


def _why_still_there(state: JobState, placement: Placement, request: DrainRequest) -> Obstacle:
    op, job = state.operations.get(placement.index), state.job
    pending = op is not None and op.state == "pending"
    reason = (op.reason or (job.controller_fault or job.gate_reason) * pending) if op else ""
    rank = 3 if not placement.tenant else 1 if pending and reason else 2
    if op and op.blocked and placement.tenant and not request.stops_allowed:
        reason, rank = request.note or reason, 2
    return Obstacle(rank, f"{job.name}/{placement.index}: {reason or 'waits for it to leave'}")
