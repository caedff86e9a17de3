"""One container under runc, watched by a conmon that outlives the agent."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ..driver import Exit, SetupError, TaskFolders
from . import cgroups
from .tools import ToolError, complaint, run_tool, tool_environment

_START_SECONDS = 120
# How long conmon gets to write down the exit of a container that has been killed.
_MONITOR_SECONDS = 10
_KILLED = 128 + signal.SIGKILL
# runc passes SIGTERM to the command alone. This ends its whole process group, or health checks that
# hang would pile up inside the task. $0 is the file in which runc notes the command's process id.
_EXEC_SCRIPT = """
trap 'sleep 0.2; read -r pid <"$0"; kill -s KILL -- "-$pid"; rm -f "$0"; exit 143' TERM
exec 3<&0
"$@" <&3 3<&- &
wait $!
code=$?
rm -f "$0"
exit $code
"""


class Container:
    def __init__(self, folders: TaskFolders) -> None:
        self.id = folders.id
        self.folder = folders.root.resolve() / "container"
        # A tmpfs. It keeps secrets off the disk, and takes stale process ids away at a reboot.
        self.memory = self.folder / "memory"
        self.handle_file = self.memory / "handle.json"
        self._log = folders.log_file.resolve()
        self._state = self.memory / "runc"
        self._exits = self.folder / "exits"
        self._monitor_pid = self.memory / "conmon.pid"

    def runc(self, *arguments: str) -> list[str]:
        # Errors still go to the standard error. Warnings would end up in the task's log.
        options = [f"--root={self._state}", "--log=/dev/null"]
        if cgroups.systemd_runs():
            options.append("--systemd-cgroup")
        return [shutil.which("runc") or "runc", *options, *arguments]

    def exec_line(self, command: Sequence[str]) -> list[str]:
        note = self.memory / f"exec-{secrets.token_hex(8)}.pid"
        runc = self.runc("exec", f"--pid-file={note}", "--", self.id, *command)
        return ["/bin/sh", "-c", _EXEC_SCRIPT, str(note), *runc]

    async def create(self, log_limit: int) -> int:
        """Sets the container up, short of running its command. Returns its first process."""
        self._exits.mkdir(exist_ok=True)
        (self._exits / self.id).unlink(missing_ok=True)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *self._monitor_command(log_limit),
                    cwd=self.memory,
                    umask=0o022,  # For the folders that runc makes on the way to a mount.
                    env=tool_environment() | {"_OCI_SYNCPIPE": str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.PIPE,
                    start_new_session=True,
                )
            ours.setblocking(False)
            try:
                async with asyncio.timeout(_START_SECONDS):
                    _, errors = await process.communicate()
                    answer = await asyncio.get_running_loop().sock_recv(ours, 65536)
            except TimeoutError:
                raise SetupError(f"runc made no container in {_START_SECONDS} s") from None
        try:
            report = json.loads(answer.decode(errors="replace"), strict=False)
        except ValueError:
            report = {}
        if report.get("pid", -1) <= 0:
            reason = complaint(report.get("message", "").encode() or errors) or "runc failed"
            raise SetupError(f"cannot start the container: {reason}")
        return int(report["pid"])

    async def begin(self) -> None:
        await run_tool(*self.runc("start", self.id))

    def monitor(self) -> int | None:
        """conmon's process id, while it lives."""
        try:
            pid = int(self._monitor_pid.read_text())
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        except (OSError, ValueError):
            return None
        return pid if f"--cid={self.id}".encode() in arguments else None

    def exit(self, memory_cgroup: Path) -> Exit:
        """How the last run ended. Ask before `destroy`, which removes the evidence."""
        # The copy in memory is there even if the disk is full, and the other after a reboot.
        for file in (self.memory / "exit", self._exits / self.id):
            with contextlib.suppress(OSError, ValueError):
                code = int(file.read_text())
                return Exit(code, code == _KILLED and self._ran_out(memory_cgroup))
        return Exit(None)

    def _ran_out(self, memory_cgroup: Path) -> bool:
        marker = self.memory / "oom"
        if any(map(cgroups.oom_kills, (memory_cgroup, cgroups.own_slice(self.id)))):
            marker.touch()
        return marker.exists()

    async def destroy(self) -> None:
        """Ends every process, and removes the cgroups. Covers a start that is still under way."""
        deadline = time.monotonic() + _MONITOR_SECONDS
        while True:
            monitor = self.monitor()
            if (self._state / self.id / "state.json").exists():
                try:
                    await run_tool(*self.runc("delete", "--force", self.id))
                except ToolError:
                    if time.monotonic() > deadline:
                        raise
            elif monitor is None:
                break
            elif time.monotonic() > deadline:
                # With the runc that it may still be waiting for.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(os.getpgid(monitor), signal.SIGKILL)
            else:
                await asyncio.sleep(0.01)
        if (own_slice := cgroups.own_slice(self.id)).exists():
            await run_tool("systemctl", "stop", own_slice.name)

    def _monitor_command(self, log_limit: int) -> list[str]:
        runc, *options = self.runc()
        command = [
            "conmon",
            f"--cid={self.id}",
            f"--cuuid={self.id}",
            f"--name={self.id}",
            f"--runtime={runc}",
            *(f"--runtime-arg={option}" for option in options),
            f"--bundle={self.memory}",
            f"--container-pidfile={self.memory / 'container.pid'}",
            f"--conmon-pidfile={self._monitor_pid}",
            f"--persist-dir={self.memory}",
            f"--exit-dir={self._exits}",
            f"--log-path=k8s-file:{self._log}",
            f"--log-size-max={log_limit}",
            "--full-attach",
            "--no-sync-log",
        ]
        if not cgroups.systemd_runs():
            return command
        # Out of the agent's unit, all of whose processes systemd ends when it restarts.
        unit = f"--unit=opentwine-monitor-{self.id}-{secrets.token_hex(3)}"
        scope = ["--scope", "--quiet", "--collect", f"--slice={cgroups.SLICE}", unit]
        return ["systemd-run", *scope, *command]
