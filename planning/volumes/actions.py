"""Which action a host should run next for some work, and what follows from its reply."""

from ...schemas.features import missing_feature
from ...schemas.messages.volumes import Action, WorkCall, WorkReply
from ..gate import volume_work
from ..gate.state import JobState
from ..records import Host, VolumeWork

_MOST_FAILURES = 3
# While the task runs, the copy is repeated until one pass is this quick, but at most so often.
_QUICK_PASS, _MOST_PASSES = 5.0, 4
# While the gate withholds the stop, the copy is brought up to date this often.
REFRESH = 60.0
# A host that has not answered for this long fails the work.
_SILENCE_TIMEOUT = 600.0
_QUICK_POLL, _SLOW_POLL = 2.0, 8.0
_ON_DESTINATION: tuple[Action, ...] = ("pull", "restore", "carry_over")


def why_unable(host: Host, feature: str) -> str:
    """Why the host cannot do work that needs this feature. Empty if it can."""
    if host.agentless:
        return f"{host.name} has no agent"
    missing = missing_feature([feature], host.features)
    return f"{host.name} lacks {missing}" if missing else ""


def time_to_next_action(state: JobState, work: VolumeWork) -> float | None:
    """None if only something else, such as the gate, can make an action due."""
    if work.action:
        return max(0, work.retry_at - state.now)
    op = state.operations.get(work.index)
    if work.phase == "copying" and work.kind != "backup":
        has_lost_its_room = op is not None and op.state == "pending" and op.to_host is None
        if has_lost_its_room or (work.ready and work.kind == "restore"):
            return None
    return max(0, work.retry_at - state.now)


def begin_action(state: JobState, work: VolumeWork, action: Action) -> WorkCall:
    """If an action is under way already, that one goes on."""
    if not work.action:
        work.action, work.serial = action, work.serial + 1
        work.action_began_at, work.heard_at, work.percent = state.now, state.now, 0
    return call_for(state.job.name, work, state.now)


def call_for(job: str, work: VolumeWork, now: float) -> WorkCall:
    assert work.action
    on_destination = work.action in _ON_DESTINATION
    return WorkCall(
        host=work.to_host or "" if on_destination else work.host,
        job=job,
        index=work.index,
        id=work.id,
        action=work.action,
        serial=work.serial,
        volume_id=work.id if on_destination else work.volume_id,
        wait=_QUICK_POLL if now - work.action_began_at < 60 else _SLOW_POLL,
    )


def is_current(job: str, work: VolumeWork, call: WorkCall) -> bool:
    """Whether this is the action that the work now wants, of this host and on these volumes."""
    if not work.action:
        return False
    wanted = call_for(job, work, 0)
    return all(getattr(wanted, f) == getattr(call, f) for f in WorkCall.model_fields if f != "wait")


def note_silence(state: JobState, work: VolumeWork, host: str, silence: str) -> None:
    """The action may still be running, so it is asked after again."""
    work.error, work.retry_at = f"the agent on {host} {silence}", state.now + 1
    if state.hosts[host].lost or state.now - work.heard_at > _SILENCE_TIMEOUT:
        give_up(state, work, work.error)


def note_reply(state: JobState, work: VolumeWork, host: str, reply: WorkReply) -> None:
    work.heard_at = state.now
    lacks_result = {"offer": not reply.offer, "back_up": not reply.snapshot}.get(work.action)
    if reply.state == "done" and lacks_result:
        reply = WorkReply(state="failed", detail="its agent gave an incomplete answer")
    if reply.state == "failed":
        work.action, work.failures = "", work.failures + 1
        work.error, work.retry_at = f"{host}: {reply.detail}", state.now + work.failures
        if work.failures >= _MOST_FAILURES or work.phase == "pruning":
            give_up(state, work, work.error)
        return
    if work.action in ("pull", "restore", "back_up"):
        work.bytes, work.percent = max(work.bytes, reply.bytes), reply.percent
    if not work.failures:
        work.error = ""
    if reply.state == "done":
        _note_success(state, work, reply)


def _note_success(state: JobState, work: VolumeWork, reply: WorkReply) -> None:
    if work.action == "offer":
        assert reply.offer
        work.offer, work.action, work.serial = reply.offer.model_dump(), "pull", work.serial + 1
        work.changed_since = work.changed_since or reply.offer.at
        return
    action, work.action, work.failures, work.error = work.action, "", 0, ""
    if work.phase == "finishing":
        work.enter("verified", state.now)
    elif action == "pull":
        assert work.offer
        work.changed_since, work.passes = work.offer["at"], work.passes + 1
        is_quick = state.now - work.action_began_at < _QUICK_PASS
        work.ready = work.ready or is_quick or work.passes >= _MOST_PASSES
        work.retry_at = state.now + REFRESH * work.ready
    elif action == "restore":
        work.ready = True
    elif action == "back_up":
        work.snapshot, work.consistency = reply.snapshot, reply.consistency
        work.enter("pruning", state.now)
        state.note("backup.succeeded", f"backed up {work.subject} as {work.snapshot[:8]}")
    else:
        work.end("done", state.now)


def give_up(state: JobState, work: VolumeWork, why: str) -> None:
    if work.kind != "backup":
        volume_work.fail(state, work, why)
    elif work.phase == "pruning":
        # The backup itself is good, and the next one deletes what this one could not.
        work.end("done", state.now, why)
        state.note("backup.prune_failed", f"older backups of {work.subject} remain: {why}")
    else:
        work.end("failed", state.now, why)
        state.note("backup.failed", f"the backup of {work.subject} failed: {why}")
