"""The inventory: importing hosts and enrolling their agents."""

from collections.abc import Collection, Sequence
from typing import Any

from ...schemas.errors import Conflict, NotFound
from ...schemas.inventory import HostFacts
from ...schemas.messages.agent_api import Enrolment
from ...schemas.tables.fleet import Host
from ...schemas.units import format_bytes
from ..db import Transaction
from . import host_state, profiles

_IMPORT_BATCH = 10_000
_PLAIN_FACTS = (
    "address",
    "region",
    "datacenter",
    "power_domain",
    "rack",
    "type",
    "memory",
    "disk",
    "gpu_model",
    "idle_watts",
    "peak_watts",
)
_BLANK: dict[str, Any] = dict.fromkeys(_PLAIN_FACTS, "") | {
    "cpu": 0,
    "memory": 0,
    "disk": 0,
    "gpus_used": [],
    "idle_watts": None,
    "peak_watts": None,
    "labels": {},
}


def require_host(tx: Transaction, name: str, *, lock: bool = False) -> Host:
    host = tx.get(Host, name, lock=lock)
    if host is None:
        raise NotFound(f"there is no host {name}")
    return host


def import_hosts(tx: Transaction, hosts: Sequence[HostFacts], author: str) -> int:
    """Adds new hosts and updates known ones. Returns how many were new."""
    ordered = sorted(hosts, key=lambda facts: facts.name)
    added = 0
    for start in range(0, len(ordered), _IMPORT_BATCH):
        added += _import_batch(tx, ordered[start : start + _IMPORT_BATCH])
    known = len(hosts) - added
    tx.record("hosts.imported", f"imported {added} new and {known} known hosts", author=author)
    host_state.signal_system_jobs(tx)
    return added


def _import_batch(tx: Transaction, hosts: Sequence[HostFacts]) -> int:
    known = set(host_state.lock(tx, [facts.name for facts in hosts]))
    new = [facts for facts in hosts if facts.name not in known]
    tx.insert(Host, [_new_row(facts) for facts in new])
    for facts in hosts:
        if facts.name in known:
            host = require_host(tx, facts.name)
            given = _given_columns(facts)
            if host.agent_id:
                # What the agent has measured overrides the inventory.
                for measured in ("address", "cpu", "memory", "disk", "gpus_used", "gpu_model"):
                    given.pop(measured, None)
            _update_host(tx, host, given)
    return len(new)


def _given_columns(facts: HostFacts) -> dict[str, Any]:
    given = {name: getattr(facts, name) for name in _PLAIN_FACTS}
    given["cpu"] = facts.cpu_milli
    given["gpus_used"] = None if facts.gpus is None else [0] * facts.gpus
    given["labels"] = facts.labels
    return {name: value for name, value in given.items() if value is not None}


def _new_row(facts: HostFacts) -> dict[str, Any]:
    agentless = facts.kind == "inventory"
    return {
        **_BLANK,
        **_given_columns(facts),
        "name": facts.name,
        "kind": facts.kind,
        "state": "healthy" if agentless else "expected",
        "closed": "" if agentless else "without an agent",
        "drivers": ["process", "container"] if agentless else [],
    }


def _update_host(tx: Transaction, host: Host, given: dict[str, Any]) -> None:
    """A host's capacity may shrink, but not below what its tasks have reserved."""
    for field, used in (("cpu", host.cpu_used), ("memory", host.memory_used)):
        if given.get(field, used) < used:
            amount = f"{used / 1000:g} cores" if field == "cpu" else format_bytes(used)
            tx.record(
                "host.short",
                f"{host.name} now has less {field} than the {amount} that its tasks reserve",
                host=host.name,
            )
            given[field] = used
    if "disk" in given:
        given["disk"] = max(given["disk"], host.disk_used)
    if "gpus_used" in given:
        busy = max((at + 1 for at, share in enumerate(host.gpus_used) if share), default=0)
        size = max(len(given["gpus_used"]), busy)
        given["gpus_used"] = (host.gpus_used + [0] * size)[:size]
    given["labels"] = host.labels | given["labels"]
    for field, value in given.items():
        setattr(host, field, value)
    tx.update(Host, [host])


def enrol(tx: Transaction, enrolment: Enrolment, region: str) -> None:
    facts = enrolment.facts
    tx.insert(Host, [_new_row(facts)], "ON CONFLICT DO NOTHING")
    host = require_host(tx, facts.name, lock=True)
    if host.agent_id not in (None, enrolment.agent_id) and not may_change_agent(tx, host):
        raise Conflict(
            f"another agent has the name {host.name}. If that machine is gone for good, wait until "
            f"it is lost and run `tw host fence {host.name}`"
        )
    if host.agent_id not in (None, enrolment.agent_id):
        profiles.forget_setup(tx, host.name)
        host = require_host(tx, facts.name)
    if host.agent_id != enrolment.agent_id:
        tx.record("host.enrolled", f"{host.name} enrolled", author=host.name, host=host.name)
        # The new agent has not applied any profile.
        host.profile, host.profile_version = None, 0
        if host.state == "retired":
            host.state = "expected"
    given = _given_columns(facts) | {
        "kind": facts.kind,
        "agent_id": enrolment.agent_id,
        "agent_version": enrolment.version,
        "drivers": list(enrolment.drivers),
        "features": list(enrolment.features),
        "actions": list(enrolment.actions),
    }
    given["region"] = given.get("region") or host.region or region
    _update_host(tx, host, given)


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
