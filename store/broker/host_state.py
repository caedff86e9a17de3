"""Loads hosts for the planners, and signals the workflows that a host's change concerns."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...planning import hosts as rules
from ...planning.records import DrainRequest, Host
from ...schemas import names as kinds
from ...schemas.features import ALL_FEATURES
from ...schemas.tables import fleet
from ..db import Transaction, columns
from ..db.transaction import REGION
from ..directory import audiences
from .brokers import SEEN_AT

# SQL for the pool whose tasks may run on the host `h`.
POOL = "coalesce(h.lent_to, CASE WHEN NOT h.offered THEN h.owner END)"
# SQL that is true if the host `h` runs strays.
_HAS_STRAYS = """EXISTS (SELECT FROM strays WHERE host = h.name
    UNION ALL SELECT FROM host_shares WHERE host = h.name AND strays)"""
# SQL for the memory that a host has for tasks.
USABLE_MEMORY = "greatest(memory - huge_pages, 0)"
_HEALTH = f"h.kind, h.state, h.state_since, h.fenced, {SEEN_AT} AS seen_at"
_OF_NAMED_HOSTS = """FROM hosts h
    LEFT JOIN LATERAL (SELECT * FROM beats WHERE host = h.name LIMIT 1) b ON true
    WHERE h.name = ANY(%(names)s)"""


def matchable_labels(labels: dict[str, str], hardware_type: str) -> dict[str, str]:
    return labels | {"type": hardware_type} if hardware_type else labels


def usable_features(kind: str, reported: list[str]) -> Collection[str]:
    """An inventory-only host runs nothing, so it counts as having every feature."""
    return ALL_FEATURES if kind == "inventory" else reported


def lock(tx: Transaction, names: Collection[str]) -> list[str]:
    """Returns the names of the hosts that exist."""
    return tx.values(
        "SELECT name FROM hosts WHERE name = ANY(%(names)s) ORDER BY name FOR NO KEY UPDATE",
        names=list(names),
    )


def load(
    tx: Transaction, names: Collection[str], silent_after: float = float("inf")
) -> dict[str, Host]:
    """A host counts as silent once its last heartbeat is `silent_after` seconds old."""
    if not names:
        return {}
    found = {}
    for row in tx.rows(
        "SELECT h.name, h.address, h.datacenter, h.power_domain, h.rack, h.type, h.labels, "
        f"h.drivers, h.gpu_model, {_HEALTH}, h.ready, h.tenants, "
        f"h.cpu, {USABLE_MEMORY} AS memory, h.disk, h.gpus, h.lost_labels, "
        "h.cpu_used, h.memory_used, h.disk_used, h.features, "
        f"h.closed != '' AND {_HAS_STRAYS} AS has_strays, "
        f"h.closed, {POOL} AS pool, b.profile_fault {_OF_NAMED_HOSTS}",
        names=list(names),
    ):
        found[row.name] = Host(
            row.name,
            row.address,
            row.datacenter,
            row.power_domain,
            row.rack,
            matchable_labels(row.labels, row.type),
            row.drivers,
            row.gpu_model,
            agentless=row.kind == "inventory",
            pool=row.pool,
            ready=row.ready,
            tenants=row.tenants,
            closed=row.closed,
            **_health(row, tx.now - silent_after),
            profile_fault=row.profile_fault or "",
            features=usable_features(row.kind, row.features),
            cpu=row.cpu,
            memory=row.memory,
            disk=row.disk,
            gpus=row.gpus,
            over_committed=rules.why_over_committed(
                (row.cpu, row.memory, row.disk), (row.cpu_used, row.memory_used, row.disk_used)
            ),
            lost_labels=row.lost_labels,
            has_strays=row.has_strays,
        )
    for host, request in open_requests(tx, found):
        found[host].drains.append(request)
    if tx.store != REGION:
        # A shard's own database has copies only of the hosts that it has used.
        found |= load(tx.region, set(names) - found.keys(), silent_after)
    return found


def refresh_health(tx: Transaction, hosts: dict[str, Host], silent_after: float) -> None:
    """Takes the hosts' health from the region, since a shard's own copy may be old.

    It decides which tasks count as down, and so which may be stopped.
    """
    if hosts and tx.store != REGION:
        region = tx.region
        for row in region.rows(f"SELECT h.name, {_HEALTH} {_OF_NAMED_HOSTS}", names=list(hosts)):
            hosts[row.name] = replace(hosts[row.name], **_health(row, region.now - silent_after))


def _health(row: Any, overdue_before: float) -> dict[str, Any]:
    """The fields of `Host` that come from the columns `_HEALTH`."""
    overdue = row.kind != "inventory" and (row.seen_at or 0) < overdue_before
    return {
        "lost": row.state in ("lost", "retired"),
        "fenced": row.fenced or row.state == "retired",
        "silent": overdue or row.state != "healthy",
        "seen_at": row.seen_at or 0,
        "state": row.state,
        "state_since": row.state_since,
    }


def open_requests(tx: Transaction, names: Collection[str]) -> list[tuple[str, DrainRequest]]:
    rows = tx.tuples(
        f"SELECT host, {columns(DrainRequest)} FROM drain_requests "
        "WHERE host = ANY(%(names)s) AND phase != 'ended' ORDER BY id",
        names=list(names),
    )
    return [(host, DrainRequest(*request)) for host, *request in rows]


def of_pool(tx: Transaction, pool: str | None) -> list[str]:
    """The hosts with an agent that the pool owns or borrows. For None, those of every pool."""
    theirs = "%(pool)s::text IS NULL OR owner = %(pool)s OR lent_to = %(pool)s"
    query = f"SELECT name FROM hosts WHERE kind != 'inventory' AND ({theirs})"
    return tx.region.values(query, pool=pool)


def refresh_closed(tx: Transaction, names: Collection[str]) -> None:
    """Call this after any change to these hosts' state, drain requests, cleanups or strays."""
    if not names:
        return
    requests: dict[str, list[DrainRequest]] = {name: [] for name in lock(tx, names)}
    for host, request in open_requests(tx, names):
        requests[host].append(request)
    changed = []
    for name, state, closed, old_tasks, strays in tx.tuples(
        f"""SELECT name, state, closed, EXISTS (SELECT FROM cleanups WHERE host = name AND may_run
                UNION ALL SELECT FROM host_shares WHERE host = name AND old_tasks),
            {_HAS_STRAYS}
        FROM hosts h WHERE name = ANY(%(names)s)""",
        names=list(names),
    ):
        why = rules.why_closed(state, requests[name], old_tasks=old_tasks, strays=strays)
        changed += [{"name": name, "closed": why}] if why != closed else []
    tx.update(fleet.Host, changed)


