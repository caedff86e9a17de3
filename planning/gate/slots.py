"""Keeps the set of slots at the job's desired size."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

from ..records import Host, Task
from . import batch, spans
from .fit import why_unsuited
from .lifecycle import remove_slot, take_revision, vacate
from .rollout import canary_allowance, revision_for_new_slots
from .state import JobState


def resize(state: JobState) -> None:
    for task in state.tasks.values():
        for newer in (state.job.revision, state.renewed(task.revision)):
            if state.revisions[newer].task_version == state.revisions[task.revision].task_version:
                task.revision = max(task.revision, newer)
    if state.spec.type == "batch" and state.job.goal == "run":
        batch.reopen_finished(state)
    if state.spec.type == "system":
        _follow_hosts(state)
    else:
        _match_count(state)
    _choose_revisions(state)
    for task in list(state.tasks.values()):
        if task.role not in ("regular", "spare"):
            _remove_if_idle(state, task)
        elif task.outcome and task.request and not state.is_live(task):
            # `tw job replace --discard-volume` frees the volume and does not run the task again.
            vacate(state, task, keep_volume=False)
            task.request = None


def _choose_revisions(state: JobState) -> None:
    """Gives each task that has yet to start the revision that it may run."""
    queued = [
        task
        for task in state.regular()
        if (state.spec.type == "batch" or not task.has_run)
        and not (task.outcome or task.serving or state.is_live(task))
    ]
    # When a stopped job starts, its first tasks are the canary, so that none has to restart.
    room = 0 if state.job.paused else canary_allowance(state, {task.index for task in queued})
    canaries = [task.index for task in queued if not task.joining][: room or 0]
    revision = revision_for_new_slots(state)
    for task in queued:
        take_revision(state, task, state.job.revision if task.index in canaries else revision)


def free_indexes(state: JobState) -> Iterator[int]:
    unread = {index for each in state.left_out.values() for index in spans.members(each)}
    return (index for index in count() if index not in state.tasks and index not in unread)


def _match_count(state: JobState) -> None:
    job, regular = state.job, list(state.regular())
    surplus = state.number_of(regular) - (job.count if job.goal == "run" else 0)
    if surplus > 0:
        for task in _in_removal_order(state, regular)[:surplus]:
            # A finished task keeps its slot. Otherwise it would run again when the job grows.
            if not task.outcome or job.goal == "delete":
                task.role = "leaving"
    elif surplus < 0 and not state.spec.schedule:
        add_slots(state)


def add_slots(state: JobState) -> None:
    """Brings the job up to its count. A cron job gets new slots only when a run begins."""
    regular = state.number_of(state.regular())
    missing = max(0, state.job.count - regular) if state.job.goal == "run" else 0
    taken = {i for i, task in state.tasks.items() if task.role not in ("leaving", "retired")}
    taken |= {op.index for op in state.operations.values() if op.surge_index is not None}
    # Reuse slots that still run or have a volume before making new ones.
    kept = sorted(state.tasks.keys() - taken)
    for index in (kept + list(islice(free_indexes(state), missing)))[:missing]:
        task = state.tasks.setdefault(index, Task(index, state.job.revision))
        _make_regular(state, task, joining=regular > 0 and state.spec.type == "service")


def _make_regular(state: JobState, task: Task, *, joining: bool) -> None:
    task.role = "regular"
    if not task.serving:
        task.has_run, task.outcome, task.failures = False, None, 0
        task.replacement, task.joining = False, joining


def _in_removal_order(state: JobState, tasks: list[Task]) -> list[Task]:
    if state.spec.volumes or state.spec.type == "batch":
        return sorted(tasks, key=lambda task: -task.index)
    spec = state.spec
    if not spec.autoscale and (
        state.target.references.lists_tasks or spec.waits_for_fence or spec.controller
    ):
        # These jobs know their tasks by index, so they must be left with the lowest.
        return sorted(tasks, key=lambda task: (task.host is not None, -task.index))
    if not spec.autoscale:
        return sorted(tasks, key=lambda t: (t.host is not None, state.is_healthy(t), -t.index))
    # Remove tasks from the emptiest hosts first, so that whole hosts are freed.
    sharing = Counter(task.host for task in tasks)

    def order(task: Task) -> tuple[bool, int, int, str, int]:
        host = state.host_of(task)
        others = host.tenants - sharing[task.host] if host else 0
        return (state.is_up(task), others, sharing[task.host], task.host or "", -task.index)

    return sorted(tasks, key=order)


def _follow_hosts(state: JobState) -> None:
    candidates = state.hosts.values() if state.job.goal == "run" else ()
    wanted = {host.name for host in candidates if _runs_system_job(state, host)}
    for task in state.tasks.values():
        if task.home not in wanted and task.role == "regular":
            task.role = "leaving"
        elif task.home in wanted and task.role != "regular":
            _make_regular(state, task, joining=False)
    without_task = sorted(wanted - {task.home for task in state.tasks.values()})
    open_hosts = [name for name in without_task if not state.hosts[name].closed]
    for home, index in zip(open_hosts, free_indexes(state), strict=False):
        state.tasks[index] = Task(index, state.job.revision, home=home)
    state.job.count = sum(1 for _ in state.regular())


def _runs_system_job(state: JobState, host: Host) -> bool:
    spec = state.spec
    if host.agentless or (host.lost and (host.fenced or not host.active_drain)):
        return False
    belongs = spec.placement.whole_fleet or host.pool == state.pools[spec.entitlement]
    return belongs and not why_unsuited(host, spec)


def _remove_if_idle(state: JobState, task: Task) -> None:
    """Removes an unwanted slot if nothing runs in it and no controller has to approve."""
    op = state.operations.get(task.index)
    if task.role == "retired":
        host = state.host_of(task)
        drain = host.active_drain if host else None
        evicted = bool(drain and drain.evicts and state.may_move(task))
        if evicted or state.job.delete_volumes or task.discards_volume:
            vacate(state, task, keep_volume=False)
            del state.tasks[task.index]
    elif not state.is_live(task) and not (task.has_run and state.spec.type == "service"):
        if op:
            state.end(op, "cancelled" if op.state == "pending" else "done")
        remove_slot(state, task)
