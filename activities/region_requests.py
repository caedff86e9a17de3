"""What a region does for a global rollout, its own or another region's."""

from dataclasses import replace

from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict
from ..schemas.job import JobSpec
from ..schemas.messages.regions import RegionRequest, RegionStatus
from ..schemas.messages.rollout import Revert, RolloutInput, Submission
from ..schemas.tables.jobs import Job, Receipt, Revision, Rollout
from ..schemas.views.jobs import JobSummary
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard.jobs import previous_revision, require_job, spec_of
from ..store.views.jobs import job_summary, restarts_and_unhealthy
from . import job_commands


def carry_out(tx: Transaction, bearer: Caller, request: RegionRequest) -> RegionStatus:
    caller = _acting_as(bearer, request)
    tx = homes.of_entitlement(tx, request.entitlement)
    if request.spec is not None:
        if request.spec.get("name") != request.job:
            raise BadInput(f"the spec is not that of job {request.job}")
        done = _once(tx, caller, request, RolloutInput(spec=request.spec))
    elif request.revert_to:
        revert = Revert(job=request.job, to=request.revert_to)
        done = _once(tx, caller, request, RolloutInput(revert=revert))
    else:
        return _status(tx, caller, request.job, request.revision or 0, request.rollout)
    status = _status(tx, caller, request.job, done.revision, done.rollout)
    status.changed = done.changed
    status.previous = previous_revision(tx, request.job, done.revision, done.rollout)
    return status


def _acting_as(bearer: Caller, request: RegionRequest) -> Caller:
    """The caller gets only the rights that both the token and the rollout's author have."""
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
        if not _still_runs(tx, job, request.revision or 0) or job.goal != "run":
            raise Conflict(f"job {job.name} has been changed there since, and is left as it is")
    return job_commands.submit(tx, job_commands.Origin(caller, request_id=request_id), given)


def _still_runs(tx: Transaction, job: Job, revision: int) -> bool:
    """A later revision with the same spec counts too, since it only has newer secrets."""
    made = tx.get(Revision, (job.name, revision))
    return made is not None and (
        job.revision == revision or spec_of(tx, job) == JobSpec.model_validate(made.spec)
    )


def _status(
    tx: Transaction, caller: Caller, name: str, revision: int, rollout_id: int | None
) -> RegionStatus:
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name, even_if_gone=True)
    summary = job_summary(tx, caller, name, even_if_gone=True)
    restarts, unhealthy = restarts_and_unhealthy(tx, name)
    up = summary.healthy + summary.task_states.get("placed", 0)
    is_batch = job.type == "batch"
    status = RegionStatus(
        revision=revision,
        rollout=rollout_id,
        state="rolled_out",
        count=job.count,
        healthy=up,
        missing=0 if is_batch else max(0, job.count - up),
        unwell=summary.task_states.get("failed", 0) if is_batch else unhealthy,
        restarts=restarts,
    )
    rollout = tx.get(Rollout, rollout_id) if rollout_id else None
    if rollout and rollout.job == name and rollout.state != "succeeded":
        _describe_rollout(tx, status, rollout, summary)
    elif job.goal != "run":
        status.state, status.reason = "displaced", f"the job is {summary.state} there"
    elif not _still_runs(tx, job, revision):
        status.state, status.reason = "displaced", f"revision {job.revision} was applied there"
    return status


def _describe_rollout(
    tx: Transaction, status: RegionStatus, rollout: Rollout, job: JobSummary
) -> None:
    revert = tx.get(Rollout, rollout.reverted_by) if rollout.reverted_by else None
    status.state, status.reason = "rolling", rollout.reason
    if rollout.state == "superseded":
        status.state = "displaced"
    elif revert and revert.ended_at:
        status.state = "reverted"
        status.reason += (
            "; it was reverted" if revert.state == "succeeded" else "; its revert failed"
        )
    elif revert or rollout.state == "reverting":
        status.reason += "; reverting"
    elif rollout.state == "failed":
        status.state = "failed"
    elif job.state == "canary":
        status.reason = f"the canary is healthy; run `tw job promote {job.name}` in that region"
    elif job.paused:
        status.reason = f"paused; run `tw job resume {job.name}` in that region"
    else:
        status.reason = job.waiting
