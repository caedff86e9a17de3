"""Tasks that the database has no record of."""

from ...schemas.access import Caller
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.recovery import StrayView
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..shard.strays import OBSTACLE

_ORDER = "format('%%s/%%10s/%%19s/%%s', job, index, generation, host) COLLATE \"C\""


def list_strays(
    tx: Transaction,
    caller: Caller,
    *,
    job: str | None = None,
    host: str | None = None,
    after: str | None = None,
    limit: int | None = DEFAULT_PAGE,
) -> Page[StrayView]:
    caller.require_reader()
    where = Where().given("job = {}", job).given("host = {}", host)
    where.given("entitlement = {}", caller.entitlement).given(f"{_ORDER} > {{}}", after)
    query = f"""SELECT job, index, generation, host, entitlement, state, healthy, pid, found_at,
        coalesce(nullif({OBSTACLE}, ''), 'waits to be adopted or stopped') AS note FROM strays s"""
    return select_page(
        tx,
        StrayView,
        query,
        where,
        _ORDER,
        limit,
        lambda s: f"{s.job}/{s.index:10}/{s.generation:19}/{s.host}",
    )
