"""What a shard's own database copies from the region's besides hosts, and what it sends back."""

from typing import Any

from ...schemas.tables import control, fleet
from ...schemas.tables.recovery import Recovery
from ...schemas.tables.stores import ForwardedEvents
from ..db import Transaction
from ..directory import audiences, entitlements, homes
from . import discovery

_EVENTS_AT_ONCE = 1000
# The store that keeps an entitlement counts these itself.
_OWN_COLUMNS = ("cpu_used", "memory_used")


def _rows(tx: Transaction, query: str) -> list[dict[str, Any]]:
    return tx.values(f"SELECT to_jsonb(each) FROM ({query}) each")


def _entitlements(tx: Transaction) -> dict[str, dict[str, Any]]:
    return {
        row["name"]: {name: value for name, value in row.items() if name not in _OWN_COLUMNS}
        for row in _rows(tx, "SELECT * FROM entitlements ORDER BY name")
    }


def copy_entitlements(tx: Transaction) -> None:
    if tx is tx.region or _entitlements(tx) == _entitlements(tx.region):
        return
    # Both are read again under the lock, so that an older copy cannot replace a newer one.
    tx.lock("copies of entitlements")
    present, wanted = _entitlements(tx), _entitlements(tx.region)
    changed = [row for name, row in wanted.items() if present.get(name) != row]
    was_private = entitlements.private_among(tx, wanted)
    tx.upsert(fleet.Entitlement, changed)
    tx.delete(fleet.Entitlement, [{"name": name} for name in present.keys() - wanted.keys()])
    audiences.signal_here(tx, audiences.WAITING_IN, [row["name"] for row in changed])
    for name in was_private ^ entitlements.private_among(tx, wanted):
        discovery.announce_privacy(tx, name)


def store_for_changes(tx: Transaction, entitlement: str) -> Transaction:
    """The entitlement's store. It may have been made a moment ago, so its copy is checked."""
    home = homes.of_entitlement(tx, entitlement)
    if home is not tx.region:
        query = "SELECT spec, pool, store, moving_to FROM entitlements WHERE name = %(name)s"
        if home.tuples(query, name=entitlement) != tx.region.tuples(query, name=entitlement):
            copy_entitlements(home)
    return home


def copy_leases(tx: Transaction) -> None:
    """If this stops, the store soon counts every host as silent, and so plans no stop."""
    tx.skip_flush_to_disk()
    tx.lock("copies of leases")
    for table, rows in ((fleet.Broker, "brokers"), (Recovery, "recoveries WHERE open")):
        tx.execute(f"DELETE FROM {table.__tablename__}")
        tx.insert(table, _rows(tx.region, f"SELECT * FROM {rows}"))


def report_quota_use(tx: Transaction) -> None:
    query = "SELECT name, cpu_used, memory_used FROM entitlements WHERE store = %(store)s"
    known = set(tx.region.tuples(query, store=tx.store))
    for name, cpu, memory in sorted(set(tx.tuples(query, store=tx.store)) - known):
        tx.region.execute(
            "UPDATE entitlements SET cpu_used = %(cpu)s, memory_used = %(memory)s "
            "WHERE name = %(name)s AND store = %(store)s AND moving_to IS NULL",
            name=name,
            cpu=cpu,
            memory=memory,
            store=tx.store,
        )


def forward_events(tx: Transaction) -> bool:
    """Moves events to the region's log. Returns whether more may be left."""
    if not tx.try_lock("forward events"):
        return False
    rows = _rows(tx, f"SELECT * FROM events ORDER BY id LIMIT {_EVENTS_AT_ONCE}")
    if rows:
        last = tx.region.get(ForwardedEvents, tx.store, lock=True)
        sent = set(last.marks if last else ())
        tx.delete(control.Event, [{"id": row["id"]} for row in rows])
        by_mark = [(round(row["at"] * 1e6) + row.pop("id"), row) for row in rows]
        tx.region.insert(control.Event, [row for mark, row in by_mark if mark not in sent])
        tx.region.upsert(ForwardedEvents, [{"store": tx.store, "marks": [m for m, _ in by_mark]}])
    return len(rows) == _EVENTS_AT_ONCE
