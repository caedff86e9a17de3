"""Maintenances, and draining and retiring hosts."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Body

from ...activities import maintenance_commands as commands
from ...activities import retirement
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.views import maintenance as m
from ...schemas.views.common import DEFAULT_PAGE, Deleted
from ...schemas.views.hosts import HostStatus
from ...store.views import maintenance as views
from ..undraining import undrain
from . import live
from .common import PAGED, AfterName, Limit, NamePath, Session, SessionDep, parse_as

router = APIRouter(tags=["maintenance"])

_Document = Annotated[dict[str, Any], Body(examples=[{"name": "patch", "hosts": ["host-1"]}])]


async def _command(
    session: Session, command: Callable[..., None], name: str, *arguments: object
) -> m.MaintenanceStatus:
    await session.change(command, name, *arguments, session.services.settings)
    return await maintenance_status(session, name)


@router.get("/maintenances", responses=PAGED)
async def list_maintenances(
    session: SessionDep,
    open_only: bool = False,
    prefix: str | None = None,
    after: AfterName = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[m.MaintenanceView]:
    return await session.page(
        views.list_maintenances, open_only=open_only, prefix=prefix, after=after, limit=limit
    )


@router.post("/maintenances")
async def apply_maintenance(session: SessionDep, document: _Document) -> m.MaintenanceApplied:
    """Creates or updates it. An unchanged document does nothing."""
    spec = await parse_as(MaintenanceSpec, document)
    action = await session.change(commands.apply, spec, session.services.settings)
    return m.MaintenanceApplied(action=action, status=await maintenance_status(session, spec.name))


@router.get("/maintenances/{maintenance}")
async def maintenance_status(session: SessionDep, maintenance: NamePath) -> m.MaintenanceStatus:
    return await session.read(views.maintenance_status, maintenance)


@router.delete("/maintenances/{maintenance}")
async def delete_maintenance(session: SessionDep, maintenance: NamePath) -> Deleted:
    """Deletes a finished maintenance, so that its document can be applied again."""
    await session.change(commands.delete, maintenance)
    return Deleted(kind="maintenance", name=maintenance)


@router.post("/maintenances/{maintenance}/cancel")
async def cancel_maintenance(session: SessionDep, maintenance: NamePath) -> m.MaintenanceStatus:
    return await _command(session, commands.cancel, maintenance)


@router.post("/maintenances/{maintenance}/pause")
async def pause_maintenance(session: SessionDep, maintenance: NamePath) -> m.MaintenanceStatus:
    return await _command(session, commands.pause, maintenance)


@router.post("/maintenances/{maintenance}/resume")
async def resume_maintenance(session: SessionDep, maintenance: NamePath) -> m.MaintenanceStatus:
    """Ends a pause or a halt, and tries failed hosts again."""
    return await _command(session, commands.resume, maintenance)


@router.post("/maintenances/{maintenance}/extend")
async def extend_maintenance(
    session: SessionDep, maintenance: NamePath, body: m.Extend
) -> m.MaintenanceStatus:
    return await _command(session, commands.extend, maintenance, body)


@router.post("/maintenances/{maintenance}/done")
async def hand_back_hosts(
    session: SessionDep, maintenance: NamePath, body: m.HandBack | None = None
) -> m.MaintenanceStatus:
    """Reports that the work is finished. The hosts return once they pass their checks."""
    return await _command(session, commands.hand_back, maintenance, body.hosts if body else [])


@router.post("/drain")
async def drain_hosts(session: SessionDep, body: m.DrainHosts) -> m.MaintenanceStatus:
    """Empties hosts, all at once, and keeps them empty until they are undrained."""
    name = await session.change(commands.drain, body, session.services.settings)
    return await maintenance_status(session, name)


@router.post("/undrain")
async def undrain_hosts(session: SessionDep, body: m.SomeHosts) -> list[HostStatus]:
    """Ends the hosts' drains. Maintenances, profile switches and recalls on them continue."""
    await undrain(session.services, session.caller, body.hosts)
    return await live.host_statuses(session, body.hosts)


@router.post("/hosts/{host}/retire")
async def retire_host(session: SessionDep, host: NamePath) -> HostStatus:
    """Takes an empty or a fenced host out of the fleet permanently."""
    await session.change(retirement.retire_host, host)
    return await live.host_status(session, host)
