"""Actions on a job. At each URL, GET asks to confirm and POST acts."""

from typing import Annotated, NamedTuple

from fastapi import Form, Query, Response

from ...activities import dry_runs, job_commands
from ...planning import jobs as commands
from ...planning.jobs.model import Command
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict, NotFound
from ...schemas.messages.rollout import Revert, RolloutInput
from ...store.db import Transaction
from ...store.shard.jobs import last_rolled_out, require_job
from ...store.views import job_shape, rollouts
from ...store.views.jobs import job_summary
from ..api.common import NamePath
from ..rollouts import start_rollout
from .diffs import spec_diff
from .forms import FormAgain
from .visit import Visit, VisitDep, go_to, page_router

router = page_router("/jobs/{name}/actions")

_MOST_APPROVED = 200
_MOST_DIGITS = 10
# The job's revision when the confirmation page was shown.
_Seen = Annotated[int, Form(ge=0, lt=2**63)]


class _Command(NamedTuple):
    run: Command[[], None]
    question: str
    effect: str
    risky: bool = False
    # The page lists what becomes of each task.
    previewed: bool = False


_COMMANDS = {
    "pause": _Command(
        commands.pause,
        "Pause {job}?",
        "Rollouts and restarts wait until it is resumed. Failover, maintenance and scaling do not.",
    ),
    "resume": _Command(
        commands.resume, "Resume {job}?", "Rollouts and restarts continue, within the budget."
    ),
    "stop": _Command(
        commands.stop, "Stop {job}?", "The job and its volumes stay.", risky=True, previewed=True
    ),
    "start": _Command(commands.start, "Start {job}?", "Its tasks start again.", previewed=True),
    "promote": _Command(
        commands.promote,
        "Promote revision {revision} of {job}?",
        "It is rolled out to the remaining tasks, within the budget.",
    ),
    "abort": _Command(
        commands.abort,
        "Abort revision {revision} of {job}?",
        "Its rollout fails, and is reverted if the job has auto_revert.",
        risky=True,
    ),
}


async def _managed_revision(visit: Visit, name: str) -> int:
    job = await visit.read(require_job, name)
    visit.caller.require_manager(job.entitlement)
    return job.revision


def _command(verb: str) -> _Command:
    if verb not in _COMMANDS:
        raise NotFound(f"there is no action {verb}")
    return _COMMANDS[verb]


def _require_unchanged(tx: Transaction, caller: Caller, name: str, seen: int) -> None:
    now = require_job(tx, caller, name, manage=True).revision
    if now != seen:
        raise Conflict(f"job {name} went from revision {seen} to {now} since you were asked")


@router.get("/revert")
async def ask_revert(
    visit: VisitDep, name: NamePath, to: Annotated[int | None, Query(ge=1, lt=2**63)] = None
) -> Response:
    revision = await _managed_revision(visit, name)
    to = to or await visit.read(lambda tx, _: last_rolled_out(tx, name, revision))
    found = await visit.change(dry_runs.revert, Revert(job=name, to=to))
    assert to is not None
    present, target = [await visit.read(rollouts.get_revision, name, n) for n in (revision, to)]
    # A revert may keep the job's size, whatever the two specs say.
    count = (await visit.read(require_job, name)).count
    present.spec["count"] = count
    target.spec["count"] = next((c.after for c in found.changes if c.path == "count"), count)
    return visit.confirm(
        question=f"Revert {name} to revision {to}?",
        effect="That spec is rolled out as a new revision, through the controller and the budget.",
        verb="revert",
        risky=True,
        back=f"/jobs/{name}",
        fields={"revision": revision, "to": to},
        dry_run=found,
        diff=spec_diff(present, target),
    )


@router.post("/revert")
async def revert(
    visit: VisitDep, name: NamePath, revision: _Seen, to: Annotated[int, Form(ge=1, lt=2**63)]
) -> Response:
    await visit.change(_require_unchanged, name, revision)
    rollout = RolloutInput(revert=Revert(job=name, to=to), if_revision=revision)
    await start_rollout(visit.services, visit.caller, rollout)
    return go_to(f"/jobs/{name}")


