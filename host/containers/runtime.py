"""One container under runc, watched by a conmon that outlives the agent."""

import asyncio
import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ..driver import ExecCommand, Exit, TaskFolders
from ..errors import SetupError
from . import cgroups, console
from .tools import ToolError, last_error_line, run_tool, tool_environment

_START_SECONDS = 120
# How long conmon may take to record the exit of a killed container.
_MONITOR_SECONDS = 10
_KILLED = 128 + signal.SIGKILL


class Container:
    def __init__(self, folders: TaskFolders) -> None:
        self.id = folders.id
        self.folder = folders.root.resolve() / "container"
        # A tmpfs keeps secrets off the disk, and a reboot clears the stale pids in it.
        self.tmpfs = self.folder / "memory"
        self.handle_file = self.tmpfs / "handle.json"
        self._log = folders.log_file.resolve()
        self._state = self.tmpfs / "runc"
        self._exits = self.folder / "exits"
        self._monitor_pid = self.tmpfs / "conmon.pid"

    def runc(self, *arguments: str) -> list[str]:
        # Discard runc's warnings, which would end up in the task's log. Errors still go to stderr.
        options = [f"--root={self._state}", "--log=/dev/null"]
        if cgroups.systemd_runs():
            options.append("--systemd-cgroup")
        return [shutil.which("runc") or "runc", *options, *arguments]

    def exec_command(self, first_process: int, command: Sequence[str]) -> ExecCommand:
        """The command gets a cgroup below the container's, so the container's limits apply."""
        name = f"exec-{secrets.token_hex(8)}"
        pid_file = self.tmpfs / f"{name}.pid"
        cgroup = name if cgroups.is_unified() else f"pids:{name}"
        # Without --detach, runc would wait for every process that keeps the output open.
        options = ["--detach", f"--pid-file={pid_file}", f"--cgroup={cgroup}"]
        argv = self.runc("exec", *options, "--", self.id, *command)
        return ExecCommand(
            argv,
            tool_environment(),
            cgroup=cgroups.cgroup_of(first_process, "pids") / name,
            pid_file=pid_file,
            with_console=functools.partial(console.for_exec, self.tmpfs, argv),
        )

    def run_command(self) -> ExecCommand:
        """Runs the container without conmon, so that it ends when the agent lets go of it."""
        pid_file = self.tmpfs / "container.pid"
        options = ["--detach", f"--pid-file={pid_file}", f"--bundle={self.tmpfs}"]
        argv = self.runc("run", *options, self.id)
        return ExecCommand(
            argv,
            tool_environment(),
            umask=0o022,
            pid_file=pid_file,
            with_console=functools.partial(console.for_run, self.tmpfs, argv),
        )

    async def create(self, log_limit: int, stop_timeout: float) -> int:
        """Creates the container without running its command. Returns the pid of its process 1."""
        self._exits.mkdir(exist_ok=True)
        (self._exits / self.id).unlink(missing_ok=True)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *self._monitor_command(log_limit, stop_timeout),
                    cwd=self.tmpfs,
                    umask=0o022,  # Applies to the parent folders that runc creates for mounts.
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
                raise SetupError(
                    f"runc did not create the container within {_START_SECONDS} s"
                ) from None
        try:
            report = json.loads(answer.decode(errors="replace"), strict=False)
        except ValueError:
            report = {}
        if report.get("pid", -1) <= 0:
            reason = last_error_line(report.get("message", "").encode() or errors) or "runc failed"
            raise SetupError(f"cannot start the container: {reason}")
        return int(report["pid"])

    async def begin(self) -> None:
        await run_tool(*self.runc("start", self.id))

    def monitor(self) -> int | None:
        """Returns conmon's pid, or None if it is not running."""
        try:
            pid = int(self._monitor_pid.read_text())
            arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
        except (OSError, ValueError):
            return None
        return pid if f"--cid={self.id}".encode() in arguments else None

    def exit(self, memory_cgroup: Path) -> Exit:
        """Returns how the last run ended. Call it before `destroy`, which removes the cgroups."""
        # The file on the tmpfs survives a full disk, and the file on the disk survives a reboot.
        for file in (self.tmpfs / "exit", self._exits / self.id):
            with contextlib.suppress(OSError, ValueError):
                code = int(file.read_text())
                killed = code == _KILLED and self._was_oom_killed(memory_cgroup)
                return Exit(code, killed, max(killed, cgroups.oom_kills(memory_cgroup)))
        return Exit(None)

    def _was_oom_killed(self, memory_cgroup: Path) -> bool:
        marker = self.tmpfs / "oom"
        if any(map(cgroups.oom_kills, (memory_cgroup, cgroups.own_slice(self.id)))):
            marker.touch()
        return marker.exists()

    async def destroy(self) -> None:
        """Kills every process and removes the cgroups, even if the container is still starting."""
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
                # Kill conmon's process group, which includes any runc that it is waiting for.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(os.getpgid(monitor), signal.SIGKILL)
            else:
                await asyncio.sleep(0.01)
        if (own_slice := cgroups.own_slice(self.id)).exists():
            await run_tool("systemctl", "stop", own_slice.name)

    def _monitor_command(self, log_limit: int, stop_timeout: float) -> list[str]:
        runc, *options = self.runc()
        command = [
            "conmon",
            f"--cid={self.id}",
            f"--cuuid={self.id}",
            f"--name={self.id}",
            f"--runtime={runc}",
            *(f"--runtime-arg={option}" for option in options),
            f"--bundle={self.tmpfs}",
            f"--container-pidfile={self.tmpfs / 'container.pid'}",
            f"--conmon-pidfile={self._monitor_pid}",
            f"--persist-dir={self.tmpfs}",
            f"--exit-dir={self._exits}",
            f"--log-path=k8s-file:{self._log}",
            f"--log-size-max={log_limit}",
            "--full-attach",
            "--no-sync-log",
        ]
        if not cgroups.systemd_runs():
            return command
        # Run conmon in its own scope, or systemd would kill it when the agent's unit restarts.
        unit = f"--unit=opentwine-monitor-{self.id}-{secrets.token_hex(3)}"
        scope = ["--scope", "--quiet", "--collect", f"--slice={cgroups.SLICE}", unit]
        # At a shutdown, conmon must read the task's output for as long as the task may run.
        timeout = f"--property=TimeoutStopSec={stop_timeout + _MONITOR_SECONDS:.0f}"
        return ["systemd-run", *scope, timeout, *command]
