"""Finds room for a job's operations: the allocator proposes, and the books have the last word."""

from collections.abc import Collection, Mapping
from typing import Protocol

from .accounts import DoesNotFit, EntitlementAccount
from .allocator import Allocation, Demand, explain
from .gate import room
from .gate.records import Operation, Placement, Revision
from .gate.state import JobState

# A conflict means that another job got to a host first. Each try excludes those hosts.
_TRIES = 8


class Books(Protocol):
    """The locked truth: rows of PostgreSQL in the product, plain objects in a simulation."""

    def entitlement(self, name: str) -> EntitlementAccount: ...

    def propose(self, demand: Demand, *, is_new_work: bool) -> Allocation: ...

    def open(self, hosts: Collection[str], *, ports: bool, wait: bool) -> None:
        """Locks the hosts that are about to be reserved on."""

    def reserve(
        self, revision: Revision, present: Placement, *, is_new: bool, gpus: tuple[int, ...] = ()
    ) -> Placement: ...

    def ruled_out(self, revision: Revision) -> Mapping[str, Collection[str]]:
        """Hosts that cannot take the revision for a reason that the allocator does not know."""

    def avoided(self) -> Collection[str]:
        """Hosts that keep failing the job, or are about to be drained."""


class PartlyPlaced(Exception):
    """A gang lost a host to another job half-way. The transaction must be rolled back."""


def reserve_room(state: JobState, books: Books) -> int:
    """Returns the number of operations that got a destination."""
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
    _reserve_in_place(state, books, in_place)
    for (number, _, prepaid, _), operations in groups.items():
        _place(state, books, state.revisions[number], operations, prepaid=prepaid)
    return sum(op.to_host is not None for op in wanting)


def _reserve(
    state: JobState, books: Books, op: Operation, host: str, gpus: tuple[int, ...] = ()
) -> None:
    present = room.present_placement(state, op, host)
    is_new = (op.index, host) not in state.placements
    room.grant(
        state, op, books.reserve(state.revisions[op.revision], present, is_new=is_new, gpus=gpus)
    )


def _uses_ports(state: JobState) -> bool:
    return any(revision.spec.ports for revision in state.revisions.values())


def _reserve_in_place(state: JobState, books: Books, operations: list[Operation]) -> None:
    books.open(
        {op.only_host for op in operations if op.only_host}, ports=_uses_ports(state), wait=True
    )
    for op in operations:
        assert op.only_host is not None
        try:
            _reserve(state, books, op, op.only_host)
        except DoesNotFit as refusal:
            room.refuse(state, op, str(refusal))


def _place(
    state: JobState, books: Books, revision: Revision, operations: list[Operation], *, prepaid: bool
) -> None:
    entitlement = books.entitlement(revision.spec.entitlement)
    pool = books.entitlement(entitlement.pool)
    if not prepaid:
        operations = _within_quota(state, entitlement, revision, operations)
    refused = dict(books.ruled_out(revision))
    failing, contested = books.avoided(), set[str]()
    reason = "its hosts were taken by other jobs at the same moment"
    for attempt in range(_TRIES):
        if not operations:
            return
        demand = room.demand_for(state, revision, operations, pool, refused, failing)
        is_new_work = attempt == 0 and not operations[0].no_room
        allocation = books.propose(demand, is_new_work=is_new_work)
        chosen = {choice.host for choice in allocation.choices}
        books.open(chosen, ports=_uses_ports(state), wait=attempt == _TRIES - 1)
        conflicts = _book(state, books, operations, allocation)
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


def _within_quota(
    state: JobState,
    entitlement: EntitlementAccount,
    revision: Revision,
    operations: list[Operation],
) -> list[Operation]:
    cpu, memory = revision.spec.resources.cpu_milli, revision.spec.resources.memory
    wanted = len(operations)
    allowed = entitlement.tasks_that_fit(cpu, memory, wanted)
    if allowed < wanted and room.all_or_nothing(state, operations[0]):
        allowed = 0
    for op in operations[allowed:]:
        room.refuse(state, op, entitlement.shortfall(cpu * wanted, memory * wanted))
    return operations[:allowed]


def _book(
    state: JobState, books: Books, operations: list[Operation], allocation: Allocation
) -> set[str]:
    """Returns the hosts on which the allocator's picture was out of date."""
    conflicts = set()
    for op, choice in zip(operations, allocation.choices, strict=False):
        if choice.host == op.from_host and op.cause != "restart":
            # Only `tw job replace` may move a task onto its own host.
            conflicts.add(choice.host)
            continue
        try:
            _reserve(state, books, op, choice.host, choice.gpus)
        except DoesNotFit:
            conflicts.add(choice.host)
    return conflicts
