"""Which scheduler serves which entitlement.

A round holds its entitlement's lease, shared, until it commits. A move takes the lease alone and
raises the epoch, so that nothing decided on the old shard is committed after the move.
"""

from dataclasses import dataclass

from ... import __version__
from ...schemas.access import Caller
from ...schemas.errors import Conflict, NotFound
from ...schemas.messages.shards import WAKE_KIND
from ...schemas.tables.fleet import Entitlement
from ...schemas.tables.shards import ShardMove
from ..db import outbox
from ..db.database import Transaction

# A shard that has not been heard from for this long gets no new entitlement.
ALIVE = 15.0
# A new entitlement counts with the hosts that it may grow to, or many would pile onto one shard.
LOAD = """coalesce(sum(1 + greatest(e.hosts_used, (e.spec -> 'quota' ->> 'hosts')::numeric))
    FILTER (WHERE e.name IS NOT NULL), 0)"""
# Advisory locks: unlike shared row locks they write nothing, and cannot starve a move.
_LEASES, _ASSIGNMENT = 7_700_002, 7_700_003


@dataclass(frozen=True)
class Process:
    id: str
    machine: str


def check_in(
    tx: Transaction, shard: str, process: Process | None = None, task_failures: int = 0
) -> None:
    """`task_failures`: workflow tasks that have failed in this process since its last check-in."""
    tx.insert(
        "shards",
        [{"name": shard, "seen_at": tx.now, "task_failures": task_failures}],
        "ON CONFLICT (name) DO UPDATE SET seen_at = EXCLUDED.seen_at, "
        "task_failures = shards.task_failures + EXCLUDED.task_failures",
    )
    if process:
        row = {**vars(process), "shard": shard, "version": __version__, "seen_at": tx.now}
        tx.upsert("schedulers", ["id"], [row])
    for name, pool in tx.tuples(
        "SELECT name, pool FROM entitlements WHERE shard IS NULL ORDER BY name != pool, name "
        "FOR NO KEY UPDATE SKIP LOCKED"
    ):
        tx.update("entitlements", ["name"], [{"name": name, "shard": _home(tx, name, pool)}])


def assign(tx: Transaction, entitlement: Entitlement) -> None:
    """For one that is being applied: a new one gets a shard, and one that shares its pool's."""
    if entitlement.shard is None or entitlement.pool != entitlement.name:
        entitlement.shard = _home(tx, entitlement.name, entitlement.pool)


def _home(tx: Transaction, name: str, pool: str) -> str | None:
    if pool == name:
        return least_loaded(tx)
    shard: str | None = tx.value(
        "SELECT shard FROM entitlements WHERE name = %(pool)s FOR SHARE", pool=pool
    )
    return shard


def least_loaded(tx: Transaction) -> str | None:
    # One at a time, so that each choice sees the one before.
    tx.execute("SELECT pg_advisory_xact_lock(%(lock)s)", lock=_ASSIGNMENT)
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


def hold_lease(tx: Transaction, job: str) -> None:
    """Take it after the job's lock and before an entitlement's, then read the shard."""
    tx.execute(
        "SELECT pg_advisory_xact_lock_shared(%(leases)s, hashtext(entitlement)) "
        "FROM jobs WHERE name = %(job)s",
        leases=_LEASES,
        job=job,
    )


def move(tx: Transaction, caller: Caller, name: str, target: str) -> None:
    """From this commit on only `target` serves it. `ShardMigration` brings the workflows over."""
    caller.require_admin("move an entitlement to another shard")
    tx.execute(
        "SELECT pg_advisory_xact_lock(%(leases)s, hashtext(name)) FROM "
        "(SELECT name FROM entitlements WHERE pool = %(name)s ORDER BY name) members",
        leases=_LEASES,
        name=name,
    )
    tx.execute(
        "SELECT FROM entitlements WHERE pool = %(name)s ORDER BY name FOR NO KEY UPDATE", name=name
    )
    entitlement = _require_movable(tx, name, target)
    if entitlement.shard == target:
        # Asked again, it is the same move. One that never moved has an empty one to report.
        row = {"entitlement": name, "source": target, "target": target, "author": caller.name}
        times = {"started_at": tx.now, "ended_at": tx.now}
        tx.insert("shard_moves", [row | times], "ON CONFLICT DO NOTHING")
        return
    tx.execute(
        "UPDATE entitlements SET shard = %(target)s, shard_epoch = shard_epoch + 1 "
        "WHERE pool = %(name)s",
        target=target,
        name=name,
    )
    busy = _busy_jobs(tx, name)
    record = ShardMove(
        entitlement=name,
        epoch=entitlement.shard_epoch + 1,
        source=entitlement.shard,
        target=target,
        author=caller.name,
        jobs_left=len(busy),
        started_at=tx.now,
    )
    tx.upsert("shard_moves", ["entitlement"], [record.model_dump()])
    message = f"moved entitlement {name} from {record.source or 'no shard'} to {target}"
    tx.record("entitlement.moved", message, author=caller.name, entitlement=name)
    tx.wake("job", busy)
    tx.wake(WAKE_KIND, name)


def _require_movable(tx: Transaction, name: str, target: str) -> Entitlement:
    entitlement = tx.get(Entitlement, name)
    if entitlement is None:
        raise NotFound(f"there is no entitlement {name}")
    if entitlement.pool != name:
        raise Conflict(
            f"entitlement {name} shares the hosts of {entitlement.pool} and goes where that goes: "
            f"run `tw entitlement move {entitlement.pool} --shard {target}`"
        )
    if target not in (alive := live_shards(tx)):
        raise Conflict(
            f"no scheduler serves the shard {target}: start `tw scheduler --shard {target}`"
            + (f", or choose from {', '.join(alive)}" if alive else "")
        )
    return entitlement


def _busy_jobs(tx: Transaction, pool: str, also: frozenset[str] = frozenset()) -> list[str]:
    return tx.values(
        """SELECT j.name FROM jobs j JOIN entitlements e ON e.name = j.entitlement
        WHERE e.pool = %(pool)s AND (j.name = ANY(%(also)s::text[])
            OR EXISTS (SELECT FROM wakes WHERE kind = 'job' AND key = j.name))""",
        pool=pool,
        also=list(also),
    )


def open_move(tx: Transaction, name: str) -> ShardMove | None:
    found = tx.get(ShardMove, name)
    return found if found and found.ended_at is None else None


def jobs_to_hand_over(
    tx: Transaction, moving: ShardMove, running: frozenset[str]
) -> tuple[list[str], list[str], float]:
    """The pool's jobs that may have a workflow, the live shards, and the move's age."""
    return _busy_jobs(tx, moving.entitlement, running), live_shards(tx), tx.now - moving.started_at


def note_hand_over(tx: Transaction, moving: ShardMove, left: int, ended: list[str]) -> bool:
    """`ended`: jobs whose workflow was terminated. True if the move is over."""
    noted = tx.execute(
        "UPDATE shard_moves SET jobs_left = %(left)s, ended_at = %(ended_at)s "
        "WHERE entitlement = %(name)s AND epoch = %(epoch)s",
        left=left,
        ended_at=None if left else tx.now,
        name=moving.entitlement,
        epoch=moving.epoch,
    )
    for job in sorted(ended):
        outbox.release_claim(tx, "job", job, 0)
    tx.wake("job", ended)
    return bool(noted) and not left


def fleet_changed_at(tx: Transaction) -> int:
    return int(tx.value("SELECT coalesce(max(changed), 0) FROM hosts"))
