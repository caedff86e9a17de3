"""Recording revisions and rollouts. The gate does the rolling."""

import uuid
from dataclasses import dataclass, field

from ..schemas.access import SYSTEM, Caller
from ..schemas.documents import parse_job
from ..schemas.errors import BadInput, Conflict, Forbidden, NotFound
from ..schemas.job import JobSpec
from ..schemas.names import rollout_prefix
from ..schemas.references import references
from ..schemas.rollout import SUBMITTED_CHANNEL, Progress, Revert, RolloutInput, Submission
from ..schemas.tables.jobs import Job, Receipt, Revision, Rollout
from . import admission, wakes
from .database import Transaction
from .jobs import commit_change, next_generation, require_job, require_revision, spec_of

_OPEN = ("running", "canary", "reverting")
# How often a workflow checks on its rollout: its own is woken on each change, another's is not.
_OWN_CHECK, _BORROWED_CHECK = 5.0, 1.0
_SLOWEST_CHECK = 300.0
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
        submission = resume(tx, origin, wish.resume)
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
        return _begin(tx, origin, job, add_revision(tx, origin, job, spec, secrets))

    rollout = tx.get(Rollout, job.rollout_id)
    rescaled = job.count != count_after_apply(job, spec)
    if job.goal == "run" and (rescaled or (rollout and rollout.state in ("failed", "superseded"))):
        job.count = count_after_apply(job, spec)
        return _begin(tx, origin, job, require_revision(tx, job.name, present))
    return Submission(
        job=job.name,
        revision=present,
        rollout=rollout.id if rollout and rollout.state in _OPEN else None,
        changed=False,
        note=f"it is stopped; `tw job start {job.name}` starts it" if job.goal == "stop" else "",
    )


def is_same(revision: Revision, spec: JobSpec, secrets: dict[str, int]) -> bool:
    # Both are read by this release, so a default that it adds is the same on both sides.
    return JobSpec.model_validate(revision.spec) == spec and revision.secret_versions == secrets


def count_after_apply(job: Job | None, spec: JobSpec) -> int:
    exists = job is not None and job.revision > 0 and not job.gone
    if spec.type == "system":
        return job.count if job and exists else 0
    if spec.autoscale is None:
        return spec.count
    count = job.count if job and exists else spec.count
    return min(max(count, spec.autoscale.min), spec.autoscale.max)


def twin_of(tx: Transaction, job: Job, spec: JobSpec, secrets: dict[str, int]) -> Revision | None:
    """A revision in use whose tasks are the same as this spec's would be."""
    numbers = tx.values("SELECT DISTINCT revision FROM tasks WHERE job = %(job)s", job=job.name)
    for number in sorted({*numbers, job.revision} - {0}, reverse=True):
        revision = require_revision(tx, job.name, number)
        same_tasks = JobSpec.model_validate(revision.spec).task_part() == spec.task_part()
        if same_tasks and revision.secret_versions == secrets:
            return revision
    return None


def add_revision(
    tx: Transaction,
    origin: Origin,
    job: Job,
    spec: JobSpec,
    secrets: dict[str, int],
    *,
    twin: Revision | None = None,
    note: str = "",
) -> Revision:
    twin = twin or twin_of(tx, job, spec, secrets)
    number = job.revision + 1
    return tx.save(
        Revision(
            job=job.name,
            number=number,
            spec=spec.document(),
            task_version=twin.task_version if twin else number,
            image_digest=twin.image_digest if twin else None,
            secret_versions=secrets,
            author=origin.caller.name,
            note=note,
        )
    )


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
    tx.wake("rollout", str(rollout.id), after=wakes.PATIENCE if origin.workflow_id else 0)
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
    if rollout and rollout.state in _OPEN:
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
    return _revert_to(tx, origin, job, source)


def _revert_to(tx: Transaction, origin: Origin, job: Job, source: Revision) -> Submission:
    spec = JobSpec.model_validate(source.spec)
    # A size that was set by `tw job scale` is not the release's doing, and stays.
    if spec.count != spec_of(tx, job).count or spec.autoscale:
        job.count = count_after_apply(job, spec)
    note = f"reverted to revision {source.number}"
    revision = add_revision(tx, origin, job, spec, source.secret_versions, twin=source, note=note)
    return _begin(tx, origin, job, revision, is_revert=True)


def renew(tx: Transaction, caller: Caller, job: Job, note: str) -> Submission:
    """Rolls the job's present spec out again, with its secrets' latest versions."""
    spec, origin = spec_of(tx, job), Origin(caller)
    secrets = admission.secret_versions(tx, spec)
    present = require_revision(tx, job.name, job.revision)
    revision = add_revision(tx, origin, job, spec, secrets, note=note)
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
    if job.revision != job.stable_revision and rollout and rollout.state not in (*_OPEN, "failed"):
        _begin(tx, Origin(caller), job, require_revision(tx, job.name, job.revision))


def resume(tx: Transaction, origin: Origin, rollout_id: int) -> Submission:
    rollout = tx.get(Rollout, rollout_id)
    if rollout is None:
        raise NotFound(f"there is no rollout {rollout_id}")
    require_job(tx, origin.caller, rollout.job, manage=True, even_if_gone=True)
    return Submission(job=rollout.job, revision=rollout.revision, rollout=rollout.id, changed=False)


def check(tx: Transaction, rollout_id: int, workflow_id: str, stamp: int) -> Progress:
    """Reports on a rollout, after reverting it if it has failed and its spec says so."""
    rollout = tx.get(Rollout, rollout_id)
    if rollout is None:
        wakes.end_look(tx, "rollout", str(rollout_id), stamp, None)
        return Progress(job="", revision=0, state="superseded", reason="the job was deleted")
    if rollout.state == "reverting":
        rollout = _revert_automatically(tx, rollout)
    job = tx.get(Job, rollout.job)
    assert job is not None
    progress = Progress(
        job=job.name,
        revision=rollout.revision,
        rollout=rollout.id,
        state="paused" if job.paused and rollout.state in _OPEN else rollout.state,
        updated=rollout.updated,
        count=job.count,
        reason=rollout.reason or (job.waiting if rollout.state in _OPEN else ""),
    )
    repair = tx.get(Rollout, rollout.reverted_by) if rollout.reverted_by else None
    if repair and repair.state in _OPEN:
        progress.state = "reverting"
    elif repair:
        done = repair.state == "succeeded"
        progress.reason += "; it was reverted" if done else f"; its revert ended: {repair.reason}"
    if progress.state in (*_OPEN, "paused"):
        waited = tx.now - (job.waiting_since or tx.now)
        is_own = rollout.workflow_id == workflow_id
        progress.again = min(
            max(_OWN_CHECK if is_own else _BORROWED_CHECK, waited / 10), _SLOWEST_CHECK
        )
    if repair:
        # The revert shares this workflow, which ends only once both are over.
        wakes.drop(tx, "rollout", str(repair.id))
    wakes.end_look(tx, "rollout", str(rollout_id), stamp, progress.again)
    return progress


def _revert_automatically(tx: Transaction, rollout: Rollout) -> Rollout:
    job = tx.get(Job, rollout.job, lock=True)
    current = tx.get(Rollout, rollout.id)
    assert job is not None and current is not None
    if current.state == "reverting" and job.stable_revision is not None:
        source = require_revision(tx, job.name, job.stable_revision)
        current.reverted_by = _revert_to(
            tx, Origin(SYSTEM, current.workflow_id), job, source
        ).rollout
        tx.save(current)
    return current
