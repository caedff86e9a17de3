"""A snapshot of one job, with the queries that the gate's steps share."""

from collections.abc import Collection, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, TypeVar

from ...schemas.features import VOLUME_COPY
from ...schemas.job import JobSpec
from ...schemas.messages.agent_api import Peer, ReferencedJob
from ...schemas.messages.volumes import WorkKind
from ...schemas.taskcontrol import Cause, Outcome
from ...schemas.units import share_of
from ..records import (
    Attempt,
    DrainRequest,
    Event,
    Host,
    Job,
    Operation,
    OperationKind,
    PendingCleanup,
    Placement,
    Revision,
    Rollout,
    Task,
    VolumeWork,
)
from . import spans

# The causes that replace tasks at their owner's request. Pausing the job suspends them.
ROLLING: tuple[Cause, ...] = ("rollout", "restart")


Record = TypeVar("Record")


@dataclass
class JobState:
    now: float
    job: Job
    revisions: dict[int, Revision]
    # The latest rollout, which may have ended.
    rollout: Rollout | None = None
    # See `Job.queued_id`. Only the commands look at it.
    queued: Rollout | None = None
    tasks: dict[int, Task] = field(default_factory=dict)
    # Each task's current attempt and open operation, by index.
    attempts: dict[int, Attempt] = field(default_factory=dict)
    operations: dict[int, Operation] = field(default_factory=dict)
    # Ended operations that the controller has yet to hear of.
    ended: list[Operation] = field(default_factory=list)
    placements: dict[tuple[int, str], Placement] = field(default_factory=dict)
    cleanups: list[PendingCleanup] = field(default_factory=list)
    # What is under way, and moves that failed a moment ago.
    volume_work: list[VolumeWork] = field(default_factory=list)
    hosts: dict[str, Host] = field(default_factory=dict)
    # Entitlement to the pool whose hosts it runs on.
    pools: dict[str, str] = field(default_factory=dict)
    # Entitlement to the labels that its pool requires of a host.
    required: dict[str, dict[str, str]] = field(default_factory=dict)
    referenced: dict[str, ReferencedJob] = field(default_factory=dict)
    # The jobs that it refers to and may not see, because their entitlement is private.
    hidden: frozenset[str] = frozenset()
    # In a partial round: the slots that were not read, by the slot that stands in for them. So
    # count tasks with `number_of`. See `partial.py`.
    left_out: dict[int, spans.Spans] = field(default_factory=dict)
    # The tasks in discovery, of each job whose `healthy` a template uses.
    healthy: dict[str, list[Peer]] = field(default_factory=dict)
    # The jobs that use this one's `healthy`, with the number of their tasks whose list is outdated.
    clients: dict[str, int] = field(default_factory=dict)

    # What this round has produced, besides changes to the above.
    events: list[Event] = field(default_factory=list)
    begun: list[Attempt] = field(default_factory=list)
    approved: list[Operation] = field(default_factory=list)
    again: float | None = None
    # The rollouts that a command has replaced.
    replaced_rollouts: list[Rollout] = field(default_factory=list)

    def draft(self) -> "JobState":
        """A copy for a planner to change. No planner changes hosts, so those are shared."""
        return replace(
            self,
            job=copy(self.job),
            revisions={number: copy(each) for number, each in self.revisions.items()},
            rollout=copy(self.rollout),
            queued=copy(self.queued),
            tasks=dict(zip(self.tasks, _copies(self.tasks.values()), strict=True)),
            attempts=dict(self.attempts),
            operations=dict(zip(self.operations, _copies(self.operations.values()), strict=True)),
            ended=_copies(self.ended),
            placements=dict(zip(self.placements, _copies(self.placements.values()), strict=True)),
            cleanups=_copies(self.cleanups),
            volume_work=_copies(self.volume_work),
            events=[],
            begun=[],
            approved=[],
            again=None,
            replaced_rollouts=[],
        )

    @property
    def target(self) -> Revision:
        return self.revisions[self.job.revision]

    @property
    def spec(self) -> JobSpec:
        return self.target.spec

    @property
    def rolling_out(self) -> bool:
        return self.rollout is not None and self.rollout.state in ("running", "canary")

    @property
    def rollout_failed(self) -> bool:
        return self.rollout is not None and self.rollout.state in ("failed", "reverting")

    @property
    def waiting_rollout(self) -> Rollout | None:
        return self.queued if self.queued and self.queued.state == "waiting" else None

    @property
    def has_volumes(self) -> bool:
        return any(placement.volume_id for placement in self.placements.values())

    @property
    def is_forgotten(self) -> bool:
        """It was never applied, or was deleted with nothing kept, so its name is free."""
        return self.job.revision == 0 or (self.job.gone and not self.has_volumes)

    @property
    def applied_revision(self) -> int:
        """The revision that `--if-revision` is compared with. 0 if there is no such job."""
        waiting = self.waiting_rollout
        return 0 if self.job.gone else max(self.job.revision, waiting.revision if waiting else 0)

    @property
    def never_began(self) -> bool:
        """Its first revision has had to wait for other jobs, so it has never run."""
        return self.rollout is None and self.job.goal == "stop" and bool(self.spec.after)

    @property
    def max_unavailable(self) -> int:
        return share_of(self.spec.update.max_unavailable, self.job.count)

    def regular(self) -> Iterator[Task]:
        return (task for task in self.tasks.values() if task.role == "regular")

    def number_of(self, slots: Iterable[Task | Operation]) -> int:
        """How many these are, with the slots that they stand in for."""
        indexes = {each.index for each in slots}
        return len(indexes) + sum(spans.size(v) for k, v in self.left_out.items() if k in indexes)

    def pending(self) -> list[Operation]:
        return [op for op in self.operations.values() if op.state == "pending"]

    def spec_of(self, task: Task) -> JobSpec:
        return self.revisions[task.revision].spec

    def host_of(self, task: Task) -> Host | None:
        return self.hosts[task.host] if task.host else None

    def drains_of(self, host: Host | None) -> list[DrainRequest]:
        """The drain requests that need this job's tasks off the host."""
        if host is None or not host.drains:
            return []
        # System tasks leave only for a maintenance, not for a profile switch or a recall.
        is_system = self.spec.type == "system"
        return [
            d for d in host.drains if d.is_active and (d.cause == "maintenance" or not is_system)
        ]

    def placement_of(self, task: Task) -> Placement | None:
        return self.placements.get((task.index, task.host)) if task.host else None

    def is_current(self, revision: int) -> bool:
        return self.revisions[self.renewed(revision)].task_version == self.target.task_version

    def renewed(self, revision: int) -> int:
        """The revision that has this one's spec and the newest secrets."""
        return self.revisions[revision].renewed_by or revision

    def is_live(self, task: Task) -> bool:
        """Whether a process of the task may exist."""
        attempt = self.attempts.get(task.index)
        # On a host without an agent a task has no attempt, and is only ever placed.
        return attempt.state != "exited" if attempt else task.serving

    def is_healthy(self, task: Task) -> bool:
        if not task.serving or not task.host or self.hosts[task.host].silent:
            return False
        attempt = self.attempts.get(task.index)
        return attempt is None or (attempt.healthy and attempt.state == "running")

    def is_up(self, task: Task) -> bool:
        op = self.operations.get(task.index)
        return (op is None or op.state == "pending") and self.is_healthy(task)

    def down(self) -> list[int]:
        """The slots that count against the budget."""
        return sorted(
            task.index
            for task in self.regular()
            if self.is_member(task) and not task.outcome and not self.is_up(task)
        )

    def is_member(self, task: Task) -> bool:
        """Whether the task counts against the budget while it is down."""
        # When a stopped job starts again, a slot with data counts as down until it is back.
        returning = task.generation > 0 and not task.joining and self.holds_volume(task)
        return task.has_run or returning

    def unhealthy(self) -> list[int]:
        """The tasks that the controller is told are down, including failing ones that leave."""
        failing = [
            task.index
            for task in self.tasks.values()
            if task.role == "leaving" and task.serving and not self.is_healthy(task)
        ]
        return sorted(self.down() + failing) if self.job.goal == "run" else []

    def holds_volume(self, task: Task) -> bool:
        placement = self.placement_of(task)
        return bool(placement and placement.volume_id)

    def may_move(self, task: Task) -> bool:
        """Whether it can go to another host, with or without its data."""
        return self.may_copy(task) if self.wants_copy(task) else self.may_start_empty(task)

    def may_start_empty(self, task: Task) -> bool:
        return not self.holds_volume(task) or (self.spec_of(task).movable and self.spec.movable)

    def may_copy(self, task: Task) -> bool:
        """Whether a move would take its volumes along."""
        return self.wants_copy(task) and VOLUME_COPY in self.hosts[task.host or ""].features

    def wants_copy(self, task: Task) -> bool:
        """Whether a move must take its volumes along, even if they are `movable`."""
        host, asked = self.host_of(task), self.requested_work(task)
        if not (self.spec.copies_on_move or (asked and asked.kind == "move")) or not host:
            return False
        return (
            (self.spec.type, task.role) == ("service", "regular")
            and self.holds_volume(task)
            and not (host.lost or host.agentless)
            # A recall cannot wait for a copy. Volumes on lent hosts are always `movable`.
            and not any(drain.cause == "recall" for drain in host.drains)
        )

    def open_work(self) -> list[VolumeWork]:
        return [work for work in self.volume_work if work.ended_at is None]

    def filling_work(self, task: Task) -> VolumeWork | None:
        """The move or restore that is filling a new copy of its volumes. There is at most one."""
        return next((w for w in self.volume_work if w.index == task.index and w.is_filling), None)

    def requested_work(self, task: Task) -> VolumeWork | None:
        work = self.filling_work(task) if self.volume_work else None
        return work if work and work.author else None

    def failed_moves(self, index: int) -> list[VolumeWork]:
        return [
            w for w in self.volume_work if (w.index, w.kind, w.phase) == (index, "move", "failed")
        ]

    def keeps_old_copy(self, index: int, host: str) -> bool:
        return any((w.index, w.host) == (index, host) for w in self.volume_work if w.has_old_copy)

    def new_work(
        self, task: Task, kind: WorkKind, *, to_host: str | None = None, author: str = ""
    ) -> VolumeWork:
        placement = self.placement_of(task)
        assert placement is not None
        work = VolumeWork(
            self.next_generation(),
            task.index,
            kind,
            self.job.entitlement,
            placement.host,
            placement.volume_id,
            started_at=self.now,
            phase_at=self.now,
            to_host=to_host,
            author=author,
        )
        self.volume_work.append(work)
        return work

    def next_generation(self) -> int:
        self.job.generation = generation_after(self.job.generation, self.now)
        return self.job.generation

    def new_operation(
        self, task: Task, kind: OperationKind, cause: Cause, revision: int
    ) -> Operation:
        self.job.operations_made += 1
        return Operation(self.job.operations_made, task.index, kind, cause, revision, self.now)

    def operation_id(self, op: Operation) -> str:
        return f"{self.job.name}.{op.number}"

    def end(self, op: Operation, outcome: Outcome) -> None:
        del self.operations[op.index]
        op.outcome = "forced" if op.forced and outcome == "done" else outcome
        op.ended_at = self.now
        was_seen = op.state != "pending" or op.ready_since is not None
        if self.spec.controller and was_seen:
            self.ended.append(op)

    def check_within(self, seconds: float) -> None:
        seconds = max(seconds, 0.01)
        self.again = seconds if self.again is None else min(self.again, seconds)

    def note(self, kind: str, message: str, /, author: str = "opentwine", **data: Any) -> None:
        job = self.job
        self.events.append(Event(kind, message, author, job.entitlement, job.name, data=data))


def _copies(records: Collection[Record]) -> list[Record]:
    """Several times as fast as `copy`, which matters for a job of 15,000 tasks."""
    if not records:
        return []
    kind = type(next(iter(records)))
    values = attrgetter(*(each.name for each in fields(kind)))  # type: ignore[arg-type]
    return [kind(*values(record)) for record in records]


def generation_after(last: int, now: float) -> int:
    """Generations follow the clock, so that a restored database does not reuse one."""
    return max(last + 1, int(now * 1000))


def name_tasks(indexes: Iterable[int], most: int = 8, total: int = 0) -> str:
    """`task 3`, or `tasks 1, 2 and 40 more`. `total` is for when `indexes` lacks some."""
    ordered = list(indexes)
    shown, total = ordered[:most], total or len(ordered)
    more = f" and {total - len(shown)} more" if total > len(shown) else ""
    return f"task{'s' if total != 1 else ''} {', '.join(map(str, shown))}{more}"
