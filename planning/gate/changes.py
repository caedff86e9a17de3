"""The difference between a job before and after planning, as rows to write."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import TypeVar

from ..records import Operation, PendingCleanup, Placement, Task, VolumeWork
from .state import JobState

Record = TypeVar("Record")
# A record before and after. None stands for no record.
Change = tuple[Record | None, Record | None]


@dataclass(frozen=True)
class JobChanges:
    before: JobState
    after: JobState

    @cached_property
    def tasks(self) -> list[Change[Task]]:
        return compare(self.before.tasks.values(), self.after.tasks.values(), attrgetter("index"))

    @cached_property
    def operations(self) -> list[Change[Operation]]:
        before, after = ([*s.operations.values(), *s.ended] for s in (self.before, self.after))
        return compare(before, after, attrgetter("number"))

    @cached_property
    def placements(self) -> list[Change[Placement]]:
        before, after = self.before.placements.values(), self.after.placements.values()
        return compare(before, after, attrgetter("index", "host"))

    @cached_property
    def cleanups(self) -> list[Change[PendingCleanup]]:
        key = attrgetter("index", "generation", "host")
        return compare(self.before.cleanups, self.after.cleanups, key)

    @cached_property
    def volume_work(self) -> list[Change[VolumeWork]]:
        return compare(self.before.volume_work, self.after.volume_work, attrgetter("id"))

    @property
    def concerns_followers(self) -> bool:
        """Whether a job that names this one in `after` may now have to begin, or to fail."""
        if _standing(self.before) != _standing(self.after):
            return True
        if self.after.job.type != "batch" or not self.alters("outcome"):
            return False
        outcomes = {task.outcome for task in self.after.regular()}
        return "failed" in outcomes or None not in outcomes

    def then(self, later: "JobChanges") -> "JobChanges":
        """These changes and those that a planner made next. It keeps the events of both."""
        events = self.after.events + later.after.events
        return JobChanges(self.before, replace(later.after, events=events))

    def alters(self, *fields: str) -> bool:
        """Whether any task has another value in one of these fields."""
        return any(
            (getattr(before, field, None) or None) != (getattr(after, field, None) or None)
            for before, after in self.tasks
            for field in fields
        )


def _standing(state: JobState) -> object:
    rollouts = [(each.id, each.state) for each in (state.rollout, state.queued) if each]
    return state.job.goal, state.job.count, rollouts


def compare(
    before: Iterable[Record], after: Iterable[Record], key: Callable[[Record], Hashable]
) -> list[Change[Record]]:
    unmatched = {key(record): record for record in before}
    pairs = ((unmatched.pop(key(record), None), record) for record in after)
    changed: list[Change[Record]] = [(old, new) for old, new in pairs if old != new]
    return changed + [(old, None) for old in unmatched.values()]
