"""What a region does for a global rollout, its own or another region's."""

from dataclasses import replace

from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict
from ..schemas.messages.regions import RegionRequest, RegionStatus
from ..schemas.messages.rollout import Revert, RolloutInput, Submission
from ..schemas.tables.jobs import Job, Receipt, Revision, Rollout
from ..schemas.views.jobs import JobSummary
from ..store.db import Transaction
from ..store.shard.jobs import previous_revision, require_job, spec_of
from ..store.views.jobs import job_summary, restarts_and_unwell
from . import job_commands


def carry_out(tx: Transaction, bearer: Caller, request: RegionRequest) -> RegionStatus:
    caller = _acting_as(bearer, request)
    if request.spec is not None:
        if request.spec.get("name") != request.job:
            raise BadInput(f"the spec is not that of job {request.job}")
        done = _once(tx, caller, request, RolloutInput(spec=request.spec))
    elif request.revert_to:
        revert = Revert(job=request.job, to=request.revert_to)
        done = _once(tx, caller, request, RolloutInput(revert=revert))
    else:
        return _status(tx, caller, request.job, request.revision or 0, request.rollout)
    seen = _status(tx, caller, request.job, done.revision, done.rollout)
    seen.changed = done.changed
    seen.previous = previous_revision(tx, request.job, done.revision, done.rollout)
    return seen


def _acting_as(bearer: Caller, request: RegionRequest) -> Caller:
    """The lesser of the token's rights and the author's."""
    bearer.require_manager(request.entitlement)
    name = f"{request.author} via {bearer.name}" if bearer.token_id else request.author
    if request.by_admin:
        return replace(bearer, name=name)
    return replace(bearer, name=name, role="operator", entitlement=request.entitlement)


def _once(
    tx: Transaction, caller: Caller, request: RegionRequest, given: RolloutInput
) -> Submission:
    request_id = f"global/{request.entitlement}/{request.job}/{request.request_id}"
    if given.revert and tx.get(Receipt, request_id) is None:
        job = require_job(tx, caller, request.job, manage=True)
        if not _is_still(tx, job, request.revision or 0) or job.goal != "run":
            raise Conflict(f"job {job.name} has been changed there since, and is left as it is")
    return job_commands.submit(tx, job_commands.Origin(caller, request_id=request_id), given)


def _is_still(tx: Transaction, job: Job, revision: int) -> bool:
    """A later revision with the same spec only brings a secret's new value."""
    made = tx.get(Revision, (job.name, revision))
    return made is not None and (
        job.revision == revision or spec_of(tx, job).document() == made.spec
    )


def _status(
    tx: Transaction, caller: Caller, name: str, revision: int, rollout_id: int | None
) -> RegionStatus:
    job = require_job(tx, caller, name, even_if_gone=True)
    summary = job_summary(tx, caller, name, even_if_gone=True)
    restarts, unwell = restarts_and_unwell(tx, name)
    up = summary.healthy + summary.task_states.get("placed", 0)
    is_batch = job.type == "batch"
    seen = RegionStatus(
        revision=revision,
        rollout=rollout_id,
        state="rolled_out",
        count=job.count,
        healthy=up,
        missing=0 if is_batch else max(0, job.count - up),
        unwell=summary.task_states.get("failed", 0) if is_batch else unwell,
        restarts=restarts,
    )
    rollout = tx.get(Rollout, rollout_id) if rollout_id else None
    if rollout and rollout.job == name and rollout.state != "succeeded":
        _judge(tx, seen, rollout, summary)
    elif job.goal != "run":
        seen.state, seen.reason = "displaced", f"the job is {summary.state} there"
    elif not _is_still(tx, job, revision):
        seen.state, seen.reason = "displaced", f"revision {job.revision} was applied there"
    return seen


def _judge(tx: Transaction, seen: RegionStatus, rollout: Rollout, job: JobSummary) -> None:
    repair = tx.get(Rollout, rollout.reverted_by) if rollout.reverted_by else None
    seen.state, seen.reason = "rolling", rollout.reason
    if rollout.state == "superseded":
        seen.state = "displaced"
    elif repair and repair.ended_at:
        seen.state = "reverted"
        seen.reason += "; it was reverted" if repair.state == "succeeded" else "; so did its revert"
    elif repair or rollout.state == "reverting":
        seen.reason += "; reverting"
    elif rollout.state == "failed":
        seen.state = "failed"
    elif job.state == "canary":
        seen.reason = f"the canary is healthy; run `tw job promote {job.name}` in that region"
    elif job.paused:
        seen.reason = f"paused; run `tw job resume {job.name}` in that region"
    else:
        seen.reason = job.waiting
