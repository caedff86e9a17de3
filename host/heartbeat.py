"""Enrols a real or simulated host, and sends its heartbeats."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import (
    ENROL_PATH,
    HEARTBEAT_PATH,
    LAUNCHES_PATH,
    AttemptName,
    AttemptReport,
    Description,
    Enrolled,
    Enrolment,
    Heartbeat,
    HeartbeatReply,
    Launch,
    Launches,
    LaunchRequest,
    Usage,
)
from ..schemas.messages.host_steps import Attempts, Leftover
from .link import RETRY_PAUSE, ServerLink

log = logging.getLogger(__name__)

# Wait briefly, so that changes which happen together go into one heartbeat.
_GATHER_SECONDS = 0.003
_SHORTEST_GAP = 0.04


def next_serial(previous: int) -> int:
    """Uses the clock, so that serials grow even if a full disk kept the last from being saved."""
    return max(previous + 1, time.time_ns() // 1000)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class TaskSource(Protocol):
    def reports(self) -> Iterable[AttemptReport]: ...

    def newest_command(self) -> AttemptName | None: ...

    def launch_of(self, attempt: AttemptName) -> Launch | None: ...

    async def discard(self, leftovers: list[Leftover]) -> None:
        """Begins to remove these attempts. When it returns, none of them can start again."""


class Session:
    """One host's connection to the control plane."""

    def __init__(self, link: ServerLink, enrolment: Enrolment, boot_id: str) -> None:
        self.link = link
        self.host = enrolment.facts.name
        self.boot_id = boot_id
        self.interval = 5.0
        self.profile_fault: str | None = None
        # Whether the last heartbeat was answered.
        self.connected = False
        # Set once a full heartbeat has been answered and its tear-downs applied.
        self.checked_in = asyncio.Event()
        self._enrolment = enrolment
        self._changed: dict[tuple[str, int, int], AttemptReport] = {}
        self._descriptions: list[Description] = []
        self._has_changes = asyncio.Event()
        self._last_error = ""
        self._retry_pause = RETRY_PAUSE

    def publish(self, report: AttemptReport) -> None:
        self._changed[report.job, report.index, report.generation] = report
        self._has_changes.set()

    async def launches(self, attempts: Attempts) -> list[Launch]:
        request = LaunchRequest(
            job=attempts.job,
            attempts=attempts.attempts,
            host=self.host,
            agent_id=self._enrolment.agent_id,
        )
        return (await self.link.call(LAUNCHES_PATH, request, Launches)).launches

    async def enrol(self) -> Enrolled:
        """Retries until a server answers. Raises `Refusal` if the server rejects the host."""
        while True:
            try:
                enrolled = await self.link.call(ENROL_PATH, self._enrolment, Enrolled)
            except Unavailable as error:
                await self._back_off(error)
            else:
                self.interval = enrolled.heartbeat_interval
                return enrolled

    async def _back_off(self, error: Exception) -> None:
        """Backs off with jitter, so that the fleet does not overload a restarted server."""
        if str(error) != self._last_error:
            self._last_error = str(error)
            log.warning("%s: %s; retrying, and tasks keep running", self.host, error)
        await asyncio.sleep(self._retry_pause * random.uniform(0.5, 1.5))
        self._retry_pause = max(RETRY_PAUSE, min(self._retry_pause * 1.25, self.interval * 2 / 3))

    async def send_heartbeats(
        self, tasks: TaskSource, usage: Callable[[], Awaitable[Usage | None]]
    ) -> None:
        full, usage_due = True, 0.0
        while True:
            began = time.monotonic()
            measured = None
            if began >= usage_due:
                usage_due = began + self.interval
                measured = await usage()
            try:
                full = await self._send(tasks, full, measured)
            except Refusal as error:
                full, self.connected = True, False
                await self._recover(error)
                continue
            if not full:
                await wait_for_event(self._has_changes, usage_due - time.monotonic())
            await asyncio.sleep(max(_GATHER_SECONDS, began + _SHORTEST_GAP - time.monotonic()))

    async def _send(self, tasks: TaskSource, full: bool, usage: Usage | None) -> bool:
        """Sends one heartbeat. Returns whether the server wants a full report next."""
        self._has_changes.clear()
        sent = dict(self._changed)
        if full:
            sent |= {(r.job, r.index, r.generation): r for r in tasks.reports()}
        descriptions, self._descriptions = self._descriptions, []
        heartbeat = Heartbeat(
            host=self.host,
            agent_id=self._enrolment.agent_id,
            boot_id=self.boot_id,
            full=full,
            serial=next_serial(0),
            attempts=list(sent.values()),
            usage=usage,
            profile_fault=self.profile_fault,
            newest_order=tasks.newest_command() if full else None,
            descriptions=descriptions,
        )
        # Give up on a hung server in time to try another before the host counts as suspect.
        timeout = max(4.0, self.interval)
        reply = await self.link.call(HEARTBEAT_PATH, heartbeat, HeartbeatReply, timeout)
        self._changed = {
            key: report
            for key, report in self._changed.items()
            if key not in sent or report.serial > sent[key].serial
        }
        if self._last_error:
            log.info("%s: reconnected to %s", self.host, self.link.url)
        self.interval, self.connected, self._last_error = reply.interval, True, ""
        self._retry_pause = RETRY_PAUSE
        for launch in filter(None, map(tasks.launch_of, reply.describe)):
            self._descriptions.append(Description.model_validate(launch, from_attributes=True))
            self._has_changes.set()
        await tasks.discard(reply.tear_down)
        if full:
            self.checked_in.set()
        return reply.send_full

    async def _recover(self, error: Refusal) -> None:
        await self._back_off(error)
        if not isinstance(error, Unavailable):
            # The server may have forgotten this host, as after a restore from a backup.
            try:
                await self.enrol()
            except Refusal:
                await asyncio.sleep(self.interval)
