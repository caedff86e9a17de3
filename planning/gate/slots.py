"""Keeps the set of slots at the job's desired size."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

from . import batch
from .lifecycle import remove_slot, take_revision, vacate
from .records import Host, Task
from .rollout import revision_for_new_slots
from .state import JobState


def resize(state: JobState) -> None:
    for task in state.tasks.values():
        if task.revision != state.job.revision and state.is_current(task.revision):
            task.revision = state.job.revision
    if state.spec.type == "system":
        _follow_hosts(state)
    else:
        _match_count(state)
    if state.spec.type == "batch":
        batch.reopen_finished(state)
    revision = revision_for_new_slots(state)
    for task in list(state.tasks.values()):
        if task.role == "regular":
            queued = state.spec.type == "batch" or not task.has_run
            if queued and not task.outcome and not task.serving and not state.is_live(task):
                take_revision(state, task, revision)
        elif task.role != "spare":
            _clear_away(state, task)


def desired_size(state: JobState) -> int:
    awaits_first_run = state.spec.schedule is not None and not state.job.restart_before
    return 0 if state.job.goal != "run" or awaits_first_run else state.job.count


def free_indexes(state: JobState) -> Iterator[int]:
    return (index for index in count() if index not in state.tasks)


def _match_count(state: JobState) -> None:
    regular = list(state.regular())
    missing = desired_size(state) - len(regular)
    if missing < 0:
        for task in _first_to_go(state, regular)[:-missing]:
            task.role = "leaving"
        return
    taken = {i for i, task in state.tasks.items() if task.role not in ("leaving", "retired")}
    taken |= {op.index for op in state.operations.values() if op.spare is not None}
    # Slots that still run, or have a volume, come back before new ones are made.
    kept = sorted(state.tasks.keys() - taken)
    for index in (kept + list(islice(free_indexes(state), missing)))[:missing]:
        task = state.tasks.setdefault(index, Task(index, state.job.revision))
        _enlist(state, task, joining=bool(regular) and state.spec.type == "service")


def _enlist(state: JobState, task: Task, *, joining: bool) -> None:
    task.role = "regular"
    if not task.serving:
        task.has_run, task.outcome, task.failures = False, None, 0
        task.replacement, task.joining = False, joining


def _first_to_go(state: JobState, tasks: list[Task]) -> list[Task]:
    if state.spec.volumes or state.spec.type == "batch":
        return sorted(tasks, key=lambda task: -task.index)
    if not state.spec.autoscale:
        return sorted(tasks, key=lambda task: (task.host is not None, -task.index))
    # Emptying the hosts that are nearest to empty gives whole hosts back.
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
            _enlist(state, task, joining=False)
    homeless = sorted(wanted - {task.home for task in state.tasks.values()})
    open_hosts = [name for name in homeless if not state.hosts[name].closed]
    for home, index in zip(open_hosts, free_indexes(state), strict=False):
        state.tasks[index] = Task(index, state.job.revision, home=home)
    state.job.count = sum(1 for _ in state.regular())


def _runs_system_job(state: JobState, host: Host) -> bool:
    spec = state.spec
    if host.agentless or (host.lost and (host.fenced or not host.drain)):
        return False
    belongs = spec.placement.whole_fleet or host.user == state.pools[spec.entitlement]
    return belongs and spec.driver in host.drivers and host.matches(spec.placement.require)


def _clear_away(state: JobState, task: Task) -> None:
    """Removes at once an unwanted slot in which nothing runs and no controller has a say."""
    op = state.operations.get(task.index)
    if task.role == "retired":
        host = state.host_of(task)
        hold = host.drain if host else None
        doomed = bool(hold and hold.evicts and state.may_move(task))
        if doomed or state.job.delete_volumes or (task.request and task.request.get("discard")):
            vacate(state, task, keep_volume=False)
            del state.tasks[task.index]
    elif not state.is_live(task) and not (task.has_run and state.spec.type == "service"):
        if op:
            state.end(op, "cancelled" if op.state == "pending" else "done")
        remove_slot(state, task)
