"""A job's tasks, their attempts and their operations."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.tables.jobs import Job
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.jobs import AttemptView, OperationView, TaskView
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..shard.jobs import require_job

# For each slot `t`: its latest attempt `a`, its host `h`, and `s.state` and `s.healthy`.
# `LIMIT 1` forces look-ups by key, even if PostgreSQL's statistics are out of date.
TASK_JOINS = """
    LEFT JOIN LATERAL (SELECT * FROM attempts WHERE t.generation > 0
        AND (job, index, generation) = (t.job, t.index, t.generation) LIMIT 1) a ON true
    LEFT JOIN LATERAL (SELECT name, state, kind, address, datacenter, rack FROM hosts WHERE name =
        coalesce(t.host, CASE WHEN t.outcome IS NOT NULL THEN a.host END) LIMIT 1) h ON true
    CROSS JOIN LATERAL (SELECT CASE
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
        ELSE 'starting' END AS state) named
    CROSS JOIN LATERAL (SELECT named.state, named.state = 'running' AND a.healthy AS healthy) s
"""
# A slot that is kept only for its volume is listed only while the job is not running.
IS_LISTED = "(t.role != 'retired' OR {goal} != 'run')"

_TASKS = f"""SELECT t.index, h.name AS host, s.state, s.healthy, t.revision, t.role, t.generation,
    h.address, h.datacenter, h.rack,
    CASE WHEN s.state IN ('running', 'stopping') THEN a.pid END AS pid,
    coalesce(CASE WHEN t.attached THEN a.ports END, t.place -> 'ports', '{{}}') AS ports,
    coalesce(a.restarts, 0) AS restarts, a.exit_code,
    CASE WHEN s.state != 'pending' THEN a.started_at END AS started_at,
    CASE WHEN s.state = 'pending' THEN ''
        WHEN s.state = 'lost' THEN h.name || ' is lost'
        WHEN h.state = 'suspect' AND t.attached THEN h.name || ' is not answering'
        ELSE coalesce(a.reason, '') END AS reason
    FROM tasks t {TASK_JOINS}"""

_OPERATIONS = """SELECT job || '.' || number AS id, kind, cause, index AS task, state, revision,
    from_host AS host, to_host AS to, deadline, created_at,
    CASE WHEN reason = '' AND state = 'pending' THEN %(gate_reason)s ELSE reason END AS reason
    FROM operations"""


def tasks_of(
    tx: Transaction,
    job: Job,
    *,
    state: str | None = None,
    host: str | None = None,
    after: int | None = None,
    limit: int | None = None,
) -> Page[TaskView]:
    where = Where("t.job = %(job)s", IS_LISTED.format(goal="%(goal)s"), job=job.name, goal=job.goal)
    where.given("s.state = {}", state).given("h.name = {}", host).given("t.index > {}", after)
    page = select_page(tx, TaskView, _TASKS, where, "t.index", limit, lambda task: task.index)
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
) -> Page[TaskView]:
    job = require_job(tx, caller, name)
    return tasks_of(tx, job, state=state, host=host, after=after, limit=limit)


def list_operations(
    tx: Transaction,
    caller: Caller,
    name: str,
    *,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[OperationView]:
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
    require_job(tx, caller, name)
    where = Where("job = %(job)s", "index = %(index)s", job=name, index=index)
    slot = f"SELECT true FROM tasks WHERE {where}"
    where.given("generation < {}", after)
    query, order = "SELECT * FROM attempts", "generation DESC"
    page = select_page(tx, AttemptView, query, where, order, limit, lambda each: each.generation)
    if not page.items and after is None and not tx.value(slot, job=name, index=index):
        raise NotFound(f"job {name} has no task {index}")
    return page
