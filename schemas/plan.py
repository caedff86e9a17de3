"""What applying a document would do."""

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
    move: list[int] = Field(default_factory=list)
    stop: list[int] = Field(default_factory=list)
    fits: bool = True
    # Why the job does not fit.
    reason: str = ""
