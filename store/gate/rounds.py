"""The gate's two transactions: a round, and the allocator's reservation."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ...planning.allocator import Allocation, Demand, allocate
from ...planning.gate.records import Revision
from ...planning.gate.round import run_round
from ...planning.reservation import PartlyPlaced, reserve_room
from ...schemas.messages.job_control import RoundInput, RoundResult, Shard
from ...schemas.settings import Settings
from ...schemas.taskcontrol import MAX_LIST_ENTRIES, Request
from ..broker.fleet_cache import FleetCache
from ..db import outbox
from ..db.database import Database, Transaction
from ..directory import shards
from ..pooling import pool_room
from ..recovery import holding
from ..shard.job_state import JOB_CHANNEL, StoredJob
from .ledger import Ledger

_FAILURE_MEMORY = 3600.0
_CRASHES_THAT_COUNT = 3
_MOST_AVOIDED = 5000
_GANG_TRIES = 5
_HELD_POLL = 10.0
# Keeps a request, which passes through Temporal twice, well under its 2 MiB limit.
_MOST_REQUEST_BYTES = 1_500_000


class StoredBooks(Ledger):
    def __init__(
        self, tx: Transaction, cache: FleetCache, job: str, *, rehearsal: bool = False
    ) -> None:
        super().__init__(tx)
        self._cache, self._job, self._rehearsal = cache, job, rehearsal

    def propose(self, demand: Demand, *, is_new_work: bool) -> Allocation:
        # What this transaction has booked so far must be in the rows that the cache reads.
        self.commit()
        demand, halted = pool_room.narrowed(self._tx, demand)
        with self._cache.current(self._tx, uncommitted=self.hosts) as fleet:
            if is_new_work and not self._rehearsal:
                fleet.observe(demand.shape, demand.count)
            allocation = allocate(fleet, demand)
        if len(allocation.choices) == demand.count:
            return allocation
        shortage = pool_room.Shortage(self._tx, self, self._cache, self._job)
        return replace(allocation, note=halted or shortage.relieve(demand, allocation))

    def open(self, hosts: Collection[str], *, ports: bool, wait: bool) -> None:
        self.lock_hosts(hosts, ports=ports, wait=wait)

    def ruled_out(self, revision: Revision) -> Mapping[str, Collection[str]]:
        return {
            f"port {port} is taken": self._tx.values(
                "SELECT host FROM placements "
                "WHERE taken_ports != '{}' AND taken_ports @> ARRAY[%(port)s::int]",
                port=port,
            )
            for port in revision.spec.ports.values()
            if port != "auto"
        }

    def avoided(self) -> Collection[str]:
        return self._tx.values(
            """(SELECT host FROM attempts WHERE job = %(job)s AND changed_at > %(since)s
                AND NOT healthy AND (restarts >= %(crashes)s OR ports_in_use != '{}'
                    OR exit_code BETWEEN 1 AND 127))
            UNION (SELECT host FROM holds WHERE phase = 'notice' LIMIT %(most)s)""",
            job=self._job,
            since=self._tx.now - _FAILURE_MEMORY,
            crashes=_CRASHES_THAT_COUNT,
            most=_MOST_AVOIDED,
        )


def allocate_for(
    database: Database, settings: Settings, cache: FleetCache, given: RoundInput
) -> int:
    """Reserves destinations for a job's operations, and returns how many."""
    for _ in range(_GANG_TRIES):
        try:
            return database.run(_allocate, settings, cache, given)
        except PartlyPlaced:
            continue
    return 0


def _allocate(tx: Transaction, settings: Settings, cache: FleetCache, given: RoundInput) -> int:
    if _held(tx, given.job) is not None:
        return 0
    stored = StoredJob(tx, given.job, settings.suspect_after)
    books = StoredBooks(tx, cache, given.job)
    if _moved_to(tx, given):
        return 0
    books.lock_entitlements(stored.state.pools)
    placed = reserve_room(stored.state, books)
    stored.save(books)
    return placed


def round_for(database: Database, settings: Settings, given: RoundInput) -> RoundResult:
    stamp = database.run(outbox.begin_look, "job", given.job)
    return database.run(_round, settings, given, stamp)


def _round(tx: Transaction, settings: Settings, given: RoundInput, stamp: int) -> RoundResult:
    if held := _held(tx, given.job):
        outbox.end_look(tx, "job", given.job, stamp, held.again)
        return held
    stored = StoredJob(tx, given.job, settings.suspect_after)
    if shard := _moved_to(tx, given):
        return RoundResult(moved_to=shard)
    state = stored.state
    result = run_round(state, given)
    result.history_limit = settings.history_limit
    stored.save()
    if result.offer:
        result.offer.request = _cut_to_size(tx, result.offer.request)
    # What is in flight dies with the workflow, so the wake must outlive it.
    in_flight = result.allocate or result.offer or given.calling or given.fetching or result.fetches
    again = min(result.again or outbox.PATIENCE, outbox.PATIENCE) if in_flight else result.again
    starved = any(op.no_room and op.to_host is None for op in state.operations.values())
    outbox.end_look(tx, "job", given.job, stamp, again, starved)
    return result


def _held(tx: Transaction, job: str) -> RoundResult | None:
    """After a restore, a job may be gone from the database, or have to stand still."""
    if not tx.value("SELECT revision FROM jobs WHERE name = %(job)s FOR NO KEY UPDATE", job=job):
        return RoundResult()
    if why := holding.why_job_is_held(tx, job):
        if tx.execute(
            "UPDATE jobs SET waiting = %(why)s, waiting_since = %(now)s "
            "WHERE name = %(job)s AND waiting != %(why)s",
            why=why,
            now=tx.now,
            job=job,
        ):
            tx.notify(JOB_CHANNEL, [job])
        return RoundResult(again=_HELD_POLL)
    return None


def _moved_to(tx: Transaction, given: RoundInput) -> Shard | None:
    """Where the job belongs, if that is not where this round runs. Holds until the commit."""
    shards.hold_lease(tx, given.job)
    name, epoch = tx.tuples(
        "SELECT e.shard, e.shard_epoch FROM jobs j JOIN entitlements e ON e.name = j.entitlement "
        "WHERE j.name = %(job)s",
        job=given.job,
    )[0]
    moved = name is not None and (name, epoch) != (given.shard, given.shard_epoch)
    return Shard(name=name, epoch=epoch) if moved else None


def _cut_to_size(tx: Transaction, request: Request) -> Request:
    lists = ("pending", "completed", "notices", "unhealthy", "tasks")
    longest = max(len(getattr(request, name)) for name in lists)
    limit, cut = MAX_LIST_ENTRIES, request
    while longest > limit or (longest > 100 and len(cut.model_dump_json()) > _MOST_REQUEST_BYTES):
        more = f"/api/v1/jobs/{request.job}/task-control?sequence={request.sequence}"
        shortened = {name: getattr(request, name)[:limit] for name in lists}
        cut, longest = request.model_copy(update={**shortened, "more": more}), min(longest, limit)
        limit = limit if len(cut.model_dump_json()) <= _MOST_REQUEST_BYTES else limit // 2
    if cut is not request:
        row = {"job": request.job, "sequence": request.sequence, "body": request.model_dump_json()}
        tx.upsert("whole_requests", ["job"], [row])
    return cut


def whole_request(tx: Transaction, request: Request) -> Request:
    body = tx.value(
        "SELECT body FROM whole_requests WHERE job = %(job)s AND sequence = %(sequence)s",
        job=request.job,
        sequence=request.sequence,
    )
    return Request.model_validate_json(body) if body else request
