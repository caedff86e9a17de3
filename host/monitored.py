"""Starts and controls a monitor. Its state is in two files, which any agent process can read."""

import asyncio
import contextlib
import functools
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import monitor
from .driver import Consumption
from .errors import SetupError
from .waiting import until_exit

# Every monitored process has this variable, so that it can be found if its monitor is killed.
MARKER = "OPENTWINE_RUN"

# Positions in `monitor.process_fields`.
_STATE, _SESSION, _CPU_TICKS, _START_TIME, _RESIDENT_PAGES = 0, 3, slice(11, 15), 19, 21

# The monitors that this process started, kept until they are reaped.
_spawned: dict[int, subprocess.Popen[bytes]] = {}


def monitor_argv(module: str, argument: str) -> list[str]:
    """Imports the module rather than running it as a script, to use its cached bytecode."""
    code = f"import sys; sys.path.append(sys.argv[1]); import host.{module} as m; m.main()"
    return [sys.executable, "-I", "-S", "-c", code, str(Path(__file__).parents[1]), argument]


def monitor_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}


def encode_command(
    argv: Sequence[str], env: Mapping[str, str]
) -> tuple[list[bytes], dict[bytes, bytes]]:
    encode = functools.partial(str.encode, errors="surrogateescape")
    return [*map(encode, argv)], {encode(name): encode(value) for name, value in env.items()}


@functools.cache
def kernel_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _identity(pid: int) -> str | None:
    """Identifies a live process. A pid alone is not enough, because pids are reused."""
    fields = monitor.process_fields(pid)
    if not fields or fields[_STATE] in (b"Z", b"X"):
        return None
    return f"{pid} {int(fields[_START_TIME])} {kernel_boot_id()}"


def _read_status(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""


class Monitored:
    def __init__(self, folder: Path, name: str) -> None:
        self._pid_file = folder / "monitor"
        self._status = folder / "status"
        self._name = name

    async def start(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        user: tuple[int, int] | None,
        log: tuple[str, int, int],
    ) -> int:
        """Returns the pid. `log` is the file, its largest size, and the number of files kept."""
        words, variables = encode_command(argv, self.marked(env))
        request = marshal.dumps((words, variables, str(cwd), user, str(self._status), log))
        monitor.write_status(str(self._status), "starting")
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = subprocess.Popen(
                    monitor_argv("monitor", self._name),
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env=monitor_environment(),
                    start_new_session=True,
                )
            _spawned[child.pid] = child
            # Record the monitor before sending the request, so that no task runs unrecorded.
            monitor.write_status(str(self._pid_file), _identity(child.pid) or "")
            ours.setblocking(False)
            await loop.sock_sendall(ours, request)
            ours.shutdown(socket.SHUT_WR)
            answer = (await loop.sock_recv(ours, 8192)).decode(errors="replace")
        word, _, rest = answer.partition(" ")
        if word == "running":
            return int(rest)
        await self._monitor_gone()
        raise SetupError(rest or "its monitor ended before it could start the command")

    def marked(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**env, MARKER: self._name}

    def monitor_pid(self) -> int | None:
        """Returns None if the monitor is not running."""
        recorded = _read_status(self._pid_file)
        pid = recorded.partition(" ")[0]
        return int(pid) if pid.isdigit() and _identity(int(pid)) == recorded else None

    def task_pid(self) -> int | None:
        return self._number_after("running")

    def exit_code(self) -> int | None:
        return self._number_after("exited")

    def _number_after(self, word: str) -> int | None:
        first, _, number = _read_status(self._status).partition(" ")
        return int(number) if first == word and number.isdigit() else None

    async def wait(self) -> int | None:
        """Waits for every process to exit. Returns the exit code, if the monitor recorded one."""
        await self._monitor_gone()
        code = self.exit_code()
        if code is None and self._pid_file.exists():
            while orphans := await asyncio.to_thread(self._orphans):
                monitor.signal_each(orphans, signal.SIGKILL)
                await asyncio.sleep(0.01)
        return code

    async def _monitor_gone(self) -> None:
        while pid := self.monitor_pid():
            await until_exit(pid, lambda: self.monitor_pid() == pid)
        for pid in [pid for pid, child in _spawned.items() if child.poll() is not None]:
            del _spawned[pid]

    def _orphans(self) -> list[int]:
        """Finds what a killed monitor left: marked processes, their sessions and children."""
        marker = f"{MARKER}={self._name}".encode()
        sessions: dict[int, bytes] = {}
        marked = set()
        for pid in monitor.all_processes():
            fields = monitor.process_fields(pid)
            if not fields or fields[_STATE] == b"Z":
                continue
            sessions[pid] = fields[_SESSION]
            with contextlib.suppress(OSError):
                if marker in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    marked.add(pid)
        theirs = {sessions[pid] for pid in marked}
        found = {pid for pid, session in sessions.items() if session in theirs}
        found.update(*[monitor.descendants(pid) for pid in found])
        return [pid for pid in found if pid in sessions]

    def signal(self, number: int) -> None:
        if pid := self.monitor_pid():
            monitor.signal_each([pid], signal.SIGUSR1)
            monitor.signal_each(monitor.descendants(pid), number)

    def signal_first_process(self, number: int) -> None:
        watcher, pid = self.monitor_pid(), self.task_pid()
        if watcher and pid and pid in monitor.descendants(watcher):
            monitor.signal_each([pid], number)

    async def kill(self) -> None:
        if pid := self.monitor_pid():
            monitor.signal_each([pid], signal.SIGUSR2)
            monitor.signal_each([pid], signal.SIGCONT)
        await self.wait()

    async def cut_power(self) -> None:
        """Simulates a power cut: kills the monitor too, so that no exit code is recorded."""
        if pid := self.monitor_pid():
            monitor.signal_each([pid], signal.SIGSTOP)
            while alive := [child for child in monitor.descendants(pid) if _identity(child)]:
                monitor.signal_each(alive, signal.SIGKILL)
                await asyncio.sleep(0.005)
            monitor.signal_each([pid], signal.SIGKILL)
            await self._monitor_gone()
        else:
            await self.wait()

    def usage(self) -> Consumption | None:
        pid = self.monitor_pid()
        if pid is None:
            return None
        tree = [f for f in map(monitor.process_fields, monitor.descendants(pid)) if f]
        ticks = sum(int(count) for fields in tree for count in fields[_CPU_TICKS])
        pages = sum(int(fields[_RESIDENT_PAGES]) for fields in tree)
        return Consumption(ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE"))
