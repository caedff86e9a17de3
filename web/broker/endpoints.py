"""Sends jobs' endpoints to the agents that watch them. A job is read only when it has changed."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...schemas.messages.agent_api import Endpoints
from ...schemas.messages.agent_socket import FromBroker
from ...schemas.names import ENDPOINTS_CHANNEL
from ...store.shard import discovery
from .broker import Broker


@dataclass(eq=False)
class Watcher:
    host: str
    send: Callable[[bytes], None]
    # The version of each wanted job that the agent has.
    versions: dict[str, str] = field(default_factory=dict)
    # Those of them that the host's tasks may discover.
    allowed: discovery.Askers = field(default_factory=dict)


class EndpointFeed:
    def __init__(self, broker: Broker) -> None:
        self._run = broker.run
        self._watchers: dict[str, set[Watcher]] = {}
        # For each watched job, its endpoints and the message that carries them.
        self._latest: dict[str, tuple[Endpoints, bytes]] = {}
        self._changed: set[str] = set()
        self._unchecked: set[Watcher] = set()
        self._has_work = asyncio.Event()
        broker.notifications.on(ENDPOINTS_CHANNEL, self._note_change)
        broker.notifications.on_reconnect(self._read_all_again)

    def _note_change(self, job: str) -> None:
        if job in self._watchers:
            self._changed.add(job)
            self._has_work.set()

    def _read_all_again(self) -> None:
        for job in self._watchers:
            self._note_change(job)

    def watch(self, watcher: Watcher, versions: Mapping[str, str]) -> None:
        watcher.versions = dict(versions)
        self._allow(watcher, watcher.allowed)
        self.check_again(watcher)

    def check_again(self, watcher: Watcher) -> None:
        """Call it when the host's tasks have changed, and with them what it may discover."""
        if watcher.versions:
            self._unchecked.add(watcher)
            self._has_work.set()

    def _allow(self, watcher: Watcher, askers: discovery.Askers) -> None:
        jobs = {job: askers[job] for job in askers.keys() & watcher.versions.keys()}
        for job in watcher.allowed.keys() - jobs.keys():
            self._watchers[job].discard(watcher)
            if not self._watchers[job]:
                del self._watchers[job]
                self._latest.pop(job, None)
        watcher.allowed = jobs
        for job in jobs:
            self._watchers.setdefault(job, set()).add(watcher)
            if job in self._latest:
                self._update(watcher, job)
            else:
                self._note_change(job)

    def _update(self, watcher: Watcher, job: str) -> None:
        endpoints, message = self._latest[job]
        seen = endpoints.seen_by(watcher.allowed[job])
        if watcher.versions[job] != seen.version:
            watcher.versions[job] = seen.version
            watcher.send(message if seen is endpoints else FromBroker(endpoints=seen).encode())

    async def send_changes(self) -> None:
        """Waits for work and does it. If it fails, the work is left for the next call."""
        await self._has_work.wait()
        self._has_work.clear()
        watchers, self._unchecked = self._unchecked, set()
        jobs: set[str] = set()
        try:
            if watchers:
                allowed = await self._run(discovery.discoverable, {each.host for each in watchers})
                for watcher in watchers:
                    self._allow(watcher, allowed[watcher.host])
            jobs, self._changed = self._changed, set()
            for each in await self._run(discovery.endpoints_of, jobs) if jobs else ():
                if each.job in self._watchers:
                    self._latest[each.job] = each, FromBroker(endpoints=each).encode()
                    for watcher in self._watchers[each.job]:
                        self._update(watcher, each.job)
        except Exception:
            self._unchecked |= watchers
            self._changed |= jobs
            self._has_work.set()
            await asyncio.sleep(1)
            raise
