"""The append-only file in which tasks, and those who watch them, say what they saw."""

import os
import threading
import time
from operator import attrgetter
from typing import NamedTuple


class Entry(NamedTuple):
    at: float
    # From the task: start, loaded, duplicate, shared, lost, ready, term, done, exit.
    # From outside: sick, dead.
    what: str
    pid: int
    job: str
    index: int
    host: str
    # With `loaded` it is the file's text, and with `lost` the time of the first missing write.
    release: str
    # HOST:PORT, with :PORT again for PostgreSQL beside Patroni's API.
    address: str


class Diary:
    def __init__(self, path):
        self.path = path
        path.touch()
        self._entries, self._living, self._read = [], {}, 0
        self._lock = threading.Lock()

    def entries(self):
        with self._lock:
            self._catch_up()
            # By time alone: lines of one instant keep the order in which they were written.
            return sorted(self._entries, key=attrgetter("at"))

    def living(self, job=None):
        """The `start` of each process that has not been seen to end."""
        with self._lock:
            self._catch_up()
            return [entry for entry in self._living.values() if job in (None, entry.job)]

    def note(self, what, task):
        line = " ".join(map(str, task._replace(at=f"{time.time():.4f}", what=what)))
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, f"{line}\n".encode())
        os.close(descriptor)

    def _catch_up(self):
        with self.path.open("rb") as file:
            file.seek(self._read)
            text = file.read().rpartition(b"\n")[0]
        self._read += len(text) + bool(text)
        for at, what, pid, job, index, *rest in map(str.split, text.decode().splitlines()):
            entry = Entry(float(at), what, int(pid), job, int(index), *rest)
            self._entries.append(entry)
            if what == "start":
                self._living[entry.pid] = entry
            elif what in ("exit", "dead"):
                self._living.pop(entry.pid, None)
