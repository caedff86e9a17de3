"""Maintenances. Their reasons may name any job, so a team's token does not see them."""

from collections.abc import Sequence

from ...planning.maintenance.model import OVER
from ...schemas import names
from ...schemas.access import Caller
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.maintenance import HostTurn, MaintenanceStatus, MaintenanceView
from ..broker import maintenances
from ..db import Transaction
from ..db.paging import Page, Where, count_rows, select_page
from ..directory import recovery

# These three are for the maintenance `m`.
WAITS = "m.ended_at IS NULL AND m.state != 'scheduled' AND m.reason != ''"
TOTAL = "(SELECT count(*) FROM maintenance_hosts WHERE maintenance = m.name)"
DONE = """(SELECT count(*) FROM maintenance_hosts WHERE maintenance = m.name
    AND (state IN ('done', 'retired') OR (m.drain AND state = 'away')))"""

_COLUMNS = f"""{DONE} AS done,
    name, state, reason, needs_person, drain, domain, author, starts_at, deadline,
    duration, ended_at, spec ->> 'impact' AS impact, spec ->> 'run' AS run,
    spec -> 'max_parallel' AS max_parallel, (SELECT json_object_agg(state, hosts) FROM (
        SELECT state, count(*) AS hosts FROM maintenance_hosts WHERE maintenance = name
        GROUP BY state) counted) AS counts"""


def list_maintenances(
    tx: Transaction,
    caller: Caller,
    *,
    open_only: bool = False,
    waiting: bool = False,
    prefix: str | None = None,
    search: str | None = None,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
    count: bool = False,
) -> Page[MaintenanceView]:
    caller.require_reader()
    where = Where().given("starts_with(name, {})", prefix).containing("name", search)
    where.when(open_only, "ended_at IS NULL").when(waiting, WAITS)
    total = count_rows(tx, "SELECT FROM maintenances m", where) if count else None
    query, where = f"SELECT {_COLUMNS} FROM maintenances m", where.given("name > {}", after)
    page = select_page(tx, MaintenanceView, query, where, "name", limit, lambda m: m.name, total)
    _amend_reasons(tx, caller, page.items)
    return page


def _amend_reasons(tx: Transaction, caller: Caller, views: Sequence[MaintenanceView]) -> None:
    # No step runs during a recovery, so the stored reason is out of date.
    blocked = recovery.why_fleet_is_blocked(tx)
    query = (
        "SELECT split_part(key, '/', 1), fault FROM outbox WHERE fault != '' AND kind = ANY(%(of)s)"
    )
    faults = dict(tx.tuples(query, of=[names.MAINTENANCE, names.MAINTAIN_HOST]))
    for each in views:
        if caller.entitlement:
            each.reason = ""
        elif each.ended_at is None:
            each.reason = blocked or faults.get(each.name) or each.reason


def maintenance_status(tx: Transaction, caller: Caller, name: str) -> MaintenanceStatus:
    caller.require_reader()
    maintenances.require(tx, name)
    query = f"SELECT {_COLUMNS}, spec, '[]'::json AS hosts FROM maintenances m"
    (status,) = tx.select(MaintenanceStatus, f"{query} WHERE name = %(name)s", name=name)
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
