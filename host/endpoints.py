"""Watches the endpoints that this host's tasks need, in one long poll.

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

from ..schemas.errors import Refusal
from ..schemas.messages.agent_api import ENDPOINTS_PATH, Endpoints, EndpointsUpdate, EndpointsWatch
from .driver import ENDPOINTS_NAME
from .folder import describe, write_atomically
from .heartbeat import Session
from .link import LONG_POLL_TIMEOUT, RETRY_PAUSE
from .network.directory import Directory

log = logging.getLogger(__name__)

# How long a task's start may wait for its first list.
_FIRST_LIST_SECONDS = 2.0


class EndpointFiles:
    def __init__(self, session: Session, directory: Directory) -> None:
        self._session = session
        self._directory = directory
        self._readers: dict[Path, list[str]] = {}
        self._known: dict[str, Endpoints] = {}
        self._stale: set[Path] = set()
        self._more_wanted = asyncio.Event()
        self._arrived = asyncio.Condition()

    def track(self, folder: Path, jobs: list[str]) -> None:
        self._readers[folder] = jobs
        self._stale.add(folder)
        if not self._known.keys() >= set(jobs):
            self._more_wanted.set()

    async def provide(self, folder: Path, jobs: list[str]) -> None:
        """Like `track`, but also writes the file now, for a task that is about to start."""
        self.track(folder, jobs)
        await self._wait_briefly(lambda: self._known.keys() >= set(jobs))
        self._write(folder)

    async def fetch_names(self, entitlement: str) -> None:
        """For an entitlement that was just added to the directory."""
        if not self._directory.has_heard_of(entitlement):
            self._more_wanted.set()
            await self._wait_briefly(lambda: self._directory.has_heard_of(entitlement))

    async def _wait_briefly(self, has_arrived: Callable[[], bool]) -> None:
        if self._session.connected:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_LIST_SECONDS), self._arrived:
                    await self._arrived.wait_for(has_arrived)

    def forget(self, folder: Path) -> None:
        self._readers.pop(folder, None)
        self._stale.discard(folder)

    def _write(self, folder: Path) -> None:
        path = folder / ENDPOINTS_NAME
        before: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            before = json.loads(path.read_bytes())
        # Keep a job's last list until the server sends a new one.
        lists = {
            job: [peer.model_dump() for peer in self._known[job].endpoints]
            if job in self._known
            else before.get(job, [])
            for job in self._readers[folder]
        }
        if lists != before:
            write_atomically(path, json.dumps(lists).encode() + b"\n", 0o644, durable=False)
        self._stale.discard(folder)

    async def run(self) -> None:
        while True:
            self._more_wanted.clear()
            wanted = {job for jobs in self._readers.values() for job in jobs}
            self._known = {job: known for job, known in self._known.items() if job in wanted}
            waits: list[asyncio.Future[Any]] = [asyncio.ensure_future(self._more_wanted.wait())]
            if wanted or self._directory.books:
                waits.append(asyncio.ensure_future(self._refresh(wanted)))
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()

    async def _refresh(self, wanted: set[str]) -> None:
        versions = {job: self._known[job].version if job in self._known else "" for job in wanted}
        watch = EndpointsWatch(
            host=self._session.host, known=versions, names=self._directory.known()
        )
        try:
            link = self._session.link
            update = await link.call(ENDPOINTS_PATH, watch, EndpointsUpdate, LONG_POLL_TIMEOUT)
        except Refusal:
            await asyncio.sleep(RETRY_PAUSE)
            return
        self._directory.update(update.names)
        changed = {endpoints.job: endpoints for endpoints in update.changed}
        self._known |= changed
        self._stale |= {path for path, jobs in self._readers.items() if changed.keys() & jobs}
        for folder in list(self._stale):
            try:
                self._write(folder)
            except OSError as error:
                log.warning("cannot update %s: %s", folder / ENDPOINTS_NAME, describe(error))
        async with self._arrived:
            self._arrived.notify_all()
        if not changed and not update.names:
            await asyncio.sleep(RETRY_PAUSE)