def signal_jobs(tx: Transaction, names: Collection[str]) -> list[str]:
    """Signals every job that has anything on these hosts, and returns those jobs."""
    if not names:
        return []
    jobs = tx.values(
        "SELECT job FROM placements WHERE host = ANY(%(names)s) "
        "UNION SELECT job FROM cleanups WHERE host = ANY(%(names)s)",
        names=list(names),
    )
    tx.signal(kinds.JOB, jobs)
    return jobs


def announce_endpoints(tx: Transaction, names: Collection[str]) -> None:
    """Tells those who watch the endpoints of any job on these hosts to read them again."""
    query = "SELECT job FROM placements WHERE host = ANY(%(names)s) "
    query += "UNION SELECT job FROM strays WHERE host = ANY(%(names)s)"
    tx.notify(kinds.ENDPOINTS_CHANNEL, tx.values(query, names=list(names)))


def signal_system_jobs(tx: Transaction) -> None:
    audiences.signal(tx, audiences.SYSTEM_JOBS)


def report(tx: Transaction, names: Collection[str]) -> None:
    """Has the other stores learn what this store's jobs now have on these hosts."""
    if tx.store != REGION:
        tx.signal(kinds.HOST_REPORT, names)
    elif tx.has_other_stores:
        raise_epochs(tx, names)


def raise_epochs(region: Transaction, names: Collection[str]) -> None:
    """Triggers do the same for any change to a host, its heartbeat or its drain requests."""
    if names:
        region.execute("SELECT raise_epochs(%(names)s)", names=lock(region, names))


def signal_drain_owners(tx: Transaction, names: Collection[str], but: str = "") -> bool:
    """Signals the workflows that wait for these hosts to be empty. Returns whether any does."""
    if tx.store != REGION:
        # The region signals them when it gets the report.
        return bool(open_requests(tx, names))
    workflows = tx.values(
        "SELECT workflow FROM drain_requests WHERE host = ANY(%(names)s) AND phase != 'ended' "
        "AND phase != 'notice' UNION SELECT %(switch)s || batch FROM profile_switches "
        "WHERE host = ANY(%(names)s)",
        names=list(names),
        switch=f"{kinds.PROFILE_SWITCH}/",
    )
    for workflow in filter(None, workflows):
        kind, _, key = workflow.partition("/")
        tx.signal(kind, [key] if key != but else [])
    return bool(workflows)


def signal_handoffs(tx: Transaction, names: Collection[str]) -> None:
    query = "SELECT handoff FROM loans WHERE host = ANY(%(names)s) AND ended_at IS NULL"
    tx.signal(kinds.ELASTIC_HANDOFF, tx.values(query, names=list(names)))
