"""Runs actions: executables, such as "patch and reboot", that the host's operator defines."""

import asyncio
import contextlib
import hashlib
import os
import signal
import time
from pathlib import Path

from ..schemas.messages.host_steps import ActionOutcome, RunAction
from ..schemas.units import MAX_NAME_LENGTH, MIB, NAME_PATTERN
from .driver import LOG_NAME
from .environment import STANDARD_PATH, without_settings
from .errors import SetupError, describe
from .files import make_folder, write_atomically
from .logs import LogReader
from .monitored import Monitored

# A reboot kills the action before it kills the agent. So a killed action counts as failed only if
# the host is still up after this long.
SHUTDOWN_SECONDS = 120.0
_KILLED = (None, 128 + signal.SIGTERM, 128 + signal.SIGKILL, 128 + signal.SIGHUP)


def action_monitor(run: Path) -> Monitored:
    return Monitored(run, "action-" + hashlib.sha256(bytes(run)).hexdigest()[:24])


def _log_tail(run: Path) -> str:
    with contextlib.closing(LogReader(run)) as reader:
        reader.skip_to_last(5)
        text = b"".join(data for _, data in reader.read()).decode(errors="replace")
    return text.replace("\0", "").strip()[-1000:]


class Actions:
    def __init__(self, folder: Path | None, runs: Path, boot_id: str) -> None:
        self._folder, self._runs, self._boot_id = folder, runs, boot_id
        self._lock = asyncio.Lock()
        self._killed_at: dict[Path, float] = {}

    def available(self) -> dict[str, Path]:
        if self._folder is None or not self._folder.is_dir():
            return {}
        return {
            path.name: path.absolute()
            for path in sorted(self._folder.iterdir())
            if NAME_PATTERN.fullmatch(path.name) and len(path.name) <= MAX_NAME_LENGTH
            if path.is_file() and os.access(path, os.X_OK)
        }

    async def run(self, request: RunAction) -> ActionOutcome:
        run = self._runs / hashlib.sha256(request.id.encode()).hexdigest()[:32]
        async with self._lock:
            if (run / "outcome").exists():
                return ActionOutcome.model_validate_json((run / "outcome").read_bytes())
            try:
                if not (run / "boot_id").exists():
                    await self._begin(request.action, run)
                outcome = self._check(request.action, run)
            except (SetupError, OSError) as error:
                outcome = ActionOutcome(state="failed", detail=describe(error))
            if outcome.state != "running":
                # This reaps the monitor. If that was killed, it also kills the action's processes.
                await action_monitor(run).wait()
                with contextlib.suppress(OSError):
                    write_atomically(run / "outcome", outcome.model_dump_json().encode())
            return outcome

    async def _begin(self, action: str, run: Path) -> None:
        program = self.available().get(action)
        if program is None:
            known = ", ".join(self.available()) or "none"
            raise SetupError(f"this host defines no action {action!r} (it defines: {known})")
        make_folder(run, 0o700)
        write_atomically(run / "boot_id", self._boot_id.encode())
        monitored = action_monitor(run)
        log = (str(run / LOG_NAME), MIB, 2)
        env = {"PATH": STANDARD_PATH} | without_settings()
        await monitored.start([str(program)], env, run, None, log)
        with contextlib.suppress(TimeoutError):  # Report a short action in this call.
            await asyncio.wait_for(monitored.wait(), 0.2)

    def _check(self, action: str, run: Path) -> ActionOutcome:
        monitored = action_monitor(run)
        rebooted = (run / "boot_id").read_text() != self._boot_id
        if not rebooted and monitored.monitor_pid():
            return ActionOutcome(state="running")
        code = monitored.exit_code()
        if code == 0:
            return ActionOutcome(state="succeeded")
        if code in _KILLED:
            if rebooted:
                return ActionOutcome(state="succeeded", detail="the host restarted")
            since = self._killed_at.setdefault(run, time.monotonic())
            if time.monotonic() - since < SHUTDOWN_SECONDS:
                return ActionOutcome(state="running", detail="it was killed: a reboot may follow")
        ending = "was interrupted" if code is None else f"exited with code {code}"
        detail = f"{action} {ending}: {_log_tail(run)}".removesuffix(": ")
        return ActionOutcome(state="failed", detail=detail)
