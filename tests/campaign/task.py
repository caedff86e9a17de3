"""What every task of the campaign runs. It writes its own life into the diary.

With arguments it runs them as its child. Otherwise it serves HTTP, or works for SECONDS.
"""

import fcntl
import os
import signal
import socket
import sys
import time
from contextlib import suppress

# examples/postgres.yaml is stopped with SIGWINCH.
STOP_SIGNALS = [signal.SIGTERM, signal.SIGWINCH]

env = os.environ
diary = os.open(env["DIARY"], os.O_WRONLY | os.O_APPEND)
slot_name = f"{env['DIARY']}.{env['JOB']}.{env['INDEX']}"
child = None


def tell(what, **instead):
    fields = {**env, **instead}
    me = " ".join(fields[name] for name in ("JOB", "INDEX", "HOST", "RELEASE", "ADDRESS"))
    os.write(diary, f"{time.time():.4f} {what} {os.getpid()} {me}\n".encode())


def load(*_):
    if "SETTINGS" in env:
        with open(env["SETTINGS"]) as settings:
            tell("loaded", RELEASE=settings.read())


def hold(path, complaint):
    """The kernel frees this lock when its holder dies, however it dies."""
    try:
        fcntl.flock(os.open(path, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        tell(complaint)


def open_volume():
    """Checks that no other task uses a copy of it, and that it has all that this slot wrote."""
    volume = env["VOLUME"]
    # A mark goes with every copy. It is an empty file, since a full disk still takes that.
    marks = [name for name in os.listdir(volume) if name.startswith("mark-")]
    mark = marks[0] if marks else f"mark-{time.time_ns()}"
    os.close(os.open(f"{volume}/{mark}", os.O_CREAT))
    hold(f"{env['DIARY']}.{mark}", "shared")
    with open(f"{volume}/journal", "a+") as journal, open(f"{slot_name}.written", "a+") as written:
        journal.seek(0)
        written.seek(0)
        present, expected = set(journal.read().split()), set(written.read().split())
    if missing := expected - present:
        tell("lost", RELEASE=min(missing))
        # Each loss is told once.
        with open(f"{slot_name}.kept", "w") as kept:
            print(*expected - missing, file=kept)
        os.replace(kept.name, written.name)


def write():
    """Appends the time to the volume, and then notes that outside. A full disk may refuse it."""
    if "VOLUME" in env:
        line = f"\n{time.time():.6f}\n"
        with suppress(OSError):
            for path in (f"{env['VOLUME']}/journal", f"{slot_name}.written"):
                with open(path, "a") as file:
                    file.write(line)


def on_stop(number, _):
    tell("term")
    write()
    if child:
        os.kill(child, number)
    else:
        tell("exit")
        os._exit(0)


def serve():
    host, _, port = env["ADDRESS"].rpartition(":")
    ready = False
    with socket.create_server((host, int(port)), backlog=128) as server:
        while True:
            connection, _ = server.accept()
            with connection:
                try:
                    connection.settimeout(0.5)
                    request = connection.recv(4096)
                    if not ready and request.startswith(b"GET /health"):
                        ready = True
                        tell("ready")
                    connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok")
                except OSError:
                    pass
            write()


signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
for each in STOP_SIGNALS:
    signal.signal(each, on_stop)
signal.signal(signal.SIGHUP, load)
tell("start")
load()
if env.get("EXCLUSIVE"):
    hold(slot_name, "duplicate")
if "VOLUME" in env:
    open_volume()
    write()
if sys.argv[1:]:
    child = os.posix_spawnp(sys.argv[1], sys.argv[1:], env, setsigmask=[])
    tell("ready")
signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
if child:
    os.waitpid(child, 0)
elif "SECONDS" in env:
    time.sleep(float(env["SECONDS"]))
    tell("done")
else:
    serve()
tell("exit")
