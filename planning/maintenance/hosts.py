"""The phases of one host. Each function does nothing to a host that is in another phase."""

from collections.abc import Mapping, Sequence

from ...schemas.messages.host_steps import ActionOutcome, RunAction
from .. import drains
from ..diff import name_some
from ..gate.state import JobState
from ..records import Host
from .model import BEGUN, OVER, HostProgress, Maintenance, MaintenanceState, Phase, transition

_HALT_FAILURES, _HALT_SHARE = 2, 0.05


def why_unreachable(work: Maintenance, host: Host) -> str:
    """Why the host cannot be handed over, however empty it seems."""
    if host.state == "lost" and not host.fenced:
        return (
            "it is lost, so it cannot be confirmed empty. "
            f"Once it is surely off, run `tw host fence {host.name}`"
        )
    if work.action and host.state != "healthy":
        return (
            f"it is not answering, so it cannot run {work.action}. "
            f"If it is gone for good, run `tw host retire {host.name}`"
        )
    return ""


def _in_phase(state: MaintenanceState, host: Host, *phases: Phase) -> HostProgress | None:
    progress = state.hosts[host.name]
    if progress.state not in phases:
        return None
    if host.state == "retired":
        state.enter(progress, "retired")
        return None
    return progress


@transition
def hand_over(state: MaintenanceState, host: Host, jobs: Sequence[JobState]) -> None:
    """From draining to away, once the host is empty. Back to waiting if it cannot be emptied."""
    if not (progress := _in_phase(state, host, "draining")):
        return
    work, request = state.maintenance, state.request_for(host.name)
    if drains.obstacles(host, request, jobs):
        request = state.requests[host.name] = drains.check(host.name, request, jobs, state.now)
        if not request.is_active:
            state.enter(progress, "waiting", request.note)
            return
    obstacles = drains.obstacles(host, request, jobs)
    if len(obstacles) != progress.remaining:
        progress.remaining, work.progress_at = len(obstacles), state.now
    unreachable = why_unreachable(work, host)
    progress.blocked = (host.lost and not host.fenced) or any(each.permanent for each in obstacles)
    if unreachable:
        progress.reason = unreachable
    elif obstacles:
        others = len(obstacles) - 1
        progress.reason = obstacles[0].reason + (f" (and {others} more)" if others else "")
    elif work.is_paused:
        progress.reason = "it is empty, and is handed over once the maintenance is resumed"
    else:
        progress.worked = False
        state.enter(progress, "away")
        progress.reason = _why_away(state, progress, host)


def action_to_run(state: MaintenanceState, host: Host) -> RunAction | None:
    """The agent runs an action once for each id. Sending it again only asks for the outcome."""
    work, progress = state.maintenance, state.hosts[host.name]
    if not work.action or progress.state != "away" or progress.worked or host.state != "healthy":
        return None
    return RunAction(id=f"{work.name}/{work.created_at}/{progress.tries}", action=work.action)


@transition
def record_action(
    state: MaintenanceState, host: Host, action: RunAction, outcome: ActionOutcome
) -> None:
    progress = _in_phase(state, host, "away")
    if progress is None or not action.id.endswith(
        f"/{state.maintenance.created_at}/{progress.tries}"
    ):
        return
    if outcome.state == "succeeded":
        progress.worked = True
    elif outcome.state == "failed":
        detail = "".join(each if each.isprintable() else " " for each in outcome.detail)
        _flag(state, progress, "failed", detail or "its action failed")


@transition
def end_work(state: MaintenanceState, host: Host) -> None:
    """From away to returning, once the action has succeeded, the time is up or a person says so."""
    if not (progress := _in_phase(state, host, "away")):
        return
    work, due = state.maintenance, _due_back(state, progress)
    retiring = work.impact == "host_loss"
    if not work.action:
        is_up = due is not None and state.now >= due
        progress.worked |= is_up or retiring or work.state == "cancelling"
    missing = due is not None and _is_missing(state, host, due)
    if retiring and (progress.worked or missing):
        state.enter(progress, "restarting")
    elif progress.worked:
        state.enter(progress, "returning")
    elif missing:
        _flag_missing(state, progress)
    else:
        progress.reason = _why_away(state, progress, host)


def _due_back(state: MaintenanceState, progress: HostProgress) -> float | None:
    away = state.maintenance.time_away
    return None if away is None else progress.since + away


