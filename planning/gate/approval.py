"""The budget, and the only code that approves operations."""

from collections.abc import Iterable
from typing import Any

from ..records import Operation
from .lifecycle import begin_attempt
from .progress import advance
from .reloads import begin_reload, wait_for_clients
from .rollout import canary_allowance
from .state import ROLLING, JobState, name_tasks


def ready(state: JobState) -> list[Operation]:
    """The ready operations: repairs first, then by deadline, and drains before rollouts."""

    def order(op: Operation) -> tuple[bool, float, bool, int]:
        up = state.is_up(state.tasks[op.index])
        return (up, op.deadline or float("inf"), op.cause in ROLLING, op.index)

    return sorted((op for op in state.pending() if op.ready_since is not None), key=order)


def costs_budget(state: JobState, op: Operation) -> bool:
    task = state.tasks[op.index]
    if not op.gated or op.surge_index is not None or task.role != "regular":
        return False
    return state.spec.type != "batch" and state.is_up(task)


def _most_down(state: JobState, op: Operation) -> int:
    """A reload stops nothing and has no surge task, so one may run even with a budget of 0."""
    return max(state.max_unavailable, op.kind == "reload")


def budget(state: JobState, offered: list[Operation]) -> int:
    """How many more tasks may go down now, plus the offered stops that cost no budget."""
    free = sum(state.is_up(state.tasks[op.index]) and not costs_budget(state, op) for op in offered)
    limit = max((_most_down(state, op) for op in offered), default=state.max_unavailable)
    return max(0, limit - len(state.down())) + free


def commit(state: JobState, wanted: Iterable[Operation], by: str, reason: str = "") -> bool:
    """Approves operations in order, within the budget and the canary. True if it approved all."""
    wanted = list(wanted)
    if not wanted:
        return True
    down, canary = len(state.down()), canary_allowance(state)
    approved = []
    for op in wanted:
        cost = costs_budget(state, op)
        updates = op.cause == "rollout" and op.kind != "start" and op.surge_index is None
        if (cost and down >= _most_down(state, op)) or (updates and canary == 0):
            continue
        down += cost
        if updates and canary is not None:
            canary -= 1
        _begin(state, op)
        approved.append(op)
    _finish_commit(state, approved, "operations.approved", by, reason)
    return len(approved) == len(wanted)


def let_through(state: JobState, operations: list[Operation]) -> None:
    """Whatever the budget says. Only a preview may do this, to a copy of the job."""
    for op in operations:
        _begin(state, op)
    _finish_commit(state, operations, "operations.approved", "a preview", "")


def enforce_deadlines(state: JobState) -> None:
    """A deadline overrules the controller and the budget. What cannot move by then is stopped."""
    forced = []
    for op in state.pending():
        if op.deadline is None:
            continue
        task = state.tasks[op.index]
        # A recalled host must be empty at the deadline, so the stop begins a grace period earlier.
        due = op.deadline - (state.spec_of(task).longest_stop if op.cause == "recall" else 0)
        if due > state.now:
            state.check_within(due - state.now)
            continue
        if task.home and op.blocked:
            continue
        if op.ready_since is None or op.kind in ("restart", "reload"):
            op.kind, op.to_host, op.surge_index = "stop", None, None
        op.forced = True
        _begin(state, op)
        forced.append(op)
    _finish_commit(state, forced, "operations.forced", "the deadline", "")


def _begin(state: JobState, op: Operation) -> None:
    task = state.tasks[op.index]
    op.approved_at, op.reason = state.now, ""
    if op.surge_index is not None:
        surge_task = state.tasks[op.surge_index]
        task.role, surge_task.role, surge_task.request = "leaving", "regular", None
    if op.kind != "reload" and not op.leave:
        wait_for_clients(state, task, op)
    if op.kind == "reload":
        begin_reload(state, task, op)
    elif op.kind in ("start", "restart"):
        if op.kind == "restart" and task.request and task.request.get("kind") == "restart":
            task.request = None
        begin_attempt(state, task, op)
    elif op.leave:
        op.state, op.reason = "left", "left running through the maintenance"
    else:
        op.state, task.serving, task.sent_at = "stopping", False, 0


def _finish_commit(
    state: JobState, approved: list[Operation], event: str, by: str, reason: str
) -> None:
    groups: dict[tuple[str, str], list[int]] = {}
    for op in approved:
        groups.setdefault(("leave" if op.leave else op.kind, op.cause), []).append(op.index)
    for (kind, cause), indexes in groups.items():
        what = f"{kind} of {name_tasks(indexes)} ({cause})"
        verb = "forced" if event == "operations.forced" else "approved"
        message = f"{by} {verb} the {what}" if by else f"began the {what}"
        data: dict[str, Any] = {"kind": kind, "cause": cause, "tasks": indexes[:100], "by": by}
        # The event's own time is later, and more tasks may have failed in between.
        data["decided_at"] = state.now
        state.note(event, message + (f": {reason}" if reason else ""), reason=reason, **data)
    state.approved += approved
    advance(state, approved)


def budget_reason(state: JobState) -> str:
    down, limit = state.down(), state.max_unavailable
    if not down:
        return f"max_unavailable is {limit}, so a task may stop only once a replacement is up"
    verb = "is" if len(down) == 1 else "are"
    return f"the budget is used up: {name_tasks(down)} {verb} down and max_unavailable is {limit}"
