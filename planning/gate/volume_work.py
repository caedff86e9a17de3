"""The gate's part in a move or a restore of a slot's volumes.

Exactly one copy is ever in use: the one that the placement on `task.host` names. The new copy is
filled under another id, which no task is given. Only `switch` changes which copy is named, and only
once the task has exited and the new copy has been verified since. Until then any failure deletes
the new copy and leaves the old one in use. From then on the old copy is never used again, and is
deleted only after the task has been healthy.
"""

from ..records import Operation, PendingCleanup, Task, VolumeWork
from .lifecycle import begin_attempt, leave_behind, vacate
from .state import JobState

# After a failed copy the gate waits this long before it begins another by itself.
_RETRY = 30.0
# A task that has stopped waits this long for a host that does not answer, and then starts again.
_SILENCE_TIMEOUT = 60.0
# The allocator may refuse a host for only a moment: while another job has locked it, or until it
# learns that the host is back.
_REFUSAL_TIMEOUT = 10.0


def keeps_data(state: JobState, op: Operation) -> bool:
    """Whether the operation is to start its task on a filled volume, and not on an empty one."""
    task = state.tasks[op.index]
    if op.kind != "move" or op.discard:
        return False
    # `tw job replace` asks for empty volumes.
    is_replaced = bool(task.request and task.request.get("kind") == "move")
    return bool(state.requested_work(task)) or (state.may_copy(task) and not is_replaced)


def travels_with_data(state: JobState, task: Task) -> bool:
    """Whether the task uses either copy of a move that is under way or has just ended."""
    op, placement = state.operations.get(task.index), state.placement_of(task)
    if not placement or (op and op.kind == "move" and not op.keeps_data):
        return False
    return any(placement.volume_id in (w.id, w.volume_id) for w in state.volume_work if w.to_host)


def follow(state: JobState) -> None:
    """Keeps the work in step with the operations. Call it once their destinations are checked."""
    for work in state.open_work():
        if work.is_filling:
            _follow_filling(state, work)
        elif work.has_old_copy:
            _follow_switched(state, work)
    for op in state.pending() if state.spec.volumes else ():
        task, op.keeps_data = state.tasks[op.index], keeps_data(state, op)
        if op.to_host and op.keeps_data and not state.filling_work(task):
            if (wait := _time_to_retry(state, task)) > 0:
                state.check_within(wait)
            else:
                work = state.new_work(task, "move", to_host=op.to_host)
                state.note("volume.moving", f"moving {work.subject} to {op.to_host} ({op.cause})")
                _follow_filling(state, work)


def _time_to_retry(state: JobState, task: Task) -> float:
    failed = state.failed_moves(task.index)
    return max(((work.ended_at or 0) + _RETRY - state.now for work in failed), default=0)


def _follow_filling(state: JobState, work: VolumeWork) -> None:
    if why := _why_pointless(state, work):
        fail(state, work, why)
        return
    task, op = state.tasks[work.index], state.operations.get(work.index)
    if work.kind == "restore" and task.role == "retired":
        # The job is stopped, so there is no task to stop and nothing to reserve.
        work.to_host = work.to_host or task.host
        if work.phase == "reserving":
            work.enter("copying", state.now)
        elif work.phase == "copying" and work.ready:
            work.enter("finishing", state.now)
        elif work.phase == "verified":
            state.placements[work.index, work.host].volume_id = work.id
            _note_switch(state, work)
    elif op and op.to_host and keeps_data(state, op) and work.phase == "reserving":
        work.to_host = op.to_host
        if state.hosts[op.to_host].ready:
            work.enter("copying", state.now)


def _why_pointless(state: JobState, work: VolumeWork) -> str:
    task, op = state.tasks.get(work.index), state.operations.get(work.index)
    placement = state.placement_of(task) if task else None
    if not task or not placement or (task.host, placement.volume_id) != (work.host, work.volume_id):
        return "the volume is no longer the task's"
    if task.discards_volume or state.job.goal == "delete":
        return "the volume is being given up" if task.discards_volume else "the job is deleted"
    to_host = state.hosts.get(work.to_host or "")
    if to_host and to_host.lost:
        return f"{to_host.name} is lost"
    if work.kind == "restore" and task.role != "regular":
        return "" if work.to_host in (None, task.host) else "the task is being stopped"
    if task.role != "regular":
        return "the task is being stopped"
    if work.kind == "move" and state.hosts[work.host].lost and work.phase != "verified":
        return f"{work.host} is lost"
    if work.phase in ("finishing", "verified") and task.serving:
        return "the task has started again"
    if op is None or (op.state == "pending" and not keeps_data(state, op)):
        return "the task no longer has to move"
    if op.state != "pending":
        return ""
    if work.to_host and op.to_host not in (None, work.to_host):
        return f"{work.to_host} can no longer take the task"
    if op.to_host or not op.no_room or not work.to_host or (to_host and to_host.silent):
        return ""
    since = max(work.phase_at, to_host.state_since if to_host else 0)
    if (left := since + _REFUSAL_TIMEOUT - state.now) > 0:
        state.check_within(left)
        return ""
    return f"the task cannot be placed: {op.no_room}"


