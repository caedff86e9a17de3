"""What tasks use."""

from datetime import datetime

from pydantic import Field

from ..base import Message


class TaskUsageView(Message):
    """`cpu` and `memory` cover the task and its sidecars."""

    index: int
    cpu: float | None = Field(default=None, description="In cores. Null unless it is measured.")
    memory: int | None = Field(default=None, description="In bytes. Null unless it is measured.")
    oom_kills: int | None = Field(
        default=None, description="In its current attempt. Null if its host does not say."
    )
    cpu_requested: float
    memory_requested: int
    host: str | None
    state: str
    restarts: int


class UsagePoint(Message):
    at: datetime
    cpu: float = Field(description="In cores: the mean since the point before.")
    memory: int = Field(description="In bytes: the highest reading since the point before.")
