"""The loops with which a scheduler keeps its shard's own database in step with the region's."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from ..activities import exchange
from ..store.db import Database
from ..store.db.notifications import Notifications
from ..store.db.transaction import OUTBOX_CHANNEL
from ..store.shard import region_copies
from . import process

# Each loop also runs this often, in case a notification is lost.
_PERIOD = 1.0


def loops(
    region: Database, notifications: Notifications, shard: str
) -> list[Coroutine[Any, Any, None]]:
    """There are none in a region with one database."""
    if len(region.stores) == 1:
        return []
    own = region.of_shard(shard)
    work = {"relay the region's signals": partial(exchange.relay_signals, region)}
    if own is not region:
        work["relay the shard's signals"] = partial(exchange.relay_signals, own)
        work["exchange hosts with the region"] = partial(exchange.exchange_hosts, own)
        work["forward events"] = partial(own.run, region_copies.forward_events)
    parts = [
        process.repeat(what, _PERIOD, partial(_whenever_notified, notifications, shard, step))
        for what, step in work.items()
    ]
    return parts if own is region else [*parts, _keep_copies(own)]


async def _whenever_notified(
    notifications: Notifications, shard: str, step: Callable[[], bool]
) -> None:
    """`step` returns whether more work may be left."""
    # The region notifies with a shard's name when one of that shard's hosts has a new epoch.
    with notifications.watch(OUTBOX_CHANNEL, ["", shard]) as watch:
        while True:
            if not await asyncio.to_thread(step):
                await watch.wait(_PERIOD)
            # A busy store notifies at every commit, and one pass serves many of them.
            await asyncio.sleep(0.05)


async def _keep_copies(own: Database) -> None:
    await process.until_it_works(partial(own.call, exchange.report_every_host))
    copy = partial(asyncio.to_thread, exchange.copy_the_rest, own)
    await process.repeat("copy from the region", _PERIOD, copy)
