"""Reaches the brokers from any process of the control plane: for live data, and to wake hosts.

A host whose broker does not answer is left out of the result, like one that is silent. To ask
something of an agent itself, use `store.broker.relay.ask`.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

from ..schemas.errors import Unavailable
from ..schemas.messages.agent_api import Usage
from ..schemas.messages.live import (
    JobUsage,
    LiveData,
    LiveHost,
    LiveQuery,
    ReadHosts,
    SumJobs,
    TasksByHost,
)
from ..schemas.settings import Settings
from ..store.broker import brokers, relay
from ..store.db import Database
from ..store.db.notifications import Notifications

# A page waits for the answer about one host. One about all of a broker's hosts takes longer.
_TIMEOUT_FOR_FEW, _TIMEOUT_FOR_MANY = 2.0, 10.0
_FEW = 100


class Brokers:
    def __init__(
        self, settings: Settings, database: Database, notifications: Notifications
    ) -> None:
        self._settings, self._database, self._notifications = settings, database, notifications
        self._waking: set[asyncio.Task[None]] = set()

    async def hosts(
        self, names: Collection[str] | None = None, *, tasks: bool = False
    ) -> dict[str, LiveHost]:
        """Of these hosts, or of all. With `tasks`, their usage lists each task."""
        queries = {
            broker: ReadHosts(hosts=its, tasks=tasks)
            for broker, its in (await self._by_broker(names)).items()
        }
        found: dict[str, LiveHost] = {}
        for answer in await self._ask(queries, names):
            for name, host in answer.hosts.items():
                if name not in found or host.age < found[name].age:
                    found[name] = host
        return found

    async def usage(
        self, names: Collection[str] | None = None, *, tasks: bool = False
    ) -> dict[str, Usage]:
        found = await self.hosts(names, tasks=tasks)
        return {name: host.usage for name, host in found.items() if host.usage}

    async def job_usage(self, tasks: TasksByHost | None = None) -> dict[str, JobUsage]:
        """Sums for each job, over these tasks or over all."""
        queries = {
            broker: SumJobs(tasks=tasks and {host: tasks[host] for host in its or ()})
            for broker, its in (await self._by_broker(tasks)).items()
        }
        sums: dict[str, JobUsage] = defaultdict(JobUsage)
        for answer in await self._ask(queries, tasks):
            for job, part in answer.jobs.items():
                sums[job].add(part.tasks, part.cpu_milli, part.memory)
        return dict(sums)

    async def _by_broker(self, hosts: Collection[str] | None) -> Mapping[str, list[str] | None]:
        if hosts is None:
            return {b.id: None for b in await self._database.call(brokers.alive, self._settings)}
        return await self._database.call(brokers.of_hosts, self._settings, hosts) if hosts else {}

    async def _ask(
        self, queries: Mapping[str, LiveQuery], hosts: Collection[str] | None
    ) -> list[LiveData]:
        timeout = _TIMEOUT_FOR_MANY if hosts is None or len(hosts) > _FEW else _TIMEOUT_FOR_FEW
        return await relay.ask_brokers(self._database, self._notifications, queries, timeout)

    def wake(self, hosts: Collection[str], route: str) -> None:
        """`brokers.wake` in the background, so that it delays no command."""

        async def send() -> None:
            with suppress(Unavailable):
                await self._database.call(brokers.wake, hosts, route)

        if hosts:
            task = asyncio.create_task(send())
            self._waking.add(task)
            task.add_done_callback(self._waking.discard)
