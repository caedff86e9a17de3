"""The fleet's map and list, and a host's page."""

import asyncio
from typing import Literal, get_args

from fastapi import Response

from ...schemas.views.fleet import Colouring, Place
from ...schemas.views.hosts import HostDrain, HostGroup, HostHealth
from ...store.views import events, hosts, work
from ..api import live
from ..api.common import NamePath
from .fleet_map import paint
from .visit import PAGE_SIZE, VisitDep, page_router

router = page_router("/hosts")


@router.get("")
async def host_list(
    visit: VisitDep,
    datacenter: str | None = None,
    power_domain: str | None = None,
    rack: str | None = None,
    colour: Colouring = "entitlement",
    prefix: str = "",
    search: str = "",
    state: str = "",
    health: str = "",
    drain: str = "",
    only: HostGroup | Literal[""] = "",
    entitlement: str = "",
    profile: str = "",
    lent_to: str = "",
    after: str | None = None,
) -> Response:
    place = Place(datacenter, power_domain, rack)
    drawn, listed = await asyncio.gather(
        visit.tally_live(live.fleet_map, place, colour),
        visit.listing(
            hosts.list_hosts,
            datacenter=datacenter,
            power_domain=power_domain,
            rack=rack,
            prefix=prefix.strip() or None,
            search=search.strip() or None,
            state=state or None,
            health=health or None,
            drain=drain or None,
            only=only or None,
            retired="retired" in (state, health),
            entitlement=entitlement.strip() or None,
            profile=profile or None,
            lent_to=lent_to or None,
            after=after,
            limit=PAGE_SIZE,
            count=True,
        ),
    )
    limits = (await visit.tally_live(live.power_limits)).value if colour == "power" else None
    return visit.show(
        "hosts",
        place=place,
        colour=colour,
        colourings=get_args(Colouring),
        healths=get_args(HostHealth),
        drains=get_args(HostDrain),
        groups=get_args(HostGroup),
        map=drawn,
        painted=drawn.value and paint(drawn.value, colour),
        hosts=listed,
        limits=sorted(limits or [], key=lambda each: -each.drawn / each.watts)[:10],
        failover=await visit.read(hosts.failover_status),
    )


@router.get("/{name}")
async def host_page(visit: VisitDep, name: NamePath) -> Response:
    host = await live.host_status(visit, name)
    drained = await visit.read(work.is_drained, name)
    recent = await visit.read(events.list_events, host=name, limit=12)
    gone = await visit.read(events.without_page, recent.items)
    return visit.show("host", host=host, events=recent, gone=gone, drained=drained)
