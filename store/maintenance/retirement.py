"""Taking hosts out of the fleet for good."""

from collections.abc import Collection

from ...schemas.access import Caller
from ...schemas.errors import Conflict
from ..broker import health, hosts
from ..db.database import Transaction
from ..gate.ledger import Ledger
from ..recovery import holding
from . import record, sight


def retire_host(tx: Transaction, caller: Caller, name: str) -> None:
    """Refuses while anything may run there, or while data would be lost."""
    caller.require_fleet_operator("retire a host")
    record.lock(tx)
    host = hosts.require_host(tx, name, lock=True)
    if host.state == "retired":
        return
    if not host.fenced and (why := holding.why_fleet_is_held(tx)):
        raise Conflict(f"{name} may run tasks that the database does not know, so {why}")
    for volume in sight.volumes_on(tx, [name]):
        if not volume.movable:
            raise Conflict(f"{name} cannot be retired: {volume.advice}")
    in_use = tx.value(
        "SELECT true FROM placements WHERE host = %(name)s "
        "UNION SELECT true FROM leftovers WHERE host = %(name)s AND may_run",
        name=name,
    )
    if in_use and host.state == "healthy":
        raise Conflict(
            f"{name} has tasks or volumes. To empty and retire it, run "
            f"`tw host drain {name} --impact host_loss`"
        )
    running = "SELECT true FROM attempts WHERE host = %(name)s AND state != 'exited' LIMIT 1"
    if in_use and not host.fenced and tx.value(running, name=name):
        raise Conflict(
            f"{name} is not answering, and tasks may still run there. "
            f"Once it is surely off, run `tw host fence {name}`"
        )
    retire(tx, [name], f"{caller.name} retired it", caller.name)


def retire(tx: Transaction, names: Collection[str], why: str, author: str) -> None:
    if not names:
        return
    ledger, listed = Ledger(tx), list(names)
    ledger.lock_hosts(names)
    for host in ledger.hosts.values():
        # An entitlement that lends would keep an empty host, and a loan's end leaves its owner.
        if host.ownership.lent_to:
            ledger.owners.release(host.ownership)
        if host.ownership.owner:
            ledger.owners.disown(host.ownership)
    ledger.commit()
    for owner in tx.values(
        "UPDATE holds SET phase = 'ended' WHERE host = ANY(%(names)s) AND phase != 'ended' "
        "RETURNING owner",
        names=listed,
    ):
        kind, _, key = owner.partition("/")
        tx.wake(kind, key)
    # A turn that has begun is ended by its maintenance, which may have tasks to wait for.
    tx.execute(
        "UPDATE maintenance_hosts SET state = 'retired', since = %(now)s, reason = '' "
        "WHERE host = ANY(%(names)s) AND state = 'waiting'",
        names=listed,
        now=tx.now,
    )
    health.set_state(tx, names, "retired", why, author)
