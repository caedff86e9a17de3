"""The faults: which, when, and how each is inflicted and undone."""

import os
import signal
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from campaign.watchers import process_of
from opentwine.schemas.errors import Refusal
from opentwine.workers.dev.processes import is_alive
from support.waiting import wait_until

CONTROL_PLANE = ("postgres", "temporal", "server", "scheduler")
SUSPECT_AFTER, LOST_AFTER = 4, 8
# Faults come in waves. Those of one wave overlap, and between waves the work moves on.
WAVE = 5

# One deck. It is shuffled and dealt to its end, so that every 25 faults hold every kind.
_DECK = [
    *((kind, part) for kind in ("kill", "freeze") for part in CONTROL_PLANE),
    ("restart", "postgres"),
    *((kind, "host") for kind in ("kill", "freeze", "partition", "fill_disk", "power_off") * 2),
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
        self._spans = defaultdict(list)
        self.fences = 0

    def inflict(self, fault):
        """Returns once it is undone. Faults of one target take turns."""
        time.sleep(fault.delay)
        with self._turns[fault.target]:
            span = [time.time(), float("inf")]
            if fault.kind != "fill_disk":
                self._spans[fault.target].append(span)
            with getattr(self, fault.kind)(fault):
                time.sleep(fault.seconds)
            span[1] = time.time()

    def silences(self):
        """When each host was out of touch for so long that it may have been declared lost."""
        found = []
        for host in self._stack.network.hosts:
            joined = []
            for began, ended in self._spans[host]:
                if joined and began - joined[-1][1] < SUSPECT_AFTER:
                    joined[-1][1] = ended
                else:
                    joined.append([began, ended])
            # An agent takes up to one time-out of its own to find the server again.
            found += [(host, a, b) for a, b in joined if b - a > LOST_AFTER - SUSPECT_AFTER]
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
            return tasks and process_of(tasks[int(fault.luck * len(tasks))])

        return wait_until(pick)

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