def _why_away(state: MaintenanceState, progress: HostProgress, host: Host) -> str:
    work, due = state.maintenance, _due_back(state, progress)
    if work.action:
        late = ", for longer than expected" if due is not None and state.now > due else ""
        return f"runs {work.action}{late}" + "; it is not answering" * (host.state != "healthy")
    if due is not None:
        return "is handed back when its duration has passed"
    if work.drain:
        return f"is drained until `tw host undrain {host.name}`"
    command = f"tw maintenance done {work.name} --host {host.name}"
    return f"is ready for the work. Afterwards run `{command}`"


@transition
def reopen(state: MaintenanceState, host: Host) -> None:
    """From returning to restarting, once the host has sent a heartbeat and its profile holds."""
    if not (progress := _in_phase(state, host, "returning")):
        return
    work = state.maintenance
    # `tw host drain` runs nothing on the host, so an earlier heartbeat is enough.
    heard = host.agentless or work.drain or host.seen_at > progress.since
    if host.state == "expected" and work.drain:
        state.enter(progress, "done")
    elif host.state != "healthy" or not heard:
        progress.reason = "waits for its heartbeat"
        if _is_missing(state, host, progress.since):
            _flag_missing(state, progress)
    elif host.profile_fault:
        progress.reason = f"its profile does not hold: {host.profile_fault}"
        if state.now > progress.since + state.timeout:
            _flag(state, progress, "failed", progress.reason)
    else:
        state.enter(progress, "done" if work.drain else "restarting")


@transition
def confirm_tasks(state: MaintenanceState, host: Host, jobs: Mapping[str, JobState]) -> None:
    """From restarting to done, once the tasks that were healthy on the host are healthy again."""
    work, progress = state.maintenance, state.hosts[host.name]
    if progress.state != "restarting":
        return
    retiring = work.impact == "host_loss" or host.state == "retired"
    given_up = work.is_overdue(state.now) and state.now > progress.since + state.timeout
    down = still_down(state, progress, jobs)
    if not down or given_up or work.drain or work.state == "cancelling":
        state.enter(progress, "retired" if retiring else "done")
    elif not retiring and _is_missing(state, host, progress.since):
        _flag_missing(state, progress)
    else:
        progress.reason = f"waits for {name_some(down, 3)} to be healthy again"


def still_down(
    state: MaintenanceState, progress: HostProgress, jobs: Mapping[str, JobState]
) -> list[str]:
    """The awaited tasks that are unhealthy, except those that another drain keeps down."""
    owner, down = state.request_for(progress.host).owner, []
    for name, index in progress.awaited_slots:
        task = jobs[name].tasks.get(index) if name in jobs else None
        if task and task.role == "regular" and not jobs[name].is_healthy(task):
            host = jobs[name].host_of(task)
            if not host or not any(d.is_active and d.owner != owner for d in host.drains):
                down.append(f"{name}/{index}")
    return down


@transition
def take_back(state: MaintenanceState, host: Host) -> None:
    """For a flagged host. A missing one goes on once it turns up; a failed one needs a person."""
    progress = _in_phase(state, host, "missing", "failed")
    if progress and progress.state == "missing" and host.state == "healthy":
        # Tasks may have started there again, so unfinished work needs a new drain. After finished
        # work, the host is cordoned again only if its profile has drifted.
        back: Phase = "returning" if host.profile_fault else "restarting"
        state.enter(progress, back if progress.worked else "waiting")


def _is_missing(state: MaintenanceState, host: Host, due: float) -> bool:
    # Use the host's state and not its last heartbeat, since the state allows for our own outages.
    return host.state != "healthy" and state.now > max(due, host.state_since) + state.timeout


def _flag_missing(state: MaintenanceState, progress: HostProgress) -> None:
    advice = f"If it is gone for good, run `tw host retire {progress.host}`"
    _flag(state, progress, "missing", f"it has not come back. {advice}")


def _flag(state: MaintenanceState, progress: HostProgress, phase: Phase, reason: str) -> None:
    work = state.maintenance
    state.enter(progress, "cancelled" if work.state == "cancelling" else phase, reason)
    if work.drain or work.state != "running":
        return
    work.failures += 1
    if should_halt(work.failures, state.count(*BEGUN, *OVER)):
        work.state = "halted"
        why = f"{work.failures} hosts failed or went missing"
        state.note("halted", f"maintenance {work.name} halted: {why}")


def should_halt(failures: int, hosts_tried: int) -> bool:
    """One failure may be chance. Two or more, and over 5% of hosts, point to the work itself."""
    return failures >= _HALT_FAILURES and failures > _HALT_SHARE * hosts_tried
