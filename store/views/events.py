"""The event log."""

from collections.abc import Sequence

from ...schemas.access import Caller
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.events import EventView
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..directory import homes
from ..directory.entitlements import team_since

# A team sees its own events, and those of the fleet.
_VISIBLE = (
    "entitlement = {} OR (entitlement IS NULL AND job IS NULL AND NOT starts_with(kind, 'token.'))"
)


def list_events(
    tx: Transaction,
    caller: Caller,
    *,
    job: str | None = None,
    host: str | None = None,
    entitlement: str | None = None,
    kind: str | None = None,
    text: str | None = None,
    since: float | None = None,
    oldest_first: bool = False,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[EventView]:
    """The kind `rollout` also finds `rollout.failed`. `text` is sought in message and author."""
    caller.require_reader(entitlement)
    where = Where().given(_VISIBLE, caller.entitlement).given("entitlement = {}", entitlement)
    if caller.entitlement:
        where.given("entitlement IS NULL OR at >= {}", team_since(tx, caller))
    where.given("at >= {}", since).given("job = {}", job).given("host = {}", host)
    where.given("starts_with(kind || '.', {} || '.')", kind)
    where.containing("message || ' ' || author", text)
    where.when(not (entitlement or caller.entitlement), "NOT data ? 'copy'")
    where.given("id > {}" if oldest_first else "id < {}", after)
    query, order = "SELECT * FROM events", "id" if oldest_first else "id DESC"
    return select_page(tx, EventView, query, where, order, limit, lambda event: event.id)


def without_page(tx: Transaction, caller: Caller, events: Sequence[EventView]) -> set[int]:
    """The ids of the events whose job or entitlement is gone, or is no longer the caller's."""
    since: dict[tuple[str, str | None], float] = {}
    query = "SELECT name, entitlement, created_at FROM jobs WHERE name = ANY(%(names)s)"
    for home, jobs in homes.of_reachable_jobs(tx, {each.job for each in events if each.job}):
        for name, entitlement, at in home.tuples(
            f"{query} AND revision > 0 AND NOT gone", names=jobs
        ):
            since |= {("job", name): at} if caller.may_read(entitlement) else {}
    query = "SELECT name, created_at FROM entitlements WHERE name = ANY(%(names)s)"
    teams = list({each.entitlement for each in events if each.entitlement})
    since |= {("entitlement", name): at for name, at in tx.tuples(query, names=teams)}

    def has_page(event: EventView) -> bool:
        subject = ("job", event.job) if event.job else ("entitlement", event.entitlement)
        return event.at.timestamp() >= since.get(subject, float("inf"))

    return {each.id for each in events if not has_page(each)}
