"""The activities of `Autoscale`, `Rebalance` and `CronRun`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import httpx
from temporalio import activity

from ..planning import jobs as commands
from ..planning.autoscale import Reading
from ..schemas.access import SYSTEM
from ..schemas.errors import NotFound, Unavailable
from ..schemas.job import PrometheusMetric
from ..schemas.messages import scheduled
from ..store.db import Transaction
from ..store.directory import homes, metric_sources
from ..store.directory.shards import Frozen
from ..store.shard import autoscaling as scaled_jobs
from ..store.shard import metrics, schedules
from . import autoscaling, faults, job_commands, prometheus, rebalancing
from .context import Control, with_heartbeats

log = logging.getLogger(__name__)

_JOBS_PER_PAGE = 100
_LONGEST_CONFIRMATION = 60.0


async def _fault_of(work: Awaitable[object], what: str) -> str:
    """An error in one job must not stop the other jobs from being scaled."""
    try:
        await work
    except Frozen:
        pass  # Its entitlement's move may last, and the next run tries again.
    except Unavailable:
        raise
    except Exception as error:
        log.exception("cannot %s", what)
        return faults.describe(error)
    return ""


class Scheduled:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._database, self._settings = control.database, control.settings

    def activities(self) -> list[Callable[..., Any]]:
        return [self.scale_jobs, self.find_trouble, self.relieve_trouble, self.start_cron_run]

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        return prometheus.new_client()

    @activity.defn(name=scheduled.SCALE_JOBS)
    async def scale_jobs(self, after: str) -> scheduled.ScaledPage:
        return await with_heartbeats(self._scale_page(after))

    async def _scale_page(self, after: str) -> scheduled.ScaledPage:
        jobs = await self._database.call(scaled_jobs.jobs_to_scale, after, _JOBS_PER_PAGE)
        queries = list({query for _, query in jobs if query})
        key = self._settings.secret_key
        urls = await self._database.call(metric_sources.urls, key) if queries else {}
        readings = await asyncio.gather(*(self._ask(urls, query) for query in queries))
        answers = dict(zip(queries, readings, strict=True))
        names, warm_up = [name for name, _ in jobs], self._settings.autoscale_warm_up
        tasks = await self._database.call(metrics.warm_tasks, names, warm_up)
        usage = await self._control.brokers.job_usage(tasks)
        for name, query in jobs:
            queried = (query, answers[query]) if query else None
            scaling = self._database.call(
                autoscaling.scale, self._settings, name, queried, usage.get(name)
            )
            if fault := await _fault_of(scaling, f"autoscale job {name}"):
                await self._database.call(scaled_jobs.note_fault, name, fault)
        if len(jobs) == _JOBS_PER_PAGE:
            return scheduled.ScaledPage(next=jobs[-1][0])
        for pool in await self._database.call(scaled_jobs.pools_expecting_peaks):
            recalling = self._database.call(autoscaling.recall_for_peak, pool)
            await _fault_of(recalling, f"recall hosts for {pool}")
        return scheduled.ScaledPage()

    async def _ask(self, urls: dict[str, str | None], metric: PrometheusMetric) -> Reading | str:
        source = metric.prometheus
        if source not in urls:
            return f"an admin has yet to run `tw metric source add {source} URL`"
        if (url := urls[source]) is None:
            return f"the scheduler's TW_SECRET_KEY is not the one that {source} was added with"
        return await prometheus.query(self._http, source, url, metric.query)

    @activity.defn(name=scheduled.FIND_TROUBLE)
    async def find_trouble(self) -> scheduled.Trouble:
        usage = await with_heartbeats(self._control.brokers.usage(tasks=True))
        hosts = await self._control.in_thread(
            rebalancing.troubled_hosts, self._database, self._settings, usage
        )
        wait = min(_LONGEST_CONFIRMATION, self._settings.rebalance_interval / 2)
        return scheduled.Trouble(hosts=hosts, confirm_after=wait)

    @activity.defn(name=scheduled.RELIEVE_TROUBLE)
    async def relieve_trouble(self, trouble: scheduled.Trouble) -> int:
        """Returns the number of moves that it asked for."""
        usage = await with_heartbeats(self._control.brokers.usage(tasks=True))
        done = await self._control.in_thread(
            rebalancing.relieve, self._database, self._settings, usage, SYSTEM, trouble.hosts
        )
        return sum(move.requested for move in done.moves)

    @activity.defn(name=scheduled.START_CRON_RUN)
    async def start_cron_run(self, job: str) -> bool:
        run_id = activity.info().workflow_run_id or ""
        return await with_heartbeats(self._database.call(fire_schedule, job, run_id))


def fire_schedule(tx: Transaction, job: str, run_id: str) -> bool:
    """Begins a cron job's next run. Returns whether it did."""
    tx = homes.of_job(tx, job)
    try:
        first = schedules.is_first_firing(tx, job, run_id)
        return first and job_commands.run(
            tx, replace(SYSTEM, name="schedule"), job, commands.run_on_schedule
        )
    except NotFound:
        return False
