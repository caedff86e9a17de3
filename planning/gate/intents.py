"""Gives each task at most one open operation, for what `needs.py` says it needs next."""

from typing import Any

from ..records import Operation, Task
from .needs import Intent, Needs, deadline_on
from .reloads import has_refused
from .state import JobState


def propose(state: JobState) -> None:
    needs = Needs(state)
    for task in state.tasks.values():
        op = state.operations.get(task.index)
        if op and op.state in ("stopping", "left"):
            continue
        if task.request and _is_obsolete(state, task, task.request):
            task.request = None
        intent = needs.of(task)
        if op and op.state == "starting":
            # A start is cancelled for a new operation only if the task is unhealthy or is recalled.
            if intent is None or intent.blocked:
                continue
            if _is_well(state, task) and intent.cause != "recall":
                continue
            if intent.cause == "restart" and intent.kind == "restart" and not task.has_run:
                continue
            state.end(op, "cancelled")
        elif op and not (intent and _same(state, op, intent)):
            state.end(op, "cancelled")
        if intent:
            _write(state, task, intent)


def _is_well(state: JobState, task: Task) -> bool:
    return state.is_healthy(task) and not has_refused(state, task)


def _is_obsolete(state: JobState, task: Task, request: dict[str, Any]) -> bool:
    if request.get("expires", state.now) < state.now:
        return True
    # Its volume may have been declared not movable since.
    moves = request.get("kind") == "move" or request["cause"] == "rebalance"
    return moves and not request.get("discard") and not state.may_start_empty(task)


def _same(state: JobState, op: Operation, intent: Intent) -> bool:
    revisions = state.revisions
    return (
        (op.cause, op.drain, op.gated) == (intent.cause, intent.drain, intent.gated)
        and (op.kind == "start") == (intent.kind == "start")
        and (op.kind == "reload") == (intent.kind == "reload")
        and op.discard == intent.discard
        and revisions[op.revision].task_version == revisions[intent.revision].task_version
    )


def _write(state: JobState, task: Task, intent: Intent) -> None:
    op = state.operations.get(task.index)
    if op is None:
        op = state.new_operation(task, intent.kind, intent.cause, intent.revision)
        op.drain, op.gated, op.discard = intent.drain, intent.gated, intent.discard
        op.start_first = intent.start_first
        state.operations[task.index] = op
    kind, only_host = intent.kind, intent.only_host
    if intent.kind == "stop":
        op.start_first, op.surge_index = False, None
    elif intent.start_first and not state.max_unavailable:
        # The budget may have shrunk to 0 since it chose to go without a surge task.
        op.start_first, op.fallback = True, False
    if op.surge_index is not None:
        kind = "move" if op.drain or op.cause == "rebalance" else "stop"
    elif op.fallback and intent.otherwise:
        kind = intent.otherwise
        if kind == intent.kind:
            only_host = task.host
    if kind == "restart" or (kind == "start" and task.host):
        only_host = task.host
    if (kind, only_host, intent.leave) != (op.kind, op.only_host, op.leave):
        op.to_host, op.ready_since, op.fetched = None, None, False
    op.kind, op.only_host, op.leave = kind, only_host, intent.leave
    op.from_host, op.revision, op.blocked = task.host, intent.revision, intent.blocked
    if intent.why and intent.why != op.why:
        state.note("task.unfit", f"task {task.index} cannot stay as it is: {intent.why}")
    op.why = intent.why
    op.deadline = deadline_on(state, state.host_of(task)) if state.is_live(task) else None
