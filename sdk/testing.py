"""Test a controller without a server: build one request, or simulate a whole job."""

import asyncio
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count as counter
from typing import Any

from ..schemas.taskcontrol import (
    Cause,
    CompletedOperation,
    Destination,
    Impact,
    Kind,
    Notice,
    Operation,
    Request,
    Response,
    Task,
)
from ..schemas.units import parse_share, share_of
from .controller import Controller


def make_task(index: int, **fields: Any) -> Task:
    """A healthy task on a host of its own, unless `fields` say otherwise."""
    place = {"host": f"host-{index + 1}", "address": "127.0.0.1"}
    return Task(index=index, **({"datacenter": f"dc-{index % 3 + 1}"} | place | fields))


def make_operation(
    task: int, kind: Kind = "restart", cause: Cause = "rollout", **fields: Any
) -> Operation:
    if kind in ("start", "move"):
        fields.setdefault("to", Destination(host=f"spare-{task + 1}", address="127.0.0.1"))
    fields.setdefault("id", f"{kind}-{task}")
    return Operation(task=task, kind=kind, cause=cause, **fields)


def make_request(
    tasks: int | Iterable[Task] = 3,
    pending: Iterable[int | Operation] = (),
    unhealthy: Iterable[int] = (),
    **fields: Any,
) -> Request:
    """A number in `pending` stands for a rollout's restart of that task. `budget` defaults to 1."""
    down = sorted(unhealthy)
    if isinstance(tasks, int):
        tasks = [make_task(index, healthy=index not in down) for index in range(tasks)]
    listed = list(tasks)
    operations = [make_operation(op) if isinstance(op, int) else op for op in pending]
    defaults = {"job": "job", "sequence": 1, "count": len(listed), "budget": 1}
    return Request(tasks=listed, pending=operations, unhealthy=down, **(defaults | fields))


def approved_tasks(controller: Controller, request: Request) -> list[int]:
    """The indexes whose operations the controller approves, in its order. Not for async tests."""
    response = asyncio.run(controller.respond(request))
    return [operation.task for operation in _acknowledged(request, response)]


@dataclass
class Record:
    """What happened to a simulated job."""

    # The tasks whose operations were committed together, round by round.
    batches: list[list[int]] = field(default_factory=list)
    # The tasks that were down after each round.
    downs: list[frozenset[int]] = field(default_factory=list)
    finished: bool = False
    # The controller's last reason.
    reason: str | None = None

    @property
    def order(self) -> list[int]:
        return [index for batch in self.batches for index in batch]

    @property
    def worst_down(self) -> int:
        return max(map(len, self.downs), default=0)

    def were_down_together(self, *indexes: int) -> bool:
        return any(down.issuperset(indexes) for down in self.downs)


