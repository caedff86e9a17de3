"""A job's tasks, their attempts and their operations."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.tables.jobs import Job
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.jobs import AttemptView, OperationView, TaskView
from ..db import Transaction
from ..db.paging import Page, Where, count_rows, select_page
from ..directory import homes
from ..shard.jobs import require_job

# A task that keeps ending soon is in a crash loop until a run has clearly outlasted the last.
_CRASH_LOOP = """a.short_runs >= 2 AND (a.state = 'backoff' OR extract(epoch FROM now())
    < a.run_started_at + greatest(30, 2 * a.last_run_seconds))"""
# The one place that says how a task is. For each slot `t` it gives the latest attempt `a`, the
# stray `y` that runs in its place, its host `h`, and `s.state`, `s.healthy` and `s.condition`.
# `LIMIT 1` forces look-ups by key, even if PostgreSQL's statistics are out of date.
TASK_JOINS = f"""
    LEFT JOIN LATERAL (SELECT * FROM attempts WHERE t.generation > 0
        AND (job, index, generation) = (t.job, t.index, t.generation) LIMIT 1) a ON true
    LEFT JOIN LATERAL (SELECT * FROM strays WHERE coalesce(a.state, 'exited') = 'exited'
        AND (job, index) = (t.job, t.index) AND generation > t.generation AND state = 'running'
        ORDER BY generation DESC LIMIT 1) y ON true
    LEFT JOIN LATERAL (SELECT name, state, kind, address, datacenter, rack FROM hosts WHERE name =
        coalesce(y.host, t.host, CASE WHEN t.outcome IS NOT NULL THEN a.host END) LIMIT 1) h ON true
    CROSS JOIN LATERAL (SELECT CASE
        WHEN y.host IS NOT NULL THEN 'running'
        WHEN t.outcome IS NOT NULL AND NOT (t.attached AND a.state != 'exited') THEN t.outcome
        WHEN t.role = 'retired' THEN 'stopped'
        WHEN NOT t.attached THEN CASE WHEN t.role IN ('regular', 'spare') THEN 'pending'
            ELSE 'stopped' END
        WHEN a.state = 'exited' THEN 'stopped'
        WHEN h.state = 'lost' THEN 'lost'
        WHEN a.state IS NULL THEN CASE WHEN t.serving THEN 'placed' ELSE 'stopped' END
        WHEN NOT t.serving OR a.state = 'stopping' THEN 'stopping'
        WHEN a.state = 'running' THEN 'running'
        WHEN a.state = 'backoff' THEN 'restarting'
        ELSE 'starting' END AS state OFFSET 0) named
    CROSS JOIN LATERAL (SELECT named.state,
        named.state = 'running' AND coalesce(y.healthy, a.healthy) AND h.state = 'healthy'
            AS healthy,
        CASE WHEN named.state NOT IN ('running', 'starting', 'restarting') THEN named.state
            WHEN h.state != 'healthy' THEN 'silent'
            WHEN y.host IS NOT NULL THEN 'not_adopted'
            WHEN a.cannot_start OR t.refused_since IS NOT NULL THEN 'cannot_start'
            WHEN {_CRASH_LOOP} THEN 'crash_loop'
            WHEN named.state != 'running' THEN named.state
            WHEN a.healthy THEN 'healthy' ELSE 'unhealthy' END AS condition) s
