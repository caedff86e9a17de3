"""The input and the result of every step of a procedure."""

from typing import Any

from pydantic import Field

from ..base import Message


class StepCall(Message):
    # The workflow's entry in the outbox. A workflow that only watches another's work has no kind.
    kind: str | None
    key: str
    arguments: list[Any] = Field(default_factory=list)


class StepResult(Message):
    value: Any = None
    # If the step is not done: the seconds after which to try again without a signal, and why.
    wait: float | None = None
    reason: str = ""
    history_limit: int | None = None
