"""The commands to send to hosts. Each is sent again until a host's report confirms it."""

from ...schemas.messages import host_steps
from ...schemas.messages.job_control import (
    Cleanup,
    Fetch,
    Reload,
    Results,
    RoundInput,
    RoundResult,
    Start,
    Stop,
)
from ..records import PendingCleanup, Task
from .inputs import Inputs
from .readiness import needs_fetch
from .reloads import needs_reload
from .state import JobState

# Temporal allows a workflow 2,000 pending activities, and slows down well before.
MOST_HOSTS_IN_FLIGHT = 200
MOST_FETCHES_IN_FLIGHT = 50
_RESEND = 10.0
_RESEND_SOON = 1.0


def record_deliveries(state: JobState, given: RoundInput) -> None:
    cleaned = {
        (cleanup.host, pending.index, pending.generation)
        for cleanup in given.results.cleaned
        for pending in cleanup.leftovers
    }
    state.cleanups = [c for c in state.cleanups if (c.host, c.index, c.generation) not in cleaned]
    unreached = set(given.results.unreached)
    for task in state.tasks.values():
        if not (task.host_error or task.host in unreached):
            continue
        if not _is_unconfirmed(state, task):
            task.host_error, task.refused_since = "", None
        elif task.host in unreached:
            task.sent_at = min(task.sent_at, state.now - _RESEND + _RESEND_SOON)
            _record_error(state, task, given.results)


def _record_error(state: JobState, task: Task, results: Results) -> None:
    host, command = task.host or "", "start" if task.serving else "stop"
    if refusal := results.refusals.get(host):
        words = "".join(filter(str.isprintable, refusal))
        task.host_error = f"{host} cannot {command} it: {words}"
        task.refused_since = task.refused_since or state.now
    elif silence := results.silences.get(host):
        task.host_error = f"the agent on {host} {silence}"


def _is_unconfirmed(state: JobState, task: Task) -> bool:
    attempt = state.attempts.get(task.index)
    if attempt is None:
        return False
    # A container is reported while its root filesystem is made, which does not confirm a start.
    unstarted = attempt.serial == 0 or (
        attempt.state == "preparing" and bool(state.spec_of(task).image)
    )
    return unstarted if task.serving else attempt.state not in ("stopping", "exited")


def add_commands(state: JobState, given: RoundInput, result: RoundResult) -> None:
    tasks: dict[str, list[Task]] = {}
    inputs = Inputs(state)
    for task in state.tasks.values():
        wait = _time_to_send(state, task, inputs, resend=given.resend)
        if task.host and wait is not None and _is_due(state, task.host, wait):
            tasks.setdefault(task.host, []).append(task)
    cleanups: dict[str, list[PendingCleanup]] = {}
    for pending in state.cleanups:
        wait = 0 if given.resend else pending.sent_at + _RESEND_SOON - state.now
        if _is_due(state, pending.host, wait):
            cleanups.setdefault(pending.host, []).append(pending)

    busy = set(given.busy)
    wanted = list(dict.fromkeys([*tasks, *cleanups]))
    room = max(0, MOST_HOSTS_IN_FLIGHT - len(busy))
    chosen = [host for host in wanted if host not in busy][:room]
    result.held_back = len(chosen) < len(wanted)
    for host in chosen:
        _command_tasks(state, host, tasks.get(host, []), result)
        if host in cleanups:
            result.cleanups.append(_cleanup(state, host, cleanups[host]))
    result.fetches = _fetches(state, set(given.fetching))


def _time_to_send(state: JobState, task: Task, inputs: Inputs, *, resend: bool) -> float | None:
    """None if its host needs to be told nothing."""
    if task.host is None or task.unlisted_at is not None:
        return None
    again = task.sent_at + _RESEND
    due = [state.now if resend else again] if _is_unconfirmed(state, task) else []
    if not due and needs_reload(state, task, inputs):
        # Changes that come faster than this go into one reload.
        due.append(again if state.hosts[task.host].silent else task.sent_at + _RESEND_SOON)
    stopping = not task.serving and state.is_live(task)
    if stopping and (deadline := _recall_deadline(state, task.host)):
        # Send the stop again at the deadline. It may be lost, or may predate the recall.
        due.append(deadline if task.sent_at < deadline else again)
    return min(due) - state.now if due else None


def _recall_deadline(state: JobState, host: str) -> float | None:
    drains = state.hosts[host].drains
    return min((d.deadline for d in drains if d.cause == "recall" and d.deadline), default=None)


def _is_due(state: JobState, host: str, wait: float) -> bool:
    # The job is signalled when a lost host comes back.
    if state.hosts[host].lost:
        return False
    state.check_within(wait if wait > 0 else _RESEND)
    return wait <= 0


def _command_tasks(state: JobState, host: str, tasks: list[Task], result: RoundResult) -> None:
    for task in tasks:
        task.sent_at = state.now
    if reloading := [task for task in tasks if task.serving and not _is_unconfirmed(state, task)]:
        result.reloads.append(Reload(host=host, attempts=_ids(reloading)))
        state.check_within(_RESEND_SOON)
    if starting := [task for task in tasks if task.serving and _is_unconfirmed(state, task)]:
        containers = any(state.spec_of(task).image for task in starting)
        result.starts.append(Start(host=host, attempts=_ids(starting), containers=containers))
    if stopping := [task for task in tasks if not task.serving]:
        deadline = _recall_deadline(state, host)
        kill_after = max(0, deadline - state.now) if deadline else None
        result.stops.append(Stop(host=host, attempts=_ids(stopping), kill_after=kill_after))


def _ids(tasks: list[Task]) -> list[host_steps.AttemptId]:
    return [host_steps.AttemptId(index=task.index, generation=task.generation) for task in tasks]


def as_message(job: str, pending: PendingCleanup) -> host_steps.Leftover:
    return host_steps.Leftover(
        job=job,
        index=pending.index,
        generation=pending.generation,
        delete_volume=pending.delete_volume,
        only_if_unused=pending.only_if_unused,
    )


def _cleanup(state: JobState, host: str, cleanups: list[PendingCleanup]) -> Cleanup:
    for pending in cleanups:
        pending.sent_at = state.now
    return Cleanup(host=host, leftovers=[as_message(state.job.name, each) for each in cleanups])


def _fetches(state: JobState, fetching: set[str]) -> list[Fetch]:
    fetches = []
    for op in state.pending():
        if op.to_host is None or op.to_host in fetching or not needs_fetch(state, op):
            continue
        revision, host = state.revisions[op.revision], state.hosts[op.to_host]
        # One host resolves the tag, so that all get the same image.
        most = MOST_FETCHES_IN_FLIGHT if revision.image_digest else 1
        if op.retry_at > state.now:
            state.check_within(op.retry_at - state.now)
        elif len(fetching) < most and host.ready and not host.silent:
            first, *others = revision.spec.images
            request = host_steps.FetchImage(
                job=state.job.name,
                image=first,
                digest=revision.image_digest,
                others={image: revision.other_digests.get(image) for image in others},
            )
            fetches.append(Fetch(host=host.name, revision=revision.number, request=request))
            fetching.add(host.name)
    return fetches
