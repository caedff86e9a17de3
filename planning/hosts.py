"""What follows from a host's state and from its agent's reports."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from ..schemas.messages.agent_api import SPEC_KEY, AttemptReport
from ..schemas.units import format_bytes
from .records import Attempt, DrainRequest, Host, Placement

# A run that ends within this many seconds counts towards a crash loop.
SHORT_RUN = 300.0
_CLOSED_FOR = {
    "maintenance": "in maintenance",
    "recall": "recalled",
    "profile": "being given a profile",
}


def why_closed(
    state: str, requests: Iterable[DrainRequest], *, old_tasks: bool, strays: bool = False
) -> str:
    """Why no new task may be placed on a host. Empty if it is open."""
    if state != "healthy":
        return "without an agent" if state == "expected" else state
    if old_tasks:
        return "stopping old tasks"
    if strays:
        return "running strays"
    for request in requests:
        if (request.cause, request.phase) == ("profile", "closed"):
            return "set aside"
        if request.phase != "notice":
            return _CLOSED_FOR.get(request.cause, "being emptied")
    return ""


def why_over_committed(size: Sequence[int], used: Sequence[int]) -> str:
    """Both are CPU, memory and disk. Empty unless the host has shrunk below what is booked."""
    if used[0] > size[0]:
        return f"has {size[0] / 1000:g} cores, and its tasks reserve {used[0] / 1000:g}"
    for name, has, booked in zip(("memory", "disk"), size[1:], used[1:], strict=True):
        if booked > has:
            return (
                f"has {format_bytes(has)} of {name}, and its tasks reserve {format_bytes(booked)}"
            )
    return ""


def excess(host: Host, placed: Mapping[tuple[str, int], Placement]) -> frozenset[tuple[str, int]]:
    """The slots, by job and index, that must leave an over-committed host so that the rest fit.

    System tasks stay first, then tasks with data, then small ones. The choice is the same for
    every job that asks, and does not change as the chosen ones leave.
    """

    def order(slot: tuple[str, int]) -> tuple[object, ...]:
        each = placed[slot]
        return (each.tenant, not each.volume_id, each.memory, each.cpu, each.disk, slot)

    room, leaving = [host.cpu, host.memory, host.disk], set()
    for slot in sorted(placed, key=order):
        each = placed[slot]
        left = [room[0] - each.cpu, room[1] - each.memory, room[2] - each.disk]
        if min(left) < 0:
            leaving.add(slot)
        else:
            room = left
    return frozenset(leaving)


def others_remain(placements: Iterable[Placement], drain: DrainRequest | None) -> bool:
    """Whether a system task on a draining host must wait for other jobs to leave."""
    wiped = drain is not None and drain.destroys_state
    return any(
        each.tenant and ((each.shape and not each.cleared_for) or (each.volume_id and wiped))
        for each in placements
    )


def after_report(attempt: Attempt, report: AttemptReport, now: float) -> Attempt:
    """A report that is late, or that comes after the exit, changes nothing."""
    if report.serial <= attempt.serial or attempt.state == "exited":
        return attempt
    has_started = report.state in ("running", "backoff") or report.exit_code is not None
    changed = (attempt.healthy, attempt.restarts) != (report.healthy, report.restarts)
    changed |= not attempt.serial or report.state == "exited"
    changed |= attempt.received.get(SPEC_KEY) != report.received.get(SPEC_KEY)
    changed |= attempt.loaded.get(SPEC_KEY) != report.loaded.get(SPEC_KEY)
    return replace(
        _with_runs(attempt, report, now),
        serial=report.serial,
        state=report.state,
        healthy=report.healthy and report.state == "running",
        pid=report.pid,
        restarts=report.restarts,
        exit_code=report.exit_code,
        reason=report.reason,
        ports_in_use=report.ports_in_use,
        cannot_start=report.cannot_start,
        parts=[part.model_dump() for part in report.parts] or None,
        received=report.received,
        loaded=report.loaded,
        reload_error=report.reload_error,
        started_at=attempt.started_at or (now if has_started else None),
        changed_at=now if changed else attempt.changed_at,
    )


def _with_runs(attempt: Attempt, report: AttemptReport, now: float) -> Attempt:
    """Agents of 0.1.0 report no times, so for them the times of their reports stand in."""
    new_runs, began = report.restarts - attempt.restarts, attempt.run_started_at
    lasted, short_runs = report.last_run_seconds, attempt.short_runs
    if new_runs > 0:
        lasted = (now - (began or now)) / new_runs if lasted is None else lasted
        short_runs = short_runs + new_runs if lasted < SHORT_RUN else 0
    if report.uptime is not None:
        began = now - report.uptime
    elif new_runs > 0 or (began is None and report.state == "running"):
        began = now
    lasted = attempt.last_run_seconds if lasted is None else lasted
    return replace(attempt, run_started_at=began, last_run_seconds=lasted, short_runs=short_runs)


def concerns_the_gate(before: Attempt, after: Attempt) -> bool:
    ended = after.state != before.state and after.state in ("exited", "backoff")
    watched = attrgetter("healthy", "restarts", "cannot_start", "reload_error")
    reloaded = before.loaded != after.loaded == after.received
    return ended or reloaded or watched(after) != watched(before)


def is_notable_crash(before: Attempt, after: Attempt) -> bool:
    """Only the 1st, 2nd, 4th, 8th... restart is logged, so a crash loop does not fill the log."""
    crashed = after.state == "backoff" and before.state != "backoff"
    return crashed and after.restarts & (after.restarts - 1) == 0
