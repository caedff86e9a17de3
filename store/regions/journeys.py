"""Global rollouts that start in this region."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass

from ...formats.documents import parse_job
from ...planning import regions as planning
from ...planning.diff import changed_fields
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict, Forbidden, NotFound
from ...schemas.job import JobSpec
from ...schemas.messages.regions import WAKE_KIND, GlobalStatus, Journey, Leg, Order
from ...schemas.plan import JobPlan
from ...schemas.tables.jobs import Job
from ...schemas.tables.regions import GlobalRollout
from ...schemas.units import format_duration
from .. import admission
from ..db import outbox
from ..db.database import Transaction
from ..directory import peers
from ..plan import plan_job

_JOB_LOCKS = 7_700_004


@dataclass(frozen=True)
class Errand:
    id: int
    region: str
    order: Order


def admit(tx: Transaction, caller: Caller, local: str, spec: JobSpec) -> None:
    """Refuses what can be known here. Each other region judges for itself when its turn comes."""
    caller.require_manager(spec.entitlement)
    if not spec.regions:
        raise BadInput(f"job {spec.name} has no `regions`")
    known = [each.name for each in peers.list_regions(tx, caller, local)]
    for region in spec.regions:
        if region.name not in known:
            raise BadInput(
                f"job {spec.name}: there is no region {region.name}, only {', '.join(known)}. "
                f"An admin can add it with `tw region add {region.name} --url URL`"
            )
        regional = parse_job(planning.regional_spec(spec, region))
        if region.name == local:
            admission.admit(tx, caller, regional, tx.get(Job, spec.name))
            admission.secret_versions(tx, regional)
    latest = _latest(tx, spec.name)
    if latest and latest.ended_at is None and not caller.may_manage(latest.entitlement):
        raise Forbidden(f"the name {spec.name} is taken by a job of another entitlement")


def plan(tx: Transaction, caller: Caller, local: str, spec: JobSpec) -> JobPlan:
    admit(tx, caller, local, spec)
    last = _latest(tx, spec.name, spec.entitlement)
    here = next((each for each in spec.regions if each.name == local), None)
    if here:
        found = plan_job(tx, caller, parse_job(planning.regional_spec(spec, here)))
        found.notes.append(f"the changes and tasks above are those of {local}")
    else:
        changes = changed_fields(last.spec, spec.document()) if last else []
        found = JobPlan(name=spec.name, action="none" if last else "create", changes=changes)
    if found.action == "none" and not _is_proven(last, spec):
        found.action = "update"
    for number, leg in enumerate(planning.set_out(spec, proven=False).regions, 1):
        bake = f", then bake for {format_duration(leg.bake)}" if leg.bake else ""
        found.notes.append(f"{number}. {leg.region}: {leg.count} task(s){bake}")
    undo = "reverts the regions before" if spec.update.auto_revert else "reverts nothing"
    found.notes.append(f"a failure stops it and {undo}")
    return found


def start(tx: Transaction, caller: Caller, local: str, spec: JobSpec) -> GlobalStatus:
    """Supersedes one that is under way, unless that has the same spec."""
    _lock(tx, spec.name)
    admit(tx, caller, local, spec)
    last = _latest(tx, spec.name)
    if last and last.ended_at is None:
        journey = Journey.model_validate(last.journey)
        if journey.state == "running" and last.spec == spec.document():
            return _status(last)
        planning.call_off(journey, f"{caller.name} applied the job again")
        journey.state = "superseded"
        _save(tx, last, journey, caller.name)
    row = GlobalRollout(
        job=spec.name,
        entitlement=spec.entitlement,
        spec=spec.document(),
        author=caller.name,
        by_admin=caller.role == "admin",
        nonce=uuid.uuid4().hex,
        journey=planning.set_out(spec, proven=_is_proven(last, spec)).model_dump(),
        started_at=tx.now,
    )
    tx.save(row)
    order = ", ".join(each.name for each in spec.regions)
    _record(tx, row, "started", f"began a rollout through {order}", caller.name)
    tx.wake(WAKE_KIND, spec.name)
    return _status(row)


def _is_proven(last: GlobalRollout | None, spec: JobSpec) -> bool:
    return bool(last and last.spec == spec.document() and last.journey["state"] == "succeeded")


def cancel(tx: Transaction, caller: Caller, job: str) -> GlobalStatus:
    _lock(tx, job)
    row = _require(tx, caller, job)
    caller.require_manager(row.entitlement)
    if row.ended_at is not None:
        raise Conflict(f"job {job} has no global rollout under way")
    journey = Journey.model_validate(row.journey)
    planning.call_off(journey, f"{caller.name} cancelled it")
    _save(tx, row, journey, caller.name)
    tx.wake(WAKE_KIND, job)
    return _status(row)


def status(tx: Transaction, caller: Caller, job: str, id: int | None = None) -> GlobalStatus:
    """Of the job's latest global rollout, or of the one with this id."""
    return _status(_require(tx, caller, job, id))


