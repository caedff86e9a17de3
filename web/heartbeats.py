"""Takes heartbeats. Those with news share a transaction; the others wait in memory for the next."""

import asyncio
import logging
import time

from ..schemas.agent_api import Heartbeat, HeartbeatReply
from ..schemas.errors import Conflict, Unavailable
from ..store.fleet import health, heartbeats
from ..store.recovery import pause, strays
from .context import Services

log = logging.getLogger(__name__)

_BATCH = 2000


class HeartbeatDesk:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        self._quiet: dict[str, Heartbeat] = {}
        # Hosts that this server has no reason to doubt, and when it last heard from each.
        self._heard: dict[str, float] = {}
        self._reports: asyncio.Queue[tuple[Heartbeat, asyncio.Future[HeartbeatReply]]]
        self._reports = asyncio.Queue()

    async def take(self, beat: Heartbeat) -> HeartbeatReply:
        if beat.full or beat.attempts or beat.descriptions:
            reply: asyncio.Future[HeartbeatReply] = asyncio.get_running_loop().create_future()
            self._reports.put_nowait((beat, reply))
            return await reply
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
                # One host's bad report must not cost the others theirs.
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

    async def watch_hosts(self) -> None:
        """Writes the quiet heartbeats, and only then judges anybody's silence."""
        run, settings = self._services.run, self._settings
        while True:
            await asyncio.sleep(min(settings.heartbeat_interval / 2, 1))
            try:
                await run(pause.review)
                await run(strays.forget_fenced)
                await self._flush()
                await run(health.keep_listening, settings)
                while await run(health.find_suspects, settings):
                    pass
                await run(health.declare_lost, settings)
            except Unavailable as error:
                log.warning("cannot check on hosts: %s", error)
            except Exception:
                log.exception("cannot check on hosts")

    async def _flush(self) -> None:
        beats, self._quiet = [self._quiet[name] for name in sorted(self._quiet)], {}
        for start in range(0, len(beats), _BATCH):
            batch = beats[start : start + _BATCH]
            for doubted in await self._services.run(heartbeats.record_beats, batch):
                self._heard.pop(doubted, None)
