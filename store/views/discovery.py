"""Healthy endpoints of many jobs, for load balancers and monitoring."""

from collections.abc import Sequence
from typing import NamedTuple

from ...schemas.access import Caller
from ...schemas.messages.agent_api import Peer
from ..db import Transaction
from ..db.paging import Where
from ..directory import homes
from ..shard.discovery import endpoints_of
from ..shard.revisions import JOBS_AND_REVISIONS


class Service(NamedTuple):
    job: str
    entitlement: str
    # The names of its ports, by its spec and by the tasks that run.
    ports: list[str]
    endpoints: list[Peer]


def list_services(
    tx: Transaction, caller: Caller, *, jobs: Sequence[str] = (), entitlement: str | None = None
) -> list[Service]:
    """Every job that has a port, even if none of its tasks is healthy.

    It raises if a store is down, since a load balancer would drop the jobs that a list lacks.
    """
    caller.require_reader(entitlement)
    where = Where("NOT j.gone").given("j.entitlement = {}", entitlement or caller.entitlement)
    where.given("j.name = ANY({})", list(jobs) or None)
    team = entitlement or caller.entitlement
    stores = [home for home, _ in homes.of_jobs(tx, jobs)] or list(homes.of_team(tx, team))
    homes.require_all(tx)
    query = (
        f"SELECT j.name, j.entitlement, r.spec -> 'ports' FROM {JOBS_AND_REVISIONS} WHERE {where}"
    )
    found = {row[0]: row for each in stores for row in each.tuples(query, **where.parameters)}
    rows = [found[job] for job in sorted(found)]
    healthy = {each.job: each.endpoints for each in endpoints_of(tx, [row[0] for row in rows])}
    services = []
    for job, owner, declared in rows:
        ports = {*(declared or ()), *(name for peer in healthy[job] for name in peer.ports)}
        if ports:
            services.append(Service(job, owner, sorted(ports), healthy[job]))
    return services
