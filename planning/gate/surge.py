"""Surge: a new task is started before the task that it replaces is stopped."""

from ...schemas.units import share_of
from ..records import Operation, Task
from .rollout import canary_allowance
from .slots import free_indexes
from .state import ROLLING, JobState


def goes_alone(state: JobState, op: Operation) -> bool:
    """Whether the operation may run without a surge task."""
    if op.surge_index is not None:
        return False
    if not op.start_first or not state.is_up(state.tasks[op.index]):
        return True
    return op.cause in ROLLING and op.kind == "restart" and state.max_unavailable > 0


def drop_unwanted(state: JobState) -> bool:
    """Drops surge tasks that are not needed, have lost their host or find no room. True if any."""
    replaced_by = {op.surge_index: op for op in state.pending() if op.surge_index is not None}
    surge_tasks = [task for task in state.tasks.values() if task.role == "spare"]
    if not surge_tasks:
        return False
    # While other tasks are being replaced, a surge task can wait for the room that they free.
    room_is_coming = any(
        task.role in ("spare", "leaving") and task.host for task in state.tasks.values()
    )
    changed = False
    for surge_task in surge_tasks:
        op, own = replaced_by.get(surge_task.index), state.operations.get(surge_task.index)
        host = state.host_of(surge_task)
        no_room = bool(own and own.no_room and not own.to_host) and not room_is_coming
        # With a budget of 0 the operation cannot run alone, so its surge task keeps trying.
        no_room &= op is not None and state.max_unavailable > 0
        if op and not no_room and not (host and (host.lost or host.active_drain)):
            continue
        surge_task.role, changed = "dropped", True
        if op:
            op.surge_index, op.ready_since = None, None
        if op and own and no_room:
            state.note("rollout.no_spare", f"no surge task can start first: {own.no_room}")
            for other in state.pending():
                if other.cause == op.cause and other.surge_index is None:
                    other.start_first = False
    return changed


def add_tasks(state: JobState) -> bool:
    waiting = [op for op in state.pending() if op.start_first and op.surge_index is None]
    if not waiting:
        return False
    surge = share_of(state.spec.update.max_surge, state.job.count)
    extra = sum(task.role in ("spare", "dropped", "leaving") for task in state.tasks.values())
    canary, indexes, added = canary_allowance(state), free_indexes(state), False
    for op in sorted(waiting, key=lambda op: (op.cause in ROLLING, op.index)):
        limit = max(surge, 1) if op.kind == "restart" else max(surge, state.max_unavailable, 1)
        task = state.tasks[op.index]
        if extra >= limit or op.blocked or not state.is_up(task):
            continue
        if op.cause in ROLLING and (state.job.paused or (op.cause == "rollout" and canary == 0)):
            continue
        if op.cause == "rollout" and canary is not None:
            canary -= 1
        op.surge_index, op.to_host, op.ready_since, op.no_room = next(indexes), None, None, ""
        request = {"cause": op.cause, "to": op.only_host if op.cause == "rebalance" else None}
        state.tasks[op.surge_index] = Task(
            op.surge_index, op.revision, role="spare", request=request
        )
        extra, added = extra + 1, True
    return added
