"""The agent's side of a monitor. All that it knows is in two notes in a folder."""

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
from .driver import Consumption, SetupError

# Set in every monitored process, to find it if its monitor is killed.
MARKER = "OPENTWINE_RUN"

# Positions in `monitor.process_fields`.
_STATE, _SESSION, _CPU_TICKS, _START_TIME, _RESIDENT_PAGES = 0, 3, slice(11, 15), 19, 21

# Imported and not run as a script, so that its cached bytecode is used.
_LAUNCHER = "import sys; sys.path.append(sys.argv[1]); import monitor; monitor.main()"
_MONITOR = (sys.executable, "-I", "-S", "-c", _LAUNCHER)

# Our own children, kept until they are reaped.
_spawned: dict[int, subprocess.Popen[bytes]] = {}


@functools.cache
def kernel_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _identity(pid: int) -> str | None:
    """Names a live process for good: a pid alone is soon given to another."""
    fields = monitor.process_fields(pid)
    if not fields or fields[_STATE] in (b"Z", b"X"):
        return None
    return f"{pid} {int(fields[_START_TIME])} {kernel_boot_id()}"


def _read_note(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""


class Monitored:
    def __init__(self, folder: Path, name: str) -> None:
        self._who = folder / "monitor"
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
        variables = {key.encode(): value.encode() for key, value in self.marked(env).items()}
        words = [word.encode() for word in argv]
        orders = marshal.dumps((words, variables, str(cwd), user, str(self._status), log))
        monitor.write_note(str(self._status), "starting")
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = subprocess.Popen(
                    [*_MONITOR, str(Path(__file__).parent), self._name],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                    start_new_session=True,
                )
            _spawned[child.pid] = child
            # Noted before it has its orders, so that no task can run unrecorded.
            monitor.write_note(str(self._who), _identity(child.pid) or "")
            ours.setblocking(False)
            await loop.sock_sendall(ours, orders)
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
        """None unless the monitor is alive."""
        noted = _read_note(self._who)
        pid = noted.partition(" ")[0]
        return int(pid) if pid.isdigit() and _identity(int(pid)) == noted else None

    def task_pid(self) -> int | None:
        return self._noted("running")

    def exit_code(self) -> int | None:
        return self._noted("exited")

    def _noted(self, word: str) -> int | None:
        first, _, number = _read_note(self._status).partition(" ")
        return int(number) if first == word and number.isdigit() else None

    async def wait(self) -> int | None:
        """Returns once no process is left. None if the monitor could not note the exit code."""
        await self._monitor_gone()
        code = self.exit_code()
        if code is None and self._who.exists():
            while strays := await asyncio.to_thread(self._strays):
                monitor.signal_each(strays, signal.SIGKILL)
                await asyncio.sleep(0.01)
        return code

    async def _monitor_gone(self) -> None:
        loop = asyncio.get_running_loop()
        while pid := self.monitor_pid():
            try:
                descriptor = os.pidfd_open(pid)
            except (OSError, AttributeError):  # Gone just now, or a kernel before 5.3.
                await asyncio.sleep(0.05)
                continue
            ended = asyncio.Event()
            loop.add_reader(descriptor, ended.set)
            try:
                if self.monitor_pid() == pid:
                    await ended.wait()
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
        for pid in [pid for pid, child in _spawned.items() if child.poll() is not None]:
            del _spawned[pid]

    def _strays(self) -> list[int]:
        """What a killed monitor has left: marked processes, their sessions and their children."""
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

    async def kill(self) -> None:
        if pid := self.monitor_pid():
            monitor.signal_each([pid], signal.SIGUSR2)
            monitor.signal_each([pid], signal.SIGCONT)
        await self.wait()

    async def cut_power(self) -> None:
        """Kills the monitor too, so that no exit is noted."""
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
