"""What is happening and what waits: across the region, and within one job."""

from datetime import datetime

from ..base import Message


class JobTotals(Message):
    """Totals of the jobs in one state."""

    state: str
    jobs: int
    tasks: int
    healthy: int


class Work(Message):
    # job, maintenance, or loan (with the borrower's name).
    kind: str
    name: str
    state: str
    reason: str
    since: datetime
    done: int = 0
    total: int = 0
    # The total number of items, of which the list may show only some.
    of: int


class GridCell(Message):
    """A task, or in a large job the tasks of one revision in a range of indexes."""

    revision: int
    first: int
    last: int
    # The number of tasks in each state. A running task counts as `healthy` or `unhealthy`.
    states: dict[str, int]
    # The kind of operation that is open on it, if any.
    operation: str | None


class SpreadRow(Message):
    datacenter: str
    tasks: int
    power_domains: int
    racks: int
    hosts: int
    most_in_a_rack: int


class OperationGroup(Message):
    """Open operations that differ only in their task."""

    kind: str
    cause: str
    state: str
    reason: str
    count: int
    # The first few.
    tasks: list[int]
    since: datetime
    deadline: datetime | None
    approvable: bool
