"""A process's copy of the fleet for the allocator, kept current from the rows that changed."""

import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ...planning.allocator import Fleet, Host
from ...planning.gate.room import shape_of
from ...schemas.job import JobSpec
from ..db import Transaction
from . import host_state

_CHUNK = 20_000
_HOSTS = f"""SELECT name, cpu, {{memory}}, disk, datacenter, power_domain, rack, labels, type,
    gpu_model, gpus_used[:gpus], cpu_used, memory_used, disk_used, {host_state.POOL},
    CASE WHEN offered AND lent_to IS NULL THEN owner END, profile, drivers, closed,
    kind, features, state, changed FROM hosts h"""
# The allocator itself subtracts the huge pages of the pool that it places for.
_SELECT = _HOSTS.format(memory="memory")
_CHANGED = "(changed >= %(first)s OR changed = ANY(%(running)s::bigint[]))"
# The free pool's loans are kept too, since any pool may recall them.
_KEPT = f"""(state != 'retired' AND coalesce(owner = ANY(%(pools)s) OR lent_to = ANY(%(pools)s)
    OR (owner IS NULL AND lent_to IS NOT NULL)
    OR ({host_state.POOL} IS NULL AND (hashtext(name) # %(salt)s) & %(mask)s = 0), false))"""
# The sample has between this many unused hosts and twice as many.
_SAMPLE_SIZE = 20_000
_WIDE_FOR = 600.0


class _Changes:
    """Finds the rows of one database's `hosts` that have been written since the last call."""

    def __init__(self) -> None:
        self._snapshot, self._server_started = "", 0.0

    def take(self, tx: Transaction) -> dict[str, Any] | None:
        """The parameters of `_CHANGED`, or None if every row must be read."""
        # A snapshot does not list its own transaction as running, so its id is added.
        snapshot, started = tx.tuples(
            "SELECT concat(pg_current_snapshot(), ',', pg_current_xact_id_if_assigned()), "
            "extract(epoch FROM pg_postmaster_start_time())"
        )[0]
        last, is_same_server = self._snapshot, started == self._server_started
        self._snapshot, self._server_started = snapshot, started
        # A failover or a restore may reuse transaction ids.
        if not is_same_server:
            return None
        # The transactions that were running at the last snapshot, or have begun since.
        _, next_id, running = last.split(":")
        return {
            "first": int(next_id),
            "running": [int(each) for each in running.split(",") if each],
        }


