"""Beginning and ending rollouts. The gate does the rolling."""

import uuid
from dataclasses import dataclass, field

from ..schemas.access import Caller
from ..schemas.errors import Conflict, Forbidden
from ..schemas.job import JobSpec
from ..schemas.messages.rollout import Revert, Submission
from ..schemas.names import rollout_prefix
from ..schemas.references import references
from ..schemas.tables.jobs import Job, Revision, Rollout
from . import admission
from .db import outbox
from .db.database import Transaction
from .revisions import add_revision, is_same
from .shard.jobs import commit_change, next_generation, require_job, require_revision, spec_of

OPEN_STATES = ("running", "canary", "reverting")
# The tables that hold a job's past.
_PAST = (
    "revisions",
    "rollouts",
    "tasks",
    "attempts",
    "operations",
    "whole_requests",
    "pushed_values",
    "demand_slots",
    "autoscalers",
    "scaling_points",
    "cron_firings",
)


@dataclass(frozen=True)
class Origin:
    """Who asks, and through which workflow."""

    caller: Caller
    workflow_id: str = ""
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def require_prefix(self, entitlement: str) -> None:
        prefix = rollout_prefix(entitlement)
        if self.workflow_id and not self.workflow_id.startswith(prefix):
            raise Forbidden(
                f"a rollout in entitlement {entitlement} needs an id that begins {prefix}"
            )


def submit(
    tx: Transaction, origin: Origin, spec: JobSpec, if_revision: int | None = None
) -> Submission:
    origin.caller.require_manager(spec.entitlement)
    origin.require_prefix(spec.entitlement)
    tx.insert(
        "jobs", [{"name": spec.name, "entitlement": spec.entitlement}], "ON CONFLICT DO NOTHING"
    )
    job = tx.get(Job, spec.name, lock=True)
    assert job is not None
    admission.admit(tx, origin.caller, spec, job)
    if admission.is_forgotten(tx, job):
        _forget(tx, job)
    present = 0 if job.gone else job.revision
    if if_revision not in (None, present):
        raise Conflict(f"job {job.name} is at revision {present}, not {if_revision}: plan again")
    secrets = admission.secret_versions(tx, spec)
    if not present or not is_same(require_revision(tx, job.name, present), spec, secrets):
        job.count = count_after_apply(job, spec)
        return _begin(tx, origin, job, add_revision(tx, origin.caller, job, spec, secrets))

    rollout = tx.get(Rollout, job.rollout_id)
    rescaled = job.count != count_after_apply(job, spec)
    if job.goal == "run" and (rescaled or (rollout and rollout.state in ("failed", "superseded"))):
        job.count = count_after_apply(job, spec)
        return _begin(tx, origin, job, require_revision(tx, job.name, present))
    return Submission(
        job=job.name,
        revision=present,
        rollout=rollout.id if rollout and rollout.state in OPEN_STATES else None,
        changed=False,
        note=f"it is stopped; `tw job start {job.name}` starts it" if job.goal == "stop" else "",
    )


def count_after_apply(job: Job | None, spec: JobSpec) -> int:
    exists = job is not None and job.revision > 0 and not job.gone
    if spec.type == "system":
        return job.count if job and exists else 0
    if spec.autoscale is None:
        return spec.count
    count = job.count if job and exists else spec.count
    return min(max(count, spec.autoscale.min), spec.autoscale.max)


def _begin(
    tx: Transaction, origin: Origin, job: Job, revision: Revision, *, is_revert: bool = False
) -> Submission:
    spec = JobSpec.model_validate(revision.spec)
    supersede(tx, job, f"revision {revision.number} was applied")
    if spec.type == "batch":
        _restart_batch(tx, job, spec, revision)
    own_id = f"{rollout_prefix(spec.entitlement)}{job.name}/{origin.request_id}"
    rollout = tx.save(
        Rollout(
            job=job.name,
            revision=revision.number,
            workflow_id=origin.workflow_id or own_id,
            author=origin.caller.name,
            is_revert=is_revert,
        )
    )
    job.revision, job.rollout_id = revision.number, rollout.id
    job.entitlement, job.type = spec.entitlement, spec.type
    job.goal, job.gone, job.delete_volumes = "run", False, False
    job.paused = job.paused and not is_revert
    job.refers_to = sorted(references(spec).jobs | set(job.refers_to))
    what = revision.note or f"applied revision {revision.number}"
    commit_change(tx, job, origin.caller.name, "rollout.started", what)
    # Without a workflow of its own yet, the rollout gets one at once.
    tx.wake("rollout", str(rollout.id), after=outbox.PATIENCE if origin.workflow_id else 0)
    note = f"it is paused; `tw job resume {job.name}` lets it roll" if job.paused else ""
    return Submission(
        job=job.name, revision=revision.number, rollout=rollout.id, changed=True, note=note
    )


