"""`kind: maintenance`."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import AwareDatetime, Field, field_serializer, field_validator, model_validator

from .base import Spec
from .mistakes import Mistake, refuse, repeats
from .taskcontrol import Impact
from .text_fields import Labels
from .units import Duration, Name, format_duration, parse_duration, parse_time


def parse_deadline(value: Any) -> float | datetime:
    """Returns a time, or a duration in seconds."""
    looks_like_time = re.search("[0-9][-/:][0-9]", str(value))
    return parse_time(value) if looks_like_time else parse_duration(value)


class MaintenanceSpec(Spec):
    kind: Literal["maintenance"] = "maintenance"
    name: Name
    hosts: list[Name] = Field(default_factory=list)
    # `datacenter`, `power_domain`, `rack`, `type` or any label.
    selector: Labels = Field(default_factory=dict)
    start: AwareDatetime | None = None
    # A time, or seconds from the start.
    deadline: Duration | AwareDatetime | None = None
    duration: Duration | None = None
    impact: Impact = "runtime_state"
    max_parallel: int = Field(default=1, ge=1, le=100_000)
    run: Name | None = None

    @field_validator("start", mode="before")
    @classmethod
    def _parse_start(cls, value: Any) -> datetime | None:
        return None if value is None else parse_time(value)

    @field_validator("deadline", mode="plain", json_schema_input_type=str | None)
    @classmethod
    def _parse_deadline(cls, value: Any) -> float | datetime | None:
        return None if value is None else parse_deadline(value)

    @field_serializer("deadline")
    def _format_deadline(self, deadline: float | datetime | None) -> str | None:
        if isinstance(deadline, datetime):
            return deadline.isoformat().replace("+00:00", "Z")
        return None if deadline is None else format_duration(deadline)

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        refuse(self._mistakes())
        return self

    def _mistakes(self) -> Iterator[Mistake]:
        if not self.hosts and not self.selector:
            yield (), "say which hosts: add hosts: [NAME] or selector: {rack: NAME}"
        if self.hosts and self.selector:
            yield ("selector",), "cannot go with hosts: keep one of them"
        for position, _ in repeats(enumerate(self.hosts)):
            yield ("hosts", position), f"{self.hosts[position]} is listed twice"
        if self.start and isinstance(self.deadline, datetime) and self.deadline <= self.start:
            yield ("deadline",), f"must be after start, {self.start.isoformat()}"
