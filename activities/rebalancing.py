"""Plans moves on a snapshot and asks the gate for them, within the hourly move budget."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace

from ..planning import jobs as commands
from ..planning import rebalance as planning
from ..planning.loads import Loads, loads_of
from ..planning.rebalance import Move, Plan, PowerLimit, Score, Swap
from ..planning.swaps import tasks_are_as_planned
from ..schemas.access import Caller
from ..schemas.errors import NotFound
from ..schemas.messages.agent_api import Usage
from ..schemas.settings import Settings
from ..schemas.tables.elastic import RebalanceMove
from ..schemas.views.rebalancing import MoveView, Rebalanced, ScoreView
from ..store.broker import power
from ..store.broker.fleet_cache import read_hosts
from ..store.db import Database, Transaction
from ..store.db.paging import take_snapshot
from ..store.directory import homes
from ..store.shard import job_state, workload
from . import job_commands, swaps

_MOVES_PER_PLAN = 20


def preview(
    database: Database, settings: Settings, usage: Mapping[str, Usage], caller: Caller
) -> Rebalanced:
    caller.require_reader()
    if caller.entitlement:
        caller.require_fleet_operator("see moves of other entitlements' tasks")
    plan, budget = _plan(database, settings, usage, least_age=0)
    return _view(plan, budget, requested=None)


def troubled_hosts(database: Database, settings: Settings, usage: Mapping[str, Usage]) -> list[str]:
    """The hosts that a background plan would take tasks from."""
    plan, _ = _plan(database, settings, usage, _background_age(settings))
    return sorted({move.source for move in plan.moves} | {swap.host for swap in plan.swaps})


def relieve(
    database: Database,
    settings: Settings,
    usage: Mapping[str, Usage],
    caller: Caller,
    hosts: Collection[str] | None = None,
) -> Rebalanced:
    """A scheduled run passes `hosts`, and moves tasks only off those. A run by hand does not."""
    caller.require_fleet_operator("rebalance")
    plan, _ = _plan(database, settings, usage, 0 if hosts is None else _background_age(settings))
    by_job: dict[str, list[Move]] = {}
    for move in plan.moves:
        if hosts is None or move.source in hosts:
            by_job.setdefault(move.job, []).append(move)
    requested: set[Move] = set()
    for swap in plan.swaps:
        if hosts is None or swap.host in hosts:
            requested.update(database.run(_request_swap, settings, caller, swap))
    for job, moves in by_job.items():
        requested.update(database.run(_request_moves, settings, caller, job, moves))
    return _view(plan, database.run(_budget_left, settings), requested)


def _background_age(settings: Settings) -> float:
    """A scheduled run does not move a task that is younger than this."""
    return 2 * settings.rebalance_interval


def _plan(
    database: Database, settings: Settings, usage: Mapping[str, Usage], least_age: float
) -> tuple[Plan, int]:
    def read(tx: Transaction) -> tuple[Loads, list[PowerLimit], int]:
        take_snapshot(tx)
        facts = power.measured(tx, usage)
        loads = loads_of(
            read_hosts(tx, power.MEASURED),
            facts,
            job_state.read_on(tx, facts),
            workload.entitlements(tx),
            least_age=least_age,
            network_gbps=settings.network_gbps,
        )
        return loads, power.limits(tx), _budget_left(tx, settings)

    loads, limits, budget = database.run(read)
    plan = planning.rebalance(
        loads.hosts,
        loads.jobs,
        loads.tasks,
        claimable=loads.claimable,
        power_limits=limits,
        settings=planning.Settings(max_moves=min(budget, _MOVES_PER_PLAN)),
    )
    notes = [] if budget else ["the hourly move budget is spent"]
    if loads.moving:
        notes.append(f"moves asked for earlier are under way ({loads.moving}), and taken as done")
    return replace(plan, unresolved=(*plan.unresolved, *notes)), budget


def _budget_left(tx: Transaction, settings: Settings, *, lock: bool = False) -> int:
    return max(0, settings.rebalance_moves_per_hour - workload.moves_this_hour(tx, lock=lock))


def _spend(tx: Transaction, moves: Sequence[Move]) -> Sequence[Move]:
    tx.insert(RebalanceMove, [{"job": move.job, "index": move.index} for move in moves])
    return moves


def _request_moves(
    tx: Transaction, settings: Settings, caller: Caller, job: str, planned: list[Move]
) -> Sequence[Move]:
    budget = _budget_left(tx, settings, lock=True)
    try:
        return _spend(tx, job_commands.run(tx, caller, job, commands.rebalance, planned, budget))
    except NotFound:
        return ()


def _request_swap(
    tx: Transaction, settings: Settings, caller: Caller, swap: Swap
) -> Sequence[Move]:
    affordable = len(swap.moves) <= _budget_left(tx, settings, lock=True)
    pair = [swap.host, swap.other_host]
    # A swap is one transaction, so all its jobs must be in the region's database.
    at_rest = homes.stores_on(tx, pair).keys() == {tx.store} and tasks_are_as_planned(
        swap, job_state.read_on(tx, pair)
    )
    began = affordable and at_rest and swaps.begin(tx, caller.name, swap)
    return _spend(tx, swap.moves) if began else ()


def _view(plan: Plan, budget: int, requested: set[Move] | None) -> Rebalanced:
    swapped = [move for swap in plan.swaps for move in swap.moves]
    return Rebalanced(
        dry_run=requested is None,
        moves=[
            MoveView(
                **asdict(move),
                task=move.index,
                swap=move in swapped,
                requested=move in (requested or ()),
            )
            for move in (*swapped, *plan.moves)
        ],
        gain=plan.gain,
        before=_score(plan.before),
        after=_score(plan.after),
        unresolved=list(plan.unresolved),
        budget_left=budget,
    )


def _score(score: Score) -> ScoreView:
    return ScoreView.model_validate(asdict(score) | {"crowding": sum(score.crowding)})
