"""Maintenances. What they wait for names jobs, so a team's token is not told that."""

from collections.abc import Sequence

from ...planning.maintenance import OVER, Turn
from ...schemas.access import Caller
from ...schemas.settings import Settings
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.maintenance import HostTurn, MaintenanceStatus, MaintenanceView
from ..db.database import Transaction
from ..db.paging import Page, Where, select, select_page
from ..maintenance import record, sight
from ..recovery import holding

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
    held = holding.why_fleet_is_held(tx)
    for each in views:
        if caller.entitlement:
            each.reason = ""
        elif held and each.ended_at is None:
            each.reason = held


def maintenance_status(
    tx: Transaction, caller: Caller, name: str, settings: Settings
) -> MaintenanceStatus:
    caller.require_reader()
    rules = record.rules_of(tx, record.require(tx, name), settings)
    query = f"SELECT {_COLUMNS}, spec, '[]'::json AS hosts FROM maintenances WHERE name = %(name)s"
    (status,) = select(tx, MaintenanceStatus, query, name=name)
    status.hosts = select(
        tx,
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
    elif waiting := [turn for turn in status.hosts if turn.state == "waiting"]:
        sights, _ = sight.survey(tx, [Turn(turn.host) for turn in waiting], rules)
        for turn in waiting:
            turn.reason = sights[turn.host].blocker or "waits for its turn"
    return status
