"""Starts, watches and ends the dev stack's processes."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ...host.files import write_atomically
from ...host.monitor import process_fields
from ...host.monitored import kernel_boot_id
from ...schemas.errors import Unavailable

_PR_SET_CHILD_SUBREAPER = 36
# Generous, because a busy machine is slow. A process that exits is noticed at once.
START_TIMEOUT = 240.0


class Stopping(Exception):
    """The stack was told to stop while something was starting."""


class Processes:
    """Named child processes, each with a log. Pids are saved, for cleanup after a killed stack."""

    def __init__(self, folder: Path) -> None:
        # These are plain flags, because taking a lock in a signal handler could deadlock.
        self.stopping = False
        self.interrupted = False
        self.killed: set[str] = set()
        self._logs = folder / "logs"
        self._record = folder / "pids.json"
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._identities: dict[str, tuple[int, str | None]] = {}
        # Hold it while waiting for any other child, or `reap` may take the child's exit code.
        self.reaping = threading.Lock()
        self._lock = threading.Lock()
        self._logs.mkdir(parents=True, exist_ok=True)

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str], **options: Any
    ) -> None:
        with self._lock, self.log(name).open("ab") as log:
            if self.stopping:
                raise Stopping
            # A separate session keeps Ctrl-C from the child, so that we can stop the parts in
            # order.
            child = subprocess.Popen(
                command,
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
            self._running[name] = child
            self.killed.discard(name)
            self._identities[name] = (child.pid, _identity(child.pid))
            write_atomically(self._record, json.dumps(self._identities).encode())

    def run(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str], **options: Any
    ) -> None:
        self.start(name, command, env, **options)
        child = self._running[name]
        self.wait_until(f"{name} to finish", lambda: child.poll() is not None)
        if child.returncode != 0:
            raise self._failure(name)
        self._running.pop(name, None)

    def pid(self, name: str) -> int | None:
        """None unless it is running."""
        child = self._running.get(name)
        return child.pid if child and child.poll() is None else None

    def wait_until(self, what: str, ready: Callable[[], bool], needs: Sequence[str] = ()) -> None:
        """Fails as soon as one of the processes that it `needs` is gone."""
        began = time.monotonic()
        while not ready():
            # A slow start means a busy machine, and each check takes CPU from it.
            time.sleep(min(max(0.2, (time.monotonic() - began) / 20), 2))
            if self.stopping:
                raise Stopping
            for name in needs:
                if self.pid(name) is None:
                    raise self._failure(name)
            if time.monotonic() > began + START_TIMEOUT:
                ends = "".join(f"\n{name} ends:\n{tail(self.log(name), 5)}" for name in needs)
                raise Unavailable(
                    f"waited {START_TIMEOUT:.0f}s for {what}; the logs are in {self._logs}{ends}"
                )

    def kill(self, name: str, *, with_children: bool = False) -> None:
        self.killed.add(name)
        child = self._running.pop(name, None)
        if child and child.poll() is None:
            if with_children:
                kill_tree(child.pid)
            child.kill()
            child.wait()

    def stop(self, name: str, first: signal.Signals, timeout: float) -> None:
        child = self._running.get(name)
        if child and child.poll() is None:
            child.send_signal(first)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(timeout)
        self.kill(name, with_children=True)

    def refuse_starts(self) -> None:
        with self._lock:
            self.stopping = True

    def interrupt(self) -> None:
        self.stopping = self.interrupted = True

    def reap(self) -> list[str]:
        """Reaps adopted orphans. Returns the names of our processes that exited by themselves."""
        with self.reaping, self._lock, contextlib.suppress(ChildProcessError):
            while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                own = [c for c in list(self._running.values()) if c.pid == exited.si_pid]
                if own and own[0].returncode is None:
                    own[0].poll()
                else:
                    os.waitpid(exited.si_pid, os.WNOHANG)
        return [name for name, child in list(self._running.items()) if child.poll() is not None]

    def kill_leftovers(self) -> None:
        """Ends what an earlier stack in this folder left behind when it was killed."""
        with contextlib.suppress(FileNotFoundError):
            for pid, identity in json.loads(self._record.read_text()).values():
                if identity is not None and _identity(pid) == identity:
                    kill_tree(pid)
            self._record.unlink()

    def _failure(self, name: str) -> Unavailable:
        return Unavailable(f"{name} is not running. {self.log(name)} ends:\n{tail(self.log(name))}")


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants, so that it can kill them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def remove_at_death(path: Path) -> None:
    """Removes the file when this process dies, even by SIGKILL: a shell waits on a pipe."""
    watched, _held = os.pipe()
    command = ["/bin/sh", "-c", 'read _; rm -f "$0"', str(path)]
    actions = [(os.POSIX_SPAWN_DUP2, watched, 0)]
    os.posix_spawn(command[0], command, {"PATH": os.defpath}, file_actions=actions, setsid=True)
    os.close(watched)


def kill_descendants() -> None:
    # Repeat, because one process may fork while the others are being killed.
    for _ in range(20):
        alive = [p for p in psutil.Process().children(recursive=True) if is_alive(p)]
        if not alive:
            return
        _kill(alive)


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()
        _kill([*root.children(recursive=True), root])


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie while its other threads still hold its files.
        zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not zombie
    except psutil.NoSuchProcess:
        return False


def _kill(victims: Iterable[psutil.Process]) -> None:
    dying = []
    for victim in victims:
        with contextlib.suppress(psutil.Error):
            victim.kill()
            dying.append(victim)
    deadline = time.monotonic() + 20
    while any(map(is_alive, dying)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _identity(pid: int) -> str | None:
    """The boot id and start tick, which tell a process from a later one with the same pid."""
    fields = process_fields(pid)
    return f"{kernel_boot_id()}/{int(fields[19])}" if fields else None


def tail(log: Path, lines: int = 20) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 400 * lines))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""


@contextlib.contextmanager
def short_path(folder: Path) -> Iterator[tuple[int, str]]:
    """Yields a descriptor of the folder, and a path to the folder through that descriptor.

    The path fits a socket's 107 bytes, is safe in a URL, and needs no access to parent folders.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor, f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
