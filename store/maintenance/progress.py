"""One look at a maintenance: load, let the planner decide, commit."""

import random
from collections.abc import Sequence
from copy import copy
from datetime import UTC, datetime

from ...planning import maintenance as planner
from ...planning.maintenance import FLAGGED, OVER, UNDER_WAY, Sight, Turn
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.messages import maintenance_steps as steps
from ...schemas.messages.host_steps import RunAction
from ...schemas.settings import Settings
from ...schemas.tables.maintenance import Maintenance
from ..broker import hosts
from ..db import outbox
from ..db.database import Database, Transaction
from . import record, retirement, sight

# Each is a pending activity of one workflow.
_ACTIONS_AT_ONCE = 200
_QUICKEST, _SLOWEST = 0.3, 30.0
_SLOWEST_WHILE_WORKING = 5.0
# Temporal's timers and PostgreSQL's clock may drift apart over weeks.
_LONGEST_SLEEP = 3600.0
_EVENTS_PER_LOOK = 100
_TOLD = {
    "waiting": "waits for another turn",
    "draining": "is being drained",
    "away": "is empty and handed over",
    "done": "is back",
    "failed": "has failed",
    "missing": "is missing",
}


def look(database: Database, settings: Settings, given: steps.Advance) -> steps.Advanced:
    stamp = database.run(outbox.begin_look, steps.KIND, given.name)
    return database.run(_look, settings, given, stamp)


def _look(tx: Transaction, settings: Settings, given: steps.Advance, stamp: int) -> steps.Advanced:
    record.lock(tx)
    row, result = tx.get(Maintenance, given.name), steps.Advanced()
    if row is not None and row.ended_at is None:
        result = Look(tx, row, settings).take(given.reports)
    result.history_limit = settings.history_limit
    outbox.end_look(tx, steps.KIND, given.name, stamp, result.again)
    return result


