"""`tw plan` for a maintenance. Room is judged by reserving it, in a transaction that is undone."""

from collections.abc import Collection, Mapping
from copy import deepcopy

from ...planning import maintenance_forecast as forecast
from ...planning.gate.records import Revision
from ...planning.gate.state import JobState
from ...planning.maintenance import Rules, Turn
from ...planning.reservation import reserve_room
from ...schemas.access import Caller
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.views.maintenance import MaintenancePlan
from ..db.database import Transaction
from ..gate.rounds import StoredBooks
from ..plan import FLEET
from ..shard.job_state import StoredJob
from . import commands, record, sight

_WAVES_REHEARSED = 6
_BLOCKERS_NAMED = 10


class _BooksWithout(StoredBooks):
    def __init__(self, tx: Transaction, job: str, away: Collection[str]) -> None:
        super().__init__(tx, FLEET, job, rehearsal=True)
        self._away = away

    def ruled_out(self, revision: Revision) -> Mapping[str, Collection[str]]:
        return {**super().ruled_out(revision), "in this maintenance": self._away}


def plan_maintenance(tx: Transaction, caller: Caller, spec: MaintenanceSpec) -> MaintenancePlan:
    plan = commands.check(tx, caller, spec)
    if plan.action == "none":
        return plan
    domains = record.matching_hosts(tx, spec)
    rules = Rules(
        spec.name,
        tx.now,
        patience=0,
        impact=spec.impact,
        max_parallel=spec.max_parallel,
        run=spec.run,
        deadline=None if spec.deadline is None else float("inf"),
    )
    jobs = tx.values(
        "SELECT DISTINCT job FROM placements WHERE host = ANY(%(n)s) ORDER BY job", n=list(domains)
    )
    states = [StoredJob(tx, job, float("inf"), lock=False).state for job in jobs]
    no_room: dict[str, str] = {}
    for away in _waves(tx, domains, rules):
        no_room = _rehearse(tx, states, away, rules) | no_room
    plan.hosts, plan.domains, plan.fits = len(domains), len(set(domains.values())), not no_room
    plan.jobs = [forecast.effect_on(s, domains, rules, no_room.get(s.job.name, "")) for s in states]
    plan.notes += [
        f"{plan.hosts} host(s) in {plan.domains} fault domain(s), {spec.max_parallel} at a time",
        *forecast.describe(plan.jobs, rules),
        *_blockers(tx, domains, rules),
        "capacity suffices" if plan.fits else "capacity does not suffice",
    ]
    if spec.deadline is None:
        plan.notes.append("it has no deadline, so it waits for whatever holds it up")
    return plan


def _waves(tx: Transaction, domains: dict[str, str], rules: Rules) -> list[set[str]]:
    if rules.impact == "host_loss":
        return [set(domains)]
    load = tx.tuples(
        "SELECT name, cpu_used::float / greatest(cpu, 1) + memory_used::float / greatest(memory, 1)"
        " FROM hosts WHERE name = ANY(%(names)s) AND tenants > 0",
        names=list(domains),
    )
    waves = forecast.heaviest_waves(dict(load), domains, rules.max_parallel)
    return [set(wave) for wave in waves[:_WAVES_REHEARSED]]


def _rehearse(
    tx: Transaction, states: list[JobState], away: set[str], rules: Rules
) -> dict[str, str]:
    """For each job with a task that would find no room, why not."""
    no_room = {}
    with tx.undone():
        for stored in states:
            tasks = [t for t in stored.regular() if t.host in away]
            if not any(forecast.moves(stored, task, rules) for task in tasks):
                continue
            state, books = deepcopy(stored), _BooksWithout(tx, stored.job.name, away)
            books.lock_entitlements(state.pools)
            if reason := _reserve_moves(state, books, away, rules):
                no_room[state.job.name] = reason
            books.commit()
    return no_room


def _reserve_moves(state: JobState, books: StoredBooks, away: set[str], rules: Rules) -> str:
    state.operations = {}
    for task in state.regular():
        if task.host in away and forecast.moves(state, task, rules):
            op = state.new_operation(task, "move", "maintenance", task.revision)
            op.from_host, state.operations[task.index], task.not_before = task.host, op, 0
    # A job may reserve only so many moves at a time.
    while reserve_room(state, books):
        for op in state.pending():
            op.state = "stopping" if op.to_host else op.state
    return next((op.no_room for op in state.pending() if op.no_room), "")


def _blockers(tx: Transaction, domains: dict[str, str], rules: Rules) -> list[str]:
    sights, _ = sight.survey(tx, [Turn(host) for host in domains], rules)
    blocked = sorted(name for name, each in sights.items() if each.blocker)
    lines = [f"{name} would wait: {sights[name].blocker}" for name in blocked[:_BLOCKERS_NAMED]]
    if rest := blocked[_BLOCKERS_NAMED:]:
        lines.append(f"so would {record.name_some(rest)}")
    return lines
