"""The parent of one plain process. It writes the logs, reaps descendants and records the exit code.

Each task has its own monitor, which runs under `python -I -S` and outlives the agent. It imports
very little: even `signal`, `ctypes` and `json` would each add milliseconds to every start.

It reads a marshalled request from standard input. It writes `running PID` or `failed WHY` to
standard output, and `running PID` or `exited CODE` to its status file. When the task's first
process exits, the monitor kills the others, unless SIGUSR1 has told it that a graceful stop is
under way. SIGUSR2 makes it kill them all at once.
"""

import _ctypes
import _signal  # type: ignore[import-not-found]
import marshal
import os
import select
import stat
import sys
import time

# Status files have a fixed size and are overwritten in place, which works on a full disk too.
STATUS_BYTES = 128
_LONGEST_LINE = 8192
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38


def write_status(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, text.encode().ljust(STATUS_BYTES))
    finally:
        os.close(descriptor)


def process_fields(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat from the state on, or [] if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def all_processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _children(pid: int) -> list[int]:
    found: list[int] = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                found += map(int, file.read().split())
    except OSError:
        pass
    return found


def descendants(pid: int) -> list[int]:
    by_parent: dict[int, list[int]] | None = None
    if not os.path.exists("/proc/thread-self/children"):  # Some kernels are built without it.
        by_parent = {}
        for other in all_processes():
            if fields := process_fields(other):
                by_parent.setdefault(int(fields[1]), []).append(other)
    found = [pid]
    for parent in found:
        found.extend(_children(parent) if by_parent is None else by_parent.get(parent, []))
    return found[1:]


def signal_each(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


class LogWriter:
    def __init__(self, path: str, max_size: int, max_files: int) -> None:
        self.path, self.max_size, self.max_files = path, max_size, max_files
        self.descriptor = -1
        self.size = 0
        self.partly_written = False

    def write(self, stream: bytes, data: bytes) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        moment = b"%04d-%02d-%02dT%02d:%02d:%02d" % time.gmtime(seconds)[:6]
        prefix = b"%b.%09d+00:00 %b " % (moment, nanoseconds, stream)
        *lines, rest = data.split(b"\n")
        records = [prefix + b"F " + line + b"\n" for line in lines]
        if rest:
            records.append(prefix + b"P " + rest + b"\n")
        try:
            self._append(records)
        except OSError:  # Drop output on a full disk, so that the task never blocks.
            return

    def _append(self, records: list[bytes]) -> None:
        if self.descriptor < 0:
            self._open()
        batch = bytearray()
        for record in records:
            used = self.size + len(batch)
            if used and used + len(record) > self.max_size:
                self._flush(batch)
                self._rotate()
            batch += record
        self._flush(batch)

    def _flush(self, batch: bytearray) -> None:
        if self.partly_written:
            batch[:0] = b"\n"
        written = os.write(self.descriptor, batch)
        self.size += written
        self.partly_written = written < len(batch)
        batch.clear()

    def _open(self) -> None:
        self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.size = os.fstat(self.descriptor).st_size

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def _rotate(self) -> None:
        self.close()
        names = [self.path, *(f"{self.path}.{age}" for age in range(1, self.max_files))]
        if os.path.exists(names[-1]):
            os.unlink(names[-1])
        for age in reversed(range(1, len(names))):
            if os.path.exists(names[age - 1]):
                os.rename(names[age - 1], names[age])
        self._open()


def _enable_prctl(option: int) -> None:
    prctl = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[attr-defined,arg-type,unused-ignore]
    _ctypes.call_function(prctl, (option, 1, 0, 0, 0))


def become_subreaper() -> None:
    """Makes orphaned descendants children of this process, so that none can get out of sight."""
    _enable_prctl(_PR_SET_CHILD_SUBREAPER)


def catch_signals() -> tuple[int, set[int]]:
    """Returns a descriptor that each signal makes readable, and the set of those received."""
    received: set[int] = set()
    wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    for name in ("SIGCHLD", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP"):
        _signal.signal(getattr(_signal, name), lambda number, _: received.add(number))
    return wakeup, received


def reap(exit_codes: dict[int, int]) -> bool:
    """Records the exit codes of children that have exited. Returns whether any child is left."""
    try:
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(reaped[1])
            exit_codes[reaped[0]] = code if code >= 0 else 128 - code
    except ChildProcessError:
        return False
    return True


def spawn(
    argv: list[bytes],
    env: dict[bytes, bytes],
    cwd: str,
    user: tuple[int, int] | None,
    streams: tuple[int, int, int],
) -> tuple[int, bytes]:
    """Starts a command in a new session. Returns its pid, and an error text if it failed."""
    failure, failure_writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        step = f"cannot work in {cwd}"
        try:
            os.setsid()
            for number, descriptor in enumerate(streams):
                os.dup2(descriptor, number)
            if os.isatty(0):
                # Opening it makes it the session's controlling terminal, which sends the signals.
                os.close(os.open(os.ttyname(0), os.O_RDWR))
            for number in _signal.valid_signals():
                if _signal.getsignal(number) == _signal.SIG_IGN:
                    _signal.signal(number, _signal.SIG_DFL)
            if user:
                for stream in (1, 2):  # This lets the command open /dev/stdout.
                    if stat.S_ISFIFO(os.fstat(stream).st_mode) or os.isatty(stream):
                        os.fchown(stream, *user)
                os.setgroups([])
                os.setgid(user[1])
                os.setuid(user[0])
                _enable_prctl(_PR_SET_NO_NEW_PRIVS)
            os.chdir(cwd)
            step = f"cannot run {argv[0].decode(errors='replace')[:200]!r}"
            _execute(argv, env)
        except (OSError, ValueError) as error:
            os.write(failure_writer, f"{step}: {getattr(error, 'strerror', error)}".encode())
        finally:
            os._exit(127)
    os.close(failure_writer)
    return pid, os.read(failure, 4096)


def _execute(argv: list[bytes], env: dict[bytes, bytes]) -> None:
    """Replaces `os.execvpe`, which imports a module that the task's user may be unable to read."""
    program = argv[0]
    if b"/" not in program:
        path = env.get(b"PATH", b"/usr/bin:/bin")
        places = (os.path.join(folder, program) for folder in path.split(b":"))
        program = next((p for p in places if os.access(p, os.X_OK) and os.path.isfile(p)), b"")
    os.execve(program, argv, env)


def _watch(
    task: int, streams: dict[int, bytes], log: LogWriter, wakeup: int, received: set[int]
) -> int:
    """Copies output until no descendant is left. Returns the task's exit code."""
    code = None
    all_reaped = False
    while True:
        killing = _signal.SIGUSR2 in received or (
            code is not None and _signal.SIGUSR1 not in received
        )
        if killing and not all_reaped:
            signal_each(descendants(os.getpid()), _signal.SIGKILL)
        timeout = 0 if all_reaped else 0.05 if killing else None
        ready = select.select([wakeup, *streams], [], [], timeout)[0]
        if all_reaped and not ready:
            return code or 0
        for descriptor in ready:
            data = os.read(descriptor, _LONGEST_LINE)
            if descriptor == wakeup:
                continue
            if data:
                log.write(streams[descriptor], data)
            else:
                del streams[descriptor]
        exit_codes: dict[int, int] = {}
        all_reaped = not reap(exit_codes)
        code = exit_codes.get(task) if code is None else code


def main() -> None:
    wakeup, received = catch_signals()
    argv, env, cwd, user, status, log = marshal.loads(sys.stdin.buffer.read())
    become_subreaper()
    (out, out_writer), (err, err_writer) = os.pipe(), os.pipe()
    theirs = (os.open(os.devnull, os.O_RDONLY), out_writer, err_writer)
    task, failure = spawn(argv, env, cwd, user, theirs)
    for descriptor in theirs:
        os.close(descriptor)
    if failure:
        os.waitpid(task, 0)
        os.write(1, b"failed " + failure)
        return
    for report in (
        lambda: write_status(status, f"running {task}"),
        lambda: os.write(1, b"running %d" % task),
    ):
        try:
            report()
        except OSError:  # The disk is full or the agent died. Keep the task running.
            continue
    os.close(1)
    code = _watch(task, {out: b"stdout", err: b"stderr"}, LogWriter(*log), wakeup, received)
    write_status(status, f"exited {code}")
    os._exit(0)
