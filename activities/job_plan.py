"""What applying a job would do, found by doing it in a transaction that is then rolled back."""

from collections.abc import Mapping
from dataclasses import replace

from ..planning import jobs as commands
from ..planning.diff import changed_fields
from ..planning.gate import round as gate
from ..planning.gate.room import wanting_room
from ..planning.gate.state import JobState
from ..planning.jobs.rollouts import count_after_apply
from ..planning.placement import PartlyPlaced, reserve_room
from ..schemas.access import Caller
from ..schemas.job import JobSpec
from ..schemas.plan import JobPlan
from ..schemas.units import share_of
from ..store.broker import host_state
from ..store.db import Transaction
from ..store.shard import job_state
from . import job_commands
from .placer import DryRunPlacer

# An operation that finds no room may have a second choice, which needs another allocation.
_ALLOCATIONS = 3


def plan_job(
    tx: Transaction, caller: Caller, spec: JobSpec, together: Mapping[str, JobSpec] | None = None
) -> JobPlan:
    with tx.dry_run():
        before, context = job_commands.load_for_apply(
            tx, job_commands.Origin(caller), spec, together
        )
        decision = commands.apply(before, replace(context, skips_waiting=True), spec)
        submission = job_commands.commit(tx, decision)
        exists = before.job.exists
        present = before.spec.document() | {"count": before.job.count} if exists else {}
        plan = JobPlan(
            name=spec.name,
            action="none",
            changes=changed_fields(
                present,
                decision.changes.after.spec.document() | {"count": count_after_apply(before, spec)},
            ),
            revision=before.applied_revision,
            notes=[submission.note] if submission.note else [],
            warnings=submission.warnings,
        )
        if submission.is_queued and before.queued:
            plan.changes = []
            plan.notes.append(f"revision {submission.revision} {before.queued.reason}")
        elif before.waiting_rollout:
            plan.action = "update"
        if submission.changed:
            plan.action = "update" if exists else "create"
            if before.job.goal == "stop" and not before.never_began:
                plan.notes.append("it is stopped, and applying this starts it")
            if spec.after:
                plan.notes.append(f"it begins after {', '.join(spec.after)}")
            _run_the_gate(tx, plan)
    return plan


def _run_the_gate(tx: Transaction, plan: JobPlan) -> None:
    (state,) = job_state.read(tx, [plan.name])
    assert state.rollout is not None
    canary = 0 if state.rollout.promoted else share_of(state.spec.update.canary, state.job.count)
    state.rollout.promoted, state.job.paused = True, False
    placer = DryRunPlacer(tx, plan.name)
    gate.prepare(state)
    for _ in range(_ALLOCATIONS):
        if not wanting_room(state):
            break
        placer.lock_entitlements(state.pools)
        try:
            events, state = state.events, reserve_room(state, placer).after
        except PartlyPlaced:
            plan.notes.append("other jobs are being placed right now; plan again")
            break
        state.events = events
        state.hosts = state.hosts | host_state.load(tx, {host for _, host in state.placements})
        gate.prepare(state)
    _describe(state, plan)
    if canary:
        plan.notes.append(f"it waits after {canary} canary task(s), until it is promoted")


def _describe(state: JobState, plan: JobPlan) -> None:
    for index, op in sorted(state.operations.items()):
        task = state.tasks[index]
        if task.role == "spare" and op.no_room and not op.to_host and not state.max_unavailable:
            plan.fits = False
            plan.reason = f"max_unavailable is 0, and no replacement can start first: {op.no_room}"
        if op.state != "pending" or op.drain or task.role in ("spare", "dropped"):
            continue
        kind = "restart" if op.surge_index is not None else op.kind
        getattr(plan, kind).append(index)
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
    if any(op.surge_index is not None for op in state.operations.values()):
        plan.notes.append("each task's replacement starts first, under an unused index")
