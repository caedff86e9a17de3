"""Stores moves, restores and backups of volumes, and signals their workflows."""

from collections.abc import Collection
from operator import attrgetter

from ...planning.gate.changes import JobChanges
from ...planning.records import VolumeWork
from ...planning.volumes.backups import History
from ...schemas import names
from ...schemas.backups import Repository
from ...schemas.tables import volumes as tables
from ..db import Transaction, columns

# What a job is loaded with. The gate avoids the destination of a move that failed a moment ago.
CURRENT = """(t.ended_at IS NULL OR t.ended_at > extract(epoch FROM now()) - 600
    AND (t.kind, t.phase) = ('move', 'failed')) ORDER BY t.id"""
# A deleted job's name may be used by another entitlement, which must not get its backups.
IS_BACKUP = """kind = 'backup' AND snapshot != '' AND NOT expired
    AND entitlement = (SELECT entitlement FROM jobs WHERE name = job)"""

_DECIDES_BACKUPS = attrgetter("revision", "goal", "entitlement")


def key_of(job: str, index: int, work: int) -> str:
    return f"{job}/{index}/{work}"


def save(tx: Transaction, changes: JobChanges) -> None:
    before, after, job = changes.before, changes.after, changes.after.job.name
    tx.write(tables.VolumeWork, changes.volume_work, job=job)
    for old, new in changes.volume_work:
        if new and (old is None or old.phase != new.phase):
            tx.signal(names.VOLUME_WORK[new.kind], key_of(job, new.index, new.id))
            if new.kind == "backup" and new.phase != "copying":
                tx.signal(names.BACKUP_SCHEDULE, job)
    has_changed = _DECIDES_BACKUPS(before.job) != _DECIDES_BACKUPS(after.job)
    had_backups = after.job.backup_fault or after.job.backup_deadline
    if has_changed and after.job.revision and (after.spec.backups or had_backups):
        tx.signal(names.BACKUP_SCHEDULE, job)


def signal_all(tx: Transaction, jobs: Collection[str]) -> None:
    """For jobs that have come from another store, without their entries in its outbox."""
    for kind, *key in tx.tuples(
        "SELECT kind, job, index, id FROM volume_work "
        "WHERE job = ANY(%(jobs)s) AND ended_at IS NULL",
        jobs=list(jobs),
    ):
        tx.signal(names.VOLUME_WORK[kind], key_of(*key))
    query = """SELECT name FROM jobs JOIN revisions ON (job, number) = (name, revision)
        WHERE name = ANY(%(jobs)s) AND spec @? '$.volumes.*.backup'"""
    tx.signal(names.BACKUP_SCHEDULE, tx.values(query, jobs=list(jobs)))


def token_of(tx: Transaction, job: str, work: int) -> str:
    query = "SELECT token FROM volume_work WHERE (job, id) = (%(job)s, %(id)s)"
    return str(tx.value(query, job=job, id=work))


def repository_of(tx: Transaction, entitlement: str) -> Repository | None:
    query = "SELECT spec -> 'backups' FROM entitlements WHERE name = %(name)s"
    found = tx.value(query, name=entitlement)
    return Repository.model_validate(found) if found else None


def backups_of(tx: Transaction, job: str) -> list[VolumeWork]:
    """Newest first."""
    query = f"SELECT {columns(VolumeWork)} FROM volume_work WHERE job = %(job)s AND {IS_BACKUP}"
    return tx.select(VolumeWork, query + " ORDER BY id DESC", job=job)


def histories(tx: Transaction, job: str) -> dict[int, History]:
    rows = tx.tuples(
        """WITH backups AS (
            SELECT w.*, max(started_at) FILTER (WHERE snapshot != '') OVER (PARTITION BY index)
                AS last_good
            FROM volume_work w JOIN jobs j ON name = job
            WHERE job = %(job)s AND kind = 'backup' AND started_at >= j.created_at)
        SELECT index, max(started_at), max(last_good),
            min(started_at) FILTER (WHERE started_at > coalesce(last_good, 0)),
            coalesce((array_agg(CASE phase WHEN 'failed' THEN error ELSE '' END ORDER BY id DESC)
                FILTER (WHERE phase != 'copying'))[1], '')
        FROM backups GROUP BY index""",
        job=job,
    )
    return {index: History(*times) for index, *times in rows}


def being_restored(tx: Transaction, job: str) -> list[str]:
    query = """SELECT snapshot FROM volume_work
        WHERE job = %(job)s AND kind = 'restore' AND ended_at IS NULL"""
    return tx.values(query, job=job)


def expire(tx: Transaction, job: str, backups: Collection[VolumeWork]) -> None:
    tx.update(tables.VolumeWork, [{"job": job, "id": each.id, "expired": True} for each in backups])


_EXPIRED = "(job, index, repository) = (%(job)s, %(index)s, %(repository)s) AND expired"


def expired_snapshots(tx: Transaction, job: str, work: VolumeWork) -> list[str]:
    query = f"SELECT snapshot FROM volume_work WHERE {_EXPIRED}"
    return tx.values(query, job=job, index=work.index, repository=work.repository)


def delete_expired(tx: Transaction, job: str, work: VolumeWork) -> None:
    query = f"DELETE FROM volume_work WHERE {_EXPIRED} AND ended_at IS NOT NULL"
    tx.execute(query, job=job, index=work.index, repository=work.repository)


def others_running(tx: Transaction, job: str, work: VolumeWork) -> tuple[bool, bool]:
    """Whether a host is at work on another backup of this task, and on a first one here.

    A first backup is one into a repository that may not exist yet.
    """
    tx.lock(f"backups of {work.entitlement}")
    (found,) = tx.tuples(
        """WITH running AS (SELECT job, index FROM volume_work
            WHERE entitlement = %(entitlement)s AND ended_at IS NULL AND kind = 'backup'
                AND action != '' AND (job, id) != (%(job)s, %(id)s))
        SELECT EXISTS (SELECT FROM running WHERE (job, index) = (%(job)s, %(index)s)),
            EXISTS (SELECT FROM running) AND NOT EXISTS (SELECT FROM volume_work
                WHERE repository = %(repository)s AND snapshot != '')""",
        entitlement=work.entitlement,
        job=job,
        id=work.id,
        index=work.index,
        repository=work.repository,
    )
    return found[0], found[1]
