"""Which scheduler serves which entitlement.

A round of the gate takes a shared lock on its entitlement's lease. A move takes that lock
exclusively and raises the epoch, so the old shard can commit nothing after the move. If the new
shard has another database, the entitlement is also frozen until its jobs have been copied there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ... import __version__
from ...schemas import names
from ...schemas.access import Caller
from ...schemas.errors import Conflict, NotFound, Unavailable
from ...schemas.tables import control
from ...schemas.tables.fleet import Entitlement
from ...schemas.tables.shards import Scheduler, ShardMove
from ..db import Transaction, outbox
from ..db.database import title_of
from . import homes

# A shard that has not been heard from for this long gets no new entitlement.
ALIVE = 15.0
# An entitlement counts with its quota of hosts. Otherwise new ones would all go to one shard.
LOAD = """coalesce(sum(1 + greatest(e.hosts_used, (e.spec -> 'quota' ->> 'hosts')::numeric))
    FILTER (WHERE e.name IS NOT NULL), 0)"""


@dataclass(frozen=True)
class Process:
    id: str
    machine: str


def check_in(
    tx: Transaction, shard: str, process: Process | None = None, task_failures: int = 0
) -> None:
    """`task_failures`: workflow tasks that have failed in this process since its last check-in."""
    tx.insert(
        control.Shard,
        [{"name": shard, "seen_at": tx.now, "task_failures": task_failures}],
        "ON CONFLICT (name) DO UPDATE SET seen_at = EXCLUDED.seen_at, "
        "task_failures = shards.task_failures + EXCLUDED.task_failures",
    )
    if process:
        row = {**vars(process), "shard": shard, "version": __version__, "seen_at": tx.now}
        tx.upsert(Scheduler, [row])
    for name, pool in tx.tuples(
        "SELECT name, pool FROM entitlements WHERE shard IS NULL ORDER BY name != pool, name "
        "FOR NO KEY UPDATE SKIP LOCKED"
    ):
        tx.update(Entitlement, [{"name": name, "shard": _shard_for(tx, name, pool)}])
    begin_store_moves(tx)


def assign(tx: Transaction, entitlement: Entitlement) -> None:
    """Gives a new entitlement a shard. One that shares a pool gets that pool's shard."""
    if entitlement.shard is None or entitlement.pool != entitlement.name:
        entitlement.shard = _shard_for(tx, entitlement.name, entitlement.pool)
    if entitlement.shard in tx.group.stores and tx.get(Entitlement, entitlement.name) is None:
        entitlement.store = entitlement.shard


def _shard_for(tx: Transaction, name: str, pool: str) -> str | None:
    if pool == name:
        return least_loaded(tx)
    shard: str | None = tx.value(
        "SELECT shard FROM entitlements WHERE name = %(pool)s FOR SHARE", pool=pool
    )
    return shard


def least_loaded(tx: Transaction) -> str | None:
    # One at a time, so that each choice sees the one before.
    tx.lock("assignment to shards")
    shard: str | None = tx.value(
        f"""SELECT s.name FROM shards s LEFT JOIN entitlements e ON e.shard = s.name
        WHERE s.seen_at > %(since)s GROUP BY s.name ORDER BY {LOAD}, s.name LIMIT 1""",
        since=tx.now - ALIVE,
    )
    return shard


def live_shards(tx: Transaction) -> list[str]:
    return tx.values(
        "SELECT name FROM shards WHERE seen_at > %(since)s ORDER BY name", since=tx.now - ALIVE
    )


def by_entitlement(tx: Transaction) -> dict[str, str]:
    return dict(tx.tuples("SELECT name, shard FROM entitlements WHERE shard IS NOT NULL"))


def of_job(tx: Transaction, job: str) -> str | None:
    team = homes.of_job(tx, job).value("SELECT entitlement FROM jobs WHERE name = %(job)s", job=job)
    shard: str | None = tx.value("SELECT shard FROM entitlements WHERE name = %(team)s", team=team)
    return shard


def lease(tx: Transaction, entitlement: str) -> tuple[str | None, int]:
    """Returns its shard and epoch, which cannot change until the commit. Lock the job first."""
    tx.lock(f"shard of {entitlement}", shared=True)
    query = "SELECT shard, shard_epoch FROM entitlements WHERE name = %(name)s"
    shard, epoch = tx.tuples(query, name=entitlement)[0]
    return shard, epoch


class Frozen(Unavailable):
    """The entitlement is being moved to another database, or has just left this one."""


def require_unfrozen(tx: Transaction, entitlement: str) -> None:
    """Call it before changing an entitlement's jobs or secrets. Lock the job first."""
    if tx.has_other_stores:
        tx.lock(f"shard of {entitlement}", shared=True)
        row = tx.get(Entitlement, entitlement)
        if row and (row.moving_to is not None or row.store != tx.store):
            raise Frozen(f"entitlement {entitlement} is being moved to another database; try again")


def wait_until_frozen(tx: Transaction, entitlements: Sequence[str]) -> None:
    """Waits for the changes that began before this store learnt of the move."""
    for name in entitlements:
        tx.lock(f"shard of {name}")
        if (row := tx.get(Entitlement, name)) is None or row.moving_to is None:
            raise Unavailable(f"{title_of(tx.store)} has not learnt of the move yet")


def begin_store_moves(tx: Transaction) -> None:
    """Freezes the entitlements whose jobs are not in their shard's database."""
    if tx.has_other_stores:
        target = "CASE WHEN shard = ANY(%(stores)s) THEN shard ELSE '' END"
        pools = tx.values(
            f"UPDATE entitlements SET moving_from = store, moving_to = {target} "
            f"WHERE shard IS NOT NULL AND moving_to IS NULL AND store != {target} "
            "AND store = ANY(%(stores)s) RETURNING pool",
            stores=tx.group.stores,
        )
        tx.signal(names.SHARD_MIGRATION, pools)


