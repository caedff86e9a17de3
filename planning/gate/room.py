"""Which operations need the allocator, and what its answer does to them."""

from collections import Counter
from collections.abc import Collection, Mapping

from ...schemas.features import VOLUME_BACKUP, VOLUME_COPY
from ...schemas.job import JobSpec
from ..accounts import EntitlementAccount
from ..allocator.model import Demand, Shape
from ..records import Host, Operation, Placement, Revision
from .approval import costs_budget
from .fit import why_unsuited
from .rollout import canary_allowance
from .state import ROLLING, JobState
from .surge import goes_alone

# How many destinations one job may reserve for moves that are not approved yet.
MOVE_WINDOW = 200
_RETRY = 1.0


def needs_destination(state: JobState, op: Operation) -> bool:
    return op.kind not in ("stop", "reload") and goes_alone(state, op)


def is_paused(state: JobState, op: Operation) -> bool:
    return state.job.paused and op.cause in ROLLING and op.kind != "start"


def starved(state: JobState) -> list[Operation]:
    """The operations for which the allocator has found no room."""
    return [op for op in state.pending() if op.no_room and op.to_host is None]


def refused_at(state: JobState) -> float | None:
    """Room that has appeared since this time may not have been offered to the job."""
    return min((op.retry_at - _RETRY for op in starved(state)), default=None)


def giving_way(state: JobState) -> set[int]:
    """Moves that wait for the budget. They must leave room for the tasks that are down."""
    unplaced = {op.index for op in starved(state) if not op.only_host}
    down = state.down() if unplaced else []
    if unplaced.isdisjoint(down):
        return set()
    return {
        op.index
        for op in state.pending()
        if op.kind == "move"
        and op.deadline is None
        and costs_budget(state, op)
        and len(down) >= state.max_unavailable
    }


def check_destinations(state: JobState) -> None:
    """Drops reservations that are no longer usable, and reuses a task's placement if it fits."""
    give_way = giving_way(state)
    for op in state.pending():
        task, revision = state.tasks[op.index], state.revisions[op.revision]
        if op.blocked or not needs_destination(state, op):
            op.to_host = None
        elif op.index in give_way:
            op.to_host, op.fetched, op.no_room = None, False, ""
        elif op.to_host and op.to_host != task.host:
            host = state.hosts[op.to_host]
            taken = not task.home and host.pool != state.pools[revision.spec.entitlement]
            if host.closed or taken or host.lacks_for(revision) or _no_longer_fits(state, op, host):
                op.to_host, op.fetched, op.ready_since = None, False, None
        elif op.only_host and op.only_host == task.host:
            placement = state.placement_of(task)
            fits = placement is not None and placement.shape == revision.shape
            fits = fits and not state.hosts[task.host].lacks_for(revision)
            op.to_host = task.host if fits and _has_its_gpus(state, placement) else None


def _has_its_gpus(state: JobState, placement: Placement | None) -> bool:
    return not placement or all(gpu < state.hosts[placement.host].gpus for gpu in placement.gpus)


def _no_longer_fits(state: JobState, op: Operation, host: Host) -> bool:
    """The destination has changed since it was reserved."""
    spec = state.revisions[op.revision].spec
    return (
        (state.job.name, op.index) in host.excess
        or not _has_its_gpus(state, state.placements.get((op.index, host.name)))
        or bool(why_unsuited(host, spec) and why_unsuited(host, state.spec))
    )


def wanting_room(state: JobState) -> list[Operation]:
    """The operations for the allocator to try now, most pressing first."""
    pending = state.pending()
    canary_is_full, give_way = canary_allowance(state) == 0, giving_way(state)
    wanting = [
        op
        for op in pending
        if op.to_host is None
        and not op.blocked
        and op.index not in give_way
        and needs_destination(state, op)
        and not is_paused(state, op)
        and not (canary_is_full and op.cause == "rollout" and op.kind != "start")
    ]
    if state.spec.gang and any(state.is_live(task) for task in state.tasks.values()):
        return []
    window = MOVE_WINDOW - sum(op.kind == "move" and op.to_host is not None for op in pending)
    due = []
    for op in sorted(
        wanting, key=lambda op: (op.cause != "failure", op.cause in ROLLING, op.index)
    ):
        not_before = state.tasks[op.index].not_before
        if not_before > state.now:
            state.check_within(not_before - state.now)
        elif op.retry_at <= state.now and (op.kind != "move" or window > 0):
            window -= op.kind == "move"
            due.append(op)
    return due


