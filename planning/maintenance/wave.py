"""When a maintenance begins, which hosts it admits next, and what it waits for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from .. import drains
from ..gate.state import JobState
from ..records import Host
from .hosts import still_down, why_unreachable
from .model import (
    BEGUN,
    FLAGGED,
    UNDER_WAY,
    HostProgress,
    Maintenance,
    MaintenanceState,
    transition,
)

# How long a maintenance that has begun waits for controllers to say which hosts go last.
_ADVICE_TIMEOUT = 10.0


@dataclass(frozen=True)
class Advice:
    """What one job's controller has said about a host on which the job has tasks."""

    job: str
    # Its `last` names one of those tasks.
    last: bool
    # The id of the newest drain request that it knew of then. Ids only grow.
    answered_drain: int


@dataclass(frozen=True)
class Precheck:
    """What can be found out about a host's drain before it begins."""

    # Why the rule for drains does not let it begin.
    refusal: str = ""
    # Why it would begin, but not end until a person acts.
    blocker: str = ""
    # For each job, how many of its tasks would stay and be down, and the job's budget.
    stays: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # It has failed, and tasks are still down because of that.
    keeps_down: bool = False
    # A controller wants it to go last.
    last: bool = False
    # A job whose controller has yet to answer the notice.
    unanswered: str = ""


def precheck_of(
    state: MaintenanceState, host: Host, jobs: Sequence[JobState], advice: Sequence[Advice] = ()
) -> Precheck:
    request, progress = state.request_for(host.name), state.hosts[host.name]
    immovable = drains.immovable_volumes(host.name, jobs) if request.destroys_state else []
    staying = ((job, len(drains.staying(job, host.name, request))) for job in jobs)
    by_name = {job.job.name: job for job in jobs}
    return Precheck(
        refusal=drains.why_strays_block(host)
        or drains.why_not_begin(host.name, request, jobs, state.now),
        blocker=why_unreachable(state.maintenance, host) or next(iter(immovable), ""),
        stays={job.job.name: (count, job.max_unavailable) for job, count in staying if count},
        keeps_down=progress.state == "failed" and bool(still_down(state, progress, by_name)),
        last=any(each.last for each in advice),
        unanswered=next((each.job for each in advice if each.answered_drain < request.id), ""),
    )


def _awaited_controller(state: MaintenanceState, precheck: Precheck) -> str:
    """The job whose controller's answer could still change which host goes first."""
    work = state.maintenance
    has_choice = not work.drain and work.domain is None and len(state.hosts) > 1
    is_early = work.began_at is not None and state.now < work.began_at + _ADVICE_TIMEOUT
    return precheck.unanswered if has_choice and is_early and not work.is_overdue(state.now) else ""


@transition
def add_hosts(state: MaintenanceState, domains: Mapping[str, str]) -> None:
    """Adds the hosts that the maintenance does not have yet."""
    for name, domain in domains.items():
        state.hosts.setdefault(name, HostProgress(name, domain, since=state.now))


@transition
def give_notice(state: MaintenanceState) -> None:
    """Once `progress_at` is set, `transition` gives each host a request in the phase `notice`."""
    state.maintenance.progress_at = state.maintenance.progress_at or state.now


@transition
def note_prechecks(state: MaintenanceState, prechecks: Mapping[str, Precheck]) -> None:
    for host in state.in_phase("waiting"):
        precheck = prechecks[host.host]
        host.reason = precheck.refusal or precheck.blocker
        if not host.reason and (job := _awaited_controller(state, precheck)):
            host.reason = f"waits for the controller of job {job} to say which tasks go last"
        is_resting = state.now < state.request_for(host.host).retry_at
        host.blocked = bool(precheck.refusal) and not is_resting


@transition
def begin(state: MaintenanceState, overlapping: Sequence[Maintenance]) -> None:
    """Begins the maintenance once it is due, unless one that shares a host is ahead of it."""
    work = state.maintenance
    if work.state not in ("scheduled", "queued"):
        return
    place = (work.starts_at, work.created_at, work.name)
    ahead = [
        other.name
        for other in overlapping
        if not (work.drain or other.drain)
        and (
            other.began_at is not None
            or (other.state != "paused" and (other.starts_at, other.created_at, other.name) < place)
        )
    ]
    if work.starts_at > state.now:
        work.state = "scheduled"
    elif ahead:
        work.state, work.reason = "queued", f"waits for maintenance {ahead[0]}, which shares hosts"
    else:
        work.state, work.began_at, work.progress_at = "running", state.now, state.now
        state.note("began", f"maintenance {work.name} began")


def _occupying(state: MaintenanceState) -> list[HostProgress]:
    """The hosts that count against `max_parallel`. A failed host is still handed over."""
    return state.in_phase(*UNDER_WAY, "failed")


def has_room(state: MaintenanceState) -> bool:
    work = state.maintenance
    return work.state == "running" and len(_occupying(state)) < work.spec["max_parallel"]


def pinned_domain(state: MaintenanceState, prechecks: Mapping[str, Precheck]) -> str | None:
    """The domain that must be finished before another begins."""
    for host in _occupying(state):
        if host.state != "failed" or prechecks[host.host].keeps_down:
            return host.domain
    return None