def _require(tx: Transaction, caller: Caller, job: str, id: int | None = None) -> GlobalRollout:
    caller.require_reader()
    row = tx.get(GlobalRollout, id) if id else _latest(tx, job)
    if row is None or row.job != job:
        raise NotFound(f"no global rollout of job {job} was started in this region")
    caller.require_reader(row.entitlement)
    return row


def next_errand(tx: Transaction, local: str, job: str) -> Errand | None:
    row = _latest(tx, job)
    journey = Journey.model_validate(row.journey) if row else None
    leg = planning.current_leg(journey) if journey else None
    if row is None or journey is None or leg is None:
        return None
    spec = JobSpec.model_validate(row.spec)
    region = spec.regions[journey.regions.index(leg)]
    reverts = planning.wants_revert_order(journey, leg)
    order = Order(
        job=job,
        entitlement=row.entitlement,
        author=row.author if leg.region == local else f"{row.author} in {local}",
        by_admin=row.by_admin,
        request_id=row.nonce + ("-revert" if reverts else ""),
        spec=planning.regional_spec(spec, region) if leg.state == "pending" else None,
        revert_to=leg.previous if reverts else None,
        revision=leg.revision,
        rollout=leg.rollout,
    )
    return Errand(row.id, leg.region, order)


def note(
    tx: Transaction, errand: Errand, stamp: int, outcome: Callable[[Journey, Leg, float], None]
) -> float | None:
    """Ends a look with what came of its errand, and returns the pause until the next."""
    job = errand.order.job
    _lock(tx, job)
    row = tx.get(GlobalRollout, errand.id)
    assert row is not None
    journey, again = Journey.model_validate(row.journey), None
    leg = planning.current_leg(journey)
    if leg and leg.region == errand.region:
        before = leg.state
        outcome(journey, leg, tx.now)
        if leg.state != before:
            detail = f": {leg.reason}" if leg.reason else ""
            _record(tx, row, f"region.{leg.state}", f"{leg.region} is {leg.state}{detail}")
        _save(tx, row, journey)
    if journey.is_open:
        moved_on = planning.current_leg(journey) is not leg
        again = 0 if moved_on else planning.pause(journey, tx.now - row.started_at, tx.now)
    outbox.end_look(tx, WAKE_KIND, job, stamp, again)
    return again


def _lock(tx: Transaction, job: str) -> None:
    # The job need not exist in this region, so there may be no row to lock.
    tx.execute("SELECT pg_advisory_xact_lock(%(n)s, hashtext(%(job)s))", n=_JOB_LOCKS, job=job)


def _latest(tx: Transaction, job: str, entitlement: str | None = None) -> GlobalRollout | None:
    found = tx.value(
        "SELECT max(id) FROM global_rollouts "
        "WHERE job = %(job)s AND entitlement = coalesce(%(entitlement)s, entitlement)",
        job=job,
        entitlement=entitlement,
    )
    return tx.get(GlobalRollout, found) if found else None


def _save(tx: Transaction, row: GlobalRollout, journey: Journey, author: str = "opentwine") -> None:
    row.journey = journey.model_dump()
    if not journey.is_open:
        row.ended_at = tx.now
        _record(tx, row, journey.state, planning.summary(journey), author)
    tx.save(row)


def _record(
    tx: Transaction, row: GlobalRollout, what: str, message: str, author: str = "opentwine"
) -> None:
    kind = f"global_rollout.{what}"
    tx.record(kind, message, author=author, entitlement=row.entitlement, job=row.job)


def _status(row: GlobalRollout) -> GlobalStatus:
    sentence = planning.summary(Journey.model_validate(row.journey))
    return GlobalStatus.model_validate(row.model_dump() | row.journey | {"summary": sentence})