class Look:
    """A command changes `row` or `turns`, then calls `take`, so that its reply shows the effect."""

    def __init__(self, tx: Transaction, row: Maintenance, settings: Settings) -> None:
        self._tx, self._row, self._settings = tx, row, settings
        self.turns = record.load_turns(tx, row.name, (*UNDER_WAY, *FLAGGED))
        self._as_read = {turn.host: copy(turn) for turn in self.turns}
        self._sights: dict[str, Sight] = {}

    @property
    def _rules(self) -> planner.Rules:
        return record.rules_of(self._tx, self._row, self._settings)

    def take(self, reports: Sequence[steps.ActionReport] = ()) -> steps.Advanced:
        tx, row = self._tx, self._row
        may_go_on = self._may_go_on()
        self._note(reports)
        self._advance(self.turns)
        self._count_failures()
        rules = self._rules
        for turn in planner.gridlocked(self.turns, self._sights, rules, row.progress_at):
            turn.become("waiting", tx.now)
            row.single_file = True
        self._save()
        chosen = self._choose() if may_go_on and row.state == "running" else []
        # Saved twice: a host is judged empty only for a hold that is draining already.
        self._save()
        self._advance(chosen)
        self._save()
        again = self._conclude(is_moving=bool(chosen))
        tx.save(row)
        return steps.Advanced(actions=self._actions(), again=again)

    def _may_go_on(self) -> bool:
        """Begins the maintenance once its time has come and no other is in its way."""
        tx, row = self._tx, self._row
        if row.began_at is not None or row.state not in ("scheduled", "queued"):
            return row.began_at is not None
        if row.starts_at > tx.now:
            start = datetime.fromtimestamp(row.starts_at, UTC)
            row.state, row.reason = "scheduled", f"starts at {start:%Y-%m-%d %H:%M:%S} UTC"
            return False
        if ahead := None if row.drain else self._ahead_in_queue():
            row.state, row.reason = "queued", f"waits for maintenance {ahead}, which shares hosts"
            return False
        if row.created_at < tx.now and row.spec["selector"]:
            self._enlist_newcomers()
        row.state, row.began_at, row.progress_at = "running", tx.now, tx.now
        tx.record("maintenance.began", f"maintenance {row.name} began", data=self._data)
        return True

    def _ahead_in_queue(self) -> str | None:
        found: str | None = self._tx.value(
            """SELECT name FROM maintenances m WHERE ended_at IS NULL AND NOT drain
            AND name != %(name)s AND (began_at IS NOT NULL OR (state != 'paused'
                AND (starts_at, created_at, name) < (%(start)s, %(created)s, %(name)s)))
            AND EXISTS (SELECT FROM maintenance_hosts WHERE maintenance = m.name
                AND state = ANY(%(unfinished)s))
            AND EXISTS (SELECT FROM maintenance_hosts ours JOIN maintenance_hosts theirs
                USING (host) WHERE ours.maintenance = %(name)s AND theirs.maintenance = m.name)
            ORDER BY began_at, starts_at LIMIT 1""",
            name=self._row.name,
            start=self._row.starts_at,
            created=self._row.created_at,
            unfinished=["waiting", "failed", *UNDER_WAY],
        )
        return found

    def _enlist_newcomers(self) -> None:
        tx, row = self._tx, self._row
        found = record.matching_hosts(tx, MaintenanceSpec.model_validate(row.spec))
        known = tx.values(
            "SELECT host FROM maintenance_hosts WHERE maintenance = %(n)s", n=row.name
        )
        record.enlist(tx, row, {h: found[h] for h in found.keys() - set(known)}, self._rules)

    @property
    def _data(self) -> dict[str, str]:
        return {"maintenance": self._row.name}

    def _request(self, turn: Turn) -> RunAction:
        row = self._row
        return RunAction(id=f"{row.name}/{row.created_at}/{turn.tries}", action=row.spec["run"])

    def _note(self, reports: Sequence[steps.ActionReport]) -> None:
        away = {turn.host: turn for turn in self.turns if turn.state == "away"}
        for report in reports:
            turn = away.get(report.host)
            if turn is None or report.request != self._request(turn):
                continue
            if report.outcome.state == "succeeded":
                turn.worked = True
            elif report.outcome.state == "failed":
                words = "".join(c if c.isprintable() else " " for c in report.outcome.detail)
                turn.become("failed", self._tx.now, words or "its action failed")

    def _advance(self, turns: Sequence[Turn]) -> None:
        if not turns:
            return
        # Nothing can land between the check that a host is empty and its hand-over.
        hosts.lock_hosts(self._tx, [turn.host for turn in turns if turn.state == "draining"])
        rules = self._rules
        self._sights |= sight.survey(self._tx, turns, rules)[0]
        for turn in turns:
            planner.advance(turn, self._sights[turn.host], rules)

    def _count_failures(self) -> None:
        tx, row = self._tx, self._row
        flagged = sum(
            turn.state in FLAGGED and self._as_read[turn.host].state not in FLAGGED
            for turn in self.turns
        )
        if not flagged or row.drain or row.state != "running":
            return
        row.failures += flagged
        counts = record.count_turns(tx, row.name)
        if planner.should_halt(row.failures, sum(counts.values()) - counts.get("waiting", 0)):
            row.state = "halted"
            message = f"maintenance {row.name} halted: {row.failures} hosts failed or went missing"
            tx.record("maintenance.halted", message, data=self._data)
            record.sync_holds(tx, row, self.turns, self._rules)

    def _choose(self) -> list[Turn]:
        tx, row, rules = self._tx, self._row, self._rules
        if len(planner.occupying(self.turns)) >= rules.max_parallel and not row.drain:
            return []
        begun = [turn for turn in self.turns if turn.state != "waiting"]
        waiting = record.load_turns(tx, row.name, ["waiting"])
        domain = None if row.drain else planner.pinned_domain(begun, self._sights)
        if not any(domain in (None, turn.domain) for turn in waiting):
            return []
        sights, budgets = sight.survey(tx, begun + waiting, rules)
        chosen = planner.choose(waiting, begun, sights, budgets, rules, row.domain)
        healthy = sight.healthy_tasks(tx, [turn.host for turn in chosen])
        for turn in chosen:
            self._as_read[turn.host] = copy(turn)
            turn.become("draining", tx.now)
            turn.awaited, row.domain = healthy.get(turn.host, []), turn.domain
        self.turns = begun + chosen
        return chosen

    def _save(self) -> None:
        tx, row, rules = self._tx, self._row, self._rules
        changed = [turn for turn in self.turns if turn != self._as_read[turn.host]]
        moved = [turn for turn in changed if turn.state != self._as_read[turn.host].state]
        if moved or any(turn.remaining != self._as_read[turn.host].remaining for turn in changed):
            row.progress_at = tx.now
        record.save_turns(tx, row.name, changed)
        if moved:
            record.sync_holds(tx, row, moved, rules)
            self._tell(moved)
        if rules.impact == "host_loss":
            emptied = [turn.host for turn in moved if turn.state in ("restarting", "retired")]
            retirement.retire(tx, emptied, f"maintenance {row.name} emptied it", row.author)
        if any(turn.state not in ("waiting", "draining") for turn in moved):
            row.single_file = False
        self._as_read |= {turn.host: copy(turn) for turn in changed}

    def _tell(self, moved: Sequence[Turn]) -> None:
        told = [turn for turn in moved if turn.state in _TOLD]
        told.sort(key=lambda turn: turn.state not in FLAGGED)
        for turn in told[:_EVENTS_PER_LOOK]:
            why = f": {turn.reason}" if turn.state in FLAGGED else ""
            self._tx.record(
                f"maintenance.host_{turn.state}",
                f"maintenance {self._row.name}: {turn.host} {_TOLD[turn.state]}{why}",
                host=turn.host,
                data=self._data,
            )

    def _actions(self) -> list[steps.HostAction]:
        due = [
            steps.HostAction(host=turn.host, request=self._request(turn))
            for turn in self.turns
            if self._rules.run and turn.state == "away" and not self._sights[turn.host].silent
        ]
        return random.sample(due, min(len(due), _ACTIONS_AT_ONCE))

    def _conclude(self, *, is_moving: bool) -> float | None:
        """Writes what the maintenance waits for, and returns when to look again."""
        tx, row = self._tx, self._row
        counts = record.count_turns(tx, row.name)
        row.needs_person = False
        if counts.keys() <= set(OVER):
            self._end()
            return None
        if row.state == "scheduled":
            return min(row.starts_at - tx.now, _LONGEST_SLEEP)
        if row.state == "queued":
            return _SLOWEST
        busy = [turn for turn in self.turns if turn.state in UNDER_WAY]
        rules = self._rules
        for_a_person = [t for t in busy if t.state == "away" and rules.time_away is None]
        working = [turn for turn in busy if turn.state != "away" or rules.time_away is not None]
        ready = [] if row.drain and working else for_a_person
        row.needs_person = rules.held or bool(ready) or not (working or is_moving)
        row.reason = self._reason(ready or working)
        if row.drain and busy and counts.keys() <= {"away", *OVER}:
            return None
        slowest = _SLOWEST if row.needs_person and not working else _SLOWEST_WHILE_WORKING
        return min(max((tx.now - row.progress_at) / 10, _QUICKEST), slowest)

    def _reason(self, busy: Sequence[Turn]) -> str:
        row = self._row
        resume = f"`tw maintenance resume {row.name}`"
        flagged = [turn for turn in self.turns if turn.state in FLAGGED]
        if row.state == "paused":
            return f"it is paused; run {resume}"
        if row.state == "halted":
            latest = f" ({_described(flagged)})" if flagged else ""
            return f"{row.failures} hosts failed or went missing{latest}. To go on, run {resume}"
        if busy:
            return _described(busy)
        failed = [turn for turn in flagged if turn.state == "failed"]
        if failed:
            done = f"`tw maintenance done {row.name} --host {failed[0].host}`"
            return f"{_described(failed)}. To try again run {resume}; to take it back, {done}"
        return _described(flagged) if flagged else "goes on to the next hosts"

    def _end(self) -> None:
        tx, row = self._tx, self._row
        row.state = "cancelled" if row.state == "cancelling" else "done"
        row.ended_at, row.reason, row.domain = tx.now, "", None
        tx.record(
            f"maintenance.{row.state}", f"maintenance {row.name} is {row.state}", data=self._data
        )
        tx.wake(steps.KIND, tx.values("SELECT name FROM maintenances WHERE state = 'queued'"))


def _described(turns: Sequence[Turn]) -> str:
    """The one that has waited longest."""
    first = min(turns, key=lambda turn: (turn.since, turn.host))
    more = f" (and {len(turns) - 1} more host(s))" if len(turns) > 1 else ""
    return f"{first.host}{more}: {first.reason}"
