"""Finds room for a job's operations: the allocator proposes, and the locked accounts decide."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from . import lending
from .accounts import DoesNotFit, EntitlementAccount
from .allocator import Allocation, Demand, Fleet, Host, allocate, explain
from .allocator.rules import OTHERS
from .booking import Reservations
from .diff import name_some
from .gate import room
from .gate.changes import JobChanges
from .gate.state import JobState
from .profiles import Failures
from .records import Operation, Revision

# A conflict means that another job got to a host first. Each try excludes those hosts.
_TRIES = 8


@dataclass(frozen=True)
class LentHost:
    loan: lending.Loan
    owner: str | None
    # The CPU, memory and disk of the tasks that run on every host, and so stay after a recall.
    stays: Sequence[int | None] = (0, 0, 0)


class Placer(Reservations):
    """`Reservations`, plus the other reads and writes that placing needs."""

    @abstractmethod
    def fleet(self) -> AbstractContextManager[Fleet]:
        """The allocator's view of the hosts, with what has been booked so far."""

    @abstractmethod
    def ruled_out(self, revision: Revision, *, borrows: bool) -> Mapping[str, Collection[str]]:
        """Hosts that cannot take the revision, by a reason that the allocator does not know."""

    @abstractmethod
    def avoided(self, pool: str) -> Collection[str]:
        """Hosts that keep failing the job, or are about to be drained."""

    @abstractmethod
    def failures_of(self, profile: str) -> Failures: ...

    @abstractmethod
    def not_set_up(self, pool: str) -> Collection[str]:
        """The pool's hosts that would have to be given its profile before a task could start."""

    @abstractmethod
    def lent_hosts(self, demand: Demand) -> list[LentHost]:
        """Those that the pool has lent or is getting back, and some that the free pool has lent."""

    @abstractmethod
    def unused_hosts(self, pool: str) -> list[str]:
        """The hosts that the pool owns and does not use, the least useful first."""

    @abstractmethod
    def recall(self, wanted: Sequence[lending.Loan], how: lending.Recall) -> None: ...

    def widen(self) -> bool:
        """Adds unused hosts to the fleet, if it has only a sample. Returns whether it did."""
        return False

    def hosts_elsewhere(self) -> int:
        """How many hosts are missing from the fleet because other shards' pools own them."""
        return 0

    def observe(self, fleet: Fleet, demand: Demand) -> None:
        fleet.observe(demand.shape, demand.count)


class PartlyPlaced(Exception):
    """A gang lost a host to another job half-way. The transaction must be rolled back."""


def reserve_room(before: JobState, placer: Placer) -> JobChanges:
    state = before.draft()
    placer.lock_entitlements(state.pools)
    wanting = room.wanting_room(state)
    in_place: list[Operation] = []
    groups: dict[tuple[int, str | None, bool, bool], list[Operation]] = {}
    for op in wanting:
        task, revision = state.tasks[op.index], state.revisions[op.revision]
        if op.only_host and op.only_host in (task.host, task.home):
            in_place.append(op)
        else:
            prepaid = room.is_prepaid(revision, state.placement_of(task))
            key = (op.revision, op.only_host, prepaid, room.all_or_nothing(state, op))
            groups.setdefault(key, []).append(op)
    _reserve_in_place(state, placer, in_place)
    for (number, _, prepaid, _), operations in groups.items():
        _place(state, placer, state.revisions[number], operations, prepaid=prepaid)
    return JobChanges(before, state)


def retry_refused(before: JobState, placer: Placer) -> JobChanges | None:
    """Like `reserve_room`, but returns None if the job is refused just as it was before."""
    due = before.draft()
    for op in room.starved(due):
        op.retry_at = 0
    changes = JobChanges(before, reserve_room(due, placer).after)
    outcomes = ((_outcome(old), _outcome(new)) for old, new in changes.operations)
    differs = changes.tasks or changes.placements or any(old != new for old, new in outcomes)
    return changes if differs else None


def _outcome(op: Operation | None) -> Operation | None:
    # The counts in a refusal change with every task that starts or stops in the fleet.
    return op and replace(op, retry_at=0, no_room=re.sub("[0-9.]+", "", op.no_room))


def _reserve(
    state: JobState, placer: Placer, op: Operation, host: str, gpus: tuple[int, ...] = ()
) -> None:
    present = room.present_placement(state, op, host)
    is_new = (op.index, host) not in state.placements
    room.grant(
        state, op, placer.reserve(state.revisions[op.revision], present, is_new=is_new, gpus=gpus)
    )


