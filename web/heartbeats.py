"""Receives heartbeats and writes them in batches.

A heartbeat that reports a change is answered after it is written. Any other ("quiet") heartbeat is
answered at once, and written with the next periodic batch.
"""

import asyncio
import time

from ..activities import heartbeats
from ..schemas.errors import Conflict, Unavailable
from ..schemas.messages.agent_api import Heartbeat, HeartbeatReply
from ..store.broker import health
from ..store.shard import restore, strays
from .context import Services

_BATCH = 2000


class HeartbeatBatcher:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        self._quiet: dict[str, Heartbeat] = {}
        # When this server last heard from each host. A host missing here must send a full report.
        self._heard: dict[str, float] = {}
        self._written_until = time.monotonic()
        self._reports: asyncio.Queue[tuple[Heartbeat, asyncio.Future[HeartbeatReply]]]
        self._reports = asyncio.Queue()

    async def take(self, beat: Heartbeat) -> HeartbeatReply:
        if beat.full or beat.attempts or beat.descriptions:
            reply: asyncio.Future[HeartbeatReply] = asyncio.get_running_loop().create_future()
            self._reports.put_nowait((beat, reply))
            return await reply
        if self.is_behind:
            # Other servers would think that this host is silent. Refusing makes its agent use them.
            raise Unavailable("this server cannot write heartbeats to the database")
        now, interval = time.monotonic(), self._settings.heartbeat_interval
        heard = self._heard.get(beat.host)
        if heard is None or now - heard > self._settings.suspect_after:
            return HeartbeatReply(interval=interval, send_full=True)
        self._keep(beat)
        return HeartbeatReply(interval=interval)

    def _keep(self, beat: Heartbeat) -> None:
        earlier = self._quiet.get(beat.host)
        usage = beat.usage or (earlier.usage if earlier else None)
        self._quiet[beat.host] = beat.model_copy(update={"attempts": [], "usage": usage})
        self._heard[beat.host] = time.monotonic()

    async def write_reports(self) -> None:
        while True:
            batch = [await self._reports.get()]
            while not self._reports.empty() and len(batch) < _BATCH:
                batch.append(self._reports.get_nowait())
            await self._write(batch)

    async def _write(self, batch: list[tuple[Heartbeat, asyncio.Future[HeartbeatReply]]]) -> None:
        try:
            known = await self._services.run(heartbeats.record_reports, [beat for beat, _ in batch])
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):
                # Retry one by one, so that one host's bad report does not fail the others.
                for one in batch:
                    await self._write([one])
                return
            for _, reply in batch:
                if not reply.done():
                    reply.set_exception(error)
            return
        for beat, reply in batch:
            if reply.done():
                continue
            if (beat.host, beat.agent_id) not in known:
                reply.set_exception(Conflict(f"this agent is not the one enrolled as {beat.host}"))
                continue
            answer = known[beat.host, beat.agent_id]
            if not answer.send_full:
                self._keep(beat)
            answer.interval = self._settings.heartbeat_interval
            reply.set_result(answer)

    @property
    def is_behind(self) -> bool:
        """Whether heartbeats that were answered have waited too long to be written."""
        return time.monotonic() - self._written_until > self._settings.suspect_after / 3

    async def write_quiet_beats(self) -> None:
        began = time.monotonic()
        waiting, self._quiet = self._quiet, {}
        beats = [waiting[name] for name in sorted(waiting)]
        try:
            for start in range(0, len(beats), _BATCH):
                batch = beats[start : start + _BATCH]
                for doubted in await self._services.run(health.record_beats, batch):
                    self._heard.pop(doubted, None)
        except Unavailable:
            self._quiet = waiting | self._quiet
            raise
        self._written_until = began

    async def check_on_hosts(self) -> None:
        run, settings = self._services.run, self._settings
        await run(restore.end_if_safe)
        await run(strays.forget_fenced)
        if self.is_behind:
            return
        await run(health.note_listening, settings)
        while await run(health.find_suspects, settings):
            pass
        await run(health.declare_lost, settings)
