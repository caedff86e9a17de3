"""`kind: maintenance`."""

from typing import Literal

from pydantic import AwareDatetime, Field

from .base import Spec
from .taskcontrol import Impact
from .units import Duration, Name, Text


class MaintenanceSpec(Spec):
    kind: Literal["maintenance"] = "maintenance"
    name: Name
    hosts: list[Name] = Field(default_factory=list)
    # `datacenter`, `power_domain`, `rack`, `type` or any label.
    selector: dict[Text, Text] = Field(default_factory=dict)
    start: AwareDatetime | None = None
    # A time, or seconds from the start.
    deadline: Duration | AwareDatetime | None = None
    duration: Duration | None = None
    impact: Impact = "runtime_state"
    max_parallel: int = Field(default=1, ge=1, le=100_000)
    run: Name | None = None
