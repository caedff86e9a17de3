"""The front page: how the fleet is, what waits, and what is under way."""

import asyncio

from fastapi import Response

from ...store.shard import restore
from ...store.views import events, fleet, hosts, jobs, maintenance, volumes, work
from .visit import VisitDep, page_router

router = page_router()

_ROWS = 10


@router.get("/")
async def overview(visit: VisitDep) -> Response:
    census, totals, some_jobs = await asyncio.gather(
        visit.tally(fleet.census),
        visit.tally(jobs.job_totals),
        visit.listing(jobs.list_jobs, limit=_ROWS),
    )
    recent = (await visit.read(events.list_events, limit=_ROWS)).items
    return visit.show(
        "overview",
        census=census,
        drains=await visit.read(hosts.drain_counts),
        totals=totals,
        jobs_waiting=await visit.read(jobs.list_jobs, waiting=True, limit=1, count=True),
        maintenances_waiting=await visit.read(
            maintenance.list_maintenances, waiting=True, limit=1, count=True
        ),
        faults=await visit.read(work.failing_workflows, _ROWS),
        backups=await visit.read(volumes.failing_backups, _ROWS),
        jobs=some_jobs,
        failover=await visit.read(hosts.failover_status),
        recovery=await visit.read(restore.status),
        silent_shards=await visit.read(work.silent_shards),
        waits=await visit.read(work.longest_waits, _ROWS),
        under_way=await visit.read(work.under_way, _ROWS),
        events=recent,
        gone=await visit.read(events.without_page, recent),
    )
