"""A maintenance and its hosts, as the planner sees them."""

import math
from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec

from ...schemas import names
from ...schemas.taskcontrol import Impact
from ..records import DrainRequest, Event

Arguments = ParamSpec("Arguments")

Phase = Literal[
    "waiting",
    "draining",
    "away",
    "returning",
    "restarting",
    "failed",
    "missing",
    "done",
    "retired",
    "cancelled",
]
UNDER_WAY: tuple[Phase, ...] = ("draining", "away", "returning", "restarting")
FLAGGED: tuple[Phase, ...] = ("failed", "missing")
BEGUN = UNDER_WAY + FLAGGED
OVER: tuple[Phase, ...] = ("done", "retired", "cancelled")

# How long an action is expected to take if its maintenance gives no duration.
_ACTION_SECONDS = 1800.0
_MOST_EVENTS = 100
_EVENTS = {
    "waiting": "waits to be drained again",
    "draining": "is being drained",
    "away": "is empty and handed over",
    "done": "is back",
    "failed": "has failed",
    "missing": "is missing",
}


@dataclass(slots=True)
class Maintenance:
    name: str
    # As it was applied. `tw maintenance extend` changes only the fields below.
    spec: dict[str, Any]
    # It was made by `tw host drain`, and takes all its hosts at once until they are undrained.
    drain: bool = False
    author: str = ""
    created_at: float = 0
    starts_at: float = 0
    deadline: float | None = None
    duration: float | None = None
    # scheduled, queued, running, paused, halted, cancelling, done or cancelled.
    state: str = "scheduled"
    # What it waits for, and whether only a person can end that wait.
    reason: str = ""
    needs_person: bool = False
    # The fault domain that is being worked on.
    domain: str | None = None
    # Hosts that have been flagged since it began or was last resumed.
    failures: int = 0
    # When it last made progress. 0 until it has given notice.
    progress_at: float = 0
    began_at: float | None = None
    ended_at: float | None = None

    @property
    def impact(self) -> Impact:
        impact: Impact = self.spec["impact"]
        return impact

    @property
    def destroys_state(self) -> bool:
        return self.impact in ("full_state", "host_loss")

    @property
    def action(self) -> str | None:
        return self.spec.get("run")

    @property
    def is_paused(self) -> bool:
        """Paused by a person, or halted. Hosts come back, but none is drained or handed over."""
        return self.state in ("paused", "halted")

    @property
    def time_away(self) -> float | None:
        """How long each host is handed over for. None means until a person hands it back."""
        return _ACTION_SECONDS if self.action and self.duration is None else self.duration

    def is_overdue(self, now: float) -> bool:
        return self.deadline is not None and now >= self.deadline and not self.is_paused


@dataclass(slots=True)
class HostProgress:
    host: str
    domain: str = ""
    state: Phase = "waiting"
    since: float = 0
    reason: str = ""
    # How many things still keep it from being empty.
    remaining: int = 0
    # Which try of the action this is, and whether the work on the host is over.
    tries: int = 0
    worked: bool = False
    # The tasks, as `JOB/INDEX`, that were healthy here when its drain began.
    awaited: list[str] = field(default_factory=list)
    # It cannot be emptied until a person acts.
    blocked: bool = False

    @property
    def awaited_slots(self) -> list[tuple[str, int]]:
        parts = (each.partition("/") for each in self.awaited)
        return [(job, int(index)) for job, _, index in parts]


@dataclass
class MaintenanceState:
    now: float
    # How long a host may stay silent after it was due back.
    timeout: float
    maintenance: Maintenance
    # The hosts that the step is about, and their drain requests.
    hosts: dict[str, HostProgress] = field(default_factory=dict)
    requests: dict[str, DrainRequest] = field(default_factory=dict)
    # How many of its other hosts are in each phase.
    others: Counter[str] = field(default_factory=Counter)
    events: list[Event] = field(default_factory=list)

    def in_phase(self, *phases: Phase) -> list[HostProgress]:
        return [host for host in self.hosts.values() if host.state in phases]

    def count(self, *phases: Phase) -> int:
        return len(self.in_phase(*phases)) + sum(self.others[phase] for phase in phases)

    def request_for(self, host: str) -> DrainRequest:
        """Its drain request, or the one that it would get."""
        work = self.maintenance
        return self.requests.get(host) or DrainRequest(
            0,
            "maintenance",
            work.impact,
            "notice",
            owner=f"{names.MAINTENANCE}/{work.name}",
            workflow=f"{names.MAINTAIN_HOST}/{work.name}/{host}",
            deadline=work.deadline,
            stops_allowed=False,
        )

    def enter(self, host: HostProgress, phase: Phase, reason: str = "") -> None:
        host.state, host.since, host.reason, host.blocked = phase, self.now, reason, False
        self.maintenance.progress_at = self.now
        if phase in _EVENTS and (len(self.events) < _MOST_EVENTS or phase in FLAGGED):
            text = f"maintenance {self.maintenance.name}: {host.host} {_EVENTS[phase]}"
            author = self.maintenance.author if phase == "draining" else "opentwine"
            self.note(f"host_{phase}", text + (f": {reason}" if reason else ""), author, host.host)

    def note(
        self,
        kind: str,
        message: str,
        author: str = "opentwine",
        host: str | None = None,
        **data: Any,
    ) -> None:
        data["maintenance"] = self.maintenance.name
        self.events.append(Event(f"maintenance.{kind}", message, author, host=host, data=data))


def transition(
    change: Callable[Concatenate[MaintenanceState, Arguments], None],
) -> Callable[Concatenate[MaintenanceState, Arguments], MaintenanceState]:
    """Gives the function a copy to change, and returns that with its drain requests updated."""

    @wraps(change)
    def run(
        state: MaintenanceState, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> MaintenanceState:
        draft = replace(
            state,
            maintenance=copy(state.maintenance),
            hosts={name: copy(host) for name, host in state.hosts.items()},
            requests=dict(state.requests),
            events=list(state.events),
        )
        change(draft, *args, **kwargs)
        _update_requests(draft)
        return draft

    return run


def _update_requests(state: MaintenanceState) -> None:
    work = state.maintenance
    waves = math.ceil((len(state.hosts) + state.others.total()) / work.spec["max_parallel"])
    for name, host in state.hosts.items():
        request, phase = state.request_for(name), _request_phase(work, host)
        if phase is None:
            state.requests.pop(name, None)
            continue
        # Controllers are told when to expect the host back.
        ends_at = request.ends_at
        if work.duration is None or work.impact == "host_loss":
            ends_at = None
        elif host.state == "away":
            ends_at = host.since + work.duration
        elif host.state == "waiting":
            ends_at = work.starts_at + work.duration * waves
        deadline = None if work.is_paused else work.deadline
        state.requests[name] = replace(
            request, phase=phase, starts_at=work.starts_at, ends_at=ends_at, deadline=deadline
        )


def _request_phase(
    work: Maintenance, host: HostProgress
) -> Literal["notice", "closed", "draining", "handed_over"] | None:
    match host.state:
        case "waiting" if not (work.progress_at or work.drain):
            return None
        case "waiting":
            is_next = work.drain and not host.reason
            return "closed" if work.impact == "host_loss" or is_next else "notice"
        case "draining":
            return "draining"
        case "away" | "returning" | "failed":
            return "handed_over"
        case "missing":
            # The host is now treated like any silent host, so its tasks fail over.
            return "closed"
    return None


def fault_domain(datacenter: str, power_domain: str, rack: str) -> str:
    return "/".join(filter(None, (datacenter, power_domain or rack)))
