"""Hosts' and entitlements' accounts, on rows that stay locked until the commit."""

from collections.abc import Collection
from copy import copy
from operator import attrgetter
from random import Random
from typing import Any

from ...planning.accounts import EntitlementAccount, HostAccount
from ...planning.booking import BookedHost, Reservations
from ...planning.ownership import Ownership, PoolProfile, Transfers
from ...schemas import names as kinds
from ...schemas.pool import EntitlementSpec
from ...schemas.tables import fleet, pools
from ..db import Transaction, as_row, columns
from ..db.transaction import REGION
from . import host_state, profiles

USAGE = ("cpu_used", "memory_used", "disk_used", "gpus_used", "tenants")
_QUOTA_USED = ("hosts_used", "cpu_used", "memory_used")
_usage_of = attrgetter(*USAGE)
_KEPT_MINUTES = 31 * 24 * 60
# A loan's workflow starts a moment later, so that it does not slow the borrower's start.
_HANDOFF_DELAY = 0.5


class StoredReservations(Reservations):
    def __init__(self, tx: Transaction) -> None:
        super().__init__(tx.now, Random())
        self.tx, self.decides_ownership = tx, tx.store == REGION
        self._profiles: dict[str, PoolProfile] = {}
        self._stored_hosts: dict[str, tuple[dict[str, Any], str | None]] = {}
        self._stored_entitlements: dict[str, EntitlementAccount] = {}

    def lock_entitlements(self, names: Collection[str]) -> None:
        missing = [name for name in names if name not in self.entitlements]
        if not missing:
            return
        for name, spec, *used in self.tx.tuples(
            f"SELECT name, spec, pool, {', '.join(_QUOTA_USED)} FROM entitlements "
            "WHERE name IN (SELECT unnest(ARRAY[name, pool]) FROM entitlements "
            "WHERE name = ANY(%(names)s)) ORDER BY name FOR NO KEY UPDATE",
            names=missing,
        ):
            if name not in self.entitlements:
                account = EntitlementAccount(EntitlementSpec.model_validate(spec), *used)
                self.entitlements[name], self._stored_entitlements[name] = account, copy(account)

    def lock_hosts(self, names: Collection[str], *, ports: bool = False, wait: bool = True) -> None:
        missing = [name for name in names if name not in self.hosts]
        if not missing:
            return
        usage = len(USAGE) + 5
        for row in self.tx.tuples(
            f"SELECT name, cpu, memory, disk, gpus, {', '.join(USAGE)}, closed, "
            f"{columns(Ownership)} FROM hosts WHERE name = ANY(%(names)s) "
            "ORDER BY name FOR NO KEY UPDATE" + ("" if wait else " SKIP LOCKED"),
            names=missing,
        ):
            host = BookedHost(HostAccount(*row[:usage]), Ownership(*row[usage + 1 :]), row[usage])
            self.hosts[row[0]], self._stored_hosts[row[0]] = host, _as_stored(host)
        if ports:
            for name, taken in self.tx.tuples(
                "SELECT host, taken_ports FROM placements WHERE host = ANY(%(names)s) "
                "UNION ALL SELECT host, ports FROM host_shares WHERE host = ANY(%(names)s)",
                names=[name for name in missing if name in self.hosts],
            ):
                self.hosts[name].account.ports.update(taken)

    def profile_of(self, pool: str) -> PoolProfile:
        if pool not in self._profiles:
            self._profiles[pool] = profiles.of_pool(self.tx.region, pool)
        return self._profiles[pool]

    def commit(self) -> None:
        """Writes what has been booked since the last call."""
        rows, pool_changed = [], False
        for name, host in self.hosts.items():
            before, now = self._stored_hosts[name], _as_stored(host)
            rows += [now[0]] if now != before else []
            pool_changed |= now[1] != before[1]
            self._stored_hosts[name] = now
        self.tx.update(fleet.Host, rows)
        self._write_transfers()
        used = [
            {"name": name} | {column: getattr(account, column) for column in _QUOTA_USED}
            for name, account in self.entitlements.items()
            if account != self._stored_entitlements[name]
        ]
        self.tx.update(fleet.Entitlement, used)
        self._stored_entitlements = {name: copy(each) for name, each in self.entitlements.items()}
        if pool_changed:
            host_state.signal_system_jobs(self.tx)

    def _write_transfers(self) -> None:
        tx, done = self.tx, self.owners.transfers
        self.owners.transfers = Transfers()
        tx.record_all(done.events)
        for kind, key in done.signals:
            tx.signal(kind, key)
        if done.loans_ended:
            handoffs = tx.values(
                "UPDATE loans SET ended_at = %(now)s WHERE host = ANY(%(hosts)s) "
                "AND ended_at IS NULL RETURNING handoff",
                now=tx.now,
                hosts=done.loans_ended,
            )
            tx.signal(kinds.ELASTIC_HANDOFF, handoffs)
        if done.loans_begun:
            handoff = batch_key(tx, done.loans_begun)
            loans = [
                {"host": host, "lender": lender, "borrower": borrower}
                | {"started_at": tx.now, "handoff": handoff}
                for host, (lender, borrower) in done.loans_begun.items()
            ]
            tx.insert(pools.Loan, loans)
            tx.signal(kinds.ELASTIC_HANDOFF, handoff, after=_HANDOFF_DELAY)
        count_hosts(tx, {name: gained for name, gained in done.gained.items() if gained})


def batch_key(tx: Transaction, hosts: Collection[str]) -> str:
    """A new key for a workflow that takes these hosts together."""
    return f"{min(hosts)}/{tx.now * 1000:.0f}"


def _as_stored(host: BookedHost) -> tuple[dict[str, Any], str | None]:
    usage = dict(zip(USAGE, _usage_of(host.account), strict=True))
    return usage | as_row(host.ownership), host.ownership.pool


def count_hosts(tx: Transaction, gained: dict[str, int]) -> None:
    """Keeps each entitlement's host-hours, and a row a minute for its chart."""
    if not gained:
        return
    tx.insert(
        pools.HostTime,
        [{"entitlement": name, "hosts": hosts, "as_of": tx.now} for name, hosts in gained.items()],
        "ON CONFLICT (entitlement) DO UPDATE SET hosts = host_time.hosts + EXCLUDED.hosts, "
        "seconds = host_time.seconds + host_time.hosts * (EXCLUDED.as_of - host_time.as_of), "
        "as_of = EXCLUDED.as_of",
    )
    tx.execute(
        """WITH noted AS (INSERT INTO host_counts (entitlement, minute, hosts, at)
            SELECT entitlement, %(minute)s, hosts, %(now)s FROM host_time
            WHERE entitlement = ANY(%(names)s) ON CONFLICT (entitlement, minute)
            DO UPDATE SET hosts = EXCLUDED.hosts, at = EXCLUDED.at)
        -- The last of the old rows stays, since it has the count at the start of the chart.
        DELETE FROM host_counts c USING (SELECT entitlement, max(minute) AS last FROM host_counts
            WHERE entitlement = ANY(%(names)s) AND minute < %(minute)s - %(kept)s GROUP BY 1) old
        WHERE c.entitlement = old.entitlement AND c.minute < old.last""",
        names=list(gained),
        minute=int(tx.now // 60),
        now=tx.now,
        kept=_KEPT_MINUTES,
    )
