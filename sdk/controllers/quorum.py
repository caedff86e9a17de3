"""Decides which operation runs next in a service with a leader and a majority quorum. No I/O.

A working member is stopped only while every other member works and has caught up. The leader is
stopped only when no follower has an operation pending. A member may be repaired without these
checks only if both its agent and the controller find it broken.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ...schemas.taskcontrol import Operation, Request
from ..controller import name_tasks

# Ask to be called again after this many seconds, because the request does not change when a member
# catches up.
LOOK_AGAIN = 1.0


@dataclass(frozen=True)
class View:
    """The state that the members report, by task index."""

    leader: int | None
    answering: frozenset[int]
    # Those that lead, or follow the leader.
    serving: frozenset[int]
    caught_up: frozenset[int]
    # The tasks in the service's member list. A task that was removed from it blocks nothing.
    members: frozenset[int]
    # Why each task that is not in `answering` gave no answer.
    faults: Mapping[int, str] = field(default_factory=dict)
    # Followers that should go after the other followers.
    late: frozenset[int] = frozenset()

    @property
    def last(self) -> list[int]:
        return [] if self.leader is None else [self.leader]

    def why_silent(self, indexes: Collection[int]) -> str:
        """The first of these tasks' faults, to end a sentence with. Empty if they have none."""
        index = min(self.faults.keys() & indexes, default=None)
        return "" if index is None else f" (task {index}: {self.faults[index]})"


@dataclass(frozen=True)
class Turn:
    operations: tuple[Operation, ...]
    reason: str


class Unsafe(Exception):
    """A change of membership must wait. The message says why."""


def majority(members: int) -> int:
    return members // 2 + 1


def leaves(operation: Operation) -> bool:
    return operation.kind == "stop" and operation.cause == "scale"


def changes_membership(operation: Operation) -> bool:
    return operation.kind in ("start", "move") or leaves(operation)


def next_turn(request: Request, view: View) -> Turn:
    """Returns the operations that may run now. A membership change always runs alone."""
    broken = set(request.unhealthy) - view.serving
    if view.leader is None:
        return _without_leader(request, view, broken)

    repairs = [op for op in request.pending if op.task in broken and op.kind != "start"]
    if in_place := tuple(op for op in repairs if not changes_membership(op)):
        return Turn(in_place, f"repairing {name_tasks(op.task for op in in_place)} first")
    if repairs:
        # Finish replacing one member before starting on the next.
        first = min(repairs, key=lambda op: (op.task in view.members, op.task))
        return Turn((first,), f"task {first.task} is down and goes first")

    followers = [op for op in request.pending if op.task != view.leader]
    reason = None
    for operation in sorted(followers or request.pending, key=lambda op: _urgency(op, view)):
        obstacle = _obstacle(request, view, operation)
        if obstacle is None:
            if operation.task == view.leader:
                return Turn((operation,), f"task {operation.task} leads, and goes last")
            order = f"task {operation.task} now, the leader (task {view.leader}) last"
            return Turn((operation,), f"one member at a time: {order}")
        reason = reason or obstacle
    return Turn((), reason or "nothing is pending")


def _urgency(operation: Operation, view: View) -> tuple[float, bool, bool, int]:
    deadline = operation.deadline.timestamp() if operation.deadline else float("inf")
    # A membership change restarts every member. Do it first, so that they restart only once.
    order = -operation.task if leaves(operation) else operation.task
    return deadline, not changes_membership(operation), operation.task in view.late, order


def _obstacle(request: Request, view: View, operation: Operation) -> str | None:
    others = view.members - {operation.task}
    if silent := others - view.serving:
        return f"waiting for {name_tasks(silent)} to rejoin the cluster{view.why_silent(silent)}"
    if behind := others - view.caught_up:
        return f"waiting for {name_tasks(behind)} to catch up with the leader"
    unhealthy = others.intersection(request.unhealthy)
    if operation.task in request.unhealthy and operation.kind != "start":
        # A misconfigured health check fails on every member. The rollout that fixes it must not be
        # blocked.
        unhealthy -= {op.task for op in request.pending}
    elif request.budget < 1 and operation.kind != "start" and not leaves(operation):
        unhealthy = unhealthy or frozenset(request.unhealthy)
        if not unhealthy:
            return "the job's max_unavailable lets no member go down"
    if unhealthy:
        return f"waiting for {name_tasks(unhealthy)} to be healthy"
    starts_empty = operation.kind == "move" and not operation.keeps_data
    if starts_empty and not others and operation.cause != "restart":
        return f"task {operation.task} is the only member: moving it would lose the data"
    return None


def _without_leader(request: Request, view: View, broken: set[int]) -> Turn:
    everyone = {task.index for task in request.tasks}
    in_place = [op for op in request.pending if not changes_membership(op)]
    if dead := tuple(op for op in in_place if op.task in broken - view.answering):
        return Turn(dead, f"there is no quorum: repairing {name_tasks(op.task for op in dead)}")
    # Members that run but cannot elect a leader may need a restart with new settings.
    under_way = broken - {op.task for op in request.pending}
    for operation in in_place:
        stuck = operation.task in broken or (everyone <= view.answering and not under_way)
        if operation.kind == "restart" and stuck:
            return Turn((operation,), f"there is no leader: restarting task {operation.task}")
    for operation in request.pending:
        if operation.kind == "move" and everyone == broken == {operation.task}:
            return Turn((operation,), "the only member is down, and starts again empty")
    silent = everyone - view.answering
    if not silent:
        return Turn((), "waiting for the members to elect a leader")
    # The leader may be among the tasks that did not answer.
    unheard = f"no answer from {name_tasks(silent)}{view.why_silent(silent)}"
    return Turn((), f"cannot find the leader: {unheard}")


def successor(request: Request, view: View) -> int | None:
    """The follower least likely to be stopped soon, so that leadership changes only once."""
    waiting = {op.task for op in request.pending}
    noticed = {index for notice in request.notices for index in notice.tasks}
    fit = view.caught_up - {view.leader, *request.unhealthy}
    ranked = sorted(
        (task.index in waiting, -task.revision, task.index in noticed, task.index)
        for task in request.tasks
        if task.index in fit
    )
    return ranked[0][-1] if ranked else None
