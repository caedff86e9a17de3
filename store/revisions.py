"""Recording a job's revisions, and telling which of them run the same tasks."""

from ..schemas.access import Caller
from ..schemas.job import JobSpec
from ..schemas.tables.jobs import Job, Revision
from .db.database import Transaction
from .shard.jobs import require_revision


def is_same(revision: Revision, spec: JobSpec, secrets: dict[str, int]) -> bool:
    # Both are read by this release, so a default that it adds is the same on both sides.
    return JobSpec.model_validate(revision.spec) == spec and revision.secret_versions == secrets


def _twin_of(tx: Transaction, job: Job, spec: JobSpec, secrets: dict[str, int]) -> Revision | None:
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
    caller: Caller,
    job: Job,
    spec: JobSpec,
    secrets: dict[str, int],
    *,
    twin: Revision | None = None,
    note: str = "",
) -> Revision:
    twin = twin or _twin_of(tx, job, spec, secrets)
    number = job.revision + 1
    return tx.save(
        Revision(
            job=job.name,
            number=number,
            spec=spec.document(),
            task_version=twin.task_version if twin else number,
            image_digest=twin.image_digest if twin else None,
            secret_versions=secrets,
            author=caller.name,
            note=note,
        )
    )
