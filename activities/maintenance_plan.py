"""`tw plan` for a maintenance. It checks for room by reserving it in a dry run."""

from ..planning.diff import name_some
from ..planning.gate.needs import Intent
from ..planning.gate.state import JobState
from ..planning.maintenance import forecast, wave
from ..planning.maintenance.model import Maintenance, MaintenanceState
from ..planning.placement import reserve_room
from ..schemas.access import Caller
from ..schemas.maintenance import MaintenanceSpec
from ..schemas.views.maintenance import MaintenancePlan
from ..store.broker import hosts, maintenances
from ..store.db import Transaction
from ..store.shard import job_state, jobs
from . import maintenance_commands
from .maintenance import prechecks
from .placer import DryRunPlacer

_WAVES_TRIED = 6
_BLOCKERS_NAMED = 10


def plan_maintenance(tx: Transaction, caller: Caller, spec: MaintenanceSpec) -> MaintenancePlan:
    plan = maintenance_commands.check(tx, caller, spec)
    if plan.action == "none":
        return plan
    domains = maintenances.matching_hosts(tx, spec)
    deadline = None if spec.deadline is None else float("inf")
    work = Maintenance(spec.name, spec.document(), deadline=deadline)
    states = job_state.read(tx, jobs.on_hosts(tx, domains))
    no_room: dict[str, str] = {}
    for away in _waves(tx, domains, work):
        no_room = _try_moves(tx, states, away, work) | no_room
    plan.hosts, plan.domains, plan.fits = len(domains), len(set(domains.values())), not no_room
    plan.jobs = [forecast.effect_on(s, domains, work, no_room.get(s.job.name, "")) for s in states]
    plan.notes += [
        f"{plan.hosts} host(s) in {plan.domains} fault domain(s), {spec.max_parallel} at a time",
        *forecast.describe(plan.jobs, work),
        *_blockers(tx, domains, work),
        "capacity suffices" if plan.fits else "capacity does not suffice",
    ]
    if spec.deadline is None:
        plan.notes.append("it has no deadline, so it waits for whatever holds it up")
    return plan


def _waves(tx: Transaction, domains: dict[str, str], work: Maintenance) -> list[set[str]]:
    if work.impact == "host_loss":
        return [set(domains)]
    waves = forecast.heaviest_waves(
        hosts.reserved_shares(tx, domains), domains, work.spec["max_parallel"]
    )
    return [set(wave) for wave in waves[:_WAVES_TRIED]]


def _try_moves(
    tx: Transaction, states: list[JobState], away: set[str], work: Maintenance
) -> dict[str, str]:
    """Returns the reason for each job that has a task which would find no room."""
    no_room = {}
    with tx.dry_run():
        for stored in states:
            needs = forecast.needs_of(stored, away, work)
            moves = {index: need for index, need in needs.items() if forecast.moves(need)}
            if not moves:
                continue
            state, placer = stored.draft(), DryRunPlacer(tx, stored.job.name, away)
            if reason := _reserve_moves(state, placer, moves):
                no_room[state.job.name] = reason
            placer.commit()
    return no_room


def _reserve_moves(state: JobState, placer: DryRunPlacer, moves: dict[int, Intent]) -> str:
    state.operations = {}
    for index, need in moves.items():
        task = state.tasks[index]
        op = state.new_operation(task, need.kind, need.cause, need.revision)
        op.from_host, state.operations[index], task.not_before = task.host, op, 0
    # A job may reserve only so many moves at a time.
    while (changes := reserve_room(state, placer)).placements:
        state = changes.after
        for op in state.pending():
            op.state = "stopping" if op.to_host else op.state
    return next((op.no_room for op in changes.after.pending() if op.no_room), "")


def _blockers(tx: Transaction, domains: dict[str, str], work: Maintenance) -> list[str]:
    found = prechecks(tx, wave.add_hosts(MaintenanceState(tx.now, 0, work), domains))
    reasons = {name: why for name, each in found.items() if (why := each.refusal or each.blocker)}
    blocked = sorted(reasons)
    lines = [f"{name} would wait: {reasons[name]}" for name in blocked[:_BLOCKERS_NAMED]]
    if rest := blocked[_BLOCKERS_NAMED:]:
        lines.append(f"so would {name_some(rest)}")
    return lines
