"""Applies the control plane's commands to the slots on this host."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.agent_api import AttemptName, AttemptReport, Launch
from ..schemas.messages.host_steps import (
    Attempts,
    Leftover,
    StepDone,
    StopAttempts,
    TearDown,
    TornDown,
)
from ..schemas.units import check_name
from .attempt import AgentParts, Attempt
from .errors import describe
from .records import Intent, SlotRecord, read_slots
from .slot import Slot
from .volume_worker import VolumeWorker
from .volumes.source import Source

log = logging.getLogger(__name__)

# How long an activity waits for its outcome. Heartbeats report anything that takes longer.
_STEP_TIMEOUT = 2.0
# How long an empty slot's record is kept. Deleting it is safe, because a late start command must
# also get its launch from the server, which leaves out superseded attempts.
_EMPTY_SLOT_SECONDS = 30 * 86400


class Supervisor:
    def __init__(self, agent: AgentParts, source: Source) -> None:
        self._agent = agent
        self.volumes = VolumeWorker(agent.folder, agent.session, source, self.attempts)
        self._slots: dict[tuple[str, int], Slot] = {}
        self._removals: dict[tuple[str, int, int, int | None], asyncio.Task[bool]] = {}
        # Launches are fetched one at a time, so that an older one cannot replace a newer.
        self._reloading = asyncio.Lock()

    def resume(self) -> None:
        """Loads the slots that an earlier agent process saved, and supervises their attempts."""
        for record in read_slots(self._agent.folder):
            self._slots[record.job, record.index] = Slot(record, self._agent)
        for job, index, generation in self._agent.folder.attempts_present():
            if self.find(job, index, generation) is None:
                self._slot(job, index).unrecorded.add(generation)

    def _slot(self, job: str, index: int) -> Slot:
        if (job, index) not in self._slots:
            record = SlotRecord(job=check_name(job), index=index)
            self._slots[job, index] = Slot(record, self._agent)
        return self._slots[job, index]

    def attempts(self) -> list[Attempt]:
        return [attempt for slot in self._slots.values() for attempt in slot.attempts.values()]

    def find(self, job: str, index: int, generation: int) -> Attempt | None:
        slot = self._slots.get((job, index))
        return slot.attempts.get(generation) if slot else None

    def reports(self) -> list[AttemptReport]:
        return [attempt.current_report() for attempt in self.attempts()]

    def newest_command(self) -> AttemptName | None:
        named = (
            (max([slot.record.floor, *slot.attempts]), job, index)
            for (job, index), slot in self._slots.items()
        )
        generation, job, index = max(named, default=(-1, "", 0))
        return AttemptName(job=job, index=index, generation=generation) if generation > 0 else None

    def launch_of(self, attempt: AttemptName) -> Launch | None:
        found = self.find(attempt.job, attempt.index, attempt.generation)
        return found.record.launch if found else None

    async def make_root_filesystem(self, request: Attempts) -> StepDone:
        done = await self._admit(request, "prepare")
        found = (self.find(request.job, one.index, one.generation) for one in request.attempts)
        attempts = [attempt for attempt in found if attempt]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STEP_TIMEOUT):
                for attempt in attempts:
                    await attempt.prepare_tried.wait()
        return StepDone(
            error=done.error or next((a.prepare_error for a in attempts if a.prepare_error), None)
        )

    async def start(self, request: Attempts) -> StepDone:
        return await self._admit(request, "run")

    async def _admit(self, request: Attempts, intent: Intent) -> StepDone:
        job = request.job
        new = [a for a in request.attempts if self._slot(job, a.index).needs_launch(a.generation)]
        if new:
            try:
                launches = await self._agent.session.launches(Attempts(job=job, attempts=new))
            except Unavailable:
                raise
            except Refusal as error:
                for one in new if intent == "run" else ():
                    self._slot(job, one.index).refuse(one.generation, describe(error).rstrip("."))
                await self._save(self._slot(job, one.index) for one in new)
                return StepDone(
                    error=f"the server refused to send the task's spec: {describe(error)}"
                )
            for launch in launches:
                self._slot(launch.job, launch.index).admit(launch, intent)
        return await self._save(self._slot(job, one.index) for one in request.attempts)

    async def reload(self, request: Attempts) -> StepDone:
        async with self._reloading:
            try:
                launches = await self._agent.session.launches(request)
            except Unavailable:
                raise
            except Refusal as error:
                for one in request.attempts:
                    if attempt := self.find(request.job, one.index, one.generation):
                        attempt.report(reload_error=f"the server refused: {describe(error)}")
                return StepDone()
            for launch in launches:
                if attempt := self.find(launch.job, launch.index, launch.generation):
                    attempt.take_launch(launch)
        return await self._save(self._slot(request.job, one.index) for one in request.attempts)

    async def stop(self, request: StopAttempts) -> StepDone:
        for one in request.attempts:
            self._slot(request.job, one.index).stop(one.generation, request.kill_after)
            if attempt := self.find(request.job, one.index, one.generation):
                report = attempt.record.report
                if report.state == "exited":  # The server missed this report, so send it again.
                    self._agent.session.publish(report)
        return await self._save(self._slot(request.job, one.index) for one in request.attempts)

    async def _save(self, slots: Iterable[Slot]) -> StepDone:
        outcomes = await asyncio.gather(*(slot.save() for slot in slots), return_exceptions=True)
        return StepDone(error=next((describe(error) for error in outcomes if error), None))

    async def discard(self, leftovers: list[Leftover]) -> None:
        for leftover in leftovers:
            self._removal(leftover)

    async def tear_down(self, request: TearDown) -> TornDown:
        removals = [(leftover, self._removal(leftover)) for leftover in request.leftovers]
        if removals:
            await asyncio.wait([task for _, task in removals], timeout=_STEP_TIMEOUT)
        return TornDown(gone=[one for one, task in removals if task.done() and task.result()])

    def _removal(self, leftover: Leftover) -> asyncio.Task[bool]:
        key = (leftover.job, leftover.index, leftover.generation, leftover.delete_volume)
        if key not in self._removals or self._removals[key].done():
            slot = self._slot(leftover.job, leftover.index)
            slot.remove_up_to(leftover.generation)
            self._removals[key] = asyncio.create_task(self._remove(slot, leftover))
        return self._removals[key]

    async def _remove(self, slot: Slot, leftover: Leftover) -> bool:
        if runners := [
            runner for known, runner in slot.runners.items() if known <= leftover.generation
        ]:
            await asyncio.wait(runners)
        launches = [record.launch for record in slot.record.attempts.values() if record.launch]
        in_use = {launch.volume_id for launch in launches if launch.spec.volumes}
        try:
            if leftover.delete_volume is not None and leftover.delete_volume not in in_use:
                folder = self._agent.folder
                volumes = folder.of_volumes(leftover.job, leftover.index, leftover.delete_volume)
                await self.volumes.delete(volumes, leftover.only_if_unused)
            await slot.save()
        except OSError as error:
            log.warning("cannot tear down %s.%d: %s", leftover.job, leftover.index, describe(error))
            return False
        return True

    def prune(self) -> None:
        self.volumes.prune()
        self._removals = {key: task for key, task in self._removals.items() if not task.done()}
        for key, slot in list(self._slots.items()):
            with contextlib.suppress(OSError):
                if (
                    not slot.attempts
                    and time.time() - slot.path.stat().st_mtime > _EMPTY_SLOT_SECONDS
                ):
                    slot.path.unlink()
                    del self._slots[key]

    async def close(self) -> None:
        for removal in self._removals.values():
            removal.cancel()
        await self.volumes.close()
        await asyncio.gather(*(slot.close() for slot in self._slots.values()))
        await self._agent.templates.aclose()
