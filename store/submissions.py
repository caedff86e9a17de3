"""What `JobRollout` was started with, carried out once however often it is asked."""

from ..formats.documents import parse_job
from ..schemas.access import Caller
from ..schemas.errors import BadInput, NotFound
from ..schemas.job import JobSpec
from ..schemas.messages.rollout import SUBMITTED_CHANNEL, RolloutInput, Submission
from ..schemas.tables.jobs import Job, Receipt, Rollout
from . import admission
from .db.database import Transaction
from .rollouts import Origin, revert, submit
from .shard.jobs import require_job


def carry_out(tx: Transaction, origin: Origin, wish: RolloutInput) -> Submission:
    """A workflow's first step. Repeated, it gives the first answer and changes nothing."""
    row = {"request_id": origin.request_id, "workflow_id": origin.workflow_id}
    tx.insert("submissions", [row], "ON CONFLICT DO NOTHING")
    receipt = tx.get(Receipt, origin.request_id, lock=True)
    assert receipt is not None
    if receipt.result:
        return Submission.model_validate(receipt.result)
    if wish.spec is not None:
        submission = submit(tx, origin, parse_job(wish.spec), wish.if_revision)
    elif wish.revert:
        submission = revert(tx, origin, wish.revert)
    elif wish.resume:
        submission = _resume(tx, origin, wish.resume)
    else:
        raise BadInput('JobRollout takes one argument: {"spec": <the job as JSON>}')
    submission.workflow_id = origin.workflow_id
    receipt.result = submission.model_dump()
    tx.save(receipt)
    tx.notify(SUBMITTED_CHANNEL, [origin.workflow_id])
    return submission


def submitted_by(tx: Transaction, workflow_id: str) -> Submission | None:
    result = tx.value("SELECT result FROM submissions WHERE workflow_id = %(id)s", id=workflow_id)
    return Submission.model_validate(result) if result else None


def precheck(
    tx: Transaction, caller: Caller, spec: JobSpec | None, wish: RolloutInput
) -> tuple[str, str]:
    """Refuses early what the workflow would refuse. Returns the job's name and entitlement."""
    if spec is None:
        assert wish.revert is not None
        job = require_job(tx, caller, wish.revert.job)
        caller.require_manager(job.entitlement)
        return job.name, job.entitlement
    admission.admit(tx, caller, spec, tx.get(Job, spec.name))
    admission.secret_versions(tx, spec)
    return spec.name, spec.entitlement


def _resume(tx: Transaction, origin: Origin, rollout_id: int) -> Submission:
    rollout = tx.get(Rollout, rollout_id)
    if rollout is None:
        raise NotFound(f"there is no rollout {rollout_id}")
    require_job(tx, origin.caller, rollout.job, manage=True, even_if_gone=True)
    return Submission(job=rollout.job, revision=rollout.revision, rollout=rollout.id, changed=False)
