"""The inventory: importing hosts and enrolling their agents."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...planning import inventory
from ...planning.inventory import ASSIGNED, LABEL, MEASURED, Entry, Facts
from ...planning.records import Event
from ...schemas.errors import Conflict, NotFound
from ...schemas.inventory import HostFacts
from ...schemas.messages.agent_api import Enrolment
from ...schemas.names import ENDPOINTS_CHANNEL
from ...schemas.tables.fleet import Host
from ..db import Transaction
from ..directory import recovery, tokens
from . import host_state, profiles, reported_events

_IMPORT_BATCH = 10_000
# What a column holds while its fact is unknown.
_UNKNOWN: dict[str, Any] = dict.fromkeys(MEASURED + ASSIGNED, "") | {
    "cpu": 0,
    "memory": 0,
    "disk": 0,
    "gpus": 0,
    "drivers": [],
    "idle_watts": None,
    "peak_watts": None,
}
_ENTRIES = f"""SELECT name, {", ".join(_UNKNOWN)}, labels, gpus_used, agent_id, state,
    imported, reported, lost_labels FROM hosts
    WHERE name = ANY(%(names)s) ORDER BY name FOR NO KEY UPDATE"""


def require_host(tx: Transaction, name: str, *, lock: bool = False) -> Host:
    host = tx.get(Host, name, lock=lock)
    if host is None:
        raise NotFound(f"there is no host {name}")
    return host


def import_hosts(
    tx: Transaction, hosts: Sequence[HostFacts], author: str, *, replace: bool = False
) -> int:
    """Adds new hosts and updates known ones. Returns how many were new.

    With `replace`, a known host loses what earlier imports assigned to it and this one does not.
    """

    def revise(entry: Entry) -> Entry:
        given = inventory.facts_of(batch[entry.name])
        return inventory.after_import(entry, given, forget_the_rest=replace)

    ordered, known = sorted(hosts, key=lambda facts: facts.name), 0
    for start in range(0, len(ordered), _IMPORT_BATCH):
        batch = {facts.name: facts for facts in ordered[start : start + _IMPORT_BATCH]}
        revised = _update_hosts(tx, batch, revise, author)
        tx.insert(Host, [_new_row(facts) for name, facts in batch.items() if name not in revised])
        known += len(revised)
    added = len(hosts) - known
    tx.record("hosts.imported", f"imported {added} new and {known} known hosts", author=author)
    host_state.signal_system_jobs(tx)
    return added


def _new_row(given: HostFacts) -> dict[str, Any]:
    agentless = given.kind == "inventory"
    drivers = {"drivers": ["process", "container"]} if agentless else {}
    return _columns(inventory.facts_of(given) | drivers, []) | {
        "name": given.name,
        "kind": given.kind,
        "state": "healthy" if agentless else "expected",
        "closed": "" if agentless else "without an agent",
    }


def _columns(facts: Facts, gpus_used: list[int]) -> dict[str, Any]:
    row = {name: facts.get(name, unknown) for name, unknown in _UNKNOWN.items()}
    labels = {name.removeprefix(LABEL): facts[name] for name in facts if name.startswith(LABEL)}
    size = max([row["gpus"], *(at + 1 for at, share in enumerate(gpus_used) if share)])
    return row | {"labels": labels, "gpus_used": (gpus_used + [0] * size)[:size]}


def facts_in(row: Any) -> Facts:
    """What a row of `hosts` says, in the form that `planning.inventory` works on."""
    known = {name: getattr(row, name) for name, no in _UNKNOWN.items() if getattr(row, name) != no}
    return known | {LABEL + key: value for key, value in row.labels.items()}


def _update_hosts(
    tx: Transaction, names: Collection[str], revise: Callable[[Entry], Entry], author: str
) -> set[str]:
    """Returns the hosts that exist. Their jobs are signalled, and the gate does the rest."""
    found, rows = set(), []
    events: list[Event] = []
    for row in tx.rows(_ENTRIES, names=list(names)):
        sources = (row.imported, row.reported, row.lost_labels)
        # An import for a retired host is kept separately, for the next machine with that name.
        has_agent = row.agent_id is not None or row.state == "retired"
        before = Entry(row.name, facts_in(row), has_agent, *sources)
        found.add(row.name)
        if (after := revise(before)) != before:
            kept = {n: getattr(after, n) for n in ("name", "imported", "reported", "lost_labels")}
            rows.append(_columns(after.facts, row.gpus_used) | kept)
            events += inventory.events(before, after, author)
    tx.update(Host, rows)
    tx.record_all(events)
    if changed := {event.host for event in events if event.host}:
        tx.notify(ENDPOINTS_CHANNEL, host_state.signal_jobs(tx, changed))
        host_state.signal_system_jobs(tx)
    return found


def enrol(tx: Transaction, enrolment: Enrolment, region: str, token_id: str = "") -> Host:
    facts = enrolment.facts
    blank = HostFacts(name=facts.name, kind=facts.kind)
    tx.insert(Host, [_new_row(blank)], "ON CONFLICT DO NOTHING")
    host = require_host(tx, facts.name, lock=True)
    if host.agent_id not in (None, enrolment.agent_id) and not may_change_agent(tx, host):
        raise Conflict(
            f"another agent has the name {host.name}. If that machine is gone for good, wait until "
            f"it is lost and run `tw host fence {host.name}`"
        )
    if host.agent_id not in (None, enrolment.agent_id):
        profiles.forget_setup(tx, host.name)
        # If the earlier agent is still connected, this has it refused.
        recovery.tell_brokers(tx, [host.name])
        tokens.revoke_older(tx, host.name, token_id)
    if host.agent_id != enrolment.agent_id:
        if host.state == "retired":
            _forget_retired(tx, host.name)
        host = require_host(tx, facts.name)
        tx.record("host.enrolled", f"{host.name} enrolled", author=host.name, host=host.name)
        # The new agent has not applied any profile.
        host.profile, host.profile_version = None, 0
        if host.state == "retired":
            host.state = "expected"
    host.kind, host.agent_version = facts.kind, enrolment.version
    host.actions, host.features = list(enrolment.actions), list(enrolment.features)
    tx.update(Host, [host])
    given = inventory.facts_of(facts) | {"drivers": list(enrolment.drivers)}
    _update_hosts(tx, [host.name], lambda entry: inventory.after_enrolment(entry, given), host.name)
    tx.execute(
        "UPDATE hosts SET agent_id = %(agent)s, region = coalesce(nullif(region, ''), %(region)s) "
        "WHERE name = %(name)s",
        name=host.name,
        agent=enrolment.agent_id,
        region=region,
    )
    reported_events.limit(tx)
    return require_host(tx, host.name)


def _forget_retired(tx: Transaction, name: str) -> None:
    """A new machine takes the name. It keeps only what was imported since the retirement."""
    _update_hosts(tx, [name], inventory.for_new_machine, name)
    profiles.reset_failures(tx, hosts=[name])
    tx.execute("DELETE FROM power_readings WHERE host = %(name)s", name=name)


def may_change_agent(tx: Transaction, host: Host) -> bool:
    """A new agent may take the host's name only if the old agent's tasks cannot be running."""
    if host.fenced or host.state == "retired":
        return True
    reinstalled = tx.value(
        "SELECT true FROM drain_requests WHERE host = %(host)s AND phase = 'handed_over' "
        "AND impact IN ('full_state', 'host_loss')",
        host=host.name,
    )
    return bool(reinstalled)


def reserved_shares(tx: Transaction, names: Collection[str]) -> dict[str, float]:
    """For each of these hosts that has tasks: the reserved share of CPU plus that of memory."""
    rows = tx.tuples(
        "SELECT name, cpu_used::float / greatest(cpu, 1) + memory_used::float / greatest(memory, 1)"
        " FROM hosts WHERE name = ANY(%(names)s) AND tenants > 0",
        names=list(names),
    )
    return dict(rows)
