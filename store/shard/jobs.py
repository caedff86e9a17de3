"""Queries about jobs. `job_state.py` loads the state that planners work on."""

from collections.abc import Collection

from ...planning import records
from ...planning.jobs import Entitlement, Past
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.job import JobSpec
from ...schemas.messages.rollout import SUBMITTED_CHANNEL, Submission
from ...schemas.tables.jobs import Job, Receipt, Revision, WholeRequest
from ...schemas.taskcontrol import Request
from ..db import Transaction, columns
from ..directory import audiences, homes
from .job_changes import JOB_CHANNEL
from .revisions import read_revisions

_FAILURE_MEMORY = 3600.0
_CRASHES_THAT_COUNT = 3


def require_job(
    tx: Transaction, caller: Caller, name: str, *, manage: bool = False, even_if_gone: bool = False
) -> Job:
    """With `manage`, the job is locked and the caller must be allowed to change it."""
    caller.require_reader()
    job = homes.of_job(tx, name).get(Job, name, lock=manage)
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


def find_rollout(tx: Transaction, job: str, id: int | None) -> records.Rollout | None:
    query = f"SELECT {columns(records.Rollout)} FROM rollouts WHERE (job, id) = (%(job)s, %(id)s)"
    return next(iter(tx.select(records.Rollout, query, job=job, id=id)), None)


def spec_of(tx: Transaction, job: Job) -> JobSpec:
    return JobSpec.model_validate(require_revision(tx, job.name, job.revision).spec)


def spec_of_task(tx: Transaction, job: str, index: int) -> JobSpec | None:
    tx = homes.of_job(tx, job)
    query = "SELECT job, revision FROM tasks WHERE job = %(job)s AND index = %(index)s"
    found = read_revisions(tx, tx.tuples(query, job=job, index=index))
    return found[0][1].spec if found else None


def revision_numbers(tx: Transaction, job: str) -> list[int]:
    return tx.values("SELECT number FROM revisions WHERE job = %(job)s", job=job)


def entitlements(tx: Transaction, wanted: Collection[str]) -> dict[str, Entitlement]:
    rows = tx.tuples(
        """SELECT e.name, e.pool, p.spec @> '{"opportunistic": true}', (
            SELECT coalesce(json_object_agg(name, versions), '{}') FROM (
                SELECT name, array_agg(version) AS versions FROM secrets
                WHERE entitlement = e.name GROUP BY name) found)
        FROM entitlements e JOIN entitlements p ON p.name = e.pool WHERE e.name = ANY(%(names)s)""",
        names=list(wanted),
    )
    return {name: Entitlement(*rest) for name, *rest in rows}


def next_rollout_id(tx: Transaction) -> int:
    return int(tx.region.value("SELECT nextval(pg_get_serial_sequence('rollouts', 'id'))"))


def last_revision(tx: Transaction, job: str) -> int:
    return tx.value("SELECT max(number) FROM revisions WHERE job = %(job)s", job=job) or 0


def last_rolled_out(tx: Transaction, job: str, before: int) -> int | None:
    """The newest revision before this one whose latest rollout succeeded."""
    number: int | None = homes.of_job(tx, job).value(
        """SELECT max(revision) FROM (SELECT DISTINCT ON (revision) revision, state FROM rollouts
            WHERE job = %(job)s AND revision < %(before)s AND state != 'superseded'
            ORDER BY revision, id DESC) latest WHERE state = 'succeeded'""",
        job=job,
        before=before,
    )
    return number


def past_of(tx: Transaction, job: str, number: int) -> Past:
    """Crashes count for every revision whose tasks are the same as this one's."""
    (past,) = tx.select(
        Past,
        """SELECT coalesce(r.state, 'recorded') AS outcome, coalesce(r.reason, '') AS reason,
            (SELECT CASE WHEN is_revert THEN author END FROM rollouts
                WHERE job = v.job AND id > r.id ORDER BY id LIMIT 1) AS reverted_by,
            (SELECT coalesce(sum(restarts), 0)::bigint FROM attempts
                WHERE job = v.job AND short_runs > 0 AND revision IN (SELECT number FROM revisions
                    WHERE job = v.job AND task_version = v.task_version)) AS crashes
        FROM revisions v LEFT JOIN LATERAL (SELECT * FROM rollouts
            WHERE job = v.job AND revision = v.number ORDER BY id DESC LIMIT 1) r ON true
        WHERE v.job = %(job)s AND v.number = %(number)s""",
        job=job,
        number=number,
    ) or [Past()]
    return past


def previous_revision(tx: Transaction, job: str, revision: int, rollout: int | None) -> int | None:
    """The revision that this rollout replaces, if it replaces one."""
    number: int | None = tx.value(
        "SELECT nullif(revision, %(revision)s) FROM rollouts WHERE job = %(job)s "
        "AND state = 'succeeded' AND id < %(rollout)s ORDER BY id DESC LIMIT 1",
        job=job,
        revision=revision,
        rollout=rollout,
    )
    return number