def moving_in(tx: Transaction, pool: str) -> list[tuple[str, str, str, str]]:
    """Each frozen entitlement's name and store, and the move's source and target."""
    return tx.tuples(
        "SELECT name, store, moving_from, moving_to FROM entitlements "
        "WHERE pool = %(pool)s AND moving_to IS NOT NULL ORDER BY name",
        pool=pool,
    )


def switch_store(tx: Transaction, entitlements: Sequence[str]) -> None:
    query = "UPDATE entitlements SET store = moving_to WHERE name = ANY(%(names)s)"
    tx.execute(query, names=list(entitlements))


def end_store_move(tx: Transaction, entitlements: Sequence[str]) -> None:
    rows = [{"name": name, "moving_from": None, "moving_to": None} for name in entitlements]
    tx.update(Entitlement, rows)


def move(tx: Transaction, caller: Caller, name: str, target: str) -> None:
    """After this commit only `target` serves it. `ShardMigration` then moves the workflows."""
    caller.require_admin("move an entitlement to another shard")
    for member in tx.values(
        "SELECT name FROM entitlements WHERE pool = %(name)s ORDER BY 1", name=name
    ):
        tx.lock(f"shard of {member}")
    tx.execute(
        "SELECT FROM entitlements WHERE pool = %(name)s ORDER BY name FOR NO KEY UPDATE", name=name
    )
    entitlement = _require_movable(tx, name, target)
    if entitlement.shard == target:
        # It is there already. If it has never moved, record an empty move for the reply to show.
        row = {"entitlement": name, "source": target, "target": target, "author": caller.name}
        times = {"started_at": tx.now, "ended_at": tx.now}
        tx.insert(ShardMove, [row | times], "ON CONFLICT DO NOTHING")
        return
    tx.execute(
        "UPDATE entitlements SET shard = %(target)s, shard_epoch = shard_epoch + 1 "
        "WHERE pool = %(name)s",
        target=target,
        name=name,
    )
    begin_store_moves(tx)
    busy = busy_jobs(tx, name)
    record = ShardMove(
        entitlement=name,
        epoch=entitlement.shard_epoch + 1,
        source=entitlement.shard,
        target=target,
        author=caller.name,
        jobs_left=len(busy),
        started_at=tx.now,
    )
    tx.upsert(ShardMove, [record.model_dump()])
    message = f"moved entitlement {name} from {record.source or 'no shard'} to {target}"
    tx.record("entitlement.moved", message, author=caller.name, entitlement=name)
    homes.of_entitlement(tx, name).signal(names.JOB, busy)
    tx.signal(names.SHARD_MIGRATION, name)


def _require_movable(tx: Transaction, name: str, target: str) -> Entitlement:
    entitlement = tx.get(Entitlement, name)
    if entitlement is None:
        raise NotFound(f"there is no entitlement {name}")
    if entitlement.pool != name:
        raise Conflict(
            f"entitlement {name} shares the hosts of {entitlement.pool} and goes where that goes: "
            f"run `tw entitlement move {entitlement.pool} --shard {target}`"
        )
    if entitlement.moving_to is not None and entitlement.shard != target:
        raise Conflict(f"entitlement {name} is still being moved to {entitlement.shard}")
    if target not in (alive := live_shards(tx)):
        raise Conflict(
            f"no scheduler serves the shard {target}: start `tw scheduler --shard {target}`"
            + (f", or choose from {', '.join(alive)}" if alive else "")
        )
    return entitlement


def busy_jobs(tx: Transaction, pool: str, also: frozenset[str] = frozenset()) -> list[str]:
    return homes.of_entitlement(tx, pool).values(
        """SELECT j.name FROM jobs j JOIN entitlements e ON e.name = j.entitlement
        WHERE e.pool = %(pool)s AND (j.name = ANY(%(also)s::text[])
            OR EXISTS (SELECT FROM outbox WHERE kind = 'job' AND key = j.name))""",
        pool=pool,
        also=list(also),
    )


def open_move(tx: Transaction, name: str) -> ShardMove | None:
    found = tx.get(ShardMove, name)
    return found if found and found.ended_at is None else None


def note_jobs_left(tx: Transaction, moving: ShardMove, left: int) -> float:
    """Returns the move's age."""
    tx.execute(
        "UPDATE shard_moves SET jobs_left = %(left)s "
        "WHERE (entitlement, epoch) = (%(name)s, %(epoch)s)",
        left=left,
        name=moving.entitlement,
        epoch=moving.epoch,
    )
    return tx.now - moving.started_at


def restart_jobs(tx: Transaction, jobs: list[str]) -> None:
    """Signals jobs whose workflow has been terminated, even if they were signalled just before."""
    for home, its_jobs in homes.of_jobs(tx, jobs):
        for job in sorted(its_jobs):
            outbox.release_claim(home, names.JOB, job, 0)
        home.signal(names.JOB, its_jobs)


def end_move(tx: Transaction, entitlement: str, epoch: int | None) -> None:
    tx.execute(
        "UPDATE shard_moves SET jobs_left = 0, ended_at = %(now)s "
        "WHERE entitlement = %(name)s AND epoch = %(epoch)s AND ended_at IS NULL",
        now=tx.now,
        name=entitlement,
        epoch=epoch,
    )


def fleet_changed_at(tx: Transaction) -> int:
    query = "SELECT coalesce(max(changed), 0) FROM hosts"
    return sum(each.value(query) for each in {tx, tx.region})