class FleetCache:
    """Holds the hosts of one shard's pools, or of all pools, and a sample of the unused hosts."""

    def __init__(self, shard: str | None = None, sample_size: int = _SAMPLE_SIZE) -> None:
        self._shard, self._sample_size = shard, sample_size
        self._lock = threading.Lock()
        self._fleet: Fleet | None = None
        self._changes: dict[str, _Changes] = defaultdict(_Changes)
        self._read_again: set[str] = set()
        self._pools: set[str] = set()
        # The sample has one in 2 ** `_halvings` of the unused hosts.
        self._halvings, self._salt = 0, secrets.randbits(31)
        self._resample_at = math.inf
        # How many hosts the pools of other shards own.
        self.hosts_elsewhere = 0

    @contextmanager
    def current(self, tx: Transaction, uncommitted: Collection[str] = ()) -> Iterator[Fleet]:
        """Lends the fleet, as `tx` sees it, to one thread at a time. Take no row lock inside.

        `uncommitted` names the hosts that `tx` has written. The next caller reads them again, in
        case `tx` is rolled back.
        """
        with self._lock:
            # If a read fails half-way, the next caller loads the fleet again.
            fleet, self._fleet = self._fleet, None
            changes = [
                self._changes[each.store].take(each) for each in dict.fromkeys([tx.region, tx])
            ]
            moved = self._follow_pools(tx.region)
            again, self._read_again = {*self._read_again, *uncommitted}, set(uncommitted)
            if (
                fleet is None
                or None in changes
                or time.monotonic() > self._resample_at
                or not self._catch_up(tx, fleet, changes, again, moved)
            ):
                fleet = self._load(tx)
            self._fleet = fleet
            yield fleet

    def widen(self, tx: Transaction) -> bool:
        """Doubles the sample for a while. Returns False if it has every unused host already."""
        with self._lock:
            if not self._halvings or self._fleet is None:
                return False
            self._halvings, self._resample_at = self._halvings - 1, time.monotonic() + _WIDE_FOR
            self._read_all(tx, self._fleet, f"{host_state.POOL} IS NULL")
            return True

    def _follow_pools(self, region: Transaction) -> set[str]:
        """Returns the pools that have come to the shard, or left it."""
        own, elsewhere = region.tuples(
            """SELECT array_agg(name) FILTER (WHERE is_own), sum(hosts_used) FILTER (
                WHERE NOT is_own AND NOT spec @> '{"opportunistic": true}')
            FROM entitlements, LATERAL (SELECT coalesce(shard = %(shard)s, true) AS is_own) own""",
            shard=self._shard,
        )[0]
        before, self._pools, self.hosts_elsewhere = self._pools, set(own or ()), int(elsewhere or 0)
        return before ^ self._pools

    def _load(self, tx: Transaction) -> Fleet:
        unused = tx.region.value(f"SELECT count(*) FROM hosts h WHERE {host_state.POOL} IS NULL")
        self._halvings = max((unused // self._sample_size).bit_length() - 1, 0)
        self._resample_at = math.inf
        fleet = Fleet(seed=secrets.randbits(32))
        self._read_all(tx, fleet, "true")
        _observe_workload(tx, fleet)
        return fleet

    def _read_all(self, tx: Transaction, fleet: Fleet, condition: str) -> None:
        with tx.region.driver.cursor("fleet") as cursor:
            cursor.execute(f"{_SELECT} WHERE {_KEPT} AND {condition}".encode(), self._scope())
            while rows := cursor.fetchmany(_CHUNK):
                fleet.update(_with_own_usage(tx, rows))

    def _catch_up(
        self, tx: Transaction, fleet: Fleet, changes: list[Any], again: set[str], moved: set[str]
    ) -> bool:
        """Returns False if so much has changed that the sample must be taken again."""
        if tx is not tx.region:
            again = again.union(tx.values(f"SELECT name FROM hosts WHERE {_CHANGED}", **changes[1]))
        of_moved = " OR owner = ANY(%(moved)s) OR lent_to = ANY(%(moved)s)" if moved else ""
        most = max(2 * self._sample_size, len(fleet))
        rows = tx.region.tuples(
            f"SELECT {_KEPT}, {_SELECT.removeprefix('SELECT')} WHERE {_CHANGED} "
            f"OR name = ANY(%(again)s::text[]){of_moved} LIMIT %(most)s",
            **changes[0] | self._scope(),
            again=list(again),
            moved=list(moved),
            most=most,
        )
        if len(rows) == most:
            return False
        fleet.update(_with_own_usage(tx, [row[1:] for row in rows if row[0]]))
        fleet.remove([row[1] for row in rows if not row[0]])
        return True

    def _scope(self) -> dict[str, Any]:
        """The parameters of `_KEPT`."""
        return {"pools": list(self._pools), "salt": self._salt, "mask": 2**self._halvings - 1}


def _with_own_usage(tx: Transaction, rows: list[tuple[Any, ...]]) -> Iterator[Host]:
    """A shard's own database knows of placements that it has not reported to the region yet."""
    copies = {}
    if tx is not tx.region and rows:
        names = [row[0] for row in rows]
        copies = {r[0]: r for r in tx.tuples(f"{_SELECT} WHERE name = ANY(%(names)s)", names=names)}
    return (_host(copies.get(row[0], row)) for row in rows)


def read_hosts(tx: Transaction, condition: str, **parameters: Any) -> list[Host]:
    """Reads the hosts `h` that meet an SQL condition, without using the cache."""
    query = _HOSTS.format(memory=host_state.USABLE_MEMORY)
    rows = tx.tuples(f"{query} WHERE {condition} ORDER BY name", **parameters)
    return [_host(row) for row in rows]


def owned_by(tx: Transaction, pool: str) -> list[Host]:
    return read_hosts(tx, "h.owner = %(pool)s", pool=pool)


def _host(row: tuple[Any, ...]) -> Host:
    *plain, kind, features, _, _ = row[9:]
    labels = host_state.matchable_labels(row[7], row[8])
    fields: tuple[Any, ...] = (*row[:7], labels, *plain, host_state.usable_features(kind, features))
    return Host(*fields)


def _observe_workload(tx: Transaction, fleet: Fleet) -> None:
    """Tells the allocator which GPU tasks the region runs, so that it leaves room for them."""
    for count, spec in tx.tuples(
        "SELECT j.count, r.spec FROM jobs j JOIN revisions r ON (r.job, r.number) = "
        "(j.name, j.revision) WHERE j.goal = 'run' AND (r.spec -> 'resources' ->> 'gpu')::float > 0"
    ):
        fleet.observe(shape_of(JobSpec.model_validate(spec)), count)
