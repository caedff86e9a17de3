"""What users ask of a volume. Each command returns the ids of the work that it has begun."""

from collections.abc import Sequence

from ...schemas.errors import BadInput, Conflict, NotFound
from ...schemas.features import VOLUME_BACKUP, VOLUME_COPY
from ..gate.state import JobState
from ..jobs.model import Context, announce, command
from ..records import Host, Task, VolumeWork
from .actions import why_unable
from .backups import begin_backup


def _require_volume(state: JobState, index: int) -> Task:
    name, task = state.job.name, state.tasks.get(index)
    if not state.spec.volumes:
        raise Conflict(f"job {name} has no volumes")
    if state.job.goal == "delete":
        raise Conflict(f"job {name} is being deleted")
    if task is None:
        raise NotFound(f"job {name} has no task {index}")
    if not state.holds_volume(task):
        raise Conflict(f"task {index} of job {name} has no host yet, and so no volume")
    return task


def _require_idle(state: JobState, task: Task, verb: str) -> None:
    name, op = state.job.name, state.operations.get(task.index)
    if state.spec.type != "service":
        raise BadInput(f"job {name} is a {state.spec.type} job: only a service can {verb} a volume")
    if work := state.filling_work(task):
        raise Conflict(f"a {work.kind} of {work.subject} is under way; see `tw volume list`")
    if task.discards_volume or (op and op.state in ("stopping", "left")):
        raise Conflict(f"task {task.index} of job {name} is being stopped; try again afterwards")


def _require_feature(host: Host, feature: str) -> None:
    if why := why_unable(host, feature):
        raise Conflict(why)


@command
def move(state: JobState, context: Context, index: int, to: Host) -> list[int]:
    task, name = _require_volume(state, index), state.job.name
    _require_idle(state, task, "move")
    source = state.hosts[task.host or ""]
    if task.role != "regular":
        raise Conflict(f"task {index} of job {name} is stopped. A volume moves only with its task")
    if to.name == source.name:
        raise Conflict(f"task {index} of job {name} is on {to.name} already")
    if source.lost:
        restore = f"tw volume restore {name} --task {index}"
        raise Conflict(f"{source.name} is lost. To go on from a backup, run `{restore}`")
    if to.closed:
        raise Conflict(f"{to.name} takes no new task: it is {to.closed}")
    for host in (source, to):
        _require_feature(host, VOLUME_COPY)
    work = state.new_work(task, "move", to_host=to.name, author=context.caller.name)
    announce(state, context, "volume.moving", f"asked to move {work.subject} to {to.name}")
    return [work.id]


@command
def back_up(state: JobState, context: Context, index: int | None, repository: str) -> list[int]:
    """Of one task, or of every task that has a volume."""
    indexes = [each.index for each in state.tasks.values() if state.holds_volume(each)]
    tasks = [
        _require_volume(state, each) for each in (indexes or [0] if index is None else [index])
    ]
    for task in tasks:
        _require_feature(state.hosts[task.host or ""], VOLUME_BACKUP)
    # One that is under way may have read its files already, so it cannot stand in for a new one.
    return [begin_backup(state, task, repository, context.caller.name).id for task in tasks]


@command
def restore(
    state: JobState, context: Context, index: int, wanted: str | None, backups: Sequence[VolumeWork]
) -> list[int]:
    """`backups` are the job's, newest first. `wanted` is the start of an id, of any task's."""
    task = _require_volume(state, index)
    _require_idle(state, task, "restore")
    backup, host = _choose(state.job.name, index, wanted, backups), state.hosts[task.host or ""]
    if host.lost and task.role != "regular":
        raise Conflict(f"{host.name} is lost, and a stopped task is given no other host: start it")
    if not host.lost:
        _require_feature(host, VOLUME_BACKUP)
        if drain := host.active_drain:
            raise Conflict(f"{drain.owner} is draining {host.name}; try again afterwards")
    work = state.new_work(
        task, "restore", to_host=None if host.lost else host.name, author=context.caller.name
    )
    work.snapshot, work.repository = backup.snapshot, backup.repository
    work.volumes = backup.volumes
    what = f"asked to restore {work.subject} from backup {backup.snapshot[:8]}"
    announce(state, context, "volume.restoring", what)
    return [work.id]


def _choose(job: str, index: int, wanted: str | None, backups: Sequence[VolumeWork]) -> VolumeWork:
    listing = f"`tw volume backups {job}` lists them"
    if wanted is None:
        found = [each for each in backups if each.index == index][:1]
    else:
        found = [each for each in backups if wanted and each.snapshot.startswith(wanted)]
    if len(found) > 1:
        raise BadInput(f"more than one backup of job {job} has an id that begins {wanted}")
    if not found:
        what = f"of task {index}" if wanted is None else wanted
        raise NotFound(f"job {job} has no backup {what}; {listing}")
    return found[0]
