"""Deletes old revisions, rollouts and values of secrets. See `planning/jobs/history.py`."""

from contextlib import suppress

from ...planning.jobs import history as rules
from ...schemas.settings import Settings
from ...schemas.tables import jobs as tables
from ...schemas.tables.control import Secret
from ..db import Transaction, as_row, columns
from ..directory import shards
from . import job_state, secrets

# SQL that is true of a job `j` that was deleted and has kept no volume. It cannot be reverted.
_IS_FORGOTTEN = "(j.gone AND NOT EXISTS (SELECT FROM tasks WHERE job = j.name))"


def jobs_to_prune(tx: Transaction, settings: Settings) -> list[str]:
    """The jobs that have more history than is always kept. `prune_job` decides."""
    return tx.values(
        f"""SELECT name FROM jobs j JOIN (SELECT job, count(*) FROM revisions GROUP BY job
            HAVING count(*) > 1 AND min(created_at) < %(before)s) r ON r.job = j.name
        WHERE r.count > %(keep)s OR {_IS_FORGOTTEN}
        UNION SELECT job FROM rollouts WHERE ended_at < %(before)s
        GROUP BY job, revision HAVING count(*) > 1 ORDER BY 1""",
        before=tx.now - settings.keep_history,
        keep=settings.keep_revisions,
    )


def prune_job(tx: Transaction, settings: Settings, name: str) -> None:
    """Holds the job's lock, so no revert can pick a revision that is being deleted."""
    if (job := job_state.lock(tx, name)) is None or _is_frozen(tx, job.entitlement):
        return
    in_use = tx.values(
        " UNION ".join(
            f"SELECT revision FROM {table} WHERE job = %(job)s"
            for table in ("tasks", "operations", "attempts")
        ),
        job=name,
    )
    query = "SELECT {} FROM {} WHERE job = %(job)s ORDER BY 1"
    revisions, rollouts = rules.StoredRevision, rules.StoredRollout
    history = rules.History(
        tx.select(revisions, query.format(columns(revisions), "revisions"), job=name),
        tx.select(rollouts, query.format(columns(rollouts), "rollouts"), job=name),
        {job.revision, job.stable_revision, *in_use},
        {job.rollout_id, job.queued_id},
    )
    forgotten = tx.value(f"SELECT {_IS_FORGOTTEN} FROM jobs j WHERE name = %(job)s", job=name)
    numbers, ids = rules.expired(
        history,
        before=tx.now - settings.keep_history,
        keep=0 if forgotten else settings.keep_revisions,
    )
    tx.delete(tables.Revision, [{"job": name, "number": number} for number in numbers])
    tx.delete(tables.Rollout, [{"id": id} for id in ids])


def entitlements_to_prune(tx: Transaction, settings: Settings) -> list[str]:
    """Those that have replaced a secret's value some time ago."""
    return tx.values(
        "SELECT DISTINCT entitlement FROM secrets WHERE created_at < %(before)s "
        "GROUP BY entitlement, name HAVING count(*) > 1",
        before=tx.now - settings.keep_history,
    )


def prune_secrets(tx: Transaction, settings: Settings, entitlement: str) -> None:
    """It needs no job's lock: a new revision takes the newest value, or a stored revision's."""
    # Otherwise a secret could be deleted and set again meanwhile, and so reuse a version.
    secrets.lock(tx, shared=True)
    if _is_frozen(tx, entitlement):
        return
    query = "SELECT name, version, created_at FROM secrets WHERE entitlement = %(entitlement)s"
    values = tx.select(rules.StoredValue, query, entitlement=entitlement)
    in_use = tx.tuples(
        f"""SELECT DISTINCT used.key, used.value::bigint
        FROM revisions r JOIN jobs j ON j.name = r.job, jsonb_each_text(r.secret_versions) used
        WHERE r.spec ->> 'entitlement' = %(entitlement)s AND NOT {_IS_FORGOTTEN}""",
        entitlement=entitlement,
    )
    expired = rules.expired_values(values, set(in_use), before=tx.now - settings.keep_history)
    tx.delete(Secret, [as_row(each) | {"entitlement": entitlement} for each in expired])


def _is_frozen(tx: Transaction, entitlement: str) -> bool:
    with suppress(shards.Frozen):
        shards.require_unfrozen(tx, entitlement)
        return False
    return True
