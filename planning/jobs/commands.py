"""The commands that make no new revision."""

from collections.abc import Sequence
from typing import Any

from ...schemas.errors import BadInput, Conflict, NotFound
from ...schemas.job import MAX_COUNT
from ..gate import rollout as gate_rollout
from ..gate.slots import add_slots
from ..gate.state import JobState
from ..rebalance import Move
from ..records import Rollout, Task
from .model import Command, Context, announce, command
from .order import fail_queued, withdraw_queued
from .rollouts import begin, supersede

# How long a controller has to approve a move by the rebalancer before it is dropped.
_MOVE_LIFE = 600.0


def _require_living(state: JobState) -> None:
    if state.job.goal == "delete":
        raise Conflict(f"job {state.job.name} is being deleted")


def _require_begun(state: JobState) -> None:
    _require_living(state)
    if state.never_began:
        waiting = state.waiting_rollout
        why = f"it {waiting.reason}" if waiting else "apply it again"
        raise Conflict(f"job {state.job.name} has not begun yet: {why}")


def _require_job_or_volumes(state: JobState, *, deletes_volumes: bool) -> None:
    """All that can be done to a deleted job is to delete the volumes that it has kept."""
    if state.job.gone and not (deletes_volumes and state.tasks):
        raise NotFound(f"there is no job {state.job.name}")


def _require_running(state: JobState) -> None:
    _require_begun(state)
    if state.job.goal == "stop":
        raise Conflict(
            f"job {state.job.name} is stopped; `tw job start {state.job.name}` starts it"
        )


def _require_task(state: JobState, index: int, *, discard: bool = False) -> Task:
    task = state.tasks.get(index)
    if task is None:
        raise NotFound(f"job {state.job.name} has no task {index}")
    if task.role == "spare" or (task.role == "retired" and not discard):
        raise Conflict(f"task {index} is not one of the job's running tasks")
    return task


def _require_rollout(state: JobState) -> Rollout:
    _require_running(state)
    if state.rollout is None or not state.rolling_out:
        raise Conflict(f"job {state.job.name} has no rollout under way")
    return state.rollout


def _request(task: Task, **request: Any) -> None:
    if task.host is not None:
        task.request = request


@command
def scale(state: JobState, context: Context, count: int) -> None:
    _require_living(state)
    job, spec = state.job, state.spec
    if spec.type == "system":
        raise BadInput(f"job {job.name} is a system job: it has one task on each host")
    least, most = (spec.autoscale.min, spec.autoscale.max) if spec.autoscale else (0, MAX_COUNT)
    if not least <= count <= most:
        raise BadInput(f"job {job.name} can have from {least} to {most} tasks, not {count}")
    announce(state, context, "job.scaled", f"scaled from {job.count} to {count}")
    job.count = count


@command
def autoscale(state: JobState, context: Context, count: int, reason: str) -> None:
    state.job.count = count
    announce(state, context, "job.autoscaled", reason)


@command
def restart(state: JobState, context: Context, index: int | None = None) -> None:
    """For a batch job, this runs it again."""
    _require_running(state)
    if index is None:
        _run_again(state)
    else:
        task = _require_task(state, index)
        _request(task, cause="restart", kind="restart")
        if task.outcome:
            task.outcome, task.failures, task.request = None, 0, None
    if state.job.type == "batch" and state.rollout_failed:
        begin(state, context, state.target)
    what = "every task" if index is None else f"task {index}"
    announce(state, context, "job.restarted", f"asked for a restart of {what}")


def _run_again(state: JobState) -> None:
    state.job.restart_before = state.next_generation()
    if state.spec.schedule:
        add_slots(state)


@command
def run_on_schedule(state: JobState, context: Context) -> bool:
    """Begins a cron job's next run. Returns whether it did."""
    job = state.job
    if job.goal != "run" or not state.spec.schedule:
        return False
    still_going = any(
        not task.outcome or task.serving or task.generation < job.restart_before
        for task in state.regular()
    )
    if job.paused or still_going or state.rollout_failed:
        why = "the last one is still going" if still_going else "its rollout was aborted"
        why = "the job is paused" if job.paused else why
        state.note("job.run_skipped", f"skipped a scheduled run: {why}", context.caller.name)
        return False
    _run_again(state)
    announce(state, context, "job.run_started", "began a scheduled run")
    return True


@command
def replace(state: JobState, context: Context, index: int, discard_volume: bool = False) -> None:
    """Moves a task, to another host if there is one. It starts there with empty volumes."""
    _require_job_or_volumes(state, deletes_volumes=discard_volume)
    name, spec = state.job.name, state.spec
    retired = index in state.tasks and state.tasks[index].role == "retired"
    if (
        index in state.tasks
        and spec.volumes
        and not discard_volume
        and (retired or not spec.movable)
    ):
        raise Conflict(
            f"task {index} of job {name} has a volume that is not movable. "
            "Add --discard-volume to delete its data"
        )
    task = _require_task(state, index, discard=discard_volume)
    if task.outcome and not discard_volume:
        raise Conflict(
            f"task {index} of job {name} has finished. "
            f"`tw job restart {name} --task {index}` runs it again"
        )
    _request(task, cause="restart", kind="move", discard=discard_volume)
    what = f"asked to replace task {index}" + (", discarding its volume" if discard_volume else "")
    announce(state, context, "job.replaced", what)


