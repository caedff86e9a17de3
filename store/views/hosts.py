"""Hosts."""

from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.views.common import DEFAULT_PAGE
from ...schemas.views.hosts import Failover, HostHold, HostStatus, HostTask, HostView
from ..broker.host_state import USABLE_MEMORY
from ..db import Transaction
from ..db.paging import Page, Where, select_page
from . import switches
from .strays import list_strays
from .tasks import TASK_JOINS

# A host in a maintenance shows its phase, and not `healthy`. It may be silent while handed over.
_STATE = """CASE WHEN closed = '' OR state IN ('lost', 'retired') THEN state ELSE coalesce((
    SELECT CASE WHEN phase = 'draining' THEN 'draining' WHEN m.drain THEN 'drained'
        ELSE 'maintenance' END
    FROM drain_requests
    LEFT JOIN maintenances m ON m.name = split_part(drain_requests.owner, '/', 2)
    WHERE drain_requests.host = hosts.name AND cause = 'maintenance' AND phase != 'ended'
        AND (phase = 'handed_over' OR (phase = 'draining' AND hosts.state != 'suspect'))
    ORDER BY phase = 'draining', m.drain LIMIT 1), state) END"""
_DRAIN_STATES = ("draining", "drained", "maintenance")
_COLUMNS = f"""name, datacenter, power_domain, rack, {_STATE} AS state,
    owner AS entitlement, profile, lent_to,
    closed, fenced, kind, address, type, cpu, cpu_used, {USABLE_MEMORY} AS memory, memory_used,
    disk, disk_used, gpus, huge_pages, tenants"""
_DETAILS = """region, labels, gpu_model, drivers, features, actions, agent_version, state_since,
    nullif(seen_at, 0) AS seen_at, nullif(usage, '{}') AS usage,
    coalesce(profile_fault, '') AS profile_fault, '[]'::json AS holds, '[]'::json AS tasks"""
_TASKS = f"""SELECT p.job, p.index, p.entitlement, p.cpu, p.memory, p.disk, p.ports,
    CASE WHEN t.host IS DISTINCT FROM p.host THEN 'reserved' WHEN p.shape = '' THEN 'volume'
        ELSE s.state END AS state,
    coalesce(t.host = p.host AND s.healthy, false) AS healthy
    FROM placements p JOIN tasks t USING (job, index) {TASK_JOINS}"""


def list_hosts(
    tx: Transaction,
    caller: Caller,
    *,
    state: str | None = None,
    datacenter: str | None = None,
    power_domain: str | None = None,
    rack: str | None = None,
    entitlement: str | None = None,
    lent_to: str | None = None,
    profile: str | None = None,
    free: bool = False,
    prefix: str | None = None,
    after: str | None = None,
    limit: int = DEFAULT_PAGE,
) -> Page[HostView]:
    """By name. `free` keeps those that no entitlement owns or borrows."""
    caller.require_reader()
    where = Where().given("name > {}", after).given("starts_with(name, {})", prefix)
    equal = {
        _STATE: state,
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
    where.when(
        state in _DRAIN_STATES,
        "name IN (SELECT host FROM drain_requests WHERE phase != 'ended')",
    )
    where.when(state not in (None, "healthy", *_DRAIN_STATES), "state != 'healthy'")
    where.when(free, "owner IS NULL AND lent_to IS NULL")
    query = f"SELECT {_COLUMNS} FROM hosts"
    return select_page(tx, HostView, query, where, "name", limit, lambda host: host.name)


def host_status(tx: Transaction, caller: Caller, name: str) -> HostStatus:
    caller.require_reader()
    beats = "(SELECT host, seen_at, usage, profile_fault FROM beats) beat"
    query = f"SELECT {_COLUMNS}, {_DETAILS} FROM hosts LEFT JOIN {beats} ON host = name"
    found = tx.select(HostStatus, f"{query} WHERE name = %(name)s", name=name)
    if not found:
        raise NotFound(f"there is no host {name}")
    host = found[0]
    private = tx.value("SELECT private FROM host_setups WHERE host = %(name)s", name=name)
    host.profile_private, host.switching = (
        bool(private and host.profile),
        switches.of_host(tx, name),
    )
    requests = "SELECT * FROM drain_requests WHERE host = %(name)s AND phase != 'ended' ORDER BY id"
    host.holds = tx.select(HostHold, requests, name=name)
    where = Where().given("p.host = {}", name).given("p.entitlement = {}", caller.entitlement)
    tasks = f"{_TASKS} WHERE {where} ORDER BY p.job, p.index"
    host.tasks = tx.select(HostTask, tasks, **where.parameters)
    host.strays = list_strays(tx, caller, host=name, limit=None).items
    return host


def failover_status(tx: Transaction, caller: Caller) -> Failover:
    caller.require_reader()
    return tx.select(
        Failover,
        """SELECT (SELECT brake FROM listening), count(*) FILTER (WHERE state = 'lost') AS lost,
        count(*) FILTER (WHERE state = 'suspect') AS suspect FROM hosts WHERE state != 'healthy'""",
    )[0]
