"""The activities of `JobControl`: a round of the gate, and the allocator's reservation."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from temporalio import activity

from ..planning.gate import partial, room
from ..planning.gate.changes import JobChanges
from ..planning.gate.round import only_wants_room, poll_interval, run_round
from ..planning.gate.state import JobState
from ..planning.placement import PartlyPlaced, reserve_room
from ..planning.records import Job
from ..planning.restores import why_job_is_blocked
from ..schemas import names
from ..schemas.messages.job_control import (
    ALLOCATE,
    RUN_ROUND,
    Results,
    RoundInput,
    RoundResult,
    Shard,
)
from ..schemas.settings import Settings
from ..schemas.taskcontrol import MAX_LIST_ENTRIES, Request
from ..store.broker.fleet_cache import FleetCache
from ..store.db import Database, Transaction, outbox
from ..store.directory import recovery, shards
from ..store.shard import bookmarks, job_changes, job_state, jobs, starved
from . import faults
from .context import Control
from .placer import StoredPlacer

# For a smaller job, keeping a bookmark would cost about as much as it saves.
FEWEST_FOR_PARTIAL_ROUNDS = 50
_GANG_TRIES = 5
_POLL_WHILE_BLOCKED, _POLL_WHILE_FROZEN = 10.0, 1.0
# Keeps a request, which passes through Temporal twice, well under its 2 MiB limit.
_MOST_REQUEST_BYTES = 1_500_000


def activities(control: Control) -> list[Callable[..., Any]]:
    database, settings = control.database, control.settings

    @activity.defn(name=RUN_ROUND)
    async def run_round(given: RoundInput) -> RoundResult:
        # An earlier attempt may have committed and then lost its result, with the commands in it.
        given.resend |= activity.info().attempt > 1
        result = await control.in_thread(round_for, database, settings, given, control.fleet)
        moved_to = result.moved_to
        if moved_to and settings.temporal_of(moved_to.name) != settings.temporal_of(given.shard):
            # A workflow cannot continue in another Temporal. It ends, and the outbox restarts it.
            return RoundResult()
        control.brokers.wake(result.hosts(), settings.route(given.shard))
        return result

    @activity.defn(name=ALLOCATE)
    async def allocate(given: RoundInput) -> RoundResult:
        """Reserves destinations, then runs the round that they make possible."""
        await control.in_thread(allocate_for, database, settings, control.fleet, given)
        return await run_round(given.model_copy(update={"allocated": True}))

    return [run_round, allocate]


def allocate_for(
    database: Database, settings: Settings, cache: FleetCache, given: RoundInput
) -> None:
    database = database.of_shard(given.shard)
    with faults.shown(database, names.JOB, given.job):
        for _ in range(_GANG_TRIES):
            with suppress(PartlyPlaced):
                database.run(_allocate, settings, cache, given)
                return


def _allocate(tx: Transaction, settings: Settings, cache: FleetCache, given: RoundInput) -> None:
    state = load_job(tx, settings, given)
    if isinstance(state, JobState):
        job_changes.save(tx, _place(tx, cache, JobChanges(state, state)))


def _place(tx: Transaction, cache: FleetCache, unsaved: JobChanges) -> JobChanges:
    """Finds hosts and writes the new placements. Returns all the changes that are left to write."""
    placer = StoredPlacer(tx, cache, unsaved.after.job.name)
    reserved = reserve_room(unsaved.after, placer)
    job_changes.save_placements(tx, reserved, placer)
    saved = replace(unsaved.before, placements=reserved.after.placements)
    return JobChanges(saved, unsaved.then(reserved).after)


def round_for(
    database: Database, settings: Settings, given: RoundInput, cache: FleetCache | None = None
) -> RoundResult:
    """With `cache`, a round that only wants hosts finds them itself, and goes on to use them."""
    database = database.of_shard(given.shard)
    stamp = database.run(outbox.begin_step, names.JOB, given.job)
    with faults.shown(database, names.JOB, given.job):
        with suppress(PartlyPlaced):
            return database.run(_round, settings, given, stamp, cache)
        return database.run(_round, settings, given, stamp, None)


def _round(
    tx: Transaction, settings: Settings, given: RoundInput, stamp: int, cache: FleetCache | None
) -> RoundResult:
    job = _lock(tx, given)
    if isinstance(job, RoundResult):
        if not job.moved_to:
            outbox.end_step(tx, names.JOB, given.job, stamp, job.again)
        return job
    signals = bookmarks.read(tx, job.name) if job.count >= FEWEST_FOR_PARTIAL_ROUNDS else None
    changes, result, part = _plan(tx, settings, given, job, signals)
    if cache and part is None and only_wants_room(changes, result):
        # Do here what `allocate` would do next, which saves a trip through Temporal.
        placed = _place(tx, cache, changes)
        job_state.load_surroundings(tx, [placed.after], settings.suspect_after)
        next_input = given.model_copy(update={"results": Results(), "allocated": True})
        second, result = run_round(placed.after, next_input)
        changes = placed.then(second)
    result.history_limit = settings.history_limit
    job_changes.save(tx, changes)
    if result.offer:
        result.offer.request = _cut_to_size(tx, result.offer.request)
    # If the workflow is terminated during a call, the outbox entry must be there to restart it.
    in_flight = result.allocate or result.offer or given.calling or given.fetching or result.fetches
    again = min(result.again or outbox.REDELIVERY, outbox.REDELIVERY) if in_flight else result.again
    outbox.end_step(tx, names.JOB, given.job, stamp, again)
    if signals:
        bookmarks.write(tx, job.name, signals, partial.bookmark_after(changes, part))
    if (refused_at := room.refused_at(changes.after)) is not None:
        starved.mark(tx, given.job, refused_at, poll_interval(changes.after))
    return result


def _plan(
    tx: Transaction,
    settings: Settings,
    given: RoundInput,
    job: Job,
    signals: bookmarks.Signals | None,
) -> tuple[JobChanges, RoundResult, partial.Part | None]:
    """A partial round if that is enough, and else a whole one."""
    if signals and signals.bookmark:
        part = partial.choose_part(signals.bookmark, signals.reported, given, tx.now)
        if part and len(part.slots) <= job.count / 2:
            state = job_state.load_locked(tx, job, settings.suspect_after, part.slots)
            if planned := partial.run_partial_round(state, given, part):
                return *planned, part
    return *run_round(job_state.load_locked(tx, job, settings.suspect_after), given), None


def load_job(tx: Transaction, settings: Settings, given: RoundInput) -> JobState | RoundResult:
    job = _lock(tx, given)
    if isinstance(job, RoundResult):
        return job
    return job_state.load_locked(tx, job, settings.suspect_after)


def _lock(tx: Transaction, given: RoundInput) -> Job | RoundResult:
    """The locked job, or the result to return if this workflow may not work on it now."""
    job = job_state.lock(tx, given.job)
    # After a restore, the database may not have the job.
    if job is None or not job.revision:
        return RoundResult()
    try:
        shards.require_unfrozen(tx, job.entitlement)
    except shards.Frozen as frozen:
        return RoundResult(again=_POLL_WHILE_FROZEN, details=str(frozen))
    strays, is_paused = recovery.strays_concerning(tx, job)
    if why := why_job_is_blocked(job.name, strays, is_paused=is_paused):
        jobs.set_waiting(tx, given.job, why)
        return RoundResult(again=_POLL_WHILE_BLOCKED, details=why)
    shard, epoch = shards.lease(tx, job.entitlement)
    if shard is not None and (shard, epoch) != (given.shard, given.shard_epoch):
        return RoundResult(moved_to=Shard(name=shard, epoch=epoch))
    return job


def _cut_to_size(tx: Transaction, request: Request) -> Request:
    """Shortens the lists of a request that is too large, and stores the whole for the API."""
    lists = ("pending", "completed", "notices", "unhealthy", "tasks")
    more = f"/api/v1/jobs/{request.job}/task-control?sequence={request.sequence}"
    cut, longest = request, max(len(getattr(request, name)) for name in lists)
    while longest > MAX_LIST_ENTRIES or (
        longest > 100 and len(cut.model_dump_json()) > _MOST_REQUEST_BYTES
    ):
        longest = MAX_LIST_ENTRIES if longest > MAX_LIST_ENTRIES else longest // 2
        shortened = {name: getattr(request, name)[:longest] for name in lists}
        cut = request.model_copy(update={**shortened, "more": more})
    if cut is not request:
        jobs.keep_whole_request(tx, request)
    return cut
