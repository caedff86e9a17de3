"""What a rollout asks for, how far it may go, and when it has succeeded or failed."""

from collections.abc import Collection

from ...schemas.units import format_duration, share_of
from ..records import Host, Task
from .fit import over_the_limits, staying_tasks, why_unsuited
from .progress import overdue
from .reloads import has_loaded
from .state import JobState

# A rollout fails after this many starts in a row find a fixed port in use.
_MOST_PORT_CONFLICTS = 10


def canary_allowance(state: JobState, ignoring: Collection[int] = ()) -> int | None:
    """How many more tasks may take the new revision before it is promoted. None: all."""
    rollout = state.rollout
    if not rollout or not state.rolling_out or rollout.promoted:
        return None
    cap = max(1, share_of(state.spec.update.canary, state.job.count))
    members = [task for task in state.tasks.values() if task.role in ("regular", "spare")]
    updated = state.number_of(
        task for task in members if task.index not in ignoring and state.is_current(task.revision)
    )
    moving = sum(
        op.state == "stopping"
        and op.cause == "rollout"
        and op.kind == "move"
        and not state.is_current(state.tasks[op.index].revision)
        for op in state.operations.values()
    )
    return max(0, cap - updated - moving)


def revision_for_new_slots(state: JobState) -> int:
    """A revision that is at its canary, is paused or has failed is not given more tasks."""
    job, rollout = state.job, state.rollout
    if rollout is None or rollout.fallback_revision is None or state.spec.type == "batch":
        return job.revision
    fallback = state.renewed(rollout.fallback_revision)
    unproven = state.rolling_out and (job.paused or not rollout.promoted)
    same_team = state.revisions[fallback].spec.entitlement == job.entitlement
    return fallback if (state.rollout_failed or unproven) and same_team else job.revision


def suits(state: JobState, host: Host) -> bool:
    """Whether the target revision's placement rules allow this host."""
    spec = state.spec
    return host.pool == state.pools[spec.entitlement] and not why_unsuited(host, spec)


def misplaced(state: JobState) -> set[int]:
    """Tasks that the target revision does not allow where they are."""
    if not state.rolling_out or state.spec.type != "service":
        return set()
    allowed = {name for name, host in state.hosts.items() if suits(state, host)}
    tasks = staying_tasks(state)
    ruled_out = {task.index for task in tasks if task.host not in allowed}
    return ruled_out | over_the_limits(state, [task for task in tasks if task.host in allowed])


def fail(state: JobState, reason: str) -> None:
    if state.rolling_out:
        end_in_failure(state, reason)
        state.note("rollout.failed", f"revision {state.job.revision} failed: {reason}")


def end_in_failure(state: JobState, reason: str) -> None:
    rollout, job = state.rollout, state.job
    assert rollout is not None
    # Reverting a batch job would run its earlier revision again, which nobody has asked for.
    reverts = state.spec.update.auto_revert and state.spec.type != "batch"
    if reverts and not rollout.is_revert and job.stable_revision not in (None, job.revision):
        rollout.state = "reverting"
    else:
        rollout.state, rollout.ended_at = "failed", state.now
    rollout.reason = reason


def judge_failure(state: JobState) -> None:
    if not state.rollout or not state.rolling_out or state.job.paused:
        return
    for task in _started_by_rollout(state):
        attempt = state.attempts.get(task.index)
        if state.spec.type != "batch" and task.failures >= _MOST_PORT_CONFLICTS:
            fail(state, f"task {task.index} keeps finding its fixed port in use")
        elif attempt and overdue(state, task, not_from_before=state.rollout.started_at):
            if state.rolling_out:
                state.rollout.failed_task = task.index
            deadline = format_duration(state.spec.update.progress_deadline)
            what = "did not reload" if attempt.healthy else "was not healthy"
            said = task.host_error or attempt.reload_error or attempt.reason
            why = f": {said}" if said else ""
            fail(state, f"task {task.index} on {task.host} {what} within {deadline}{why}")


def judge_success(state: JobState) -> None:
    rollout, job = state.rollout, state.job
    if not rollout or not state.rolling_out:
        return
    if state.spec.type == "batch":
        _judge_batch(state)
        return
    unsettled = {
        task.index
        for task in _started_by_rollout(state)
        if not (state.is_up(task) and has_loaded(state, task))
    }
    rollout.updated = state.number_of(
        task
        for task in state.regular()
        if state.is_current(task.revision) and task.generation > 0 and task.index not in unsettled
    )
    unfinished = [
        op
        for op in state.operations.values()
        if op.cause in ("rollout", "scale") or op.kind == "start"
    ]
    outdated = any(not state.is_current(task.revision) for task in state.regular())
    if rollout.promoted and not (unsettled or unfinished or outdated):
        _succeed(state)
        return
    under_way = any(op.state != "pending" or op.surge_index is not None for op in unfinished)
    complete = canary_allowance(state) == 0 or not (outdated or unfinished)
    starting = any(op.kind == "start" and state.is_current(op.revision) for op in unfinished)
    at_canary = complete and not (unsettled or under_way or starting)
    if at_canary and rollout.state != "canary":
        state.note("rollout.canary", f"revision {job.revision}'s canary is healthy")
    rollout.state = "canary" if at_canary else "running"


def _judge_batch(state: JobState) -> None:
    """A batch revision is rolled out once every task has been started with it."""
    assert state.rollout is not None
    tasks = list(state.regular())
    state.rollout.updated = sum(
        state.is_current(task.revision)
        and task.generation >= state.job.restart_before
        and (task.has_run or task.outcome is not None or state.is_up(task))
        for task in tasks
    )
    if state.spec.schedule or state.rollout.updated == len(tasks):
        _succeed(state)


def _succeed(state: JobState) -> None:
    assert state.rollout is not None
    state.rollout.state, state.rollout.ended_at = "succeeded", state.now
    state.job.stable_revision = state.job.revision
    state.job.settled_generation = state.job.generation
    state.note("rollout.succeeded", f"revision {state.job.revision} is rolled out")


def _started_by_rollout(state: JobState) -> list[Task]:
    """Tasks that were started or reloaded with the target revision since the job last settled."""
    return [
        task
        for task in state.tasks.values()
        if max(task.generation, task.reloaded) > state.job.settled_generation
        and task.role in ("regular", "spare")
        and state.is_current(task.revision)
    ]
