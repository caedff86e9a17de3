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
_SELECT = f"""SELECT name, cpu, memory, disk, datacenter, power_domain, rack, labels, type,
    gpu_model, gpus_used, cpu_used, memory_used, disk_used, {host_state.POOL},
    CASE WHEN offered AND lent_to IS NULL THEN owner END, profile, drivers, closed, state, changed
    FROM hosts h"""


class FleetCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fleet: Fleet | None = None
        self._snapshot = ""
        self._server = 0.0
        self._doubtful: set[str] = set()

    @contextmanager
    def current(self, tx: Transaction, uncommitted: Collection[str] = ()) -> Iterator[Fleet]:
        """The fleet as `tx` sees it, for this thread alone. Take no row lock while holding it.

        `uncommitted` names the hosts that `tx` has written. The next user reads them again.
        """
        with self._lock:
            self._doubtful.update(uncommitted)
            # A snapshot leaves its own transaction out of those that are running.
            snapshot, server = tx.tuples(
                "SELECT concat(pg_current_snapshot(), ',', pg_current_xact_id_if_assigned()), "
                "extract(epoch FROM pg_postmaster_start_time())"
            )[0]
            # After a failover or a restore, transaction ids say nothing about what was seen.
            if self._fleet is None or server != self._server:
                self._fleet, self._server = self._load(tx), server
            else:
                self._catch_up(tx, self._fleet)
            self._snapshot, self._doubtful = snapshot, set(uncommitted)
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
        # Whatever the last snapshot could not see was written by a transaction that was either
        # running then, or not yet begun.
        _, first_unborn, running = self._snapshot.split(":")
        rows = tx.tuples(
            f"{_SELECT} WHERE changed >= %(first)s OR changed = ANY(%(running)s::bigint[]) "
            "OR name = ANY(%(doubtful)s::text[])",
            first=int(first_unborn),
            running=[int(each) for each in running.split(",") if each],
            doubtful=list(self._doubtful),
        )
        fleet.update(_host(row) for row in rows if row[-2] != "retired")
        fleet.remove([row[0] for row in rows if row[-2] == "retired" and row[0] in fleet])


def read_hosts(tx: Transaction, condition: str, **parameters: Any) -> list[Host]:
    """The hosts `h` that meet an SQL condition, past the cache."""
    rows = tx.tuples(f"{_SELECT} WHERE {condition} ORDER BY name", **parameters)
    return [_host(row) for row in rows]


def _host(row: tuple[Any, ...]) -> Host:
    fields: tuple[Any, ...] = (*row[:7], host_state.matchable_labels(row[7], row[8]), *row[9:-2])
    return Host(*fields)


def _observe_workload(tx: Transaction, fleet: Fleet) -> None:
    """The packing policy keeps GPUs usable for the kinds of task that the region runs."""
    for count, spec in tx.tuples(
        "SELECT j.count, r.spec FROM jobs j JOIN revisions r ON (r.job, r.number) = "
        "(j.name, j.revision) WHERE j.goal = 'run' AND (r.spec -> 'resources' ->> 'gpu')::float > 0"
    ):
        fleet.observe(shape_of(JobSpec.model_validate(spec)), count)
