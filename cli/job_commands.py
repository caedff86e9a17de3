"""`tw job`: the commands that change a job."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import job_progress as progress
from .common import Detach, JobName, Json, Timeout, client
from .dry_runs import DryRunOption, print_dry_run
from .output import note, plural, report, say
from .progress import Watched, wait_and_report

if TYPE_CHECKING:
    from ..schemas.views.jobs import JobSummary

app = typer.Typer()


def _report(
    reply: Any, said: str, watched: Watched | None, timeout: float | None, as_json: bool
) -> None:
    if watched is None:
        report(as_json, reply, said)
        return
    (note if as_json else say)(said)
    wait_and_report(watched, reply, as_json=as_json, timeout=timeout)


def _follow_job(
    job: "JobSummary",
    doing: str,
    verdict: progress.Verdict,
    detach: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    deleting = job.state in ("deleting", "deleted")
    watched = None if detach else progress.watch_job(job.name, verdict, deleting=deleting)
    _report(job, f"job {job.name}: {doing}", watched, timeout, as_json)


@app.command()
def scale(
    job: JobName,
    count: Annotated[int, typer.Argument(min=0, metavar="COUNT")],
    detach: Detach = False,
    timeout: Timeout = None,
    dry_run: DryRunOption = False,
    as_json: Json = False,
) -> None:
    """Set the number of tasks. Scaling in keeps volumes.

    Example: tw job scale web 12
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.scale(job, count))
        return
    reply = client().jobs.scale(job, count)
    verdict = progress.when_scaled(grows=count > sum(reply.task_states.values()))
    _follow_job(reply, f"scaling to {plural(count, 'task')}", verdict, detach, timeout, as_json)


@app.command()
def restart(
    job: JobName,
    task: Annotated[int | None, typer.Option(min=0, help="Only this task.")] = None,
    detach: Detach = False,
    timeout: Timeout = None,
    dry_run: DryRunOption = False,
    as_json: Json = False,
) -> None:
    """Restart tasks as the budget and the controller allow, or run a batch job again.

    Example: tw job restart web --task 3
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.restart(job, task))
        return
    doing = "restarting" if task is None else f"restarting task {task}"
    _follow_job(client().jobs.restart(job, task), doing, progress.when_up, detach, timeout, as_json)


@app.command()
def stop(
    job: JobName,
    detach: Detach = False,
    timeout: Timeout = None,
    dry_run: DryRunOption = False,
    as_json: Json = False,
) -> None:
    """Stop every task. The job and its volumes stay.

    Example: tw job stop web
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.stop(job))
        return
    reply = client().jobs.stop(job)
    _follow_job(reply, "stopping", progress.when_settled, detach, timeout, as_json)


@app.command()
def start(
    job: JobName, detach: Detach = False, timeout: Timeout = None, as_json: Json = False
) -> None:
    """Start a stopped job.

    Example: tw job start web
    """
    reply = client().jobs.start(job)
    rolling_out = reply.rollout is not None and reply.rollout.ended_at is None
    finished = sum(reply.task_states.get(state, 0) for state in ("succeeded", "failed"))
    if reply.schedule or (reply.type == "batch" and finished >= reply.count and not rolling_out):
        why = "runs on its schedule" if reply.schedule else "has finished"
        again = f"`tw job restart {job}` runs it now"
        report(as_json, reply, f"job {job} {why}, so nothing starts; {again}")
        return
    doing = "running already" if reply.state == "running" else "starting"
    _follow_job(reply, doing, progress.when_up, detach, timeout, as_json)


@app.command()
def revert(
    job: JobName,
    to: Annotated[
        int | None, typer.Option(min=1, metavar="REV", help="Default: the last good revision.")
    ] = None,
    detach: Detach = False,
    timeout: Timeout = None,
    dry_run: DryRunOption = False,
    as_json: Json = False,
) -> None:
    """Roll an earlier revision out again, as a new one.

    Example: tw job revert web --to 3
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.revert(job, to))
        return
    reply = client().jobs.revert(job, to)
    watched = None if detach else progress.watch_rollout(reply)
    _report(reply, f"job {job}: {progress.describe_submission(reply)}", watched, timeout, as_json)


@app.command()
def delete(
    job: JobName,
    volumes: Annotated[bool, typer.Option("--volumes", help="Delete its data too.")] = False,
    detach: Detach = False,
    timeout: Timeout = None,
    dry_run: DryRunOption = False,
    as_json: Json = False,
) -> None:
    """Stop a job and remove it. Its volumes are kept for a job of the same name.

    Example: tw job delete web --volumes
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.delete(job, volumes=volumes))
        return
    reply = client().jobs.delete(job, volumes=volumes)
    doing = "deleting it and its volumes" if volumes else "deleting"
    _follow_job(reply, doing, progress.when_recreated, detach, timeout, as_json)


@app.command()
def replace(
    job: JobName,
    task: Annotated[int, typer.Option(min=0, help="The task's index.")],
    discard_volume: Annotated[
        bool, typer.Option("--discard-volume", help="Allow deleting data that is not movable.")
    ] = False,
    detach: Detach = False,
    timeout: Timeout = None,
    dry_run: DryRunOption = False,
    as_json: Json = False,
) -> None:
    """Move a task to another host, where it starts with empty volumes.

    Example: tw job replace store --task 2 --discard-volume
    """
    if dry_run:
        print_dry_run(as_json, client().dry_run.replace(job, task, discard_volume=discard_volume))
        return
    reply = client().jobs.replace(job, task, discard_volume=discard_volume)
    _follow_job(reply, f"replacing task {task}", progress.when_up, detach, timeout, as_json)


@app.command()
def pause(job: JobName, as_json: Json = False) -> None:
    """Pause rollouts and restarts. Failover, maintenance and scaling continue.

    Example: tw job pause web
    """
    report(as_json, client().jobs.pause(job), f"job {job}: paused")


@app.command()
def resume(job: JobName, as_json: Json = False) -> None:
    """Resume a paused job's rollouts and restarts.

    Example: tw job resume web
    """
    report(as_json, client().jobs.resume(job), f"job {job}: resumed")


@app.command()
def promote(job: JobName, as_json: Json = False) -> None:
    """Let a rollout go past its canary.

    Example: tw job promote web
    """
    reply = client().jobs.promote(job)
    report(as_json, reply, f"job {job}: revision {reply.revision} is promoted")


@app.command()
def abort(job: JobName, as_json: Json = False) -> None:
    """Fail the rollout under way. With auto_revert it is then reverted.

    Example: tw job abort web
    """
    report(as_json, client().jobs.abort(job), f"job {job}: the rollout is aborted")


@app.command()
def approve(
    job: JobName,
    operations: Annotated[
        list[str] | None, typer.Argument(metavar="[OP]...", help="Default: all pending.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Approve operations in place of the job's controller. This is logged. The budget applies.

    Example: tw job approve store store.14
    """
    reply = client().jobs.approve(job, operations or ())
    said = f"job {job}: approved {plural(len(reply.operations), 'operation')}"
    now = client().jobs.summary(job)
    held = f"; waiting: {progress.waits_for(now)}" if now.state in ("paused", "canary") else ""
    report(as_json, reply, said + held)
