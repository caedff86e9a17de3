"""Loads and saves maintenances. Every change to one is made under `drain_requests.lock`."""

from collections import Counter
from collections.abc import Collection
from operator import attrgetter

from ...planning.diff import name_some
from ...planning.gate.changes import compare
from ...planning.maintenance.model import (
    BEGUN,
    UNDER_WAY,
    HostProgress,
    Maintenance,
    MaintenanceState,
    fault_domain,
)
from ...schemas import names
from ...schemas.errors import BadInput, NotFound
from ...schemas.maintenance import MaintenanceSpec
from ...schemas.settings import Settings
from ...schemas.tables import maintenance as tables
from ..db import Transaction, columns, outbox
from . import drain_requests

_rules = attrgetter("state", "deadline", "duration")
_work = attrgetter("state", "worked", "awaited")
# When only a host's reason changes, the signal is delayed, so that one signal covers several.
_REASON_DELAY = 0.25


def find(tx: Transaction, name: str) -> Maintenance | None:
    query = f"SELECT {columns(Maintenance)} FROM maintenances WHERE name = %(name)s"
    return next(iter(tx.select(Maintenance, query, name=name)), None)


def require(tx: Transaction, name: str) -> Maintenance:
    if (found := find(tx, name)) is None:
        raise NotFound(f"there is no maintenance {name}")
    return found


def load(
    tx: Transaction,
    settings: Settings,
    work: Maintenance,
    phases: Collection[str] = (),
    hosts: Collection[str] = (),
) -> MaintenanceState:
    """Loads the maintenance with its hosts that are in these phases or are named in `hosts`."""
    parameters = {"name": work.name, "phases": list(phases), "hosts": list(hosts)}
    wanted = "(state = ANY(%(phases)s) OR host = ANY(%(hosts)s))"
    source = "FROM maintenance_hosts WHERE maintenance = %(name)s"
    query = f"SELECT {columns(HostProgress)} {source} AND {wanted} ORDER BY host"
    loaded = {each.host: each for each in tx.select(HostProgress, query, **parameters)}
    others = tx.tuples(f"SELECT state, count(*) {source} AND NOT {wanted} GROUP BY 1", **parameters)
    requests = drain_requests.of_owner(tx, _owner(work.name), loaded)
    timeout = 2 * settings.lost_after
    return MaintenanceState(tx.now, timeout, work, loaded, requests, Counter(dict(others)))


def _owner(name: str) -> str:
    return f"{names.MAINTENANCE}/{name}"


def save(tx: Transaction, before: MaintenanceState, after: MaintenanceState, by: str = "") -> None:
    """Also signals the workflows concerned, except the one that is saving, whose key is `by`."""
    work = after.maintenance
    if work != before.maintenance:
        tx.update(tables.Maintenance, [work])
    changes = compare(before.hosts.values(), after.hosts.values(), attrgetter("host"))
    tx.write(tables.MaintenanceHost, changes, maintenance=work.name)
    requests = {host: after.requests.get(host) for host in after.hosts}
    changed = {host: r for host, r in requests.items() if r != before.requests.get(host)}
    drain_requests.put(tx, _owner(work.name), changed)
    tx.record_all(after.events)

    rules_changed = _rules(work) != _rules(before.maintenance)
    moved = any(old is None or new is None or old.state != new.state for old, new in changes)
    if by != work.name and (changes or not by):
        tx.signal(names.MAINTENANCE, work.name, after=0 if moved or not by else _REASON_DELAY)
    for name, host in after.hosts.items():
        old, key = before.hosts.get(name, host), f"{work.name}/{name}"
        if old.state == "waiting" and host.state == "draining":
            # `Maintenance` starts this workflow as its child. The signal is a fallback.
            tx.signal(names.MAINTAIN_HOST, key, after=outbox.REDELIVERY)
        elif key != by and old.state in BEGUN and (rules_changed or _work(old) != _work(host)):
            tx.signal(names.MAINTAIN_HOST, key)
    if work.ended_at and not before.maintenance.ended_at:
        queued = tx.values("SELECT name FROM maintenances WHERE state = 'queued'")
        tx.signal(names.MAINTENANCE, queued)


def add(tx: Transaction, work: Maintenance) -> None:
    """Replaces any earlier maintenance of that name, which must be over or not yet begun."""
    earlier = tx.values(
        "DELETE FROM maintenance_hosts WHERE maintenance = %(name)s RETURNING host", name=work.name
    )
    drain_requests.end(tx, _owner(work.name), earlier)
    tx.upsert(tables.Maintenance, [work])


def delete(tx: Transaction, name: str) -> None:
    tx.execute("DELETE FROM maintenance_hosts WHERE maintenance = %(name)s", name=name)
    tx.execute("DELETE FROM maintenances WHERE name = %(name)s", name=name)
    tx.execute("DELETE FROM drain_requests WHERE owner = %(owner)s", owner=_owner(name))


def sharing_hosts_with(
    tx: Transaction, name: str, hosts: Collection[str] = ()
) -> list[Maintenance]:
    """The other maintenances that share a host with this one and still have hosts to work on.

    `hosts` are hosts of its own that are not saved yet.
    """
    return tx.select(
        Maintenance,
        f"""SELECT {columns(Maintenance)} FROM maintenances m
        WHERE ended_at IS NULL AND name != %(name)s
        AND EXISTS (SELECT FROM maintenance_hosts WHERE maintenance = m.name
            AND state = ANY(%(unfinished)s))
        AND EXISTS (SELECT FROM maintenance_hosts WHERE maintenance = m.name AND host IN (
            SELECT host FROM maintenance_hosts WHERE maintenance = %(name)s
            UNION ALL SELECT unnest(%(hosts)s::text[])))
        ORDER BY began_at, starts_at""",
        name=name,
        hosts=list(hosts),
        unfinished=["waiting", "failed", *UNDER_WAY],
    )


def open_drains(tx: Transaction, hosts: Collection[str]) -> list[Maintenance]:
    """The maintenances made by `tw host drain` that still have any of these hosts."""
    return tx.select(
        Maintenance,
        f"""SELECT {columns(Maintenance)} FROM maintenances WHERE drain AND name IN (
            SELECT maintenance FROM maintenance_hosts WHERE host = ANY(%(hosts)s)
            AND state = ANY(%(open)s)) ORDER BY name""",
        hosts=list(hosts),
        open=["waiting", *BEGUN],
    )


def next_drain_name(tx: Transaction) -> str:
    query = "SELECT max(substring(name FROM '^drain-([0-9]{1,15})$')::bigint) FROM maintenances"
    return f"drain-{(tx.value(query) or 0) + 1}"


def skip_retired(tx: Transaction, hosts: Collection[str]) -> None:
    """Marks waiting hosts as retired. `MaintainHost` deals with the hosts that have begun."""
    concerned = tx.values(
        "UPDATE maintenance_hosts SET state = 'retired', since = %(now)s, reason = '' "
        "WHERE host = ANY(%(hosts)s) AND state = 'waiting' RETURNING maintenance",
        hosts=list(hosts),
        now=tx.now,
    )
    tx.signal(names.MAINTENANCE, concerned)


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
    return {name: fault_domain(*place) for name, *place in rows}


def require_hosts(tx: Transaction, spec: MaintenanceSpec) -> dict[str, str]:
    """Like `matching_hosts`, but raises `BadInput` if a host is unknown or lacks the action."""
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
