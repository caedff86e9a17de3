"""A maintenance's rows: its hosts' turns, and the holds that follow from them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict

from ...planning import maintenance as planner
from ...planning.maintenance import Rules, Turn
from ...schemas.errors import BadInput, NotFound
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.messages.maintenance_steps import KIND
from ...schemas.settings import Settings
from ...schemas.tables.maintenance import Maintenance
from ..broker import hosts
from ..db.database import Transaction
from ..gate.tracking import column_list

_LOCK = 0x74776D61696E74
_DRAINS = ("draining", "handed_over")


def lock(tx: Transaction) -> None:
    """Taken before any row lock. One for all, since each maintenance queues behind others."""
    tx.execute("SELECT pg_advisory_xact_lock(%(lock)s)", lock=_LOCK)


def require(tx: Transaction, name: str) -> Maintenance:
    found = tx.get(Maintenance, name)
    if found is None:
        raise NotFound(f"there is no maintenance {name}")
    return found


def rules_of(tx: Transaction, row: Maintenance, settings: Settings) -> Rules:
    return Rules(
        name=row.name,
        now=tx.now,
        patience=2 * settings.lost_after,
        impact=row.spec["impact"],
        max_parallel=1 if row.single_file else row.spec["max_parallel"],
        run=row.spec.get("run"),
        duration=row.duration,
        deadline=row.deadline,
        drain=row.drain,
        held=row.state in ("paused", "halted"),
        cancelling=row.state == "cancelling",
    )


def name_some(names: Collection[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + more


def matching_hosts(tx: Transaction, spec: MaintenanceSpec) -> dict[str, str]:
    """Each host that is named or selected, and not retired, with its fault domain."""
    selected = """h.labels || jsonb_build_object('datacenter', datacenter, 'power_domain',
        power_domain, 'rack', rack)
        || jsonb_strip_nulls(jsonb_build_object('type', nullif(type, '')))
        @> jsonb_object(%(keys)s::text[], %(values)s::text[])"""
    rows = tx.tuples(
        "SELECT name, datacenter, power_domain, rack FROM hosts h WHERE state != 'retired' AND "
        + ("name = ANY(%(names)s)" if spec.hosts else selected),
        names=spec.hosts,
        keys=list(spec.selector),
        values=list(spec.selector.values()),
    )
    return {name: planner.fault_domain(*place) for name, *place in rows}


def admitted_hosts(tx: Transaction, spec: MaintenanceSpec) -> dict[str, str]:
    """`matching_hosts`, or a refusal that says what is wrong with them."""
    found = matching_hosts(tx, spec)
    if absent := set(spec.hosts) - found.keys():
        known = tx.values("SELECT name FROM hosts WHERE name = ANY(%(n)s)", n=list(absent))
        if unknown := absent - set(known):
            raise BadInput(f"there is no host {name_some(unknown)}")
        raise BadInput(f"retired already: {name_some(absent)}")
    if not found:
        wanted = ", ".join(f"{key}={value}" for key, value in spec.selector.items())
        raise BadInput(f"maintenance {spec.name}: no host has {wanted}")
    lacking = spec.run and tx.tuples(
        "SELECT name, actions FROM hosts WHERE name = ANY(%(names)s) "
        "AND NOT %(run)s = ANY(actions) ORDER BY name",
        names=list(found),
        run=spec.run,
    )
    if lacking:
        first, offered = lacking[0]
        raise BadInput(
            f"maintenance {spec.name}: the action {spec.run} is not defined on "
            f"{name_some([name for name, _ in lacking])}. {first} has: "
            f"{', '.join(offered) or 'none'}. Actions are the executables in TW_AGENT_ACTIONS"
        )
    return found


def enlist(tx: Transaction, row: Maintenance, domains: dict[str, str], rules: Rules) -> None:
    """Adds hosts, and gives notice of them."""
    turns = [Turn(host, domain, since=tx.now) for host, domain in domains.items()]
    tx.insert("maintenance_hosts", [{"maintenance": row.name, **asdict(each)} for each in turns])
    sync_holds(tx, row, turns, rules)


def load_turns(tx: Transaction, name: str, states: Collection[str]) -> list[Turn]:
    rows = tx.tuples(
        f"SELECT {column_list(Turn)} FROM maintenance_hosts WHERE maintenance = %(name)s "
        "AND state = ANY(%(states)s) ORDER BY host",
        name=name,
        states=list(states),
    )
    return [Turn(*row) for row in rows]


def save_turns(tx: Transaction, name: str, turns: Sequence[Turn]) -> None:
    rows = [{"maintenance": name, **asdict(turn)} for turn in turns]
    tx.update("maintenance_hosts", ["host", "maintenance"], rows)


def count_turns(tx: Transaction, name: str) -> dict[str, int]:
    query = "SELECT state, count(*) FROM maintenance_hosts WHERE maintenance = %(n)s GROUP BY 1"
    return dict(tx.tuples(query, n=name))


def sync_holds(tx: Transaction, row: Maintenance, turns: Sequence[Turn], rules: Rules) -> None:
    """Makes these hosts' holds what their turns call for, and tells the jobs on them."""
    owner = f"{KIND}/{row.name}"
    hosts.lock_hosts(tx, [turn.host for turn in turns])
    present = {
        hold["host"]: hold
        for hold in tx.values(
            "SELECT to_json(holds) FROM holds WHERE owner = %(owner)s AND phase != 'ended' "
            "AND host = ANY(%(names)s)",
            owner=owner,
            names=[turn.host for turn in turns],
        )
    }
    total = sum(count_turns(tx, row.name).values()) if rules.duration else 0
    whole = (rules.duration or 0) * math.ceil(total / row.spec["max_parallel"])
    changed, added = [], []
    for turn in turns:
        phase, hold = planner.hold_phase(turn.state, rules), present.get(turn.host)
        wanted = {
            "phase": phase,
            "starts_at": row.starts_at,
            "ends_at": None if rules.impact == "host_loss" else _end(row, turn, hold, whole),
            "deadline": None if rules.held else rules.deadline,
        }
        if hold and hold["phase"] in _DRAINS and phase not in _DRAINS:
            # What the gate has cleared for a hold stays cleared, so a later drain needs a new one.
            changed.append(hold | {"phase": "ended"})
            hold = None
        if hold and hold | wanted != hold:
            changed.append(hold | wanted)
        elif not hold and phase != "ended":
            fixed = {"host": turn.host, "owner": owner, "cause": KIND, "impact": rules.impact}
            added.append(fixed | wanted)
    columns = ("id", "phase", "starts_at", "ends_at", "deadline")
    tx.update("holds", ["id"], [{name: hold[name] for name in columns} for hold in changed])
    tx.insert("holds", added)
    if touched := {str(hold["host"]) for hold in changed + added}:
        hosts.refresh_closed(tx, touched)
        hosts.wake_jobs_on(tx, touched)
        hosts.wake_system_jobs(tx)


def _end(
    row: Maintenance, turn: Turn, hold: dict[str, float | None] | None, whole: float
) -> float | None:
    """When controllers may expect the host back."""
    if row.duration is None:
        return None
    if turn.state == "away":
        return turn.since + row.duration
    return hold["ends_at"] if hold and turn.state != "waiting" else row.starts_at + whole
