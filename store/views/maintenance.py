"""Maintenances. What they wait for names jobs, so a team's token is not told that."""

from collections.abc import Sequence

from ...planning.maintenance.model import OVER
from ...schemas.access import Caller
from ...schemas.settings import Settings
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
    # While it is held nothing looks at it, so what it last waited for is out of date.
    held = recovery.why_fleet_is_held(tx)
    for each in views:
        if caller.entitlement:
            each.reason = ""
        elif held and each.ended_at is None:
            each.reason = held


def maintenance_status(
    tx: Transaction, caller: Caller, name: str, settings: Settings
) -> MaintenanceStatus:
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
    if caller.entitlement:
        status.hosts = [turn.model_copy(update={"reason": ""}) for turn in status.hosts]
    else:
        for host in status.hosts:
            host.reason = host.reason or "waits for its turn" * (host.state == "waiting")
    return status
