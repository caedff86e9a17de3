"""Tasks' CPU, memory and out-of-memory kills. Brokers have the latest, and agents the last hour."""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from ..schemas.access import Caller
from ..schemas.errors import Conflict, Unavailable
from ..schemas.features import USAGE_HISTORY
from ..schemas.messages.agent_api import TaskUsage, Usage
from ..schemas.messages.relay import ReadUsage, UsageSamples
from ..schemas.views.usage import TaskUsageView, UsagePoint
from ..store.views.attempts import unfinished_attempt
from ..store.views.usage import placed_tasks
from ..store.views.vitals import Figure
from .context import Services
from .relay import read_from_agent

# One scrape has at most this many tasks.
MOST_EXPORTED = 5000
# A page waits for the history.
_HISTORY_SECONDS = 3.0
_MOST_HISTORY_BYTES = 1024**2


class _Readings:
    """A host is believed only about the tasks that the database has on it."""

    def __init__(self, hosts: dict[str, Usage]) -> None:
        self._used = {(h, t.job, t.index): t for h, usage in hosts.items() for t in usage.tasks}
        self._kills = {
            host: {(each.job, each.index): each.count for each in usage.oom_kills}
            for host, usage in hosts.items()
            if usage.oom_kills is not None
        }

    def used(self, host: str, job: str, index: int) -> TaskUsage | None:
        return self._used.get((host, job, index))

    def oom_kills(self, host: str, job: str, index: int) -> int | None:
        return self._kills[host].get((job, index), 0) if host in self._kills else None


async def _read(services: Services, hosts: Iterable[str | None]) -> _Readings:
    return _Readings(await services.brokers.usage(set(filter(None, hosts)), tasks=True))


async def measure(services: Services, job: str, tasks: list[TaskUsageView]) -> None:
    """Fills in the tasks' latest readings."""
    readings = await _read(services, (task.host for task in tasks))
    for task in tasks:
        task.oom_kills = readings.oom_kills(task.host or "", job, task.index)
        if used := readings.used(task.host or "", job, task.index):
            task.cpu, task.memory = used.cpu_milli / 1000, used.memory


async def last_hour(services: Services, caller: Caller, job: str, task: int) -> list[UsagePoint]:
    """Oldest first. It covers the time that the task has spent on its present host."""
    target = await services.run(unfinished_attempt, caller, job, task)
    if USAGE_HISTORY not in target.host_features:
        raise Conflict(f"the agent on {target.host} is too old to keep a history: upgrade it")
    ask = ReadUsage(job=job, index=task, generation=target.generation)
    try:
        async with asyncio.timeout(_HISTORY_SECONDS):
            text = await read_from_agent(services, target.host, ask, _MOST_HISTORY_BYTES)
        samples, now = UsageSamples.model_validate_json(text).samples, datetime.now(UTC)
    except TimeoutError:
        raise Unavailable(f"the agent on {target.host} is not answering") from None
    except ValidationError:
        raise Conflict(f"this release cannot read the history from {target.host}") from None
    return [
        UsagePoint(at=now - timedelta(seconds=s.age), cpu=s.cpu_milli / 1000, memory=s.memory)
        for s in samples
    ]


async def task_figures(services: Services, caller: Caller, prefix: str) -> list[Figure]:
    """For `/metrics`: the tasks that the caller may read, of the jobs that begin with `prefix`."""
    found = await services.run(placed_tasks, caller, prefix, MOST_EXPORTED + 1)
    readings = await _read(services, (task.host for task in found))
    # Prometheus keeps the label `job` for itself.
    labels = ("entitlement", "job_name", "task", "host")
    cpu = Figure("task_cpu_cores", "Cores that the task uses.", [], labels)
    memory = Figure("task_memory_bytes", "Memory that the task uses.", [], labels)
    kills = Figure("task_oom_kills_total", "Out-of-memory kills in its attempt.", [], labels)
    for task in found[:MOST_EXPORTED]:
        if used := readings.used(task.host, task.job, task.task):
            cpu.rows.append((*task, used.cpu_milli / 1000))
            memory.rows.append((*task, used.memory))
        if (count := readings.oom_kills(task.host, task.job, task.task)) is not None:
            kills.rows.append((*task, count))
    meaning = f"1 if tasks after the first {MOST_EXPORTED} were left out. Narrow it with `?jobs=`."
    truncated = Figure("task_metrics_truncated", meaning, [(int(len(found) > MOST_EXPORTED),)])
    return [cpu, memory, kills, truncated]
