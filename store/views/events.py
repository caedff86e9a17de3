"""The event log."""

from ...schemas.access import Caller
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.events import EventView
from ..db import Transaction
from ..db.paging import Page, Where, select_page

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
    oldest_first: bool = False,
    after: int | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[EventView]:
    """The kind `rollout` also finds `rollout.failed`. `text` is sought in message and author."""
    caller.require_reader(entitlement)
    where = Where().given(_VISIBLE, caller.entitlement).given("entitlement = {}", entitlement)
    where.given("job = {}", job).given("host = {}", host)
    where.given("starts_with(kind || '.', {} || '.')", kind)
    where.containing("message || ' ' || author", text)
    where.when(not (entitlement or caller.entitlement), "NOT data ? 'copy'")
    where.given("id > {}" if oldest_first else "id < {}", after)
    query, order = "SELECT * FROM events", "id" if oldest_first else "id DESC"
    return select_page(tx, EventView, query, where, order, limit, lambda event: event.id)
