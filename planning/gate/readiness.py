"""Which pending operations could run now, and for each of the others, why not."""

from ...schemas.messages.job_control import Fetched
from ...schemas.mistakes import quoted
from ...schemas.text_fields import path_parts
from ..records import Operation
from .inputs import Inputs
from .rollout import canary_allowance, fail
from .room import all_or_nothing, giving_way, is_paused, needs_destination
from .state import JobState
from .surge import goes_alone
from .volume_work import why_not_copied

NO_HOST_YET = "waits for a host"
_FETCH_RETRY = 3.0


def check(state: JobState) -> None:
    inputs, canary_is_full = Inputs(state), canary_allowance(state) == 0
    pending, give_way = state.pending(), giving_way(state)
    for op in pending:
        op.reason = _why_waiting(state, op, canary_is_full) or _why_unprepared(state, op, inputs)
        if op.index in give_way and not op.blocked:
            op.reason = "waits until the tasks that are down have found room"
    together = [op for op in pending if all_or_nothing(state, op)]
    unready = next((op for op in together if op.reason), None)
    for op in together:
        if unready and not op.reason:
            op.reason = f"starts together with task {unready.index}, which {unready.reason}"
    for op in pending:
        if op.reason:
            op.ready_since = None
        elif op.ready_since is None:
            op.ready_since = state.job.sequence


def _why_waiting(state: JobState, op: Operation, canary_is_full: bool) -> str:
    task, job = state.tasks[op.index], state.job.name
    host = state.host_of(task)
    if op.blocked:
        return op.blocked
    if is_paused(state, op):
        return f"the job is paused; run `tw job resume {job}`"
    if canary_is_full and op.cause == "rollout" and op.kind != "start" and op.surge_index is None:
        return f"waits for the canary to be promoted with `tw job promote {job}`"
    if host and host.silent and not host.lost and (state.is_live(task) or op.kind != "move"):
        state.check_within(1)
        return f"waits for {host.name}, which is not answering"
    if task.not_before > state.now and op.kind == "start":
        state.check_within(task.not_before - state.now)
        return "waits a moment before its next try"
    if op.surge_index is not None:
        up = state.is_up(state.tasks[op.surge_index])
        return "" if up else f"waits for its replacement, task {op.surge_index}, to be healthy"
    if not goes_alone(state, op):
        return "waits for a surge task to start first"
    return ""


def _why_unprepared(state: JobState, op: Operation, inputs: Inputs) -> str:
    if not needs_destination(state, op):
        return inputs.unresolved(op.revision) if op.kind == "reload" else ""
    if op.to_host is None:
        return f"cannot be placed: {op.no_room}" if op.no_room else NO_HOST_YET
    host = state.hosts[op.to_host]
    if host.silent:
        state.check_within(1)
        return f"waits for {host.name}, which is not answering"
    if not host.ready and not state.spec.placement.whole_fleet:
        return f"waits for {host.name} to be set up with its profile"
    if needs_fetch(state, op):
        trouble = f"; the last try failed: {op.fetch_error}" if op.fetch_error else ""
        return f"waits for {host.name} to fetch the image{trouble}"
    return why_not_copied(state, op) or inputs.unresolved(op.revision)


def needs_fetch(state: JobState, op: Operation) -> bool:
    if op.fetched or op.to_host is None or state.hosts[op.to_host].agentless:
        return False
    return bool(state.revisions[op.revision].spec.images)


def record_fetches(state: JobState, fetches: list[Fetched]) -> None:
    for fetched in fetches:
        asked, result = state.revisions.get(fetched.revision), fetched.result
        if asked is None:
            continue
        is_complete = result.digest and result.others.keys() == set(asked.spec.images[1:])
        error = result.error or ("" if is_complete else "the host gave no digest")
        alike = {n: r for n, r in state.revisions.items() if r.task_version == asked.task_version}
        for revision in alike.values():
            if not error and revision.image_digest is None:
                revision.image_digest, revision.other_digests = result.digest, result.others
        if not error and asked.spec.image and state.is_current(asked.number):
            _warn_of_volumes(state, result.volumes)
        since = state.now
        pinned = (asked.image_digest, asked.other_digests)
        for op in state.pending():
            if op.to_host == fetched.host and op.revision in alike:
                op.fetched = not error and (result.digest, result.others) == pinned
                op.fetch_error, op.retry_at = error, state.now + _FETCH_RETRY if error else 0
                op.failing_since = (op.failing_since or state.now) if error else None
                since = min(since, op.failing_since or since)
        if error and state.rollout and state.is_current(asked.number):
            # A registry that is down, or a full disk, has until the deadline to recover.
            late = state.now - since > state.spec.update.progress_deadline
            if result.permanent or (late and fetched.answered):
                images = " or ".join(asked.spec.images)
                fail(state, f"{fetched.host} cannot fetch {images}: {error}")


def _warn_of_volumes(state: JobState, declared: list[str]) -> None:
    """Docker keeps the data at an image's VOLUME paths. Here only the job's volumes keep data."""
    kept = [path_parts(volume.path) for volume in state.spec.volumes.values()]
    kept += map(path_parts, state.spec.scratch.values())  # The job says that it need not last.
    lost = [
        quoted(path)
        for path in declared
        if not any(path_parts(path)[: len(parts)] == parts for parts in kept)
    ]
    if lost and state.rollout and state.rollout.is_open and not state.rollout.warning:
        state.rollout.warning = (
            f"the image declares VOLUME {', '.join(lost)}, and the job has no volume there, "
            "so that data is lost whenever a task restarts"
        )
        state.note("rollout.warning", state.rollout.warning)
