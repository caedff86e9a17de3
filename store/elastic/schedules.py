"""Which Temporal Schedules should exist, and what a cron job's does when it fires."""

from dataclasses import dataclass

from ...schemas.messages import scheduled
from ...schemas.settings import Settings
from ...schemas.tables.elastic import CronFiring
from ...schemas.tables.jobs import Job
from ..db.database import Transaction
from ..shard.jobs import commit_change, next_generation, spec_of
from .autoscaling import RUNNING_WITH

# Every schedule whose id begins so is ours to change and delete.
PREFIX = "opentwine/"
AUTHOR = "schedule"


@dataclass(frozen=True)
class Wanted:
    workflow: str
    # Seconds between runs, or a cron line.
    when: float | str
    arguments: tuple[str, ...] = ()


def wanted(tx: Transaction, settings: Settings) -> dict[str, Wanted]:
    """By schedule id."""
    found = {
        f"{PREFIX}cron/{job}": Wanted(scheduled.CRON_RUN, cron, (job,))
        for job, cron in tx.tuples(
            f"SELECT j.name, r.spec ->> 'schedule' FROM {RUNNING_WITH.format('schedule')}"
        )
    }
    if tx.value(f"SELECT true FROM {RUNNING_WITH.format('autoscale')} LIMIT 1"):
        found[f"{PREFIX}autoscale"] = Wanted(scheduled.AUTOSCALE, settings.autoscale_interval)
    if settings.rebalance_interval:
        found[f"{PREFIX}rebalance"] = Wanted(scheduled.REBALANCE, settings.rebalance_interval)
    return found


def fire(tx: Transaction, name: str, run_id: str) -> bool:
    """Begins a cron job's next run. False if it did not."""
    job = tx.get(Job, name, lock=True)
    if job is None or job.goal != "run" or not spec_of(tx, job).schedule:
        return False
    last = tx.get(CronFiring, name)
    if last and last.run_id == run_id:
        return False
    tx.upsert("cron_firings", ["job"], [{"job": name, "run_id": run_id}])
    if job.paused or _is_running(tx, job):
        why = "the job is paused" if job.paused else "the last one is still going"
        message = f"skipped a scheduled run: {why}"
        tx.record("job.run_skipped", message, author=AUTHOR, entitlement=job.entitlement, job=name)
        return False
    job.restart_before = next_generation(tx, job)
    commit_change(tx, job, AUTHOR, "job.run_started", "began a scheduled run")
    return True


def _is_running(tx: Transaction, job: Job) -> bool:
    """Also true of a run that waits for room, or that the gate has yet to see."""
    if not job.restart_before:
        return False
    finished = tx.value(
        "SELECT count(*) FROM tasks WHERE job = %(job)s AND role = 'regular' "
        "AND outcome IS NOT NULL AND NOT serving AND generation >= %(began)s",
        job=job.name,
        began=job.restart_before,
    )
    return bool(finished < job.count)
