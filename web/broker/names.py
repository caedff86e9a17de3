"""Waits for changes to the names by which a host's private tasks reach other jobs."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from ...schemas.messages.agent_api import KnownNames, NamesUpdate
from ...schemas.names import ENDPOINTS_CHANNEL, names_topic
from ...store.shard.job_names import entitlements_on, names_of
from .broker import Broker

# A notification ends the wait. This only covers a change that sends none.
_CHECK_AGAIN = 600.0


class NameReader:
    """One change wakes every host of an entitlement, so those that wait together share a read."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._reading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # A caller joins only a read that has not begun, because an earlier one may be outdated.
        self._next: dict[str, asyncio.Task[NamesUpdate]] = {}

    async def _read(self, entitlement: str) -> NamesUpdate:
        async with self._reading[entitlement]:
            del self._next[entitlement]
            return await self._broker.run(names_of, entitlement)

    async def _changes(self, entitlement: str, known: KnownNames) -> NamesUpdate | None:
        if entitlement not in self._next:
            self._next[entitlement] = asyncio.create_task(self._read(entitlement))
        now = await asyncio.shield(self._next[entitlement])
        changed = [job for job in now.changed if job.version != known.jobs.get(job.job)]
        removed = sorted(known.jobs.keys() - {job.job for job in now.changed})
        if changed or removed or now.private != known.private:
            return now.model_copy(update={"changed": changed, "removed": removed})
        return None

    async def wait(self, host: str, known: Mapping[str, KnownNames]) -> list[NamesUpdate]:
        """Returns once some names that the host may read differ from those that it knows."""
        topics = [*map(names_topic, known), *(job for each in known.values() for job in each.jobs)]
        with self._broker.notifications.watch(ENDPOINTS_CHANNEL, topics) as watch:
            while True:
                teams = await self._broker.run(entitlements_on, host) & known.keys()
                changes = [await self._changes(team, known[team]) for team in teams]
                if updates := list(filter(None, changes)):
                    return updates
                await watch.wait(_CHECK_AGAIN)
