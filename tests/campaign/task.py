"""What every task of the campaign runs. It writes its own life into the diary.

With arguments it runs them as its child. Otherwise it serves HTTP, or works for SECONDS.
"""

import fcntl
import os
import signal
import socket
import sys
import time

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


def use_volume():
    """Checks that the volume has every file that this slot ever wrote, and writes one more."""
    if "VOLUME" not in env:
        return
    with open(f"{slot_name}.written", "a+") as written:
        written.seek(0)
        if set(written.read().split()) - set(os.listdir(env["VOLUME"])):
            tell("lost")
        # An empty file, since a full disk still takes that.
        name = str(time.time_ns())
        os.close(os.open(f"{env['VOLUME']}/{name}", os.O_CREAT))
        print(name, file=written)


def on_term(*_):
    tell("term")
    use_volume()
    if child:
        os.kill(child, signal.SIGTERM)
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


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.signal(signal.SIGTERM, on_term)
signal.signal(signal.SIGHUP, load)
tell("start")
load()
if env.get("EXCLUSIVE"):
    # The kernel frees this lock when its holder dies, however it dies.
    slot = os.open(slot_name, os.O_CREAT | os.O_RDWR)
    try:
        fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        tell("duplicate")
use_volume()
if sys.argv[1:]:
    child = os.posix_spawnp(sys.argv[1], sys.argv[1:], env, setsigmask=[])
    tell("ready")
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
if child:
    os.waitpid(child, 0)
elif "SECONDS" in env:
    time.sleep(float(env["SECONDS"]))
    tell("done")
else:
    serve()
tell("exit")
