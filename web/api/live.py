"""The views that need what only the brokers know: hosts' usage and their latest heartbeats."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from ...schemas.access import Caller
from ...schemas.messages.live import LiveHost
from ...schemas.views.fleet import Colouring, FleetMap, Place
from ...schemas.views.hosts import HostStatus, HostUsage
from ...schemas.views.rebalancing import PowerLimitView
from ...store.broker import power
from ...store.db import Transaction
from ...store.views import fleet, hosts
from .common import Session


async def host_statuses(session: Session, names: Sequence[str]) -> list[HostStatus]:
    def read(tx: Transaction, caller: Caller) -> list[HostStatus]:
        return [hosts.host_status(tx, caller, name) for name in dict.fromkeys(names)]

    statuses, live = await session.read(read), await session.services.brokers.hosts(names)
    return [with_live_data(status, live.get(status.name)) for status in statuses]


def with_live_data(status: HostStatus, live: LiveHost | None) -> HostStatus:
    if live:
        status.seen_at = datetime.now(UTC) - timedelta(seconds=live.age)
        if live.usage and status.health == "healthy":
            status.usage = HostUsage(**live.usage.model_dump())
    return status


async def host_status(session: Session, name: str) -> HostStatus:
    return (await host_statuses(session, [name]))[0]


async def fleet_map(session: Session, place: Place, colouring: Colouring) -> FleetMap:
    usage = await session.services.brokers.usage() if fleet.needs_usage(colouring) else {}
    return await session.read(fleet.fleet_map, place, colouring, usage)


async def power_limits(session: Session) -> list[PowerLimitView]:
    limited = await session.services.run(power.limited_hosts)
    usage = await session.services.brokers.usage(limited, tasks=True)
    return await session.read(power.list_limits, usage)