def may_rebalance(state: JobState, task: Task) -> bool:
    """Whether the rebalancer may move the task: nothing else is happening to it or its job."""
    job, rollout = state.job, state.rollout
    return (
        (job.goal, job.type, job.paused) == ("run", "service", False)
        and (rollout is None or rollout.state == "succeeded")
        and (task.role, task.serving, task.request) == ("regular", True, None)
        and task.generation >= job.restart_before
        and task.index not in state.operations
    )


def still_possible(state: JobState, move: Move) -> bool:
    task = state.tasks.get(move.index)
    return task is not None and task.host == move.source and may_rebalance(state, task)


@command
def rebalance(state: JobState, context: Context, moves: Sequence[Move], most: int) -> list[Move]:
    """Asks for up to `most` of the moves that are still possible, and returns those."""
    asked = [move for move in moves if still_possible(state, move)][:most]
    for move in asked:
        expires = state.now + _MOVE_LIFE
        _request(state.tasks[move.index], cause="rebalance", to=move.destination, expires=expires)
        what = f"asked to move task {move.index} from {move.source} to {move.destination}"
        announce(state, context, "task.rebalanced", f"{what}: {move.reason}")
    return asked


@command
def stop(state: JobState, context: Context) -> None:
    _require_living(state)
    supersede(state, "the job was stopped")
    withdraw_queued(state, "the job was stopped")
    state.job.goal = "stop"
    if state.spec.schedule:
        # The run ends here. Once it is started again, the job waits for its schedule.
        state.job.restart_before = 0
    announce(state, context, "job.stopped", "stopped the job")


@command
def start(state: JobState, context: Context) -> None:
    _require_begun(state)
    state.job.goal = "run"
    announce(state, context, "job.started", "started the job")
    if state.rollout and state.rollout.state == "superseded":
        # Take up the rollout that the stop cut short.
        begin(state, context, state.target, is_revert=state.rollout.is_revert)


@command
def delete(state: JobState, context: Context, volumes: bool = False) -> None:
    _require_job_or_volumes(state, deletes_volumes=volumes)
    job = state.job
    supersede(state, "the job was deleted")
    withdraw_queued(state, "the job was deleted")
    job.goal, job.gone, job.refers_to, job.watches = "delete", False, [], []
    job.delete_volumes = job.delete_volumes or volumes
    what = "asked to delete the job" + (" and its volumes" if volumes else "")
    announce(state, context, "job.deleting", what)


# These can delete the volumes that a deleted job has kept. For the others there is no such job.
FOR_DELETED_JOBS: tuple[Command[..., None], ...] = (delete, replace)


@command
def pause(state: JobState, context: Context) -> None:
    """Suspends rollouts and restarts. Failover, maintenance and scaling go on."""
    _require_living(state)
    state.job.paused = True
    announce(state, context, "job.paused", "paused the job")


@command
def resume(state: JobState, context: Context) -> None:
    _require_living(state)
    state.job.paused = False
    announce(state, context, "job.resumed", "resumed the job")


@command
def promote(state: JobState, context: Context) -> None:
    rollout = _require_rollout(state)
    rollout.promoted, rollout.state = True, "running"
    announce(state, context, "rollout.promoted", f"promoted revision {state.job.revision}")


@command
def abort(state: JobState, context: Context) -> None:
    """Fails the rollout, which is then reverted if its spec says so."""
    if state.waiting_rollout and not state.rolling_out:
        fail_queued(state, context, f"aborted by {context.caller.name}")
        return
    _require_rollout(state)
    gate_rollout.end_in_failure(state, f"aborted by {context.caller.name}")
    announce(state, context, "rollout.aborted", f"aborted revision {state.job.revision}")


@command
def abort_queued(state: JobState, context: Context) -> None:
    """Leaves alone an earlier rollout that is still under way."""
    if not state.waiting_rollout:
        raise Conflict(f"job {state.job.name} has no rollout that waits")
    fail_queued(state, context, f"aborted by {context.caller.name}")


@command
def approve(state: JobState, context: Context, ids: Sequence[str] = ()) -> list[str]:
    """Overrides the controller for these or all pending operations. The budget still applies."""
    name = state.job.name
    gated = sorted((op for op in state.pending() if op.gated), key=lambda op: op.number)
    pending = {state.operation_id(op): op for op in gated}
    for unknown in (each for each in ids if each not in pending):
        raise NotFound(f"job {name} has no pending operation {unknown}")
    chosen = list(ids or pending)
    if not chosen:
        raise Conflict(f"job {name} has nothing that waits for approval")
    for each in chosen:
        pending[each].overridden = True
    shown = ", ".join(chosen[:10]) + (f" and {len(chosen) - 10} more" if len(chosen) > 10 else "")
    announce(
        state, context, "operations.overridden", f"overrode the controller and approved {shown}"
    )
    return chosen
