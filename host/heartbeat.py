"""Enrolment and heartbeats, for real and simulated hosts alike."""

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

# Changes that come together go out together.
_GATHER_SECONDS = 0.003
_SHORTEST_GAP = 0.04


def next_serial(previous: int) -> int:
    """From the clock, so that serials grow even where a full disk lost the last one."""
    return max(previous + 1, time.time_ns() // 1000)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class Reported(Protocol):
    def reports(self) -> Iterable[AttemptReport]: ...

    def newest_order(self) -> AttemptName | None: ...

    def launch_of(self, attempt: AttemptName) -> Launch | None: ...

    async def discard(self, leftovers: list[Leftover]) -> None:
        """Returns once none of them can start again."""


class Session:
    """One host's standing with the control plane."""

    def __init__(self, link: ServerLink, enrolment: Enrolment, boot_id: str) -> None:
        self.link = link
        self.host = enrolment.facts.name
        self.boot_id = boot_id
        self.interval = 5.0
        self.profile_fault: str | None = None
        # Whether the last heartbeat was answered.
        self.in_touch = False
        # Set once a full heartbeat has been answered and its tear-downs applied.
        self.checked_in = asyncio.Event()
        self._enrolment = enrolment
        self._changed: dict[tuple[str, int, int], AttemptReport] = {}
        self._descriptions: list[Description] = []
        self._news = asyncio.Event()
        self._complaint = ""
        self._retry_pause = RETRY_PAUSE

    def publish(self, report: AttemptReport) -> None:
        self._changed[report.job, report.index, report.generation] = report
        self._news.set()

    async def launches(self, attempts: Attempts) -> list[Launch]:
        request = LaunchRequest(
            job=attempts.job,
            attempts=attempts.attempts,
            host=self.host,
            agent_id=self._enrolment.agent_id,
        )
        return (await self.link.call(LAUNCHES_PATH, request, Launches)).launches

    async def enrol(self) -> Enrolled:
        """Waits for a server for as long as it takes. Raises `Refusal`."""
        while True:
            try:
                enrolled = await self.link.call(ENROL_PATH, self._enrolment, Enrolled)
            except Unavailable as error:
                await self._back_off(error)
            else:
                self.interval = enrolled.heartbeat_interval
                return enrolled

    async def _back_off(self, error: Exception) -> None:
        """Ever longer and at random, or a whole fleet would fall on a server that returns."""
        if str(error) != self._complaint:
            self._complaint = str(error)
            log.warning("%s: %s; tasks keep running, and it will try again", self.host, error)
        await asyncio.sleep(self._retry_pause * random.uniform(0.5, 1.5))
        self._retry_pause = max(RETRY_PAUSE, min(self._retry_pause * 1.25, self.interval * 2 / 3))

    async def keep_beating(
        self, tasks: Reported, usage: Callable[[], Awaitable[Usage | None]]
    ) -> None:
        full, usage_due = True, 0.0
        while True:
            began = time.monotonic()
            figures = None
            if began >= usage_due:
                usage_due = began + self.interval
                figures = await usage()
            try:
                full = await self._beat(tasks, full, figures)
            except Refusal as error:
                full, self.in_touch = True, False
                await self._recover(error)
                continue
            if not full:
                await wait_for_event(self._news, usage_due - time.monotonic())
            await asyncio.sleep(max(_GATHER_SECONDS, began + _SHORTEST_GAP - time.monotonic()))

    async def _beat(self, tasks: Reported, full: bool, usage: Usage | None) -> bool:
        """Returns whether the next heartbeat is to be a full one."""
        self._news.clear()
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
            newest_order=tasks.newest_order() if full else None,
            descriptions=descriptions,
        )
        # A server that hangs must be given up before the host is missed.
        timeout = max(4.0, self.interval)
        reply = await self.link.call(HEARTBEAT_PATH, heartbeat, HeartbeatReply, timeout)
        self._changed = {
            key: report
            for key, report in self._changed.items()
            if key not in sent or report.serial > sent[key].serial
        }
        if self._complaint:
            log.info("%s: in touch with %s", self.host, self.link.url)
        self.interval, self.in_touch, self._complaint = reply.interval, True, ""
        self._retry_pause = RETRY_PAUSE
        for launch in filter(None, map(tasks.launch_of, reply.describe)):
            self._descriptions.append(Description.model_validate(launch, from_attributes=True))
            self._news.set()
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
