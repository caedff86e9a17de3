"""Taking hosts out of the fleet for good."""

from collections.abc import Collection

from ..planning.maintenance.commands import why_not_retire
from ..schemas.access import Caller
from ..schemas.errors import Conflict
from ..store.broker import drain_requests, health, host_state, hosts, maintenances
from ..store.broker.reservations import StoredReservations
from ..store.db import Transaction
from ..store.directory import recovery
from ..store.shard import job_state


def retire_host(tx: Transaction, caller: Caller, name: str) -> None:
    """Refuses while anything may run there, or while data would be lost."""
    caller.require_fleet_operator("retire a host")
    drain_requests.lock(tx)
    row = hosts.require_host(tx, name, lock=True)
    if row.state == "retired":
        return
    if not row.fenced and (why := recovery.why_fleet_is_blocked(tx)):
        raise Conflict(f"{name} may run tasks that the database does not know, so {why}")
    if why := why_not_retire(host_state.load(tx, [name])[name], job_state.read_on(tx, [name])):
        raise Conflict(why)
    retire(tx, [name], f"{caller.name} retired it", caller.name)


def retire(tx: Transaction, names: Collection[str], why: str, author: str) -> None:
    reservations = StoredReservations(tx)
    reservations.lock_hosts(names)
    for host in reservations.hosts.values():
        reservations.owners.retire(host.ownership)
    reservations.commit()
    host_state.signal_drain_owners(tx, names)
    for name, request in host_state.open_requests(tx, names):
        drain_requests.end(tx, request.owner, [name])
    maintenances.skip_retired(tx, names)
    health.set_state(tx, names, "retired", why, author)
