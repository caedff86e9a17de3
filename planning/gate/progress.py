"""Moves approved operations along, from what the hosts have reported."""

from ..records import Attempt, Operation, Task, most_severe
from . import batch, volume_work
from .inputs import Inputs
from .lifecycle import begin_attempt, leave_behind, remove_slot, vacate
from .reloads import has_loaded, release_stops, why_held, why_not_loaded
from .state import JobState

_PORT_RETRY = 3.0
_CRASH_LOOP = 3


def settle(state: JobState) -> None:
    release_stops(state)
    for index, attempt in list(state.attempts.items()):
        task = state.tasks[index]
        if attempt.started_at is not None:
            task.has_run = True
        if attempt.restarts > task.restarts_told:
            _report_crash(state, task, attempt)
        if attempt.state == "exited" and task.serving:
            _handle_unexpected_exit(state, task, attempt)
    advance(state, list(state.operations.values()))


def advance(state: JobState, operations: list[Operation]) -> None:
    inputs = Inputs(state)
    for op in operations:
        if op.state == "pending":
            continue
        task = state.tasks[op.index]
        if op.state == "left":
            _advance_left(state, task, op)
        elif op.state == "stopping":
            _advance_stop(state, task, op)
        if op.state == "starting":
            _advance_start(state, task, op, inputs)
        op.reason = why_held(state, task) or op.reason


def overdue(state: JobState, task: Task, *, not_from_before: float = 0) -> bool:
    """Whether the host has reported the task unhealthy, or reloading, past the progress deadline.

    Only the host's reports count, so an outage of the control plane never fails a rollout.
    """
    attempt, host = state.attempts.get(task.index), state.host_of(task)
    if not attempt or not host or not task.serving:
        return False
    if attempt.healthy and not attempt.is_reloading:
        return False
    op = state.operations.get(task.index)
    if not attempt.serial:
        if task.refused_since is None:
            return False
        since = task.refused_since
    elif attempt.started_at is None:
        since = attempt.changed_at + state.spec_of(task).longest_stop
    elif op and op.kind == "reload" and op.approved_at:
        # The attempt's last change may be from an earlier reload that failed.
        since = max(op.approved_at, attempt.changed_at if attempt.healthy else 0)
    elif attempt.healthy:
        since = attempt.changed_at
    else:
        # A task that keeps turning healthy for a moment does not restart the clock.
        unproven = (op and op.state == "starting") or attempt.restarts >= _CRASH_LOOP
        since = attempt.started_at if unproven else attempt.changed_at
    due = max(since, not_from_before) + state.spec.update.progress_deadline
    if host.seen_at < due:
        state.check_within(max(due - state.now, 1))
    return host.seen_at >= due


def _report_crash(state: JobState, task: Task, attempt: Attempt) -> None:
    """The agent has restarted the task. Each call tells the controller of one crash at most."""
    task.restarts_told = attempt.restarts
    already_pending = any(op.index == task.index and op.cause == "failure" for op in state.ended)
    if state.spec.controller and not already_pending:
        op = state.new_operation(task, "start", "failure", task.revision)
        op.from_host = op.to_host = task.host
        op.state, op.outcome, op.ended_at = "starting", "done", state.now
        state.ended.append(op)


def _handle_unexpected_exit(state: JobState, task: Task, attempt: Attempt) -> None:
    task.serving = False
    op = state.operations.get(task.index)
    if op and op.state == "starting":
        state.end(op, "done" if attempt.started_at and state.spec.type == "batch" else "failed")
    if attempt.ports_in_use:
        _avoid_ports(state, task, attempt)
    elif state.spec.type == "batch":
        batch.record_exit(state, task, attempt)
    else:
        state.note("task.vanished", f"task {task.index} ended on {attempt.host}: {attempt.reason}")
        task.not_before = (attempt.started_at or state.now) + _PORT_RETRY


