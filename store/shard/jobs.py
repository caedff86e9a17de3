"""Finding a job on a caller's behalf."""

from ...planning.gate.state import generation_after
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.job import JobSpec
from ...schemas.tables.jobs import Job, Revision
from ..db.database import Transaction


def require_job(
    tx: Transaction, caller: Caller, name: str, *, manage: bool = False, even_if_gone: bool = False
) -> Job:
    """With `manage`, the job is locked and the caller must be allowed to change it."""
    caller.require_reader()
    job = tx.get(Job, name, lock=manage)
    if job is None or (job.gone and not even_if_gone):
        raise NotFound(f"there is no job {name}")
    caller.require_reader(job.entitlement)
    if manage:
        caller.require_manager(job.entitlement)
    return job


def require_revision(tx: Transaction, job: str, number: int) -> Revision:
    revision = tx.get(Revision, (job, number))
    if revision is None:
        raise NotFound(f"job {job} has no revision {number}")
    return revision


def spec_of(tx: Transaction, job: Job) -> JobSpec:
    return JobSpec.model_validate(require_revision(tx, job.name, job.revision).spec)


def next_generation(tx: Transaction, job: Job) -> int:
    job.generation = generation_after(job.generation, tx.now)
    return job.generation


def commit_change(tx: Transaction, job: Job, author: str, kind: str, message: str) -> None:
    """Saves the job, puts the change on the record, and has the gate act on it."""
    job.waiting = job.waiting or "waits for its scheduler"
    job.waiting_since = job.waiting_since or tx.now
    tx.save(job)
    tx.record(kind, message, author=author, entitlement=job.entitlement, job=job.name)
    tx.wake("job", job.name)