"""
# A slot that is kept only for its volume is listed only while the job is not running.
IS_LISTED = "(t.role != 'retired' OR {goal} != 'run')"
# It has not succeeded, is meant to run, and does not run well.
_IS_UNHEALTHY = """t.role IN ('regular', 'spare') AND s.state NOT IN ('succeeded', 'placed')
    AND (NOT s.healthy OR s.condition = 'crash_loop')"""

_TASKS = f"""SELECT t.index, h.name AS host, s.state, s.healthy, s.condition, t.revision, t.role,
    t.generation, h.address, h.datacenter, h.rack,
    CASE WHEN s.state IN ('running', 'stopping') THEN coalesce(y.pid, a.pid) END AS pid,
    coalesce(y.ports, CASE WHEN t.attached THEN a.ports END, t.place -> 'ports', '{{}}') AS ports,
    coalesce(y.restarts, a.restarts, 0) AS restarts,
    CASE WHEN y.host IS NULL THEN a.exit_code END AS exit_code,
    CASE WHEN y.host IS NULL AND s.state NOT IN ('pending', 'lost') THEN a.parts END AS parts,
    CASE WHEN %(is_batch)s THEN t.failures + (s.state NOT IN ('pending', 'failed'))::int END
        AS tries,
    CASE WHEN s.state != 'pending' AND y.host IS NULL
        THEN coalesce(a.run_started_at, a.started_at) END AS started_at,
    CASE WHEN s.state = 'pending' THEN ''
        WHEN s.state = 'lost' THEN h.name || ' is lost'
        WHEN h.state = 'suspect' AND t.attached THEN h.name || ' is not answering'
        WHEN y.host IS NOT NULL THEN 'running, and not yet adopted; see `tw stray list`'
        WHEN t.host_error != '' AND t.attached THEN t.host_error
        WHEN a.reload_error != '' AND s.healthy THEN 'It cannot reload: ' || a.reload_error || '.'
        WHEN s.condition = 'crash_loop' THEN concat_ws(' ',
            format('It is in a crash loop: its last run ended after %%ss.',
                round(a.last_run_seconds)),
            coalesce(nullif(a.reason, ''), 'It exited with code ' || a.exit_code || '.'))
        ELSE coalesce(a.reason, '') END AS reason
    FROM tasks t {TASK_JOINS}"""

# For a row of `operations`: why it is needed, if its host has changed, and what it waits for.
OPERATION_REASON = """concat_ws('; ', nullif(why, ''),
    CASE WHEN overridden AND state = 'pending' THEN 'approved by an operator, and waiting' END,
    nullif(CASE WHEN reason = '' AND state = 'pending' THEN %(gate_reason)s ELSE reason END, ''))"""
_OPERATIONS = f"""SELECT job || '.' || number AS id, kind, cause, index AS task, state, revision,
    from_host AS host, to_host AS to, deadline, created_at, {OPERATION_REASON} AS reason,
    overridden OR state != 'pending' AS approved FROM operations"""


def tasks_of(
    tx: Transaction,
    job: Job,
    *,
    state: str | None = None,
    host: str | None = None,
    after: int | None = None,
    limit: int | None = None,
    count: bool = False,
) -> Page[TaskView]:
    """`state` is a state or a condition. `unhealthy` finds every task that is down or failing."""
    where = Where("t.job = %(job)s", IS_LISTED.format(goal="%(goal)s"), job=job.name, goal=job.goal)
    where.parameters["is_batch"] = job.type == "batch"
    where.given("h.name = {}", host).when(state == "unhealthy", _IS_UNHEALTHY)
    where.given("{} IN (s.state, s.condition)", None if state == "unhealthy" else state)
    total = count_rows(tx, _TASKS, where) if count else None
    where.given("t.index > {}", after)
    page = select_page(tx, TaskView, _TASKS, where, "t.index", limit, lambda t: t.index, total)
    _explain_idle(tx, job, page.items)
    return page


def _explain_idle(tx: Transaction, job: Job, tasks: list[TaskView]) -> None:
    """Gives each task that is not running the reason from its operation."""
    idle = {task.index: task for task in tasks if task.state in ("pending", "stopped", "lost")}
    if not idle:
        return
    for op in operations_of(tx, job, tasks=list(idle)).items:
        task = idle[op.task]
        task.reason = op.reason or task.reason
        if task.state == "pending":
            task.host = task.host or op.to


def operations_of(
    tx: Transaction,
    job: Job,
    *,
    tasks: list[int] | None = None,
    after: int | None = None,
    limit: int | None = None,
) -> Page[OperationView]:
    """The open operations, in order of task. A task has at most one."""
    reason = job.gate_reason or job.controller_fault
    where = Where("job = %(job)s", "outcome IS NULL", job=job.name, gate_reason=reason)
    where.given("index = ANY({}::integer[])", tasks).given("index > {}", after)
    return select_page(tx, OperationView, _OPERATIONS, where, "index", limit, lambda op: op.task)


def list_tasks(
    tx: Transaction,
    caller: Caller,
    name: str,
    *,
    state: str | None = None,
    host: str | None = None,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
    count: bool = False,
) -> Page[TaskView]:
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    return tasks_of(tx, job, state=state, host=host, after=after, limit=limit, count=count)


def list_operations(
    tx: Transaction,
    caller: Caller,
    name: str,
    *,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[OperationView]:
    tx = homes.of_job(tx, name)
    return operations_of(tx, require_job(tx, caller, name), after=after, limit=limit)


def list_attempts(
    tx: Transaction,
    caller: Caller,
    name: str,
    index: int,
    *,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[AttemptView]:
    """Newest first."""
    tx = homes.of_job(tx, name)
    require_job(tx, caller, name)
    where = Where("job = %(job)s", "index = %(index)s", job=name, index=index)
    slot = f"SELECT true FROM tasks WHERE {where}"
    where.given("generation < {}", after)
    query, order = "SELECT * FROM attempts", "generation DESC"
    page = select_page(tx, AttemptView, query, where, order, limit, lambda each: each.generation)
    if not page.items and after is None and not tx.value(slot, job=name, index=index):
        raise NotFound(f"job {name} has no task {index}")
    return page
