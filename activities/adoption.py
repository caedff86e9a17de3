"""Adopts strays: records them as tasks of their jobs, without restarting them."""

from typing import Any

from ..formats.documents import parse_job
from ..planning import adoption
from ..planning.adoption import Found
from ..planning.records import Attempt
from ..schemas.access import Caller
from ..schemas.errors import Conflict
from ..schemas.messages.agent_api import Description
from ..schemas.tables.jobs import Job
from ..schemas.views.recovery import Decided, StrayChoice
from ..store.broker import host_state
from ..store.db import Transaction
from ..store.directory import homes, recovery
from ..store.shard import job_changes, job_state, jobs, owners, region_copies, secrets, strays
from ..store.shard.claims import ClaimingReservations
from . import job_commands


def adopt(tx: Transaction, caller: Caller, choice: StrayChoice, silent_after: float) -> Decided:
    """Adopts the chosen strays in one transaction, since they may have swapped hosts."""
    caller.require_fleet_operator("adopt strays")
    for each in tx.each_store():
        secrets.lock(each, shared=True)
    chosen = strays.chosen(tx, choice)
    rows = [row for row in chosen if not row.obstacle]
    if not rows:
        first = chosen[0]
        raise Conflict(f"task {first.index} of job {first.job} on {first.host} {first.obstacle}")
    by_store: dict[str, list[Any]] = {}
    for row in rows:
        # The strays of a job that no store knows are kept in the region's.
        home = homes.of_job(tx, row.job)
        if home.get(Job, row.job) is None:
            home = region_copies.store_for_changes(tx, row.entitlement)
        by_store.setdefault(home.store, []).append(row)
    for store, its_rows in by_store.items():
        _adopt(tx.at(store), caller, its_rows, silent_after)
    for store in {*by_store, *(row.store for row in rows)}:
        its_rows = [*by_store.get(store, ()), *(row for row in rows if row.store == store)]
        strays.remove(tx.at(store), list({strays.key_of(row) for row in its_rows}))
    # A report that arrived during this transaction was recorded for neither stray nor attempt.
    recovery.ask_for_full_heartbeats(tx, {row.host for row in rows})
    return strays.decided(tx, len(rows))


def _adopt(tx: Transaction, caller: Caller, rows: list[Any], silent_after: float) -> None:
    by_job: dict[str, list[Found]] = {}
    for row in rows:
        by_job.setdefault(row.job, []).append(_found(row, tx.now))
    states = []
    for name, found in sorted(by_job.items()):
        numbers = _record_revisions(tx, caller, name, found, rows[0].found_at)
        for each, number in zip(found, numbers, strict=True):
            each.attempt.revision = number
        state = job_state.load(tx, name, silent_after, revisions=numbers)
        assert state is not None
        state.hosts |= host_state.load(tx, {each.attempt.host for each in found}, silent_after)
        states.append(state)
    reservations = ClaimingReservations(tx)
    reservations.lock_entitlements({name for state in states for name in state.pools})
    reservations.lock_hosts({name for state in states for name in state.hosts}, ports=True)
    undecided = {name: strays.indexes_of(tx, name) for name in by_job}
    for changes in adoption.take_places(states, by_job, undecided, reservations):
        job_changes.save(tx, changes, reservations)


def _found(row: Any, now: float) -> Found:
    told = Description.model_validate_json(row.description)
    # The job's own fields, such as its controller, are those of when the task was started.
    fields = told.spec.to_apply() | told.job_fields | {"name": row.job}
    attempt = Attempt(
        row.index, row.generation, row.host, 0, told.ports, told.gpus, row.state, row.serial
    )
    attempt.healthy, attempt.pid, attempt.restarts = row.healthy, row.pid, row.restarts
    attempt.started_at, attempt.changed_at = None if row.state == "preparing" else now, now
    spec = parse_job({key: value for key, value in fields.items() if value is not None})
    return Found(attempt, told, spec)


def _record_revisions(
    tx: Transaction, caller: Caller, name: str, found: list[Found], found_at: float
) -> list[int]:
    entitlements = [each.spec.entitlement for each in found]
    owners.reserve_name(tx, name, entitlements[0])
    state = job_state.load(tx, name, revisions=jobs.revision_numbers(tx, name))
    assert state is not None
    context = job_commands.context_for(tx, job_commands.Origin(caller), state, *entitlements)
    restored_at = recovery.last_began_at(tx) or found_at
    return job_commands.commit(tx, adoption.record_revisions(state, context, found, restored_at))
