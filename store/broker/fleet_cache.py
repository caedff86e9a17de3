"""A process's copy of the fleet for the allocator, kept current from the rows that changed."""

import secrets
import threading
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


class FleetCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fleet: Fleet | None = None
        self._snapshot = ""
        self._server_started = 0.0
        self._read_again: set[str] = set()

    @contextmanager
    def current(self, tx: Transaction, uncommitted: Collection[str] = ()) -> Iterator[Fleet]:
        """Lends the fleet, as `tx` sees it, to one thread at a time. Take no row lock inside.

        `uncommitted` names the hosts that `tx` has written. The next caller reads them again, in
        case `tx` is rolled back.
        """
        with self._lock:
            self._read_again.update(uncommitted)
            # A snapshot does not list its own transaction as running, so its id is added.
            snapshot, started = tx.tuples(
                "SELECT concat(pg_current_snapshot(), ',', pg_current_xact_id_if_assigned()), "
                "extract(epoch FROM pg_postmaster_start_time())"
            )[0]
            # Reload after PostgreSQL restarts: a failover or a restore may reuse transaction ids.
            if self._fleet is None or started != self._server_started:
                self._fleet, self._server_started = self._load(tx), started
            else:
                self._catch_up(tx, self._fleet)
            self._snapshot, self._read_again = snapshot, set(uncommitted)
            yield self._fleet

    def _load(self, tx: Transaction) -> Fleet:
        fleet = Fleet(seed=secrets.randbits(32))
        with tx.driver.cursor("fleet") as cursor:
            cursor.execute(f"{_SELECT} WHERE state != 'retired'".encode())
            while rows := cursor.fetchmany(_CHUNK):
                fleet.update(map(_host, rows))
        _observe_workload(tx, fleet)
        return fleet

    def _catch_up(self, tx: Transaction, fleet: Fleet) -> None:
        # Read the rows written by transactions that were running at the last snapshot, or have
        # begun since.
        _, next_id, running = self._snapshot.split(":")
        rows = tx.tuples(
            f"{_SELECT} WHERE changed >= %(first)s OR changed = ANY(%(running)s::bigint[]) "
            "OR name = ANY(%(again)s::text[])",
            first=int(next_id),
            running=[int(each) for each in running.split(",") if each],
            again=list(self._read_again),
        )
        fleet.update(_host(row) for row in rows if row[-2] != "retired")
        fleet.remove([row[0] for row in rows if row[-2] == "retired" and row[0] in fleet])


def read_hosts(tx: Transaction, condition: str, **parameters: Any) -> list[Host]:
    """Reads the hosts `h` that meet an SQL condition, without using the cache."""
    query = _HOSTS.format(memory=host_state.USABLE_MEMORY)
    rows = tx.tuples(f"{query} WHERE {condition} ORDER BY name", **parameters)
    return [_host(row) for row in rows]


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
