"""Jobs, summed up or in full."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from ...schemas import names
from ...schemas.access import Caller
from ...schemas.cron import next_run
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.jobs import JobStatus, JobSummary
from ...schemas.views.work import JobTotals
from ..db import Transaction
from ..db.paging import Page, Where, count_rows, merge_pages, select_page
from ..directory import homes
from ..shard.jobs import require_job
from .autoscaling import autoscale_status
from .rollouts import ROLLOUT_COLUMNS
from .tasks import IS_LISTED, TASK_JOINS, operations_of, tasks_of

# These conditions and states are for the job `j` and its rollout `r`.
EXISTS = "j.revision > 0 AND NOT j.gone"
_OPEN_ROLLOUT = "FROM rollouts WHERE id = j.rollout_id AND ended_at IS NULL"
# A rollout that waits for other jobs is what the job waits for, once its own rollout has ended.
_QUEUED = f"""FROM rollouts WHERE id = j.queued_id AND state = 'waiting'
    AND NOT EXISTS (SELECT {_OPEN_ROLLOUT})"""
WAITING = f"""coalesce((SELECT reason {_QUEUED}), (SELECT nullif(fault, '') FROM outbox
    WHERE (kind, key) = ('{names.ROLLOUT}', (SELECT id::text {_OPEN_ROLLOUT}))), j.waiting)"""
WAITING_SINCE = f"coalesce((SELECT started_at {_QUEUED}), j.waiting_since)"
WAITS = f"""(j.waiting_since IS NOT NULL OR j.queued_id IS NOT NULL)
    AND {WAITING_SINCE} IS NOT NULL AND {EXISTS}"""
# This needs no scheduler, since one that is down is a likely cause.
BACKUP_IS_OVERDUE = "j.goal = 'run' AND j.backup_deadline < extract(epoch FROM now())"
BACKUP_IS_FAILING = f"(j.backup_fault != '' OR {BACKUP_IS_OVERDUE}) AND {EXISTS}"
BACKUP_FAULT = f"""concat_ws('; ', CASE WHEN {BACKUP_IS_OVERDUE}
    THEN 'a scheduled backup is overdue' END, nullif(j.backup_fault, ''))"""
ROLLOUT_STATE = """CASE WHEN j.paused THEN 'paused'
    WHEN r.state = 'reverting' OR (r.state = 'running' AND r.is_revert) THEN 'reverting'
    WHEN r.state = 'canary' THEN 'canary'
    WHEN r.state = 'running' THEN 'deploying' END"""

_SCHEDULE = """CASE WHEN j.type = 'batch' THEN (
    SELECT spec ->> 'schedule' FROM revisions WHERE (job, number) = (j.name, j.revision)) END"""
_STATE = f"""CASE
    WHEN j.gone THEN 'deleted'
    WHEN j.goal = 'delete' THEN 'deleting'
    WHEN r.state = 'waiting' THEN 'waiting'
    WHEN r.id = j.queued_id AND j.rollout_id IS NULL THEN 'failed'
    WHEN j.goal = 'stop' THEN CASE WHEN n.unfinished > 0 THEN 'stopping' ELSE 'stopped' END
    WHEN {ROLLOUT_STATE} IS NOT NULL THEN {ROLLOUT_STATE}
    WHEN j.type = 'batch' THEN CASE
        WHEN n.unfinished > n.pending THEN 'running'
        WHEN n.unfinished > 0 OR j.waiting != '' THEN 'pending'
        WHEN n.states ? 'failed' OR r.state = 'failed' THEN 'failed'
        WHEN {_SCHEDULE} IS NOT NULL THEN 'scheduled'
        ELSE 'succeeded' END
    WHEN r.state = 'failed' THEN 'failed'
    WHEN o.causes ? 'scale' THEN 'scaling'
    WHEN n.up < j.count OR n.crash_looping > 0 THEN 'degraded'
    ELSE 'running' END"""
_WANTED = (
    "CASE WHEN j.goal != 'run' THEN 0 WHEN j.type = 'batch' THEN n.unfinished ELSE j.count END"
)
_LABELS = """(SELECT spec -> 'labels' FROM revisions
    WHERE (job, number) = (j.name, j.revision))"""

# Of a job's rollout and its queued one, the first that is open is shown, or else the queued one.
_SUMMARIES = f"""SELECT j.name, j.entitlement, j.type, j.revision, j.count, j.paused,
    {WAITING} AS waiting, {WAITING_SINCE} AS waiting_since,
    coalesce({_LABELS}, '{{}}') AS labels, j.controller_fault, j.created_at,
    {BACKUP_FAULT} AS backup_fault, {_STATE} AS state,
    n.healthy, n.states AS task_states, o.causes AS operation_causes, to_jsonb(r) AS rollout,
    {_WANTED} AS wanted, least(n.up, {_WANTED}) AS up, n.crash_looping, {_SCHEDULE} AS schedule,
    j.waiting = '' AND o.causes = '{{}}' AND (r.id IS NULL OR r.ended_at IS NOT NULL) AS settled
    FROM jobs j
    LEFT JOIN LATERAL (
        SELECT {ROLLOUT_COLUMNS} FROM rollouts r WHERE r.id IN (j.rollout_id, j.queued_id)
        ORDER BY (r.id = j.rollout_id AND r.ended_at IS NULL) IS TRUE DESC, r.id = j.queued_id DESC
        LIMIT 1) r ON true
    CROSS JOIN LATERAL (
        SELECT coalesce(jsonb_object_agg(cause, operations), '{{}}') AS causes FROM (
            SELECT cause, count(*) AS operations FROM operations
            WHERE job = j.name AND outcome IS NULL GROUP BY cause) by_cause) o
    CROSS JOIN LATERAL (
        SELECT coalesce(jsonb_object_agg(state, tasks), '{{}}') AS states,
            coalesce(sum(healthy), 0)::bigint AS healthy,
            coalesce(sum(CASE state WHEN 'placed' THEN tasks ELSE healthy END), 0) AS up,
            coalesce(sum(tasks) FILTER (WHERE state = 'pending'), 0) AS pending,
            coalesce(sum(unfinished), 0) AS unfinished,
            coalesce(sum(crash_looping), 0) AS crash_looping
        FROM (
            SELECT s.state, count(*) AS tasks, count(*) FILTER (WHERE s.healthy) AS healthy,
                count(*) FILTER (WHERE s.condition = 'crash_loop') AS crash_looping,
                count(*) FILTER (WHERE t.role != 'retired'
                    AND s.state NOT IN ('succeeded', 'failed')) AS unfinished
            FROM tasks t {TASK_JOINS}
            WHERE t.job = j.name AND {IS_LISTED.format(goal="j.goal")} GROUP BY s.state
        ) by_state) n"""


def list_jobs(
    tx: Transaction,
    caller: Caller,
    *,
    entitlement: str | None = None,
    type: str | None = None,
    state: str | None = None,
    prefix: str | None = None,
    labels: Sequence[str] = (),
    search: str | None = None,
    waiting: bool = False,
    deleted: bool = False,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
    count: bool = False,
) -> Page[JobSummary]:
    """By name. Each label is `NAME` or `NAME=VALUE`. `deleted` adds deleted jobs with volumes."""
    caller.require_reader(entitlement)
    kept = "EXISTS (SELECT FROM tasks WHERE job = j.name)" if deleted else "false"
    where = Where(f"({EXISTS}) OR {kept}").when(waiting, WAITS).containing("j.name", search)
    where.given("j.entitlement = {}", entitlement or caller.entitlement).given("j.type = {}", type)
    where.given("starts_with(j.name, {})", prefix).given(f"{_STATE} = {{}}", state)
    for label in labels:
        name, equals, value = label.partition("=")
        where.given(_LABELS + " ? {}", name)
        where.given(_LABELS + " @> {}::jsonb", json.dumps({name: value}) if equals else None)
    stores = list(homes.of_team(tx, entitlement or caller.entitlement))
    counted = _SUMMARIES if state else "SELECT FROM jobs j"
    total = sum(count_rows(each, counted, where) for each in stores) if count else None
    where.given("j.name > {}", after)
    if state is None:
        # Only the page's own jobs have their tasks counted.
        own = f"SELECT name FROM jobs j WHERE {where} ORDER BY name LIMIT %(limit)s"
        where = Where(f"j.name = ANY(ARRAY({own}))", **where.parameters)
    pages = [
        select_page(each, JobSummary, _SUMMARIES, where, "j.name", limit, lambda job: job.name)
        for each in stores
    ]
    page = merge_pages(tx, pages, lambda job: (job.name,), limit)
    return replace(page, items=[_with_next_run(tx, job) for job in page.items], total=total)


def _with_next_run(tx: Transaction, job: JobSummary) -> JobSummary:
    if job.schedule and job.state not in ("paused", "stopping", "stopped", "deleting", "deleted"):
        job.next_run = next_run(job.schedule, datetime.fromtimestamp(tx.now, UTC))
    return job


def job_summary(
    tx: Transaction, caller: Caller, name: str, *, even_if_gone: bool = False
) -> JobSummary:
    tx = homes.of_job(tx, name)
    return _summary(tx, require_job(tx, caller, name, even_if_gone=even_if_gone).name)


def job_status(
    tx: Transaction, caller: Caller, name: str, *, limit: int | None = None
) -> JobStatus:
    """With the first `limit` tasks and operations, or with all."""
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    return JobStatus(
        **dict(_summary(tx, name)),
        tasks=tasks_of(tx, job, limit=limit).items,
        operations=operations_of(tx, job, limit=limit).items,
        autoscale=autoscale_status(tx, job),
    )


def _summary(tx: Transaction, name: str) -> JobSummary:
    (job,) = tx.select(JobSummary, f"{_SUMMARIES} WHERE j.name = %(name)s", name=name)
    return _with_next_run(tx, job)


def task_control_request(tx: Transaction, caller: Caller, name: str, sequence: int) -> str:
    """The whole of a TaskControl request that was cut short, as JSON."""
    tx = homes.of_job(tx, name)
    require_job(tx, caller, name)
    body = tx.value(
        "SELECT body FROM whole_requests WHERE job = %(job)s AND sequence = %(sequence)s",
        job=name,
        sequence=sequence,
    )
    if body is None:
        raise NotFound(f"request {sequence} of job {name} is not kept: only its latest long one is")
    return str(body)


def job_totals(tx: Transaction, caller: Caller) -> list[JobTotals]:
    """Counts every task of every job that the caller may see."""
    caller.require_reader()
    where = Where(EXISTS).given("j.entitlement = {}", caller.entitlement)
    query = f"""SELECT state, count(*) AS jobs, sum(wanted) AS tasks, sum(up) AS healthy
        FROM ({_SUMMARIES} WHERE {where} OFFSET 0) each GROUP BY state"""
    totals: dict[str, JobTotals] = {}
    for each in homes.of_team(tx, caller.entitlement):
        for part in each.select(JobTotals, query, **where.parameters):
            if (total := totals.setdefault(part.state, part)) is not part:
                total.jobs += part.jobs
                total.tasks += part.tasks
                total.healthy += part.healthy
    return sorted(totals.values(), key=lambda each: (-each.jobs, each.state))


_RESTARTS_AND_UNHEALTHY = f"""SELECT coalesce(sum(a.restarts), 0), count(*) FILTER (
        WHERE NOT s.healthy AND s.state IN ('running', 'restarting', 'failed') AND NOT EXISTS (
            SELECT FROM operations WHERE job = t.job AND index = t.index AND outcome IS NULL))
    FROM tasks t {TASK_JOINS} WHERE t.job = %(job)s AND t.role = 'regular'"""


def restarts_and_unhealthy(tx: Transaction, job: str) -> tuple[int, int]:
    """How often its tasks have crashed, and how many are down with no operation under way."""
    restarts, unhealthy = tx.tuples(_RESTARTS_AND_UNHEALTHY, job=job)[0]
    return restarts, unhealthy


def count_jobs(tx: Transaction, entitlements: list[str], condition: str = EXISTS) -> Counter[str]:
    """How many jobs `j` of each entitlement meet the SQL condition."""
    kept_in = "SELECT store, array_agg(name) FROM entitlements WHERE name = ANY(%(n)s) GROUP BY 1"
    by_store = dict(tx.tuples(kept_in, n=entitlements))
    query = (
        "SELECT entitlement, count(*) FROM jobs j "
        f"WHERE entitlement = ANY(%(n)s) AND {condition} GROUP BY 1"
    )
    counts: Counter[str] = Counter()
    for each in tx.each_store(by_store):
        counts.update(dict(each.tuples(query, n=by_store[each.store])))
    return counts
