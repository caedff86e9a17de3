"""Maintenances and drains."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from ..base import Message, Spec
from ..plan import Plan
from ..taskcontrol import Impact
from ..units import Name, Timeout


class MaintenanceView(Message):
    name: str
    # scheduled, queued, running, paused, halted, cancelling, done or cancelled.
    state: str
    # What it waits for, and whether only a person can end that wait.
    reason: str
    needs_person: bool
    # Made by `tw host drain`.
    drain: bool
    impact: Impact
    run: str | None
    max_parallel: int
    # How many of its hosts are in each state.
    counts: dict[str, int]
    # How many of its hosts are finished. For a drain, that includes the empty ones.
    done: int = 0
    domain: str | None
    author: str
    starts_at: datetime
    deadline: datetime | None
    # Seconds.
    duration: float | None
    ended_at: datetime | None


class HostTurn(Message):
    host: str
    domain: str
    # waiting, draining, away (in maintenance), returning, restarting, failed, missing, done,
    # retired or cancelled.
    state: str
    since: datetime
    reason: str


class MaintenanceStatus(MaintenanceView):
    spec: dict[str, Any]
    # At most 1,000: first those in progress or needing attention, then those waiting, then the
    # rest.
    hosts: list[HostTurn]


class MaintenanceApplied(Message):
    action: Literal["create", "update", "none"]
    status: MaintenanceStatus


class JobEffect(Message):
    """What happens to a job's tasks unless its controller chooses otherwise."""

    job: str
    move: int = 0
    stop_in_place: int = 0
    leave: int = 0
    # Tasks whose volumes block the maintenance until their owner discards them.
    cannot_move: list[int] = Field(default_factory=list)
    # Why some tasks that should move cannot be placed.
    no_room: str = ""
    # How the job could be harmed if the deadline forces its tasks to stop.
    at_risk: str = ""


class MaintenancePlan(Plan):
    kind: str = "maintenance"
    hosts: int = 0
    domains: int = 0
    jobs: list[JobEffect] = Field(default_factory=list)
    # Whether the other hosts have room for what should move.
    fits: bool = True


class DrainHosts(Spec):
    hosts: list[Name] = Field(min_length=1, max_length=100_000, examples=[["host-1"]])
    deadline: str | None = Field(default=None, description="A time, or a duration from now.")
    impact: Impact = "runtime_state"


class SomeHosts(Spec):
    hosts: list[Name] = Field(min_length=1, max_length=100_000, examples=[["host-1"]])


class HandBack(Spec):
    hosts: list[Name] = Field(default_factory=list, description="Default: all in maintenance.")


class Extend(Spec):
    deadline: str | None = Field(
        default=None, description="A time, a duration to add to the current deadline, or `none`."
    )
    duration: Timeout | None = Field(default=None, description="A host's total maintenance time.")
