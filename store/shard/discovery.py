"""Where jobs' tasks are, and who asks to know that."""

from collections.abc import Collection
from hashlib import sha256

from ...planning.gate.inputs import OtherJobs
from ...schemas.messages.agent_api import Endpoints, Peer
from ...schemas.names import ENDPOINTS_CHANNEL, names_topic
from ...schemas.references import References
from ..db import Transaction
from ..directory import audiences, homes
from ..directory.entitlements import IS_PRIVATE
from .revisions import read_revisions

# The attempt `a` of the task `t`. A plain join would be quadratic for a job that is newer than
# PostgreSQL's statistics.
CURRENT_ATTEMPT = """LATERAL (SELECT * FROM attempts WHERE (job, index, generation) =
    (t.job, t.index, t.generation) LIMIT 1) a"""
# For each job, the entitlements whose tasks ask for its endpoints.
Askers = dict[str, set[str]]


def announce(tx: Transaction, jobs: Collection[str]) -> None:
    """Tells those who watch these jobs' endpoints to read them again."""
    if jobs:
        tx.notify(ENDPOINTS_CHANNEL, jobs)


def announce_names(tx: Transaction, entitlements: Collection[str]) -> None:
    """For a change that adds names to these entitlements, or affects all of their names."""
    announce(tx, [names_topic(name) for name in entitlements])


def announce_privacy(tx: Transaction, entitlement: str) -> None:
    """Call it in each store when it learns that the entitlement's `private` has changed."""
    query = "SELECT name FROM jobs WHERE entitlement = %(name)s AND NOT gone"
    announce_names(tx, [entitlement])
    if jobs := tx.values(query, name=entitlement):
        announce(tx, jobs)
        audiences.signal(tx, audiences.REFERRERS, jobs)


def _private_owners(tx: Transaction, jobs: Collection[str]) -> dict[str, str]:
    """Those of these jobs that are in a private entitlement, each with that entitlement."""
    # After a restore, a job may be known only by its strays.
    rows = tx.tuples(
        f"""SELECT j.name, e.name FROM (
            SELECT name, entitlement FROM jobs WHERE name = ANY(%(jobs)s) AND NOT gone UNION ALL
            SELECT job, entitlement FROM strays WHERE job = ANY(%(jobs)s) AND trusted) j
        JOIN entitlements e ON e.name = j.entitlement WHERE {IS_PRIVATE}""",
        jobs=list(jobs),
    )
    return dict(rows)


def other_jobs(tx: Transaction, wanted: Collection[References]) -> OtherJobs:
    placed = {job for each in wanted for job in each.placed_jobs}
    watched = {job for each in wanted for job in each.watched_jobs}
    healthy = {each.job: each.endpoints for each in endpoints_of(tx, watched)}
    private_to: dict[str, str] = {}
    for home, its_jobs in homes.of_reachable_jobs(tx, placed | watched):
        private_to |= _private_owners(home, its_jobs)
    return OtherJobs(peers_of(tx, placed), healthy, private_to)


def peers_of(tx: Transaction, jobs: Collection[str]) -> dict[str, list[Peer]]:
    """Every placed task, healthy or not. References and templates resolve to these.

    A job whose store is down has none, so that those which refer to it start nothing for now.
    """
    peers: dict[str, list[Peer]] = {job: [] for job in jobs}
    for home, its_jobs in homes.of_reachable_jobs(tx, jobs):
        for job, index, place in home.tuples(
            "SELECT job, index, place FROM tasks "
            "WHERE job = ANY(%(jobs)s) AND place IS NOT NULL ORDER BY job, index",
            jobs=its_jobs,
        ):
            peers[job].append(Peer(index=index, **place))
    return peers


def endpoints_of(tx: Transaction, jobs: Collection[str]) -> list[Endpoints]:
    """The tasks that should get traffic. A host that is only suspect keeps its tasks here.

    A job whose store is down is left out, so that its clients keep the endpoints that they have.
    """
    return [each for pair in homes.of_reachable_jobs(tx, jobs) for each in endpoints_here(*pair)]


def endpoints_here(tx: Transaction, jobs: Collection[str]) -> list[Endpoints]:
    found: dict[str, list[Peer]] = {job: [] for job in jobs}
    for job, index, host, address, ports in tx.tuples(
        f"""SELECT t.job, t.index, h.name, h.address, a.ports FROM tasks t, {CURRENT_ATTEMPT},
            LATERAL (SELECT name, address, state FROM hosts WHERE name = a.host LIMIT 1) h
        WHERE t.job = ANY(%(jobs)s) AND t.serving AND a.healthy AND a.state = 'running'
            AND h.state IN ('healthy', 'suspect')
            AND NOT EXISTS (SELECT FROM placements p WHERE (p.job, p.index, p.host) =
                (t.job, t.index, t.host) AND p.cleared_for != '{{}}' AND p.tenant OFFSET 0)
        UNION ALL SELECT s.job, s.index, h.name, h.address, s.ports
        FROM strays s JOIN hosts h ON h.name = s.host
        WHERE s.job = ANY(%(jobs)s) AND s.trusted AND s.healthy AND s.description IS NOT NULL
            AND NOT s.doomed AND h.state IN ('healthy', 'suspect')
        ORDER BY 1, 2""",
        jobs=list(jobs),
    ):
        found[job].append(Peer(index=index, host=host, address=address, ports=ports))
    owners = _private_owners(tx, jobs)
    return [_endpoints(job, peers, owners.get(job)) for job, peers in found.items()]


def _endpoints(job: str, peers: list[Peer], private_to: str | None) -> Endpoints:
    version = sha256(f"{peers!r}{private_to or ''}".encode()).hexdigest()[:16]
    return Endpoints(job=job, version=version, endpoints=peers, private_to=private_to)


def discoverable(tx: Transaction, hosts: Collection[str]) -> dict[str, Askers]:
    """For each of these hosts, what the tasks on it have asked to discover."""
    allowed: dict[str, Askers] = {host: {} for host in hosts}
    for each in tx.each_store(homes.stores_on(tx, hosts)):
        _add_discoverable(each, allowed)
    return allowed


def _add_discoverable(tx: Transaction, allowed: dict[str, Askers]) -> None:
    rows = tx.tuples(
        "SELECT DISTINCT host, job, a.revision, j.entitlement "
        "FROM attempts a JOIN jobs j ON j.name = a.job "
        "WHERE host = ANY(%(hosts)s) AND state != 'exited'",
        hosts=list(allowed),
    )
    revisions = read_revisions(tx, {(job, number) for _, job, number, _ in rows})
    wanted = {(job, r.number): {*r.spec.discover, *r.references.jobs} for job, r in revisions}
    for host, job, number, entitlement in rows:
        for name in wanted.get((job, number), ()):
            allowed[host].setdefault(name, set()).add(entitlement)
