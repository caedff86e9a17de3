"""The database's side of `planning/placement.py`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar
from weakref import WeakKeyDictionary

from ..planning.allocator import Demand, Fleet
from ..planning.lending import Loan, Recall
from ..planning.placement import LentHost, Placer
from ..planning.profiles import Failures
from ..planning.records import Revision
from ..store.broker import drain_requests, loans, profiles
from ..store.broker.fleet_cache import FleetCache
from ..store.db import Transaction
from ..store.directory import homes
from ..store.shard import jobs
from ..store.shard.claims import ClaimingReservations

_MOST_AVOIDED = 5000


class StoredPlacer(ClaimingReservations, Placer):
    def __init__(self, tx: Transaction, cache: FleetCache, job: str) -> None:
        super().__init__(tx)
        self._cache, self._job = cache, job

    def fleet(self) -> AbstractContextManager[Fleet]:
        # What this transaction has booked so far must be in the rows that the cache reads.
        self.commit()
        return self._cache.current(self.tx, uncommitted=self.hosts)

    def widen(self) -> bool:
        return self._cache.widen(self.tx)

    def hosts_elsewhere(self) -> int:
        return self._cache.hosts_elsewhere

    def ruled_out(self, revision: Revision, *, borrows: bool) -> Mapping[str, Collection[str]]:
        ports = revision.spec.fixed_ports
        taken = {f"port {port} is taken": jobs.hosts_with_port(self.tx, port) for port in ports}
        return taken | (
            {"recalled a moment ago": loans.recently_recalled(self.tx.region)} if borrows else {}
        )

    def avoided(self, pool: str) -> Collection[str]:
        region = self.tx.region
        noticed = drain_requests.with_notice(region, _MOST_AVOIDED)
        # While a profile is being rolled out, the hosts that lack it will be drained too.
        has_profile = self.profile_of(pool).profile
        next_up = profiles.next_to_switch(region, pool, _MOST_AVOIDED) if has_profile else []
        return {*jobs.failing_hosts(self.tx, self._job), *noticed, *next_up}

    def failures_of(self, profile: str) -> Failures:
        return profiles.failures_of(self.tx.region, profile)

    def not_set_up(self, pool: str) -> Collection[str]:
        return profiles.not_set_up(self.tx.region, pool, _MOST_AVOIDED)

    def lent_hosts(self, demand: Demand) -> list[LentHost]:
        return loans.lent_hosts(self.tx.region, demand)

    def unused_hosts(self, pool: str) -> list[str]:
        return loans.unused_hosts(self.tx.region, pool, recalled=False)

    def recall(self, wanted: Sequence[Loan], how: Recall) -> None:
        loans.recall(self.broker, wanted, how)


class DryRunPlacer(StoredPlacer):
    """For a transaction that will be rolled back. `away` are hosts that it must not use."""

    # A server fills a store's cache for the first plan that has to place a task there.
    caches: ClassVar[dict[str, FleetCache]] = defaultdict(FleetCache)
    # The hosts that each transaction's placers have booked on. The cache must read all of them
    # again after the rollback, and not just those of the last placer.
    _booked: ClassVar[WeakKeyDictionary[Transaction, set[str]]] = WeakKeyDictionary()

    def __init__(self, tx: Transaction, job: str, away: Collection[str] = ()) -> None:
        tx = homes.of_job(tx, job)
        super().__init__(tx, self.caches[tx.store], job)
        self._away = {"in this maintenance": away} if away else {}

    def commit(self) -> None:
        super().commit()
        self._booked.setdefault(self.tx, set()).update(self.hosts)

    def fleet(self) -> AbstractContextManager[Fleet]:
        self.commit()
        return self._cache.current(self.tx, uncommitted=self._booked[self.tx])

    def ruled_out(self, revision: Revision, *, borrows: bool) -> Mapping[str, Collection[str]]:
        return {**super().ruled_out(revision, borrows=borrows), **self._away}

    def observe(self, fleet: Fleet, demand: Demand) -> None:
        pass
