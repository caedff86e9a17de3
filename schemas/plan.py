"""What applying a document would do."""

from typing import Any, Literal

from pydantic import Field

from .base import Message


class FieldChange(Message):
    path: str
    before: Any = None
    after: Any = None


class Plan(Message):
    kind: str
    name: str
    action: Literal["create", "update", "none"]
    changes: list[FieldChange] = Field(default_factory=list)
    # Side effects of the change, one sentence each.
    notes: list[str] = Field(default_factory=list)


class JobPlan(Plan):
    kind: str = "job"
    # The job's revision now, for `apply --if-revision`. 0 if it does not exist.
    revision: int = 0
    start: list[int] = Field(default_factory=list)
    restart: list[int] = Field(default_factory=list)
    move: list[int] = Field(default_factory=list)
    stop: list[int] = Field(default_factory=list)
    fits: bool = True
    # Why the job does not fit.
    reason: str = ""
