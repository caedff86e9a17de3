"""Changes a running task's files, and tells the task as their `on_change` says."""

import asyncio
import itertools
import signal
import time
from collections.abc import Awaitable, Callable, Iterable
from hashlib import sha256
from typing import TYPE_CHECKING

from ..schemas.messages.agent_api import SPEC_KEY
from ..schemas.reloading import ReloadAction, reloadable_files
from .driver import TaskFile
from .errors import SetupError, describe
from .health import probe_command, probe_of, run_probe
from .waiting import wait_for_event

if TYPE_CHECKING:
    from .attempt import Attempt

# A program needs a moment to act on a signal: nginx, for one, lets its old workers accept
# connections for another 100 ms. Changes that arrive in this time go into the next reload.
SETTLE_SECONDS = 1.0
COMMAND_SECONDS = 30.0
# A signal kills a program that has not set up its handler yet. So a task is told once it is
# healthy, or else after this long, since it may need the new files to become healthy.
_START_UP_SECONDS = 10.0
_LONGEST_RETRY = 30.0


def digests_of(files: Iterable[TaskFile]) -> dict[str, str]:
    return {file.path: sha256(file.content).hexdigest() for file in files if file.reloadable}


class Reloader:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self.new_launch = asyncio.Event()

    async def run(self) -> str:
        """Keeps one run's files in step with the attempt's launch. It ends only if cancelled."""
        attempt = self._attempt
        while True:
            self.new_launch.clear()
            launch, loaded = attempt.launch, attempt.record.report.loaded
            if loaded == launch.files_version:
                attempt.report(reload_error="")
                await self.new_launch.wait()
                continue
            is_new_spec = loaded.get(SPEC_KEY) != launch.files_version.get(SPEC_KEY)
            if await self._retry(self._load) and (
                not is_new_spec or await self._retry(self._check_health)
            ):
                attempt.report(loaded=launch.files_version, reload_error="")

    async def _retry(self, step: Callable[[], Awaitable[str | None]]) -> bool:
        """Repeats a step that returns why it failed. Gives up if there is a newer launch."""
        for failures in itertools.count():
            try:
                fault = await step()
            except (SetupError, OSError) as error:
                fault = describe(error)
            if fault is None:
                break
            self._attempt.report(reload_error=fault.replace("\0", "")[:2000])
            await wait_for_event(self.new_launch, min(2.0 ** min(failures, 8), _LONGEST_RETRY))
            if self.new_launch.is_set():
                return False
        return True

    async def _load(self) -> str | None:
        attempt, record = self._attempt, self._attempt.record
        choices = reloadable_files(attempt.launch.spec)
        files = await attempt.render_files()
        digests = digests_of(files)
        changed = [path for path in digests if digests[path] != record.file_digests.get(path)]
        if not changed:
            return None
        # Until the task has been told, it is unknown which text it uses. So even a return to the
        # earlier launch must reload it.
        record.file_digests = digests | dict.fromkeys(changed, "")
        attempt.report(loaded=record.report.loaded | {"uncertain": "yes"})
        await attempt.replace_files([file for file in files if file.path in changed])
        actions = [each for path in changed if isinstance(each := choices[path], ReloadAction)]
        for position, action in enumerate(actions):
            if action not in actions[:position] and (fault := await self._tell(action)):
                return fault
        record.file_digests = digests
        await asyncio.sleep(SETTLE_SECONDS)
        return None

    async def _tell(self, action: ReloadAction) -> str | None:
        attempt, record = self._attempt, self._attempt.record
        while time.monotonic() - record.started_at < (
            SETTLE_SECONDS if record.report.healthy else _START_UP_SECONDS
        ):
            await asyncio.sleep(0.1)
        if action.command:
            command = await attempt.in_task(action.command)
            fault = await run_probe(lambda: probe_command(command), COMMAND_SECONDS)
            return fault and f"its on_change command failed: {fault}"
        if record.handle:
            number = signal.Signals[f"SIG{action.signal}"]
            await attempt.driver.signal_first_process(attempt.plan, record.handle, number)
        return None

    async def _check_health(self) -> str | None:
        """The periodic check may take longer than `min_healthy` to notice a bad configuration."""
        launch = self._attempt.launch
        if (health := launch.spec.health) is None:
            return None
        fault = await run_probe(probe_of(health, launch, self._attempt.in_task), health.timeout)
        return f"its health check fails after the reload: {fault}" if fault else None