@router.get("/approve")
async def ask_approve(visit: VisitDep, name: NamePath) -> Response:
    await _managed_revision(visit, name)
    waiting = await visit.read(job_shape.awaiting_approval, name, _MOST_APPROVED)
    if not waiting:
        raise Conflict(f"job {name} has nothing that waits for approval")
    return visit.confirm(
        question=f"Override the controller of {name}?",
        effect="The ticked operations go ahead without the application's consent, in your name. "
        "The job's budget still applies.",
        verb="approve",
        risky=True,
        back=f"/jobs/{name}",
        operations=waiting,
    )


@router.post("/approve")
async def approve(
    visit: VisitDep, name: NamePath, operation: Annotated[list[str] | None, Form()] = None
) -> Response:
    # The store would read an empty list as "approve all".
    if not operation:
        raise BadInput("no operation was ticked, so none was approved")
    await visit.change(job_commands.run, name, commands.approve, operation)
    return go_to(f"/jobs/{name}")


@router.get("/scale")
async def ask_scale(visit: VisitDep, name: NamePath, count: str = "") -> Response:
    await _managed_revision(visit, name)
    count = count or str((await visit.read(require_job, name)).count)
    found = None
    if count.isdecimal() and len(count) < _MOST_DIGITS:
        found = await visit.try_out(dry_runs.job_command, name, commands.scale, int(count))
    return visit.confirm(
        question=f"Scale {name}?",
        effect="Scaling in keeps volumes. Applying the job's file again sets its count back.",
        verb="scale",
        risky=False,
        back=f"/jobs/{name}",
        count=count,
        fields={"previewed": count},
        dry_run=found,
    )


@router.post("/scale")
async def scale(
    visit: VisitDep,
    name: NamePath,
    count: Annotated[int, Form(ge=0, lt=2**31)],
    previewed: Annotated[str, Form()] = "",
) -> Response:
    if str(count) != previewed:
        return FormAgain(await visit.request.form())
    await visit.change(job_commands.run, name, commands.scale, count)
    return go_to(f"/jobs/{name}")


@router.get("/delete")
async def ask_delete(visit: VisitDep, name: NamePath, volumes: bool = False) -> Response:
    await _managed_revision(visit, name)
    return visit.confirm(
        question=f"Delete {name}?",
        effect="It is stopped and removed. Volumes that are kept go to the next job of its name.",
        verb="delete",
        risky=True,
        back=f"/jobs/{name}",
        volumes=volumes,
        fields={"previewed": volumes},
        dry_run=await visit.change(dry_runs.job_command, name, commands.delete, volumes),
    )


@router.post("/delete")
async def delete(
    visit: VisitDep,
    name: NamePath,
    volumes: Annotated[bool, Form()] = False,
    previewed: Annotated[bool, Form()] = False,
) -> Response:
    if volumes != previewed:
        return FormAgain(await visit.request.form())
    await visit.change(job_commands.run, name, commands.delete, volumes)
    return go_to("/jobs")


@router.get("/{verb}")
async def ask(visit: VisitDep, name: NamePath, verb: str) -> Response:
    command, revision = _command(verb), await _managed_revision(visit, name)
    # A rollout that waits for other jobs has a revision that is not the job's yet.
    rollout = (await visit.read(job_summary, name)).rollout
    return visit.confirm(
        question=command.question.format(
            job=name, revision=rollout.revision if rollout else revision
        ),
        effect=command.effect,
        verb=verb,
        risky=command.risky,
        back=f"/jobs/{name}",
        fields={"revision": revision},
        dry_run=command.previewed and await visit.change(dry_runs.job_command, name, command.run),
    )


@router.post("/{verb}")
async def act(visit: VisitDep, name: NamePath, verb: str, revision: _Seen) -> Response:
    def if_unchanged(tx: Transaction, caller: Caller) -> None:
        # Pausing is safe even if a new revision was applied in the meantime.
        if verb != "pause":
            _require_unchanged(tx, caller, name, revision)
        job_commands.run(tx, caller, name, _command(verb).run)

    await visit.change(if_unchanged)
    return go_to(f"/jobs/{name}")
