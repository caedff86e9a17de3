"""Jobs, their tasks, operations, rollouts and revisions."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..base import Message, Spec
from ..parts import PartStatus
from ..units import Text
from .common import Id, Index
from .metrics import AutoscaleStatus

JobState = Literal[
    "waiting",
    "deploying",
    "canary",
    "paused",
    "reverting",
    "scaling",
    "pending",
    "running",
    "degraded",
    "failed",
    "stopping",
    "stopped",
    "succeeded",
    "scheduled",
    "deleting",
    "deleted",
]
TaskState = Literal[
    "running",
    "starting",
    "restarting",
    "stopping",
    "stopped",
    "pending",
    "placed",
    "lost",
    "succeeded",
    "failed",
]
# How a task is, in one word. A task that is not running, starting or restarting has its state here.
TaskCondition = Literal[
    "healthy", "unhealthy", "crash_loop", "cannot_start", "silent", "not_adopted"
]


class RolloutView(Message):
    id: int
    job: str
    revision: int
    # waiting, running, canary, reverting, succeeded, failed or superseded.
    state: str
    # Tasks that are up with this revision.
    updated: int
    reason: str
    # The task that made it fail by not becoming healthy.
    failed_task: int | None = None
    promoted: bool
    is_revert: bool
    # `reverted_by` is the automatic revert of this rollout. In that revert, `reverts` points back.
    reverted_by: int | None
    reverts: int | None
    author: str
    workflow_id: str
    started_at: datetime
    ended_at: datetime | None
    # Something that does not stop the rollout, and that its author should know.
    warning: str = ""


class JobSummary(Message):
    name: str
    entitlement: str
    type: str
    labels: dict[str, str] = Field(default_factory=dict)
    revision: int
    count: int
    state: str
    paused: bool
    healthy: int
    # How many tasks are in each state, and how many operations have each cause.
    task_states: dict[str, int]
    operation_causes: dict[str, int]
    # No rollout, operation or command is outstanding.
    settled: bool
    waiting: str
    waiting_since: datetime | None
    controller_fault: str
    # Which of its backups have failed or are overdue.
    backup_fault: str = ""
    rollout: RolloutView | None
    created_at: datetime
    # How many tasks should be running now, and how many of those are healthy or placed.
    wanted: int = 0
    up: int = 0
    crash_looping: int = 0
    schedule: str | None = None
    next_run: datetime | None = None

    @property
    def tally(self) -> str:
        """Its tasks in a few words, for `tw` and the pages."""
        if self.type == "batch" or "placed" in self.task_states:
            counts = ", ".join(f"{count:,} {state}" for state, count in self.task_states.items())
            return counts or "no tasks"
        looping = f", {self.crash_looping:,} in a crash loop" if self.crash_looping else ""
        return f"{self.healthy:,}/{self.count:,} healthy{looping}"


# The database has NULL for none.
_Parts = Annotated[list[PartStatus], BeforeValidator(lambda parts: parts or [])]


class TaskView(Message):
    index: int
    # While it is pending: the host that is reserved for it, if any.
    host: str | None
    state: str
    healthy: bool
    revision: int
    pid: int | None
    address: str | None
    ports: dict[str, int]
    restarts: int
    exit_code: int | None
    reason: str
    # regular, spare (a surge task), leaving, dropped or retired.
    role: str
    # Identifies its latest attempt. 0 before the first.
    generation: int
    datacenter: str | None
    rack: str | None
    # When its current or last run began.
    started_at: datetime | None
    # A `TaskCondition`, or else its state.
    condition: str = ""
    # For a batch task: how often it has been tried in this run of its job.
    tries: int | None = None
    # Its init steps and sidecars, from when the first of them starts.
    parts: _Parts = Field(default_factory=list)


class OperationView(Message):
    id: str
    kind: str
    cause: str
    task: int
    # pending, stopping, starting, or left (keeps running through a maintenance).
    state: str
    reason: str
    host: str | None
    to: str | None
    revision: int
    deadline: datetime | None
    created_at: datetime
    # True for a pending one that an operator has approved, and that waits for something else.
    approved: bool = False


class JobStatus(JobSummary):
    tasks: list[TaskView]
    operations: list[OperationView]
    autoscale: AutoscaleStatus | None = None


class AttemptView(Message):
    index: int
    generation: int
    host: str
    revision: int
    state: str
    healthy: bool
    pid: int | None
    ports: dict[str, int]
    restarts: int
    exit_code: int | None
    reason: str
    created_at: datetime
    started_at: datetime | None
    parts: _Parts = Field(default_factory=list)


class HistoryEntry(Message):
    revision: int
    author: str
    created_at: datetime
    note: str
    # The state of its latest rollout, or `recorded` if it had none.
    outcome: str
    reason: str
    ended_at: datetime | None
    current: bool


class RevisionView(Message):
    job: str
    revision: int
    spec: dict[str, Any]
    # The job names no `stop.signal`. The spec shows TERM, which applies if the image has none.
    stop_signal_from_image: bool = False
    image_digest: str | None
    secret_versions: dict[str, int]
    author: str
    note: str
    created_at: datetime


class ApplyJob(Spec):
    spec: dict[str, Any] = Field(
        description="The job document.",
        examples=[{"kind": "job", "name": "nap", "command": ["sleep", "3600"]}],
    )
    if_revision: Id | None = Field(
        default=None, description="Refuse unless this is the job's revision; 0 for a new job."
    )


class Scale(Spec):
    count: Index


class Restart(Spec):
    task: Index | None = None


class RevertTo(Spec):
    to: int | None = Field(default=None, ge=1, lt=2**63)


class Replace(Spec):
    task: Index
    discard_volume: bool = False


class Approve(Spec):
    operations: list[Text] = Field(default_factory=list, description="Default: all pending.")


class Approved(Message):
    operations: list[str]
