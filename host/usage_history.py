"""The last hour of each task's usage, in the agent's memory only."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from ..schemas.messages.relay import HISTORY_SECONDS, HISTORY_STEP_SECONDS, UsageSample


@dataclass(slots=True)
class _Step:
    number: int
    at: float
    readings: int = 0
    cpu_milli: int = 0
    peak_memory: int = 0


class UsageHistory:
    """Each step has the mean CPU use and the highest memory use. Times are monotonic."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, deque[_Step]] = {}

    def add(self, task: Hashable, now: float, cpu_milli: int, memory: int) -> None:
        steps, number = self._tasks.setdefault(task, deque()), int(now // HISTORY_STEP_SECONDS)
        if not steps or steps[-1].number != number:
            steps.append(_Step(number, now))
        step = steps[-1]
        step.at, step.readings, step.cpu_milli = now, step.readings + 1, step.cpu_milli + cpu_milli
        step.peak_memory = max(step.peak_memory, memory)

    def forget_old(self, now: float) -> None:
        for task, steps in list(self._tasks.items()):
            while steps and steps[0].at < now - HISTORY_SECONDS:
                steps.popleft()
            if not steps:
                del self._tasks[task]

    def of(self, task: Hashable, now: float) -> list[UsageSample]:
        return [
            UsageSample(
                age=round(now - step.at, 1),
                cpu_milli=round(step.cpu_milli / step.readings),
                memory=step.peak_memory,
            )
            for step in self._tasks.get(task, ())
        ]
