"""Measures, stores and copies what stores have on hosts. `planning/shares.py` has the rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...planning import hosts as host_rules
from ...planning import shares
from ...planning.records import Placement
from ...planning.shares import Share
from ...schemas.tables import fleet
from ...schemas.tables.stores import HostShare
from ..broker import host_state
from ..broker.reservations import USAGE, StoredReservations
from ..db import Transaction, as_row, columns
from ..db.transaction import REGION

Row = dict[str, Any]


@dataclass(frozen=True)
class HostCopy:
    """What the region knows of a host, as of an epoch."""

    epoch: int
    host: Row
    beat: Row | None
    drains: list[Row]
    others: Share


def measure(tx: Transaction, hosts: Collection[str]) -> dict[str, Share]:
    """What this store's own jobs have on these hosts."""
    placed: dict[str, list[tuple[Placement, str]]] = {name: [] for name in hosts}
    for pool, *fields in tx.tuples(
        "SELECT (SELECT pool FROM entitlements WHERE name = entitlement), "
        f"{columns(Placement)} FROM placements WHERE host = ANY(%(hosts)s)",
        hosts=list(hosts),
    ):
        placement = Placement(*fields)
        placed[placement.host].append((placement, pool))
    drains = {host: each for host, each in host_state.open_requests(tx, hosts) if each.is_active}
    return {
        name: replace(
            shares.total(shares.share_of(*pair) for pair in placed[name]),
            cleanups=old_tasks is not None,
            old_tasks=bool(old_tasks),
            strays=strays,
            tenants_remain=host_rules.others_remain([p for p, _ in placed[name]], drains.get(name)),
        )
        for name, old_tasks, strays in tx.tuples(
            "SELECT name, (SELECT bool_or(may_run) FROM cleanups WHERE host = name), "
            "EXISTS (SELECT FROM strays WHERE host = name) FROM unnest(%(hosts)s::text[]) name",
            hosts=list(hosts),
        )
    }


def stored(tx: Transaction, hosts: Collection[str]) -> dict[str, dict[str, Share]]:
    """What other stores have on these hosts, by host and store."""
    found: dict[str, dict[str, Share]] = {name: {} for name in hosts}
    query = f"SELECT host, store, {columns(Share)} FROM host_shares WHERE host = ANY(%(hosts)s)"
    for host, store, *fields in tx.tuples(query, hosts=list(hosts)) if hosts else ():
        found[host][store] = Share(*fields)
    return found


def epochs(tx: Transaction, store: str, hosts: Collection[str]) -> dict[str, int]:
    query = "SELECT host, epoch FROM host_shares WHERE store = %(store)s AND host = ANY(%(hosts)s)"
    return dict(tx.tuples(query, store=store, hosts=list(hosts)))


def due(region: Transaction, store: str, most: int) -> list[str]:
    """The hosts that the region has changed since the store last copied them."""
    query = "SELECT host FROM host_shares WHERE store = %(store)s AND epoch != acknowledged"
    return region.values(f"{query} LIMIT %(most)s", store=store, most=most)


def subscribe(region: Transaction, store: str, hosts: Collection[str]) -> None:
    """From now on, the store is told of every change to these hosts."""
    known = epochs(region, store, hosts)
    new = host_state.lock(region, [name for name in hosts if name not in known])
    region.insert(HostShare, [{"host": n, "store": store} for n in new], "ON CONFLICT DO NOTHING")
    host_state.raise_epochs(region, new)


def put(region: Transaction, store: str, new: Mapping[str, Share]) -> None:
    """The caller has locked the hosts."""
    rows = [as_row(share) | {"host": host, "store": store} for host, share in new.items()]
    region.update(HostShare, rows)
    host_state.raise_epochs(region, new)


def acknowledge(region: Transaction, store: str, copies: Mapping[str, HostCopy]) -> None:
    region.skip_flush_to_disk()
    host_state.lock(region, copies)
    rows = [{"host": host, "store": store, "acknowledged": c.epoch} for host, c in copies.items()]
    region.update(HostShare, rows)


def lock_accounts(tx: Transaction, hosts: Collection[str]) -> StoredReservations:
    reservations = StoredReservations(tx)
    if reservations.decides_ownership:
        users = "SELECT DISTINCT unnest(ARRAY[owner, lent_to]) FROM hosts WHERE name = ANY(%(n)s)"
        reservations.lock_entitlements(list(filter(None, tx.values(users, n=list(hosts)))))
    reservations.lock_hosts(hosts)
    return reservations


