"""One process of a task: its main process, an init step or a sidecar. All start and stop alike."""

import asyncio
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..schemas.task import TaskSpec
from .driver import Driver, Exit, Handle, TaskPlan
from .logs import mark_end_of_run
from .records import RunRecord

if TYPE_CHECKING:
    from .attempt import Attempt

FIRST_BACKOFF, LONGEST_BACKOFF = 0.2, 30.0
# The restart backoff is reset after a run that lasts this long.
BACKOFF_RESET_SECONDS = 30.0
# The exit code that shells use for a command that they cannot run.
COULD_NOT_START = 127


def backoff(failures: int) -> float:
    return min(LONGEST_BACKOFF, FIRST_BACKOFF * 2.0 ** min(failures, 16))


def describe_exit(result: Exit) -> str:
    if result.out_of_memory:
        return "It ran out of memory and was killed."
    if result.code is None:
        return "It ended, and its exit code was lost."
    if result.code - 128 in set(signal.Signals):
        return f"It exited with code {result.code} ({signal.Signals(result.code - 128).name})."
    return f"It exited with code {result.code}."


@dataclass(frozen=True)
class EndedRun:
    exit: Exit
    # The agent asked it to stop.
    was_stopped: bool
    seconds: float

    @property
    def reason(self) -> str:
        return "It was stopped." if self.was_stopped else describe_exit(self.exit)


class TaskProcess:
    def __init__(self, attempt: "Attempt", record: RunRecord, part: str | None = None) -> None:
        """`part` names an init step or a sidecar. Without it, this is the main process."""
        self.record, self.part = record, part
        self.folders = attempt.folders.of_part(part) if part else attempt.folders
        self._attempt = attempt
        self._crashes = 0

    @property
    def spec(self) -> TaskSpec:
        spec = self._attempt.launch.spec
        return spec.of_part(self.part) if self.part else spec

    @property
    def plan(self) -> TaskPlan:
        return self._attempt.plan_of_part(self.part) if self.part else self._attempt.plan

    @property
    def driver(self) -> Driver:
        return self._attempt.drivers[self.spec.driver]

    def run_seconds(self) -> float:
        # A dev host keeps its boot id through a real reboot, which resets the clock.
        return max(0, round(time.monotonic() - self.record.started_at, 3))

    def note_start(self, handle: Handle) -> None:
        record = self.record
        record.handle, record.has_run, record.started_at = handle, True, time.monotonic()

    def _note_end(self) -> None:
        self.record.handle = self.record.stop_began = self.record.signalled_at = None

    def mark_end_of_run(self, reason: str) -> None:
        mark_end_of_run(self.folders.log_file, self.spec.logs, reason)

    async def recover(self, rebooted: bool) -> Handle | None:
        """Returns a run that an earlier agent process started but did not live to record."""
        if rebooted:
            self._note_end()
        if self.folders.root.exists():
            found = None if rebooted else await self.driver.recover(self.folders)
            if found and found != self.record.handle:
                return found
            if self.record.handle is None:
                await self.driver.kill(self.folders)
        return None

    async def finish(
        self, must_stop: Callable[[], bool], while_stopping: Callable[[], None] = lambda: None
    ) -> EndedRun:
        """Waits for the current run to end, and stops it as soon as `must_stop` is true."""
        handle = self.record.handle
        assert handle
        ended = asyncio.create_task(self.driver.wait(self.plan, handle))
        ended.add_done_callback(lambda _: self._attempt.notify())

        def has_ended() -> bool:
            while_stopping()
            return ended.done()

        try:
            await self._attempt.until(lambda: ended.done() or must_stop())
            was_stopped = not ended.done()
            if was_stopped:
                await self._stop(handle, has_ended)
            run = EndedRun(await ended, was_stopped, self.run_seconds())
        finally:
            ended.cancel()
        if run.seconds > BACKOFF_RESET_SECONDS:
            self._crashes = 0
        self.record.oom_kills += run.exit.oom_kills
        self._note_end()
        return run

    async def _stop(self, handle: Handle, has_ended: Callable[[], bool]) -> None:
        """Every stop takes these steps: wait, signal, wait, kill."""
        record, stop = self.record, self.spec.stop
        began = record.stop_began = record.stop_began or time.monotonic()

        async def wait_until(moment: Callable[[], float]) -> None:
            # A new deadline can bring the moment forward.
            while not has_ended() and (end := moment()) > time.monotonic():
                await self._attempt.until(
                    lambda: has_ended() or moment() != end, end - time.monotonic()
                )

        def kill_by() -> float:
            return self._attempt.record.kill_by or float("inf")

        # Under a deadline, leave the process at least half of the time to shut down.
        await wait_until(lambda: min(began + stop.delay, (began + kill_by()) / 2))
        if record.signalled_at is None:
            of_image = None if stop.names_signal else handle.get("stop_signal")
            number = int(of_image or signal.Signals[f"SIG{stop.signal}"])
            await self.driver.signal(self.plan, handle, number)
        signalled = record.signalled_at = record.signalled_at or time.monotonic()
        self._attempt.save_soon()
        await wait_until(lambda: min(signalled + stop.timeout, kill_by()))
        if not has_ended():
            await self.driver.kill(self.folders)

    async def back_off(self, or_until: Callable[[], bool]) -> None:
        """Waits before the next start, and longer after each crash."""
        self._crashes += 1
        await self._attempt.until(or_until, backoff(self._crashes - 1))