def why_not_copied(state: JobState, op: Operation) -> str:
    """Why the task may not be stopped yet. Empty if it may."""
    if not op.keeps_data:
        return ""
    work = state.filling_work(state.tasks[op.index])
    if work is None:
        errors = [each.error for each in state.failed_moves(op.index)]
        return f"waits to copy its volumes again; the last try failed: {errors[-1]}"
    if work.ready:
        return ""
    doing = "restores its volumes on" if work.kind == "restore" else "copies its volumes to"
    trouble = f"; the last try failed: {work.error}" if work.error else ""
    return f"{doing} {op.to_host} first{trouble}"


def arrive(state: JobState, task: Task, op: Operation, work: VolumeWork) -> None:
    """The task has exited. It starts again when its new copy is verified, or has failed."""
    destination, source = state.hosts[op.to_host or ""], state.hosts[work.host]
    needed = (
        [destination, source] if work.kind == "move" and work.phase != "verified" else [destination]
    )
    for host in needed:
        is_overdue = host.state == "suspect" and state.now - host.state_since > _SILENCE_TIMEOUT
        if host.lost or is_overdue:
            fail(state, work, f"{host.name} is {'lost' if host.lost else 'not answering'}")
            return
    if destination.active_drain:
        fail(state, work, f"{destination.name} is being drained")
    elif work.phase == "verified":
        _switch(state, task, op, work)
    else:
        if work.phase != "finishing":
            work.enter("finishing", state.now)
        op.reason = f"completes and verifies its volumes on {destination.name}"


def _switch(state: JobState, task: Task, op: Operation, work: VolumeWork) -> None:
    assert op.to_host is not None and op.to_host == work.to_host
    if op.to_host == task.host:
        leave_behind(state, task, delete_volume=False)
    else:
        vacate(state, task, keep_volume=True)
    state.placements[task.index, op.to_host].volume_id = work.id
    task.replacement = task.joining = False
    task.request = None
    begin_attempt(state, task, op)
    _note_switch(state, work)


def _note_switch(state: JobState, work: VolumeWork) -> None:
    work.enter("starting", state.now)
    if work.kind == "move":
        state.note("volume.moved", f"moved {work.subject} from {work.host} to {work.to_host}")
    else:
        source = f"backup {work.snapshot[:8]}"
        state.note("volume.restored", f"restored {work.subject} on {work.to_host} from {source}")


def _follow_switched(state: JobState, work: VolumeWork) -> None:
    task, op = state.tasks.get(work.index), state.operations.get(work.index)
    if task is None:
        delete_old_copy(state, work)
        return
    if work.phase == "starting" and not (op and op.state == "starting"):
        if state.is_healthy(task):
            work.enter("keeping", state.now)
        elif task.role == "regular" and op is None and not work.error:
            work.error = f"the task is not healthy; its earlier data is kept on {work.host}"
    drain = state.hosts[work.host].active_drain
    if work.phase == "keeping" and drain and drain.evicts:
        # The old copy is about to be wiped with its host, and must not delay that.
        delete_old_copy(state, work)


def delete_old_copy(state: JobState, work: VolumeWork) -> None:
    _delete(state, work, work.host, work.volume_id, only_if_unused=False)
    work.end("done", state.now)


def fail(state: JobState, work: VolumeWork, why: str) -> None:
    """Gives up before the switch. A task that has been stopped starts again on its old copy."""
    op = state.operations.get(work.index)
    is_move = op and op.kind == "move" and not op.discard and op.state in ("pending", "stopping")
    # A move to another destination, which the gate has chosen since, goes on.
    if op and is_move and (work.author or op.to_host in (None, work.to_host)):
        state.end(op, "failed")
    if work.to_host and work.phase != "reserving":
        _delete(state, work, work.to_host, work.id, only_if_unused=True)
    work.end("failed", state.now, why)
    state.note(f"volume.{work.kind}_failed", f"the {work.kind} of {work.subject} failed: {why}")
    state.check_within(0)


def _delete(
    state: JobState, work: VolumeWork, host: str, volume_id: int, *, only_if_unused: bool
) -> None:
    task = state.tasks.get(work.index)
    in_use = state.placement_of(task) if task else None
    # After a restore of the database, the work may be older than what the task now uses.
    if in_use and (in_use.host, in_use.volume_id) == (host, volume_id):
        return
    # A negative generation stops no attempt, since the task may be running on this very host.
    state.cleanups.append(
        PendingCleanup(work.index, -work.id, host, volume_id, only_if_unused=only_if_unused)
    )