def recount(reservations: StoredReservations) -> None:
    """Sets the locked hosts' usage to this store's own plus that of the others."""
    tx, hosts = reservations.tx, reservations.hosts
    others = stored(tx, hosts)
    for name, own in measure(tx, hosts).items():
        shares.settle(reservations, name, shares.total([own, *others[name].values()]))
    reservations.commit()
    host_state.refresh_closed(tx, hosts)


def read_copies(region: Transaction, store: str, hosts: Collection[str]) -> dict[str, HostCopy]:
    """The caller has locked the hosts, so that each copy is that of its epoch."""
    own, reported = measure(region, hosts), stored(region, hosts)

    def others(name: str) -> Share:
        return shares.total([own[name], *(s for n, s in reported[name].items() if n != store)])

    return {
        name: HostCopy(epoch, host, beat, drains, others(name))
        for name, epoch, host, beat, drains in region.tuples(
            """SELECT h.name, s.epoch, to_jsonb(h) - 'changed',
                (SELECT to_jsonb(b) FROM beats b WHERE host = h.name),
                (SELECT coalesce(jsonb_agg(d ORDER BY id), '[]') FROM drain_requests d
                    WHERE host = h.name AND phase != 'ended')
            FROM hosts h JOIN host_shares s ON (s.host, s.store) = (h.name, %(store)s)
            WHERE h.name = ANY(%(hosts)s) AND s.host = ANY(%(hosts)s)""",
            store=store,
            hosts=list(hosts),
        )
    }


def save_copies(tx: Transaction, copies: Mapping[str, HostCopy]) -> None:
    """Writes the copies that are newer than the store's own, and signals the jobs concerned."""
    tx.insert(fleet.Host, [copies[name].host for name in sorted(copies)], "ON CONFLICT DO NOTHING")
    host_state.lock(tx, copies)
    present = epochs(tx, REGION, copies)
    newer = {name: each for name, each in copies.items() if each.epoch > present.get(name, 0)}
    if not newer:
        return
    before = _as_jobs_see_them(tx, newer)
    tx.update(fleet.Host, [_without_usage(each.host) for each in newer.values()])
    tx.upsert(fleet.Beat, [each.beat for each in newer.values() if each.beat])
    tx.execute("DELETE FROM drain_requests WHERE host = ANY(%(hosts)s)", hosts=list(newer))
    tx.insert(fleet.DrainRequest, [row for each in newer.values() for row in each.drains])
    rows = [
        as_row(each.others) | {"host": name, "store": REGION, "epoch": each.epoch}
        for name, each in newer.items()
    ]
    tx.upsert(HostShare, rows)
    recount(lock_accounts(tx, newer))
    changed = [name for name, now in _as_jobs_see_them(tx, newer).items() if now != before[name]]
    host_state.signal_jobs(tx, changed)
    host_state.announce_endpoints(tx, changed)


def _as_jobs_see_them(tx: Transaction, hosts: Collection[str]) -> dict[str, object]:
    """Leaves out what changes often and needs no round: the last heartbeat, and other tasks."""
    others = stored(tx, hosts)
    return {
        name: (
            replace(host, seen_at=0, tenants=0),
            bool(host.drains) and any(each.tenants_remain for each in others[name].values()),
        )
        for name, host in host_state.load(tx, hosts).items()
    }


def _without_usage(host: Row) -> Row:
    """The store counts the usage itself. Only the number of GPUs is taken from `gpus_used`."""
    return {name: value for name, value in host.items() if name not in USAGE or name == "gpus_used"}


def copied_hosts(tx: Transaction) -> list[str]:
    return tx.values("SELECT name FROM hosts")


def held(tx: Transaction, hosts: Collection[str], entitlements: Collection[str]) -> list[str]:
    """Those of these hosts on which these entitlements' pools have a tenant."""
    return tx.values(
        """SELECT DISTINCT host FROM placements WHERE host = ANY(%(hosts)s) AND tenant
        AND entitlement IN (SELECT name FROM entitlements WHERE pool = ANY(%(pools)s))""",
        hosts=list(hosts),
        pools=list(entitlements),
    )
