"""One slot of a job on this host. Keeps its attempts in order and saves them to one file."""

import asyncio
import logging
import time
from typing import get_args

from ..schemas.messages.agent_api import AttemptReport, Launch
from .attempt import AgentParts, Attempt
from .errors import describe
from .heartbeat import next_serial
from .records import AttemptRecord, Intent, SlotRecord

log = logging.getLogger(__name__)

_ORDER: tuple[Intent, ...] = get_args(Intent)


class Slot:
    """Commands only update the record and return at once. Each attempt then acts on its intent."""

    def __init__(self, record: SlotRecord, agent: AgentParts) -> None:
        self.record = record
        self.attempts: dict[int, Attempt] = {}
        self.runners: dict[int, asyncio.Task[None]] = {}
        self.path = agent.folder.slots / f"{record.job}.{record.index}.json"
        # Generations that have a folder but no record, as after a full or faulty disk. They are
        # left running until a command names them.
        self.unrecorded: set[int] = set()
        self._agent = agent
        self._writing = asyncio.Lock()
        self._written = b""
        self._dirty = False
        self._saver: asyncio.Task[None] | None = None
        for attempt in record.attempts.values():
            attempt.report.serial = next_serial(attempt.report.serial)
            self._supervise(attempt, inherited=True)

    def _supervise(self, record: AttemptRecord, inherited: bool) -> None:
        attempt = Attempt(record, self, self._agent)

        async def run() -> None:
            await attempt.run(inherited)
            for table in (self.attempts, self.runners, self.record.attempts):
                del table[attempt.generation]
            self.save_soon()

        self.attempts[attempt.generation] = attempt
        self.runners[attempt.generation] = asyncio.create_task(run())

    def _add(self, generation: int, intent: Intent, launch: Launch | None) -> None:
        report = AttemptReport(
            job=self.record.job,
            index=self.record.index,
            generation=generation,
            serial=next_serial(0),
            state="preparing",
        )
        boot_id = self._agent.session.boot_id
        record = AttemptRecord(report=report, intent=intent, launch=launch, boot_id=boot_id)
        self.record.attempts[generation] = record
        self._supervise(record, inherited=generation in self.unrecorded)
        self.unrecorded.discard(generation)

    def needs_launch(self, generation: int) -> bool:
        known = self.record.attempts.get(generation)
        return known is None or known.intent == "prepare"

    def admit(self, launch: Launch, intent: Intent) -> None:
        generation = launch.generation
        known = self.record.attempts.get(generation)
        if known is None and self.superseded(generation):
            self._add(generation, "remove", None)  # Add it only to report it as exited.
        elif known is None:
            self._add(generation, intent, launch)
        elif known.intent == "prepare":
            known.launch, known.intent = launch, intent
        if intent == "run":
            # Older attempts keep running until this one is prepared, but may not restart.
            self._raise_floor(generation - 1)

    def refuse(self, generation: int, reason: str) -> None:
        """Records a start command for which the server would not send the launch."""
        if generation not in self.attempts:
            self._add(generation, "remove" if self.superseded(generation) else "prepare", None)
        self.record.attempts[generation].start_refused = reason
        self.attempts[generation].notify()

    def stop(self, generation: int, kill_after: float | None) -> None:
        if generation not in self.attempts:
            self._add(generation, "stop", None)
        if kill_after is not None:
            deadline = time.monotonic() + kill_after
            for record in self._up_to(generation):
                record.kill_by = min(deadline, record.kill_by or deadline)
        self.stop_up_to(generation)

    def stop_up_to(self, generation: int) -> None:
        self._advance(generation, "stop")

    def remove_up_to(self, generation: int) -> None:
        self._advance(generation, "remove")

    def _up_to(self, generation: int) -> list[AttemptRecord]:
        return [record for known, record in self.record.attempts.items() if known <= generation]

    def _advance(self, generation: int, intent: Intent) -> None:
        for lost in [lost for lost in self.unrecorded if lost <= generation]:
            self._add(lost, intent, None)
        for record in self._up_to(generation):
            record.intent = max(record.intent, intent, key=_ORDER.index)
        self._raise_floor(generation)

    def _raise_floor(self, generation: int) -> None:
        self.record.floor = max(self.record.floor, generation)
        for attempt in self.attempts.values():
            attempt.notify()
        self.save_soon()

    def superseded(self, generation: int) -> bool:
        return generation <= self.record.floor

    async def older_exited(self, generation: int) -> None:
        for attempt in list(self.attempts.values()):
            if attempt.generation < generation:
                await attempt.exited.wait()

    async def save(self) -> None:
        async with self._writing:
            data = self.record.model_dump_json(exclude_none=True).encode()
            if data != self._written:
                await asyncio.to_thread(self._agent.folder.write_private, self.path, data)
                self._written = data

    def save_soon(self) -> None:
        self._dirty = True
        if self._saver is None or self._saver.done():
            self._saver = asyncio.create_task(self._save_until_clean())

    async def _save_until_clean(self) -> None:
        warned = False
        while self._dirty:
            self._dirty = False
            try:
                await self.save()
            except OSError as error:
                if not warned:
                    log.warning("cannot write %s: %s", self.path, describe(error))
                self._dirty = warned = True
                await asyncio.sleep(1)

    async def close(self) -> None:
        """Stops supervising the tasks, and leaves them running."""
        runners = list(self.runners.values())
        for runner in runners:
            runner.cancel()
        await asyncio.gather(*runners, return_exceptions=True)
        if self._saver:
            await asyncio.wait([self._saver], timeout=2)
            self._saver.cancel()