def next_hosts(state: MaintenanceState, prechecks: Mapping[str, Precheck]) -> list[HostProgress]:
    """The hosts to drain now, all of one domain.

    Those that a controller wants last follow the others. Those known to get stuck go after that.
    """
    work, busy = state.maintenance, _occupying(state)
    waiting = [host for host in state.in_phase("waiting") if not prechecks[host.host].refusal]
    if not has_room(state):
        return []
    if work.drain:
        return waiting
    if any(_awaited_controller(state, prechecks[host.host]) for host in waiting):
        return []
    overdue = work.is_overdue(state.now)
    free = [host for host in waiting if not prechecks[host.host].blocker]
    early = [host for host in free if not prechecks[host.host].last]
    # These domains go after the others, so that one leader does not split its domain in two.
    late_domains = {host.domain for host in free if prechecks[host.host].last}

    def rank(host: HostProgress) -> tuple[object, ...]:
        precheck, domain = prechecks[host.host], host.domain
        by_domain = (domain != work.domain, domain in late_domains, domain)
        return bool(precheck.blocker), precheck.last, *by_domain, host.host

    # Past the deadline no host need wait for the other domains.
    queue = sorted(waiting if overdue else early or free or waiting, key=rank)
    domain = pinned_domain(state, prechecks)
    down: Counter[str] = Counter()
    for host in busy:
        down.update({job: count for job, (count, _) in prechecks[host.host].stays.items()})
    chosen: list[HostProgress] = []
    for host in queue:
        if len(busy) + len(chosen) >= work.spec["max_parallel"]:
            break
        stays = prechecks[host.host].stays
        # Skip a host that would only wait for a budget which the other hosts have used up.
        over_budget = any(
            down[job] and down[job] + n > budget for job, (n, budget) in stays.items()
        )
        if domain in (None, host.domain) and (overdue or not over_budget):
            domain = host.domain
            down.update({job: count for job, (count, _) in stays.items()})
            chosen.append(host)
    return chosen


@transition
def admit(state: MaintenanceState, hosts: Mapping[str, Sequence[JobState]]) -> None:
    """Begins to drain these hosts, each of which is given with the jobs that are on it."""
    for name, jobs in hosts.items():
        host = state.hosts[name]
        state.enter(host, "draining")
        state.requests[name] = drains.begin(state.request_for(name), state.now)
        state.maintenance.domain = host.domain
        host.awaited = sorted(
            f"{job.job.name}/{task.index}"
            for job in jobs
            for task in job.tasks.values()
            if task.host == name and job.spec.type != "batch" and job.is_healthy(task)
        )


def is_complete(state: MaintenanceState) -> bool:
    return not state.count("waiting", *BEGUN)


@transition
def finish(state: MaintenanceState) -> None:
    work = state.maintenance
    if work.ended_at is None and is_complete(state):
        work.state = "cancelled" if work.state == "cancelling" else "done"
        work.ended_at, work.reason, work.domain, work.needs_person = state.now, "", None, False
        state.note(work.state, f"maintenance {work.name} is {work.state}")


@transition
def summarize(state: MaintenanceState, *, may_admit: bool) -> None:
    """Says what the maintenance waits for. `may_admit`: more hosts may be about to begin."""
    work, busy = state.maintenance, state.in_phase(*UNDER_WAY)
    if work.state in ("scheduled", "queued") or work.ended_at is not None:
        work.needs_person = False
        if work.state == "scheduled":
            start = datetime.fromtimestamp(work.starts_at, UTC)
            work.reason = f"starts at {start:%Y-%m-%d %H:%M:%S} UTC"
        return
    by_hand = work.time_away is None and work.impact != "host_loss" and work.state != "cancelling"
    ready = [host for host in busy if host.state == "away" and by_hand and not host.worked]
    working = [
        host
        for host in busy
        if not host.blocked and (host.state != "away" or host.worked or not by_hand)
    ]
    stuck = [host for host in state.in_phase("waiting") if host.reason]
    goes_on = bool(working) or may_admit or (not busy and any(not host.blocked for host in stuck))
    if work.drain:
        # A drain has done its work only when all its hosts are empty.
        busy = working or [host for host in busy if host.blocked] or stuck or ready
        work.needs_person = work.is_paused or not goes_on
    else:
        busy = ready or working or busy or (stuck if not state.in_phase("failed") else [])
        work.needs_person = work.is_paused or bool(ready) or not (goes_on or is_complete(state))
    work.reason = _reason(state, busy)


def _reason(state: MaintenanceState, busy: Sequence[HostProgress]) -> str:
    work, flagged = state.maintenance, state.in_phase(*FLAGGED)
    resume = f"`tw maintenance resume {work.name}`"
    if work.state == "paused":
        return f"it is paused; run {resume}"
    if work.state == "halted":
        latest = f" ({_longest_wait(flagged)})" if flagged else ""
        return f"{work.failures} hosts failed or went missing{latest}. To go on, run {resume}"
    if busy:
        return _longest_wait(busy)
    if failed := state.in_phase("failed"):
        done = f"`tw maintenance done {work.name} --host {failed[0].host}`"
        return f"{_longest_wait(failed)}. To try again run {resume}; to take it back, {done}"
    return _longest_wait(flagged) if flagged else "goes on to the next hosts"


def _longest_wait(hosts: Sequence[HostProgress]) -> str:
    first = min(hosts, key=lambda host: (host.since, host.host))
    more = f" (and {len(hosts) - 1} more host(s))" if len(hosts) > 1 else ""
    return f"{first.host}{more}: {first.reason or first.state}"
