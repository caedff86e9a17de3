"""When a job's backups are due or overdue, and which of them are no longer kept."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from ...schemas.cron import next_run
from ...schemas.features import VOLUME_BACKUP
from ...schemas.job import JobSpec
from ..gate.state import JobState, name_tasks
from ..records import Task, VolumeWork
from .actions import give_up, why_unable

# A backup is overdue once the next one is due too, or else after this long.
_OVERDUE_AFTER = 6 * 3600.0
_NEVER = float("inf")
# A task may be added at any time, so the schedule is checked at least this often.
_LONGEST_WAIT = 3600.0


@dataclass(frozen=True)
class History:
    """When one task's backups began."""

    last: float
    last_good: float | None
    # The first one since the last good one.
    trying_since: float | None = None
    # Why the newest one that has ended failed. Empty if it succeeded.
    error: str = ""


def begin_backup(state: JobState, task: Task, repository: str, author: str = "") -> VolumeWork:
    work = state.new_work(task, "backup", author=author)
    # The task's own revision says which volumes it has, and the newest says which to back up.
    present = state.spec_of(task).volumes
    work.volumes = [name for name in present if name in state.spec.backups] or list(present)
    work.phase, work.repository = "copying", repository
    return work


def _due_after(spec: JobSpec, moment: float) -> float:
    after = datetime.fromtimestamp(moment, UTC)
    times = (next_run(each.schedule, after) for each in spec.backups.values() if each.schedule)
    return min((time.timestamp() for time in times if time), default=_NEVER)


def _deadline(spec: JobSpec, history: History | None, made_at: float, now: float) -> float:
    """It counts from the first try, so that a job that was long stopped is not overdue at once."""
    due = _due_after(spec, (history and history.last_good) or made_at)
    due = max(due, (history and history.trying_since) or now)
    return due if due == _NEVER else min(_due_after(spec, due), due + _OVERDUE_AFTER)


def keep_schedule(
    state: JobState, histories: Mapping[int, History], repository: str | None
) -> float | None:
    """Begins the backups that are due, and sets the job's `backup_fault` and `backup_deadline`.

    Returns the seconds until it should be called again, or None if nothing is scheduled.
    """
    spec, job = state.spec, state.job
    is_scheduled = job.goal == "run" and any(each.schedule for each in spec.backups.values())
    tasks = [task for task in state.regular() if state.holds_volume(task)]
    running = {work.index for work in state.open_work() if work.kind == "backup"}
    # A job's first tasks may have no host yet.
    deadline = _deadline(spec, None, state.now, state.now) if is_scheduled else _NEVER
    for task in tasks if is_scheduled else ():
        history, placement = histories.get(task.index), state.placement_of(task)
        assert placement
        # A volume's id is the time when it was made, in milliseconds.
        made_at = placement.volume_id / 1000
        is_due = _due_after(spec, history.last if history else made_at) <= state.now
        if is_due and repository and task.index not in running:
            work = begin_backup(state, task, repository)
            if why := why_unable(state.hosts[work.host], VOLUME_BACKUP):
                give_up(state, work, why)
        deadline = min(deadline, _deadline(spec, history, made_at, state.now))
    job.backup_deadline = deadline if repository and deadline != _NEVER else None

    errors = {t.index: e for t in tasks if t.index in histories and (e := histories[t.index].error)}
    if spec.backups and job.goal == "run" and not repository:
        fault = why_no_repository(job.entitlement)
        if fault != job.backup_fault:
            state.note("backup.failed", fault)
    else:
        why = next(iter(errors.values()), "")
        fault = why and f"the last backup of {name_tasks(errors)} failed: {why}"
    job.backup_fault = fault
    if is_scheduled or (spec.backups and fault and not repository):
        return min(_due_after(spec, state.now) - state.now, _LONGEST_WAIT)
    return None


def why_no_repository(entitlement: str) -> str:
    return f"entitlement {entitlement} has no repository for backups: an admin must set `backups`"


def expired(
    spec: JobSpec, work: VolumeWork, backups: Sequence[VolumeWork], being_restored: Collection[str]
) -> list[VolumeWork]:
    """Those of the task's backups that are beyond `keep`. `backups` has the newest first."""
    if not spec.backups:
        return []
    keep = max(each.keep for each in spec.backups.values())
    own = [b for b in backups if (b.index, b.repository) == (work.index, work.repository)]
    return [each for each in own[keep:] if each.snapshot not in being_restored]
