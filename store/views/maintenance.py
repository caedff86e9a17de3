"""Maintenances. Their reasons may name any job, so a team's token does not see them."""

from collections.abc import Sequence

from ...planning.maintenance.model import OVER
from ...schemas.access import Caller
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.maintenance import HostTurn, MaintenanceStatus, MaintenanceView
from ..broker import maintenances
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from ..directory import recovery

_COLUMNS = """name, state, reason, needs_person, drain, domain, author, starts_at, deadline,
    duration, ended_at, spec ->> 'impact' AS impact, spec ->> 'run' AS run,
    spec -> 'max_parallel' AS max_parallel, (SELECT json_object_agg(state, hosts) FROM (
        SELECT state, count(*) AS hosts FROM maintenance_hosts WHERE maintenance = name
        GROUP BY state) counted) AS counts"""


def list_maintenances(
    tx: Transaction,
    caller: Caller,
    *,
    open_only: bool = False,
    prefix: str | None = None,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[MaintenanceView]:
    caller.require_reader()
    where = Where().given("name > {}", after).given("starts_with(name, {})", prefix)
    where.when(open_only, "ended_at IS NULL")
    query = f"SELECT {_COLUMNS} FROM maintenances"
    page = select_page(tx, MaintenanceView, query, where, "name", limit, lambda each: each.name)
    _amend_reasons(tx, caller, page.items)
    return page


def _amend_reasons(tx: Transaction, caller: Caller, views: Sequence[MaintenanceView]) -> None:
    # No step runs during a recovery, so the stored reason is out of date.
    why = recovery.why_fleet_is_blocked(tx)
    for each in views:
        if caller.entitlement:
            each.reason = ""
        elif why and each.ended_at is None:
            each.reason = why


def maintenance_status(tx: Transaction, caller: Caller, name: str) -> MaintenanceStatus:
    caller.require_reader()
    maintenances.require(tx, name)
    query = f"SELECT {_COLUMNS}, spec, '[]'::json AS hosts FROM maintenances WHERE name = %(name)s"
    (status,) = tx.select(MaintenanceStatus, query, name=name)
    status.hosts = tx.select(
        HostTurn,
        "SELECT host, domain, state, since, reason FROM maintenance_hosts WHERE maintenance = "
        "%(name)s ORDER BY state = ANY(%(over)s), state = 'waiting', domain, host LIMIT %(most)s",
        name=name,
        over=list(OVER),
        most=DEFAULT_PAGE,
    )
    _amend_reasons(tx, caller, [status])
    for host in status.hosts:
        if caller.entitlement:
            host.reason = ""
        elif host.state == "waiting":
            host.reason = host.reason or "waits for its turn"
    return status
