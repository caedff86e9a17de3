"""Hosts."""

from typing import get_args

from ...planning import inventory
from ...planning.profiles import QUARANTINE
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.hosts import (
    Failover,
    HostDrain,
    HostGroup,
    HostHold,
    HostStatus,
    HostTask,
    HostView,
)
from ..broker.brokers import SEEN_AT
from ..broker.host_state import USABLE_MEMORY
from ..broker.hosts import facts_in, require_host
from ..db import Transaction
from ..db.paging import Page, Where, count_rows, select_page
from ..directory import homes
from . import switches
from .strays import list_strays
from .tasks import TASK_JOINS

# This module is the one place that says how a host is. The SQL is for a row of `hosts`.
_CLOSING = "FROM drain_requests d WHERE d.phase NOT IN ('notice', 'ended')"
_HAS_REQUEST = f"name IN (SELECT host {_CLOSING})"
_OWN_REQUESTS = f"""{_CLOSING} AND d.host = hosts.name
    AND (d.phase != 'closed' OR d.owner = '{QUARANTINE}')"""
_REQUEST_STATE = f"""CASE WHEN d.owner = '{QUARANTINE}' THEN 'quarantined'
    WHEN d.phase = 'draining' THEN 'draining'
    WHEN (SELECT drain FROM maintenances WHERE name = split_part(d.owner, '/', 2)) THEN 'drained'
    ELSE 'maintenance' END"""
_FIRST_REQUEST = f"""ORDER BY array_position(
    ARRAY['quarantined', 'maintenance', 'drained', 'draining'], {_REQUEST_STATE}), d.id LIMIT 1"""
DRAIN = f"""coalesce(CASE WHEN {_HAS_REQUEST}
    THEN (SELECT {_REQUEST_STATE} {_OWN_REQUESTS} {_FIRST_REQUEST}) END, '')"""
# `state` has both facts in one word: a maintenance's request shows in place of `healthy`, and of
# `suspect` once the host is handed over, since it may then go quiet.
_STATE = f"""CASE WHEN closed = '' OR state IN ('lost', 'retired') THEN state ELSE coalesce((
    SELECT {_REQUEST_STATE} {_OWN_REQUESTS} AND d.cause = 'maintenance'
        AND (d.phase = 'handed_over' OR hosts.state != 'suspect') {_FIRST_REQUEST}), state) END"""
GROUPS: dict[HostGroup, str] = {
    "free": "owner IS NULL AND lent_to IS NULL AND state != 'retired'",
    "lent": "lent_to IS NOT NULL",
    "cordoned": "closed != '' AND state != 'retired'",
    "over_committed": f"cpu_used > cpu OR memory_used > {USABLE_MEMORY} OR disk_used > disk "
    "OR 0 < ANY(gpus_used[gpus + 1:])",
}

_COLUMNS = f"""name, datacenter, power_domain, rack, {_STATE} AS state, state AS health,
    {DRAIN} AS drain, owner AS entitlement, profile, lent_to, closed, fenced, kind, address, type,
    cpu, cpu_used, {USABLE_MEMORY} AS memory, memory_used, disk, disk_used, gpus, huge_pages,
    tenants, {GROUPS["over_committed"]} AS over_committed"""
_DETAILS = f"""region, labels, gpu_model, drivers, features, actions, agent_version,
    state_since, state_since AS health_since,
    (SELECT coalesce(nullif(d.began_at, 0), d.starts_at)
        {_OWN_REQUESTS} {_FIRST_REQUEST}) AS drain_since,
    nullif(seen_at, 0) AS seen_at,
    NULL AS usage,
    coalesce(profile_fault, '') AS profile_fault, '[]'::json AS holds, '[]'::json AS tasks"""
_TASKS = f"""SELECT p.job, p.index, p.entitlement, p.cpu, p.memory, p.disk, p.ports,
    coalesce(idle.state, s.state) AS state, coalesce(idle.state, s.condition) AS condition,
    coalesce(idle.state IS NULL AND s.healthy, false) AS healthy,
    (SELECT gone FROM jobs WHERE name = p.job) AS deleted
    FROM placements p JOIN tasks t USING (job, index) {TASK_JOINS},
    LATERAL (SELECT CASE WHEN t.host IS DISTINCT FROM p.host THEN 'reserved'
        WHEN p.shape = '' THEN 'volume' WHEN y.host != p.host THEN 'stopped' END AS state) idle"""


