"""What applying a document, or running a command, would do."""

from collections import Counter
from typing import Any, Literal, Self

from pydantic import Field

from .base import Message
from .mistakes import Location


class FieldChange(Message):
    path: str
    before: Any = None
    after: Any = None


class DocumentWarning(Message):
    """Something valid that is probably a mistake. `tw` refuses it only with `--strict`."""

    kind: str
    name: str
    # The keys and list positions that lead to the value.
    field: list[str | int]
    message: str

    @classmethod
    def about(cls, document: Any, field: Location, message: str) -> Self:
        return cls(kind=document.kind, name=document.name, field=list(field), message=message)


class TaskFate(Message):
    job: str
    index: int
    # Where it is now, and where it would start.
    host: str | None = None
    to: str | None = None
    # leave: it keeps running through a maintenance of the network.
    action: Literal["start", "restart", "reload", "move", "stop", "leave", "none"] = "none"
    # The action cannot go ahead as things stand, and `reason` says why.
    blocked: bool = False
    # It is meant to run, and would not.
    stays_down: bool = False
    deletes_data: bool = False
    # A surge task takes its place before it stops.
    starts_first: bool = False
    reason: str = ""

    @property
    def outcome(self) -> str:
        """What happens to it, in a few words."""
        if self.stays_down:
            stops = self.action == "stop" and not self.blocked
            return "stops and stays down" if stops else "stays down"
        if self.blocked:
            return f"cannot {self.action} yet"
        return {"leave": "keeps running", "none": "is not touched"}.get(
            self.action, f"{self.action}s"
        )

    @property
    def sentence(self) -> str:
        goes = self.to not in (None, self.host) and not (self.blocked or self.stays_down)
        where = f" {'to' if self.action == 'move' else 'on'} {self.to}" if goes else ""
        first = ", with its replacement started first" * (self.starts_first and not self.blocked)
        data = "its data is deleted" + " once it moves" * self.blocked
        parts = (
            [] if self.action == "none" and self.deletes_data else [self.outcome + where + first]
        )
        said = ", and ".join(parts + [data] * self.deletes_data)
        return f"{said}: {self.reason}" if self.reason else said


class DryRun(Message):
    """What a command would do, if controllers approve and new tasks turn healthy."""

    tasks: list[TaskFate] = Field(default_factory=list)
    changes: list[FieldChange] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    # The jobs that it would touch too, and that were not tried because there are too many.
    jobs_left_out: int = 0

    @property
    def summary(self) -> str:
        outcomes = Counter(t.outcome for t in self.tasks if t.action != "none" or t.stays_down)
        parts = [f"{outcome} ({count:,})" for outcome, count in outcomes.items()]
        wiped = sum(task.deletes_data for task in self.tasks)
        data = f"the data of {wiped:,} task{'s' * (wiped > 1)}" if wiped else "no data"
        found = f"{', '.join(parts) or 'no task starts or stops'}; {data} is deleted"
        rest = f"; that leaves out {self.jobs_left_out:,} job(s)" if self.jobs_left_out else ""
        return found + rest

    def gravest_first(self) -> list[TaskFate]:
        return sorted(
            self.tasks, key=lambda t: (not t.deletes_data, not t.stays_down, not t.blocked)
        )


class Plan(Message):
    kind: str
    name: str
    action: Literal["create", "update", "none"]
    changes: list[FieldChange] = Field(default_factory=list)
    # Side effects of the change, one sentence each.
    notes: list[str] = Field(default_factory=list)
    warnings: list[DocumentWarning] = Field(default_factory=list)


class JobPlan(Plan):
    kind: str = "job"
    # The job's revision now, for `apply --if-revision`. 0 if it does not exist.
    revision: int = 0
    start: list[int] = Field(default_factory=list)
    restart: list[int] = Field(default_factory=list)
    reload: list[int] = Field(default_factory=list)
    move: list[int] = Field(default_factory=list)
    stop: list[int] = Field(default_factory=list)
    tasks: list[TaskFate] = Field(default_factory=list)
    fits: bool = True
    # Why the job does not fit.
    reason: str = ""
