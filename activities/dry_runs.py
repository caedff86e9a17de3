"""What a command would do, found by running it in a transaction that is then rolled back.

`planning/preview.py` then runs the gate ahead, to find what would become of each task.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..planning import jobs as commands
from ..planning import preview
from ..planning.diff import changed_fields, name_some
from ..planning.gate.state import JobState
from ..planning.jobs import Decision
from ..planning.jobs.model import Command
from ..planning.placement import PartlyPlaced, Placer
from ..planning.preview import Preview, Surroundings
from ..planning.records import Host, Operation
from ..schemas import names
from ..schemas.access import Caller
from ..schemas.errors import Unavailable
from ..schemas.job import JobSpec
from ..schemas.messages.rollout import Revert, Submission
from ..schemas.plan import DryRun, JobPlan
from ..schemas.settings import Settings
from ..schemas.units import share_of
from ..schemas.views.maintenance import DrainHosts
from ..store.broker import health, host_state
from ..store.db import Transaction
from ..store.shard import job_state, jobs
from . import job_commands, maintenance_commands
from .placer import DryRunPlacer

# Each job is loaded whole, and the hosts that it would move to stay locked until the end.
_MOST_JOBS = 200


def _surroundings(tx: Transaction, away: Collection[str] = ()) -> Surroundings:
    @contextmanager
    def placer(job: str) -> Iterator[Placer]:
        opened = DryRunPlacer(tx, job, away)
        try:
            yield opened
        except PartlyPlaced:
            raise Unavailable("other jobs are being placed right now; try again") from None
        opened.commit()

    return Surroundings(placer, lambda hosts: host_state.load(tx, hosts))


def _controller_notes(previews: list[Preview]) -> list[str]:
    asked = [each.state.job.name for each in previews if each.state.spec.controller]
    return [f"the controller of {name_some(asked)} may hold any of this back"] if asked else []


def plan_job(
    tx: Transaction, caller: Caller, spec: JobSpec, together: Mapping[str, JobSpec] | None = None
) -> JobPlan:
    with tx.dry_run():
        origin = job_commands.Origin(caller)
        state, context = job_commands.load_for_apply(tx, origin, spec, together)
        decision = commands.apply(state, replace(context, skips_waiting=True), spec)
        plan = _plan_release(tx, decision)
    if decision.result.is_queued and state.queued:
        plan.notes.append(f"revision {decision.result.revision} {state.queued.reason}")
    elif state.waiting_rollout and plan.action == "none":
        plan.action = "update"  # It withdraws the revision that waits.
    if decision.result.changed and spec.after:
        plan.notes.append(f"it begins after {', '.join(spec.after)}")
    return plan


def revert(tx: Transaction, caller: Caller, request: Revert) -> DryRun:
    with tx.dry_run():
        decision = job_commands.decide_revert(tx, job_commands.Origin(caller), request)
        plan = _plan_release(tx, decision)
    return DryRun(tasks=plan.tasks, changes=plan.changes, notes=plan.notes)


def _plan_release(tx: Transaction, decision: Decision[Submission]) -> JobPlan:
    before, after = decision.changes.before, decision.changes.after
    submission = job_commands.commit(tx, decision)
    exists = before.job.exists
    plan = JobPlan(
        name=after.job.name,
        action="none",
        changes=changed_fields(_document(before) if exists else {}, _document(after)),
        revision=before.applied_revision,
        warnings=submission.warnings,
        notes=[submission.note] if submission.note else [],
    )
    if submission.changed:
        plan.action = "update" if exists else "create"
        if before.job.goal == "stop" and not before.never_began:
            plan.notes.append("it is stopped, and this starts it")
        _roll_out(tx, plan)
    return plan


def _document(state: JobState) -> dict[str, Any]:
    return state.spec.document() | {"count": state.job.count}


def _roll_out(tx: Transaction, plan: JobPlan) -> None:
    """To its end, as if it were resumed and promoted."""
    (state,) = job_state.read(tx, [plan.name])
    assert state.rollout is not None
    canary = 0 if state.rollout.promoted else share_of(state.spec.update.canary, state.job.count)
    state.rollout.promoted, state.job.paused = True, False
    ahead = Preview(state, _surroundings(tx), lambda op: not op.drain)
    ahead.run()
    plan.tasks = ahead.fates()
    lists = {"start": plan.start, "restart": plan.restart, "move": plan.move, "stop": plan.stop}
    lists["reload"] = plan.reload
    for fate in plan.tasks:
        lists.get(fate.action, []).append(fate.index)
    for op in ahead.waiting():
        if plan.fits and (why := op.blocked or ahead.why_no_room(op)):
            plan.fits, plan.reason = False, f"task {op.index}: {why}"
    no_surge = [event.message for event in ahead.events if event.kind == "rollout.no_spare"]
    plan.notes += [f"tasks are updated in place, without surge, since {e}" for e in no_surge[:1]]
    if any(fate.starts_first for fate in plan.tasks):
        plan.notes.append("each task's replacement starts first, under an unused index")
    if canary:
        plan.notes.append(f"it waits after {canary} canary task(s), until it is promoted")


def job_command(
    tx: Transaction, caller: Caller, name: str, command: Command[..., Any], *arguments: Any
) -> DryRun:
    """For a command that makes no revision. What was under way already is left out."""
    with tx.dry_run():
        job_commands.run(tx, caller, name, command, *arguments)
        (state,) = job_state.read(tx, [name])
        ahead = Preview(state, _surroundings(tx), _made_after(state.job.operations_made))
        ahead.run()
    kept = sum(bool(each.volume_id) for each in ahead.state.placements.values())
    notes = [f"the volumes of {kept:,} task(s) are kept"] * bool(kept and state.job.goal != "run")
    return DryRun(tasks=ahead.fates(), notes=notes + _controller_notes([ahead]))


def fence(tx: Transaction, caller: Caller, host: str) -> DryRun:
    with tx.dry_run():
        health.fence(tx, caller, host)
        hosts = host_state.load(tx, [host])
    return _on_hosts(tx, hosts, _run_each)


def release_brake(tx: Transaction, caller: Caller) -> DryRun:
    with tx.dry_run():
        health.release_brake(tx, caller)
        silent = health.due_to_be_lost(tx)
        health.set_state(tx, silent, "lost", "the brake was released")
        hosts = host_state.load(tx, silent)
    found = _on_hosts(tx, hosts, _run_each)
    found.notes.insert(0, f"these silent hosts would be declared lost: {name_some(silent)}")
    return found


def drain(tx: Transaction, caller: Caller, request: DrainHosts, settings: Settings) -> DryRun:
    with tx.dry_run():
        owner = f"{names.MAINTENANCE}/{maintenance_commands.drain(tx, caller, request, settings)}"
        hosts = host_state.load(tx, request.hosts)
    return _on_hosts(tx, hosts, lambda jobs: preview.drain(jobs, [*hosts.values()], owner, tx.now))


def _run_each(previews: list[Preview]) -> list[str]:
    for each in previews:
        each.run()
    return []


def _on_hosts(
    tx: Transaction, hosts: Mapping[str, Host], run: Callable[[list[Preview]], list[str]]
) -> DryRun:
    """The fate of every task on these hosts, which are given as the command would leave them."""
    with_data = set(jobs.on_hosts(tx, hosts, with_volumes=True))
    concerned = sorted(jobs.on_hosts(tx, hosts), key=lambda job: job not in with_data)
    previews, there = [], []
    for state in job_state.read(tx, concerned[:_MOST_JOBS]):
        state.hosts = {name: hosts.get(name, host) for name, host in state.hosts.items()}
        own = {task.index for task in state.tasks.values() if task.host in hosts}
        previews.append(Preview(state, _surroundings(tx, hosts), _of_tasks(own)))
        there.append(own)
    with tx.dry_run():
        notes = run(previews) + _controller_notes(previews)
    if rest := concerned[_MOST_JOBS:]:
        notes.insert(
            0,
            f"only {_MOST_JOBS} jobs are tried, first those that keep data there. "
            f"{len(rest):,} more have tasks there, whose fates are not shown: {name_some(rest)}",
        )
    fates = [fate for each, own in zip(previews, there, strict=True) for fate in each.fates(own)]
    return DryRun(tasks=fates, notes=notes, jobs_left_out=len(rest))


def _of_tasks(indexes: Collection[int]) -> Callable[[Operation], bool]:
    return lambda op: op.index in indexes


def _made_after(number: int) -> Callable[[Operation], bool]:
    def concerns(op: Operation) -> bool:
        is_update = op.cause == "rollout" and op.kind != "start"
        return op.cause == "scale" or (op.number > number and not is_update)

    return concerns
