"""Which entitlement has each job's name, and which jobs use it, in whichever store they are."""

from collections.abc import Collection

from ...planning.jobs.model import FormerOwner
from ...schemas.errors import Conflict, Forbidden
from ...schemas.job import JobSpec
from ...schemas.tables.jobs import Job
from ..db import Transaction
from ..directory import homes, shards
from ..directory.entitlements import private_among
from . import strays, transfer
from .revisions import JOBS_AND_REVISIONS, read_revisions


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


def reserve_name(tx: Transaction, name: str, entitlement: str) -> None:
    """Makes sure that there is a row to lock. `tx` is in the entitlement's store."""
    if tx.has_other_stores:
        tx.region.lock(f"job name {name}")
        if (home := homes.of_job(tx, name)) is not tx:
            _free_name(home, name, entitlement)
            strays.move(home, tx, name)
            transfer.delete(home, [name])
            homes.assign(tx, [name], tx.store)
        shards.require_unfrozen(tx, entitlement)
    _add_row(tx, name, entitlement)


def _add_row(tx: Transaction, name: str, entitlement: str) -> None:
    tx.insert(Job, [{"name": name, "entitlement": entitlement}], "ON CONFLICT DO NOTHING")


def _free_name(home: Transaction, name: str, entitlement: str) -> None:
    # This waits for a job of that name whose commit is under way.
    _add_row(home, name, entitlement)
    job = home.get(Job, name, lock=True)
    has_tasks = home.value("SELECT true FROM tasks WHERE job = %(job)s LIMIT 1", job=name)
    if job and ((job.revision and not job.gone) or has_tasks):
        if private_among(home.region, [job.entitlement]):
            raise Forbidden(f"the name {name} is taken by a job of an entitlement which is private")
        raise Conflict(
            f"the name {name} is taken by a job of another entitlement, in another database. To "
            "change a job's entitlement, first move both to one shard with `tw entitlement move`"
        )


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
        f"""SELECT j.name, j.revision FROM {JOBS_AND_REVISIONS} WHERE j.goal != 'delete'
            AND (j.refers_to && %(jobs)s::text[] OR r.spec -> 'discover' ?| %(jobs)s::text[])""",
        jobs=jobs,
    )
    return sorted(
        (job, revision.spec.entitlement)
        for job, revision in read_revisions(tx, candidates)
        if not revision.references.jobs.union(revision.spec.discover).isdisjoint(jobs)
    )
