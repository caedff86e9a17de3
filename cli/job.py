"""`tw job`: the commands that change nothing."""

from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Annotated

import typer

from . import output
from .common import JobName, Json, Limit, Search, Timeout, client, group
from .job_progress import waits_for, watch_job, when_done
from .progress import wait_and_report

if TYPE_CHECKING:
    from ..schemas.views.jobs import JobStatus, JobSummary, TaskView

app = group("Show and change jobs.")


@app.command("list")
def list_jobs(
    entitlement: Annotated[str | None, typer.Option(help="Only this entitlement's.")] = None,
    state: Annotated[str | None, typer.Option(help="Such as degraded or deploying.")] = None,
    type: Annotated[str | None, typer.Option(help="service, batch or system.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option("--label", "-l", metavar="NAME[=VALUE]", help="Only those with this label."),
    ] = None,
    waiting: Annotated[bool, typer.Option("--waiting", help="Only those that wait.")] = False,
    search: Search = None,
    deleted: Annotated[
        bool, typer.Option("--all", help="Also deleted jobs that keep volumes.")
    ] = False,
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """List jobs.

    Example: tw job list --state degraded
    """
    limit, most = output.rows_wanted(as_json, limit)
    jobs: Iterable[JobSummary] = client().jobs.list(
        entitlement=entitlement,
        state=state,
        type=type,
        labels=label or (),
        waiting=waiting,
        search=search,
        deleted=deleted,
        limit=limit,
    )
    columns = output.fields("name", "entitlement", "type", "state", "revision")
    columns["tasks"] = attrgetter("tally")
    if not as_json:
        jobs = list(jobs)
        columns |= output.fields("labels") if any(job.labels for job in jobs) else {}
    output.print_list(as_json, jobs, columns | {"waiting": waits_for}, "No jobs.", most)


@app.command()
def status(job: JobName, limit: Limit = None, as_json: Json = False) -> None:
    """Show a job's tasks, and what it waits for.

    Example: tw job status web
    """
    found = client().jobs.status(job, limit=limit or (None if as_json else output.TABLE_ROWS))
    if as_json:
        output.print_json(found)
        return
    output.print_fields(
        {
            "Job": f"{found.name} ({found.type}, entitlement {found.entitlement})",
            "Labels": found.labels,
            "State": f"{found.state}: {found.tally}",
            "Revision": found.revision,
            "Rollout": _rollout(found),
            "Schedule": found.schedule,
            "Next run": found.next_run,
            "Autoscale": found.autoscale and found.autoscale.reason,
            "Waiting": waits_for(found),
            "Since": found.waiting_since and f"{output.age(found.waiting_since)} ago",
            "Controller": found.controller_fault if found.controller_fault != found.waiting else "",
            "Backups": found.backup_fault,
        }
    )
    columns = output.fields("host", "state", "healthy", "revision", "address", "ports")
    columns |= output.fields("tries" if found.type == "batch" else "restarts")
    columns["up"] = _uptime
    last = {"exit": attrgetter("exit_code"), "reason": attrgetter("reason")}
    output.print_section(found.tasks, {"task": attrgetter("index")} | columns | last)
    _print_parts(found.tasks)
    columns = output.fields("kind", "cause", "task", "state", "reason")
    output.print_section(found.operations, {"operation": attrgetter("id")} | columns)
    if (total := sum(found.task_states.values())) > len(found.tasks):
        output.note(f"These are {len(found.tasks):,} of {total:,} tasks. Use --limit or --json.")


def _print_parts(tasks: "list[TaskView]") -> None:
    rows = [{"task": task.index} | dict(part) for task in tasks for part in task.parts]
    columns = {"task": "task", "part": "name", "kind": "kind", "state": "state"}
    columns |= {"restarts": "restarts", "exit": "exit_code", "reason": "reason"}
    output.print_section(rows, {heading: itemgetter(key) for heading, key in columns.items()})


def _uptime(task: "TaskView") -> str:
    is_up = task.state == "running" and task.condition != "silent"
    return output.age(task.started_at) if is_up and task.started_at else ""


def _rollout(job: "JobStatus") -> str:
    rollout = job.rollout
    if rollout is None:
        return ""
    what = "an automatic revert" if rollout.reverts else "a revert" if rollout.is_revert else ""
    progress = "" if rollout.ended_at else f"{rollout.updated:,}/{job.count:,} updated"
    if rollout.state == "waiting" or rollout.revision > job.revision:
        progress = f"revision {rollout.revision}"
    started = f"started {output.age(rollout.started_at)} ago by {rollout.author}"
    return ", ".join(filter(None, [rollout.state, what, progress, started, rollout.reason]))


@app.command()
def history(job: JobName, limit: Limit = None, as_json: Json = False) -> None:
    """List a job's revisions: who made each, when, and how it went.

    Example: tw job history web
    """
    columns = output.fields("revision", "created_at", "author", "outcome")
    columns["note"] = lambda entry: "; ".join(filter(None, [entry.note, entry.reason]))
    output.print_list(as_json, client().jobs.history(job, limit=limit), columns, "No revisions.")


@app.command()
def spec(
    job: JobName,
    revision: Annotated[int | None, typer.Option(min=1, help="Default: the current one.")] = None,
    as_json: Json = False,
) -> None:
    """Print a revision's spec, as a file that `tw apply` takes.

    Example: tw job spec web --revision 3 > web.yaml
    """
    jobs = client().jobs
    found = jobs.revision(job, revision or jobs.summary(job).revision)
    if found.stop_signal_from_image and not as_json:
        del found.spec["stop"]["signal"]  # Applying the file must not override the image's.
    document = {"kind": "job", "name": job} | found.spec
    if as_json:
        output.print_json(document)
    else:
        from ..formats.writing import as_yaml

        print(as_yaml([document]), end="")


@app.command()
def attempts(
    job: JobName,
    task: Annotated[int, typer.Option(min=0, help="The task's index.")],
    limit: Limit = None,
    as_json: Json = False,
) -> None:
    """List a task's runs, newest first. `tw logs --attempt` takes their numbers.

    Example: tw job attempts web --task 0
    """
    columns = {"attempt": attrgetter("generation")} | output.fields(
        "host", "revision", "state", "started_at", "restarts", "exit_code", "reason"
    )
    found = client().tasks.attempts(job, task, limit=limit)
    output.print_list(as_json, found, columns, "It has not run yet.")


@app.command()
def wait(job: JobName, timeout: Timeout = None, as_json: Json = False) -> None:
    """Wait until nothing is pending, and a batch job has finished.

    Exits with 1 if a batch task failed or the last rollout failed, even if it was reverted.

    Example: tw job wait backup --timeout 10m
    """
    wait_and_report(watch_job(job, when_done), None, as_json=as_json, timeout=timeout)
