"""The inventory: importing hosts, enrolling their agents, and closing them to new tasks."""

from collections.abc import Collection, Sequence
from typing import Any

from ...schemas.errors import Conflict, NotFound
from ...schemas.inventory import HostFacts
from ...schemas.messages.agent_api import Enrolment
from ...schemas.tables.fleet import Host
from ...schemas.units import format_bytes
from ..db.database import Transaction
from ..pooling.ownership import forget_setup

# SQL for the pool whose tasks may run on the host `h`.
USER = "coalesce(h.lent_to, CASE WHEN NOT h.offered THEN h.owner END)"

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
_WHY_CLOSED = """CASE
    WHEN state = 'expected' THEN 'without an agent'
    WHEN state != 'healthy' THEN state
    WHEN EXISTS (SELECT FROM leftovers WHERE host = name AND may_run) THEN 'stopping old tasks'
    WHEN EXISTS (SELECT FROM strays WHERE host = name) THEN 'running strays'
    ELSE coalesce((
        SELECT CASE cause WHEN 'maintenance' THEN 'in maintenance' WHEN 'recall' THEN 'recalled'
            WHEN 'profile' THEN CASE phase WHEN 'closed' THEN 'set aside'
                ELSE 'being given a profile' END ELSE 'being emptied' END
        FROM holds WHERE host = name AND phase != 'ended' AND phase != 'notice' ORDER BY id LIMIT 1
    ), '') END"""


def matchable_labels(labels: dict[str, str], hardware_type: str) -> dict[str, str]:
    return labels | {"type": hardware_type} if hardware_type else labels


def lock_hosts(tx: Transaction, names: Collection[str]) -> list[str]:
    """Returns those that exist."""
    return tx.values(
        "SELECT name FROM hosts WHERE name = ANY(%(names)s) ORDER BY name FOR NO KEY UPDATE",
        names=list(names),
    )


def require_host(tx: Transaction, name: str, *, lock: bool = False) -> Host:
    host = tx.get(Host, name, lock=lock)
    if host is None:
        raise NotFound(f"there is no host {name}")
    return host


def refresh_closed(tx: Transaction, names: Collection[str]) -> None:
    """To be called after any change to these hosts' state, holds or leftovers."""
    if names:
        lock_hosts(tx, names)
        tx.execute(
            f"UPDATE hosts SET closed = {_WHY_CLOSED} "
            f"WHERE name = ANY(%(names)s) AND closed != {_WHY_CLOSED}",
            names=list(names),
        )


def wake_jobs_on(tx: Transaction, names: Collection[str]) -> None:
    """Wakes every job that has something on these hosts."""
    jobs = tx.values(
        "SELECT job FROM placements WHERE host = ANY(%(names)s) "
        "UNION SELECT job FROM leftovers WHERE host = ANY(%(names)s)",
        names=list(names),
    )
    tx.wake("job", jobs)


def wake_holders(tx: Transaction, names: Collection[str]) -> bool:
    """Wakes the owners of holds that drain these hosts. True if there are any.

    An owner is written `KIND/KEY`, after the wake that its workflow answers to.
    """
    owners = tx.values(
        "SELECT DISTINCT owner FROM holds WHERE host = ANY(%(names)s) AND phase != 'ended' "
        "AND phase IN ('draining', 'handed_over')",
        names=list(names),
    )
    for owner in owners:
        kind, _, key = owner.partition("/")
        tx.wake(kind, key)
    return bool(owners)


def wake_system_jobs(tx: Transaction) -> None:
    """Their slots follow the hosts: they look again when one comes, goes or changes hands."""
    tx.wake("job", tx.values("SELECT name FROM jobs WHERE type = 'system' AND NOT gone"))


def import_hosts(tx: Transaction, hosts: Sequence[HostFacts], author: str) -> int:
    """Adds hosts and updates known ones with what is said of them. Returns how many were new."""
    ordered = sorted(hosts, key=lambda facts: facts.name)
    added = 0
    for start in range(0, len(ordered), _IMPORT_BATCH):
        added += _import_batch(tx, ordered[start : start + _IMPORT_BATCH])
    known = len(hosts) - added
    tx.record("hosts.imported", f"imported {added} new and {known} known hosts", author=author)
    wake_system_jobs(tx)
    return added


