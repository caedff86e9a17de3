"""Global rollouts that start in this region."""

from collections.abc import Callable

from ...planning import regions as planning
from ...schemas import names
from ...schemas.access import Caller
from ...schemas.errors import NotFound
from ...schemas.job import JobSpec
from ...schemas.messages.regions import GlobalProgress, GlobalStatus, RegionRequest
from ...schemas.tables.regions import GlobalRollout
from ..db import Transaction


def status(tx: Transaction, caller: Caller, job: str, id: int | None = None) -> GlobalStatus:
    """Of the job's latest global rollout, or of the one with this id."""
    return status_of(require(tx, caller, job, id))


def require(tx: Transaction, caller: Caller, job: str, id: int | None = None) -> GlobalRollout:
    caller.require_reader()
    row = tx.get(GlobalRollout, id) if id else latest(tx, job)
    if row is None or row.job != job:
        raise NotFound(f"no global rollout of job {job} was started in this region")
    caller.require_reader(row.entitlement)
    return row


def progress_of(tx: Transaction, id: int) -> GlobalProgress:
    return GlobalProgress.model_validate(_by_id(tx, id).journey)


def _by_id(tx: Transaction, id: int) -> GlobalRollout:
    row = tx.get(GlobalRollout, id)
    assert row is not None
    return row


def request_for(
    tx: Transaction, local: str, id: int, region: str, phase: planning.Phase
) -> RegionRequest | None:
    row = _by_id(tx, id)
    return planning.request_for(
        GlobalProgress.model_validate(row.journey),
        JobSpec.model_validate(row.spec),
        region,
        phase,
        author=row.author if region == local else f"{row.author} in {local}",
        by_admin=row.by_admin,
        nonce=row.nonce,
    )


def advance(
    tx: Transaction,
    id: int,
    region: str,
    phase: planning.Phase,
    decide: Callable[[GlobalProgress, float], GlobalProgress],
) -> float | None:
    """Commits what the planner decides. If the phase goes on, returns when to ask again."""
    lock(tx, _by_id(tx, id).job)
    row = _by_id(tx, id)
    before = GlobalProgress.model_validate(row.journey)
    if not planning.is_in_phase(before, region, phase):
        return None
    after = decide(before, tx.now)
    for old, new in zip(before.regions, after.regions, strict=True):
        if new.region == region and new.state != old.state:
            detail = f": {new.reason}" if new.reason else ""
            record(tx, row, f"region.{new.state}", f"{region} is {new.state}{detail}")
    save(tx, row, after)
    goes_on = planning.is_in_phase(after, region, phase)
    return planning.pause(after, tx.now - row.started_at, tx.now) if goes_on else None


def lock(tx: Transaction, job: str) -> None:
    # The job need not exist in this region, so there may be no row to lock.
    tx.lock(f"global rollout of {job}")


def latest(tx: Transaction, job: str, entitlement: str | None = None) -> GlobalRollout | None:
    found = tx.value(
        "SELECT max(id) FROM global_rollouts "
        "WHERE job = %(job)s AND entitlement = coalesce(%(entitlement)s, entitlement)",
        job=job,
        entitlement=entitlement,
    )
    return tx.get(GlobalRollout, found) if found else None


def under_way_in(tx: Transaction, entitlement: str) -> str | None:
    """One of the entitlement's jobs whose global rollout has not ended."""
    query = "SELECT job FROM global_rollouts WHERE entitlement = %(name)s AND ended_at IS NULL"
    job: str | None = tx.value(query, name=entitlement)
    return job


def add(tx: Transaction, row: GlobalRollout, message: str) -> None:
    row.id = tx.insert(GlobalRollout, [row], "RETURNING id")[0].id
    record(tx, row, "started", message, row.author)
    tx.signal(names.GLOBAL_ROLLOUT, row.job)


def save(
    tx: Transaction, row: GlobalRollout, progress: GlobalProgress, author: str = "opentwine"
) -> None:
    row.journey = progress.model_dump()
    if not progress.is_open:
        row.ended_at = tx.now
        record(tx, row, progress.state, planning.summary(progress), author)
    tx.update(GlobalRollout, [row])


def record(
    tx: Transaction, row: GlobalRollout, what: str, message: str, author: str = "opentwine"
) -> None:
    kind = f"global_rollout.{what}"
    tx.record(kind, message, author=author, entitlement=row.entitlement, job=row.job)


def status_of(row: GlobalRollout) -> GlobalStatus:
    sentence = planning.summary(GlobalProgress.model_validate(row.journey))
    return GlobalStatus.model_validate(row.model_dump() | row.journey | {"summary": sentence})
