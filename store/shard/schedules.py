"""Which Temporal Schedules should exist."""

from dataclasses import dataclass

from ...schemas.messages import scheduled
from ...schemas.settings import Settings
from ...schemas.tables.elastic import CronFiring
from ..db import Transaction
from .autoscaling import RUNNING_WITH

# OpenTwine changes and deletes any schedule whose id has this prefix.
PREFIX = "opentwine/"


@dataclass(frozen=True)
class Wanted:
    workflow: str
    # Seconds between runs, or a cron line.
    when: float | str
    arguments: tuple[str, ...] = ()


def wanted(tx: Transaction, settings: Settings) -> tuple[dict[str, Wanted], bool]:
    """Returns them by schedule id, and whether every store could be read."""
    stores = list(tx.each_store())
    found = {
        f"{PREFIX}cron/{job}": Wanted(scheduled.CRON_RUN, cron, (job,))
        for each in stores
        for job, cron in each.tuples(
            f"SELECT j.name, r.spec ->> 'schedule' FROM {RUNNING_WITH.format('schedule')}"
        )
    }
    autoscaled = f"SELECT true FROM {RUNNING_WITH.format('autoscale')} LIMIT 1"
    if any(each.value(autoscaled) for each in stores):
        found[f"{PREFIX}autoscale"] = Wanted(scheduled.AUTOSCALE, settings.autoscale_interval)
    if settings.rebalance_interval:
        found[f"{PREFIX}rebalance"] = Wanted(scheduled.REBALANCE, settings.rebalance_interval)
    return found, not tx.group.missing


def is_first_firing(tx: Transaction, job: str, run_id: str) -> bool:
    """False if this run of `CronRun` has fired the job's schedule before."""
    then = (
        "ON CONFLICT (job) DO UPDATE SET run_id = EXCLUDED.run_id "
        "WHERE cron_firings.run_id != EXCLUDED.run_id RETURNING job"
    )
    return bool(tx.insert(CronFiring, [{"job": job, "run_id": run_id}], then))
