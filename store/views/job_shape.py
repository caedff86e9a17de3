"""A job summed up in SQL, so that its page is the same size for 5 tasks and for 15,000."""

from ...schemas.access import Caller
from ...schemas.views.jobs import OperationView
from ...schemas.views.work import GridCell, OperationGroup, SpreadRow
from ..db import Transaction
from ..directory import homes
from ..shard.jobs import require_job
from .tasks import IS_LISTED, OPERATION_REASON, TASK_JOINS, operations_of

MOST_CELLS = 300

_LISTED = f"t.job = %(job)s AND {IS_LISTED.format(goal='%(goal)s')}"
_GRID = f"""SELECT revision, min(first) AS first, max(last) AS last, min(operation) AS operation,
    json_object_agg(state, tasks) AS states FROM (
        SELECT t.revision, t.index / %(width)s AS block, min(t.index) AS first,
            max(t.index) AS last, count(*) AS tasks, min(o.kind) AS operation,
            s.condition AS state
        FROM tasks t {TASK_JOINS} LEFT JOIN (SELECT index, min(kind) AS kind FROM operations
            WHERE job = %(job)s AND outcome IS NULL AND %(width)s = 1 GROUP BY index) o
            ON o.index = t.index
        WHERE {_LISTED} GROUP BY 1, 2, 7) by_state
    GROUP BY revision, block ORDER BY revision DESC, block"""
_SPREAD = """SELECT datacenter, sum(tasks) AS tasks, count(DISTINCT power_domain) AS power_domains,
    count(*) AS racks, sum(hosts) AS hosts, max(tasks) AS most_in_a_rack FROM (
        SELECT h.datacenter, h.power_domain, h.rack, sum(tasks) AS tasks, count(*) AS hosts
        FROM (SELECT host, count(*) AS tasks FROM tasks WHERE job = %(job)s AND attached
            AND role != 'retired' GROUP BY host) t,
        LATERAL (SELECT * FROM hosts WHERE name = t.host LIMIT 1) h GROUP BY 1, 2, 3) by_rack
    GROUP BY datacenter ORDER BY datacenter"""
_APPROVABLE = "state = 'pending' AND gated AND NOT overridden"
_OPERATIONS = f"""SELECT kind, cause, state, count(*) AS count, min(created_at) AS since,
    {OPERATION_REASON} AS reason,
    (array_agg(index ORDER BY index))[1:8] AS tasks, min(deadline) AS deadline,
    bool_or({_APPROVABLE}) AS approvable
    FROM operations WHERE job = %(job)s AND outcome IS NULL GROUP BY 1, 2, 3, 6
    ORDER BY state = 'pending', min(created_at), min(index) LIMIT %(limit)s"""


def task_grid(tx: Transaction, caller: Caller, name: str) -> list[GridCell]:
    """Newest revision first."""
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    count, top = tx.tuples(
        f"SELECT count(*), max(index) FROM tasks t WHERE {_LISTED}", job=name, goal=job.goal
    )[0]
    width = 1 if count <= MOST_CELLS else top // MOST_CELLS + 1
    return tx.select(GridCell, _GRID, job=name, goal=job.goal, width=width)


def spread(tx: Transaction, caller: Caller, name: str) -> list[SpreadRow]:
    tx = homes.of_job(tx, name)
    require_job(tx, caller, name)
    return tx.select(SpreadRow, _SPREAD, job=name)


def operation_groups(
    tx: Transaction, caller: Caller, name: str, limit: int
) -> list[OperationGroup]:
    """Operations in progress come first, then those that have waited longest."""
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    reason = job.gate_reason or job.controller_fault
    return tx.select(OperationGroup, _OPERATIONS, job=name, gate_reason=reason, limit=limit)


def awaiting_approval(
    tx: Transaction, caller: Caller, name: str, limit: int
) -> list[OperationView]:
    tx = homes.of_job(tx, name)
    job = require_job(tx, caller, name)
    tasks = tx.values(
        f"SELECT index FROM operations WHERE job = %(job)s AND outcome IS NULL AND {_APPROVABLE} "
        "ORDER BY index LIMIT %(limit)s",
        job=name,
        limit=limit,
    )
    return operations_of(tx, job, tasks=tasks).items
