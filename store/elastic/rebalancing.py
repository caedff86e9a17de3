"""Plans moves on a snapshot and asks the gate for them, within the hourly move budget."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

from ...planning import rebalance as planning
from ...planning.rebalance import Move, Plan, Score, Swap
from ...schemas.access import Caller
from ...schemas.settings import Settings
from ...schemas.tables.jobs import Job
from ...schemas.views.rebalancing import MoveView, Rebalanced, ScoreView
from ..db.database import Database, Transaction
from ..db.paging import take_snapshot
from ..pooling import swaps
from ..shard.jobs import commit_change
from .loads import IS_SETTLED, Loads, read_loads
from .workload import IS_AT_REST

_HOUR = 3600.0
# How long a controller has to approve a move before it is dropped.
_MOVE_LIFE = 600.0
_MOVES_PER_PLAN = 20


def preview(database: Database, settings: Settings, caller: Caller) -> Rebalanced:
    caller.require_reader()
    if caller.entitlement:
        caller.require_fleet_operator("see moves of other entitlements' tasks")
    plan, budget = _plan(database, settings, least_age=0)
    return _view(plan, budget, requested=None)


def troubled_hosts(database: Database, settings: Settings) -> list[str]:
    """The hosts that a background plan would take tasks from."""
    plan, _ = _plan(database, settings, _background_age(settings))
    return sorted({move.source for move in plan.moves} | {swap.host for swap in plan.swaps})


def relieve(
    database: Database, settings: Settings, caller: Caller, hosts: Collection[str] | None = None
) -> Rebalanced:
    """With `hosts`, a background run that acts only on those; else one that a person asked for."""
    caller.require_fleet_operator("rebalance")
    plan, _ = _plan(database, settings, 0 if hosts is None else _background_age(settings))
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
    """Leaves a task that has just been placed, or moved, alone for two rounds."""
    return 2 * settings.rebalance_interval


def _plan(database: Database, settings: Settings, least_age: float) -> tuple[Plan, int]:
    def read(tx: Transaction) -> tuple[Loads, int]:
        take_snapshot(tx)
        return read_loads(tx, settings, least_age), _budget_left(tx, settings)

    loads, budget = database.run(read)
    plan = planning.rebalance(
        loads.hosts,
        loads.jobs,
        loads.tasks,
        claimable=loads.claimable,
        power_limits=loads.power_limits,
        settings=planning.Settings(max_moves=min(budget, _MOVES_PER_PLAN)),
    )
    notes = [] if budget else ["the hourly move budget is spent"]
    if loads.moving:
        notes.append(f"moves asked for earlier are under way ({loads.moving}), and taken as done")
    return replace(plan, unresolved=(*plan.unresolved, *notes)), budget


def _budget_left(tx: Transaction, settings: Settings) -> int:
    spent = tx.value("SELECT count(*) FROM rebalance_moves WHERE at > %(t)s", t=tx.now - _HOUR)
    return max(0, settings.rebalance_moves_per_hour - int(spent))


def _lock_budget(tx: Transaction, settings: Settings) -> int:
    """Before any other lock. Readers are not held up."""
    tx.execute("LOCK TABLE rebalance_moves IN EXCLUSIVE MODE")
    tx.execute("DELETE FROM rebalance_moves WHERE at <= %(t)s", t=tx.now - _HOUR)
    return _budget_left(tx, settings)


def _spend(tx: Transaction, moves: Sequence[Move]) -> None:
    tx.insert("rebalance_moves", [{"job": move.job, "index": move.index} for move in moves])


def _still_movable(tx: Transaction, moves: Sequence[Move]) -> list[Move]:
    rows = tx.tuples(
        "SELECT t.job, t.index, t.host FROM tasks t JOIN jobs j ON j.name = t.job "
        "WHERE t.job = ANY(%(jobs)s) AND t.host = ANY(%(hosts)s) "
        f"AND {IS_AT_REST} AND {IS_SETTLED}",
        jobs=[move.job for move in moves],
        hosts=[move.source for move in moves],
    )
    movable = set(rows)
    return [move for move in moves if (move.job, move.index, move.source) in movable]


def _request_moves(
    tx: Transaction, settings: Settings, caller: Caller, name: str, planned: list[Move]
) -> list[Move]:
    budget = _lock_budget(tx, settings)
    job = tx.get(Job, name, lock=True)
    moves = _still_movable(tx, planned)[:budget]
    for move in moves:
        assert job is not None
        wish = {"cause": "rebalance", "to": move.destination, "expires": tx.now + _MOVE_LIFE}
        tx.update("tasks", ["job", "index"], [{"job": name, "index": move.index, "request": wish}])
        what = f"asked to move task {move.index} from {move.source} to {move.destination}"
        commit_change(tx, job, caller.name, "task.rebalanced", f"{what}: {move.reason}")
    _spend(tx, moves)
    return moves


def _request_swap(
    tx: Transaction, settings: Settings, caller: Caller, swap: Swap
) -> Sequence[Move]:
    budget = _lock_budget(tx, settings)
    possible = len(_still_movable(tx, swap.moves)[:budget]) == len(swap.moves)
    if not possible or not swaps.begin(tx, caller.name, swap):
        return ()
    _spend(tx, swap.moves)
    return swap.moves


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
