"""What a region does for a global rollout, its own or another region's."""

from dataclasses import replace

from ..planning import region_status
from ..schemas.access import Caller
from ..schemas.errors import BadInput, Conflict
from ..schemas.job import JobSpec
from ..schemas.messages.regions import RegionRequest, RegionStatus
from ..schemas.messages.rollout import Revert, RolloutInput, Submission
from ..schemas.tables.jobs import Job, Receipt, Revision
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard.jobs import find_rollout, previous_revision, require_job, spec_of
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
    found = region_status.RegionalJob(
        job_summary(tx, caller, name, even_if_gone=True),
        job.goal == "run",
        _still_runs(tx, job, revision),
        *restarts_and_unhealthy(tx, name),
    )
    rollout = find_rollout(tx, name, rollout_id)
    revert = find_rollout(tx, name, rollout.reverted_by) if rollout else None
    status = region_status.judge(found, revision, rollout, revert)
    status.rollout = rollout_id
    return status
