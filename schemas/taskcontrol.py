"""The TaskControl protocol: what a controller is asked, and what it answers."""

from datetime import datetime
from typing import Literal

from pydantic import Field, StrictInt, StrictStr

from .base import Message

ACTIVITY = "TaskControl"
MAX_LIST_ENTRIES = 2000

Kind = Literal["start", "stop", "restart", "move"]
Cause = Literal[
    "rollout", "restart", "scale", "maintenance", "profile", "rebalance", "recall", "failure"
]
Outcome = Literal["done", "failed", "cancelled", "forced"]
Impact = Literal["network", "runtime_state", "full_state", "host_loss"]
Action = Literal["move", "stop_in_place", "leave"]


class Destination(Message):
    host: str
    address: str
    ports: dict[str, int] = Field(default_factory=dict)


class Operation(Message):
    id: str
    kind: Kind
    cause: Cause
    task: int
    host: str | None = None
    to: Destination | None = None
    deadline: datetime | None = None
    # For a `restart`: the task only reloads its files, and keeps running.
    reload: bool = False
    # For a move: the task starts with its data, copied or restored. Otherwise it starts empty.
    keeps_data: bool = False


class CompletedOperation(Operation):
    outcome: Outcome


class Notice(Message):
    id: str
    tasks: list[int]
    start: datetime
    end: datetime | None = None
    impact: Impact


class Task(Message):
    """A task that has a host. A task that has never started appears only in `pending`."""

    index: int
    host: str
    address: str
    ports: dict[str, int] = Field(default_factory=dict)
    datacenter: str = ""
    rack: str = ""
    revision: int = 1
    healthy: bool = True
    # It is being moved with its data, or just was. So it has that data even at a new address.
    keeps_data: bool = False


class Request(Message):
    job: str
    sequence: int
    count: int
    budget: int
    pending: list[Operation] = Field(default_factory=list)
    completed: list[CompletedOperation] = Field(default_factory=list)
    notices: list[Notice] = Field(default_factory=list)
    # Every task that counts as down: unhealthy, lost, or under an approved operation.
    unhealthy: list[int] = Field(default_factory=list)
    tasks: list[Task] = Field(default_factory=list)
    more: str | None = None


class Response(Message):
    ack: list[StrictStr]
    reason: StrictStr | None = None
    # Keyed by an operation's id, or by a notice's id to choose for all of that notice's tasks.
    actions: dict[str, Action] | None = None
    retry_after: float | None = Field(default=None, ge=0)
    # The tasks whose hosts a maintenance should take last, such as the leader.
    last: list[StrictInt] | None = None
