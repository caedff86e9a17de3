"""What operators do to a maintenance. The state has all its hosts that are not over."""

from collections.abc import Collection, Sequence
from datetime import datetime

from ...schemas.errors import BadInput, Conflict
from ...schemas.maintenance import MaintenanceSpec, parse_deadline
from ...schemas.views.maintenance import Extend, MaintenancePlan
from .. import drains
from ..diff import changed_fields, name_some
from ..gate.state import JobState
from ..records import Host
from .model import FLAGGED, Maintenance, MaintenanceState, transition

# The fields that can still change after a maintenance has begun.
_ADJUSTABLE = {"deadline", "duration", "max_parallel"}


def plan(present: Maintenance | None, spec: MaintenanceSpec) -> MaintenancePlan:
    """What applying the document would change."""
    before = MaintenanceSpec.model_validate(present.spec).document() if present else {}
    changes = changed_fields(before, spec.document())
    found = MaintenancePlan(name=spec.name, action="create", changes=changes)
    if present and not changes:
        found.action = "none"
        if present.ended_at is not None:
            found.notes.append(
                f"it is {present.state}. To run it again, first run "
                f"`tw maintenance delete {spec.name}`"
            )
    elif present and present.ended_at is None:
        found.action = "update"
        fixed = {change.path.split(".")[0] for change in changes} - _ADJUSTABLE
        if present.drain or present.state == "cancelling" or (fixed and present.began_at):
            raise Conflict(
                f"maintenance {spec.name} is under way, and only its deadline, duration and "
                f"max_parallel can change. Cancel it and let it end, or use another name"
            )
    return found


def create(spec: MaintenanceSpec, author: str, now: float, *, drain: bool = False) -> Maintenance:
    start = max(spec.start.timestamp(), now) if spec.start else now
    deadline = deadline_at(spec.deadline, start, now)
    return Maintenance(
        spec.name, spec.document(), drain, author, now, start, deadline, spec.duration
    )


def deadline_at(deadline: float | datetime | str | None, start: float, now: float) -> float | None:
    """A span counts from `start`."""
    if isinstance(deadline, str):
        try:
            deadline = parse_deadline(deadline)
        except ValueError as error:
            raise BadInput(f"deadline: {error}") from None
    if not isinstance(deadline, datetime):
        return None if deadline is None else start + deadline
    if deadline.timestamp() < now:
        raise BadInput(
            f"the deadline {deadline.isoformat()} has passed, so every task would be stopped "
            "without its controller being asked. If that is meant, write 0s"
        )
    return deadline.timestamp()


@transition
def adjust(state: MaintenanceState, spec: MaintenanceSpec) -> None:
    """Takes from the file only what has changed in it, so that an extension is not undone."""
    work = state.maintenance
    before, work.spec = MaintenanceSpec.model_validate(work.spec), spec.document()
    if spec.deadline != before.deadline:
        work.deadline = deadline_at(spec.deadline, work.starts_at, state.now)
    if spec.duration != before.duration:
        work.duration = spec.duration


@transition
def set_deadline(state: MaintenanceState, deadline: str | None) -> None:
    if deadline is not None:
        state.maintenance.deadline = deadline_at(deadline, state.now, state.now)


@transition
def cancel(state: MaintenanceState) -> None:
    """Hosts that are away come back through the usual checks. A running action may finish."""
    state.maintenance.state = "cancelling"
    for host in state.in_phase("waiting", "draining", *FLAGGED):
        state.enter(host, "cancelled")


@transition
def pause(state: MaintenanceState) -> None:
    if state.maintenance.state == "cancelling":
        raise Conflict(f"maintenance {state.maintenance.name} is being cancelled")
    state.maintenance.state = "paused"


@transition
def resume(state: MaintenanceState) -> None:
    """Also tries again what has failed: the action, or else the check."""
    work, failed = state.maintenance, state.in_phase("failed")
    if not work.is_paused and not failed:
        raise Conflict(f"maintenance {work.name} is {work.state}, and no host of it has failed")
    work.state, work.failures = "running" if work.began_at else "scheduled", 0
    work.progress_at = state.now
    for host in failed:
        host.tries += 1
        state.enter(host, "returning" if host.worked else "away")


@transition
def extend(state: MaintenanceState, request: Extend) -> None:
    work = state.maintenance
    if request.deadline is None and request.duration is None:
        raise BadInput("say what to extend: a deadline, a duration or both")
    if request.duration is not None:
        if work.drain:
            raise Conflict(f"{work.name} is a drain, which lasts until `tw host undrain`")
        work.duration = request.duration
    if request.deadline == "none":
        work.deadline = None
    elif request.deadline is not None:
        start = max(work.deadline or work.starts_at, state.now)
        work.deadline = deadline_at(request.deadline, start, state.now)
        if work.deadline is not None and work.deadline <= work.starts_at:
            raise BadInput(f"the deadline must be after maintenance {work.name} starts")


@transition
def hand_back(state: MaintenanceState, names: Collection[str]) -> None:
    """A person says that the work is over. Without names: on every host that is handed over."""
    work = state.maintenance
    # A person can override a running action only once it has overrun.
    overrun = state.now - (work.time_away or 0)
    ready = {
        name: host
        for name, host in state.hosts.items()
        if host.state == "failed"
        or (host.state == "away" and not work.action)
        or (host.state == "away" and name in names and host.since < overrun)
        or (host.state in ("returning", "restarting") and name in names)
    }
    if others := set(names) - ready.keys():
        described = name_some([f"{name} ({_phase_of(state, name)})" for name in others])
        raise Conflict(f"maintenance {work.name} is not waiting for a person on {described}")
    if not ready:
        raise Conflict(
            f"maintenance {work.name} has no host that waits for a person: {work.reason}"
        )
    for host in (ready[name] for name in names or ready):
        host.worked = True
        if host.state == "restarting":
            host.awaited = []
        elif host.state == "failed":
            state.enter(host, "away")


def _phase_of(state: MaintenanceState, name: str) -> str:
    host = state.hosts.get(name)
    if host is None:
        return "not one of its hosts"
    return host.reason if host.state == "away" else host.state


@transition
def undrain(state: MaintenanceState, names: Collection[str]) -> None:
    """A host that is away comes back through the usual checks. Asked again, it skips them."""
    for host in state.in_phase("waiting", "draining", "away", "returning", *FLAGGED):
        if host.host in names:
            if host.state != "away" or host.worked:
                state.enter(host, "cancelled")
            host.worked = True


def why_not_retire(host: Host, jobs: Sequence[JobState]) -> str:
    """Empty if nothing may run on the host, and no data would be lost."""
    name, state, immovable = host.name, host.state, drains.immovable_volumes(host.name, jobs)
    unconfirmed = any(c.host == name and c.may_run for job in jobs for c in job.cleanups)
    in_use = unconfirmed or any(placed == name for job in jobs for _, placed in job.placements)
    live = (a for job in jobs for a in job.attempts.values() if a.state != "exited")
    running = unconfirmed or any(attempt.host == name for attempt in live)
    if why := drains.why_strays_block(host) or next(iter(immovable), ""):
        return f"{name} cannot be retired: {why}"
    if in_use and state == "healthy":
        return (
            f"{name} has tasks or volumes. To empty and retire it, run "
            f"`tw host drain {name} --impact host_loss`"
        )
    if running and not host.fenced:
        return (
            f"{name} is not answering, and tasks may still run there. "
            f"Once it is surely off, run `tw host fence {name}`"
        )
    return ""
