"""Which entitlement has each job, and which jobs use it, in whichever store they are."""

from collections.abc import Collection

from ...planning.jobs.model import FormerOwner
from ...schemas.job import JobSpec
from ..db import Transaction
from ..directory import homes
from .job_state import read_revisions


def of_jobs(tx: Transaction, jobs: Collection[str]) -> dict[str, str | None]:
    """Leaves out the jobs that do not exist. None stands for a job whose store is down."""
    query = "SELECT name, entitlement FROM jobs WHERE name = ANY(%(jobs)s) AND revision > 0"
    unknown, found = set(jobs), dict[str, str]()
    for home, its_jobs in homes.of_reachable_jobs(tx, jobs):
        found.update(home.tuples(f"{query} AND NOT gone", jobs=its_jobs))
        unknown.difference_update(its_jobs)
    return {**dict.fromkeys(unknown), **found}


def former(tx: Transaction, spec: JobSpec) -> FormerOwner | None:
    home = homes.of_job(tx, spec.name)
    owner = home.value(
        "SELECT entitlement FROM jobs WHERE name = %(job)s AND gone AND entitlement != %(own)s",
        job=spec.name,
        own=spec.entitlement,
    )
    if owner is None:
        return None
    return FormerOwner(owner, [job for job, its in _users(home, [spec.name]) if its == owner])


def outside_users(tx: Transaction, entitlement: str) -> list[str]:
    """The jobs of other entitlements that use one of this entitlement's."""
    query = "SELECT name FROM jobs WHERE entitlement = %(name)s AND NOT gone"
    own = homes.of_entitlement(tx, entitlement).values(query, name=entitlement)
    users = (user for each in tx.each_store() for user in _users(each, own))
    return sorted(job for job, its in users if its != entitlement)


def _users(tx: Transaction, jobs: list[str]) -> list[tuple[str, str]]:
    """Each job of this store whose current spec uses any of these, with its entitlement."""
    # `refers_to` also has the references of earlier revisions.
    candidates = tx.tuples(
        """SELECT j.name, j.revision FROM jobs j
        JOIN revisions r ON (r.job, r.number) = (j.name, j.revision) WHERE j.goal != 'delete'
            AND (j.refers_to && %(jobs)s::text[] OR r.spec -> 'discover' ?| %(jobs)s::text[])""",
        jobs=jobs,
    )
    return sorted(
        (job, revision.spec.entitlement)
        for job, revision in read_revisions(tx, candidates)
        if not revision.references.jobs.union(revision.spec.discover).isdisjoint(jobs)
    )
