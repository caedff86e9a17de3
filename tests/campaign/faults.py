"""The faults: which, when, and how each is inflicted and undone."""

import os
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from campaign.judge import Silence
from campaign.watchers import process_of
from opentwine.schemas.errors import Refusal
from opentwine.workers.dev.processes import is_alive
from support.freezing import frozen
from support.waiting import wait_until

# The first shard uses the region's stores. The others have their own.
SHARDS = ("shard-1", "shard-2", "shard-3")
_DATABASES = ("postgres", *(f"postgres-{shard}" for shard in SHARDS[1:]))
_TEMPORALS = ("temporal", *(f"temporal-{shard}" for shard in SHARDS[1:]))
_LISTENERS = ("server", "server-2", "broker-1", "broker-2")
STORES = (*_DATABASES, *_TEMPORALS)
CONTROL_PLANE = (*STORES, *_LISTENERS, "scheduler", "scheduler-2", "scheduler-3")
SUSPECT_AFTER, LOST_AFTER = 4, 8
# A wave does not wait for the faults of the one before. At most AT_ONCE are under way together.
WAVE, AT_ONCE = 25, 6
# But it does wait, for a while, until so many tasks have been stopped since the one before began.
# Otherwise faults on a busy machine would find no work under way.
_STOPS_PER_WAVE, _LONGEST_LULL = 4, 30

# One deck of 200, which is shuffled and dealt to its end. Starting a process takes far more CPU
# than freezing one, so there are fewer kills.
_ON_HOSTS = {"freeze": 32, "partition": 44, "kill": 2, "fill_disk": 4, "power_off": 2}
_ON_HOSTS |= {"cut_from_control": 2, "lose": 2, "fence": 1}
_ON_TASKS = {"kill_task": 12, "freeze_task": 14, "kill_monitor": 4}
_DECK = [
    *((kind, part) for kind in ("kill", *["freeze"] * 5) for part in CONTROL_PLANE),
    *(("restart", part) for part in _DATABASES),
    *((kind, "host") for kind in Counter(_ON_HOSTS).elements()),
    *((kind, "task") for kind in Counter(_ON_TASKS).elements()),
]


class Fault(NamedTuple):
    kind: str
    # A part of the control plane, a host, or `task`.
    target: str
    # After the fault before it began, in units of the pace.
    delay: float
    seconds: float
    # Picks a task.
    luck: float


class _Missed(Exception):
    """The fault's target was gone already."""


class _Span(NamedTuple):
    """Inflicting a fault takes time, and so does undoing it."""

    kind: str
    target: str
    began: float
    in_force: float
    until: float
    undone: float


def deal(random, hosts):
    """Faults without end. The same seed gives the same ones."""
    while True:
        for kind, target in random.sample(_DECK, len(_DECK)):
            outlasts = kind in ("lose", "cut_from_control")
            yield Fault(
                kind,
                random.choice(hosts) if target == "host" else target,
                random.uniform(0, 2),
                LOST_AFTER + 2 if outlasts else random.triangular(0.5, SUSPECT_AFTER + 2, 0.5),
                random.random(),
            )


class Saboteur:
    """Touches only the stack's own processes, namespaces and mounts."""

    def __init__(self, stack, api, diary, say):
        self._stack, self._api, self._diary, self._say = stack, api, diary, say
        self._turns = defaultdict(threading.Lock)
        # The faults that hit something.
        self.spans = []
        self.fences = 0
        self.died_unprovoked = []

    def inflict(self, faults, count, pace):
        """Returns once `count` faults have hit something, or there are no more. All are undone."""
        room, begun, stops = threading.Semaphore(AT_ONCE), [], self._stops()
        with ThreadPoolExecutor(AT_ONCE) as threads:
            while len(self.spans) < count:
                missed = sum(each.done() and not each.result() for each in begun)
                if len(begun) - missed == count:
                    time.sleep(0.1)
                    continue
                if (fault := next(faults, None)) is None:
                    break
                if begun and len(begun) % WAVE == 0:
                    stops = self._await_stops(stops + _STOPS_PER_WAVE)
                time.sleep(fault.delay * pace)
                room.acquire()
                begun.append(threads.submit(self._inflict, fault, len(begun) + 1))
                begun[-1].add_done_callback(lambda _: room.release())
        for each in begun:
            each.result()
        for name in self._stack.pids():
            self._revive(name)

    def _stops(self):
        return sum(each.what == "term" and each.job != "batch" for each in self._diary.entries())

    def _await_stops(self, wanted):
        deadline = time.monotonic() + _LONGEST_LULL
        while (stops := self._stops()) < wanted and time.monotonic() < deadline:
            time.sleep(0.5)
        return stops

    def _inflict(self, fault, number):
        """Returns whether it hit something. Faults of one target take turns."""
        with self._turns[fault.target]:
            self._revive(fault.target)
            began = time.time()
            try:
                with getattr(self, fault.kind)(fault):
                    in_force = time.time()
                    time.sleep(fault.seconds)
                    until = time.time()
            except (_Missed, psutil.NoSuchProcess):
                return False
            span = _Span(fault.kind, fault.target, began, in_force, until, time.time())
            self.spans.append(span)
        self._say(
            f"{in_force:.2f} [{number}] {fault.kind} {fault.target} for {until - in_force:.1f}s, "
            f"undone in {span.undone - until:.1f}s"
        )
        return True

    def _revive(self, name):
        if name != "task" and self._stack.pids()[name] is None:
            self.died_unprovoked.append(f"{name}, before {time.time():.2f}")
            self._stack.start(name)

    def silences(self):
        """An agent cannot end its silence while another fault is in its way."""
        found, spans = [], [each for each in self.spans if each.kind != "fill_disk"]
        for span in (each for each in spans if each.target in self._stack.network.hosts):
            reachable = span.undone
            for other in sorted(spans, key=lambda each: each.began):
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
        return frozen(process, with_children=fault.target in CONTROL_PLANE)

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
        self._task(fault).kill()
        yield

    def freeze_task(self, fault):
        return frozen(self._task(fault), with_children=True)

    @contextmanager
    def kill_monitor(self, fault):
        monitor = self._task(fault).parent()
        # An orphan's parent is `tw dev` itself.
        if not monitor or not any("host.monitor" in word for word in monitor.cmdline()):
            raise _Missed
        monitor.kill()
        yield
