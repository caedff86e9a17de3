"""Recovery after a restore. A stray is a task on a host that the database does not know."""

from datetime import datetime
from typing import Self

from pydantic import model_validator

from ..base import Message, Spec
from ..units import Name
from .common import Index


class StrayView(Message):
    job: str
    index: int
    generation: int
    host: str
    # None until its agent has described it.
    entitlement: str | None
    state: str
    healthy: bool
    pid: int | None
    found_at: datetime
    # What it waits for.
    note: str


class StrayChoice(Spec):
    """The strays that match everything given."""

    job: Name | None = None
    task: Index | None = None
    host: Name | None = None
    all: bool = False

    @model_validator(mode="after")
    def _names_some(self) -> Self:
        if self.task is not None and self.job is None:
            raise ValueError("a task needs its job")
        if not (self.job or self.host or self.all):
            raise ValueError("name a job or a host, or choose all")
        return self


class Decided(Message):
    strays: int
    # Strays that still wait for a decision, chosen or not.
    undecided: int


class RecoveryStatus(Message):
    paused: bool
    reason: str = ""
    began_at: datetime | None = None
    # The database has no record of what hosts did after this time.
    known_until: datetime | None = None
    # Why the pause cannot end automatically, one sentence for each reason.
    concerns: list[str]
    strays: int
