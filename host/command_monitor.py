"""The parent of one short command, such as a health check. It kills all that the command started.

Like `monitor`, it runs under `python -I -S` and imports very little. The command inherits its
standard streams, and it exits with the command's exit code.

Its argument is the descriptor of a socket to the agent. It reads a marshalled request there, and
replies `running` or why the command could not start. It ends the command when that socket closes,
so a timeout, a cancellation and a crash of the agent all have the same effect.
"""

import _signal  # type: ignore[import-not-found]
import marshal
import os
import select
import sys
import time

from . import monitor

# How long an interrupted command gets to exit before all its processes are killed at once.
GRACE_SECONDS = 1.0
_INTERRUPTED = 128 + _signal.SIGTERM


class _Processes:
    """This process's descendants, and the members of a cgroup that it has created.

    An orphan in a container becomes a child of the container's process 1. Only the cgroup then
    shows that it came from this command.
    """

    def __init__(self, control: int, cgroup: str | None) -> None:
        self._control, self._cgroup = control, cgroup
        self._wakeup, self._received = monitor.catch_signals()
        self._exit_codes: dict[int, int] = {}

    def wait(self, pid: int) -> int | None:
        """Returns the exit code of a child, or None if the command must be ended early."""
        while monitor.reap(self._exit_codes) and pid not in self._exit_codes:
            ready = select.select([self._control, self._wakeup], [], [])[0]
            if self._control in ready or self._received - {_signal.SIGCHLD}:
                return None
            os.read(self._wakeup, 4096)
        return self._exit_codes.get(pid)

    def _alive(self) -> list[int]:
        """Lists parents first, so that a script is signalled before it sees its child die."""
        monitor.reap(self._exit_codes)
        found = monitor.descendants(os.getpid())
        if self._cgroup:
            try:
                with open(f"{self._cgroup}/cgroup.procs", "rb") as file:
                    found += map(int, file.read().split())
            except OSError:  # The container has been deleted.
                pass
        return list(dict.fromkeys(found))

    def interrupt(self, children_first: bool) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        if not children_first:
            monitor.signal_each(self._alive(), _signal.SIGTERM)
        while (alive := self._alive()) and time.monotonic() < deadline:
            if children_first:
                childless = [pid for pid in alive if not monitor.descendants(pid)]
                monitor.signal_each(childless, _signal.SIGKILL)
            time.sleep(0.01)

    def kill(self) -> None:
        pause = 0.001
        while alive := self._alive():
            monitor.signal_each(alive, _signal.SIGKILL)
            time.sleep(pause := min(2 * pause, 1))


def _reply(control: int, text: bytes) -> None:
    try:
        os.write(control, text)
    except OSError:  # The agent has closed the socket, which `wait` will notice.
        return


def main() -> None:
    control = int(sys.argv[2])
    os.set_inheritable(control, False)
    with open(control, "rb", closefd=False) as file:
        argv, env, cwd, user, cgroup, pid_file, children_first = marshal.load(file)
    processes = _Processes(control, cgroup)
    monitor.become_subreaper()
    code = None
    try:
        if cgroup:
            os.mkdir(cgroup)
        pid, failure = monitor.spawn(argv, env, cwd, user, (0, 1, 2))
        _reply(control, failure or b"running")
        code = processes.wait(pid)
        if pid_file and code == 0:
            with open(pid_file, "rb") as file:
                code = processes.wait(int(file.read()))
        if code is None:
            processes.interrupt(children_first)
    except OSError as error:
        _reply(control, f"cannot run the command: {error.strerror}".encode())
    finally:
        processes.kill()
        for remove, path in ((os.rmdir, cgroup), (os.unlink, pid_file)):
            try:
                remove(path or "")
            except OSError:
                continue
        os._exit(_INTERRUPTED if code is None else code)
