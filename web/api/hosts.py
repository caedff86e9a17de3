"""Hosts."""

from collections import Counter

from fastapi import APIRouter

from ...schemas.errors import BadInput
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.hosts import (
    Failover,
    HostDrain,
    HostGroup,
    HostHealth,
    HostState,
    HostStatus,
    HostView,
    Imported,
    ImportHosts,
)
from ...store.broker import health as liveness
from ...store.broker import hosts as inventory
from ...store.views import hosts
from . import live
from .common import PAGED, AfterName, Limit, NamePath, SessionDep

router = APIRouter(tags=["hosts"])


@router.get("/hosts", responses=PAGED)
async def list_hosts(
    session: SessionDep,
    state: HostState | None = None,
    health: HostHealth | None = None,
    drain: HostDrain | None = None,
    only: HostGroup | None = None,
    datacenter: str | None = None,
    power_domain: str | None = None,
    rack: str | None = None,
    entitlement: str | None = None,
    lent_to: str | None = None,
    profile: str | None = None,
    free: bool = False,
    prefix: str | None = None,
    search: str | None = None,
    after: AfterName = None,
    limit: Limit = DEFAULT_PAGE,
) -> list[HostView]:
    return await session.page(
        hosts.list_hosts,
        state=state,
        health=health,
        drain=drain,
        only=only,
        datacenter=datacenter,
        power_domain=power_domain,
        rack=rack,
        entitlement=entitlement,
        lent_to=lent_to,
        profile=profile,
        free=free,
        prefix=prefix,
        search=search,
        after=after,
        limit=limit,
    )


@router.post("/hosts")
async def import_hosts(session: SessionDep, body: ImportHosts) -> Imported:
    """Adds new hosts, and updates the given fields of existing ones."""
    session.caller.require_fleet_operator("import hosts")
    name, times = Counter(host.name for host in body.hosts).most_common(1)[0]
    if times > 1:
        raise BadInput(f"the host {name} is listed {times} times")
    added = await session.services.run(
        inventory.import_hosts, body.hosts, session.caller.name, replace=body.replace
    )
    return Imported(added=added, updated=len(body.hosts) - added)


@router.get("/hosts/{host}")
async def host_status(session: SessionDep, host: NamePath) -> HostStatus:
    return await live.host_status(session, host)


@router.post("/hosts/{host}/fence")
async def fence_host(session: SessionDep, host: NamePath) -> HostStatus:
    """Confirms that nothing runs on a silent host, so that its tasks may start elsewhere."""
    await session.change(liveness.fence, host)
    return await live.host_status(session, host)


@router.get("/failover")
async def failover_status(session: SessionDep) -> Failover:
    return await session.read(hosts.failover_status)


@router.post("/failover/release")
async def release_brake(session: SessionDep) -> Failover:
    """Lets failover go ahead for the hosts that are silent now."""
    await session.change(liveness.release_brake)
    return await session.read(hosts.failover_status)
