"""`tw volume`."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import Detach, JobName, Json, Limit, Timeout, client, group
from .progress import Step, Watched, exit_unless, follow, wait_and_report

if TYPE_CHECKING:
    from ..schemas.views.volumes import BackupView, VolumeView, WorkView

app = group("List, move, back up and restore tasks' volumes.")

Task = Annotated[int, typer.Option(min=0, metavar="I", help="The task's index.")]
OnlyTask = Annotated[int | None, typer.Option("--task", min=0, metavar="I", help="Only this task.")]


@app.command("list")
def list_volumes(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Only this job's.")] = None,
    host: Annotated[str | None, typer.Option(help="Only those on this host.")] = None,
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """List volumes with their host, use and last backup, also those that no job uses.

    Example: tw volume list store
    """
    limit, most = output.rows_wanted(as_json, limit)
    columns = output.fields("job") | {"task": attrgetter("index"), "volume": attrgetter("name")}
    columns |= output.fields("host", "state")
    columns["used"] = lambda each: None if each.used is None else output.size(each.used)
    columns["size"] = lambda each: output.size(each.size) if each.size else None
    columns["backup"] = lambda each: each.last_backup and f"{output.age(each.last_backup)} ago"
    columns["note"] = _note
    found = client().volumes.list(job=job, host=host, limit=limit)
    output.print_list(as_json, found, columns, "No volumes.", most)


def _note(volume: "VolumeView") -> str:
    excess = f"{output.size(volume.excess)} over its size" if volume.excess else ""
    return "; ".join(filter(None, (excess, volume.note)))


@app.command()
def move(
    job: JobName,
    task: Task,
    to: Annotated[str, typer.Option(metavar="HOST", help="Where the task is to run.")],
    detach: Detach = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Move a task to another host with its data. It stops only to copy what has changed.

    Example: tw volume move store --task 0 --to host-4
    """
    _follow_one(client().volumes.move(job, task, to), detach, timeout, as_json)


@app.command()
def backup(
    job: JobName,
    task: OnlyTask = None,
    detach: Detach = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Back a job's volumes up now, while its tasks run.

    Example: tw volume backup store
    """
    begun = client().volumes.back_up(job, task)
    if detach:
        output.report(as_json, begun, f"began {output.plural(len(begun), 'backup')} of {job}")
        return
    watched = [_watched(work) for work in begun]
    succeeded = follow(watched, as_json=as_json, timeout=timeout)
    if as_json:
        output.print_json([w.last.result or work for w, work in zip(watched, begun, strict=True)])
    exit_unless(succeeded)


@app.command()
def backups(
    job: JobName, task: OnlyTask = None, limit: Limit = None, as_json: Json = False
) -> None:
    """List a job's backups, newest first.

    Example: tw volume backups store
    """
    limit, most = output.rows_wanted(as_json, limit)
    columns: dict[str, Callable[[BackupView], object]] = {"id": lambda each: each.id[:8]}
    columns["task"] = attrgetter("index")
    columns |= output.fields("created_at", "volumes", "consistency", "host")
    columns["size"] = lambda each: output.size(each.bytes)
    found = client().volumes.backups(job, task, limit=limit)
    output.print_list(as_json, found, columns, f"Job {job} has no backups.", most)


@app.command()
def restore(
    job: JobName,
    task: Task,
    backup: Annotated[
        str | None, typer.Option(metavar="ID", help="Default: the task's newest backup.")
    ] = None,
    detach: Detach = False,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Restart a task on a backup, on another host if its own is lost.

    What the backup replaces is kept until the task is healthy, and for a grace period after that.

    Example: tw volume restore store --task 0
    """
    _follow_one(client().volumes.restore(job, task, backup), detach, timeout, as_json)


def _follow_one(work: "WorkView", detach: bool, timeout: float | None, as_json: bool) -> None:
    if detach:
        output.report(as_json, work, f"began the {work.kind} of {work.job}/{work.index}")
    else:
        wait_and_report(_watched(work), work, as_json=as_json, timeout=timeout)


def _watched(work: "WorkView") -> Watched:
    return Watched(f"{work.job}/{work.index}", partial(_check, work.job, work.id))


def _check(job: str, work_id: int) -> Step:
    work = client().volumes.work(job, work_id)
    if (
        work.phase == "starting"
        and not work.waiting
        and client().jobs.summary(job).state == "stopped"
    ):
        return Step(f"restored; `tw job start {job}` starts it", True, result=work)
    return Step(_describe(work), work.succeeded, work.percent, 100, result=work)


def _describe(work: "WorkView") -> str:
    if work.succeeded is False:
        return f"the {work.kind} failed: {work.error}"
    if work.succeeded:
        done = {
            "move": f"moved from {work.host} to {work.to_host}",
            "restore": f"restored on {work.to_host} from backup {work.backup[:8]}",
            "backup": f"backed up as {work.backup[:8]}",
        }[work.kind]
        return f"{done}, but older backups remain: {work.error}" if work.error else done
    if work.error:
        return f"trying again after: {work.error}"
    if work.phase == "pruning":
        return "deleting older backups"
    if work.phase == "copying" and not work.ready:
        doing = {"move": "copying", "restore": "restoring", "backup": "backing up"}[work.kind]
        return f"{doing}: {output.size(work.bytes)}, {work.percent}%" if work.bytes else doing
    return work.waiting or "waits for its scheduler"
