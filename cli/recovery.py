"""`tw recovery` and `tw stray`."""

from contextlib import closing
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated

import typer

from ..schemas.errors import BadInput
from . import output
from .common import Json, Limit, client, database_url, group

if TYPE_CHECKING:
    from ..schemas.views.recovery import Decided

app = group("Reconcile a restored database with what runs on the hosts.")
stray_app = group("Adopt or stop strays: running tasks that the database has no record of.")

Job = Annotated[str | None, typer.Argument(metavar="[JOB]", help="Only this job's.")]
Task = Annotated[int | None, typer.Option(min=0, metavar="I", help="Only this task of the job.")]
Host = Annotated[str | None, typer.Option(help="Only those on this host.")]
All = Annotated[bool, typer.Option("--all", help="Every stray.")]


@app.command()
def status(as_json: Json = False) -> None:
    """Show whether the region is paused after a restore, and why.

    Example: tw recovery status
    """
    found = client().recovery.status()
    if as_json:
        output.print_json(found)
        return
    if found.paused:
        output.say(f"The region is paused: {found.reason or 'its database was restored'}.")
        for concern in found.concerns:
            output.say(f"  - {concern}")
        output.say("Cancel what should not happen, then run `tw recovery finish`.")
    else:
        output.say("The region is not paused.")
    if found.strays:
        output.say(
            f"{output.plural(found.strays, 'stray')} (`tw stray list`): their jobs wait, "
            "and so does any drain, profile switch or recall of their hosts."
        )


@app.command()
def finish(as_json: Json = False) -> None:
    """End the pause. Any changes that `tw recovery status` still lists then go ahead.

    Example: tw recovery finish
    """
    output.report(as_json, client().recovery.finish(), "the region is no longer paused")


@app.command()
def begin(as_json: Json = False) -> None:
    """Pause the region after a restore from files or a snapshot, before starting its servers.

    A restore from a dump is detected automatically, and does not need this.

    Example: TW_DATABASE_URL=postgresql://tw@db/tw tw recovery begin
    """
    from ..schemas.access import SYSTEM
    from ..store.db import Database, migrate
    from ..store.shard import restore
    from ..workers.settings import read_shard_databases

    with closing(Database(database_url(), 1, read_shard_databases())) as database:
        migrate.require_current(database)
        reason = "an operator said that the database was restored"
        database.run(restore.begin, reason, certain=True, author="tw recovery begin")
        output.report(as_json, database.run(restore.status, SYSTEM), "the region is paused")


@stray_app.command("list")
def list_strays(
    job: Job = None, host: Host = None, limit: Limit = None, as_json: Json = False
) -> None:
    """List strays.

    Example: tw stray list --host host-3
    """
    limit, most = output.rows_wanted(as_json, limit)
    columns = output.fields("job") | {"task": attrgetter("index")}
    columns |= output.fields("host", "state", "healthy", "pid", "found_at", "note")
    strays = client().recovery.strays(job=job, host=host, limit=limit)
    output.print_list(as_json, strays, columns, "No strays.", most)


@stray_app.command()
def adopt(
    job: Job = None, task: Task = None, host: Host = None, every: All = False, as_json: Json = False
) -> None:
    """Record strays as their jobs' tasks, with the specs that they run. Nothing restarts.

    Example: tw stray adopt --all
    """
    _require_choice(job, host, every)
    _report(as_json, "adopted", client().recovery.adopt(job, task, host=host, all=every))


@stray_app.command()
def stop(
    job: Job = None, task: Task = None, host: Host = None, every: All = False, as_json: Json = False
) -> None:
    """Stop strays, all at once and without asking a controller. Their volumes stay.

    Example: tw stray stop web --task 3
    """
    _require_choice(job, host, every)
    _report(as_json, "stopping", client().recovery.stop(job, task, host=host, all=every))


def _require_choice(job: str | None, host: str | None, every: bool) -> None:
    if not (job or host or every):
        raise BadInput("name a job, or give --host or --all")


def _report(as_json: bool, verb: str, decided: "Decided") -> None:
    rest = f"; {decided.undecided:,} still undecided" if decided.undecided else ""
    output.report(as_json, decided, f"{verb} {output.plural(decided.strays, 'stray')}{rest}")