def _uses_ports(state: JobState) -> bool:
    return any(revision.spec.ports for revision in state.revisions.values())


def _reserve_in_place(state: JobState, placer: Placer, operations: list[Operation]) -> None:
    placer.lock_hosts(
        {op.only_host for op in operations if op.only_host}, ports=_uses_ports(state), wait=True
    )
    for op in operations:
        assert op.only_host is not None
        if feature := state.hosts[op.only_host].lacks_for(state.revisions[op.revision]):
            room.refuse(state, op, f"{op.only_host} lacks {feature}")
            continue
        try:
            _reserve(state, placer, op, op.only_host)
        except DoesNotFit as refusal:
            room.refuse(state, op, str(refusal))


def _place(
    state: JobState,
    placer: Placer,
    revision: Revision,
    operations: list[Operation],
    *,
    prepaid: bool,
) -> None:
    entitlement = placer.entitlement(revision.spec.entitlement)
    pool = placer.entitlement(entitlement.pool)
    if not prepaid:
        operations = _within_quota(state, entitlement, revision, operations)
    refused = dict(placer.ruled_out(revision, borrows=pool.spec.opportunistic))
    failing, contested = placer.avoided(pool.spec.name), set[str]()
    huge_pages = placer.profile_of(pool.spec.name).huge_pages
    reason = "its hosts were taken by other jobs at the same moment"
    for attempt in range(_TRIES):
        if not operations:
            return
        demand = room.demand_for(state, revision, operations, pool, refused, failing, huge_pages)
        is_new_work = attempt == 0 and not operations[0].no_room
        allocation = _propose(placer, state.job.name, demand, is_new_work=is_new_work)
        chosen = {choice.host for choice in allocation.choices}
        placer.lock_hosts(chosen, ports=_uses_ports(state), wait=attempt == _TRIES - 1)
        conflicts = _book(state, placer, operations, allocation)
        if conflicts and demand.gang:
            raise PartlyPlaced
        operations = [op for op in operations if op.to_host is None]
        if not conflicts:
            reason = explain(allocation, demand) if operations else ""
            break
        contested |= conflicts
        refused["being changed by another job"] = contested
    for op in operations:
        room.refuse(state, op, reason)


def _propose(placer: Placer, job: str, demand: Demand, *, is_new_work: bool) -> Allocation:
    failures = placer.failures_of(demand.profile) if demand.profile else Failures()
    latest = next(reversed(list(failures.hosts.items())), None)
    halted = failures.halted if demand.only is None else ""
    if latest and demand.only is None:
        why = f"profile {demand.profile} failed: {latest[1]}"
        demand = replace(demand, refused={**demand.refused, why: failures.hosts})
    if halted:
        refused = {**demand.refused, halted: placer.not_set_up(demand.pool)}
        demand = replace(demand, refused=refused, claimable=0)
    with placer.fleet() as fleet:
        if is_new_work:
            placer.observe(fleet, demand)
        allocation = allocate(fleet, demand)
    while _needs_more_hosts(allocation, demand) and placer.widen():
        with placer.fleet() as fleet:
            allocation = allocate(fleet, demand)
    if len(allocation.choices) == demand.count:
        return allocation
    if demand.only is None and (elsewhere := placer.hosts_elsewhere()):
        allocation.refusals[OTHERS] = allocation.refusals.get(OTHERS, 0) + elsewhere
    why = explain(allocation, demand)
    if demand.opportunistic:
        why = f"it runs only on lent hosts, and {why}"
    elif (
        demand.only is None
        and not halted
        and (coming := _recall_for_rest(placer, job, demand, allocation))
    ):
        why = f"waits for {name_some(coming, 3)} to come back from a loan"
    elif latest and latest[1] not in why:
        why += f"; profile {demand.profile} failed on {latest[0]}: {latest[1]}"
    return replace(allocation, note=halted or why)


def _needs_more_hosts(allocation: Allocation, demand: Demand) -> bool:
    may_claim = demand.claimable != 0 and not allocation.hosts_over_quota
    return len(allocation.choices) < demand.count and may_claim


