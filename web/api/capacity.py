"""Capacity, rebalancing and power."""

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool

from ...activities import rebalancing
from ...schemas.views.capacity import Capacity, HostType, WhatIf
from ...schemas.views.rebalancing import (
    PowerLimitView,
    PowerPushed,
    PushPower,
    Rebalanced,
    RebalanceNow,
    SetPowerLimit,
)
from ...store.broker import power
from ...store.views import capacity
from .common import SessionDep
from .live import power_limits

router = APIRouter(tags=["capacity"])


@router.get("/capacity")
async def capacity_report(session: SessionDep, entitlement: str | None = None) -> Capacity:
    """Quota, use, loans and stranded resources, and what a power failure would leave."""
    usage = await session.services.brokers.job_usage()
    found = await session.read(capacity.survey, usage, entitlement)
    return await run_in_threadpool(capacity.report, found)


@router.post("/capacity/what-if")
async def capacity_what_if(
    session: SessionDep, body: HostType, entitlement: str | None = None
) -> WhatIf:
    """Packs today's tasks onto hosts of another type. Changes nothing."""
    found = await session.read(capacity.survey, {}, entitlement)
    return await run_in_threadpool(capacity.what_if, found, body)


@router.post("/rebalance")
async def rebalance(session: SessionDep, body: RebalanceNow | None = None) -> Rebalanced:
    """Plans moves from the latest measurements and, unless `dry_run`, requests them."""
    work = rebalancing.preview if body and body.dry_run else rebalancing.relieve
    services = session.services
    usage = await services.brokers.usage(tasks=True)
    return await run_in_threadpool(
        work, services.database, services.settings, usage, session.caller
    )


@router.get("/power/limits")
async def list_power_limits(session: SessionDep) -> list[PowerLimitView]:
    return await power_limits(session)


@router.post("/power/limits")
async def set_power_limit(session: SessionDep, body: SetPowerLimit) -> list[PowerLimitView]:
    """Sets or removes one limit, and returns all."""
    await session.change(power.set_limit, body)
    return await power_limits(session)


@router.post("/power/readings")
async def push_power(session: SessionDep, body: PushPower) -> PowerPushed:
    """Reports hosts' power. For ten minutes it replaces the estimate from their CPU use."""
    return await session.change(power.push_readings, body.watts)
