"""The image that a job has pinned, and a host that can look its tag up again."""

from typing import NamedTuple

from ...schemas.access import Caller
from ...schemas.features import IMAGE_LOOKUP
from ...schemas.job import JobSpec
from ...schemas.reloading import restart_part
from ...schemas.tables.jobs import Job, Revision
from ..db import Transaction
from ..directory import homes


class PinnedImage(NamedTuple):
    digest: str
    # Applying the spec would restart no task, and so keep the digest.
    is_kept: bool
    # A healthy host that has run the job. None if there is none whose agent can look a tag up.
    host: str | None


def pinned_image(tx: Transaction, caller: Caller, spec: JobSpec, image: str) -> PinnedImage | None:
    """None unless the job already runs the same tag."""
    tx = homes.of_job(tx, spec.name)
    job = tx.get(Job, spec.name)
    if job is None or job.gone or not caller.may_manage(job.entitlement):
        return None
    revision = tx.get(Revision, (job.name, job.revision))
    if revision is None or not revision.image_digest:
        return None
    present = JobSpec.model_validate(revision.spec)
    if image not in present.images:
        return None
    host = tx.value(
        """SELECT h.name FROM attempts a JOIN hosts h ON h.name = a.host
        WHERE a.job = %(job)s AND h.state = 'healthy' AND %(feature)s = ANY(h.features)
        ORDER BY a.generation DESC LIMIT 1""",
        job=job.name,
        feature=IMAGE_LOOKUP,
    )
    is_kept = restart_part(present) == restart_part(spec)
    return PinnedImage(revision.other_digests.get(image, revision.image_digest), is_kept, host)
