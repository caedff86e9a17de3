"""The steps of `VolumeMove`, `VolumeRestore`, `VolumeBackup` and `BackupSchedule`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..planning.gate import volume_work as gate_rules
from ..planning.gate.changes import JobChanges
from ..planning.gate.state import JobState
from ..planning.records import VolumeWork
from ..planning.volumes import actions, backups
from ..schemas import names
from ..schemas.messages.volumes import Action, Phase, WorkCall, WorkReply
from ..schemas.settings import Settings
from ..store.broker import brokers
from ..store.db import Transaction
from ..store.shard import job_changes, job_state, volume_work
from .steps import Wait, job_step, last_job_step
from .volume_commands import repository_name

# The gate signals each change of phase, so these polls only cover a lost signal.
_POLL, _POLL_FOR_ROOM, _POLL_FOR_TURN = 60.0, 2.0, 1.0


@contextmanager
def _locked(
    tx: Transaction, settings: Settings, key: str, *phases: Phase
) -> Iterator[tuple[JobState, VolumeWork] | None]:
    """The work and its slot, if it is in one of these phases. Changes to them are saved."""
    job, index, work_id = key.split("/")
    before = job_state.load(tx, job, settings.suspect_after, indexes=[int(index)])
    state = before.draft() if before else None
    work = next((w for w in state.open_work() if w.id == int(work_id)), None) if state else None
    if not before or not state or not work or (phases and work.phase not in phases):
        yield None
        return
    known = (work.phase, work.ready, work.error)
    yield state, work
    job_changes.save(tx, JobChanges(before, state))
    if work.kind != "backup" and (work.phase, work.ready, work.error) != known:
        tx.signal(names.JOB, job)


def _next_call(
    tx: Transaction, settings: Settings, key: str, phase: Phase, action: Action
) -> WorkCall | Wait | None:
    """What to ask of a host next. None once the work has left this phase."""
    with _locked(tx, settings, key, phase) as found:
        return _begin(tx, settings, *found, action) if found else None


def _begin(
    tx: Transaction, settings: Settings, state: JobState, work: VolumeWork, action: Action
) -> WorkCall | Wait:
    wait = actions.time_to_next_action(state, work)
    if wait == 0:
        return _woken(tx, settings, actions.begin_action(state, work, action))
    if work.ready and work.phase == "copying":
        # The last copy follows the stop at once, and must not have to wait for the agents.
        brokers.wake(tx.region, {work.host, work.to_host or ""}, settings.route())
        return Wait("waits for the gate to stop the task", wait or _POLL)
    return Wait(work.error or f"waits for room on {work.to_host}", wait or _POLL_FOR_ROOM)


def _woken(tx: Transaction, settings: Settings, call: WorkCall) -> WorkCall:
    brokers.wake(tx.region, [call.host], settings.route())
    return call


def _wait_while(
    tx: Transaction, settings: Settings, key: str, reason: str, *phases: Phase
) -> Wait | None:
    with _locked(tx, settings, key, *phases) as found:
        return Wait(reason, _POLL) if found else None


@job_step
def note_host_reply(
    tx: Transaction, settings: Settings, key: str, call: WorkCall, reply: WorkReply | str
) -> WorkCall | None:
    """`reply` is text if there was none. Returns the call that follows at once, if there is one."""
    with _locked(tx, settings, key) as found:
        if not found or not actions.is_current(call.job, found[1], call):
            return None
        state, work = found
        if isinstance(reply, str):
            actions.note_silence(state, work, call.host, reply)
            return None
        actions.note_reply(state, work, call.host, reply)
        if (call.action, reply.state) == ("forget", "done"):
            volume_work.delete_expired(tx, call.job, work)
        if not work.action:
            return None
        return _woken(tx, settings, actions.call_for(call.job, work, state.now))


@job_step
def destination_is_reserved(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    return _wait_while(tx, settings, key, "waits for room for the task", "reserving")


@job_step
def copy_while_running(tx: Transaction, settings: Settings, key: str) -> WorkCall | Wait | None:
    """Waits for the gate once the copy is nearly current. Returns None when the task has exited."""
    return _next_call(tx, settings, key, "copying", "offer")


@job_step
def copy_changes_and_verify(
    tx: Transaction, settings: Settings, key: str
) -> WorkCall | Wait | None:
    return _next_call(tx, settings, key, "finishing", "offer")


@job_step
def restore_beside_volume(tx: Transaction, settings: Settings, key: str) -> WorkCall | Wait | None:
    """Waits for the gate once the backup is restored. Returns None when the task has exited."""
    return _next_call(tx, settings, key, "copying", "restore")


@job_step
def add_other_volumes(tx: Transaction, settings: Settings, key: str) -> WorkCall | Wait | None:
    return _next_call(tx, settings, key, "finishing", "carry_over")


@job_step
def task_is_healthy_on_new_copy(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    reason = "waits for the task to be healthy on its new copy"
    return _wait_while(tx, settings, key, reason, "verified", "starting")


@job_step
def grace_period_is_over(tx: Transaction, settings: Settings, key: str) -> Wait | None:
    with _locked(tx, settings, key, "keeping") as found:
        if found and (left := found[1].phase_at + settings.keep_old_volumes_for - tx.now) > 0:
            return Wait(f"keeps the old copy on {found[1].host} for a grace period", left)
        return None


@last_job_step
def delete_old_copy(tx: Transaction, settings: Settings, key: str) -> bool:
    with _locked(tx, settings, key) as found:
        if found and found[1].phase == "keeping":
            gate_rules.delete_old_copy(*found)
        return bool(found and found[1].ended_at is None)


@job_step
def make_backup(tx: Transaction, settings: Settings, key: str) -> WorkCall | Wait | None:
    with _locked(tx, settings, key, "copying") as found:
        if not found:
            return None
        state, work = found
        # Two hosts that create one repository at the same time would each write their own key.
        if not work.action and any(volume_work.others_running(tx, state.job.name, work)):
            return Wait("waits for another backup to end", _POLL_FOR_TURN)
        return _begin(tx, settings, state, work, "back_up")


@job_step
def forget_old_backups(tx: Transaction, settings: Settings, key: str) -> WorkCall | Wait | None:
    with _locked(tx, settings, key, "pruning") as found:
        if not found:
            return None
        (state, work), job = found, found[0].job.name
        if not work.action:
            if volume_work.others_running(tx, job, work)[0]:
                return Wait("waits for another backup to end", _POLL_FOR_TURN)
            kept, in_use = volume_work.backups_of(tx, job), volume_work.being_restored(tx, job)
            volume_work.expire(tx, job, backups.expired(state.spec, work, kept, in_use))
        if volume_work.expired_snapshots(tx, job, work):
            return _begin(tx, settings, state, work, "forget")
        work.end("done", state.now)
        return None


@last_job_step
def end_backup(tx: Transaction, settings: Settings, key: str) -> bool:
    with _locked(tx, settings, key) as found:
        return found is not None


@last_job_step
def begin_due_backups(tx: Transaction, settings: Settings, job: str) -> Wait | None:
    """Is done only when the job has no schedule any more, and does not wait for a repository."""
    before = job_state.load(tx, job, settings.suspect_after)
    if before is None or not before.job.revision:
        return None
    state = before.draft()
    repository = repository_name(tx, settings, state.job.entitlement)
    wait = backups.keep_schedule(state, volume_work.histories(tx, job), repository)
    job_changes.save(tx, JobChanges(before, state))
    if wait is None:
        return None
    # Nothing signals this workflow when the entitlement is given a repository.
    wait = wait if repository else min(wait, _POLL)
    return Wait(state.job.backup_fault or "waits until the next backup is due", wait)
