"""When a job's backups are due or overdue, and which of them are no longer kept."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from ...schemas.cron import next_run
from ...schemas.job import JobSpec
from ..gate.state import JobState, name_tasks
from ..records import Task, VolumeWork

# A backup is overdue once the next one is due too, or else after this long.
_OVERDUE_AFTER = 6 * 3600.0
_NEVER = float("inf")
# A task may be added at any time, so the schedule is checked at least this often.
_LONGEST_WAIT = 3600.0


@dataclass(frozen=True)
class History:
    """When one task's backups began."""

    first: float
    last: float
    last_good: float | None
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


def _overdue_at(spec: JobSpec, history: History) -> float:
    due = _due_after(spec, history.last_good) if history.last_good else history.first
    return due if due == _NEVER else min(_due_after(spec, due), due + _OVERDUE_AFTER)


def keep_schedule(
    state: JobState, histories: Mapping[int, History], repository: str | None
) -> float | None:
    """Begins the backups that are due, and says in the job what is wrong with its backups.

    Returns the seconds until it should be called again, or None if nothing is scheduled.
    """
    spec, job = state.spec, state.job
    is_scheduled = job.goal == "run" and any(each.schedule for each in spec.backups.values())
    tasks = [task for task in state.tasks.values() if state.holds_volume(task)]
    running = {work.index for work in state.open_work() if work.kind == "backup"}
    overdue, moments = [], [_due_after(spec, state.now), state.now + _LONGEST_WAIT]
    for task in tasks if is_scheduled and repository else ():
        if task.role != "regular":
            continue
        history, placement = histories.get(task.index), state.placement_of(task)
        assert placement and repository
        # A volume's id is the time when it was made, in milliseconds.
        last = history.last if history else placement.volume_id / 1000
        if _due_after(spec, last) <= state.now and task.index not in running:
            begin_backup(state, task, repository)
        elif history and (late := _overdue_at(spec, history)) > state.now:
            moments.append(late)
        if history and _overdue_at(spec, history) <= state.now:
            overdue.append(task.index)

    errors = {t.index: e for t in tasks if t.index in histories and (e := histories[t.index].error)}
    lateness = f"the backup of {name_tasks(overdue)} is overdue" if overdue else ""
    if spec.backups and not repository:
        faults = [why_no_repository(job.entitlement)]
        if faults[0] != job.backup_fault:
            state.note("backup.failed", faults[0])
    else:
        why = next(iter(errors.values()), "")
        faults = [lateness, why and f"the last backup of {name_tasks(errors)} failed: {why}"]
    if lateness and not job.backup_fault.startswith(lateness):
        state.note("backup.overdue", lateness)
    job.backup_fault = "; ".join(filter(None, faults))
    return min(moments) - state.now if is_scheduled else None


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
