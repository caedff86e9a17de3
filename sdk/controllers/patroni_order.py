"""Decides which operation runs next in a PostgreSQL cluster under Patroni. No I/O.

The order is that of `quorum.py`, with the primary as the leader. In addition, the primary stops
only after a switchover, and no stop may leave commits waiting for a synchronous standby.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...schemas.taskcontrol import Operation, Request
from ..controller import name_tasks
from .quorum import View, next_turn, successor


@dataclass(frozen=True)
class Cluster:
    """What the members report, by task index. `view.late` has the synchronous standbys."""

    view: View
    # Each task's name in Patroni.
    names: Mapping[int, str] = field(default_factory=dict)
    # The members with Patroni's tags of these names.
    nofailover: frozenset[int] = frozenset()
    nosync: frozenset[int] = frozenset()
    synchronous: bool = False
    # Commits wait while there is no synchronous standby.
    strict: bool = False
    paused: bool = False


@dataclass(frozen=True)
class Step:
    operations: tuple[Operation, ...]
    reason: str
    # The task that must become the primary first. Nothing is approved until it has.
    switch_to: int | None = None


def next_step(request: Request, cluster: Cluster) -> Step:
    view = cluster.view
    turn = next_turn(request, view)
    broken = set(request.unhealthy) - view.serving
    if repairs := tuple(op for op in turn.operations if op.task in broken and op.kind != "start"):
        return Step(repairs, turn.reason)
    if view.leader is None:
        # A switchover or a failover may be under way, and a restart would disturb it.
        has_cause = view.members - view.answering and not turn.operations
        return Step((), turn.reason if has_cause else "waiting for Patroni to promote a primary")
    if not turn.operations:
        return Step((), turn.reason)
    (operation,) = turn.operations
    if operation.kind == "start" or operation.reload:
        return Step((operation,), turn.reason)
    if obstacle := _obstacle(cluster, operation):
        return Step((), obstacle)
    if operation.task != view.leader or view.members == {view.leader}:
        return Step((operation,), turn.reason)

    fit = view.caught_up - cluster.nofailover
    # Patroni promotes only a standby that is sure to have every acknowledged commit.
    fit &= view.late if cluster.synchronous else fit
    candidate = successor(request, replace(view, caught_up=fit))
    if candidate is not None:
        return Step((), f"switching the primary over to task {candidate}", candidate)
    wanted = "a synchronous standby" if cluster.synchronous else "a replica"
    return Step((), f"task {view.leader} is the primary, and needs {wanted} that may be promoted")


def _obstacle(cluster: Cluster, operation: Operation) -> str | None:
    view, index = cluster.view, operation.task
    if cluster.paused:
        return "Patroni is paused, and would not fail over: run `patronictl resume`"
    if operation.kind == "restart" and index in view.serving - view.caught_up:
        # A restart would only put it further behind. It may still be drained or replaced.
        return f"waiting for {name_tasks([index])} to catch up with the leader"
    standbys = view.caught_up - cluster.nosync - cluster.nofailover - {view.leader}
    # When the primary stops, one of the standbys has taken its place.
    left = len(standbys) - (index in standbys or index == view.leader)
    if cluster.strict and standbys and left < 1:
        return (
            f"without task {index} there would be no synchronous standby, and "
            "synchronous_mode_strict would block writes: add a member"
        )
    return None
