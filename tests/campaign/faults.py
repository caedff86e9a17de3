"""The faults: which, when, and how each is inflicted and undone."""

import os
import signal
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from campaign.judge import Silence
from campaign.watchers import process_of
from opentwine.schemas.errors import Refusal
from opentwine.workers.dev.processes import is_alive
from support.waiting import wait_until

# The first shard uses the region's stores. The others have their own.
SHARDS = ("shard-1", "shard-2", "shard-3")
_DATABASES = ("postgres", *(f"postgres-{shard}" for shard in SHARDS[1:]))
_TEMPORALS = ("temporal", *(f"temporal-{shard}" for shard in SHARDS[1:]))
_LISTENERS = ("server", "server-2", "broker-1", "broker-2")
CONTROL_PLANE = (*_DATABASES, *_TEMPORALS, *_LISTENERS, "scheduler", "scheduler-2", "scheduler-3")
SUSPECT_AFTER, LOST_AFTER = 4, 8
# Faults come in waves. Those of one wave overlap, and between waves the work moves on.
WAVE = 5

# One deck. It is shuffled and dealt to its end, so that every 50 faults hold every kind.
_DECK = [
    *((kind, part) for kind in ("kill", "freeze") for part in CONTROL_PLANE),
    *(("restart", part) for part in _DATABASES),
    *((kind, "host") for kind in ("kill", "freeze", "partition", "fill_disk", "power_off") * 3),
    *((kind, "host") for kind in ("cut_from_control", "lose", "fence")),
    *((kind, "task") for kind in ("kill_task", "freeze_task", "kill_monitor")),
]


class Fault(NamedTuple):
    kind: str
    # A part of the control plane, a host, or `task`.
    target: str
    # After its wave began.
    delay: float
    seconds: float
    # Picks a task.
    luck: float


class _Span(NamedTuple):
    """Inflicting a fault takes time, and so does undoing it."""

    target: str
    began: float
    in_force: float
    until: float
    undone: float


def deal(random, count, hosts):
    """Waves of faults. The same seed gives the same ones."""
    faults = []
    while len(faults) < count:
        for kind, target in random.sample(_DECK, len(_DECK)):
            outlasts = kind in ("lose", "cut_from_control")
            faults.append(
                Fault(
                    kind,
                    random.choice(hosts) if target == "host" else target,
                    random.uniform(0, 3),
                    LOST_AFTER + 2 if outlasts else random.uniform(0.5, 4),
                    random.random(),
                )
            )
    return [faults[start : min(start + WAVE, count)] for start in range(0, count, WAVE)]


class Saboteur:
    """Touches only the stack's own processes, namespaces and mounts."""

    def __init__(self, stack, api, diary):
        self._stack, self._api, self._diary = stack, api, diary
        self._turns = defaultdict(threading.Lock)
        self._spans = []
        self.fences = 0

    def inflict(self, fault):
        """Returns once it is undone. Faults of one target take turns."""
        time.sleep(fault.delay)
        with self._turns[fault.target]:
            began = time.time()
            with getattr(self, fault.kind)(fault):
                in_force = time.time()
                time.sleep(fault.seconds)
                until = time.time()
            if fault.kind != "fill_disk":
                self._spans.append(_Span(fault.target, began, in_force, until, time.time()))

    def silences(self):
        """An agent cannot end its silence while another fault is in its way."""
        found = []
        for span in (each for each in self._spans if each.target in self._stack.network.hosts):
            reachable = span.undone
            for other in sorted(self._spans, key=lambda each: each.began):
                in_the_way = other.target in (span.target, "postgres", *_LISTENERS)
                if in_the_way and other.began < reachable + SUSPECT_AFTER:
                    reachable = max(reachable, other.undone)
            found.append(Silence(span.target, span.in_force, span.until, reachable))
        return found

    @contextmanager
    def kill(self, fault):
        self._stack.crash(fault.target)
        yield
        self._stack.start(fault.target)

    @contextmanager
    def restart(self, fault):
        """An orderly shutdown."""
        process = psutil.Process(self._stack.pids()[fault.target])
        process.send_signal(signal.SIGINT)
        wait_until(lambda: not is_alive(process))
        with self.kill(fault):
            yield

    def freeze(self, fault):
        process = psutil.Process(self._stack.pids()[fault.target])
        return _frozen(process, with_children=fault.target in CONTROL_PLANE)

    @contextmanager
    def partition(self, fault, peers=None):
        self._stack.network.partition(fault.target, peers=peers)
        yield
        self._stack.network.heal(fault.target)

    lose = partition

    def cut_from_control(self, fault):
        return self.partition(fault, [self._stack.network.address])

    @contextmanager
    def fill_disk(self, fault):
        folder = self._stack.folder / "hosts" / fault.target
        assert folder.is_mount(), "only a mount of the campaign's own may be filled"
        with (folder / "filler").open("wb", buffering=0) as filler, suppress(OSError):
            while free := os.statvfs(folder).f_bavail * os.statvfs(folder).f_bsize:
                os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, free // 2)
                filler.seek(0, os.SEEK_END)
                filler.write(bytes(4096))
        yield
        (folder / "filler").unlink()

    @contextmanager
    def power_off(self, fault):
        victims = [task for task in self._diary.living() if task.host == fault.target]
        # The watcher may see the deaths only after some other task has been stopped.
        for task in victims:
            self._diary.note("sick", task)
        self._stack.crash(fault.target, power_off=True)
        yield
        self._stack.start(fault.target)

    @contextmanager
    def fence(self, fault):
        """A power-off, for which an operator vouches as soon as the product lets them."""
        with self.power_off(fault):
            deadline = time.monotonic() + 2 * LOST_AFTER
            while time.monotonic() < deadline:
                with suppress(Refusal):
                    self._api.hosts.fence(fault.target)
                    self.fences += 1
                    break
                time.sleep(0.5)
            yield

    def _task(self, fault):
        def pick():
            tasks = sorted(self._diary.living(), key=lambda task: (task.job, task.index))
            task = tasks and tasks[int(fault.luck * len(tasks))]
            return task and (process := process_of(task)) and (task, process)

        task, process = wait_until(pick)
        self._diary.note("sick", task)
        return process

    @contextmanager
    def kill_task(self, fault):
        with suppress(psutil.NoSuchProcess):
            self._task(fault).kill()
        yield

    def freeze_task(self, fault):
        return _frozen(self._task(fault), with_children=True)

    @contextmanager
    def kill_monitor(self, fault):
        with suppress(psutil.NoSuchProcess):
            monitor = self._task(fault).parent()
            # An orphan's parent is `tw dev` itself.
            if monitor and any("/hosts/" in word for word in monitor.cmdline()):
                monitor.kill()
        yield


@contextmanager
def _frozen(process, *, with_children):
    family = [process]
    try:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            family += process.children(recursive=True) if with_children else []
        for member in family[1:]:
            with suppress(psutil.NoSuchProcess):
                member.suspend()
        yield
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.resume()
