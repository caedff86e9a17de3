"""Reservations that may take new hosts, also from a shard that has a database of its own."""

from collections import defaultdict
from collections.abc import Collection

from ...planning import shares
from ...planning.ownership import PoolProfile
from ...planning.records import Placement
from ...planning.shares import Share
from ..broker import host_state
from ..broker.reservations import StoredReservations
from ..db import Transaction
from ..directory import homes
from . import host_shares


class ClaimingReservations(StoredReservations):
    """Books tasks in the job's store. Ownership is decided by `broker`, in the region's store."""

    def __init__(self, tx: Transaction) -> None:
        super().__init__(tx)
        self.broker: StoredReservations = self
        self._claims: dict[str, list[Share]] = {}
        self._locked_elsewhere: list[tuple[Transaction, list[str]]] = []
        if tx is not tx.region:
            homes.begin_claims(tx)
            self.broker = StoredReservations(tx.region)
            self.owners = self.broker.owners

    def lock_entitlements(self, names: Collection[str]) -> None:
        super().lock_entitlements(names)
        if self.broker is not self:
            self.broker.lock_entitlements(self.entitlements)
            self._follow_host_quotas()

    def _follow_host_quotas(self) -> None:
        for name, account in self.entitlements.items():
            account.hosts_used = self.broker.entitlement(name).hosts_used

    def lock_hosts(self, names: Collection[str], *, ports: bool = False, wait: bool = True) -> None:
        tx, region = self.tx, self.broker.tx
        missing = {name for name in names if name not in self.hosts}
        if wait and tx.has_other_stores:
            self._lock_in_tenants_stores(missing - self.broker.hosts.keys())
        if self.broker is self:
            super().lock_hosts(missing, ports=ports, wait=wait)
            return
        # The lock keeps the last tenant of a held host from leaving before this commit.
        held = host_shares.held(tx, host_state.lock(tx, missing), self.entitlements)
        self.broker.lock_hosts(missing.difference(held), wait=wait)
        asked = missing & self.broker.hosts.keys()
        if asked:
            host_shares.subscribe(region, tx.store, asked)
            host_shares.save_copies(tx, host_shares.read_copies(region, tx.store, asked))
        super().lock_hosts(asked.union(held), ports=ports)
        for name in asked:
            self.hosts[name].ownership = self.broker.hosts[name].ownership

    def _lock_in_tenants_stores(self, names: Collection[str]) -> None:
        """A `whole_fleet` task goes on hosts that another store may be filling without asking."""
        region = self.broker.tx
        by_store: dict[str, list[str]] = defaultdict(list)
        for name, reported in host_shares.stored(region, names).items():
            for store in reported.keys() - {self.tx.store}:
                by_store[store] += [name] if reported[store].tenants else []
        if not (shared := [name for hosts in by_store.values() for name in hosts]):
            return
        accounts = host_shares.lock_accounts(region, shared)
        # A store that is down places nothing, so its last report will do.
        for other in region.each_store(store for store in by_store if by_store[store]):
            now = host_shares.measure(other, host_state.lock(other, by_store[other.store]))
            host_shares.put(region, other.store, {n: s for n, s in now.items() if s.tenants})
            self._locked_elsewhere.append((other, list(now)))
        host_shares.recount(accounts)

    def profile_of(self, pool: str) -> PoolProfile:
        return super().profile_of(pool) if self.broker is self else self.broker.profile_of(pool)

    def book(self, before: Placement | None, after: Placement | None) -> None:
        super().book(before, after)
        if self.broker is not self and after and after.host in self.broker.hosts:
            claim = shares.growth(before, after, self.entitlement(after.entitlement).pool)
            shares.add(self.broker.hosts[after.host].account, claim)
            self._claims.setdefault(after.host, []).append(claim)

    def commit(self) -> None:
        if self.broker is not self:
            region, store = self.broker.tx, self.tx.store
            present = host_shares.stored(region, self._claims)
            grown = {n: shares.total([present[n][store], *new]) for n, new in self._claims.items()}
            host_shares.put(region, store, grown)
            self._claims = {}
            self.broker.commit()
            self._follow_host_quotas()
        super().commit()
        for other, hosts in self._locked_elsewhere:
            copies = host_shares.read_copies(self.broker.tx, other.store, hosts)
            host_shares.save_copies(other, copies)