class SimulatedJob:
    """Simulates a job and OpenTwine's approval of its operations, in rounds instead of time.

    An approved operation keeps its task down for `rounds_down` rounds. `refusals` is the share of
    approvals that OpenTwine declines and offers again. By default `max_unavailable` limits nothing,
    so the record shows only the controller's own decisions.
    """

    def __init__(
        self,
        tasks: int | Iterable[Task],
        *,
        max_unavailable: int | str = "100%",
        rounds_down: int = 1,
        refusals: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.tasks = {task.index: task for task in make_request(tasks).tasks}
        self.count = len(self.tasks)
        self.pending: list[Operation] = []
        self.record = Record()
        self._max_unavailable = parse_share(max_unavailable)
        self._rounds_down = rounds_down
        self._refusals = refusals
        self._random = random.Random(seed)
        self._numbers = counter(1)
        self._round = 0
        self._revision = max((task.revision for task in self.tasks.values()), default=1)
        self._failed: set[int] = set()
        # By task: the operation, and the round with which it ends.
        self._running: dict[int, tuple[Operation, int]] = {}
        self._completed: list[CompletedOperation] = []
        self._notices: list[Notice] = []

    @property
    def down(self) -> frozenset[int]:
        return frozenset(self._failed.union(self._running))

    def offer(self, task: int, kind: Kind, cause: Cause, **fields: Any) -> None:
        host = self.tasks[task].host if task in self.tasks else None
        identity = f"op-{next(self._numbers)}"
        self.pending.append(make_operation(task, kind, cause, id=identity, host=host, **fields))

    def rollout(self) -> None:
        """Offer a restart of every task."""
        self._revision += 1
        self.pending = [op for op in self.pending if op.cause != "rollout"]
        for index in self.tasks:
            self.offer(index, "restart", "rollout")

    def fail(self, *indexes: int, replace: bool = True) -> None:
        """Lose these tasks' hosts. Unless `replace`, they stay down until `recover`."""
        self._failed.update(indexes)
        for index in indexes if replace else ():
            self.offer(index, "move", "failure")

    def recover(self, *indexes: int) -> None:
        self._failed.difference_update(indexes)
        self.pending = [
            op for op in self.pending if op.cause != "failure" or op.task not in indexes
        ]

    def drain(self, *indexes: int, move: bool = False, impact: Impact = "runtime_state") -> None:
        """Give notice of a maintenance, and offer to stop these tasks in place or to move them."""
        identity = f"notice-{next(self._numbers)}"
        now = datetime.now(UTC)
        self._notices.append(Notice(id=identity, tasks=list(indexes), start=now, impact=impact))
        for index in indexes:
            self.offer(index, "move" if move else "stop", "maintenance")

    def scale(self, count: int) -> None:
        self.count = count
        for index in sorted(set(range(count)).symmetric_difference(self.tasks)):
            self.offer(index, "start" if index < count else "stop", "scale")

    def request(self) -> Request:
        """What the controller would be asked now."""
        down = self.down
        ready: dict[int, Operation] = {}
        for operation in sorted(self.pending, key=lambda op: op.cause != "failure"):
            hostless = operation.task in self._failed and operation.kind == "restart"
            if operation.task not in self._running and not hostless:
                ready.setdefault(operation.task, operation)
        return make_request(
            [task.model_copy(update={"healthy": i not in down}) for i, task in self.tasks.items()],
            ready.values(),
            down,
            sequence=self._round,
            count=self.count,
            budget=max(0, share_of(self._max_unavailable, self.count) - len(down)),
            completed=self._completed,
            notices=self._notices,
        )

    async def step(self, controller: Controller) -> list[Operation]:
        """One round: offer, commit, carry out. Returns what was committed."""
        self._round += 1
        request = self.request()
        response = await controller.respond(request)
        self._completed = []
        committed, budget = [], request.budget
        for operation in _acknowledged(request, response):
            cost = operation.task not in request.unhealthy and operation.cause != "scale"
            if cost <= budget and self._random.random() >= self._refusals:
                budget -= cost
                committed.append(operation)
                self._begin(operation)
        begun = {operation.id for operation in committed}
        self.pending = [op for op in self.pending if op.id not in begun]
        if committed:
            self.record.batches.append([operation.task for operation in committed])
        self.record.downs.append(self.down)
        self.record.reason = response.reason
        for operation, last_round in list(self._running.values()):
            if last_round <= self._round:
                self._complete(operation)
        self.record.finished = not self.pending and not self._running
        return committed

    async def play(self, controller: Controller, patience: int = 50) -> Record:
        """Step until all is done, or until nothing has moved for `patience` rounds."""
        idle = 0
        while (self.pending or self._running or self._completed) and idle < patience:
            idle = 0 if await self.step(controller) or self._running else idle + 1
        self.record.finished = not self.pending
        return self.record

    def run(self, controller: Controller, patience: int = 50) -> Record:
        """`play`, for tests without async."""
        return asyncio.run(self.play(controller, patience))

    def _begin(self, operation: Operation) -> None:
        index = operation.task
        self._running[index] = operation, self._round + self._rounds_down
        changes: dict[str, Any] = operation.to.model_dump() if operation.to else {}
        if operation.cause == "rollout" or operation.kind == "start":
            changes["revision"] = self._revision
        self.tasks[index] = (self.tasks.get(index) or make_task(index)).model_copy(update=changes)

    def _complete(self, operation: Operation) -> None:
        index = operation.task
        del self._running[index]
        self._completed.append(CompletedOperation(**operation.model_dump(), outcome="done"))
        gone = operation.kind == "stop" and operation.cause == "scale"
        if gone or operation.kind == "move":
            self._failed.discard(index)
        if gone:
            del self.tasks[index]
            self.pending = [op for op in self.pending if op.task != index]
        if operation.cause == "maintenance":
            for notice in self._notices:
                notice.tasks = [task for task in notice.tasks if task != index]
            self._notices = [notice for notice in self._notices if notice.tasks]


def _acknowledged(request: Request, response: Response) -> list[Operation]:
    offered = {operation.id: operation for operation in request.pending}
    if unknown := [identity for identity in response.ack if identity not in offered]:
        raise AssertionError(f"the controller approved {unknown[0]!r}, which was not offered")
    return [offered[identity] for identity in dict.fromkeys(response.ack)]
