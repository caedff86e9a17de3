"""The jobs that a job's `after` names."""

from collections.abc import Collection, Mapping

from ...planning import records as r
from ...planning.jobs import Prerequisite
from ...schemas import names
from ...schemas.job import JobSpec
from ..db import Transaction, columns

_JOBS = """SELECT j.name, j.entitlement, j.type, j.count, j.goal = 'stop' AS stopped,
        coalesce(j.queued_id, j.rollout_id) AS rollout_id, t.succeeded, t.failed,
        (SELECT spec -> 'after' FROM revisions WHERE job = j.name AND number = coalesce(
            (SELECT revision FROM rollouts WHERE id = j.queued_id AND state = 'waiting'),
            j.revision)) AS after
    FROM jobs j, LATERAL (SELECT count(*) FILTER (WHERE outcome = 'succeeded') AS succeeded,
            count(*) FILTER (WHERE outcome = 'failed') AS failed
        FROM tasks WHERE job = j.name AND j.type = 'batch' AND role = 'regular'
            AND generation >= j.restart_before) t
    WHERE j.name = ANY(%(names)s) AND j.revision > 0 AND j.goal != 'delete'"""


def lock_order(tx: Transaction, spec: JobSpec) -> None:
    """Keeps two submissions from closing a cycle together. Take it before any job's lock."""
    if spec.after:
        tx.lock(f"order/{spec.entitlement}")


def await_changes(tx: Transaction, jobs: Collection[str]) -> None:
    """A change that is being committed may have missed the waiting rollout, so wait for it."""
    query = "SELECT name FROM jobs WHERE name = ANY(%(names)s) ORDER BY name FOR SHARE"
    tx.values(query, names=list(jobs))


def load(
    tx: Transaction, spec: JobSpec, together: Mapping[str, JobSpec]
) -> dict[str, Prerequisite]:
    """Also those that they follow in turn. Specs that are applied `together` count as stored."""
    found: dict[str, Prerequisite] = {}
    seen, wanted = {spec.name}, set(spec.after)
    while wanted := wanted - seen:
        seen |= wanted
        found |= _stored(tx, wanted - together.keys())
        for other in (together[name] for name in wanted & together.keys()):
            found[other.name] = Prerequisite(other.entitlement, other.after)
        own = [each for each in found.values() if each.entitlement == spec.entitlement]
        wanted = {name for each in own for name in each.after}
    return found


def _stored(tx: Transaction, jobs: Collection[str]) -> dict[str, Prerequisite]:
    rows = tx.rows(_JOBS, names=list(jobs))
    query = f"SELECT {columns(r.Rollout)} FROM rollouts WHERE id = ANY(%(ids)s::bigint[])"
    rollouts = {
        each.id: each for each in tx.select(r.Rollout, query, ids=[row.rollout_id for row in rows])
    }
    return {
        row.name: Prerequisite(
            *(row.entitlement, row.after or [], row.type, row.count, row.stopped),
            *(rollouts.get(row.rollout_id), row.succeeded, row.failed),
        )
        for row in rows
    }


def signal_followers(tx: Transaction, job: str) -> None:
    """Signals the rollouts that wait for this job."""
    waiting = tx.values(
        """SELECT r.id::text FROM rollouts r
        JOIN revisions v ON (v.job, v.number) = (r.job, r.revision)
        WHERE r.ended_at IS NULL AND r.state = 'waiting' AND v.spec -> 'after' ? %(job)s""",
        job=job,
    )
    tx.signal(names.ROLLOUT, waiting)
