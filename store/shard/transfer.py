"""Copies and deletes all that a store keeps for some jobs and entitlements."""

from collections.abc import Collection

from sqlmodel import SQLModel

from ...schemas.names import BACKUP_SCHEDULE, JOB, VOLUME_WORK
from ...schemas.tables.fleet import Entitlement
from ..db import Transaction, encryption

# These tables name a job, but belong to the region.
_OF_THE_REGION = {"events", "global_rollouts", "rebalance_moves", "volume_use"}
_OTHER_TABLES = {
    "jobs": "name = ANY(%(jobs)s)",
    "submissions": "result ->> 'job' = ANY(%(jobs)s)",
    "secrets": "entitlement = ANY(%(entitlements)s)",
}


def tables() -> dict[str, str]:
    """Each table that a store keeps for its own jobs, with the condition that selects rows."""
    return _OTHER_TABLES | {
        name: "job = ANY(%(jobs)s)"
        for name, table in SQLModel.metadata.tables.items()
        if "job" in table.columns and name not in _OF_THE_REGION
    }


def jobs_of(tx: Transaction, entitlements: Collection[str]) -> list[str]:
    query = "SELECT name FROM jobs WHERE entitlement = ANY(%(names)s) ORDER BY name"
    return tx.values(query, names=list(entitlements))


def is_copied(source: Transaction, target: Transaction, entitlements: Collection[str]) -> bool:
    """Whether the target has a whole copy of these frozen entitlements.

    It may have more, since any store passes a deleted entitlement's deleted jobs to `default`.
    """
    query = """SELECT name, entitlement, generation, revision FROM jobs
        WHERE entitlement = ANY(%(names)s) UNION ALL
        SELECT name, entitlement, -1, version FROM secrets WHERE entitlement = ANY(%(names)s)"""
    wanted, copied = (set(tx.tuples(query, names=list(entitlements))) for tx in (source, target))
    return wanted <= copied


def hosts_of(tx: Transaction, jobs: Collection[str]) -> list[str]:
    each = "SELECT host FROM {} WHERE job = ANY(%(jobs)s)"
    query = " UNION ".join(map(each.format, ("placements", "cleanups", "strays", "attempts")))
    return tx.values(query, jobs=list(jobs))


def delete(tx: Transaction, jobs: Collection[str], entitlements: Collection[str] = ()) -> None:
    for table, condition in tables().items():
        query = f"DELETE FROM {table} WHERE {condition}"
        tx.execute(query, jobs=list(jobs), entitlements=list(entitlements))
    tx.execute(
        "DELETE FROM outbox "
        "WHERE kind = ANY(%(kinds)s) AND split_part(key, '/', 1) = ANY(%(jobs)s)",
        kinds=[JOB, BACKUP_SCHEDULE, *VOLUME_WORK.values()],
        jobs=list(jobs),
    )


def copy(source: Transaction, target: Transaction, entitlements: Collection[str]) -> None:
    """Replaces whatever the target has of these entitlements."""
    # A large copy leaves each of the transactions idle for a while.
    source.group.run_everywhere("SET LOCAL idle_in_transaction_session_timeout = '10min'")
    # A rekey must not finish while values under the old key are on their way.
    encryption.lock(source)
    jobs = jobs_of(source, entitlements)
    delete(target, jobs, entitlements)
    for table, condition in tables().items():
        names = ", ".join(f'"{each.name}"' for each in SQLModel.metadata.tables[table].columns)
        reading = f"COPY (SELECT {names} FROM {table} WHERE {condition}) TO STDOUT".encode()
        chosen = {"jobs": jobs, "entitlements": list(entitlements)}
        with (
            source.driver.cursor().copy(reading, chosen) as rows,
            target.driver.cursor().copy(f"COPY {table} ({names}) FROM STDIN".encode()) as sink,
        ):
            for row in rows:
                sink.write(row)
    used = "SELECT name, cpu_used, memory_used FROM entitlements WHERE name = ANY(%(names)s)"
    target.update(Entitlement, [r._asdict() for r in source.rows(used, names=list(entitlements))])


def open_rollouts(tx: Transaction, jobs: Collection[str]) -> list[str]:
    query = "SELECT id::text FROM rollouts WHERE job = ANY(%(jobs)s) AND ended_at IS NULL"
    return tx.values(query, jobs=list(jobs))
