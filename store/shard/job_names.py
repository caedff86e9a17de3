"""The jobs of an entitlement, as its tasks with `network: private` reach them by name."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from ...schemas.job import JobSpec
from ...schemas.messages.agent_api import Member, NamedJob, NamesUpdate, Peer
from ..db import Transaction
from ..directory import entitlements, homes
from .discovery import endpoints_of
from .revisions import JOBS_AND_REVISIONS


def taken_from(tx: Transaction, spec: JobSpec) -> dict[str, str]:
    """Those of a job's name and aliases that another job of its entitlement has, with that job."""
    others = "j.entitlement = %(entitlement)s AND j.name != %(job)s AND NOT j.gone"
    rows = tx.tuples(
        f"""SELECT j.name, j.name FROM {JOBS_AND_REVISIONS}
        WHERE j.name = ANY(%(names)s) AND {others}
        UNION ALL SELECT alias, j.name
        FROM {JOBS_AND_REVISIONS}, jsonb_array_elements_text(r.spec -> 'aliases') alias
        WHERE r.spec ? 'aliases' AND alias = ANY(%(names)s) AND {others}""",
        entitlement=spec.entitlement,
        job=spec.name,
        names=[spec.name, *spec.aliases],
    )
    return dict(rows)


def entitlements_on(tx: Transaction, host: str) -> set[str]:
    """The entitlements that have a private task on the host. It may read no other's names."""
    query = """SELECT DISTINCT r.spec ->> 'entitlement' FROM attempts a
        JOIN revisions r ON (r.job, r.number) = (a.job, a.revision)
        WHERE a.host = %(host)s AND a.state != 'exited' AND r.spec ->> 'network' = 'private'"""
    stores = tx.each_store(homes.stores_on(tx, [host]))
    return {name for each in stores for name in each.values(query, host=host)}


def names_of(tx: Transaction, entitlement: str) -> NamesUpdate:
    """Every job that has a port, as an update for an agent that knows none."""
    tx = homes.of_entitlement(tx, entitlement)
    jobs: dict[str, tuple[list[str], int]] = {}
    for job, aliases, count in tx.tuples(
        f"""SELECT j.name, r.spec -> 'aliases', j.count FROM {JOBS_AND_REVISIONS}
        WHERE j.entitlement = %(entitlement)s AND NOT j.gone AND r.spec -> 'ports' != '{{}}'""",
        entitlement=entitlement,
    ):
        jobs[job] = (aliases or [], count)
    # For each task, where it is and the ports that its own revision declares.
    tasks: dict[tuple[str, int], tuple[Peer, Mapping[str, Any]]] = {}
    for job, index, place, address, declared in tx.tuples(
        """SELECT t.job, t.index, t.place,
            (SELECT address FROM hosts WHERE name = t.place ->> 'host'),
            (SELECT spec -> 'ports' FROM revisions WHERE (job, number) = (t.job, t.revision))
        FROM tasks t WHERE t.job = ANY(%(jobs)s) AND t.place IS NOT NULL""",
        jobs=list(jobs),
    ):
        tasks[job, index] = (Peer(index=index, **place | {"address": address}), declared or {})
    # After a restore, running tasks and whole jobs may be known only from their hosts' reports.
    for job, index, host, address, ports, description in tx.tuples(
        """SELECT s.job, s.index, s.host, h.address, s.ports, s.description
        FROM strays s JOIN hosts h ON h.name = s.host WHERE s.entitlement = %(entitlement)s
            AND s.trusted AND NOT s.doomed AND s.description IS NOT NULL AND s.ports != '{}'
        ORDER BY s.generation""",
        entitlement=entitlement,
    ):
        told = json.loads(description)
        jobs.setdefault(job, (told["job_fields"].get("aliases", []), 0))
        peer = Peer(index=index, host=host, address=address, ports=ports)
        tasks[job, index] = (peer, told["spec"]["ports"])

    healthy = {
        (each.job, peer.index, peer.host)
        for each in endpoints_of(tx, jobs)
        for peer in each.endpoints
    }
    members: dict[str, list[Member]] = {job: [] for job in jobs}
    for (job, index), (peer, declared) in sorted(tasks.items()):
        members[job].append(_member(peer, declared, healthy=(job, index, peer.host) in healthy))
    return NamesUpdate(
        entitlement=entitlement,
        private=bool(entitlements.private_among(tx, [entitlement])),
        changed=[_named(job, *jobs[job], members[job]) for job in sorted(jobs)],
        removed=[],
    )


def _member(peer: Peer, declared: Mapping[str, Any], *, healthy: bool) -> Member:
    inner = {name: port["to"] for name, port in declared.items() if isinstance(port, dict)}
    ports = sorted((inner.get(name, port), port) for name, port in peer.ports.items())
    return Member(index=peer.index, address=peer.address, ports=ports, healthy=healthy)


def _named(job: str, aliases: list[str], count: int, members: list[Member]) -> NamedJob:
    version = sha256(repr((aliases, count, members)).encode()).hexdigest()[:16]
    return NamedJob(job=job, version=version, aliases=aliases, count=count, members=members)
