"""Two hosts trading owners and tasks.

A swap is nothing but its two holds, whose owner is `swap/HOST+HOST`. The gate stops the tasks in
place. One transaction then gives both hosts up and books each task on the other, so no quota is
passed and no third party gets a host in between. A swap that cannot finish just ends its holds,
and the tasks start again where they were.
"""

from typing import Any

from ...planning.accounts import DoesNotFit
from ...planning.gate.lifecycle import vacate
from ...planning.gate.records import Placement
from ...planning.rebalance import Swap
from ...schemas.settings import Settings
from ...schemas.units import format_duration
from ..broker import hosts
from ..db import outbox
from ..db.database import Database, Transaction
from ..gate.ledger import Ledger
from ..shard.job_state import StoredJob

KIND = "swap"
# Tasks that have stopped stay down while others wait for their controllers, so this is short.
PATIENCE = 180.0
_LOOK_AGAIN = 5.0


class _CalledOff(Exception):
    pass


def begin(tx: Transaction, author: str, swap: Swap) -> bool:
    """False if either host has changed since the plan was made."""
    pair = [swap.host, swap.other_host]
    hosts.lock_hosts(tx, pair)
    owners = dict(
        tx.tuples(
            "SELECT name, owner FROM hosts WHERE name = ANY(%(pair)s) AND closed = '' "
            "AND lent_to IS NULL AND NOT offered AND tenants = ("
            "    SELECT count(*) FROM unnest(%(sources)s::text[]) source WHERE source = name)",
            pair=pair,
            sources=[move.source for move in swap.moves],
        )
    )
    if owners != {swap.host: swap.pool, swap.other_host: swap.other_pool}:
        return False
    key = "+".join(pair)
    hold = {
        "owner": f"{KIND}/{key}",
        "cause": "rebalance",
        "phase": "draining",
        "action": "stop_in_place",
        "ends_at": tx.now + PATIENCE,
        "note": swap.reason,
    }
    tx.insert("holds", [hold | {"host": host} for host in pair])
    _announce(tx, pair, "swap.began", f"are drained to trade places: {swap.reason}", author)
    tx.wake(KIND, key)
    return True


def look(database: Database, settings: Settings, key: str) -> float | None:
    """Returns when to look again, or None once the swap is over."""
    stamp = database.run(outbox.begin_look, KIND, key)
    try:
        return database.run(_advance, settings, key, stamp)
    except (_CalledOff, DoesNotFit) as why:
        database.run(_call_off, key, stamp, str(why))
        return None


def _advance(tx: Transaction, settings: Settings, key: str, stamp: int) -> float | None:
    pair, again = key.split("+"), None
    placed = _placed(tx, pair)
    # Locked first, so that no round of the gate can start a task again from here on.
    jobs = [
        StoredJob(tx, job, settings.suspect_after) for job in sorted({row.job for row in placed})
    ]
    ledger = Ledger(tx)
    ledger.lock_entitlements({row.entitlement for row in placed})
    ledger.lock_hosts(pair)
    holds = tx.rows(
        "SELECT o.id, o.owner, o.ends_at, h.name, h.state FROM holds o "
        "JOIN hosts h ON h.name = o.host WHERE o.host = ANY(%(pair)s) AND o.phase != 'ended'",
        pair=pair,
    )
    if any(hold.owner == f"{KIND}/{key}" for hold in holds):
        for hold in holds:
            if hold.owner != f"{KIND}/{key}" or hold.state != "healthy":
                raise _CalledOff(f"{hold.name} has become unavailable")
        if any(row.volume_id for row in placed):
            raise _CalledOff("a volume has been made on one of them")
        if placed == _placed(tx, pair) and all(_is_drained(job, pair) for job in jobs):
            _exchange(tx, settings, key, jobs)
        elif tx.now > holds[0].ends_at:
            raise _CalledOff(f"their tasks were not let go within {format_duration(PATIENCE)}")
        else:
            again = _LOOK_AGAIN
    outbox.end_look(tx, KIND, key, stamp, again)
    return again


def _placed(tx: Transaction, pair: list[str]) -> list[Any]:
    return tx.rows(
        "SELECT job, index, host, entitlement, volume_id FROM placements "
        "WHERE host = ANY(%(pair)s) AND tenant ORDER BY job, index, host",
        pair=pair,
    )


def _is_drained(job: StoredJob, pair: list[str]) -> bool:
    state = job.state
    return all(
        state.tasks[index].host == host
        and state.tasks[index].role == "regular"
        and not state.is_live(state.tasks[index])
        and index not in state.operations
        for index, host in state.placements
        if host in pair
    )


def _exchange(tx: Transaction, settings: Settings, key: str, jobs: list[StoredJob]) -> None:
    pair = key.split("+")
    other = dict(zip(pair, reversed(pair), strict=True))
    trips: dict[str, dict[int, str]] = {}
    for job in jobs:
        for task in job.state.tasks.values():
            if task.host in other:
                trips.setdefault(job.state.job.name, {})[task.index] = other[task.host]
                vacate(job.state, task, keep_volume=False)
        job.save()
    _end_holds(tx, key)
    for name, destinations in trips.items():
        job, ledger = StoredJob(tx, name, settings.suspect_after), Ledger(tx)
        ledger.lock_hosts(pair, ports=True)
        state = job.state
        for index, host in destinations.items():
            task = state.tasks[index]
            revision = state.revisions[task.revision]
            blank = Placement(index, host, revision.spec.entitlement)
            state.placements[index, host] = ledger.reserve(revision, blank, is_new=True)
            task.host, task.replacement = host, True
            start = state.operations[index] = state.new_operation(
                task, "start", "rebalance", task.revision
            )
            start.gated, start.only_host, start.to_host = False, host, host
        job.save(ledger)
    _announce(tx, pair, "swap.done", "have traded places")


def _call_off(tx: Transaction, key: str, stamp: int, why: str) -> None:
    if _end_holds(tx, key):
        _announce(tx, key.split("+"), "swap.called_off", f"stay as they are: {why}")
    outbox.end_look(tx, KIND, key, stamp, None)


def _end_holds(tx: Transaction, key: str) -> bool:
    pair = hosts.lock_hosts(tx, key.split("+"))
    ended = tx.execute(
        "UPDATE holds SET phase = 'ended' WHERE owner = %(owner)s AND phase != 'ended'",
        owner=f"{KIND}/{key}",
    )
    hosts.refresh_closed(tx, pair)
    return ended > 0


def _announce(
    tx: Transaction, pair: list[str], kind: str, what: str, author: str = "opentwine"
) -> None:
    hosts.refresh_closed(tx, pair)
    hosts.wake_jobs_on(tx, pair)
    for host in pair:
        tx.record(kind, f"{' and '.join(pair)} {what}", author=author, host=host)
