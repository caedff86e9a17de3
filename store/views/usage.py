"""The tasks whose usage a caller may see. The usage itself is in the brokers' memory."""

from typing import NamedTuple

from ...schemas.access import Caller
from ...schemas.job import JobSpec
from ...schemas.views.usage import TaskUsageView
from ..db import Transaction
from ..db.paging import Page, Where
from ..directory import homes
from ..shard.jobs import require_revision
from .tasks import list_tasks


class PlacedTask(NamedTuple):
    entitlement: str
    job: str
    task: int
    host: str


def unmeasured_tasks(
    tx: Transaction, caller: Caller, name: str, *, after: int | None, limit: int
) -> Page[TaskUsageView]:
    tx = homes.of_job(tx, name)
    page = list_tasks(tx, caller, name, after=after, limit=limit)
    specs = {
        number: JobSpec.model_validate(require_revision(tx, name, number).spec)
        for number in {task.revision for task in page.items if task.revision}
    }
    views = [
        TaskUsageView(
            **task.model_dump(include={"index", "host", "state", "restarts"}),
            cpu_requested=specs[task.revision].cpu_milli / 1000 if task.revision else 0,
            memory_requested=specs[task.revision].memory if task.revision else 0,
        )
        for task in page.items
    ]
    return Page(views, page.next)


def placed_tasks(tx: Transaction, caller: Caller, prefix: str, limit: int) -> list[PlacedTask]:
    """Of the jobs whose names begin with `prefix`, in order of job and index."""
    caller.require_reader()
    where = Where("NOT j.gone", "t.attached", "t.host IS NOT NULL")
    where.given("j.entitlement = {}", caller.entitlement)
    where.given("starts_with(j.name, {})", prefix or None)
    query = (
        "SELECT j.entitlement, j.name, t.index, t.host FROM jobs j JOIN tasks t ON t.job = j.name "
        f"WHERE {where} ORDER BY t.job, t.index LIMIT {limit:d}"
    )
    # While an entitlement is being moved, two stores have its tasks.
    found = {
        PlacedTask(*row)
        for store in tx.each_store()
        for row in store.tuples(query, **where.parameters)
    }
    return sorted(found, key=lambda each: (each.job, each.task))[:limit]
