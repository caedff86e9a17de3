"""What operators do to maintenances."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal

from ...planning.diff import changed_fields
from ...planning.maintenance import FLAGGED, UNDER_WAY
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict
from ...schemas.maintenance import MaintenanceSpec, parse_deadline
from ...schemas.messages.maintenance_steps import KIND
from ...schemas.settings import Settings
from ...schemas.tables.maintenance import Maintenance
from ...schemas.views.maintenance import Extend, MaintenancePlan
from ..db.database import Transaction
from . import record
from .progress import Look

OPEN = ("waiting", *UNDER_WAY, *FLAGGED)
# What a maintenance that has begun can still take from its file.
_ADJUSTABLE = {"deadline", "duration", "max_parallel"}


def check(tx: Transaction, caller: Caller, spec: MaintenanceSpec) -> MaintenancePlan:
    """What applying the document would change, or the refusal that it would meet."""
    caller.require_fleet_operator("schedule a maintenance")
    present = tx.get(Maintenance, spec.name)
    before = MaintenanceSpec.model_validate(present.spec).document() if present else {}
    changes = changed_fields(before, spec.document())
    plan = MaintenancePlan(name=spec.name, action="create", changes=changes)
    if present and not changes:
        plan.action = "none"
        if present.ended_at is not None:
            plan.notes.append(
                f"it is {present.state}. To run it again, first run "
                f"`tw maintenance delete {spec.name}`"
            )
        return plan
    if present and present.ended_at is None:
        plan.action = "update"
        fixed = {change.path.split(".")[0] for change in changes} - _ADJUSTABLE
        if present.drain or present.state == "cancelling" or (fixed and present.began_at):
            raise Conflict(
                f"maintenance {spec.name} is under way, and only its deadline, duration and "
                f"max_parallel can change. Cancel it and let it end, or use another name"
            )
        if present.began_at:
            return plan
    record.admitted_hosts(tx, spec)
    deadline_at(tx, spec.deadline, _start(tx, spec))
    return plan


def _start(tx: Transaction, spec: MaintenanceSpec) -> float:
    return max(spec.start.timestamp(), tx.now) if spec.start else tx.now


def deadline_at(tx: Transaction, deadline: float | datetime | None, start: float) -> float | None:
    if not isinstance(deadline, datetime):
        return None if deadline is None else start + deadline
    if deadline.timestamp() < tx.now:
        raise BadInput(
            f"the deadline {deadline.isoformat()} has passed, so every task would be stopped "
            "without its controller being asked. If that is meant, write 0s"
        )
    return deadline.timestamp()


def apply(
    tx: Transaction, caller: Caller, spec: MaintenanceSpec, settings: Settings
) -> Literal["create", "update", "none"]:
    record.lock(tx)
    plan = check(tx, caller, spec)
    if plan.action == "none":
        return "none"
    row = tx.get(Maintenance, spec.name)
    if row and row.began_at and row.ended_at is None:
        changed = {change.path for change in plan.changes}
        if "deadline" in changed:
            row.deadline = deadline_at(tx, spec.deadline, row.starts_at)
        if "duration" in changed:
            row.duration = spec.duration
        row.spec = spec.document()
        refresh_holds(tx, row, settings)
    else:
        row = create(tx, caller, spec, settings, drain=False)
    data = {"changes": [change.model_dump() for change in plan.changes if change.path != "hosts"]}
    commit(Look(tx, row, settings), tx, caller, row, "applied", f"{plan.action}d", data)
    return plan.action


def create(
    tx: Transaction, caller: Caller, spec: MaintenanceSpec, settings: Settings, *, drain: bool
) -> Maintenance:
    """Takes the place of any earlier one of its name that is over or has not begun."""
    domains, start = record.admitted_hosts(tx, spec), _start(tx, spec)
    fresh = Maintenance(
        name=spec.name,
        spec=spec.document(),
        drain=drain,
        author=caller.name,
        created_at=tx.now,
        starts_at=start,
        deadline=deadline_at(tx, spec.deadline, start),
        duration=spec.duration,
    )
    row = tx.get(Maintenance, spec.name)
    if row:
        _drop_waiting(tx, row, settings)
        tx.execute("DELETE FROM maintenance_hosts WHERE maintenance = %(n)s", n=row.name)
        fresh.state = "paused" if row.state == "paused" else fresh.state
        row.sqlmodel_update(fresh.model_dump())
    row = tx.save(row or fresh)
    record.enlist(tx, row, domains, record.rules_of(tx, row, settings))
    return row


def _drop_waiting(tx: Transaction, row: Maintenance, settings: Settings) -> None:
    turns = record.load_turns(tx, row.name, ["waiting"])
    for turn in turns:
        turn.become("cancelled", tx.now)
    record.save_turns(tx, row.name, turns)
    record.sync_holds(tx, row, turns, record.rules_of(tx, row, settings))


def refresh_holds(tx: Transaction, row: Maintenance, settings: Settings) -> None:
    turns = record.load_turns(tx, row.name, OPEN)
    record.sync_holds(tx, row, turns, record.rules_of(tx, row, settings))


def commit(
    look: Look,
    tx: Transaction,
    caller: Caller,
    row: Maintenance,
    kind: str,
    deed: str,
    data: Mapping[str, object] | None = None,
) -> None:
    tx.record(
        f"maintenance.{kind}",
        f"{deed} maintenance {row.name}",
        author=caller.name,
        data={"maintenance": row.name, **(data or {})},
    )
    tx.save(row)
    look.take()
    tx.wake(KIND, row.name)


def _open(tx: Transaction, caller: Caller, name: str) -> Maintenance:
    caller.require_fleet_operator("change a maintenance")
    record.lock(tx)
    row = record.require(tx, name)
    if row.ended_at is not None:
        raise Conflict(f"maintenance {name} is {row.state} already")
    return row


def cancel(tx: Transaction, caller: Caller, name: str, settings: Settings) -> None:
    """Hosts that are away come back through the usual checks. A running action is let finish."""
    row = _open(tx, caller, name)
    row.state = "cancelling"
    _drop_waiting(tx, row, settings)
    commit(Look(tx, row, settings), tx, caller, row, "cancelling", "cancelled")


def pause(tx: Transaction, caller: Caller, name: str, settings: Settings) -> None:
    row = _open(tx, caller, name)
    if row.state == "cancelling":
        raise Conflict(f"maintenance {name} is being cancelled")
    row.state = "paused"
    refresh_holds(tx, row, settings)
    commit(Look(tx, row, settings), tx, caller, row, "paused", "paused")


def resume(tx: Transaction, caller: Caller, name: str, settings: Settings) -> None:
    """Also tries again what has failed: the action, or else the check."""
    row = _open(tx, caller, name)
    look = Look(tx, row, settings)
    failed = [turn for turn in look.turns if turn.state == "failed"]
    if row.state not in ("paused", "halted") and not failed:
        raise Conflict(f"maintenance {name} is {row.state}, and no host of it has failed")
    row.state, row.failures = "running" if row.began_at else "scheduled", 0
    row.progress_at = tx.now
    refresh_holds(tx, row, settings)
    for turn in failed:
        turn.tries += 1
        turn.become("returning" if turn.worked else "away", tx.now)
    commit(look, tx, caller, row, "resumed", "resumed")


def extend(tx: Transaction, caller: Caller, name: str, wish: Extend, settings: Settings) -> None:
    row = _open(tx, caller, name)
    if wish.deadline is None and wish.duration is None:
        raise BadInput("say what to extend: a deadline, a duration or both")
    if wish.duration is not None:
        if row.drain:
            raise Conflict(f"{name} is a drain, which lasts until `tw host undrain`")
        row.duration = wish.duration
    if wish.deadline == "none":
        row.deadline = None
    elif wish.deadline is not None:
        start = max(row.deadline or row.starts_at, tx.now)
        row.deadline = deadline_at(tx, read_deadline(wish.deadline), start)
        if row.deadline is not None and row.deadline <= row.starts_at:
            raise BadInput(f"the deadline must be after maintenance {name} starts")
    refresh_holds(tx, row, settings)
    commit(Look(tx, row, settings), tx, caller, row, "extended", "extended", wish.document())


def read_deadline(text: str) -> float | datetime:
    try:
        return parse_deadline(text)
    except ValueError as error:
        raise BadInput(f"deadline: {error}") from None


def hand_back(
    tx: Transaction, caller: Caller, name: str, names: Collection[str], settings: Settings
) -> None:
    """A person says that the work is over. Without names: on every host that is handed over."""
    row = _open(tx, caller, name)
    look, rules = Look(tx, row, settings), record.rules_of(tx, row, settings)
    # An action is taken over only once it has run past its time.
    overrun = tx.now - (rules.time_away or 0)
    ready = {
        turn.host: turn
        for turn in look.turns
        if turn.state == "failed"
        or (turn.state == "away" and not rules.run)
        or (turn.state == "away" and turn.host in names and turn.since < overrun)
        or (turn.state in ("returning", "restarting") and turn.host in names)
    }
    if others := set(names) - ready.keys():
        raise Conflict(
            f"maintenance {name} is not waiting for a person on {_with_states(tx, name, others)}"
        )
    if not ready:
        raise Conflict(f"maintenance {name} has no host that waits for a person: {row.reason}")
    for host in names or ready:
        turn = ready[host]
        turn.worked = True
        if turn.state == "restarting":
            turn.awaited = []
        elif turn.state == "failed":
            turn.become("away", tx.now)
    deed = f"handed back {record.name_some(names or ready)} in"
    commit(look, tx, caller, row, "handed_back", deed)


def _with_states(tx: Transaction, name: str, names: Collection[str]) -> str:
    states = dict(
        tx.tuples(
            "SELECT host, CASE WHEN state = 'away' THEN reason ELSE state END "
            "FROM maintenance_hosts WHERE maintenance = %(name)s AND host = ANY(%(names)s)",
            name=name,
            names=list(names),
        )
    )
    return record.name_some([f"{h} ({states.get(h, 'not one of its hosts')})" for h in names])


def delete(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_fleet_operator("delete a maintenance")
    record.lock(tx)
    if record.require(tx, name).ended_at is None:
        raise Conflict(f"maintenance {name} is not over: run `tw maintenance cancel {name}` first")
    tx.execute("DELETE FROM maintenance_hosts WHERE maintenance = %(name)s", name=name)
    tx.execute("DELETE FROM maintenances WHERE name = %(name)s", name=name)
    tx.execute("DELETE FROM holds WHERE owner = %(o)s AND phase = 'ended'", o=f"{KIND}/{name}")
    tx.record("maintenance.deleted", f"deleted maintenance {name}", author=caller.name)