def _import_batch(tx: Transaction, hosts: Sequence[HostFacts]) -> int:
    known = set(lock_hosts(tx, [facts.name for facts in hosts]))
    new = [facts for facts in hosts if facts.name not in known]
    tx.insert("hosts", [_new_row(facts) for facts in new])
    for facts in hosts:
        if facts.name in known:
            host = require_host(tx, facts.name)
            said = _said(facts)
            if host.agent_id:
                # The agent knows better what the machine has.
                for measured in ("address", "cpu", "memory", "disk", "gpus_used", "gpu_model"):
                    said.pop(measured, None)
            _revise(tx, host, said)
    return len(new)


def _said(facts: HostFacts) -> dict[str, Any]:
    said = {name: getattr(facts, name) for name in _PLAIN_FACTS}
    said["cpu"] = facts.cpu_milli
    said["gpus_used"] = None if facts.gpus is None else [0] * facts.gpus
    said["labels"] = facts.labels
    return {name: value for name, value in said.items() if value is not None}


def _new_row(facts: HostFacts) -> dict[str, Any]:
    agentless = facts.kind == "inventory"
    return {
        **_BLANK,
        **_said(facts),
        "name": facts.name,
        "kind": facts.kind,
        "state": "healthy" if agentless else "expected",
        "closed": "" if agentless else "without an agent",
        "drivers": ["process", "container"] if agentless else [],
    }


def _revise(tx: Transaction, host: Host, said: dict[str, Any]) -> None:
    """A host may shrink, but not below what its tasks have been promised."""
    for field, used in (("cpu", host.cpu_used), ("memory", host.memory_used)):
        if said.get(field, used) < used:
            amount = f"{used / 1000:g} cores" if field == "cpu" else format_bytes(used)
            tx.record(
                "host.short",
                f"{host.name} now has less {field} than the {amount} that its tasks reserve",
                host=host.name,
            )
            said[field] = used
    if "disk" in said:
        said["disk"] = max(said["disk"], host.disk_used)
    if "gpus_used" in said:
        busy = max((at + 1 for at, share in enumerate(host.gpus_used) if share), default=0)
        size = max(len(said["gpus_used"]), busy)
        said["gpus_used"] = (host.gpus_used + [0] * size)[:size]
    said["labels"] = host.labels | said["labels"]
    for field, value in said.items():
        setattr(host, field, value)
    tx.save(host)


def enrol(tx: Transaction, enrolment: Enrolment, region: str) -> None:
    facts = enrolment.facts
    tx.insert("hosts", [_new_row(facts)], "ON CONFLICT DO NOTHING")
    host = require_host(tx, facts.name, lock=True)
    if host.agent_id not in (None, enrolment.agent_id) and not may_change_agent(tx, host):
        raise Conflict(
            f"another agent has the name {host.name}. If that machine is gone for good, wait until "
            f"it is lost and run `tw host fence {host.name}`"
        )
    if host.agent_id not in (None, enrolment.agent_id):
        forget_setup(tx, host.name)
    if host.agent_id != enrolment.agent_id:
        tx.record("host.enrolled", f"{host.name} enrolled", author=host.name, host=host.name)
        # Whatever an earlier agent had set up is not there any more.
        host.profile, host.profile_version = None, 0
        if host.state == "retired":
            host.state = "expected"
    said = _said(facts) | {
        "kind": facts.kind,
        "agent_id": enrolment.agent_id,
        "agent_version": enrolment.version,
        "drivers": list(enrolment.drivers),
        "actions": list(enrolment.actions),
    }
    said["region"] = said.get("region") or host.region or region
    _revise(tx, host, said)


def may_change_agent(tx: Transaction, host: Host) -> bool:
    """Only where the earlier agent's tasks are known not to run."""
    if host.fenced or host.state == "retired":
        return True
    reinstalled = tx.value(
        "SELECT true FROM holds WHERE host = %(host)s AND phase = 'handed_over' "
        "AND impact IN ('full_state', 'host_loss')",
        host=host.name,
    )
    return bool(reinstalled)
