"""Tasks that the database has no record of."""

import re

from ...schemas.access import Caller
from ...schemas.errors import BadInput
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.recovery import StrayView
from ..db import Transaction
from ..db.paging import Page, Where, merge_pages, select_page
from ..directory import homes
from ..shard.strays import OBSTACLE, key_of

_ORDER = "job, index, generation, host"
_AFTER = f"""({_ORDER}) > (split_part({{}}, '/', 1), split_part({{}}, '/', 2)::bigint,
    split_part({{}}, '/', 3)::bigint, split_part({{}}, '/', 4))"""
_CURSOR = re.compile(r"[^/]+/ *\d{1,10}/ *\d{1,18}/[^/]+", re.ASCII)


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
    if after is not None and not _CURSOR.fullmatch(after):
        raise BadInput("`after` must be the cursor that came with the page before")
    where = Where().given("job = {}", job).given("host = {}", host)
    where.given("entitlement = {}", caller.entitlement).given(_AFTER, after)
    query = f"""SELECT job, index, generation, host, entitlement, state, healthy, pid, found_at,
        coalesce(nullif({OBSTACLE}, ''), 'waits to be adopted or stopped') AS note FROM strays s"""
    pages = [
        select_page(each, StrayView, query, where, _ORDER, limit, _cursor)
        for each in tx.each_store(homes.stores_on(tx, [host]) if host else None)
    ]
    return merge_pages(tx, pages, key_of, limit)


def _cursor(stray: StrayView) -> str:
    return "/".join(map(str, key_of(stray)))
