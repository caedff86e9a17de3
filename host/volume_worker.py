"""Runs actions on volumes in the background. See `schemas/messages/volumes.py`.

Nothing about an action is saved. It ends with the agent, and the workflow's next poll then begins
it again, so every action must be safe to repeat from any point.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ..schemas.errors import Refusal, Unavailable
from ..schemas.messages.volumes import (
    INSTRUCTIONS_PATH,
    Instructions,
    InstructionsRequest,
    WorkCall,
    WorkReply,
)
from .attempt import Attempt
from .containers.tools import run_tool
from .errors import SetupError, describe
from .folder import AgentFolder
from .heartbeat import Session
from .volumes import destination, storage
from .volumes.programs import run_program
from .volumes.restic import Restic
from .volumes.source import Source

log = logging.getLogger(__name__)

_BEFORE_TIMEOUT = 3600.0
_SERVER_RETRY = 1.0
# A result waits this long for a workflow that cannot ask for it, as during an outage.
_KEEP_RESULT = 86400.0


@dataclass
class _Run:
    call: WorkCall
    volume_set: Path
    progress: WorkReply
    task: asyncio.Task[None]
    asked_at: float = 0


class VolumeWorker:
    def __init__(
        self,
        folder: AgentFolder,
        session: Session,
        source: Source,
        attempts: Callable[[], Iterable[Attempt]],
    ) -> None:
        self._folder, self._session, self._source = folder, session, source
        self._attempts = attempts
        # The newest action of each piece of work.
        self._runs: dict[tuple[str, int], _Run] = {}

    async def work(self, call: WorkCall) -> WorkReply:
        run = self._runs.get((call.job, call.id))
        if run and run.call.serial > call.serial:
            return WorkReply(state="failed", detail="a newer action has replaced this one")
        if run is None or run.call.serial < call.serial:
            volume_set = self._folder.of_volumes(call.job, call.index, call.volume_id)
            progress = WorkReply()
            task = asyncio.create_task(self._run(call, volume_set, progress, run))
            run = self._runs[call.job, call.id] = _Run(call, volume_set, progress, task)
        run.asked_at = time.monotonic()
        await asyncio.wait([run.task], timeout=call.wait)
        if run.task.cancelled():
            return WorkReply(state="failed", detail="the volume was deleted meanwhile")
        return run.progress.model_copy()

    async def _run(
        self, call: WorkCall, volume_set: Path, progress: WorkReply, earlier: _Run | None
    ) -> None:
        try:
            await _end([earlier] if earlier else [])
            await self._act(call, volume_set, await self._instructions(call), progress)
        except Exception as error:
            expected = isinstance(error, SetupError | OSError | Refusal)
            what = f"{call.action} of {volume_set.name}"
            log.warning("%s failed: %s", what, describe(error), exc_info=not expected)
            progress.state, progress.detail = "failed", describe(error)
        else:
            progress.state, progress.percent = "done", 100

    async def _instructions(self, call: WorkCall) -> Instructions:
        request = InstructionsRequest(**dict(call), agent_id=self._folder.agent_id)
        for _ in range(60):
            with contextlib.suppress(Unavailable):
                return await self._session.link.call(INSTRUCTIONS_PATH, request, Instructions)
            await asyncio.sleep(_SERVER_RETRY)
        return await self._session.link.call(INSTRUCTIONS_PATH, request, Instructions)

    async def _act(
        self, call: WorkCall, volume_set: Path, given: Instructions, progress: WorkReply
    ) -> None:
        restic = Restic(given, self._folder.restic_cache)
        match call.action:
            case "offer":
                if given.is_last and self._running(call):
                    raise SetupError("the task is still running")
                progress.offer = await self._source.offer(volume_set, given)
            case "pull":
                await destination.pull(volume_set, given, progress)
            case "restore":
                await restic.restore(volume_set)
            case "carry_over":
                await self._carry_over(call, volume_set, given)
            case "back_up":
                if attempt := self._running(call):
                    await self._run_before(attempt, given.before)
                progress.consistency = "live" if attempt else "stopped"
                await restic.back_up(volume_set, f"{call.job}.{call.index}", progress)
                if progress.consistency == "stopped" and self._running(call):
                    progress.consistency = "live"
            case "forget":
                await restic.forget()

    def _running(self, call: WorkCall) -> Attempt | None:
        for attempt in self._attempts():
            launch = attempt.record.launch if attempt.record.handle else None
            named = launch and (launch.job, launch.index, launch.volume_id)
            if named == (call.job, call.index, call.volume_id):
                return attempt
        return None

    async def _run_before(self, attempt: Attempt, commands: list[list[str]]) -> None:
        for words in commands:
            command = await attempt.in_task(words)
            try:
                async with asyncio.timeout(_BEFORE_TIMEOUT):
                    (await run_program(command, name="its `before` command")).require()
            except TimeoutError:
                raise SetupError("its `before` command did not finish in an hour") from None

    async def _carry_over(self, call: WorkCall, volume_set: Path, given: Instructions) -> None:
        """Volumes that are not in the backup keep their data, unless that is on a lost host."""
        if not volume_set.is_dir():
            raise SetupError(f"what was restored is missing: there is no folder {volume_set}")
        if given.old_volume_id is None:
            return
        old_set = self._folder.of_volumes(call.job, call.index, given.old_volume_id)
        for old in storage.volumes_in(old_set):
            if old.name not in given.volumes:
                await storage.begin_filling(volume_set, [old.name])
                copy = ("cp", "--archive", "--reflink=auto", "--remove-destination", "-T")
                new = volume_set / old.name
                await run_tool(*copy, old, new, timeout=storage.NO_LIMIT, monitored=True)
                await storage.flush(new)

    async def delete(self, volume_set: Path, only_if_unused: bool) -> None:
        """Ends whatever is being done to the set, so that nothing makes it again afterwards."""
        if only_if_unused and not storage.is_unused(volume_set):
            log.warning("%s is kept, because a task has used it", volume_set)
            return
        await _end([run for run in self._runs.values() if run.volume_set == volume_set])
        await storage.delete(volume_set)

    async def delete_old_snapshots(self) -> None:
        """Those of a move or a backup that has ended, which would hold on to deleted data."""
        for slot in self._folder.volumes_present():
            volume_set = self._folder.of_volumes(*slot)
            for name in (storage.BACKED_UP, storage.SENT, storage.RECEIVED):
                runs = (run for run in self._runs.values() if run.volume_set == volume_set)
                is_busy = self._source.is_offered(volume_set) or any(
                    not r.task.done() for r in runs
                )
                if (volume_set / name).exists() and not (is_busy or storage.is_unused(volume_set)):
                    await storage.delete(volume_set / name)

    def prune(self) -> None:
        self._source.withdraw_idle()
        self._runs = {
            key: run
            for key, run in self._runs.items()
            if not run.task.done() or time.monotonic() - run.asked_at < _KEEP_RESULT
        }

    async def close(self) -> None:
        await _end(list(self._runs.values()))
        await self._source.close()


async def _end(runs: list[_Run]) -> None:
    for run in runs:
        run.task.cancel()
    if runs:
        await asyncio.wait([run.task for run in runs])