def demand_for(
    state: JobState,
    revision: Revision,
    operations: list[Operation],
    pool: EntitlementAccount,
    refused: Mapping[str, Collection[str]],
    failing: Collection[str],
    huge_pages: int,
) -> Demand:
    spec, rules = revision.spec, state.spec.placement
    staying: Counter[str] = Counter()
    leaving: Counter[str] = Counter()
    for (index, host), placement in state.placements.items():
        task, op = state.tasks[index], state.operations.get(index)
        outgoing = task.role not in ("regular", "spare") or (
            op is not None
            and host == task.host
            and op.to_host != host
            and (op.kind == "move" or op.start_first or op.surge_index is not None)
        )
        if placement.shape or (task.role == "regular" and host == task.host):
            (leaving if outgoing else staying)[host] += 1
    only_host = operations[0].only_host
    full = [work.to_host or "" for op in operations for work in state.failed_moves(op.index)]
    return Demand(
        shape=shape_of(spec),
        count=len(operations),
        pool=pool.spec.name,
        claimable=pool.claimable,
        opportunistic=pool.spec.opportunistic,
        profile=pool.spec.profile,
        huge_pages=huge_pages,
        driver=spec.driver,
        features=revision.features | _features_for_volumes(state, operations),
        require=pool.spec.require | rules.require,
        prefer=rules.prefer,
        spread=rules.spread,
        max_per_host=1 if spec.fixed_ports else rules.max_per_host,
        max_per_rack=rules.max_per_rack,
        gang=all_or_nothing(state, operations[0]),
        staying=staying,
        leaving=leaving,
        refused=refused,
        failing={*failing, *full, *(op.from_host for op in operations if op.from_host)},
        only=[only_host] if only_host else None,
    )


def _features_for_volumes(state: JobState, operations: list[Operation]) -> set[str]:
    """The revision that a task moves with may be older than the job's `copy_on_move`."""
    asked = (state.requested_work(state.tasks[op.index]) for op in operations)
    features = {VOLUME_BACKUP for work in asked if work and work.kind == "restore"}
    return features | ({VOLUME_COPY} if state.spec.copies_on_move else set())


def shape_of(spec: JobSpec) -> Shape:
    resources = spec.resources
    return Shape(
        spec.cpu_milli,
        spec.memory,
        spec.disk,
        resources.gpu_milli,
        tuple(resources.gpu_models),
    )


def all_or_nothing(state: JobState, op: Operation) -> bool:
    if op.kind != "start" or op.gated or state.spec.type == "system":
        return False
    lists_tasks = state.revisions[op.revision].references.lists_tasks
    return state.spec.gang or (lists_tasks and not state.tasks[op.index].has_run)


def present_placement(state: JobState, op: Operation, host: str) -> Placement:
    """The slot's placement on that host, or an empty one."""
    present = state.placements.get((op.index, host))
    if present:
        return present
    revision, source = state.revisions[op.revision], state.placement_of(state.tasks[op.index])
    return Placement(
        op.index,
        host,
        revision.spec.entitlement,
        tenant=revision.spec.type != "system",
        charged=not is_prepaid(revision, source) and not revision.spec.placement.whole_fleet,
    )


def is_prepaid(revision: Revision, source: Placement | None) -> bool:
    """A move stops its task before it starts it, so the quota need cover only one of the two."""
    return (
        source is not None
        and source.shape == revision.shape
        and source.entitlement == revision.spec.entitlement
    )


def grant(state: JobState, op: Operation, placement: Placement) -> None:
    # A placement on another host may name an old copy, which must never be used again.
    is_own = placement.volume_id and placement.host == state.tasks[op.index].host
    if state.revisions[op.revision].spec.volumes and not is_own:
        placement.volume_id = state.next_generation()
    state.placements[op.index, placement.host] = placement
    op.to_host, op.no_room, op.fetched, op.retry_at = placement.host, "", False, 0


def refuse(state: JobState, op: Operation, reason: str) -> None:
    task = state.tasks[op.index]
    if op.cause == "rebalance" and task.role == "regular":
        task.request = None
    if op.kind == "start":
        op.retry_at = state.now + _RETRY
    else:
        # A second choice, if there is one, is tried at once; then the first again, after a pause.
        op.retry_at = state.now + _RETRY if op.no_room else 0
        op.fallback = not op.fallback
    op.no_room = reason
