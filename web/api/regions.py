"""Regions, and rollouts through them."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query

from ...activities import global_commands, region_requests
from ...formats.documents import parse_job
from ...schemas.errors import Conflict
from ...schemas.messages.regions import (
    AddPeer,
    GlobalStatus,
    RegionRequest,
    RegionStatus,
    RegionView,
    RollGlobally,
)
from ...schemas.views.common import Deleted
from ...store.directory import global_rollouts, peers
from .common import NamePath, SessionDep

router = APIRouter(tags=["regions"])


@router.get("/regions")
async def list_regions(session: SessionDep) -> list[RegionView]:
    """This region, then those that were added."""
    return await session.read(peers.list_regions, session.services.settings.region)


@router.put("/regions/{region}")
async def add_region(session: SessionDep, region: NamePath, body: AddPeer) -> RegionView:
    return await session.change(peers.add, session.services.settings, region, body)


@router.delete("/regions/{region}")
async def remove_region(session: SessionDep, region: NamePath) -> Deleted:
    await session.change(peers.remove, region)
    return Deleted(kind="region", name=region)


@router.post("/regions/{region}/orders")
async def take_order(session: SessionDep, region: NamePath, body: RegionRequest) -> RegionStatus:
    """For another region's `GlobalRollout`. `region` must be this one's name."""
    session.caller.require_manager(body.entitlement)
    if region != (local := session.services.settings.region):
        raise Conflict(f"its address leads to the region {local}, not {region}")
    return await session.change(region_requests.carry_out, body)


@router.post("/global-rollouts")
async def start_global_rollout(session: SessionDep, body: RollGlobally) -> GlobalStatus:
    """Starts `GlobalRollout`, superseding one of the same job that has another spec."""
    local = session.services.settings.region
    spec = await asyncio.to_thread(parse_job, body.spec)
    return await session.change(global_commands.start, local, spec)


@router.get("/global-rollouts/{job}")
async def global_rollout_status(
    session: SessionDep,
    job: NamePath,
    id: Annotated[int | None, Query(ge=1, lt=2**63, description="Default: the latest.")] = None,
) -> GlobalStatus:
    return await session.read(global_rollouts.status, job, id)


@router.post("/global-rollouts/{job}/cancel")
async def cancel_global_rollout(session: SessionDep, job: NamePath) -> GlobalStatus:
    """Stops the rollout from changing any more regions. No region is reverted."""
    return await session.change(global_commands.cancel, job)
