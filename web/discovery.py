"""Blocking reads of jobs' endpoints, and of the names that private tasks use."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping

from ..schemas.messages.agent_api import Endpoints, EndpointsUpdate, KnownNames, NamesUpdate
from ..schemas.names import ENDPOINTS_CHANNEL, names_topic
from ..store.shard.discovery import endpoints_of
from ..store.shard.job_names import names_of
from .context import Services


class NameReader:
    """One change wakes every host of an entitlement, so those that wait together share a read."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._reading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # A caller joins only a read that has not begun, because an earlier one may be outdated.
        self._next: dict[str, asyncio.Task[NamesUpdate]] = {}

    async def _read(self, entitlement: str) -> NamesUpdate:
        async with self._reading[entitlement]:
            del self._next[entitlement]
            return await self._services.run(names_of, entitlement)

    async def changes(self, entitlement: str, known: KnownNames) -> NamesUpdate | None:
        if entitlement not in self._next:
            self._next[entitlement] = asyncio.create_task(self._read(entitlement))
        now = await asyncio.shield(self._next[entitlement])
        changed = [job for job in now.changed if job.version != known.jobs.get(job.job)]
        removed = sorted(known.jobs.keys() - {job.job for job in now.changed})
        if changed or removed or now.private != known.private:
            return now.model_copy(update={"changed": changed, "removed": removed})
        return None


async def watch_for_host(
    services: Services,
    reader: NameReader,
    known: Mapping[str, str],
    names: Mapping[str, KnownNames],
    timeout: float,
) -> EndpointsUpdate:
    """Waits until some endpoints or names differ from those known, and returns those."""
    deadline = time.monotonic() + timeout
    topics = [*known, *map(names_topic, names), *(job for n in names.values() for job in n.jobs)]
    with services.notifications.watch(ENDPOINTS_CHANNEL, topics) as watch:
        while True:
            current = await services.run(endpoints_of, list(known)) if known else []
            changed = [each for each in current if each.version != known[each.job]]
            updates = [u for team in names if (u := await reader.changes(team, names[team]))]
            remaining = deadline - time.monotonic()
            if changed or updates or remaining <= 0:
                return EndpointsUpdate(changed=changed, names=updates)
            await watch.wait(remaining)


async def watch_endpoints(
    services: Services, known: Mapping[str, str], timeout: float
) -> list[Endpoints]:
    """Waits until some jobs' endpoints differ from `known`, and returns those. [] on timeout."""
    return (await watch_for_host(services, NameReader(services), known, {}, timeout)).changed
