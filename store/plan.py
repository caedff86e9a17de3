"""What applying a job would do, found by doing it in a transaction that is then undone."""

from typing import Literal

from ..planning.diff import changed_fields
from ..planning.gate import round as gate
from ..planning.gate.room import wanting_room
from ..planning.gate.state import JobState
from ..planning.reservation import PartlyPlaced, reserve_room
from ..schemas.access import Caller
from ..schemas.job import JobSpec
from ..schemas.plan import JobPlan
from ..schemas.tables.jobs import Job
from ..schemas.units import share_of
from . import admission, rollouts
from .broker.fleet_cache import FleetCache
from .db.database import Transaction
from .gate.rounds import StoredBooks
from .shard.job_state import StoredJob, load_hosts
from .shard.jobs import spec_of

# Loaded by a server's first plan that needs a host.
FLEET = FleetCache()
# A refusal can lead to a second choice, which is then tried too.
_ALLOCATIONS = 3


def plan_job(tx: Transaction, caller: Caller, spec: JobSpec) -> JobPlan:
    job = tx.get(Job, spec.name)
    admission.admit(tx, caller, spec, job)
    exists = job is not None and not job.gone
    before = spec_of(tx, job).document() | {"count": job.count} if job and exists else {}
    after = spec.document() | {"count": rollouts.count_after_apply(job, spec)}
    plan = JobPlan(
        name=spec.name,
        action="none",
        changes=changed_fields(before, after),
        revision=job.revision if job and exists else 0,
    )
    was_stopped = job is not None and job.goal == "stop"
    with tx.undone():
        submission = rollouts.submit(tx, rollouts.Origin(caller), spec)
        plan.notes += [submission.note] if submission.note else []
        if submission.changed:
            action: Literal["create", "update"] = "update" if exists else "create"
            plan.action = action
            plan.notes += ["it is stopped, and applying this starts it"] if was_stopped else []
            _rehearse(tx, plan)
    return plan


def _rehearse(tx: Transaction, plan: JobPlan) -> None:
    state = StoredJob(tx, plan.name, silent_after=float("inf")).state
    assert state.rollout is not None
    canary = share_of(state.spec.update.canary, state.job.count)
    state.rollout.promoted, state.job.paused = True, False
    books = StoredBooks(tx, FLEET, plan.name, rehearsal=True)
    gate.prepare(state)
    for _ in range(_ALLOCATIONS):
        if not wanting_room(state):
            break
        books.lock_entitlements(state.pools)
        try:
            reserve_room(state, books)
        except PartlyPlaced:
            plan.notes.append("other jobs are being placed right now; plan again")
            break
        state.hosts |= load_hosts(tx, {host for _, host in state.placements}, float("inf"))
        gate.prepare(state)
    _describe(state, plan)
    if canary and (plan.restart or plan.move):
        plan.notes.append(f"it holds after {canary} canary task(s), until it is promoted")


def _describe(state: JobState, plan: JobPlan) -> None:
    for index, op in sorted(state.operations.items()):
        task = state.tasks[index]
        if op.state != "pending" or op.hold or task.role in ("spare", "dropped"):
            continue
        kind = "restart" if op.spare is not None else op.kind
        {"start": plan.start, "restart": plan.restart, "move": plan.move, "stop": plan.stop}[
            kind
        ].append(index)
        if plan.fits and (op.blocked or (op.no_room and op.to_host is None)):
            plan.fits, plan.reason = False, f"task {index}: {op.blocked or op.no_room}"
    if state.spec.type == "batch":
        plan.restart, plan.stop = (
            [i for i in plan.stop if state.tasks[i].role == "regular"],
            [i for i in plan.stop if state.tasks[i].role != "regular"],
        )
    for event in state.events:
        if event.kind == "rollout.no_spare":
            plan.notes.append(f"tasks are updated in place, without surge, since {event.message}")
            break
    if any(op.spare is not None for op in state.operations.values()):
        plan.notes.append("each task's replacement starts first, under a spare index")
