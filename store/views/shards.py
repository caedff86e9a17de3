"""Shards, and moves between them."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.messages.shards import MoveView, ShardView
from ...schemas.views.common import DEFAULT_PAGE
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..directory.shards import ALIVE, LOAD
from .jobs import count_jobs

_SHARDS = f"""SELECT s.name, s.seen_at, s.seen_at > %(since)s AS alive, served.*, running.*,
    0 AS jobs
    FROM shards s,
    LATERAL (SELECT count(*) AS entitlements, coalesce(sum(e.hosts_used), 0) AS hosts,
        {LOAD} AS load FROM entitlements e WHERE e.shard = s.name) served,
    LATERAL (SELECT count(*) AS processes, coalesce(array_agg(DISTINCT version), '{{}}') AS versions
        FROM schedulers WHERE shard = s.name AND seen_at > %(since)s) running"""
_MOVE = """SELECT m.*, ARRAY(SELECT name FROM entitlements
        WHERE pool = m.entitlement AND name != pool ORDER BY name) AS sharers,
    CASE WHEN m.ended_at IS NOT NULL THEN ''
        WHEN (SELECT moving_to IS NOT NULL FROM entitlements WHERE name = m.entitlement)
            THEN 'its jobs are frozen while they are copied; both databases must be up'
        WHEN m.jobs_left = 0 THEN 'waits for a scheduler'
        ELSE 'waits for ' || m.jobs_left || ' job(s) to finish their calls on ' ||
            coalesce(m.source, 'the old shard') END AS waiting
    FROM shard_moves m WHERE m.entitlement = %(name)s"""


def list_shards(
    tx: Transaction, caller: Caller, *, after: str | None = None, limit: int = DEFAULT_PAGE
) -> Page[ShardView]:
    caller.require_reader()
    where = Where(since=tx.now - ALIVE).given("s.name > {}", after)
    page = select_page(tx, ShardView, _SHARDS, where, "s.name", limit, lambda shard: shard.name)
    for shard in page.items:
        served = tx.values("SELECT name FROM entitlements WHERE shard = %(name)s", name=shard.name)
        shard.jobs = count_jobs(tx, served).total()
    return page


def latest_move(tx: Transaction, caller: Caller, entitlement: str) -> MoveView:
    caller.require_reader(entitlement)
    for move in tx.select(MoveView, _MOVE, name=entitlement):
        return move
    raise NotFound(f"entitlement {entitlement} has never been moved")
