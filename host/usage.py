"""Measures what the host and its tasks use. Rates cover the time since the last measurement."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable

import psutil

from ..schemas.messages.agent_api import OomKills, TaskUsage, Usage
from ..schemas.messages.relay import UsageSamples
from .attempt import Attempt
from .driver import Consumption
from .errors import SetupError
from .task_process import TaskProcess
from .usage_history import UsageHistory

# Measuring may delay a heartbeat by at most this long.
_TIMEOUT = 0.5


def _task_of(attempt: Attempt) -> Hashable:
    """The same for each attempt of a task, unless its job's name has passed to another team."""
    report, launch = attempt.record.report, attempt.record.launch
    return launch and launch.spec.entitlement, report.job, report.index


class UsageMeter:
    def __init__(self, attempts: Callable[[], list[Attempt]]) -> None:
        self._attempts = attempts
        self._earlier: dict[Hashable, tuple[float, float]] = {}
        self._latest: dict[Hashable, tuple[float, float]] = {}
        # The out-of-memory kills of each run that has not ended.
        self._kills: dict[Hashable, int] = {}
        self._history = UsageHistory()

    def _rate(self, key: Hashable, total: float) -> float | None:
        now = time.monotonic()
        self._latest[key] = (now, total)
        if key not in self._earlier:
            return None
        then, before = self._earlier[key]
        return max(0, total - before) / (now - then)

    async def _of_process(self, process: TaskProcess) -> tuple[float | None, Consumption] | None:
        """Its cores, if it was measured last time too, and its totals."""
        record, run = process.record, (process.folders.id, process.record.started_at)
        with contextlib.suppress(SetupError, OSError):
            if record.handle and (used := await process.driver.usage(process.plan, record.handle)):
                self._kills[run] = used.oom_kills
                return self._rate(run, used.cpu_seconds), used
        return None

    async def _of_task(self, attempt: Attempt, into: list[TaskUsage]) -> None:
        main, *parts = [await self._of_process(process) for process in attempt.processes]
        # A rate needs two samples, and 0 would mislead autoscaling.
        if main and main[0] is not None:
            found, report = [main, *filter(None, parts)], attempt.record.report
            milli = round(1000 * sum(cores or 0 for cores, _ in found))
            memory = sum(used.memory for _, used in found)
            into.append(
                TaskUsage(job=report.job, index=report.index, cpu_milli=milli, memory=memory)
            )
            self._history.add(_task_of(attempt), time.monotonic(), milli, memory)

    def _oom_kills(self) -> list[OomKills]:
        """A count must not fall, so a run that was not measured this time keeps its last."""
        earlier, self._kills, counts = self._kills, {}, {}
        for attempt in sorted(self._attempts(), key=lambda attempt: attempt.generation):
            count = 0
            for process in attempt.processes:
                count += process.record.oom_kills
                if process.record.handle:
                    run = (process.folders.id, process.record.started_at)
                    count += self._kills.setdefault(run, earlier.get(run, 0))
            counts[attempt.record.report.job, attempt.record.report.index] = count
        return [OomKills(job=job, index=at, count=n) for (job, at), n in counts.items() if n]

    def history_of(self, attempt: Attempt) -> UsageSamples:
        return UsageSamples(samples=self._history.of(_task_of(attempt), time.monotonic()))

    async def measure(self) -> Usage | None:
        self._earlier, self._latest = self._latest, {}
        self._history.forget_old(time.monotonic())
        tasks: list[TaskUsage] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                await asyncio.gather(*(self._of_task(one, tasks) for one in self._attempts()))
        cpu, memory = psutil.cpu_times(), psutil.virtual_memory()
        cores = self._rate("cpu", cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq)
        links = [link for name, link in psutil.net_io_counters(pernic=True).items() if name != "lo"]
        traffic = self._rate("network", sum(link.bytes_sent + link.bytes_recv for link in links))
        if cores is None or traffic is None:
            return None
        return Usage(
            cpu_milli=round(cores * 1000),
            memory=memory.total - memory.available,
            network_bytes_per_second=round(traffic),
            tasks=tasks,
            oom_kills=self._oom_kills(),
        )
