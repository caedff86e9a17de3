"""The steps of `JobRollout`."""

import json
from collections.abc import Callable
from typing import Any, Concatenate

from pydantic import ValidationError
from temporalio import activity
from temporalio.common import RawValue

from ..planning import jobs as commands
from ..schemas.access import SYSTEM
from ..schemas.errors import BadInput, Conflict, NotFound
from ..schemas.messages import rollout as r
from ..schemas.messages.rollout import Progress
from ..schemas.settings import Settings
from ..schemas.tables.jobs import Job, Rollout
from ..store.db import Transaction
from ..store.directory import homes, tokens
from . import job_commands
from .context import Control, with_heartbeats
from .job_commands import Origin
from .steps import Arguments, Step, Value, Wait, condition

# Every change signals the workflow, so this only covers a signal that is lost.
_POLL = 300.0


def activities(control: Control) -> list[Callable[..., Any]]:
    @activity.defn(name=r.SUBMIT_ROLLOUT)
    async def submit(given: RawValue, start: r.SubmitRollout) -> r.Submission:
        def record(tx: Transaction) -> r.Submission:
            origin = Origin(
                tokens.caller_by_id(tx, start.caller), start.workflow_id, start.request_id
            )
            return job_commands.submit(tx, origin, _read_input(given))

        return await with_heartbeats(control.database.call(record))

    @activity.defn(name=r.STEER_ROLLOUT)
    async def steer(given: r.SteerRollout) -> bool:
        await with_heartbeats(control.database.call(_steer, given))
        return True

    return [submit, steer]


def _read_input(given: RawValue) -> r.RolloutInput:
    try:
        return r.RolloutInput.model_validate(json.loads(given.payload.data))
    except (ValidationError, ValueError, RecursionError):
        raise BadInput('JobRollout takes one argument: {"spec": <the job as JSON>}') from None


def _steer(tx: Transaction, given: r.SteerRollout) -> None:
    """A workflow's update must not touch a later rollout of the same job."""
    caller = tokens.caller_by_id(tx, given.caller)
    rollout = homes.of_rollout(tx, given.rollout).get(Rollout, given.rollout)
    if rollout is None:
        raise NotFound("the rollout's job has been deleted")
    job = job_commands.lock(tx, caller, rollout.job)
    command = {"pause": commands.pause, "resume": commands.resume, "promote": commands.promote}
    if rollout.id == job.queued_id:
        if given.action == "promote":
            raise Conflict("this rollout has not begun")
        command["abort"] = commands.abort_queued
    elif job.rollout_id not in (rollout.id, rollout.reverted_by) or job.rollout_id is None:
        raise Conflict("this rollout has been superseded")
    job_commands.run(tx, caller, rollout.job, command.get(given.action, commands.abort))


def rollout_step(
    function: Callable[Concatenate[Transaction, Settings, str, Arguments], Value | Wait],
) -> Step[Arguments, Value]:
    """A step whose key is a rollout's id. It runs in the store of that rollout's job."""
    return Step(function, is_last=_has_ended, home=lambda tx, key: homes.of_rollout(tx, int(key)))


def _has_ended(value: object) -> bool:
    """Any step may find that the rollout has ended. Only `begin_revert` returns no `Progress`."""
    return not isinstance(value, Progress) or value.state in ("succeeded", "failed", "superseded")


def _follow(tx: Transaction, key: str, is_done: Callable[[Rollout], bool]) -> Progress | Wait:
    """Waits while the rollout is open and not `is_done`."""
    rollout = tx.get(Rollout, int(key))
    job = tx.get(Job, rollout.job) if rollout else None
    if rollout is None or job is None:
        return Progress(job="", revision=0, state="superseded", reason="the job was deleted")
    is_open = rollout.state in ("waiting", "running", "canary")
    progress = Progress(
        job=job.name,
        revision=rollout.revision,
        rollout=rollout.id,
        state="paused" if job.paused and is_open else rollout.state,
        updated=rollout.updated,
        count=job.count,
        reason=rollout.reason or (job.waiting if is_open else ""),
    )
    if not is_open or is_done(rollout):
        return progress
    summary = f"{progress.updated} of {progress.count} updated" * (rollout.state != "waiting")
    return Wait("; ".join(filter(None, (summary, progress.reason))), _POLL, progress)


@condition
@rollout_step
def earlier_jobs_are_ready(tx: Transaction, settings: Settings, key: str) -> Progress | Wait:
    """Begins the rollout once the jobs in its `after` are ready, and fails it if one has failed."""
    rollout = tx.get(Rollout, int(key))
    if rollout and rollout.state == "waiting":
        job_commands.begin_queued(tx, rollout.job, rollout.id)
    return _follow(tx, key, lambda rollout: rollout.state != "waiting")


@condition
@rollout_step
def canary_is_healthy(tx: Transaction, settings: Settings, key: str) -> Progress | Wait:
    return _follow(tx, key, lambda rollout: rollout.state == "canary" or rollout.promoted)


@condition
@rollout_step
def promoted(tx: Transaction, settings: Settings, key: str) -> Progress | Wait:
    return _follow(tx, key, lambda rollout: rollout.promoted)


@condition
@rollout_step
def all_tasks_updated(tx: Transaction, settings: Settings, key: str) -> Progress | Wait:
    return _follow(tx, key, lambda rollout: False)


@rollout_step
def begin_revert(tx: Transaction, settings: Settings, key: str) -> int | None:
    """Returns the id of the rollout that reverts this one, or None if there is to be no revert."""
    rollout = tx.get(Rollout, int(key))
    if rollout and rollout.state == "reverting":
        state = job_commands.load(tx, SYSTEM, rollout.job, even_if_gone=True)
        context = job_commands.context_for(tx, Origin(SYSTEM, rollout.workflow_id), state)
        job_commands.commit(tx, commands.revert_automatically(state, context, rollout.id))
        rollout = tx.get(Rollout, rollout.id)
    return rollout.reverted_by if rollout else None