def list_hosts(
    tx: Transaction,
    caller: Caller,
    *,
    state: str | None = None,
    health: str | None = None,
    drain: str | None = None,
    only: HostGroup | None = None,
    datacenter: str | None = None,
    power_domain: str | None = None,
    rack: str | None = None,
    entitlement: str | None = None,
    lent_to: str | None = None,
    profile: str | None = None,
    free: bool = False,
    prefix: str | None = None,
    search: str | None = None,
    retired: bool = True,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
    count: bool = False,
) -> Page[HostView]:
    """By name. The `state` suspect also finds silent hosts that show as drained."""
    caller.require_reader()
    where = Where().given("starts_with(name, {})", prefix).containing("name", search)
    equal = {
        _STATE if state in ("healthy", *get_args(HostDrain)) else "hosts.state": state,
        "state": health,
        DRAIN: drain,
        "datacenter": datacenter,
        "power_domain": power_domain,
        "rack": rack,
        "owner": entitlement,
        "lent_to": lent_to,
        "profile": profile,
    }
    for column, value in equal.items():
        where.given(f"{column} = {{}}", value)
    # These conditions are redundant, but let PostgreSQL use an index.
    where.when(drain or state in get_args(HostDrain), _HAS_REQUEST)
    where.when({state, health} - {None, "healthy", *get_args(HostDrain)}, "state != 'healthy'")
    where.when(free, GROUPS["free"]).when(only, GROUPS[only] if only else "")
    where.when(not retired, "state != 'retired'")
    total = count_rows(tx, "SELECT FROM hosts", where) if count else None
    query, where = f"SELECT {_COLUMNS} FROM hosts", where.given("name > {}", after)
    return select_page(tx, HostView, query, where, "name", limit, lambda host: host.name, total)


def not_healthy(tx: Transaction) -> dict[str, int]:
    """How many hosts have each health other than `healthy`."""
    return dict(tx.tuples("SELECT state, count(*) FROM hosts WHERE state != 'healthy' GROUP BY 1"))


def drain_counts(tx: Transaction, caller: Caller) -> dict[str, int]:
    """How many hosts are in each drain state."""
    caller.require_reader()
    counts = dict(tx.tuples(f"SELECT {DRAIN}, count(*) FROM hosts WHERE {_HAS_REQUEST} GROUP BY 1"))
    return {drain: counts.get(drain, 0) for drain in get_args(HostDrain)}


def host_status(tx: Transaction, caller: Caller, name: str) -> HostStatus:
    """Without its usage, which only its broker has."""
    caller.require_reader()
    beats = f"(SELECT host, {SEEN_AT} AS seen_at, profile_fault FROM beats b) beat"
    query = f"SELECT {_COLUMNS}, {_DETAILS} FROM hosts LEFT JOIN {beats} ON host = name"
    found = tx.select(HostStatus, f"{query} WHERE name = %(name)s", name=name)
    if not found:
        raise NotFound(f"there is no host {name}")
    host, row = found[0], require_host(tx, name)
    if host.state != host.health and host.drain_since:
        host.state_since = host.drain_since
    host.drain_reason = _drain_reason(tx, caller, name)
    host.conflicts = inventory.conflicts(facts_in(row), row.reported)
    private = tx.value("SELECT private FROM host_setups WHERE host = %(name)s", name=name)
    host.profile_private, host.switching = (
        bool(private and host.profile),
        switches.of_host(tx, name),
    )
    requests = "SELECT * FROM drain_requests WHERE host = %(name)s AND phase != 'ended' ORDER BY id"
    host.holds = tx.select(HostHold, requests, name=name)
    where = Where().given("p.host = {}", name).given("p.entitlement = {}", caller.entitlement)
    tasks = f"{_TASKS} WHERE {where} ORDER BY p.job, p.index"
    stores = tx.each_store(homes.stores_on(tx, [name]))
    host.tasks = [t for each in stores for t in each.select(HostTask, tasks, **where.parameters)]
    host.strays = list_strays(tx, caller, host=name, limit=None).items
    return host


def _drain_reason(tx: Transaction, caller: Caller, name: str) -> str:
    """What its drain waits for may name any team's jobs, so a team's token is not told that."""
    reason = tx.value(
        f"""SELECT (SELECT coalesce((SELECT nullif(reason, '') FROM maintenance_hosts
            WHERE host = d.host AND maintenance = split_part(d.owner, '/', 2)
                AND d.cause = 'maintenance'), d.note)
        {_OWN_REQUESTS} {_FIRST_REQUEST}) FROM hosts WHERE name = %(name)s""",
        name=name,
    )
    return "" if caller.entitlement else reason or ""


def failover_status(tx: Transaction, caller: Caller) -> Failover:
    caller.require_reader()
    counts, brake = not_healthy(tx), tx.value("SELECT brake FROM listening")
    return Failover(brake=brake, suspect=counts.get("suspect", 0), lost=counts.get("lost", 0))