def _avoid_ports(state: JobState, task: Task, attempt: Attempt) -> None:
    spec, placement = state.spec_of(task), state.placement_of(task)
    numbers = ", ".join(str(attempt.ports.get(name, name)) for name in attempt.ports_in_use)
    state.note(
        "task.port_in_use",
        f"something else uses port {numbers} on {attempt.host}; task {task.index} will try again",
    )
    if any(spec.host_ports.get(name) != "auto" for name in attempt.ports_in_use):
        task.not_before = state.now + _PORT_RETRY
        if spec.type != "batch":
            task.failures += 1
        if spec.type != "system" and not state.holds_volume(task):
            vacate(state, task, keep_volume=False)
    elif placement:
        # They stay in `taken_ports` for now, so that the next pick differs.
        placement.ports = {
            name: port for name, port in placement.ports.items() if name not in attempt.ports_in_use
        }
        placement.shape = "ports"


def _advance_left(state: JobState, task: Task, op: Operation) -> None:
    host = state.host_of(task)
    drain = most_severe(state.drains_of(host))
    if not host or not drain or drain.id != op.drain or host.fenced or task.role != "regular":
        state.end(op, "done")


def _advance_stop(state: JobState, task: Task, op: Operation) -> None:
    host = state.host_of(task)
    given_up = False
    if host and state.is_live(task):
        if not host.lost:
            op.reason = task.host_error or f"waits for it to exit on {host.name}"
            return
        if state.spec_of(task).waits_for_fence and not host.fenced:
            op.reason = fence_reason(host.name)
            return
        given_up = True
    op.reason = ""
    if task.role in ("leaving", "dropped"):
        state.end(op, "done")
        remove_slot(state, task)
    elif state.spec.type == "batch":
        state.end(op, "done")
        batch.requeue(state, task)
    elif op.kind == "move" and not op.discard and (work := state.filling_work(task)):
        volume_work.arrive(state, task, op, work)
    elif op.kind == "move":
        _arrive(state, task, op)
    else:
        state.end(op, "failed" if given_up else "done")


def fence_reason(host: str) -> str:
    return (
        f"waiting for fencing: {host} is lost and may still run it. "
        f"Once it is surely off, run `tw host fence {host}`"
    )


def _arrive(state: JobState, task: Task, op: Operation) -> None:
    assert op.to_host is not None
    destination = state.hosts[op.to_host]
    may_lose_data = op.discard or (state.may_start_empty(task) and not op.keeps_data)
    if destination.lost or destination.active_drain or not may_lose_data:
        # The task's data is still on its old host, so the move can safely be tried again.
        state.end(op, "failed")
        return
    if op.to_host != task.host:
        vacate(state, task, keep_volume=False)
    else:
        leave_behind(state, task, delete_volume=True)
        placement = state.placements[task.index, op.to_host]
        placement.volume_id = state.next_generation() if placement.volume_id else 0
    task.replacement = task.joining = True
    task.request = None
    begin_attempt(state, task, op)


def _advance_start(state: JobState, task: Task, op: Operation, inputs: Inputs) -> None:
    attempt, host = state.attempts.get(task.index), state.host_of(task)
    assert host is not None
    if attempt is None or (state.spec.type == "batch" and attempt.started_at):
        state.end(op, "done")
        return
    if op.kind == "reload" and not has_loaded(state, task) and not host.silent:
        op.reason = why_not_loaded(state, task)
    elif state.is_healthy(task):
        remaining = attempt.changed_at + state.spec.update.min_healthy - state.now
        if remaining <= 0:
            task.failures = 0
            state.end(op, "done")
            return
        op.reason = "healthy; waits for min_healthy to pass"
        state.check_within(remaining)
    elif host.silent:
        op.reason = f"waits for {host.name}, which is not answering"
    elif not attempt.serial and (why := task.host_error or inputs.unresolved(task.revision)):
        op.reason = why
    else:
        why = f": {attempt.reason}" if attempt.reason else ""
        op.reason = f"waits for it to become healthy{why}"
    judged_by_rollout = state.rolling_out and state.is_current(task.revision)
    if host.lost or (not judged_by_rollout and overdue(state, task)):
        state.end(op, "failed")