def _recall_for_rest(placer: Placer, job: str, demand: Demand, allocation: Allocation) -> list[str]:
    """Recalls lent hosts for the tasks that found no room. Returns the hosts that they wait for."""
    lent = {each.loan.host: each for each in placer.lent_hosts(demand)}
    if not lent and not allocation.hosts_over_quota:
        return []
    with placer.fleet() as fleet:
        if demand.gang:
            allocation = allocate(fleet, replace(demand, gang=False))
        placed = Counter(choice.host for choice in allocation.choices)
        known = sorted({*placed, *demand.staying, *demand.leaving})
        around = [fleet.host(name) for name in known if name in fleet]
        emptied = [(each, _emptied(fleet.host(name), each, job)) for name, each in lent.items()]
    claims = sum(h.name in placed and h.user is None and h.lender is None for h in around)
    rest = replace(
        demand,
        count=demand.count - placed.total(),
        staying=Counter(demand.staying) + placed,
        claimable=None if demand.claimable is None else max(0, demand.claimable - claims),
    )
    tasks = lending.choose_recalls(
        rest,
        coming=[host for each, host in emptied if each.loan.recalled_at],
        own=[host for each, host in emptied if each.owner and not each.loan.recalled_at],
        free=[host for each, host in emptied if not each.owner],
        around=around,
    )
    if tasks:
        _recall(placer, job, demand, {name: (lent[name].loan, n) for name, n in tasks.items()})
    elif allocation.hosts_over_quota:
        # Release unused hosts that do not suit the job, so that the quota allows some that do.
        unused = [name for name in placer.unused_hosts(demand.pool) if name not in placed]
        unused = unused[: allocation.hosts_over_quota]
        placer.lock_hosts(unused, ports=True, wait=False)
        for name in filter(placer.hosts.__contains__, unused):
            placer.owners.disown(placer.hosts[name].ownership)
            placer.owners.signal_offers(demand.pool)
    return list(tasks)


def _emptied(host: Host, lent: LentHost, job: str) -> Host:
    """The host as it will be once its borrower has left, less the room promised to other jobs."""
    taken = [room for other, room in lent.loan.promised.items() if other != job]
    cpu, memory, disk = (sum(filter(None, each)) for each in zip(lent.stays, *taken, strict=True))
    gpus = [0] * len(host.gpus_used)
    return replace(
        host, cpu_used=cpu, memory_used=memory, disk_used=disk, gpus_used=gpus, closed=""
    )


def _recall(
    placer: Placer, job: str, demand: Demand, tasks: Mapping[str, tuple[lending.Loan, int]]
) -> None:
    # A host that another transaction has locked is left to the job's next try.
    placer.lock_hosts(tasks, ports=True, wait=False)
    loans, shape = [], demand.shape
    for name in sorted(tasks.keys() & placer.hosts.keys()):
        host, (loan, count) = placer.hosts[name].ownership, tasks[name]
        is_free = host.owner is None and host.lent_to and not placer.hosts[name].closed
        if is_free and placer.entitlement(demand.pool).claimable != 0:
            placer.owners.claim(host, demand.pool)
        if host.owner == demand.pool:
            promise = [count * each for each in (shape.cpu, shape.memory, shape.disk)]
            loans.append(replace(loan, promised={**loan.promised, job: promise}))
    # The borrower reads the reason too, so it does not name the job.
    placer.recall(loans, lending.Recall(f"{demand.pool} needs room"))


def _within_quota(
    state: JobState,
    entitlement: EntitlementAccount,
    revision: Revision,
    operations: list[Operation],
) -> list[Operation]:
    cpu, memory = revision.spec.cpu_milli, revision.spec.memory
    wanted = len(operations)
    allowed = entitlement.tasks_that_fit(cpu, memory, wanted)
    if allowed < wanted and room.all_or_nothing(state, operations[0]):
        allowed = 0
    for op in operations[allowed:]:
        room.refuse(state, op, entitlement.shortfall(cpu * wanted, memory * wanted))
    return operations[:allowed]


def _book(
    state: JobState, placer: Placer, operations: list[Operation], allocation: Allocation
) -> set[str]:
    """Returns the hosts on which the allocator's cache was out of date."""
    conflicts = set()
    for op, choice in zip(operations, allocation.choices, strict=False):
        if choice.host == op.from_host and op.cause != "restart":
            # Only `tw job replace` may move a task onto its own host.
            conflicts.add(choice.host)
            continue
        try:
            _reserve(state, placer, op, choice.host, choice.gpus)
        except DoesNotFit:
            conflicts.add(choice.host)
    return conflicts
