"""Problems that last, and so have no one moment at which the code could record an event."""

from ...planning.records import Event
from ...schemas.units import format_duration
from ..db import Transaction
from . import jobs, maintenance
from .tasks import TASK_JOINS


def current_problems(tx: Transaction, long_wait: float) -> dict[tuple[str, str], Event]:
    """Those in this store, by kind and by the name of the job or maintenance."""
    found = {}
    for job, entitlement, tasks, index in tx.tuples(
        f"""SELECT j.name, j.entitlement, count(*), min(t.index) FROM attempts c
        JOIN tasks t USING (job, index, generation) JOIN jobs j ON j.name = t.job {TASK_JOINS}
        WHERE c.short_runs >= 2 AND c.state != 'exited' AND s.condition = 'crash_loop'
        GROUP BY 1, 2"""
    ):
        others = f" (and {tasks - 1} more)" * (tasks > 1)
        logs = f"tw logs {job} --task {index} --previous"
        message = f"task {index}{others} keeps crashing; see `{logs}`"
        found["job.crash_loop", job] = Event(
            "job.crash_loop", message, job=job, entitlement=entitlement
        )
    for job, entitlement, reason in tx.tuples(
        f"""SELECT name, entitlement, {jobs.WAITING} FROM jobs j
        WHERE {jobs.WAITS} AND {jobs.WAITING_SINCE} < %(since)s""",
        since=tx.now - long_wait,
    ):
        message = f"no progress for {format_duration(long_wait)}: {reason}"
        found["job.held", job] = Event("job.held", message, job=job, entitlement=entitlement)
    for job, entitlement, fault in tx.tuples(
        f"SELECT name, entitlement, {jobs.BACKUP_FAULT} FROM jobs j WHERE {jobs.BACKUP_IS_OVERDUE}"
    ):
        found["backup.overdue", job] = Event(
            "backup.overdue", fault, job=job, entitlement=entitlement
        )
    for name in tx.values(
        f"""SELECT name FROM maintenances m WHERE {maintenance.WAITS} AND state != 'paused'
            AND (needs_person OR greatest(progress_at, starts_at) < %(since)s)
            AND NOT (drain AND {maintenance.DONE} = {maintenance.TOTAL})""",
        since=tx.now - long_wait,
    ):
        # Every team can read this event, and the reason may name another team's job.
        message = f"maintenance {name} is blocked; `tw maintenance status {name}` says why"
        data = {"maintenance": name}
        found["maintenance.blocked", name] = Event("maintenance.blocked", message, data=data)
    return found


def recorded_problems(tx: Transaction) -> set[tuple[str, str]]:
    return {(kind, name) for kind, name in tx.tuples("SELECT kind, name FROM problems")}
