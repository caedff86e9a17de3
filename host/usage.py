"""Measures what the host and its tasks use. Rates cover the time since the last measurement."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable

import psutil

from ..schemas.messages.agent_api import TaskUsage, Usage
from .attempt import Attempt
from .driver import SetupError
from .task_process import TaskProcess

# Measuring may delay a heartbeat by at most this long.
_TIMEOUT = 0.5


class UsageMeter:
    def __init__(self, attempts: Callable[[], list[Attempt]]) -> None:
        self._attempts = attempts
        self._earlier: dict[Hashable, tuple[float, float]] = {}
        self._latest: dict[Hashable, tuple[float, float]] = {}

    def _rate(self, key: Hashable, total: float) -> float | None:
        now = time.monotonic()
        self._latest[key] = (now, total)
        if key not in self._earlier:
            return None
        then, before = self._earlier[key]
        return max(0, total - before) / (now - then)

    async def _of_task(self, attempt: Attempt, into: list[TaskUsage]) -> None:
        record = attempt.record
        with contextlib.suppress(SetupError, OSError):
            figures = [await self._of_process(process) for process in attempt.processes]
            if figures[0] is None:  # The main process has none.
                return
            cores, memory = map(sum, zip(*filter(None, figures), strict=True))
            job, index, milli = record.report.job, record.report.index, round(cores * 1000)
            into.append(TaskUsage(job=job, index=index, cpu_milli=milli, memory=memory))

    async def _of_process(self, process: TaskProcess) -> tuple[float, int] | None:
        """Its cores and its memory."""
        record = process.record
        used = record.handle and await process.driver.usage(process.plan, record.handle)
        if not used:
            return None
        cores = self._rate((process.folders.id, record.started_at), used.cpu_seconds)
        # A rate needs two samples, and 0 would mislead autoscaling.
        return None if cores is None else (cores, used.memory)

    async def measure(self) -> Usage | None:
        self._earlier, self._latest = self._latest, {}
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
        )