def _restart_batch(tx: Transaction, job: Job, spec: JobSpec, revision: Revision) -> None:
    """New tasks mean a new run, unless a schedule decides when runs begin."""
    before = tx.get(Revision, (job.name, job.revision))
    differs = before is None or before.task_version != revision.task_version
    if not spec.schedule and (differs or job.gone):
        job.restart_before = next_generation(tx, job)


def supersede(tx: Transaction, job: Job, reason: str) -> None:
    rollout = tx.get(Rollout, job.rollout_id) if job.rollout_id else None
    if rollout and rollout.state in OPEN_STATES:
        if rollout.state == "reverting":
            rollout.state = "failed"
        else:
            rollout.state, rollout.reason = "superseded", reason
        rollout.ended_at = tx.now
        tx.save(rollout)
        tx.wake("rollout", str(rollout.id))


def _forget(tx: Transaction, job: Job) -> None:
    """Whoever takes a free name gets none of its past."""
    if job.revision:
        for table in _PAST:
            tx.execute(f"DELETE FROM {table} WHERE job = %(job)s", job=job.name)
    job.revision, job.stable_revision, job.rollout_id, job.refers_to = 0, None, None, []
    job.paused, job.offer, job.restart_before = False, None, 0
    job.gate_reason = job.controller_fault = ""
    job.created_at = tx.now


def revert(tx: Transaction, origin: Origin, wish: Revert) -> Submission:
    job = require_job(tx, origin.caller, wish.job, manage=True)
    origin.require_prefix(job.entitlement)
    number = wish.to or tx.value(
        "SELECT max(revision) FROM rollouts "
        "WHERE job = %(job)s AND state = 'succeeded' AND revision < %(present)s",
        job=job.name,
        present=job.revision,
    )
    if number is None:
        raise Conflict(
            f"job {job.name} has no earlier revision that was rolled out; name one with --to"
        )
    source = require_revision(tx, job.name, number)
    admission.admit(tx, origin.caller, JobSpec.model_validate(source.spec), job)
    return revert_to(tx, origin, job, source)


def revert_to(tx: Transaction, origin: Origin, job: Job, source: Revision) -> Submission:
    spec = JobSpec.model_validate(source.spec)
    # A size that was set by `tw job scale` is not the release's doing, and stays.
    if spec.count != spec_of(tx, job).count or spec.autoscale:
        job.count = count_after_apply(job, spec)
    note = f"reverted to revision {source.number}"
    revision = add_revision(
        tx, origin.caller, job, spec, source.secret_versions, twin=source, note=note
    )
    return _begin(tx, origin, job, revision, is_revert=True)


def renew(tx: Transaction, caller: Caller, job: Job, note: str) -> Submission:
    """Rolls the job's present spec out again, with its secrets' latest versions."""
    spec, origin = spec_of(tx, job), Origin(caller)
    secrets = admission.secret_versions(tx, spec)
    present = require_revision(tx, job.name, job.revision)
    revision = add_revision(tx, origin.caller, job, spec, secrets, note=note)
    if revision.image_digest is None:
        revision.image_digest = present.image_digest
        tx.save(revision)
    if job.goal == "run":
        return _begin(tx, origin, job, revision)
    job.revision = revision.number
    commit_change(tx, job, caller.name, "job.revised", note)
    return Submission(job=job.name, revision=revision.number, rollout=None, changed=True)


def reopen(tx: Transaction, caller: Caller, job: Job) -> None:
    """For a job that starts again: takes up the rollout that its stop cut short."""
    rollout = tx.get(Rollout, job.rollout_id)
    if (
        job.revision != job.stable_revision
        and rollout
        and rollout.state not in (*OPEN_STATES, "failed")
    ):
        _begin(tx, Origin(caller), job, require_revision(tx, job.name, job.revision))