def reverted_rollout(tx: Transaction, job: str, revert: int) -> int | None:
    """The failed rollout that this one reverts automatically, if it does."""
    query = "SELECT id FROM rollouts WHERE job = %(job)s AND reverted_by = %(revert)s"
    found: int | None = tx.value(query, job=job, revert=revert)
    return found


def earlier_submission(tx: Transaction, request_id: str, workflow_id: str) -> Submission | None:
    """Locks the request, and returns its result if it has been carried out before."""
    row = {"request_id": request_id, "workflow_id": workflow_id}
    then = "ON CONFLICT (request_id) DO UPDATE SET result = submissions.result RETURNING result"
    result = tx.insert(Receipt, [row], then)[0].result
    return Submission.model_validate(result) if result else None


def keep_submission(tx: Transaction, request_id: str, submission: Submission) -> None:
    tx.update(Receipt, [{"request_id": request_id, "result": submission.model_dump()}])
    tx.notify(SUBMITTED_CHANNEL, [submission.workflow_id])


def submitted_by(tx: Transaction, job: str, workflow_id: str) -> Submission | None:
    tx = homes.of_job(tx, job)
    result = tx.value("SELECT result FROM submissions WHERE workflow_id = %(id)s", id=workflow_id)
    return Submission.model_validate(result) if result else None


def set_waiting(tx: Transaction, job: str, why: str) -> None:
    if tx.execute(
        "UPDATE jobs SET waiting = %(why)s, waiting_since = %(now)s "
        "WHERE name = %(job)s AND waiting != %(why)s",
        why=why,
        now=tx.now,
        job=job,
    ):
        tx.notify(JOB_CHANNEL, [job])


def signal_waiting(tx: Transaction, pools: Collection[str]) -> None:
    """Signals the waiting jobs of these entitlements, and of those that share their hosts."""
    audiences.signal(tx, audiences.WAITING_IN, pools)


def lacks_room(tx: Transaction, pool: str) -> bool:
    """Whether any task of the pool waits for room."""
    return bool(
        homes.of_entitlement(tx, pool).value(
            """SELECT true FROM jobs j JOIN entitlements e ON e.name = j.entitlement
            JOIN operations o ON o.job = j.name WHERE e.pool = %(pool)s
                AND j.waiting_since IS NOT NULL AND o.outcome IS NULL AND o.state = 'pending'
                AND o.no_room != '' AND o.to_host IS NULL LIMIT 1""",
            pool=pool,
        )
    )


def on_hosts(
    tx: Transaction,
    hosts: Collection[str],
    *,
    running_tenants: bool = False,
    with_volumes: bool = False,
) -> list[str]:
    """The jobs that have a placement on any of these hosts."""
    only = " AND tenant AND shape != ''" * running_tenants + " AND volume_id != 0" * with_volumes
    query = f"SELECT DISTINCT job FROM placements WHERE host = ANY(%(hosts)s){only}"
    stores = homes.on_hosts(tx, hosts)
    return sorted({job for each in stores for job in each.values(query, hosts=list(hosts))})


def hosts_with_port(tx: Transaction, port: int) -> list[str]:
    taken = "taken_ports != '{}' AND taken_ports @> ARRAY[%(port)s::int]"
    others = "SELECT host FROM host_shares WHERE %(port)s::int = ANY(ports)"
    return tx.values(f"SELECT host FROM placements WHERE {taken} UNION ALL {others}", port=port)


def failing_hosts(tx: Transaction, job: str) -> list[str]:
    """Hosts on which the job's tasks have lately kept crashing, or have failed to start."""
    return tx.values(
        """SELECT DISTINCT host FROM attempts WHERE job = %(job)s AND changed_at > %(since)s
        AND NOT healthy AND (restarts >= %(crashes)s OR ports_in_use != '{}'
            OR exit_code BETWEEN 1 AND 127)""",
        job=job,
        since=tx.now - _FAILURE_MEMORY,
        crashes=_CRASHES_THAT_COUNT,
    )


def reachable_attempt(tx: Transaction, job: str, index: int) -> tuple[str, int] | None:
    """The host and the generation of a task, if its host answers."""
    rows = homes.of_job(tx, job).tuples(
        "SELECT t.host, t.generation FROM tasks t JOIN hosts h ON h.name = t.host "
        "WHERE job = %(job)s AND index = %(index)s AND attached AND h.state = 'healthy'",
        job=job,
        index=index,
    )
    return (rows[0][0], rows[0][1]) if rows else None


def keep_whole_request(tx: Transaction, request: Request) -> None:
    row = {"job": request.job, "sequence": request.sequence, "body": request.model_dump_json()}
    tx.upsert(WholeRequest, [row])


def whole_request(tx: Transaction, request: Request) -> Request:
    kept = tx.get(WholeRequest, request.job)
    return (
        Request.model_validate_json(kept.body)
        if kept and kept.sequence == request.sequence
        else request
    )
