"""Watches the endpoints that this host's tasks need, through the agent's broker.

It keeps each task's `$TW_ENDPOINTS_FILE` current: a JSON object from job to healthy endpoints.
It also keeps the directory current, from which tasks with `network: private` get their names.
"""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..schemas.messages.agent_api import Endpoints, KnownNames, Launch
from ..schemas.messages.agent_socket import FromAgent, FromBroker
from .broker_link import BrokerLink
from .driver import ENDPOINTS_NAME
from .errors import describe
from .files import write_atomically
from .heartbeat import Session
from .network.directory import Directory
from .plans import discovered_jobs
from .waiting import wait_for_event

log = logging.getLogger(__name__)

# How long a task's start may wait for its first list.
_FIRST_LIST_SECONDS = 2.0
# How soon a file that could not be written is tried again.
_RETRY_SECONDS = 5.0


class EndpointFiles:
    def __init__(self, session: Session, directory: Directory) -> None:
        self._session = session
        self._directory = directory
        self._readers: dict[Path, list[str]] = {}
        self._launches: dict[Path, Launch] = {}
        self._known: dict[str, Endpoints] = {}
        self._stale: set[Path] = set()
        # The connection on which the agent has asked for endpoints, and for which jobs.
        self._watching: tuple[BrokerLink | None, set[str]] = None, set()
        # The same for names. The broker answers such a request only once.
        self._asked: tuple[BrokerLink | None, dict[str, KnownNames]] = None, {}
        self._changed = asyncio.Event()
        self._arrived = asyncio.Condition()
        session.listeners.append(self._on_message)

    def track(self, folder: Path, launch: Launch) -> None:
        self._readers[folder], self._launches[folder] = discovered_jobs(launch), launch
        self._stale.add(folder)
        self._changed.set()

    async def provide(self, folder: Path, launch: Launch) -> None:
        """Like `track`, but also writes the file now, for a task that is about to start."""
        self.track(folder, launch)
        await self._wait_briefly(lambda: self._known.keys() >= set(discovered_jobs(launch)))
        self._write(folder)

    async def fetch_names(self, entitlement: str) -> None:
        """For an entitlement that was just added to the directory."""
        if not self._directory.has_heard_of(entitlement):
            self._changed.set()
            await self._wait_briefly(lambda: self._directory.has_heard_of(entitlement))

    async def _wait_briefly(self, has_arrived: Callable[[], bool]) -> None:
        if self._session.connected:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_LIST_SECONDS), self._arrived:
                    await self._arrived.wait_for(has_arrived)

    def forget(self, folder: Path) -> None:
        self._readers.pop(folder, None)
        self._launches.pop(folder, None)
        self._stale.discard(folder)
        self._changed.set()

    def _write(self, folder: Path) -> None:
        path = folder / ENDPOINTS_NAME
        before: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            before = json.loads(path.read_bytes())
        # Keep a job's last list until the server sends a new one.
        lists = {
            job: [peer.model_dump() for peer in self._seen(folder, job).endpoints]
            if job in self._known
            else before.get(job, [])
            for job in self._readers[folder]
        }
        if lists != before:
            write_atomically(path, json.dumps(lists).encode() + b"\n", 0o644, durable=False)
        self._stale.discard(folder)

    def _seen(self, folder: Path, job: str) -> Endpoints:
        """A host that entitlements share is sent what any of them may see."""
        launch, known = self._launches[folder], self._known[job]
        return known if job == launch.job else known.seen_by([launch.spec.entitlement])

    def _on_message(self, message: FromBroker) -> None:
        if (endpoints := message.endpoints) and endpoints.job in self._watching[1]:
            self._known[endpoints.job] = endpoints
            self._stale |= {path for path, jobs in self._readers.items() if endpoints.job in jobs}
        if message.names:
            self._directory.update(message.names)
            self._asked = None, {}
        # A reply may be the first on a new connection.
        if message.endpoints or message.names or message.reply:
            self._changed.set()

    async def run(self) -> None:
        while True:
            self._changed.clear()
            self._watch({job for jobs in self._readers.values() for job in jobs})
            failed = False
            for folder in [
                each for each in self._stale if self._known.keys() & self._readers[each]
            ]:
                try:
                    self._write(folder)
                except OSError as error:
                    failed = True
                    log.warning("cannot update %s: %s", folder / ENDPOINTS_NAME, describe(error))
            async with self._arrived:
                self._arrived.notify_all()
            await wait_for_event(self._changed, _RETRY_SECONDS if failed else None)

    def _watch(self, wanted: set[str]) -> None:
        self._known = {job: known for job, known in self._known.items() if job in wanted}
        broker = self._session.broker if self._session.connected else None
        if broker and (broker, wanted) != self._watching and (wanted or self._watching[1]):
            versions = {
                job: self._known[job].version if job in self._known else "" for job in wanted
            }
            broker.send(FromAgent(watch=versions))
            self._watching = broker, wanted
        names = self._directory.known()
        if broker and (broker, names) != self._asked and (names or self._asked[1]):
            broker.send(FromAgent(known_names=names))
            self._asked = broker, names
