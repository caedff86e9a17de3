"""Healthy endpoints of many jobs, for load balancers and monitoring."""

from collections.abc import Sequence
from typing import NamedTuple

from ...schemas.access import Caller
from ...schemas.messages.agent_api import Peer
from ..db import Transaction
from ..db.paging import Where
from ..shard.discovery import endpoints_of


class Service(NamedTuple):
    job: str
    entitlement: str
    # The names of its ports, by its spec and by the tasks that run.
    ports: list[str]
    endpoints: list[Peer]


def list_services(
    tx: Transaction, caller: Caller, *, jobs: Sequence[str] = (), entitlement: str | None = None
) -> list[Service]:
    """Every job that has a port, even if none of its tasks is healthy."""
    caller.require_reader(entitlement)
    where = Where("NOT j.gone").given("j.entitlement = {}", entitlement or caller.entitlement)
    where.given("j.name = ANY({})", list(jobs) or None)
    rows = tx.tuples(
        "SELECT j.name, j.entitlement, r.spec -> 'ports' FROM jobs j JOIN revisions r "
        f"ON (r.job, r.number) = (j.name, j.revision) WHERE {where} ORDER BY j.name",
        **where.parameters,
    )
    healthy = {each.job: each.endpoints for each in endpoints_of(tx, [row[0] for row in rows])}
    services = []
    for job, team, declared in rows:
        ports = {*(declared or ()), *(name for peer in healthy[job] for name in peer.ports)}
        if ports:
            services.append(Service(job, team, sorted(ports), healthy[job]))
    return services
