"""Enrols a real or simulated host, keeps it connected to a broker, and sends its heartbeats."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import (
    ENROL_PATH,
    LAUNCHES_PATH,
    AttemptName,
    AttemptReport,
    BrokerAddress,
    Description,
    Enrolled,
    Enrolment,
    Heartbeat,
    Launch,
    Launches,
    LaunchRequest,
    Usage,
)
from ..schemas.messages.agent_socket import Directions, FromAgent, FromBroker
from ..schemas.messages.host_steps import Attempts, Leftover
from .broker_link import BrokerLink, rank_brokers
from .link import RETRY_PAUSE, ServerLink

log = logging.getLogger(__name__)

# Wait briefly, so that changes which happen together go into one heartbeat.
_GATHER_SECONDS = 0.003
_SHORTEST_GAP = 0.04
# How many brokers an agent tries before it turns to the servers.
_BROKERS_TRIED = 4
# Going back to a broker that has returned is not urgent, so it is spread over a longer time.
_RETURN_SPREADS = 4


def next_serial(previous: int) -> int:
    """Uses the clock, so that serials grow even if a full disk kept the last from being saved."""
    return max(previous + 1, time.time_ns() // 1000)


class TaskSource(Protocol):
    def reports(self) -> Iterable[AttemptReport]: ...

    def newest_command(self) -> AttemptName | None: ...

    def launch_of(self, attempt: AttemptName) -> Launch | None: ...

    async def discard(self, leftovers: list[Leftover]) -> None:
        """Begins to remove these attempts. When it returns, none of them can start again."""


class _Moving(Unavailable):
    """The agent has closed its connection, to go to a broker that it prefers."""


class Session:
    """One host's connection to the control plane."""

    def __init__(self, link: ServerLink, enrolment: Enrolment, boot_id: str) -> None:
        self.link = link
        self.host = enrolment.facts.name
        self.boot_id = boot_id
        self.interval = 5.0
        self.profile_fault: str | None = None
        # Whether it has checked in with the broker that it is connected to.
        self.connected = False
        self._checked_in = asyncio.Event()
        # The jobs that the last check-in could not confirm. None before the first check-in.
        self._unconfirmed: list[str] | None = None
        self.enrolled: Enrolled
        # Each gets every message from the broker.
        self.listeners: list[Callable[[FromBroker], None]] = []
        # The connection that is open or being opened.
        self.broker: BrokerLink | None = None
        self._directions = Directions()
        self._preferred: BrokerAddress | None = None
        self._move_at: float | None = None
        self._usage: Usage | None = None
        self._reported_fault: str | None = None
        self._send_full = self._reporting = False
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
                self.accept(enrolled)
                return enrolled

    def accept(self, enrolled: Enrolled) -> None:
        if enrolled.brokers is None:
            raise Refusal("it is of release 0.1.0, which has no broker: upgrade the server")
        self.enrolled, self.interval = enrolled, enrolled.heartbeat_interval
        self._directions = self._directions.model_copy(update={"brokers": enrolled.brokers})

    async def _back_off(self, error: Exception) -> None:
        """Backs off with jitter, so that the fleet does not overload a restarted server."""
        self._note_error(error)
        pause = self._retry_pause * random.uniform(0.5, 1.5)
        await asyncio.sleep(max(pause, random.uniform(0, self._directions.spread)))
        self._retry_pause = max(RETRY_PAUSE, min(self._retry_pause * 1.25, self.interval * 2 / 3))

    def _note_error(self, error: Exception) -> None:
        if str(error) != self._last_error:
            self._last_error = str(error)
            log.warning("%s: %s; retrying, and tasks keep running", self.host, error)

    def beat(self, usage: Usage | None, as_json: bytes) -> None:
        """Call this once every `interval`, while `stay_connected` runs."""
        self._usage, broker = usage, self.broker
        if broker is None:
            return None
        if broker.silent_intervals * self.interval >= self._directions.timeout:
            return broker.fail(Unavailable(f"{broker.url} does not answer"))
        # This heartbeat would say that nothing has changed, so it must not overtake a report.
        if self._reporting or not self.connected:
            # No heartbeat is sent, so the broker is late only if a call still awaits its reply.
            broker.silent_intervals += broker.has_calls
            return None
        broker.silent_intervals += 1
        if self._move_at and self._move_at < time.monotonic():
            return broker.fail(_Moving())
        if self.profile_fault != self._reported_fault:
            return self._ask_for_full()
        return broker.send_binary(as_json)

    def _ask_for_full(self) -> None:
        self._send_full = True
        self._has_changes.set()

    def _on_message(self, message: FromBroker) -> None:
        if message.reply:
            self.connected = True
        if message.send_full and not self._reporting:
            self._ask_for_full()
        if message.directions:
            known, best = self._directions.brokers, self._preferred
            self._directions = message.directions
            if self._directions.brokers != known:
                self._rank()
            if self._preferred != best:
                self._plan_move()
        for listener in self.listeners:
            listener(message)

    def _rank(self) -> list[str]:
        """The brokers to try, then the servers, each of which has a broker too."""
        servers = self.link.urls
        # An agent that uses TLS never sends its token without it.
        scheme = "https:" if servers[0].startswith("https:") else "http"
        usable = [each for each in self._directions.brokers if each.url.startswith(scheme)]
        ranked = rank_brokers(usable, self.host, self.enrolled.datacenter)[:_BROKERS_TRIED]
        self._preferred = next(iter(ranked), None)
        return [each.url for each in ranked] + servers

    def _plan_move(self) -> None:
        self._move_at = None
        if self._preferred and self.broker and self._preferred.url != self.broker.url:
            spread = self._directions.spread * _RETURN_SPREADS
            self._move_at = time.monotonic() + random.uniform(0, spread)

    async def stay_connected(self, tasks: TaskSource) -> None:
        """Reports every change to a broker, and turns to another when that one fails."""
        failed = ""
        while True:
            try:
                broker = await self._connect(tasks, avoid=failed)
            except Refusal as error:
                await self._recover(error)
                continue
            try:
                await self._report_changes(broker, tasks)
            except _Moving:
                failed = ""
            except Refusal as error:
                failed = broker.url
                self._note_error(error)
                # Every agent of a dead broker gets here at the same moment.
                await asyncio.sleep(random.uniform(0, self._directions.spread))
            finally:
                broker.fail(Unavailable("the agent is stopping"))

    async def _connect(self, tasks: TaskSource, avoid: str) -> BrokerLink:
        """Tries each broker once. Raises `Refusal` if one refuses, `Unavailable` if all fail."""
        errors, self._move_at = [], None
        for url in sorted(self._rank(), key=lambda url: url == avoid):
            broker = BrokerLink(url, self._on_message, self._on_close)
            try:
                await broker.open(self.link)
                self.broker = broker
                await self._report(broker, tasks, full=True)
            except Unavailable as error:
                errors.append(str(error))
            except BaseException:
                broker.fail(Unavailable("the agent is stopping"))
                raise
            else:
                if self._last_error:
                    log.info("%s: reconnected to %s", self.host, url)
                self._last_error, self._retry_pause = "", RETRY_PAUSE
                return broker
        raise Unavailable(f"no server answers ({'; '.join(errors)})")

    def _on_close(self) -> None:
        self.broker, self.connected = None, False
        self._has_changes.set()

    async def _report_changes(self, broker: BrokerLink, tasks: TaskSource) -> None:
        began = 0.0
        while not broker.failure:
            await self._has_changes.wait()
            await asyncio.sleep(max(_GATHER_SECONDS, began + _SHORTEST_GAP - time.monotonic()))
            began = time.monotonic()
            await self._report(broker, tasks, full=self._send_full)
        raise broker.failure

    async def _report(self, broker: BrokerLink, tasks: TaskSource, *, full: bool) -> None:
        self._has_changes.clear()
        sent = dict(self._changed)
        if full:
            sent |= {(r.job, r.index, r.generation): r for r in tasks.reports()}
            self._send_full, self._reported_fault = False, self.profile_fault
        descriptions, self._descriptions = self._descriptions, []
        heartbeat = Heartbeat(
            host=self.host,
            agent_id=self._enrolment.agent_id,
            boot_id=self.boot_id,
            full=full,
            serial=next_serial(0),
            attempts=list(sent.values()),
            usage=self._usage if full else None,
            profile_fault=self.profile_fault,
            newest_order=tasks.newest_command() if full else None,
            descriptions=descriptions,
        )
        self._reporting = True
        try:
            reply = (await broker.call(FromAgent(heartbeat=heartbeat))).reply
        finally:
            self._reporting = False
        assert reply
        self._changed = {
            key: report
            for key, report in self._changed.items()
            if key not in sent or report.serial > sent[key].serial
        }
        self.interval = reply.interval
        if reply.send_full:
            self._ask_for_full()
        for launch in filter(None, map(tasks.launch_of, reply.describe)):
            self._descriptions.append(Description.model_validate(launch, from_attributes=True))
            self._has_changes.set()
        await tasks.discard(reply.tear_down)
        if full:
            self._unconfirmed = reply.unconfirmed
            self._checked_in.set()
            self._checked_in.clear()

    async def until_confirmed(self, job: str) -> None:
        """Returns once a check-in has torn down whichever of the job's attempts are superseded."""
        while self._unconfirmed is None or job in self._unconfirmed:
            await self._checked_in.wait()

    async def _recover(self, error: Refusal) -> None:
        await self._back_off(error)
        if not isinstance(error, Unavailable):
            # The server may have forgotten this host, as after a restore from a backup.
            try:
                await self.enrol()
            except Refusal:
                await asyncio.sleep(self.interval)
